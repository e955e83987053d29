"""Rules for indexing by tensors."""

from collections.abc import Sequence

import numpy as np

from graphdsl.array.indexing import Gather, Mode, out_of_range
from graphdsl.ir import dtypes
from graphdsl.ir.shapes import TensorType
from graphdsl.lower import syntax
from graphdsl.lower.builder import Builder, Value, lowers


def in_range(b: Builder, index: Value, size: int, mode: Mode) -> Value:
    """Checks indices into an axis, and gives them from 0 to `size - 1`."""
    signed = index.dtype.kind == "int"
    if dtypes.limits(index.dtype)[1] < size:
        index = b.convert(index, dtypes.int32 if size < 2**31 else dtypes.int64)
    known = index.literal
    safe = known is not None and bool(np.all((known >= -size) & (known < size)))
    if mode == "raise" and not b.target.standalone and not safe:
        bad = b.compare("GE", index, size)
        bad = b.map("or", bad, b.compare("LT", index, -size)) if signed else bad
        b.fail_where(bad, index, out_of_range(size))
    if mode == "raise" and signed:
        index = b.select(b.compare("LT", index, 0), b.map("add", index, size), index)
    index = b.map("clamp", b.like(0, index), index, size - 1)
    return b.convert(index, dtypes.int32 if size < 2**31 else dtypes.int64)


def index_vectors(b: Builder, indices: Sequence[Value], sizes: Sequence[int], mode: Mode) -> Value:
    """Indices into several axes, broadcast together and stacked along a new last axis."""
    shape = np.broadcast_shapes(*(index.shape for index in indices))
    columns = [in_range(b, index, size, mode) for index, size in zip(indices, sizes, strict=False)]
    dtype = max((column.dtype for column in columns), key=lambda dtype: dtype.bits)
    columns = [b.reshape(b.broadcast(b.convert(c, dtype), shape), (*shape, 1)) for c in columns]
    return b.concatenate(columns, len(shape))


@lowers(Gather, even_if_empty=True)
def _gather(b: Builder, op: Gather, out: TensorType, x: Value, indices: Sequence[Value]) -> Value:
    if any(0 in index.shape for index in indices):
        return b.constant((), out)
    first = op.axis % len(x.shape)
    indexed = range(first, first + len(indices))
    vectors = index_vectors(b, indices, x.shape[first:], op.mode)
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
