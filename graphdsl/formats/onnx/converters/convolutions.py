"""Convolutions. ONNX has the channels first, and its kernel is `[out, in, *window]`."""

from graphdsl import _namespace as gd
from graphdsl.formats.importer.common import along, ranked, shaped
from graphdsl.formats.importer.node import Node
from graphdsl.formats.onnx.converters import windows
from graphdsl.formats.onnx.converters.conventions import converter, rank_of
from graphdsl.ir.nodes import Output
from graphdsl.ir.types.sizes.dims import Size
from graphdsl.nn.windows import Slide


def operands(node: Node, x: Output, kernel: Output) -> tuple[Output, Output]:
    """`x` and `kernel`, checked for one rank and for the attribute `kernel_shape`."""
    window = node.attr("kernel_shape", None)
    if window:
        kernel = shaped(kernel, [None, None, *window])
    rank = x.rank or rank_of(node, kernel)
    if not 3 <= rank <= 5:
        node.refuse(f"it has {rank - 2} spatial axes, and 1 to 3 are supported")
    return ranked(x, rank), ranked(kernel, rank)


def biased(y: Output, bias: Output | None) -> Output:
    return y if bias is None else y + along(shaped(bias, [y.shape[1]]), 1, len(y.shape))


@converter("Conv")
def conv(node: Node, x: Output, kernel: Output, bias: Output | None = None) -> Output:
    x, kernel = operands(node, x, kernel)
    axes = windows.padded_slides(node, x.shape[2:], kernel.shape[2:])
    strides, dilations = [each.stride for each in axes], [each.dilation for each in axes]
    settings = strides, windows.padding_of(axes), dilations, node.attr("group")
    weights = gd.moveaxis(kernel, (0, 1), (-1, -2))
    return biased(windows.with_channels_last(x, lambda x: gd.nn.conv(x, weights, *settings)), bias)


@converter("ConvTranspose")
def conv_transpose(node: Node, x: Output, kernel: Output, bias: Output | None = None) -> Output:
    x, kernel = operands(node, x, kernel)
    axes, groups = windows.slides_of(node, x.shape[2:], kernel.shape[2:]), node.attr("group")
    taken, made, *window = kernel.shape
    if groups == 1:
        weights = gd.moveaxis(kernel, (0, 1), (-2, -1))
    else:
        split = gd.reshape(kernel, [groups, taken // groups, made, *window])
        turned = gd.moveaxis(split, (0, 1, 2), (-2, -3, -1))
        weights = gd.reshape(turned, [*window, taken // groups, groups * made])
    strides, dilations = [each.stride for each in axes], [each.dilation for each in axes]
    cuts = _cuts(node, axes)
    padding = [(before, gd.max_size(after, 0)) for before, after in cuts]
    y = windows.with_channels_last(
        x, lambda x: gd.nn.conv_transpose(x, weights, strides, padding, dilations, groups)
    )
    return biased(windows.padded(y, [(0, gd.max_size(-after, 0)) for _, after in cuts]), bias)


def _cuts(node: Node, axes: list[Slide]) -> list[windows.Pair]:
    """What to cut from each end of all that the kernel reaches. A negative cut adds zeros."""
    kind, extras = windows.auto_pad(node), windows.per_axis(node, "output_padding", len(axes), 0)
    wanted: list[Size] = node.attr("output_shape", [])
    if len(wanted) == len(axes) + 2:  # some exporters put the batch and the channels in front
        wanted = wanted[2:]
    if not wanted and kind.startswith("SAME"):
        pairs = zip(axes, extras, strict=True)
        if any((each.reach + extra < each.stride) is not False for each, extra in pairs):
            node.refuse(f"runtimes differ on auto_pad={kind!r} with a stride beyond the window")
        wanted = [each.size * each.stride for each in axes]
    if not wanted:
        pairs = zip(axes, extras, strict=True)
        return [(each.widths[0], each.widths[1] - extra) for each, extra in pairs]
    cuts = []
    for each, extra, size in zip(axes, extras, wanted, strict=True):
        excess = (each.size - 1) * each.stride + each.reach - size
        before = (gd.max_size(excess + extra, 0) + int(kind != "SAME_UPPER")) // 2
        cuts.append((before, excess - before))
    return cuts
