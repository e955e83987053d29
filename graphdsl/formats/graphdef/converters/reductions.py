"""Reductions, running totals, and the ops that rank elements."""

import math
from collections.abc import Sequence

from graphdsl import _namespace as gd
from graphdsl.array.reductions import Max, Min
from graphdsl.formats.graphdef.converters.conventions import as_contender, plain
from graphdsl.formats.graphdef.converters.elementwise import truncate_divide
from graphdsl.formats.importer.common import (
    checked,
    in_32_bits,
    integer,
    integers,
    is_float,
    ranked,
    shaped,
    size,
    total_dtype,
)
from graphdsl.formats.importer.node import Node
from graphdsl.formats.importer.table import converter
from graphdsl.ir.nodes import Output

plain("L2Loss", lambda x: in_32_bits(lambda x: gd.sum(x * x / 2), x))


@converter("Sum", "Prod", "Mean", "Max", "Min", "All", "Any", "EuclideanNorm")
def reduce(node: Node, x: Output, axes: Output) -> Output:
    axis, keepdims = tuple(integers(node, axes)), node.attr("keep_dims", False)
    if node.type in ("Max", "Min"):
        extreme = Max if node.type == "Max" else Min
        return extreme.create(gd.current_scope(), x, axis, keepdims, allow_empty=True).y
    if node.type in ("All", "Any"):
        return (gd.all if node.type == "All" else gd.any)(x, axis=axis, keepdims=keepdims)
    if node.type == "EuclideanNorm":
        squares = gd.sum(gd.square(gd.astype(x, total_dtype(x))), axis=axis, keepdims=keepdims)
        return gd.astype(
            gd.sqrt(squares if is_float(x) else gd.astype(squares, gd.float64)), x.dtype
        )
    if node.type != "Mean":
        function = gd.sum if node.type == "Sum" else gd.prod
        return function(x, axis=axis, dtype=x.dtype, keepdims=keepdims)
    if is_float(x):
        return gd.mean(x, axis=axis, keepdims=keepdims)
    wide = total_dtype(x)
    count = gd.constant(math.prod(x.shape[each] for each in axis), wide)
    total = gd.sum(x, axis=axis, dtype=wide, keepdims=keepdims)
    return gd.astype(truncate_divide(total, count), x.dtype)


def _as_indices(places: Output, x: Output, axis: int, dtype: gd.DType) -> Output:
    """Places along an axis of `x`, which must not wrap around in a 16-bit dtype."""
    if dtype.bits < 32:
        fits = x.shape[axis] <= gd.iinfo(dtype).max
        places = checked(places, fits, f"the axis is too long for indices of {dtype}")
    return gd.astype(places, dtype)


@converter("ArgMax", "ArgMin")
def arg_extreme(node: Node, x: Output, axis: Output) -> Output:
    smallest = node.type == "ArgMin"
    found = (gd.argmin if smallest else gd.argmax)(
        as_contender(x, smallest), axis=integer(node, axis)
    )
    return _as_indices(found, x, integer(node, axis), node.attr("output_type", gd.int64))


@converter("Cumsum", "Cumprod")
def cumulative(node: Node, x: Output, axis_input: Output) -> Output:
    axis, exclusive = integer(node, axis_input), node.attr("exclusive", False)
    function = gd.cumulative_sum if node.type == "Cumsum" else gd.cumulative_prod

    def turned(y: Output) -> Output:
        return gd.flip(y, axis=axis) if node.attr("reverse", False) else y

    totals = function(turned(x), axis=axis, dtype=x.dtype, include_initial=exclusive)
    if exclusive:
        totals = totals[(*[slice(None)] * (axis % len(x.shape)), slice(-1))]
    return turned(totals)


@converter("TopK", "TopKV2", outputs=["values", "indices"])
def top_k(node: Node, x: Output, k: Output | None = None) -> Sequence[Output]:
    values, indices = gd.top_k(x, node.attr("k") if k is None else size(node, k))
    return values, _as_indices(indices, x, -1, node.attr("index_type", gd.int32))


@converter("InTopK", "InTopKV2")
def in_top_k(node: Node, scores: Output, targets: Output, k: Output | None = None) -> Output:
    is_own = shaped(targets, scores.shape[:1])[:, None] == gd.arange(scores.shape[1])
    own = gd.sum(gd.where(is_own, scores, 0), axis=1, keepdims=True)
    is_valid = gd.any(is_own, axis=1) & gd.all(gd.isfinite(scores), axis=1)
    return is_valid & (
        gd.count_nonzero(scores > own, axis=1) < (node.attr("k") if k is None else k)
    )


@converter("NthElement")
def nth_element(node: Node, x: Output, n: Output) -> Output:
    return gd.take(gd.sort(x, descending=node.attr("reverse", False)), n, axis=-1, mode="strict")


@converter("LowerBound", "UpperBound")
def bound(node: Node, rows: Output, values: Output) -> Output:
    def search(_: None, pair: Sequence[Output]) -> tuple[None, Output]:
        return None, gd.searchsorted(*pair, side="left" if node.type == "LowerBound" else "right")

    _, places = gd.scan(search, None, (ranked(rows, 2), ranked(values, 2)))
    places = gd.where(gd.isnan(values), 0, places) if node.type == "LowerBound" else places
    return gd.astype(places, node.attr("out_type", gd.int32))
