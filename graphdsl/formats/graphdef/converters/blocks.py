"""Ops that move blocks of the spatial axes into the batch or the channels, and back."""

import math
from collections.abc import Iterable, Sequence

from graphdsl import _namespace as gd
from graphdsl.formats.graphdef.converters.conventions import with_channels_last
from graphdsl.formats.importer.common import integers, pairs
from graphdsl.formats.importer.node import Node
from graphdsl.formats.importer.table import converter
from graphdsl.ir.nodes import Output
from graphdsl.ir.types.sizes.dims import Size


def _regrouped(
    x: Output, parts: Iterable[Size], order: Iterable[int], shape: Sequence[Size]
) -> Output:
    return gd.reshape(gd.permute_dims(gd.reshape(x, list(parts)), list(order)), shape)


@converter("DepthToSpace", "SpaceToDepth")
def between_depth_and_space(node: Node, x: Output) -> Output:
    block, order = node.attr("block_size"), (0, 1, 3, 2, 4, 5)

    def to_space(x: Output) -> Output:
        batch, height, width, depth = *x.shape[:3], x.shape[3] // block**2
        parts = [batch, height, width, block, block, depth]
        return _regrouped(x, parts, order, [batch, height * block, width * block, depth])

    def to_depth(x: Output) -> Output:
        batch, height, width, depth = (
            x.shape[0],
            x.shape[1] // block,
            x.shape[2] // block,
            x.shape[3],
        )
        parts = [batch, height, block, width, block, depth]
        return _regrouped(x, parts, order, [batch, height, width, depth * block**2])

    return with_channels_last(node, x, 4, to_space if node.type == "DepthToSpace" else to_depth)


def _settings(node: Node, inputs: Sequence[Output]) -> tuple[list[int], list[tuple[Size, Size]]]:
    block = integers(node, inputs[0]) if node.type.endswith("ND") else [node.attr("block_size")] * 2
    return block, pairs(node, inputs[-1])


@converter("SpaceToBatchND", "SpaceToBatch")
def space_to_batch(node: Node, x: Output, *inputs: Output) -> Output:
    block, widths = _settings(node, inputs)
    batch, rest, end = x.shape[0], x.shape[1 + len(block) :], 1 + 2 * len(block)
    x = gd.pad(x, [(0, 0), *widths, *[(0, 0)] * len(rest)])
    outer = [size // step for size, step in zip(x.shape[1:], block, strict=False)]
    parts = [batch, *(n for pair in zip(outer, block, strict=True) for n in pair), *rest]
    order = [*range(2, end, 2), 0, *range(1, end, 2), *range(end, len(parts))]
    return _regrouped(x, parts, order, [batch * math.prod(block), *outer, *rest])


@converter("BatchToSpaceND", "BatchToSpace")
def batch_to_space(node: Node, x: Output, *inputs: Output) -> Output:
    block, crops = _settings(node, inputs)
    batch, axes = x.shape[0] // math.prod(block), len(block)
    parts = [*block, batch, *x.shape[1:]]
    order = [
        axes,
        *(n for i in range(axes) for n in (axes + 1 + i, i)),
        *range(2 * axes + 1, len(parts)),
    ]
    sizes = [size * step for size, step in zip(x.shape[1:], block, strict=False)]
    x = _regrouped(x, parts, order, [batch, *sizes, *x.shape[1 + axes :]])
    return x[
        :, *(slice(front, size - back) for size, (front, back) in zip(sizes, crops, strict=True))
    ]
