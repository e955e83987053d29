"""Python's basic indexing, with bounds that may be symbolic."""

from types import EllipsisType
from typing import Any, Self, TypeAlias

from graphdsl.array.builders import build
from graphdsl.ir.nodes import Operand, Output
from graphdsl.ir.opdef.batches import Batch
from graphdsl.ir.opdef.constraints import Fault, require
from graphdsl.ir.opdef.fields import Field, Input, result
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.opdef.samples import Gen
from graphdsl.ir.scope import Scope
from graphdsl.ir.types.dtypes import DATA, Array
from graphdsl.ir.types.shapes import TensorType
from graphdsl.ir.types.sizes.dims import (
    Dim,
    Size,
    follows_from_sizes,
    max_size,
    min_size,
    read_size,
)

KeyItem: TypeAlias = int | Dim | slice | EllipsisType | None

_ENDS_OF_INT64 = {2**63 - 1: 1, 1 - 2**63: -1, -(2**63): -1}


def _position(value: Any) -> Size:
    try:
        return read_size(None if isinstance(value, str) else value)
    except TypeError:
        raise TypeError(f"a position is an integer or a Dim, not {value!r}") from None


def key_item(item: Any) -> KeyItem:
    if not isinstance(item, slice):
        return item if item is None or item is ... else _position(item)
    start, stop, step = (
        None if n is None else _position(n) for n in (item.start, item.stop, item.step)
    )
    if isinstance(step, Dim) or step == 0:
        raise ValueError(f"a step must be an integer other than 0, not {step}")
    return slice(start, stop, step)


class KeyAttr(Field[KeyItem | tuple[KeyItem, ...], tuple[KeyItem, ...]]):
    """An attribute that holds the key of `x[key]`, as a tuple."""

    HOLDS_SIZES = True

    @staticmethod
    def convert(value: Any) -> tuple[KeyItem, ...]:
        return tuple(map(key_item, value if isinstance(value, tuple) else (value,)))


def spelled_out(x: Output, key: tuple[Any, ...]) -> list[Any]:
    """`key` with a whole slice for each axis that `...`, or the end of the key, stands for."""
    used = sum(item is not None and item is not ... for item in key)
    ellipses = [position for position, item in enumerate(key) if item is ...]
    if len(ellipses) > 1:
        raise Fault("an index can have only one ...")
    if used > len(x.shape):
        raise Fault(f"there are {used} indices, which is too many for {x.type}")
    at = ellipses[0] if ellipses else len(key)
    return [*key[:at], *[slice(None)] * (len(x.shape) - used), *key[at + 1 :]]


def check_position(x: Output, axis: int, position: Size) -> None:
    size = x.shape[axis]
    reason = f"index {position} is out of range for axis {axis}, of size {size}"
    require(size >= position + 1, reason, (x, axis))
    require(size >= -position, reason, (x, axis))


def sliced_shape(x: Output, key: tuple[KeyItem, ...]) -> list[Size]:
    shape: list[Size] = []
    axes = iter(enumerate(x.shape))
    for item in spelled_out(x, key):
        if item is None:
            shape.append(1)
            continue
        axis, size = next(axes)
        if isinstance(item, slice):
            shape.append(slice_length(item, size))
        else:
            check_position(x, axis, item)
    return shape


class Slice(Op):
    """`x[key]` by basic indexing: the key holds integers, Dims, slices, None and `...`."""

    RAISES = (IndexError,)
    MOVED_INPUTS = ("x",)

    x: Input
    key: KeyAttr
    y: Output = result()

    def infer(self) -> TensorType:
        return TensorType(self.x.dtype, sliced_shape(self.x, self.key))

    def reference(self, x: Array) -> Any:
        return x[self.key]

    def vjp(self, scope: Scope, dy: Output) -> Any:
        from graphdsl.array.gradient_ops import Unslice  # which is built on this module

        return build(Unslice, dy, self.x, self.key)

    def vmap(self, batch: Batch) -> Any:
        return batch.again(key=(slice(None), *self.key))

    @classmethod
    def sample(cls, g: Gen) -> Self:
        x = g.tensor(DATA, min_rank=1)
        key = [sample_key_item(g, size) for size in x.shape]
        start = g.integer(0, len(key))
        if g.flag():
            key[start : g.integer(start, len(key))] = [...]
        if g.flag():
            key.insert(g.integer(0, len(key)), None)
        return cls(x, tuple(key))


def sample_key_item(g: Gen, size: Size) -> KeyItem:
    def bound() -> Size | None:
        kind, offset = g.choice(["none", "integer", "near the size", "size"]), g.integer(-4, 4)
        if kind == "size":
            return g.size() * g.choice([1, -1])
        return None if kind == "none" else offset if kind == "integer" else size + offset

    length = g.value_of(size)
    if length and g.choice([False, False, True]):
        return g.choice([g.integer(-length, length - 1), size - 1])
    return slice(bound(), bound(), g.choice([None, 2, -1, 3, -2]))


def slice_length(item: slice, size: Size) -> Size:
    """How many elements Python's slice takes from a sequence of length `size`."""
    ends = (item.start, item.stop)
    if not any(isinstance(each, Dim) for each in (size, *ends)):
        return len(range(int(size))[item])
    step = item.step or 1
    # Exporters write "to the end" as an end of int64.
    start, stop = (_side_beyond(end) * (1 if step > 0 else -1) for end in ends)
    if start > 0 or stop < 0:
        return 0
    ends = (None if start else item.start, None if stop else item.stop)
    exact = _length(size, step, *(_from_front(end, size, sure=True) for end in ends))
    # `x[:n - 1]` counts from the back at n = 0, yet has the length that it appears to.
    apparent = _length(size, step, *(_from_front(end, size, sure=False) for end in ends))
    return apparent if apparent == exact else exact


def _side_beyond(position: Size | None) -> int:
    """1 for the greatest int64, which is past the end of every axis, -1 for the least, or 0."""
    return _ENDS_OF_INT64.get(position, 0) if isinstance(position, int) else 0


def _from_front(position: Size | None, size: Size, sure: bool) -> Size | None:
    if position is None:
        return None
    negative = False if follows_from_sizes(position >= 0, [size]) else position < 0
    if isinstance(negative, bool):
        return position + size * negative
    if sure:
        return position + size * min_size(1, max_size(0, -position))
    return position + size if (position <= 0) is True else position


def _length(size: Size, step: int, start: Size | None, stop: Size | None) -> Size:
    if step < 0:
        start, stop = (None if end is None else size - 1 - end for end in (start, stop))
    lows, highs = [0, start], [size, stop]
    spans = [high - low for high in highs for low in lows if high is not None and low is not None]
    count = (min_size(*spans) + abs(step) - 1) // abs(step)
    return count if follows_from_sizes(count >= 0, [size]) else max_size(count, 0)


def along(
    x: Operand, axis: int, start: Size | None, stop: Size | None, step: int | None = None
) -> Output:
    """`x[start:stop:step]` on the given axis, with the other axes whole."""
    whole, part = (slice(None),), (slice(start, stop, step),)
    return build(Slice, x, whole * axis + part if axis >= 0 else (..., *part, *whole * (-axis - 1)))
