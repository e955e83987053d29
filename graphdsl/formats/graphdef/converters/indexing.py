"""Gathers and scatters."""

import math
from collections.abc import Callable

from graphdsl import _namespace as gd
from graphdsl.formats.graphdef.converters.conventions import plain
from graphdsl.formats.importer.common import along, checked, gathered, integer, ranked, shaped, size
from graphdsl.formats.importer.node import GIVE_SHAPES, Node
from graphdsl.formats.importer.table import converter
from graphdsl.ir.nodes import Output

_STRICT = ("", "DEFAULT", "ERROR")


@converter("Gather", "GatherV2")
def gather(node: Node, x: Output, indices: Output, axis_input: Output | None = None) -> Output:
    axis, shared = (
        0 if axis_input is None else integer(node, axis_input),
        node.attr("batch_dims", 0),
    )
    if not shared:
        return gd.take(x, indices, axis=axis, mode="strict")
    rank = len(indices.shape)
    axis, shared = axis % len(x.shape), shared + rank if shared < 0 else shared
    indices = gd.ensure_shape(indices, [*x.shape[:shared], *indices.shape[shared:]])
    batches = [along(gd.arange(x.shape[i]), i, rank) for i in range(shared)]
    picked = gathered(gd.moveaxis(x, axis, shared), [*batches, indices])
    return gd.moveaxis(picked, range(rank, rank + axis - shared), range(shared, axis))


def _gather_nd(x: Output, indices: Output) -> Output:
    if indices.shape[-1] == 0:
        return gd.broadcast_to(x, [*indices.shape[:-1], *x.shape])
    return gathered(x, gd.unstack(indices, axis=-1))


def _scatter_nd(
    node: Node,
    x: Output,
    indices: Output,
    updates: Output,
    write: Callable[..., Output],
    is_sorted: bool = False,
) -> Output:
    """The indexed axes become one, whose rows are numbered by a gather."""
    node.choice("bad_indices_policy", *_STRICT)
    indices = indices[:, None] if len(indices.shape) == 1 else indices
    depth = len(x.shape) - (len(updates.shape) - len(indices.shape) + 1)
    indices = gd.ensure_shape(indices, [*indices.shape[:-1], depth])
    rows = math.prod(x.shape[:depth])
    places = _gather_nd(gd.reshape(gd.arange(rows), x.shape[:depth]), indices)
    if is_sorted:
        places = checked(
            places, places[1:] > places[:-1], "the indices are out of order, or repeat"
        )
    updates = shaped(updates, [*indices.shape[:-1], *x.shape[depth:]])
    written = write(gd.reshape(x, [rows, *x.shape[depth:]]), places, updates, mode="strict")
    return gd.reshape(written, x.shape)


def _inverted(x: Output) -> Output:
    x = ranked(x, 1)
    order = gd.astype(gd.argsort(x), x.dtype)
    return checked(order, x[order] == gd.arange(x.shape[0]), "the input is not a permutation")


plain("InvertPermutation", _inverted)


@converter("TensorScatterUpdate", "TensorScatterAdd", "TensorScatterSub")
def tensor_scatter(node: Node, x: Output, indices: Output, updates: Output) -> Output:
    write = gd.scatter if node.type.endswith("Update") else gd.scatter_add
    return _scatter_nd(node, x, indices, -updates if node.type.endswith("Sub") else updates, write)


@converter("SparseTensorDenseAdd")
def sparse_add(node: Node, indices: Output, values: Output, shape: Output, x: Output) -> Output:
    fits = shaped(shape, [x.rank]) == gd.asarray(list(x.shape), dtype=shape.dtype)
    x = checked(x, fits, "the sparse and the dense tensor differ in shape")
    return _scatter_nd(node, x, indices, values, gd.scatter_add)


@converter("SparseToDense")
def to_dense(node: Node, indices: Output, shape: Output, values: Output, rest: Output) -> Output:
    indices = indices if indices.shape else indices[None]
    start = gd.broadcast_to(rest, node.sizes(shape))
    values = values if values.rank else gd.broadcast_to(values, indices.shape[:1])
    return _scatter_nd(
        node, start, indices, values, gd.scatter, node.attr("validate_indices", True)
    )


@converter("GatherNd")
def gather_nd(node: Node, x: Output, indices: Output) -> Output:
    node.choice("bad_indices_policy", *_STRICT)
    if not isinstance(indices.shape[-1], int):
        node.refuse(f"the last size of its input {indices.name} is not known", GIVE_SHAPES)
    return _gather_nd(x, indices)


@converter("ScatterNd")
def scatter_nd(node: Node, indices: Output, updates: Output, shape: Output) -> Output:
    start = gd.zeros(node.sizes(shape), dtype=updates.dtype)
    return _scatter_nd(node, start, indices, updates, gd.scatter_add)


@converter("Where")
def where(node: Node, x: Output) -> Output:
    if not x.shape:
        return gd.zeros([gd.nonzero(x[None])[0].shape[0], 0], dtype=gd.int64)
    return gd.astype(gd.stack(gd.nonzero(x), axis=1), gd.int64)


@converter("OneHot")
def one_hot(node: Node, indices: Output, depth: Output, on: Output, off: Output) -> Output:
    is_on = gd.astype(indices, gd.int64)[..., None] == gd.arange(size(node, depth))
    axis = node.attr("axis", -1)
    return gd.where(is_on if axis == -1 else gd.moveaxis(is_on, -1, axis), on, off)
