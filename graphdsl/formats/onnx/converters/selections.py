"""Ops that keep some elements, chosen by their values."""

import math
from collections.abc import Sequence

import numpy as np

from graphdsl import _namespace as gd
from graphdsl.array.logic import LogicalNot
from graphdsl.array.reshapes import BroadcastTo
from graphdsl.array.sources import Identity
from graphdsl.formats.importer import common
from graphdsl.formats.importer.node import Node
from graphdsl.formats.onnx.converters.conventions import axis_in, converter, rank_of
from graphdsl.ir.nodes import Output
from graphdsl.ir.types.sizes.dims import Size


@converter("TopK")
def top_k(node: Node, x: Output, k: Output) -> Sequence[Output]:
    node.choice("sorted", 1, 0)  # sorted results do for both
    rank, length = rank_of(node, x), common.size(node, k)
    axis = axis_in(node, node.attr("axis"), rank)
    rows = x if axis == rank - 1 else gd.moveaxis(x, axis, -1)
    if node.choice("largest", 1, 0):
        values, indices = gd.top_k(rows, length)
    else:  # to negate the rows for top_k would make NaN the smallest
        indices = common.shaped(gd.argsort(rows)[..., :length], [*rows.shape[:-1], length])
        values = gd.take_along_axis(rows, indices)
    results = values, gd.astype(indices, gd.int64)
    return [y if axis == rank - 1 else gd.moveaxis(y, -1, axis) for y in results]


@converter("NonZero")
def nonzero(node: Node, x: Output) -> Output:
    if node.is_constant(x) and x.rank:
        return gd.constant(np.array(np.nonzero(node.constant(x)), np.int64))
    if not rank_of(node, x):
        return gd.zeros([0, gd.nonzero(x[None])[0].shape[0]], dtype=gd.int64)
    # PyTorch exports one NonZero for each use of a mask. Only the first needs a new size.
    (mask, is_inverted), total = _mask_behind(x), math.prod(x.shape)
    if (known := node._frame.counts.get(mask)) is None:
        found = gd.astype(gd.stack(gd.nonzero(x)), gd.int64)
        node._frame.counts[mask] = total - found.shape[1] if is_inverted else found.shape[1]
        return found
    return _counted_positions(gd.astype(x, gd.bool), total - known if is_inverted else known)


def _mask_behind(x: Output) -> tuple[Output, bool]:
    """The first tensor that has its zeros where `x` has, or else everywhere else; and which."""
    is_inverted = False
    while x.op.is_a(Identity, BroadcastTo, LogicalNot) and x.op.inputs[0].shape == x.shape:
        x, is_inverted = x.op.inputs[0], is_inverted != x.op.is_a(LogicalNot)
    return x, is_inverted


def _counted_positions(mask: Output, count: Size) -> Output:
    """NonZero on the device. A feed at an inner tensor could make `count` wrong."""
    is_right = gd.equal(gd.count_nonzero(mask), count)
    flat = common.checked(
        gd.reshape(mask, math.prod(mask.shape)), is_right, "a fed mask has another count"
    )
    rest = gd.take(gd.argsort(gd.astype(~flat, gd.int8)), gd.arange(count))
    rows: list[Output] = []
    for size in reversed(mask.shape):
        rest, rows = rest // size, [rest % size, *rows]
    return gd.astype(gd.stack(rows), gd.int64)


@converter("Compress")
def compress(node: Node, x: Output, condition: Output) -> Output:
    if (axis := node.attr("axis", None)) is not None:
        axis = axis_in(node, axis, rank_of(node, x))
    return gd.take(x, nonzero(node, common.ranked(condition, 1))[0], axis=axis)


@converter("Unique")
def unique(node: Node, x: Output) -> Sequence[Output]:
    if (axis := node.attr("axis", None)) is None:
        keys = gd.reshape(x, [-1])
    else:
        axis = axis_in(node, axis, rank_of(node, x))
        keys = x if x.rank == 1 else _ranks(gd.moveaxis(x, axis, 0))
    _, firsts, inverse, counts = gd.unique_all(keys)
    if not node.choice("sorted", 1, 0):
        order = gd.argsort(firsts)
        firsts, inverse, counts = firsts[order], gd.argsort(order)[inverse], counts[order]
    numbers = (firsts, inverse, counts)[: len(node.used_outputs) - 1]
    return [gd.take(x, firsts, axis=axis), *(gd.astype(each, gd.int64) for each in numbers)]


def _ranks(x: Output) -> Output:
    """A number for each row, which compare as the rows do in dictionary order."""

    def by_column(order: Output, column: Output) -> tuple[Output, None]:
        return order[gd.argsort(column[order])], None

    rows = gd.reshape(x, [x.shape[0], math.prod(x.shape[1:])])
    order, _ = gd.scan(by_column, gd.arange(x.shape[0]), rows.T, reverse=True)
    ordered = rows[order]
    is_new = gd.any(ordered != gd.roll(ordered, 1, axis=0), axis=1)
    return gd.scatter(order, order, gd.cumulative_sum(is_new))
