"""Rules for the ops that make, move or rearrange elements."""

from collections.abc import Sequence
from typing import Any

from graphdsl.array.gradient_ops import Unslice
from graphdsl.array.joins import Concat
from graphdsl.array.padding import Pad
from graphdsl.array.ranges import Arange
from graphdsl.array.reshapes import BroadcastTo, EnsureShape, Reshape, Transpose
from graphdsl.array.sharding import Shard
from graphdsl.array.slicing import Slice, spelled_out
from graphdsl.array.sources import Identity, StopGradient
from graphdsl.ir.nodes import Output
from graphdsl.ir.opdef.builtin import Const, SizeValue
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.conversion import compact
from graphdsl.ir.types.shapes import TensorType
from graphdsl.lower import syntax
from graphdsl.lower.builder import Value
from graphdsl.lower.effects import Effects
from graphdsl.lower.registry import RULES, lowers
from graphdsl.lower.rules.arithmetic import cast

RULES.update(
    {
        SizeValue: lambda b, op, out: b.sealed(b.constant(op.reference(), out)),
        Identity: lambda b, op, out, x: x,
        StopGradient: lambda b, op, out, x: x,
        Shard: lambda b, op, out, x: b.split(x, op.sharding or ()),
        EnsureShape: lambda b, op, out, x: x,
        Reshape: lambda b, op, out, x: b.reshape(x, out.shape),
        BroadcastTo: lambda b, op, out, x: b.broadcast(x, out.shape),
    }
)


@lowers(Const)
def _const(b: Effects, op: Const, out: TensorType) -> Value:
    value = compact(op.value)
    if out.dtype not in dtypes.FLOAT:
        return b.constant(value, out)
    # A repeated element is sealed before it is spread, so that it takes no memory.
    result = b.broadcast(b.sealed(b.constant(value, TensorType(out.dtype, value.shape))), out.shape)
    result.literal = value
    return result


@lowers(Transpose)
def _transpose(b: Effects, op: Transpose, out: TensorType, x: Value) -> Value:
    return b.call("transpose", [x], out, f"dims = {syntax.integers(op.order)}")


@lowers(Concat)
def _concat(b: Effects, op: Concat, out: TensorType, arrays: Sequence[Value]) -> Value:
    return b.concatenate(arrays, op.axis % len(out.shape))


@lowers(Pad)
def _pad(b: Effects, op: Pad, out: TensorType, x: Value, value: Value | None) -> Value:
    return b.pad(x, op.pairs, value)


def _picks(x: Output, key: tuple[Any, ...]) -> list[range]:
    items = [item for item in spelled_out(x, key) if item is not None]
    return [
        range(size)[item if isinstance(item, slice) else slice(item, item + 1 or None)]
        for item, size in zip(items, x.shape, strict=True)
    ]


@lowers(Slice)
def _slice(b: Effects, op: Slice, out: TensorType, x: Value) -> Value:
    return b.reshape(b.slice(x, _picks(op.x, op.key)), out.shape)


@lowers(Unslice)
def _unslice(b: Effects, op: Unslice, out: TensorType, x: Value, like: Value) -> Value:
    if x.type.is_empty or not out.shape:
        return b.zeros(out) if out.shape else b.reshape(x, ())
    picks = _picks(op.like, op.key)
    x = b.reverse(
        b.reshape(x, list(map(len, picks))), [a for a, pick in enumerate(picks) if pick.step < 0]
    )
    low = [min(pick[0], pick[-1]) for pick in picks]
    high = [size - 1 - max(pick[0], pick[-1]) for pick, size in zip(picks, like.shape, strict=True)]
    gaps = [abs(pick.step) - 1 if pick[1:] else 0 for pick in picks]
    return b.pad(x, list(zip(low, high, strict=True)), gaps=gaps)


@lowers(Arange)
def _arange(b: Effects, op: Arange, out: TensorType) -> Value:
    numbers = range(int(op.start), int(op.stop), op.step)
    low, high = sorted([numbers[0], numbers[-1]])
    wide = dtypes.int32 if max(-low, high) < 2**31 else dtypes.int64 if low < 0 else dtypes.uint64
    # Unsigned arithmetic wraps around, so this is right wherever the results fit.
    values = b.iota(TensorType(dtypes.as_dtype(f"uint{wide.bits}"), out.shape), 0)
    if (numbers.start, numbers.step) != (0, 1):
        scaled = b.map("multiply", values, numbers.step % 2**wide.bits)
        values = b.map("add", scaled, numbers.start % 2**wide.bits)
    return cast(b, op, out, b.bitcast(values, wide))
