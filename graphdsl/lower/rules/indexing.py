"""Rules for indexing by tensors."""

import math
from collections.abc import Sequence

import numpy as np

from graphdsl.array.dynamic_slices import DynamicSlice, DynamicUpdateSlice
from graphdsl.array.indexing import Gather, Mode, out_of_range
from graphdsl.array.scatters import Scatter, ScatterAdd
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.dtypes import DType
from graphdsl.ir.types.shapes import TensorType
from graphdsl.lower import syntax
from graphdsl.lower.builder import Value
from graphdsl.lower.effects import Effects
from graphdsl.lower.registry import lowers
from graphdsl.lower.rules.reductions import sort


def position_dtype(size: int) -> DType:
    return dtypes.int32 if size < 2**31 - 1 else dtypes.int64


def _in_range(b: Effects, index: Value, size: int, mode: Mode, span: int = 1) -> Value:
    """Checks or clips the starts of slices of length `span`, and returns them as non-negative."""
    last, dtype, known = size - span, position_dtype(size), index.literal
    if known is not None and bool(np.all((known >= 0) & (known <= last))):
        return b.convert(index, dtype)
    position = index if dtypes.limits(index.dtype)[1] > size else b.convert(index, dtype)
    if mode == "raise" and index.dtype.kind == "int":
        position = b.select(b.compare("LT", position, 0), b.map("add", position, size), position)
    clamped = b.map("clamp", b.like(0, position), position, last)
    if mode != "clip":
        b.fail_where(b.compare("NE", clamped, position), index, out_of_range(size, span))
    return b.convert(clamped, dtype)


def _index_vectors(b: Effects, indices: Sequence[Value], sizes: Sequence[int], mode: Mode) -> Value:
    """Indices into several axes, broadcast together and stacked along a new last axis."""
    shape = np.broadcast_shapes(*(index.shape for index in indices))
    columns = [_in_range(b, index, size, mode) for index, size in zip(indices, sizes, strict=False)]
    dtype = max((column.dtype for column in columns), key=lambda dtype: dtype.bits)
    columns = [b.reshape(b.broadcast(b.convert(c, dtype), shape), (*shape, 1)) for c in columns]
    return b.concatenate(columns, len(shape))


@lowers(Gather, even_if_empty=True)
def _gather(b: Effects, op: Gather, out: TensorType, x: Value, indices: Sequence[Value]) -> Value:
    if any(0 in index.shape for index in indices):
        return b.constant((), out)
    first = op.axis % len(x.shape)
    indexed = range(first, first + len(indices))
    vectors = _index_vectors(b, indices, x.shape[first:], op.mode)
    if 0 in out.shape:
        return b.constant((), out)
    rank = len(vectors.shape) - 1
    kept = [*range(first), *range(first + rank, len(out.shape))]
    numbers = (
        f"offset_dims = {kept}, collapsed_slice_dims = {list(indexed)}, "
        f"start_index_map = {list(indexed)}, index_vector_dim = {rank}"
    )
    sizes = syntax.array(1 if axis in indexed else size for axis, size in enumerate(x.shape))
    properties = f"dimension_numbers = #stablehlo.gather<{numbers}>, slice_sizes = {sizes}"
    return b.generic("gather", [x, vectors], [out], properties)[0]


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
    if not adds and rows.shape[0] > 1:
        rows = _last_only(b, rows, x.shape[0])
    if guarded and b.may_have_failed:  # a row out of range is skipped; a select would copy `x`
        rows = b.select(b.all_is_well(), rows, b.like(x.shape[0], rows))
    if not adds:
        return scatter_rows(b, x, rows, updates)
    return b.convert(scatter_rows(b, b.widen(x), rows, b.widen(updates), "add"), x.dtype)


def scatter_rows(b: Effects, x: Value, rows: Value, updates: Value, combine: str = "") -> Value:
    numbers = (
        f"update_window_dims = {list(range(1, len(x.shape)))}, inserted_window_dims = [0], "
        "scatter_dims_to_operand_dims = [0], index_vector_dim = 1"
    )
    properties = f"scatter_dimension_numbers = #stablehlo.scatter<{numbers}>"
    region = [x.dtype] * 2, lambda old, new: [b.map(combine, old, new) if combine else new]
    return b.generic("scatter", [x, rows, updates], [x.type], properties, region)[0]


def _last_only(b: Effects, rows: Value, past_end: int) -> Value:
    """Sends all but the last use of each row out of range, since StableHLO fixes no order."""
    (count,), (ordered, origins) = rows.shape, sort(b, rows, 0)
    end = b.constant(past_end, TensorType(rows.dtype, [1]))
    following = b.concatenate([b.slice(ordered, [range(1, count)]), end], 0)
    kept = b.select(b.compare("EQ", ordered, following), past_end, ordered)
    return scatter_rows(b, rows, origins, kept)


def _starts(
    b: Effects, op: DynamicSlice | DynamicUpdateSlice, x: Value, starts: Sequence[Value]
) -> list[Value]:
    each = zip(starts, x.shape, op.window, strict=True)
    checked = (_in_range(b, start, size, op.mode, int(span)) for start, size, span in each)
    return [b.convert(start, position_dtype(max(x.shape))) for start in checked]


@lowers(DynamicSlice, even_if_empty=True)
def _dynamic_slice(
    b: Effects, op: DynamicSlice, out: TensorType, x: Value, starts: Sequence[Value]
) -> Value:
    operands, sizes = [x, *_starts(b, op, x, starts)], f"slice_sizes = {syntax.array(out.shape)}"
    return b.generic("dynamic_slice", operands, [out], sizes)[0] if starts else x


@lowers(DynamicUpdateSlice, even_if_empty=True)
def _dynamic_update_slice(
    b: Effects,
    op: DynamicUpdateSlice,
    out: TensorType,
    x: Value,
    update: Value,
    starts: Sequence[Value],
) -> Value:
    operands = [x, update, *_starts(b, op, x, starts)]
    return b.call("dynamic_update_slice", operands, out) if starts else update
