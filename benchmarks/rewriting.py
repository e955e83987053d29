"""Twenty rules over 10,000 ops, against onnxscript's rewriter; and over 100,000, against 10,000.

Both sides have the same graph and rules, and are timed from a graph in memory to another. One block
of ops in five is a match, and the others are near misses.
"""

import functools
import gc
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import onnx_ir
from onnxscript.rewriter import pattern

import graphdsl as gd
from benchmarks.timing import report, seconds

Code = Callable[[Any, Any], Any]
"""Graph code on one tensor, which takes its ops from its first argument."""

RULES: list[tuple[Code, Code]] = [
    (lambda op, x: op.Div(1.0, op.Add(1.0, op.Exp(op.Neg(x)))), lambda op, x: op.Sigmoid(x)),
    (lambda op, x: op.Neg(op.Neg(op.Tanh(x))), lambda op, x: op.Tanh(x)),
    (lambda op, x: op.Abs(op.Abs(x)), lambda op, x: op.Abs(x)),
    (lambda op, x: op.Abs(op.Neg(x)), lambda op, x: op.Abs(x)),
    (lambda op, x: op.Cos(op.Neg(x)), lambda op, x: op.Cos(x)),
    (lambda op, x: op.Cos(op.Abs(x)), lambda op, x: op.Cos(x)),
    (lambda op, x: op.Relu(op.Relu(x)), lambda op, x: op.Relu(x)),
    (lambda op, x: op.Relu(op.Exp(x)), lambda op, x: op.Exp(x)),
    (lambda op, x: op.Floor(op.Floor(x)), lambda op, x: op.Floor(x)),
    (lambda op, x: op.Sqrt(op.Mul(x, x)), lambda op, x: op.Abs(x)),
    (lambda op, x: op.Div(op.Sin(x), op.Cos(x)), lambda op, x: op.Tan(x)),
    (lambda op, x: op.Div(1.0, op.Exp(x)), lambda op, x: op.Exp(op.Neg(x))),
    (lambda op, x: op.Mul(op.Exp(x), op.Exp(x)), lambda op, x: op.Exp(op.Add(x, x))),
    (lambda op, x: op.Mul(op.Tanh(x), 1.0), lambda op, x: op.Tanh(x)),
    (lambda op, x: op.Mul(op.Sin(x), -1.0), lambda op, x: op.Neg(op.Sin(x))),
    (lambda op, x: op.Mul(op.Sign(x), x), lambda op, x: op.Abs(x)),
    (lambda op, x: op.Add(op.Relu(x), op.Relu(op.Neg(x))), lambda op, x: op.Abs(x)),
    (lambda op, x: op.Add(op.Sin(x), 0.0), lambda op, x: op.Sin(x)),
    (lambda op, x: op.Sub(1.0, op.Sigmoid(x)), lambda op, x: op.Sigmoid(op.Neg(x))),
    (lambda op, x: op.Sub(op.Exp(x), op.Neg(x)), lambda op, x: op.Add(op.Exp(x), x)),
]
MISSES: list[Code] = [
    lambda op, x: op.Div(1.0, op.Add(2.0, op.Exp(op.Neg(x)))),
    lambda op, x: op.Add(op.Mul(op.Tanh(x), 0.5), x),
    lambda op, x: op.Sub(op.Relu(op.Sin(x)), op.Abs(op.Tanh(x))),
    lambda op, x: op.Mul(op.Cos(op.Sigmoid(x)), x),
]
NAMES = {"Div": "divide", "Mul": "multiply", "Sub": "subtract", "Neg": "negative"}


class Ours:
    def __getattr__(self, name: str) -> Any:
        own = NAMES.get(name, name.lower())
        return getattr(gd, own, None) or getattr(gd.nn, own)


class Onnx:
    """Collects nodes. Each number is a Constant node, as it is an op in graphdsl."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []

    def _add(self, kind: str, *inputs: Any, **attributes: Any) -> str:
        names = [
            x
            if isinstance(x, str)
            else self._add("Constant", value=onnx.numpy_helper.from_array(np.float32(x)))
            for x in inputs
        ]
        self.nodes.append(onnx.helper.make_node(kind, names, [f"t{len(self.nodes)}"], **attributes))
        return f"t{len(self.nodes) - 1}"

    def __getattr__(self, name: str) -> Any:
        return functools.partial(self._add, name)


def built(op: Any, x: Any, count: Callable[[], int], size: int) -> Any:
    rng = random.Random(0)
    while count() < size:
        block = rng.choice(RULES)[0] if rng.random() < 0.2 else rng.choice(MISSES)
        x = op.Erf(block(op, x))  # which no rule has, so that no match spans two blocks
    return x


def with_graphdsl(size: int) -> Callable[[], gd.Graph]:
    op = Ours()
    rules = [gd.Rule(*(functools.partial(side, op) for side in rule)) for rule in RULES]
    with gd.Graph() as graph:
        y = built(op, gd.placeholder(gd.float32, ["n", 8]), lambda: len(graph) - 1, size)
    return lambda: gd.rewrite(graph, rules, [y])


def onnx_model(size: int) -> onnx.ModelProto:
    op = Onnx()
    y = built(op, "x", lambda: len(op.nodes), size)
    ends = [
        [onnx.helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, ["n", 8])] for n in ("x", y)
    ]
    return onnx.helper.make_model(onnx.helper.make_graph(op.nodes, "chain", *ends))


def with_onnxscript(model: onnx.ModelProto, commute: bool) -> tuple[float, int]:
    """The time, and the number of nodes that are left."""
    rules = pattern.RewriteRuleSet([pattern.RewriteRule(*rule) for rule in RULES], commute=commute)
    loaded = onnx_ir.from_proto(model)
    gc.collect()
    return seconds(lambda: rules.apply_to_model(loaded)), len(loaded.graph)


def timed(work: Callable[[], object]) -> float:
    gc.collect()
    return seconds(work)


ours, model = with_graphdsl(10_000), onnx_model(10_000)
left = len(ours()) - 1
for commute in (True, False):
    rounds = [(timed(ours), *with_onnxscript(model, commute)) for _ in range(5)]
    own, peer, counts = zip(*rounds, strict=True)
    report(f"20 rules, 10,000 ops / onnxscript, commute={commute}", own, peer)
    print(f"  ops left: {left:,} and {counts[0]:,}")
many = with_graphdsl(100_000)
report("100,000 ops / 10,000", *zip(*((timed(many), timed(ours)) for _ in range(5)), strict=True))
