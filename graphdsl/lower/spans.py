"""Span, which is to sizes what Python's `range` is to integers."""

from typing import NamedTuple

from graphdsl.array.slicing import slice_length
from graphdsl.ir.types.sizes.dims import Dim, Size, max_size, min_size


class Span(NamedTuple):
    """`length` positions on an axis, from `first` on by `step`."""

    first: Size
    length: Size
    step: int = 1

    @staticmethod
    def of(positions: range) -> "Span":
        return Span(positions.start, len(positions), positions.step)

    @staticmethod
    def picked(item: slice | Size, size: Size) -> "Span":
        """The positions that a slice or an index picks on an axis of this size."""
        if not isinstance(item, slice):
            return Span(_from_front(item, size), 1)
        if not any(isinstance(each, Dim) for each in (size, item.start, item.stop)):
            return Span.of(range(int(size))[item])
        step = item.step or 1
        low, high = (0, size) if step > 0 else (-1, size - 1)
        if item.start is None:
            first = low if step > 0 else high
        else:
            first = max_size(low, min_size(_from_front(item.start, size), high))
        return Span(first, slice_length(item, size), step)

    @property
    def stride(self) -> int:
        """The distance between positions. A step past the axis's end may not fit in an int64."""
        return 1 if self.length == 1 else abs(self.step)

    @property
    def extent(self) -> Size:
        """How many elements there are from the lowest position to the highest."""
        if self.stride == 1:
            return self.length
        extent = (self.length - 1) * self.stride + 1
        return max(extent, 0) if isinstance(extent, int) else max_size(extent, 0)

    @property
    def low(self) -> Size:
        """The lowest position. If there is none, it is still from 0 to the size of the axis."""
        return self.first if self.step > 0 else self.first - self.extent + 1


def _from_front(position: Size, size: Size) -> Size:
    is_negative = position < 0
    if isinstance(is_negative, bool):
        return position + size * is_negative
    return position + size * min_size(1, max_size(0, -position))
