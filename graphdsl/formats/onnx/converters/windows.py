"""How the attributes of convolutions and pools describe a sliding window."""

from collections.abc import Callable, Sequence

import attrs

from graphdsl import _namespace as gd
from graphdsl.formats.importer.node import Node
from graphdsl.ir.nodes import Output
from graphdsl.ir.types.sizes.dims import Size
from graphdsl.nn.windows import Slide

Pair = tuple[Size, Size]


def per_axis(node: Node, name: str, count: int, least: int = 1) -> list[int]:
    """An attribute with `count` integers, each of which is `least` by default."""
    values: list[int] = node.attr(name, None) or [least] * count
    if len(values) != count or min(values, default=least) < least:
        node.refuse(f"its {name} must be {count} integers from {least} up, not {values}")
    return values


def auto_pad(node: Node) -> str:
    kind: str = node.choice("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", "")
    if kind not in ("NOTSET", "") and any(node.attr("pads", [])):
        node.refuse(f"it has both pads and auto_pad={kind!r}")
    return kind


def slides_of(node: Node, sizes: Sequence[Size], window: Sequence[Size]) -> list[Slide]:
    """The window on each spatial axis, with the padding that `pads` gives."""
    count = len(sizes)
    strides, dilations = per_axis(node, "strides", count), per_axis(node, "dilations", count)
    pads = per_axis(node, "pads", 2 * count, least=0)
    rows = zip(sizes, window, strides, dilations, strict=True)
    return [Slide(*row, (pads[axis], pads[count + axis])) for axis, row in enumerate(rows)]


def padded_slides(node: Node, sizes: Sequence[Size], window: Sequence[Size]) -> list[Slide]:
    """The window on each spatial axis, with the padding that `pads` or `auto_pad` gives."""
    axes, kind = slides_of(node, sizes, window), auto_pad(node)
    if kind.startswith("SAME"):
        axes = [attrs.evolve(each, padding="SAME") for each in axes]
    if kind == "SAME_LOWER":
        axes = [attrs.evolve(each, padding=(each.widths[1], each.widths[0])) for each in axes]
    return axes


def padding_of(axes: Sequence[Slide]) -> str | list[Pair]:
    """The padding as `gd.nn` takes it."""
    return "SAME" if axes[0].padding == "SAME" else [each.widths for each in axes]


def padded(x: Output, widths: Sequence[Pair], fill: float | None = None) -> Output:
    """`x`, which has its channels first, with padding on its spatial axes."""
    if all(pair == (0, 0) for pair in widths):
        return x
    return gd.pad(x, [(0, 0), (0, 0), *widths], constant_values=fill)


def with_channels_last(x: Output, function: Callable[[Output], Output]) -> Output:
    return gd.moveaxis(function(gd.moveaxis(x, 1, -1)), -1, 1)


def taps(slide: Slide) -> Output:
    """The places in the padded axis that the window covers, as `[positions, window]`."""
    starts = gd.arange(slide.count, dtype=gd.int64) * slide.stride
    return starts[:, None] + gd.arange(slide.window, dtype=gd.int64) * slide.dilation


def tap_grids(axes: Sequence[Slide]) -> list[Output]:
    """The taps of each axis, in a shape that broadcasts to `[*window, *positions]`."""
    grids = []
    for axis, slide in enumerate(axes):
        shape: list[Size] = [1] * (2 * len(axes))
        shape[axis], shape[len(axes) + axis] = slide.window, slide.count
        grids.append(gd.reshape(taps(slide).mT, shape))
    return grids
