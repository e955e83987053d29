"""Gradients that are a few rows of a large table, brought to a form that an update can use."""

from collections.abc import Sequence

from graphdsl.array.arithmetic import clip
from graphdsl.array.casts import astype
from graphdsl.array.cumulative import cumulative_sum
from graphdsl.array.indexing import Rows, take
from graphdsl.array.joins import concat
from graphdsl.array.logic import where
from graphdsl.array.ranges import arange
from graphdsl.array.reshapes import reshape
from graphdsl.array.scatters import segment_sum
from graphdsl.array.sorting import argsort
from graphdsl.ir.nodes import Output
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.sizes.dims import Size, product


def joined(parts: Sequence[Rows], length: Size) -> tuple[Output, Output]:
    """One vector of positions from 0 up in a table of `length` rows, and the row for each."""
    wide = any(
        part.indices.dtype not in (dtypes.int8, dtypes.int16, dtypes.int32) for part in parts
    )
    positions, rows = [], []
    for part in parts:
        count = product(*part.indices.shape)
        indices = astype(
            reshape(part.indices, [count]),
            dtypes.int64 if wide or length >= 2**31 else dtypes.int32,
        )
        if part.mode == "raise":  # one that is out of range stays as it is, for the error to name
            indices = where((indices < 0) & (indices >= -length), indices + length, indices)
        positions.append(clip(indices, 0, length - 1) if part.mode == "clip" else indices)
        rows.append(reshape(part.values, [count, *part.values.shape[len(part.indices.shape) :]]))
    return (concat(positions), concat(rows)) if parts[1:] else (positions[0], rows[0])


def summed(positions: Output, rows: Output) -> tuple[Output, Output]:
    """The positions in order, each with the sum of all its rows, in shapes that need no host.

    A position may still repeat, and then has the same sum each time.
    """
    order = argsort(positions)
    positions, rows = (take(x, order, axis=0, mode="clip") for x in (positions, rows))
    places = arange(positions.shape[0])
    is_first = (places == 0) | (positions != take(positions, places - 1, axis=0, mode="clip"))
    groups = cumulative_sum(is_first) - 1
    sums = take(segment_sum(rows, groups, positions.shape[0]), groups, axis=0, mode="clip")
    return positions, sums
