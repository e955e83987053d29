"""Rules for indexing by tensors."""

import math
from collections.abc import Sequence

import numpy as np

from graphdsl.array.dynamic_slices import DynamicSlice, DynamicUpdateSlice
from graphdsl.array.indexing import Gather, Mode, out_of_range
from graphdsl.array.scatters import Scatter, ScatterAdd
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.dtypes import DType
from graphdsl.ir.types.shapes import Shape, TensorType
from graphdsl.ir.types.sizes.dims import Size, min_size
from graphdsl.lower.bounds import highest, lowest
from graphdsl.lower.effects import Effects
from graphdsl.lower.registry import lowers
from graphdsl.lower.rules.reductions import sort
from graphdsl.lower.spans import Span
from graphdsl.lower.values import Value


def position_dtype(*sizes: Size) -> DType:
    return dtypes.int32 if all(highest(size) < 2**31 - 1 for size in sizes) else dtypes.int64


def _in_range(
    b: Effects,
    index: Value,
    size: Size,
    mode: Mode,
    span: Size = 1,
    used: Sequence[Size] | None = None,
) -> Value:
    """Checks or clips the starts of slices of length `span`, and returns them as non-negative.

    `used` is a shape that they are broadcast to. If that is empty in a run, none is at fault.
    """
    last, dtype, known = size - span, position_dtype(size), index.literal
    if known is not None and bool(np.all((known >= 0) & (known <= lowest(last)))):
        return b.convert(index, dtype)
    if used is not None and not Shape(used).is_static:
        index = b.broadcast(index, used)
    position = index if dtypes.limits(index.dtype)[1] > highest(size) else b.convert(index, dtype)
    if mode == "raise" and index.dtype.kind == "int":
        position = b.select(b.compare("LT", position, 0), b.map("add", position, size), position)
    last = max(last, 0) if isinstance(last, int) else last  # an empty axis takes no indices
    clamped = b.map("clamp", b.like(0, position), position, last)
    if mode != "clip":
        b.fail_where(b.compare("NE", clamped, position), index, out_of_range(size, span))
    return b.convert(clamped, dtype)


def _index_vectors(
    b: Effects, indices: Sequence[Value], sizes: Sequence[Size], shape: Sequence[Size], mode: Mode
) -> Value:
    """Indices into several axes, broadcast to `shape` and stacked along a new last axis."""
    pairs = zip(indices, sizes, strict=False)
    columns = [_in_range(b, index, size, mode, used=shape) for index, size in pairs]
    dtype = max((column.dtype for column in columns), key=lambda dtype: dtype.bits)
    columns = [b.reshape(b.broadcast(b.convert(c, dtype), shape), (*shape, 1)) for c in columns]
    return b.concatenate(columns, len(shape))


@lowers(Gather, even_if_empty=True)
def _gather(b: Effects, op: Gather, out: TensorType, x: Value, indices: Sequence[Value]) -> Value:
    if any(index.type.is_empty for index in indices):
        return b.zeros(out)
    first, rank = op.axis % len(x.shape), max(len(index.shape) for index in indices)
    vectors = _index_vectors(b, indices, x.shape[first:], out.shape[first : first + rank], op.mode)
    return b.zeros(out) if out.is_empty else b.gather(x, vectors, first, out)


def _rows(b: Effects, x: Value, indices: Value, updates: Value, mode: Mode) -> tuple[Value, Value]:
    count, rest = math.prod(indices.shape), x.shape[1:]
    rows = b.reshape(_in_range(b, indices, x.shape[0], mode), [count])
    return rows, b.reshape(b.broadcast(updates, (*indices.shape, *rest)), [count, *rest])


@lowers(Scatter, ScatterAdd, even_if_empty=True)
def _scatter(b: Effects, op: Scatter, out: TensorType, *operands: Value) -> Value:
    x, indices, updates = operands
    return scatter(b, x, indices, updates, op.mode, adds=isinstance(op, ScatterAdd))


def scatter(
    b: Effects,
    x: Value,
    indices: Value,
    updates: Value,
    mode: Mode,
    adds: bool,
    guarded: bool = False,
) -> Value:
    """Adds to rows, or replaces them. If `guarded`, it changes nothing once a check has failed."""
    if indices.type.is_empty:
        return x
    rows, updates = _rows(b, x, indices, updates, mode)
    if x.type.is_empty:
        return x
    if not adds and highest(rows.shape[0]) > 1:
        rows = _last_only(b, rows, x.shape[0])
    if guarded and b.may_have_failed:  # a row out of range is skipped; a select would copy `x`
        rows = b.select(b.all_is_well(), rows, b.like(x.shape[0], rows))
    if not adds:
        return b.scatter(x, rows, updates)
    return b.convert(b.scatter(b.widen(x), rows, b.widen(updates), "add"), x.dtype)


def _last_only(b: Effects, rows: Value, past_end: Size) -> Value:
    """Sends all but the last use of each row out of range, since StableHLO fixes no order."""
    (count,), (ordered, origins) = rows.shape, sort(b, rows, 0)
    one = min_size(count, 1)
    end = b.full(past_end, TensorType(rows.dtype, [one]))
    following = b.concatenate([b.slice(ordered, [Span(one, count - one)]), end], 0)
    kept = b.select(b.compare("EQ", ordered, following), past_end, ordered)
    return b.scatter(rows, origins, kept)


def _starts(
    b: Effects, op: DynamicSlice | DynamicUpdateSlice, x: Value, starts: Sequence[Value]
) -> list[Value]:
    each = zip(starts, x.shape, op.window, strict=True)
    checked = (_in_range(b, start, size, op.mode, span) for start, size, span in each)
    return [b.convert(start, position_dtype(*x.shape)) for start in checked]


@lowers(DynamicSlice, even_if_empty=True)
def _dynamic_slice(
    b: Effects, op: DynamicSlice, out: TensorType, x: Value, starts: Sequence[Value]
) -> Value:
    return b.dynamic_slice(x, _starts(b, op, x, starts), out.shape) if starts else x


@lowers(DynamicUpdateSlice, even_if_empty=True)
def _dynamic_update_slice(
    b: Effects,
    op: DynamicUpdateSlice,
    out: TensorType,
    x: Value,
    update: Value,
    starts: Sequence[Value],
) -> Value:
    return b.dynamic_update_slice(x, update, _starts(b, op, x, starts)) if starts else update
