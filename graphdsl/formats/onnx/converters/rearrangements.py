"""Ops that move an image's pixels to other places."""

import math

from graphdsl import _namespace as gd
from graphdsl.formats.importer.common import ranked, shaped
from graphdsl.formats.importer.node import Node
from graphdsl.formats.onnx.converters import windows
from graphdsl.formats.onnx.converters.conventions import converter
from graphdsl.ir.nodes import Output


@converter("DepthToSpace")
def depth_to_space(node: Node, x: Output) -> Output:
    x, block = ranked(x, 4), node.attr("blocksize")
    batch, depth, height, width = x.shape
    channels = depth // block**2
    if node.choice("mode", "DCR", "CRD") == "DCR":
        split, order = [block, block, channels], [0, 3, 4, 1, 5, 2]
    else:
        split, order = [channels, block, block], [0, 1, 4, 2, 5, 3]
    moved = gd.permute_dims(gd.reshape(x, [batch, *split, height, width]), order)
    return gd.reshape(moved, [batch, channels, height * block, width * block])


@converter("SpaceToDepth")
def space_to_depth(node: Node, x: Output) -> Output:
    x, block = ranked(x, 4), node.attr("blocksize")
    batch, channels, height, width = x.shape
    rows, columns = height // block, width // block
    order = [0, 3, 5, 1, 2, 4] if node.choice("mode", "DCR", "CRD") == "DCR" else [0, 1, 3, 5, 2, 4]
    moved = gd.permute_dims(gd.reshape(x, [batch, channels, rows, block, columns, block]), order)
    return gd.reshape(moved, [batch, channels * block**2, rows, columns])


@converter("MaxUnpool")
def max_unpool(node: Node, x: Output, places: Output, wanted: Output | None = None) -> Output:
    window = windows.per_axis(node, "kernel_shape", len(node.attr("kernel_shape")))
    x = ranked(x, len(window) + 2)
    axes = windows.slides_of(node, x.shape[2:], window)
    sizes = [(each.size - 1) * each.stride + each.reach - sum(each.widths) for each in axes]
    shape = [*x.shape[:2], *sizes] if wanted is None else node.sizes(shaped(wanted, [x.rank]))
    empty = gd.zeros([math.prod(shape)], dtype=x.dtype)
    return gd.reshape(gd.scatter(empty, shaped(places, x.shape), x, mode="strict"), shape)


@converter("Col2Im")
def columns_to_image(node: Node, x: Output, image: Output, block: Output) -> Output:
    sizes, window = node.sizes(image), node.sizes(block)
    axes = windows.slides_of(node, sizes, window)
    counts, rooms = [each.count for each in axes], [each.size + sum(each.widths) for each in axes]
    x = shaped(x, [None, None, math.prod(counts)])
    batch, channels = x.shape[0], x.shape[1] // math.prod(window)
    places, *others = windows.tap_grids(axes)
    for grid, room in zip(others, rooms[1:], strict=True):
        places = places * room + grid
    terms = gd.moveaxis(gd.reshape(x, [batch, channels, *window, *counts]), (0, 1), (-2, -1))
    sums = gd.reshape(gd.segment_sum(terms, places, math.prod(rooms)), [*rooms, batch, channels])
    inner = tuple(slice(each.widths[0], each.widths[0] + each.size) for each in axes)
    return gd.moveaxis(sums[inner], (-2, -1), (0, 1))
