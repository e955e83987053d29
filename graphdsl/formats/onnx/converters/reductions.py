"""Reductions, running totals, and the ops that compare the elements along an axis."""

import functools
import math
from collections.abc import Callable
from typing import Any

from graphdsl import _namespace as gd
from graphdsl.array.reductions import Max, Min
from graphdsl.formats.importer.common import along, checked, integer, is_float, total_dtype, widened
from graphdsl.formats.importer.node import Node
from graphdsl.formats.onnx.converters.conventions import axis_in, converter, listed, rank_of
from graphdsl.formats.onnx.converters.elementwise import truncated_quotient
from graphdsl.ir.nodes import Output


def _real(x: Output) -> Output:
    return widened(x) if is_float(x) else gd.astype(x, gd.float64)


def _extreme(x: Output, axis: Any, keepdims: bool, is_max: bool) -> Output:
    if x.dtype == gd.bool:
        return (gd.any if is_max else gd.all)(x, axis=axis, keepdims=keepdims)
    extreme = Max if is_max else Min
    return extreme.create(gd.current_scope(), x, axis, keepdims, allow_empty=True).y


def _mean(x: Output, axis: Any, keepdims: bool) -> Output:
    if is_float(x):
        return gd.mean(x, axis=axis, keepdims=keepdims)
    count = math.prod(x.shape if axis is None else [x.shape[each] for each in axis])
    total = gd.sum(x, axis=axis, dtype=total_dtype(x), keepdims=keepdims)
    total = checked(total, count >= 1, "integers have no mean along an empty axis")
    return truncated_quotient(total, gd.constant(count, total.dtype))


_REDUCTIONS: dict[str, Callable[..., Output]] = {
    "ReduceL1": lambda x, **over: gd.sum(gd.abs(x), **over),
    "ReduceL2": lambda x, **over: gd.sqrt(gd.sum(gd.square(_real(x)), **over)),
    "ReduceLogSum": lambda x, **over: gd.log(gd.sum(_real(x), **over)),
    "ReduceLogSumExp": lambda x, **over: gd.logsumexp(_real(x), **over),
    "ReduceMax": functools.partial(_extreme, is_max=True),
    "ReduceMean": _mean,
    "ReduceMin": functools.partial(_extreme, is_max=False),
    "ReduceProd": gd.prod,
    "ReduceSum": gd.sum,
    "ReduceSumSquare": lambda x, **over: gd.sum(gd.square(widened(x)), **over),
}


@converter(*_REDUCTIONS)
def reduce(node: Node, x: Output, axes: Output | None = None) -> Output:
    """ONNX defines some of these by others, but only from opset 18."""
    given = [] if axes is not None and axes.size == 0 else listed(node, "axes", axes) or []
    if x.rank is not None:  # an axis may be named twice
        given = sorted({axis_in(node, each, x.rank) for each in given})
    axis = tuple(given) if node.attr("noop_with_empty_axes", 0) or given else None
    y = _REDUCTIONS[node.type](x, axis=axis, keepdims=bool(node.attr("keepdims")))
    return gd.astype(y, x.dtype)


@converter("ArgMax", "ArgMin")
def arg_extreme(node: Node, x: Output) -> Output:
    axis, is_last = node.attr("axis"), node.attr("select_last_index", 0)
    function = gd.argmax if node.type == "ArgMax" else gd.argmin
    searched = gd.flip(x, axis=axis) if is_last else x
    found = gd.astype(function(searched, axis=axis, keepdims=bool(node.attr("keepdims"))), gd.int64)
    return x.shape[axis_in(node, axis, rank_of(node, x))] - 1 - found if is_last else found


@converter("CumSum", "CumProd")
def cumulative(node: Node, x: Output, axis_input: Output) -> Output:
    axis = axis_in(node, integer(node, axis_input), rank_of(node, x))
    is_exclusive, is_reversed = (bool(node.choice(n, 0, 1)) for n in ("exclusive", "reverse"))
    function = gd.cumulative_sum if node.type == "CumSum" else gd.cumulative_prod
    x = gd.flip(x, axis=axis) if is_reversed else x
    totals = function(x, axis=axis, dtype=x.dtype, include_initial=is_exclusive)
    if is_exclusive:
        totals = totals[(*[slice(None)] * axis, slice(-1))]
    return gd.flip(totals, axis=axis) if is_reversed else totals


def _hardmax(x: Output, axis: int) -> Output:
    places = along(gd.arange(x.shape[axis]), axis, len(x.shape))
    return gd.astype(places == gd.argmax(x, axis=axis, keepdims=True), x.dtype)


_NORMALISERS: dict[str, Callable[[Output, int], Output]] = {
    "Hardmax": _hardmax,
    "LogSoftmax": gd.nn.log_softmax,
    "Softmax": gd.nn.softmax,
}


@converter(*_NORMALISERS)
def normalise(node: Node, x: Output) -> Output:
    """Before opset 13, the axis and all that follow it count as one."""
    function, axis = _NORMALISERS[node.type], node.attr("axis")
    if node.opset >= 13 or axis == -1 or axis_in(node, axis, rank_of(node, x)) + 1 == x.rank:
        return function(x, axis)
    rows = gd.reshape(x, [*x.shape[:axis], math.prod(x.shape[axis:])])
    return gd.reshape(function(rows, -1), x.shape)
