"""Ops that group elements by an id or by their value."""

import math
from collections.abc import Sequence

from graphdsl import _namespace as gd
from graphdsl.formats.graphdef.converters.elementwise import truncate_divide
from graphdsl.formats.importer.common import (
    along,
    blanks,
    checked,
    count,
    in_32_bits,
    is_float,
    limits,
    size,
    total_dtype,
)
from graphdsl.formats.importer.node import Node
from graphdsl.formats.importer.table import converter
from graphdsl.ir.nodes import Output
from graphdsl.ir.types.sizes.dims import Size

_NOT_IN_16_BITS = 1 + 2**-20


def _rows(data: Output, ids: Output) -> tuple[Output, Output]:
    length = math.prod(ids.shape)
    data = gd.ensure_shape(data, [*ids.shape, *data.shape[len(ids.shape) :]])
    return gd.reshape(data, [length, *data.shape[len(ids.shape) :]]), gd.reshape(ids, [length])


def _end(node: Node, ids: Output) -> Size:
    """One more than the largest id."""
    return size(node, gd.max(gd.pad(ids, (0, 1), constant_values=-1)) + 1)


def _extremes(data: Output, ids: Output, length: Size, empty: float, smallest: bool) -> Output:
    """The elements are written in sorted order, NaNs last, and the last at each place wins."""
    width = math.prod(data.shape[1:])
    flat = gd.reshape(data, [data.shape[0] * width])
    places = gd.reshape(gd.astype(ids, gd.int64)[:, None] * width + gd.arange(width), flat.shape)
    order = gd.argsort((-flat if is_float(flat) else ~flat) if smallest else flat)
    start = gd.full([length * width], empty, dtype=data.dtype)
    filled = gd.scatter(start, places[order], flat[order], mode="strict")
    return gd.reshape(filled, [length, *data.shape[1:]])


def _products(data: Output, ids: Output, length: Size) -> Output:
    def multiply(products: Output, pair: Sequence[Output]) -> tuple[Output, None]:
        row, at = pair
        new = gd.take(products, at, axis=0, mode="strict") * row
        return gd.scatter(products, at, new, mode="strict"), None

    start = gd.ones([length, *data.shape[1:]], dtype=data.dtype)
    products: Output = gd.scan(multiply, start, (data, ids))[0]
    return products


@converter("UnsortedSegmentSum", "UnsortedSegmentProd", "UnsortedSegmentMax", "UnsortedSegmentMin")
def unsorted_segments(node: Node, data: Output, ids: Output, segments: Output) -> Output:
    """A row with a negative id is dropped: it goes to a spare segment at the front."""
    (data, ids), length = _rows(data, ids), size(node, segments) + 1
    ids = gd.maximum(gd.astype(ids, gd.int64), -1) + 1
    if node.type.endswith("Sum"):
        return gd.segment_sum(data, ids, length)[1:]
    if node.type.endswith("Prod"):
        return in_32_bits(lambda data: _products(data, ids, length)[1:], data)
    low, high = limits(data)
    if node.type.endswith("Min"):
        return gd.minimum(_extremes(data, ids, length, high, smallest=True)[1:], high)
    return gd.maximum(_extremes(data, ids, length, low, smallest=False)[1:], low)


@converter("SegmentSum", "SegmentProd", "SegmentMean", "SegmentMax", "SegmentMin")
def sorted_segments(node: Node, data: Output, ids: Output) -> Output:
    data, ids = _rows(data, ids)
    ids = checked(ids, ids[1:] >= ids[:-1], "the segment ids are not sorted")
    length = _end(node, ids)
    if node.type in ("SegmentMax", "SegmentMin"):
        return _extremes(data, ids, length, 0, node.type == "SegmentMin")
    if node.type == "SegmentProd":
        # Even an idle scan needs a row to index.
        return in_32_bits(lambda data: _products(data, ids, length + 1)[:-1], data)
    if node.type == "SegmentSum":
        return gd.segment_sum(data, ids, length)
    totals = gd.segment_sum(gd.astype(data, total_dtype(data)), ids, length)
    counts = gd.astype(gd.segment_sum(gd.ones_like(ids), ids, length), totals.dtype)
    counts = along(gd.maximum(counts, 1), 0, len(data.shape))
    means = totals / counts if is_float(data) else truncate_divide(totals, counts)
    return gd.astype(means, data.dtype)


