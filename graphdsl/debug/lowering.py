"""Rules for the debug ops: the device computes, and only what is published reaches the host."""

import math
from collections.abc import Sequence
from typing import Any

from graphdsl.debug.copies import Copy
from graphdsl.debug.taps import DebugIdentity, DebugNanCount, DebugNumericSummary, Tap
from graphdsl.formats.tensorflow_dtypes import NUMBERS
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.dtypes import Array
from graphdsl.ir.types.shapes import TensorType
from graphdsl.lower.lowering import Lowering
from graphdsl.lower.registry import RULES, lowers
from graphdsl.lower.values import Value

_REDUCTIONS = {"minimum": math.inf, "maximum": -math.inf, "add": 0.0}

RULES[Copy] = lambda b, op, out, x: x  # nothing can change a value inside a program


def _summary(b: Lowering, op: DebugNumericSummary, given: Value) -> Sequence[Value]:
    """Lowers DebugNumericSummary.

    One reduction finds every figure but the variance, since XLA is slow to compile one for each.
    """
    size, (low, high) = math.prod(given.shape), op.bounds
    x = b.reshape(b.convert(given, dtypes.float64), [size])
    finite, below = b.compare("LT", b.map("abs", x), math.inf), b.compare("LE", x, low)
    inside = b.map("and", b.compare("GT", x, low), b.compare("LT", x, high))
    signs = (b.map("and", inside, b.compare(direction, x, 0)) for direction in ("LT", "EQ", "GT"))
    above = b.map("and", b.compare("GE", x, high), b.map("not", below))
    classes = [b.compare("NE", x, x), below, *signs, above, finite]

    def of_finite(values: Value, others: float) -> Value:
        return b.select(finite, values, b.like(others, values))

    columns = [("add", b.convert(each, x.dtype), 0.0) for each in classes]
    columns += [(how, of_finite(x, start), start) for how, start in _REDUCTIONS.items()]
    ways, operands, starts = zip(*columns, strict=True)

    def combined(*scalars: Value) -> list[Value]:
        return list(map(b.map, ways, scalars, scalars[len(ways) :]))

    *counts, total, least, most, summed = b.reduce_together(
        operands, [b.scalar(start, x.dtype) for start in starts], combined
    )
    mean = b.map("divide", summed, total)
    off = b.map("subtract", x, b.broadcast(mean, [size]))
    variance = b.map(
        "divide", b.reduce("add", of_finite(b.map("multiply", off, off), 0), 0, [0]), total
    )
    found = (b.reshape(each, [1]) for each in (*counts, least, most, mean, variance))
    before = b.sizes([1, size], x.dtype)
    after = b.sizes([NUMBERS[given.dtype.name], len(given.shape), *given.shape], x.dtype)
    return [b.concatenate([before, *found, after], 0)]


@lowers(DebugIdentity, DebugNanCount, DebugNumericSummary, even_if_empty=True)
def probe(b: Lowering, op: Tap, out: TensorType, x: Value) -> Sequence[Value]:
    signature, at = op.op.signature, b.current[0]

    def computed() -> Sequence[Value]:
        return (
            _summary(b, op, x) if isinstance(op, DebugNumericSummary) else b.expand(signature, [x])
        )

    def publish(operands: Sequence[Array], run: Any) -> Sequence[Array]:
        op.publish(run, at, operands[0])
        return ()

    if signature.spec.effects == "none":
        return computed()
    if not op.is_gated:
        b.on_host(publish, results := computed(), [])
        return results
    # The published value is computed inside the branch, so that a closed gate skips the work.
    b.branch(b.switch(op.is_live), lambda: b.on_host(publish, computed(), []), lambda: [])
    return computed()
