"""Reshapes of padded tensors, in which padding lies between the elements."""

import math
from collections.abc import Sequence

from graphdsl.ir.types import dtypes
from graphdsl.ir.types.shapes import TensorType
from graphdsl.ir.types.sizes.dims import Dim, Size, max_size, product
from graphdsl.lower.builder import Builder
from graphdsl.lower.padded.storage import holding, resized, room, stored, stored_type
from graphdsl.lower.values import Value


def reshaped(b: Builder, x: Value, type_: TensorType) -> Value:
    if x.type.is_empty or type_.is_empty:
        return b.zeros(type_)
    (old, old_room), (new, new_room) = _merged(x.shape), _merged(type_.shape)
    whole = b.reshape(stored(x), old_room)
    # The numbers of elements are equal, so the last sizes agree if the others do.
    if len(old) == len(new) and old[:-1] == new[:-1]:
        moved = resized(b, whole, new_room)
    else:
        places = _places(b, _numbers(b, new, new_room), old, old_room)
        flat, vectors = b.reshape(whole, [math.prod(old_room)]), b.reshape(places, [*new_room, 1])
        moved = b.gather(flat, vectors, 0, TensorType(x.dtype, new_room))
    return holding(b, b.reshape(moved, stored_type(type_).shape), type_.shape)


def _merged(shape: Sequence[Size]) -> tuple[list[Size], list[int]]:
    """The sizes and the stored lengths, with each static axis merged into the one before it.

    That moves no element, since only an axis that varies has padding.
    """
    groups: list[list[Size]] = [[]]
    for size in shape:
        if isinstance(size, Dim):
            groups.append([])
        groups[-1].append(size)
    return [product(*each) for each in groups], [math.prod(map(room, each)) for each in groups]


def _numbers(b: Builder, sizes: Sequence[Size], lengths: Sequence[int]) -> Value:
    """Each element's number in row-major order, in which padding does not count."""
    type_ = TensorType(dtypes.int32, lengths)
    numbers = b.iota(type_, 0)
    for axis, size in enumerate(sizes[1:], 1):
        numbers = b.map("add", b.map("multiply", numbers, size), b.iota(type_, axis))
    return numbers


def _places(b: Builder, numbers: Value, sizes: Sequence[Size], lengths: Sequence[int]) -> Value:
    """Where the elements with these numbers are stored, with the padding counted."""
    places, stride = b.like(0, numbers), 1
    for size, length in zip(sizes[:0:-1], lengths[:0:-1], strict=True):
        divisor = b.like(max_size(size, 1), numbers)
        position = b.map("remainder", numbers, divisor)
        places = b.map("add", places, b.map("multiply", position, stride))
        numbers, stride = b.map("divide", numbers, divisor), stride * length
    return b.map("add", places, b.map("multiply", numbers, stride))
