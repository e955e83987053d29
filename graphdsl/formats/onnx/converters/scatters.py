"""Ops that write the elements that a tensor of indices names."""

import functools
import math
from collections.abc import Callable, Sequence

from graphdsl import _namespace as gd
from graphdsl.formats.importer import common
from graphdsl.formats.importer.node import Node
from graphdsl.formats.onnx.converters.conventions import axis_in, converter, rank_of
from graphdsl.formats.onnx.converters.indexing import coordinates, picked, tuple_length
from graphdsl.ir.nodes import Output
from graphdsl.ir.types.sizes.dims import Size


def _numbered(shape: Sequence[Size]) -> Output:
    """Each element's flat position. To index it checks each axis, which arithmetic would not."""
    return gd.reshape(gd.arange(math.prod(shape)), shape)


@converter("ScatterND")
def scatter_nd(node: Node, x: Output, indices: Output, updates: Output) -> Output:
    depth = tuple_length(node, indices, rank_of(node, x))
    updates = common.shaped(updates, [*indices.shape[:-1], *x.shape[depth:]])
    if depth == 1 and _reduction(node) == "none":
        return gd.scatter(x, gd.squeeze(indices, -1), updates)
    return _written(_reduction(node), x, picked(_numbered(x.shape[:depth]), indices), updates)


@converter("ScatterElements")
def scatter_elements(node: Node, x: Output, indices: Output, updates: Output) -> Output:
    rank = rank_of(node, x)
    axis, indices = axis_in(node, node.attr("axis"), rank), common.ranked(indices, rank)
    places = _numbered(x.shape)[coordinates(indices, axis)]
    return _written(_reduction(node), x, places, common.alike(updates, indices))


@converter("TensorScatter")
def tensor_scatter(
    node: Node, cache: Output, update: Output, starts: Output | None = None
) -> Output:
    rank = rank_of(node, cache)
    if not (axis := axis_in(node, node.attr("axis"), rank)):
        node.refuse("its axis cannot be that of the batch")
    batch, room, length = cache.shape[0], cache.shape[axis], common.ranked(update, rank).shape[axis]
    update = common.shaped(update, [*cache.shape[:axis], length, *cache.shape[axis + 1 :]])
    steps = gd.arange(length, dtype=gd.int64)
    if starts is not None:
        steps = common.along(common.shaped(starts, [batch]), 0, axis + 1) + steps
    if node.choice("mode", "linear", "circular") == "circular":
        steps = steps % room
    fits = (steps >= 0) & (steps < room)
    steps = common.checked(steps, fits, "the update does not fit in the cache")
    places = gd.astype(_numbered(cache.shape[:axis])[..., None], gd.int64) * room + steps
    return _written("none", cache, places, update)


def _reduction(node: Node) -> str:
    found: str = node.choice("reduction", "none", *_REDUCTIONS)
    return found


def _written(reduction: str, x: Output, places: Output, updates: Output) -> Output:
    """Writes to the rows that `x` has once the axes that `places` counts through are made one."""
    row = updates.shape[len(places.shape) :]
    rows = gd.reshape(x, [math.prod(x.shape[: len(x.shape) - len(row)]), *row])
    if reduction == "none":
        return gd.reshape(gd.scatter(rows, places, updates), x.shape)
    places = gd.reshape(places, [math.prod(places.shape)])
    updates = gd.reshape(updates, [*places.shape, *row])
    if x.dtype == gd.bool:
        reduction = {"add": "max", "mul": "min"}.get(reduction, reduction)
    return gd.reshape(_REDUCTIONS[reduction](rows, places, updates), x.shape)


def _means(rows: Output, places: Output, updates: Output) -> Output:
    dtype = common.total_dtype(rows)
    counts = gd.scatter_add(gd.ones(rows.shape[:1], dtype=dtype), places, 1)
    counts = common.along(counts, 0, len(rows.shape))
    old, new = gd.astype(rows, dtype), gd.astype(updates, dtype)
    # Each term is divided before the sum, which might overflow where the mean does not.
    if common.is_float(rows):
        return gd.astype(gd.scatter_add(old / counts, places, new / counts[places]), rows.dtype)
    wholes = gd.scatter_add(old // counts, places, new // counts[places])
    remainders = gd.scatter_add(old % counts, places, new % counts[places])
    return gd.astype(wholes + remainders // counts, rows.dtype)


def _products(rows: Output, places: Output, updates: Output) -> Output:
    """Running products of the updates to each place, of which the last one written stays."""

    def multiply(product: Output, step: Sequence[Output]) -> tuple[Output, Output]:
        is_first, old, update = step
        product = gd.where(is_first, old, product) * update
        return product, product

    order = gd.argsort(places)
    places = places[order]
    steps = gd.diff(places, prepend=-1) != 0, rows[places], updates[order]
    _, products = gd.scan(multiply, gd.ones(rows.shape[1:], dtype=rows.dtype), steps)
    return gd.scatter(rows, places, products)


def _extremes(rows: Output, places: Output, updates: Output, is_max: bool) -> Output:
    """The elements are written from the weakest to the strongest, and NaNs last of all."""
    places = _numbered(rows.shape)[places]
    old, new, places = (gd.reshape(x, [math.prod(x.shape)]) for x in (rows, updates, places))
    order = gd.argsort(new if is_max else -new if common.is_float(new) else ~new)
    strongest = gd.scatter(old, places[order], new[order])
    return (gd.maximum if is_max else gd.minimum)(old, strongest)


_REDUCTIONS: dict[str, Callable[[Output, Output, Output], Output]] = {
    "add": gd.scatter_add,
    "mul": _products,
    "max": functools.partial(_extremes, is_max=True),
    "min": functools.partial(_extremes, is_max=False),
    "mean": _means,
}
