"""Resizing, patches and colours."""

import itertools
from collections.abc import Sequence

from graphdsl import _namespace as gd
from graphdsl.formats.graphdef.converters.conventions import plain, quotient
from graphdsl.formats.importer.common import along, count, ranked, widened
from graphdsl.formats.importer.node import Node
from graphdsl.formats.importer.table import converter
from graphdsl.ir.nodes import Output
from graphdsl.ir.types.sizes.dims import Size


def _sources(node: Node, old: Size, new: Size) -> Output:
    """Where each new pixel lies among the old, rounded as TensorFlow rounds it."""
    ends = int(node.attr("align_corners", False))
    steps = gd.arange(new, dtype=gd.float32)
    centres = steps + 0.5 if node.attr("half_pixel_centers", False) else steps
    return centres * quotient(old - ends, gd.max_size(new - ends, 1))


def _pixels(x: Output, places: Output, axis: int) -> Output:
    return gd.take(x, gd.astype(places, gd.int32), axis=axis, mode="clip")


@converter("ResizeNearestNeighbor")
def resize_nearest(node: Node, x: Output, sizes: Output) -> Output:
    x = ranked(x, 4)
    for axis, new in zip((1, 2), node.sizes(sizes), strict=True):
        places = _sources(node, x.shape[axis], new)
        nearest = gd.floor(places)
        if node.attr("align_corners", False):
            nearest = gd.where(places >= nearest + 0.5, nearest + 1, nearest)
        x = _pixels(x, nearest, axis)
    return x


@converter("ResizeBilinear")
def resize_bilinear(node: Node, x: Output, sizes: Output) -> Output:
    x, (height, width) = gd.astype(ranked(x, 4), gd.float32), node.sizes(sizes)
    # TensorFlow then copies, so an infinity does not become a NaN.
    is_same = abs(height - x.shape[1]) + abs(width - x.shape[2]) < 1
    for axis, new in ((2, width), (1, height)):
        places = _sources(node, x.shape[axis], new) - 0.5 * node.attr("half_pixel_centers", False)
        low, high = _pixels(x, gd.floor(places), axis), _pixels(x, gd.ceil(places), axis)
        x = low + (high - low) * along(places - gd.floor(places), axis, 4)
        x = x if is_same is False else gd.where(is_same, low, x)
    return x


@converter("ExtractImagePatches")
def extract_patches(node: Node, x: Output) -> Output:
    x = ranked(x, 4)
    window, strides, rates = (node.attr(name)[1:3] for name in ("ksizes", "strides", "rates"))
    count(node, window[0] * window[1])
    widths: list[tuple[Size, Size]] = []
    taps = []
    for size, length, stride, rate in zip(x.shape[1:3], window, strides, rates, strict=True):
        reach = (length - 1) * rate + 1
        is_same = node.choice("padding", "VALID", "SAME") == "SAME"
        places = (size - (1 if is_same else reach)) // stride + 1
        span = gd.max_size((places - 1) * stride + 1, 0)
        missing = gd.max_size(span - 1 + reach - size, 0)
        widths.append((missing // 2, missing - missing // 2))
        taps.append([slice(at, at + span, stride) for at in range(0, reach, rate)])
    padded = gd.pad(x, [(0, 0), *widths, (0, 0)])
    return gd.concat([padded[:, *tap] for tap in itertools.product(*taps)], axis=3)


@converter("AdjustContrastv2")
def adjust_contrast(node: Node, images: Output, factor: Output) -> Output:
    wide = widened(images)
    mean = gd.mean(wide, axis=(-3, -2), keepdims=True)
    return gd.astype((wide - mean) * factor + mean, images.dtype)


def _channels(images: Output) -> Sequence[Output]:
    return gd.unstack(gd.ensure_shape(images, [*images.shape[:-1], 3]), axis=-1)


def _to_hsv(images: Output) -> Output:
    red, green, blue = _channels(images)
    value = gd.max(images, axis=-1)
    spread = value - gd.min(images, axis=-1)
    sixths = gd.where(green == value, (blue - red) / spread + 2, (red - green) / spread + 4)
    hue = gd.where(spread > 0, gd.where(red == value, (green - blue) / spread, sixths), 0) / 6
    saturation = gd.where(value > 0, spread / value, 0)
    return gd.stack([gd.where(hue < 0, hue + 1, hue), saturation, value], axis=-1)


def _to_rgb(images: Output) -> Output:
    hue, saturation, value = (each[..., None] for each in _channels(images))
    sixths = hue * 6
    pure = gd.concat(
        [gd.abs(sixths - 3) - 1, 2 - gd.abs(sixths - 2), 2 - gd.abs(sixths - 4)], axis=-1
    )
    return (1 - saturation + saturation * gd.clip(pure, 0, 1)) * value


plain("RGBToHSV", _to_hsv)
plain("HSVToRGB", _to_rgb)
