"""Convolution and pooling, in either order of axes."""

import math
from collections.abc import Sequence
from typing import Any, TypeVar

from graphdsl import _namespace as gd
from graphdsl.formats.graphdef.converters.conventions import (
    as_contender,
    has_channels_first,
    with_channels_last,
)
from graphdsl.formats.importer.common import checked, integers, is_float, ranked
from graphdsl.formats.importer.node import GIVE_SHAPES, Node
from graphdsl.formats.importer.table import converter
from graphdsl.ir.nodes import Output
from graphdsl.ir.types.sizes.dims import Size
from graphdsl.nn.pooling import MaxPoolArgmax

T = TypeVar("T")


def _rank(node: Node) -> int:
    return 5 if "3D" in node.type else 4


def _spatial(node: Node, name: str, items: Sequence[T], neutral: T) -> list[T]:
    """The items for the spatial axes, from a setting that has one for every axis."""
    batch, *rest = items
    channels = rest.pop(0 if has_channels_first(node) else -1)
    if len(items) != _rank(node) or batch != neutral or channels != neutral:
        node.refuse(f"{name}={list(items)} is not supported: it must be over the spatial axes only")
    return rest


def _setting(node: Node, name: str) -> list[int]:
    return _spatial(node, name, node.attr(name, [1] * _rank(node)), 1)


def _padding(node: Node) -> Any:
    kind, flat = (
        node.choice("padding", "VALID", "SAME", "EXPLICIT"),
        node.attr("explicit_paddings", []),
    )
    widths = list(zip(flat[::2], flat[1::2], strict=True))
    return _spatial(node, "explicit_paddings", widths, (0, 0)) if kind == "EXPLICIT" else kind


def _grouped(node: Node, kernel: Output, channels: Size) -> tuple[Output, int]:
    """The kernel as `conv` takes it, and the number of groups."""
    *window, taken, made = ranked(kernel, _rank(node)).shape
    if node.type.startswith("Depthwise"):
        if not isinstance(taken, int):
            node.refuse(f"the channels of its kernel {kernel.name} are not known", GIVE_SHAPES)
        return gd.reshape(kernel, [*window, 1, taken * made]), max(taken, 1)
    groups = 1 if channels == taken else gd.max_size(channels // gd.max_size(taken, 1), 1)
    if isinstance(groups, int):
        return kernel, groups
    # Only a run can count the groups, so they become the blocks on the diagonal of one kernel.
    blocks = gd.reshape(kernel, [*window, 1, taken, groups, made // groups])
    spread = gd.where(gd.eye(groups, dtype=gd.bool)[:, None, :, None], blocks, 0)
    return gd.reshape(spread, [*window, groups * taken, made]), 1


@converter("Conv2D", "Conv3D", "DepthwiseConv2dNative")
def conv(node: Node, x: Output, kernel: Output) -> Output:
    settings = _setting(node, "strides"), _padding(node), _setting(node, "dilations")

    def convolve(x: Output) -> Output:
        weights, groups = _grouped(node, kernel, x.shape[-1])
        return gd.nn.conv(x, weights, *settings, groups)

    return with_channels_last(node, x, _rank(node), convolve)


@converter("Conv2DBackpropInput", "Conv3DBackpropInputV2", "DepthwiseConv2dNativeBackpropInput")
def conv_transpose(node: Node, shape: Output, kernel: Output, x: Output) -> Output:
    settings = _setting(node, "strides"), _padding(node), _setting(node, "dilations")
    sizes, channels = node.sizes(shape), kernel.shape[-2]
    if len(sizes) == _rank(node):
        channels = sizes.pop(1 if has_channels_first(node) else -1)
        del sizes[0]
    weights, groups = _grouped(node, kernel, channels)
    *window, taken, made = weights.shape
    by_group = gd.moveaxis(
        gd.reshape(weights, [*window, taken, groups, made // groups]), (-1, -3), (-3, -1)
    )
    back = gd.reshape(by_group, [*window, made // groups, groups * taken])

    def spread(x: Output) -> Output:
        return gd.nn.conv_transpose(x, back, *settings, groups, output_size=sizes)

    return with_channels_last(node, x, _rank(node), spread)


@converter("MaxPool", "MaxPoolV2", "MaxPool3D", "AvgPool", "AvgPool3D")
def pool(node: Node, x: Output, *inputs: Output) -> Output:
    names = ("ksize", "strides")
    given = [integers(node, each) for each in inputs] or map(node.attr, names)
    window, strides = (_spatial(node, *pair, 1) for pair in zip(names, given, strict=True))
    function, padding = gd.nn.max_pool if "Max" in node.type else gd.nn.avg_pool, _padding(node)
    x = as_contender(x) if "Max" in node.type else x
    return with_channels_last(node, x, _rank(node), lambda x: function(x, window, strides, padding))


@converter("MaxPoolWithArgmax", outputs=["output", "argmax"])
def max_pool_with_argmax(node: Node, x: Output) -> Sequence[Output]:
    x, settings = ranked(x, 4), (_setting(node, "ksize"), _setting(node, "strides"), _padding(node))
    batch, height, width, channels = x.shape
    x = checked(x, math.prod(x.shape) > 0, "the input is empty")
    # A float cannot tell large integers apart, but it can their places in order.
    order = (
        gd.searchsorted(gd.sort(gd.reshape(x, -1)), x) if x.dtype in (gd.int64, gd.uint64) else x
    )

    def winners(floats: Output) -> Output:
        found = MaxPoolArgmax.create(gd.current_scope(), floats, *settings)
        return gd.astype(found, gd.int64)

    def at(places: Output) -> Output:
        pixels = gd.reshape(x, [batch, 1, height * width, channels])
        return gd.take_along_axis(pixels, places, axis=2, mode="clip")

    if is_float(x):
        # TensorFlow keeps a window's first element until one is greater. So a NaN wins only there.
        firsts, places = winners(gd.zeros_like(x)), winners(gd.where(gd.isnan(x), -math.inf, x))
        places = gd.where(gd.isnan(at(firsts)), firsts, places)
    else:
        places = winners(gd.astype(order, gd.float64))
    values = at(places)
    if node.attr("include_batch_in_index", False):
        places += gd.arange(batch, dtype=gd.int64)[:, None, None, None] * (height * width)
    flat = places * channels + gd.arange(channels)
    return values, gd.astype(flat, node.attr("Targmax", gd.int64))
