"""A part of a graph as a module that needs no session."""

from collections.abc import Mapping, Sequence

from graphdsl.errors import InvalidArgumentError, UnimplementedError
from graphdsl.ir.check.specialiser import Specialiser
from graphdsl.ir.check.validation import prune
from graphdsl.ir.locations import here
from graphdsl.ir.lookup import distinct_inputs, fetches_of, graph_of
from graphdsl.ir.mesh import Mesh
from graphdsl.ir.nodes import Operation, Output, SupportsOutput
from graphdsl.ir.traversal import declared_symbols, nested
from graphdsl.ir.types.dtypes import NUMBER_OR_BOOL
from graphdsl.ir.types.shapes import TensorType, read_sizes
from graphdsl.ir.types.sizes.bindings import Bindings
from graphdsl.lower.feeds import FEED_OPS
from graphdsl.lower.module import Module, lower
from graphdsl.lower.registry import runs_on_device
from graphdsl.lower.target import Target
from graphdsl.random.keys import RandomKey
from graphdsl.taps.probes import running
from graphdsl.taps.taps import DebugOp
from graphdsl.variables import VariableOp

_ON_HOST = "runs on the host, so it has no StableHLO"


class Standalone:
    """It refuses, by name, each op that needs a session. Infeeds and outfeeds may be allowed."""

    def __init__(
        self,
        inputs: Sequence[SupportsOutput],
        outputs: Sequence[SupportsOutput | Operation],
        allows_feeds: bool,
        gives_status: bool = False,
    ) -> None:
        if not isinstance(gives_status, bool):
            raise InvalidArgumentError(here(f"status is a bool, not {gives_status!r}"))
        self._gives_status = gives_status
        self.graph = graph = graph_of(inputs, outputs)
        self.inputs, fetches = distinct_inputs(graph, inputs), fetches_of(graph, outputs)
        self.outputs = [x for x in fetches if isinstance(x, Output)]
        self._operations = operations = prune(fetches, self.inputs)
        self._feeds = [op for op in nested(operations) if op.op_class in FEED_OPS]
        refused = {op: reason for op in running(operations) if (reason := _obstacle(op))}
        refused |= {x.op: _ON_HOST for x in self.inputs if x.dtype not in NUMBER_OR_BOOL}
        refused |= {op: "needs a session's queues" for op in self._feeds if not allows_feeds}
        if not refused:
            refused = {op: _ON_HOST for op in operations if not runs_on_device(op)}
        if refused:
            raise UnimplementedError(
                op.location.diagnostic(op.name, f"this op {reason}")
                for op, reason in refused.items()
            )

    def lowered(self, specialiser: Specialiser, precision: str) -> Module:
        target = Target(
            True, precision, has_feeds=bool(self._feeds), gives_status=self._gives_status
        )
        return lower(self._operations, specialiser, self.inputs, self.outputs, target)


def _obstacle(operation: Operation) -> str:
    spec = operation.spec
    if spec.is_a(VariableOp):
        return "is a variable, which a module cannot keep: use Session.freeze first"
    if spec.is_a(RandomKey):
        return "is the random key, and a module has no seed: list it among the inputs"
    if spec.effects == "writes" and spec.is_a(DebugOp):
        return "publishes to a debug URL, which a module cannot do"
    return "" if spec.regions or runs_on_device(operation) else _ON_HOST


def at_sizes(
    arguments: Sequence[Output], dims: Mapping[str, int] | None, mesh: Mesh | None = None
) -> Specialiser:
    sizes = read_sizes(dims or {})
    return Specialiser({x: _static_type(x, sizes) for x in arguments}, Bindings(sizes), mesh)


def _static_type(x: Output, sizes: Mapping[str, int]) -> TensorType:
    own = {name: sizes[name] for name in sorted(declared_symbols([x])) if name in sizes}
    if x.rank is None:
        reason = "its rank is unknown, and StableHLO needs a static shape"
    elif None in (shape := x.shape.evaluate(own)):
        open_sizes = ", ".join(
            str(size) for size, n in zip(x.shape, shape, strict=True) if n is None
        )
        reason = f"dims must give a value for {open_sizes} in {x.type}, and has {list(sizes)}"
    elif any(size < 0 for size in shape if size):
        reason = f"dims makes a size of {x.type} negative: {list(shape)}"
    else:
        return TensorType(x.dtype, shape)
    raise InvalidArgumentError([x.op.location.diagnostic(x.op.name, reason)])
