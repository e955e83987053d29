"""A lookup as ordinary ops on a constant table, which is what a frozen graph has in its place."""

from collections.abc import Callable

from graphdsl.array.arithmetic import sqrt
from graphdsl.array.assertions import Assert
from graphdsl.array.casts import astype
from graphdsl.array.creation import zeros
from graphdsl.array.cumulative import cumulative_sum
from graphdsl.array.indexing import take
from graphdsl.array.logic import where
from graphdsl.array.reductions import all, sum
from graphdsl.array.reshapes import broadcast_arrays, expand_dims, reshape
from graphdsl.array.scatters import scatter_add, segment_sum
from graphdsl.array.sizes import ensure_shape
from graphdsl.array.sources import constant
from graphdsl.dependencies import after
from graphdsl.embedding.batches import Combiner
from graphdsl.ir.nodes import Output
from graphdsl.ir.scope import current_scope
from graphdsl.ir.types import dtypes


def looked_up(
    table: Output, form: str, combiner: Combiner, ids: Output, splits: Output, weights: Output
) -> Output:
    """One feature's activations. The arguments are as for `EmbeddingLookup`."""
    weights = _for_each_id(astype(weights, dtypes.float32), ids)
    if form == "splits":
        return _between_splits(table, combiner, ids, splits, weights)
    if form == "ids":
        return _scaled_rows(table, ids, weights, combiner, lambda each: each)
    rows = _scaled_rows(
        table, ids, weights, combiner, lambda each: sum(each, axis=-1, keepdims=True)
    )
    return sum(rows, axis=-2)


def _for_each_id(weights: Output, ids: Output) -> Output:
    if weights.rank and ids.rank is not None:
        return ensure_shape(weights, ids.shape)  # which refuses what would only broadcast
    return broadcast_arrays(weights, ids)[0]


def _scaled_rows(
    table: Output,
    ids: Output,
    weights: Output,
    combiner: Combiner,
    over_sample: Callable[[Output], Output],
) -> Output:
    """Each id's term in its sample's row. `over_sample` gives each id its sample's sum."""
    if combiner != "sum":
        total = over_sample(weights) if combiner == "mean" else sqrt(over_sample(weights * weights))
        weights = where(total == 0, 0, weights / where(total == 0, 1, total))
    return take(table, ids, axis=0, mode="strict") * expand_dims(weights, -1)


def _between_splits(
    table: Output, combiner: Combiner, ids: Output, splits: Output, weights: Output
) -> Output:
    ids = reshape(ids, [-1])
    splits = astype(ensure_shape(splits, [None]) if splits.rank is None else splits, dtypes.int64)
    size, count, scope = ids.shape[0], splits.shape[0] - 1, current_scope()
    rises = all(splits[1:] >= splits[:-1])
    is_valid = rises & (splits[0] == 0) & (splits[-1] == constant(size, dtypes.int64))
    check = Assert.create(scope, is_valid, "the row splits must rise from 0 to the number of ids")
    with after(scope, [check.y]):
        # An id's sample is the number of samples that end at or before it.
        ends = scatter_add(zeros([size + 1], dtype=dtypes.int32), splits[1:], 1, mode="clip")
    samples = cumulative_sum(ends)[:-1]

    def over_sample(each: Output) -> Output:
        return take(segment_sum(each, samples, count), samples, axis=0, mode="clip")

    rows = _scaled_rows(table, ids, reshape(weights, [size]), combiner, over_sample)
    return segment_sum(rows, samples, count)
