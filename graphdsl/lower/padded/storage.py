"""How a tensor whose sizes vary is stored: in the leading corner of a static one.

The rest of the static tensor is padding, and may hold anything.
"""

import functools
import math
from collections.abc import Iterable, Sequence

import attrs

from graphdsl.ir.types import dtypes
from graphdsl.ir.types.shapes import TensorType
from graphdsl.ir.types.sizes.dims import Dim, Size
from graphdsl.lower.bounds import capacity, highest, lowest
from graphdsl.lower.builder import Builder
from graphdsl.lower.spans import Span
from graphdsl.lower.values import Value

MOST_BYTES = 2**28
"""Of one padded tensor. Every run or turn pays for the whole of it, however little is in use."""


class NoPaddedFormError(Exception):
    """An op cannot be written on padded tensors, so each shape needs a program of its own."""


def room(size: Size) -> int:
    """The length of the axis that stores one of this size."""
    if (found := capacity(size)) is None:
        raise NoPaddedFormError(f"the size {size} is not known inside the program")
    return found


def stored_type(type_: TensorType) -> TensorType:
    if type_.is_static:
        return type_
    return _affordable(TensorType(type_.dtype, map(room, type_.shape)))


def _affordable(type_: TensorType) -> TensorType:
    if math.prod(max(int(n), 1) for n in type_.shape) * type_.dtype.dtype.itemsize > MOST_BYTES:
        raise NoPaddedFormError(f"a padded tensor would be {type_}, which is too large")
    return type_


def stored(x: Value) -> Value:
    """The static tensor that holds `x`, padding included."""
    return x if x.type.is_static else attrs.evolve(x, type=stored_type(x.type))


def lengths(x: Value) -> list[int]:
    return list(map(room, x.shape))


def holding(b: Builder, whole: Value, shape: Sequence[Size]) -> Value:
    """The tensor of this shape that is in the leading corner of the static tensor `whole`."""
    type_ = TensorType(whole.dtype, shape)
    fitted = resized(b, whole, list(map(int, stored_type(type_).shape)))
    return attrs.evolve(whole, name=fitted.name, type=type_)


def resized(b: Builder, whole: Value, shape: Sequence[int]) -> Value:
    return window(b, whole, [0] * len(shape), shape)


def window(
    b: Builder,
    whole: Value,
    starts: Sequence[Size],
    shape: Sequence[int],
    fill: Value | None = None,
) -> Value:
    """A part of a static tensor. Where it reaches past either end, it has `fill` or zeros."""
    # A part that is wholly outside holds only the fill, so it need be no further out than that.
    axes = list(zip(starts, shape, lengths(whole), strict=True))
    before = [min(max(-lowest(start), 0), wanted) for start, wanted, _ in axes]
    after = [min(max(highest(start) + wanted - had, 0), wanted) for start, wanted, had in axes]
    if any(before) or any(after):
        whole = b.pad(whole, list(zip(before, after, strict=True)), fill)
        _affordable(whole.type)
    shifted = [start + added for start, added in zip(starts, before, strict=True)]
    if any(isinstance(start, Dim) for start in shifted):
        return b.dynamic_slice(whole, list(map(b.size, shifted)), shape)  # which clamps the starts
    ends = zip(map(int, shifted), shape, lengths(whole), strict=True)
    return b.slice(whole, [Span(min(max(at, 0), had - n), n) for at, n, had in ends])


def is_element(b: Builder, shape: Sequence[Size], axes: Iterable[int]) -> Value | None:
    """A static mask that is false in the padding of these axes, or None if they have none."""
    positions = stored_type(TensorType(dtypes.int32, shape))
    inside = [
        b.compare("LT", b.iota(positions, axis), b.broadcast(end, positions.shape))
        for axis in axes
        if isinstance(shape[axis], Dim)
        for end in [b.size(shape[axis], dtypes.int32)]
    ]
    return functools.reduce(functools.partial(b.map, "and"), inside) if inside else None


def masked(b: Builder, x: Value, fill: Value, axes: Iterable[int] | None = None) -> Value:
    """The static tensor that holds `x`, with the scalar `fill` in the padding of some axes."""
    whole = stored(x)
    inside = is_element(b, x.shape, range(len(x.shape)) if axes is None else axes)
    return b.select(inside, whole, b.broadcast(fill, whole.shape)) if inside else whole
