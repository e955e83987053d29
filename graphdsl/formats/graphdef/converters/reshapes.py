"""Ops that read a shape, or that join, split, repeat and reorder elements."""

import itertools
import math
from collections.abc import Sequence

from graphdsl import _namespace as gd
from graphdsl.formats.graphdef.converters.conventions import plain
from graphdsl.formats.importer.common import (
    along,
    checked,
    count,
    integer,
    integers,
    pairs,
    ranked,
    shaped,
)
from graphdsl.formats.importer.node import Node
from graphdsl.formats.importer.table import converter
from graphdsl.ir.nodes import Output

plain("Rank", lambda x: gd.constant(len(x.shape)))


@converter("Shape", "ShapeN", outputs=["output"])
def shape_of(node: Node, *tensors: Output) -> Sequence[Output]:
    return [gd.shape(x, dtype=node.attr("out_type", gd.int32)) for x in tensors]


@converter("Size")
def size_of(node: Node, x: Output) -> Output:
    dtype = node.attr("out_type", gd.int32)
    return gd.prod(gd.shape(x, dtype=dtype), dtype=dtype)


@converter("EnsureShape")
def ensure_shape(node: Node, x: Output) -> Output:
    return gd.ensure_shape(x, node.attr("shape"))


@converter("Reshape")
def reshape(node: Node, x: Output, shape: Output) -> Output:
    """If the new shape has a zero, -1 comes from the products of the sizes that are not zero."""
    known = node.known_sizes(shape)
    sizes = [n for n in known if n is not None]
    if None in known:  # any of those may turn out to be -1, or 0
        shape = gd.astype(gd.reshape(shape, -1), gd.int64)
        filled = math.prod(gd.max_size(n, 1) for n in x.shape)
        total = gd.where(gd.any(shape == 0), gd.constant(filled, gd.int64), math.prod(x.shape))
        found = gd.where(shape == -1, total // gd.prod(gd.maximum(shape, 1)), shape)
        sizes = [gd.as_size(found[i]) if n is None or n == -1 else n for i, n in enumerate(known)]
    elif 0 in sizes and -1 in sizes:
        had, given = (math.prod(gd.max_size(n, 1) for n in each) for each in (x.shape, sizes))
        sizes[sizes.index(-1)] = had // given
    return gd.reshape(x, sizes)


@converter("ExpandDims")
def expand_dims(node: Node, x: Output, axis: Output) -> Output:
    return gd.expand_dims(x, integer(node, axis))


@converter("Squeeze")
def squeeze(node: Node, x: Output) -> Output:
    if axes := node.attr("squeeze_dims", []):
        return gd.squeeze(x, sorted({axis % len(x.shape) for axis in axes}) if axes[1:] else axes)
    for size in x.shape:
        if not isinstance(size, int):
            reason = (
                f"{size} is 1 here, so TensorFlow would remove that axis: load it with that size"
            )
            x = checked(x, (size > 1) | (size < 1), reason)
    return gd.squeeze(x, [axis for axis, size in enumerate(x.shape) if size == 1])


@converter("Transpose", "ConjugateTranspose")
def transpose(node: Node, x: Output, order: Output) -> Output:
    return gd.permute_dims(x, integers(node, order))


@converter("BroadcastTo")
def broadcast_to(node: Node, x: Output, shape: Output) -> Output:
    return gd.broadcast_to(x, node.sizes(shape))


@converter("BroadcastArgs")
def broadcast_args(node: Node, *shapes: Output) -> Output:
    scalars = [gd.broadcast_to(False, node.sizes(shape)) for shape in shapes]
    return gd.asarray(list(gd.broadcast_arrays(*scalars)[0].shape), dtype=shapes[0].dtype)


@converter("Tile")
def tile(node: Node, x: Output, multiples: Output) -> Output:
    return gd.tile(x, node.sizes(multiples))


@converter("Pack")
def pack(node: Node, *tensors: Output) -> Output:
    return gd.stack(tensors, axis=node.attr("axis", 0))


@converter("Unpack", outputs=["output"])
def unpack(node: Node, x: Output) -> Sequence[Output]:
    axis, parts = node.attr("axis", 0), count(node, node.attr("num"))
    if x.shape[axis] != parts:
        wanted = [None] * len(x.shape)
        x = gd.ensure_shape(x, [*wanted[:axis], parts, *wanted[axis:][1:]])
    return gd.unstack(x, axis=axis)


@converter("ConcatV2", "Concat")
def concat(node: Node, *inputs: Output) -> Output:
    axis, *tensors = inputs if node.type == "Concat" else (inputs[-1], *inputs[:-1])
    return gd.concat(tensors, axis=integer(node, axis))


@converter("ParallelConcat")
def parallel_concat(node: Node, *tensors: Output) -> Output:
    return gd.ensure_shape(gd.concat(tensors), node.attr("shape"))


@converter("Split", outputs=["output"])
def split(node: Node, axis: Output, x: Output) -> Sequence[Output]:
    return gd.split(x, count(node, node.attr("num_split")), integer(node, axis))


@converter("SplitV", outputs=["output"])
def split_by_sizes(node: Node, x: Output, lengths: Output, axis_input: Output) -> Sequence[Output]:
    node.attr("num_split")
    axis = integer(node, axis_input) % len(x.shape)
    if None in node.known_sizes(lengths):  # any of those may turn out to be -1
        lengths = gd.astype(lengths, gd.int64)
        lengths = gd.where(lengths == -1, x.shape[axis] - gd.sum(lengths) - 1, lengths)
    sizes = node.sizes(lengths)
    if -1 in sizes:
        sizes[sizes.index(-1)] = x.shape[axis] - sum(sizes) - 1
    x = gd.ensure_shape(x, [*x.shape[:axis], sum(sizes), *x.shape[axis + 1 :]])
    ends = [0, *itertools.accumulate(sizes)]
    parts = (x[(*[slice(None)] * axis, slice(*span))] for span in itertools.pairwise(ends))
    return [
        gd.ensure_shape(part, [*x.shape[:axis], n, *x.shape[axis + 1 :]])
        for part, n in zip(parts, sizes, strict=True)
    ]


@converter("Pad", "PadV2")
def pad(node: Node, x: Output, widths: Output, value: Output | None = None) -> Output:
    sizes = pairs(node, widths)
    return gd.pad(ranked(x, len(sizes)), sizes, constant_values=value)


@converter("MirrorPad")
def mirror_pad(node: Node, x: Output, widths: Output) -> Output:
    skipped = int(node.choice("mode", "REFLECT", "SYMMETRIC") == "REFLECT")
    for axis, (before, after) in enumerate(pairs(node, widths)):
        if (before, after) != (0, 0):
            length = x.shape[axis]
            front = gd.arange(before - 1 + skipped, skipped - 1, -1)
            back = length - 1 - skipped - gd.arange(after)
            edges = [gd.take(x, each, axis=axis, mode="strict") for each in (front, back)]
            x = gd.concat([edges[0], x, edges[1]], axis=axis)
    return x


@converter("ReverseV2", "Reverse")
def reverse(node: Node, x: Output, axes: Output) -> Output:
    given = integers(node, axes)
    flagged = [axis for axis, flag in enumerate(given) if flag]
    return gd.flip(x, axis=tuple(flagged if node.type == "Reverse" else given))


@converter("ReverseSequence")
def reverse_sequence(node: Node, x: Output, lengths: Output) -> Output:
    time, batch, rank = node.attr("seq_dim"), node.attr("batch_dim", 0), len(x.shape)
    lengths = shaped(lengths, [x.shape[batch]])
    lengths = checked(
        lengths, (lengths >= 0) & (lengths <= x.shape[time]), "a length is outside its sequence"
    )
    steps, ends = along(gd.arange(x.shape[time]), time, rank), along(lengths, batch, rank)
    places = gd.where(steps < ends, ends - 1 - steps, steps)
    places = places[(None,) * (rank - len(places.shape))]
    return gd.take_along_axis(x, places, axis=time, mode="strict")


@converter("Roll")
def roll(node: Node, x: Output, shifts: Output, axes: Output) -> Output:
    given = integers(node, axes)
    shifts = shaped(gd.reshape(gd.astype(shifts, gd.int64), -1), [len(given)])
    for shift, axis in zip(gd.unstack(shifts), given, strict=True):
        length = x.shape[axis]
        # Whole turns go first, or the lowest shift would overflow.
        places = (gd.arange(length, dtype=gd.int64) - shift % length) % length
        x = gd.take(x, places, axis=axis, mode="clip")
    return x
