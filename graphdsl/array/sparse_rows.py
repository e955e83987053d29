"""Merges the sparse cotangents of a large table into rows that an optimiser can update."""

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


def joined(terms: Sequence[Rows], length: Size) -> tuple[Output, Output]:
    """Concatenates sparse cotangents of a table of `length` rows into `(positions, rows)`.

    Each term's `mode` is applied here, so that the positions can be used with `mode="strict"`.
    """
    wide = any(
        term.indices.dtype not in (dtypes.int8, dtypes.int16, dtypes.int32) for term in terms
    )
    positions, rows = [], []
    for term in terms:
        count = product(*term.indices.shape)
        indices = astype(
            reshape(term.indices, [count]),
            dtypes.int64 if wide or length >= 2**31 else dtypes.int32,
        )
        if term.mode == "raise":  # an index out of range is kept, so the error can name it
            indices = where((indices < 0) & (indices >= -length), indices + length, indices)
        positions.append(clip(indices, 0, length - 1) if term.mode == "clip" else indices)
        rows.append(reshape(term.values, [count, *term.values.shape[len(term.indices.shape) :]]))
    return (concat(positions), concat(rows)) if terms[1:] else (positions[0], rows[0])


def summed(positions: Output, rows: Output) -> tuple[Output, Output]:
    """Sorts `positions`, and gives each one the sum of all the `rows` at that position.

    A repeated position stays, with the same sum each time: dropping it would make the shapes depend
    on the data, which needs the host.
    """
    order = argsort(positions)
    positions, rows = (take(x, order, axis=0, mode="clip") for x in (positions, rows))
    places = arange(positions.shape[0])
    is_first = (places == 0) | (positions != take(positions, places - 1, axis=0, mode="clip"))
    groups = cumulative_sum(is_first) - 1
    sums = take(segment_sum(rows, groups, positions.shape[0]), groups, axis=0, mode="clip")
    return positions, sums
