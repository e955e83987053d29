"""Ops that read a shape, fill one, or join, repeat and reorder elements."""

import math

import numpy as np

from graphdsl import _namespace as gd
from graphdsl.formats.importer.common import blanks, checked, integer, ranked, size
from graphdsl.formats.importer.node import Node
from graphdsl.formats.onnx.converters.conventions import (
    converter,
    dtype_named,
    listed,
    plain,
    rank_of,
    scalar,
)
from graphdsl.ir.nodes import Output
from graphdsl.ir.types.sizes.dims import Size

plain("Size", lambda x: gd.prod(gd.shape(x, dtype=gd.int64)))


@converter("Shape")
def shape_of(node: Node, x: Output) -> Output:
    start, end = node.attr("start", 0), node.attr("end", None)
    whole = gd.shape(x, dtype=gd.int64)
    return whole if (start, end) == (0, None) else whole[start:end]


@converter("Reshape")
def reshape(node: Node, x: Output, shape: Output) -> Output:
    """A 0 stands for the size that `x` has there, unless `allowzero` is set.

    A Dim stands for itself even in a run where it is 0. Otherwise no size would stay exact.
    """
    known, copies = node.known_sizes(shape), not node.attr("allowzero", 0)
    if copies and (0 in known or None in known):
        if 0 in known[rank_of(node, x) :]:
            node.refuse(f"a 0 in its shape stands for an axis that {x.type} lacks")
        known = [x.shape[axis] if n == 0 else n for axis, n in enumerate(known)]
    if None in known:  # any of those may turn out to be 0, or -1
        given = gd.reshape(shape, [len(known)])
        if copies:
            had = [*x.shape, *[-2] * len(known)][: len(known)]  # no size can be -2
            given = gd.where(given == 0, gd.asarray(had, dtype=gd.int64), given)
        is_rest = given == -1
        others = gd.prod(gd.where(is_rest, 1, given))
        is_clear = gd.count_nonzero(is_rest) <= gd.where(others == 0, 0, 1)
        given = checked(given, is_clear, "a -1 in the shape could stand for several sizes")
        found = gd.where(is_rest, gd.prod(gd.shape(x, dtype=gd.int64)) // others, given)
        known = [size(node, found[i]) if n is None or n == -1 else n for i, n in enumerate(known)]
    return gd.reshape(x, [n for n in known if n is not None])


@converter("Flatten")
def flatten(node: Node, x: Output) -> Output:
    axis, rank = node.attr("axis"), rank_of(node, x)
    if abs(axis) > rank:
        node.refuse(f"it has no axis {axis} at rank {rank}")
    return gd.reshape(x, [math.prod(x.shape[:axis]), math.prod(x.shape[axis:])])


@converter("Squeeze")
def squeeze(node: Node, x: Output, axes: Output | None = None) -> Output:
    if given := listed(node, "axes", axes):
        return gd.squeeze(x, given)
    ones = [axis for axis in range(rank_of(node, x)) if x.shape[axis] == 1]
    if given is not None and ones:
        node.refuse("runtimes disagree on whether an empty list of axes removes all or none")
    for n in x.shape:
        if not isinstance(n, int):
            reason = f"{n} is 1 here, so ONNX would remove that axis: load it with that size"
            x = checked(x, (n > 1) | (n < 1), reason)
    return gd.squeeze(x, ones)


@converter("Unsqueeze")
def unsqueeze(node: Node, x: Output, axes: Output | None = None) -> Output:
    if (given := listed(node, "axes", axes)) is None:
        node.refuse("it lacks its axes")
    return gd.expand_dims(x, given)


@converter("Transpose")
def transpose(node: Node, x: Output) -> Output:
    return gd.transpose(x, node.attr("perm", None))


@converter("Concat")
def concat(node: Node, *tensors: Output) -> Output:
    return gd.concat(tensors, axis=node.attr("axis"))


@converter("Expand")
def expand(node: Node, x: Output, shape: Output) -> Output:
    """Both sides broadcast, so a 1 in the shape keeps the size that `x` has."""
    sizes = node.sizes(shape)
    if x.rank is not None:
        rank = max(x.rank, len(sizes))
        padded: list[list[Size]] = [[*[1] * (rank - len(s)), *s] for s in (x.shape, sizes)]
        pairs = list(zip(*padded, strict=True))
        if all(isinstance(n, int) or had in (1, n) for had, n in pairs):
            return gd.broadcast_to(x, [had if n == 1 else n for had, n in pairs])
    return gd.broadcast_arrays(x, gd.broadcast_to(False, sizes))[0]


@converter("Tile")
def tile(node: Node, x: Output, repeats: Output) -> Output:
    counts = node.sizes(repeats)
    return gd.tile(ranked(x, len(counts)), counts)


@converter("ConstantOfShape")
def constant_of_shape(node: Node, shape: Output) -> Output:
    value = node.attr("value", np.zeros(1, np.float32))
    return gd.broadcast_to(gd.constant(value.reshape(())), node.sizes(shape))


@converter("EyeLike")
def eye_like(node: Node, x: Output) -> Output:
    number, (rows, columns) = node.attr("dtype", None), ranked(x, 2).shape
    dtype = x.dtype if number is None else dtype_named(node, number)
    return gd.eye(rows, columns, k=node.attr("k"), dtype=dtype)


@converter("Trilu")
def triangle(node: Node, x: Output, k: Output | None = None) -> Output:
    is_upper = node.attr("upper")
    if x.dtype != gd.string and (k is None or node.is_constant(k)):
        return (gd.triu if is_upper else gd.tril)(x, k=0 if k is None else integer(node, k))
    rows, columns = (gd.arange(n, dtype=gd.int64) for n in x.shape[rank_of(node, x) - 2 :])
    diagonals, edge = columns - rows[:, None], 0 if k is None else scalar(k)
    return gd.where(diagonals >= edge if is_upper else diagonals <= edge, x, blanks([], x))
