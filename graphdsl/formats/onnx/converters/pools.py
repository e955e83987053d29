"""Pools, over a sliding window or over all the spatial axes."""

import math
from collections.abc import Callable, Sequence

import attrs

from graphdsl import _namespace as gd
from graphdsl.formats.importer.common import along, in_32_bits, is_float, limits, ranked
from graphdsl.formats.importer.node import Node
from graphdsl.formats.onnx.converters import windows
from graphdsl.formats.onnx.converters.conventions import converter, rank_of
from graphdsl.ir.nodes import Output
from graphdsl.nn.windows import Slide


def _geometry(node: Node, x: Output) -> tuple[Output, list[Slide]]:
    window = windows.per_axis(node, "kernel_shape", len(node.attr("kernel_shape")))
    x = ranked(x, len(window) + 2)
    return x, windows.padded_slides(node, x.shape[2:], window)


def _rounded(node: Node, axes: list[Slide]) -> list[Slide]:
    """The axes with the further padding that `ceil_mode` stands for."""
    if not node.choice("ceil_mode", 0, 1) or windows.auto_pad(node) not in ("NOTSET", ""):
        return axes

    def extended(slide: Slide) -> Slide:
        before, after = slide.widths
        # No window may start in the padding at the end.
        after = gd.min_size(after + slide.stride - 1, slide.reach - 1)
        return attrs.evolve(slide, padding=(before, after))

    return list(map(extended, axes))


def _fits_nn(axes: Sequence[Slide]) -> bool:
    return len(axes) <= 3 and all(each.reach == each.window for each in axes)


def _by_nn(pool: Callable[..., Output], x: Output, axes: Sequence[Slide]) -> Output:
    window, strides = [each.window for each in axes], [each.stride for each in axes]
    padding = windows.padding_of(axes)
    return windows.with_channels_last(x, lambda x: pool(x, window, strides, padding))


def _by_axis(
    reduce: Callable[..., Output], x: Output, axes: Sequence[Slide], fill: float = 0
) -> Output:
    """Reduces any window, dilated or not, over one axis after another."""
    x = windows.padded(x, [each.widths for each in axes], fill)
    for axis, slide in enumerate(axes, 2):
        x = reduce(gd.take(x, windows.taps(slide), axis=axis, mode="clip"), axis=axis + 1)
    return x


@converter("MaxPool")
def max_pool(node: Node, x: Output) -> Sequence[Output]:
    x, axes = _geometry(node, x)
    axes, by_columns = _rounded(node, axes), node.choice("storage_order", 0, 1)
    if _fits_nn(axes):
        y = _by_nn(gd.nn.max_pool, x, axes)
    else:
        y = _by_axis(gd.max, x, axes, -math.inf if is_float(x) else limits(x)[0])
    return [y, _winners(x, axes, by_columns)] if any(node.used_outputs[1:]) else [y, y]


def _winners(x: Output, axes: Sequence[Slide], by_columns: bool) -> Output:
    """The place of each window's first maximum in the flattened `x`."""
    places, rank = gd.arange(math.prod(x.shape), dtype=gd.int64), len(x.shape)
    if by_columns:
        turned = gd.reshape(places, [*x.shape[:2], *x.shape[:1:-1]])
        places = gd.permute_dims(turned, [0, 1, *range(rank - 1, 1, -1)])
    else:
        places = gd.reshape(places, x.shape)
    for axis, slide in reversed(list(enumerate(axes, 2))):
        # The padding must not win, so it repeats the nearest element of its window.
        taps, last = windows.taps(slide) - slide.widths[0], slide.size - 1
        taps = gd.clip(taps, taps % slide.dilation, last - (last - taps) % slide.dilation)
        x, places = (gd.take(each, taps, axis=axis, mode="clip") for each in (x, places))
        best = gd.argmax(x, axis=axis + 1, keepdims=True)
        places = gd.take_along_axis(places, best, axis=axis + 1, mode="clip")
        places = gd.squeeze(places, axis=axis + 1)
        x = gd.max(x, axis=axis + 1) if axis > 2 else x
    return places


@converter("AveragePool")
def average_pool(node: Node, x: Output) -> Output:
    x, given = _geometry(node, x)
    axes = _rounded(node, given)
    if node.choice("count_include_pad", 0, 1):
        # As in PyTorch and onnxruntime, what `ceil_mode` adds still does not count. In ONNX's own
        # example, which is dilated, it does. PyTorch has no dilated pool to settle that case.
        overhangs = any(each.count != own.count for each, own in zip(axes, given, strict=True))
        if overhangs and any(each.reach != each.window for each in axes):
            node.refuse("runtimes differ on a dilated window with ceil_mode and count_include_pad")
        widths = [
            (each.widths[0], gd.min_size(each.widths[1], own.widths[1]))
            for each, own in zip(axes, given, strict=True)
        ]
        x = windows.padded(x, widths)
        axes = [
            attrs.evolve(each, size=size, padding=(0, each.widths[1] - after))
            for each, size, (_, after) in zip(axes, x.shape[2:], widths, strict=True)
        ]
    if _fits_nn(axes):
        return _by_nn(gd.nn.avg_pool, x, axes)

    def mean(x: Output) -> Output:
        total = _by_axis(gd.sum, x, axes)
        for axis, slide in enumerate(axes, 2):
            taps = windows.taps(slide) - slide.widths[0]
            count = gd.sum((taps >= 0) & (taps < slide.size), axis=1, dtype=x.dtype)
            total /= along(gd.maximum(count, 1), axis, len(x.shape))
        return total

    return in_32_bits(mean, x)


def _norm(node: Node, x: Output, total: Callable[[Output], Output]) -> Output:
    if (p := node.attr("p")) <= 0:
        node.refuse(f"p={p} is not supported")
    return in_32_bits(lambda x: total(gd.abs(x) ** p) ** (1 / p), x)


@converter("LpPool")
def lp_pool(node: Node, x: Output) -> Output:
    x, axes = _geometry(node, x)
    return _norm(node, x, lambda powers: _by_axis(gd.sum, powers, _rounded(node, axes)))


@converter("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
def global_pool(node: Node, x: Output) -> Output:
    spatial = tuple(range(2, rank_of(node, x)))
    if node.type == "GlobalLpPool":
        return _norm(node, x, lambda powers: gd.sum(powers, axis=spatial, keepdims=True))
    return (gd.max if node.type == "GlobalMaxPool" else gd.mean)(x, axis=spatial, keepdims=True)
