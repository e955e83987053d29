"""Rules for the ops that make, move or rearrange elements."""

from collections.abc import Sequence

from graphdsl.array.joining import Concat, Pad
from graphdsl.array.shaping import BroadcastTo, Reshape, Transpose
from graphdsl.array.slicing import Slice, spelled_out
from graphdsl.array.sources import Identity, StopGradient
from graphdsl.ir.leaves import Const, SizeValue
from graphdsl.ir.shapes import TensorType
from graphdsl.lower import syntax
from graphdsl.lower.builder import RULES, Builder, Value, function_type, lowers

RULES.update(
    {
        Const: lambda b, op, out: b.constant(op.value, out),
        SizeValue: lambda b, op, out: b.constant(op.reference(), out),
        Identity: lambda b, op, out, x: x,
        StopGradient: lambda b, op, out, x: x,
        Reshape: lambda b, op, out, x: b.reshape(x, out.shape),
        BroadcastTo: lambda b, op, out, x: b.broadcast(x, out.shape),
    }
)


@lowers(Transpose)
def _transpose(b: Builder, op: Transpose, out: TensorType, x: Value) -> Value:
    return b.call("transpose", [x], out, f"dims = {syntax.integers(op.order)}")


@lowers(Concat)
def _concat(b: Builder, op: Concat, out: TensorType, arrays: Sequence[Value]) -> Value:
    return b.concatenate(arrays, op.axis % len(out.shape))


@lowers(Pad)
def _pad(b: Builder, op: Pad, out: TensorType, x: Value, value: Value | None) -> Value:
    low, high = (syntax.integers(pair[end] for pair in op.pairs) for end in (0, 1))
    options = f"low = {low}, high = {high}, interior = {[0] * len(x.shape)}"
    return b.call("pad", [x, value or b.scalar(0, x.dtype)], out, options) if x.shape else x


@lowers(Slice)
def _slice(b: Builder, op: Slice, out: TensorType, x: Value) -> Value:
    items = [item for item in spelled_out(op.x, op.key) if item is not None]
    picks = [
        range(size)[item if isinstance(item, slice) else slice(item, item + 1 or None)]
        for item, size in zip(items, x.shape, strict=True)
    ]
    type_ = TensorType(x.dtype, map(len, picks))
    if type_ is not x.type:
        forwards = (pick if pick.step > 0 else pick[::-1] for pick in picks)
        # A step past the end of the axis may be too large for MLIR's integers.
        ranges = (f"{p[0]}:{p[-1] + 1}:{p.step if len(p) > 1 else 1}" for p in forwards)
        x = b.emit(
            f"slice {x.name} {syntax.integers(ranges)} : {function_type([x], [type_])}", type_
        )
    if backwards := [axis for axis, pick in enumerate(picks) if pick.step < 0]:
        x = b.emit(f"reverse {x.name}, dims = {backwards} : {syntax.tensor(type_)}", type_)
    return b.reshape(x, out.shape)
