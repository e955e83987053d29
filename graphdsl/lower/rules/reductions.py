"""Rules for reductions and sorting."""

from collections.abc import Sequence

from graphdsl.array.cumulative import Cumulative, CumulativeProd, CumulativeSum
from graphdsl.array.gradient_ops import SumLike
from graphdsl.array.reductions import Max, Min, Prod, Reduction, Sum
from graphdsl.array.sorting import Sort
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.dtypes import FLOAT
from graphdsl.ir.types.shapes import TensorType
from graphdsl.ir.types.sizes.dims import Dim, Size, max_size
from graphdsl.lower.bounds import may_be_one
from graphdsl.lower.builder import Builder
from graphdsl.lower.forms import Window
from graphdsl.lower.registry import lowers
from graphdsl.lower.rules.arithmetic import as_product
from graphdsl.lower.rules.extrema import narrowed
from graphdsl.lower.values import Value


@lowers(Sum, Prod)
def _accumulate(b: Builder, op: Reduction, out: TensorType, x: Value) -> Value:
    name, initial = ("add", 0) if isinstance(op, Sum) else ("multiply", 1)
    total = b.reshape(b.convert(b.reduce(name, b.widen(x), initial, op.axes), out.dtype), out.shape)
    return total if isinstance(op, Sum) else as_product(total)


@lowers(SumLike)
def _sum_like(b: Builder, op: SumLike, out: TensorType, x: Value, like: Value) -> Value:
    padded = (1,) * (len(x.shape) - len(like.shape)) + like.shape
    shape: list[Size] = []
    axes = []
    for kept, size in zip(padded, x.shape, strict=True):
        if kept != size and may_be_one(kept):
            axes.append(len(shape))
            if kept != 1:  # a run decides: the axis is cut into copies, of which there may be one
                shape.append(size // max_size(kept, 1))
        shape.append(size if kept == 1 else kept)
    x = b.reshape(x, shape)
    return b.reshape(
        b.convert(b.reduce("add", b.widen(x), 0, axes), out.dtype) if axes else x, out.shape
    )


@lowers(Max, Min)
def _extreme(b: Builder, op: Reduction, out: TensorType, x: Value) -> Value:
    lowest, highest = dtypes.limits(x.dtype)
    name, initial = ("maximum", lowest) if isinstance(op, Max) else ("minimum", highest)
    return b.reshape(b.reduce(name, narrowed(b, name, x, op.axes), initial, op.axes), out.shape)


@lowers(CumulativeSum, CumulativeProd)
def _cumulative(b: Builder, op: Cumulative, out: TensorType, x: Value) -> Value:
    name, initial = ("add", 0) if isinstance(op, CumulativeSum) else ("multiply", 1)
    if x.type.is_empty:
        return b.constant(initial, out)
    windows: list[Window] = [(1, 1, (0, 0))] * len(x.shape)
    size = x.shape[op.axis or 0]
    if isinstance(size, Dim):  # a window cannot be empty, and one of 1 needs other padding
        size = max_size(size, 2)
    windows[op.axis or 0] = (size, 1, (size - 1 + op.include_initial, 0))
    if x.dtype.kind == "uint":  # IREE gets these wrong, and signed ones have the same bits
        signed = b.bitcast(x, dtypes.as_dtype(f"int{x.dtype.bits}"))
        return b.bitcast(b.reduce_window(name, signed, initial, out.shape, windows), out.dtype)
    return b.convert(b.reduce_window(name, b.widen(x), initial, out.shape, windows), out.dtype)


@lowers(Sort)
def _sort(b: Builder, op: Sort, out: TensorType, x: Value) -> Sequence[Value]:
    return sort(b, x, op.axis % len(x.shape), op.descending)


def sort(b: Builder, x: Value, axis: int, descending: bool = False) -> Sequence[Value]:
    """The sorted values, and the positions that they came from."""

    keys, kind = x, ""
    if x.dtype in FLOAT:  # the total order is NumPy's, once there is one zero and one NaN
        keys = b.select(b.compare("NE", x, x), float("nan"), b.select(b.compare("EQ", x, 0), 0, x))
        kind = "TOTALORDER"
        if b.target.standalone:  # StableHLO's interpreter ignores TOTALORDER
            keys, kind = _ordered_bits(b, keys), "SIGNED"

    def comparator(first: Value, second: Value, *_: Value) -> list[Value]:
        # XLA knows this plain form, and turns a descending sort that is then sliced into a top-k.
        compare = f"compare {'GT' if descending else 'LT'},"
        return [b.call(compare, [first, second], TensorType(dtypes.bool_, ()), kind)]

    operands = [keys, b.iota(TensorType(dtypes.int32, x.shape), axis), *([x] if kind else [])]
    keys, positions, *originals = b.sort(operands, axis, comparator)
    return [originals[0] if originals else keys, positions]


def _ordered_bits(b: Builder, x: Value) -> Value:
    """Integers in the total order of some floats: their bits, reversed among the negative ones."""
    bits = b.bitcast(x, dtypes.as_dtype(f"int{x.dtype.bits}"))
    flipped = b.map("xor", bits, dtypes.limits(bits.dtype)[1])
    return b.select(b.compare("LT", bits, 0), flipped, bits)
