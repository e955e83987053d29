"""Rules for reductions and sorting."""

from collections.abc import Sequence

from graphdsl.array.reductions import Max, Min, Prod, Reduction, Sum
from graphdsl.array.sorting import Sort
from graphdsl.ir import dtypes
from graphdsl.ir.dtypes import FLOAT
from graphdsl.ir.shapes import TensorType
from graphdsl.lower.builder import Builder, Value, lowers


@lowers(Sum, Prod)
def _accumulate(b: Builder, op: Reduction, out: TensorType, x: Value) -> Value:
    name, initial = ("add", 0) if isinstance(op, Sum) else ("multiply", 1)
    return b.reshape(b.convert(b.reduce(name, b.widen(x), initial, op.axes), out.dtype), out.shape)


@lowers(Max, Min)
def _extreme(b: Builder, op: Reduction, out: TensorType, x: Value) -> Value:
    lowest, highest = dtypes.limits(x.dtype)
    name, initial = ("maximum", lowest) if isinstance(op, Max) else ("minimum", highest)
    result = b.reduce(name, x, initial, op.axes)
    if b.target.drops_nans and x.dtype in FLOAT:
        total = b.reduce("add", b.map("abs", x), 0, op.axes)  # NaN only if an element is
        result = b.select(b.compare("NE", total, total), float("nan"), result)
    return b.reshape(result, out.shape)


def precedes(b: Builder, x: Value, y: Value) -> Value:
    """`x < y`, in an order that has NaN above every number."""
    less = b.compare("LT", x, y)
    if x.dtype not in FLOAT:
        return less
    return b.map("or", less, b.map("and", b.compare("EQ", x, x), b.compare("NE", y, y)))


@lowers(Sort)
def _sort(b: Builder, op: Sort, out: TensorType, x: Value) -> Sequence[Value]:
    def comparator(first: Value, second: Value, *_: Value) -> list[Value]:
        return [precedes(b, second, first) if op.descending else precedes(b, first, second)]

    axis = op.axis % len(x.shape)
    operands = [x, b.iota(op.indices.type, axis)]
    scalars = [each.dtype for each in operands for _ in range(2)]
    properties = f"dimension = {axis} : i64, is_stable = true"
    return b.generic("sort", operands, [out, op.indices.type], properties, (scalars, comparator))
