"""The largest or smallest of each row by way of slices, which XLA's CPU compiler vectorises."""

import functools
from collections.abc import Sequence

from graphdsl.lower.builder import Builder
from graphdsl.lower.values import Value

_WIDTH = 32  # XLA reduces a longer axis in windows, one element at a time
_MOST_SLICES = 32  # each one adds to the compile time


def narrowed(b: Builder, name: str, x: Value, axes: Sequence[int]) -> Value:
    """A tensor with shorter rows and the same extrema, if the target asks for it, or else `x`."""
    is_by_rows = list(axes) == [len(x.shape) - 1] and not x.type.is_empty
    if not (b.target.unroll_extrema and is_by_rows and x.type.is_static):
        return x
    *outer, length = map(int, x.shape)
    if not _WIDTH < length <= _WIDTH * _MOST_SLICES:
        return x
    # The last slice may overlap the one before, which changes no extremum.
    starts = [*range(0, length - _WIDTH, _WIDTH), length - _WIDTH]
    slices = (b.slice(x, [*map(range, outer), range(at, at + _WIDTH)]) for at in starts)
    return functools.reduce(functools.partial(b.map, name), slices)
