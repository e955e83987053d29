"""Rules for the ops that make, move or rearrange elements."""

from collections.abc import Sequence
from typing import Any

from graphdsl.array.gradient_ops import Unslice
from graphdsl.array.joins import Concat
from graphdsl.array.padding import Pad
from graphdsl.array.ranges import Arange
from graphdsl.array.reshapes import BroadcastTo, Reshape, Transpose
from graphdsl.array.sharding import Shard
from graphdsl.array.sizes import EnsureShape, NameSizes, Require
from graphdsl.array.slicing import Slice, spelled_out
from graphdsl.array.sources import Identity, StopGradient
from graphdsl.ir.nodes import Output
from graphdsl.ir.opdef.builtin import Const, SizeValue
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.conversion import compact
from graphdsl.ir.types.dtypes import DType
from graphdsl.ir.types.shapes import TensorType
from graphdsl.ir.types.sizes.dims import Dim, Size, Truth
from graphdsl.lower.bounds import highest, lowest
from graphdsl.lower.effects import Effects
from graphdsl.lower.lowering import Lowering
from graphdsl.lower.registry import RULES, lowers
from graphdsl.lower.rules.arithmetic import cast
from graphdsl.lower.spans import Span
from graphdsl.lower.values import Value

_FINITE_FLOAT16 = -65519, 65519

RULES.update(
    {
        Identity: lambda b, op, out, x: x,
        StopGradient: lambda b, op, out, x: x,
        Shard: lambda b, op, out, x: b.split(x, op.sharding or ()),
        EnsureShape: lambda b, op, out, x: x,
        NameSizes: lambda b, op, out, x: x,
        Require: lambda b, op, out, x: x,
        Reshape: lambda b, op, out, x: b.reshape(x, out.shape),
        BroadcastTo: lambda b, op, out, x: b.broadcast(x, out.shape),
    }
)


@lowers(Const)
def _const(b: Effects, op: Const, out: TensorType) -> Value:
    value = compact(op.value)
    if out.dtype not in dtypes.INEXACT:
        return b.constant(value, out)
    # A repeated element is sealed before it is spread, so that it takes no memory.
    result = b.broadcast(b.sealed(b.constant(value, TensorType(out.dtype, value.shape))), out.shape)
    result.literal = value
    return result


@lowers(SizeValue)
def _size_value(b: Lowering, op: SizeValue, out: TensorType) -> Value:
    if not isinstance(op.value, Dim):
        return b.sealed(b.constant(op.reference(), out))
    if out.dtype is dtypes.bool_:
        return b.compare("NE", b.size(op.value), 0)
    if out.dtype in dtypes.INTEGER or out.dtype is dtypes.float16:
        _require_fit(b, op.value, out.dtype)
    return cast(b, op, out, b.size(op.value))


def _require_fit(b: Lowering, size: Size, dtype: DType, unless: Truth = False) -> None:
    """Requires what a type rule can check only of an integer: that `dtype` holds it."""
    low, high = _FINITE_FLOAT16 if dtype is dtypes.float16 else map(int, dtypes.limits(dtype))
    reason = f"the size {size} must fit in {dtype}"
    if lowest(size) < low:
        b.require((size >= low) | unless, reason)
    if highest(size) > high:
        b.require((size <= high) | unless, reason)


@lowers(Transpose)
def _transpose(b: Effects, op: Transpose, out: TensorType, x: Value) -> Value:
    return b.transpose(x, op.order)


@lowers(Concat)
def _concat(b: Effects, op: Concat, out: TensorType, arrays: Sequence[Value]) -> Value:
    return b.concatenate(arrays, op.axis % len(out.shape))


@lowers(Pad)
def _pad(b: Effects, op: Pad, out: TensorType, x: Value, value: Value | None) -> Value:
    return b.pad(x, op.pairs, value)


def _picks(x: Output, key: tuple[Any, ...]) -> list[Span]:
    items = [item for item in spelled_out(x, key) if item is not None]
    return [Span.picked(item, size) for item, size in zip(items, x.shape, strict=True)]


@lowers(Slice)
def _slice(b: Effects, op: Slice, out: TensorType, x: Value) -> Value:
    return b.reshape(b.slice(x, _picks(op.x, op.key)), out.shape)


@lowers(Unslice)
def _unslice(b: Effects, op: Unslice, out: TensorType, x: Value, like: Value) -> Value:
    if x.type.is_empty or not out.shape:
        return b.zeros(out) if out.shape else b.reshape(x, ())
    picks = _picks(op.like, op.key)
    x = b.reverse(
        b.reshape(x, [pick.length for pick in picks]),
        [a for a, pick in enumerate(picks) if pick.step < 0],
    )
    ends = zip(picks, like.shape, strict=True)
    widths = [(pick.low, size - pick.low - pick.extent) for pick, size in ends]
    return b.pad(x, widths, gaps=[pick.stride - 1 for pick in picks])


@lowers(Arange)
def _arange(b: Lowering, op: Arange, out: TensorType) -> Value:
    (count,) = out.shape
    ends = op.start, op.start + (count - 1) * op.step
    for end in ends if any(isinstance(end, Dim) for end in ends) else ():
        _require_fit(b, end, out.dtype if out.dtype in dtypes.INTEGER else dtypes.int64, count <= 0)
    low, high = min(map(lowest, ends)), max(map(highest, ends))
    wide = dtypes.int32 if max(-low, high) < 2**31 else dtypes.int64 if low < 0 else dtypes.uint64
    # Unsigned arithmetic wraps around, so this is right wherever the results fit.
    values = b.iota(TensorType(dtypes.as_dtype(f"uint{wide.bits}"), out.shape), 0)
    if (op.start, op.step) != (0, 1):
        scaled = b.map("multiply", values, op.step % 2**wide.bits)
        start = op.start if isinstance(op.start, Dim) else op.start % 2**wide.bits
        values = b.map("add", scaled, start)
    return cast(b, op, out, b.bitcast(values, wide))