@converter("Bincount")
def bincount(node: Node, values: Output, bins: Output, weights: Output) -> Output:
    """Empty weights stand for ones, and perhaps only a run can tell that they are empty."""
    length, values = size(node, bins), gd.reshape(values, -1)
    ones = gd.ones_like(values, dtype=weights.dtype)
    weights = gd.reshape(weights, -1)
    given, wanted = weights.shape[0], values.shape[0]
    weights = checked(
        weights, given * abs(given - wanted) < 1, "there must be a weight for each value"
    )
    weights = gd.concat([weights, ones])[:wanted]
    return gd.segment_sum(weights, gd.minimum(values, length), length + 1)[:-1]


@converter("HistogramFixedWidth")
def histogram(node: Node, values: Output, ends: Output, bins: Output) -> Output:
    length, (low, high) = size(node, bins), gd.unstack(gd.ensure_shape(ends, [2]))
    step = gd.astype(high, gd.float64) / length - gd.astype(low, gd.float64) / length
    step = checked(step, (low < high) & gd.isfinite(step), "the range must be finite, and rise")
    values = checked(values, ~gd.isnan(values), "a histogram cannot count a NaN")
    above = gd.astype(gd.maximum(values, low), gd.float64) - gd.astype(low, gd.float64)
    places = gd.astype(gd.minimum(above / step, length - 1), gd.int32)
    return gd.segment_sum(gd.ones_like(places, dtype=node.attr("dtype", gd.int32)), places, length)


@converter("DynamicPartition", outputs=["outputs"])
def dynamic_partition(node: Node, data: Output, ids: Output) -> Sequence[Output]:
    (data, ids), parts = _rows(data, ids), count(node, node.attr("num_partitions"))
    ids = checked(ids, (ids >= 0) & (ids < parts), f"a partition must be from 0 to {parts - 1}")
    return [data[ids == part] for part in range(parts)]


@converter("DynamicStitch", "ParallelDynamicStitch")
def dynamic_stitch(node: Node, *inputs: Output) -> Output:
    half = len(inputs) // 2
    data, ids = map(gd.concat, zip(*map(_rows, inputs[half:], inputs[:half]), strict=True))
    start = blanks([_end(node, ids), *data.shape[1:]], data)
    return gd.scatter(start, ids, data, mode="strict")


def _keys(x: Output) -> Output:
    """TensorFlow looks a 16-bit float up by its bits, so -0 is not 0 there."""
    if x.dtype not in (gd.float16, gd.bfloat16):
        return x
    is_minus_zero = gd.bitcast(x, gd.int16) == gd.iinfo(gd.int16).min
    return gd.where(is_minus_zero, _NOT_IN_16_BITS, gd.astype(x, gd.float32))


@converter("Unique", "UniqueWithCounts", outputs=["y", "idx", "count"])
def unique(node: Node, x: Output) -> Sequence[Output]:
    """TensorFlow lists them as they first occur."""
    found, dtype = gd.unique_all(_keys(x)), node.attr("out_idx", gd.int32)
    order = gd.argsort(found.indices)
    results = [x[found.indices[order]], gd.astype(gd.argsort(order)[found.inverse_indices], dtype)]
    return results if node.type == "Unique" else [*results, gd.astype(found.counts[order], dtype)]


@converter("ListDiff", outputs=["out", "idx"])
def difference(node: Node, x: Output, y: Output) -> Sequence[Output]:
    ordered, keys = gd.sort(_keys(y)), _keys(x)
    is_absent = gd.searchsorted(ordered, keys) == gd.searchsorted(ordered, keys, side="right")
    (places,) = gd.nonzero(is_absent | gd.isnan(x))
    return x[places], gd.astype(places, node.attr("out_idx", gd.int32))
