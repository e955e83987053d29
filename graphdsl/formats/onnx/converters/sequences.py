"""Sequences whose length is known at load, and optional values whose presence is."""

import itertools
from collections.abc import Sequence

from graphdsl import _namespace as gd
from graphdsl.formats.importer import common
from graphdsl.formats.importer.node import GIVE_SHAPES, Node
from graphdsl.formats.importer.translation import Value
from graphdsl.formats.onnx.bundles import Nothing, Tensors
from graphdsl.formats.onnx.converters.conventions import axis_in, converter, dtype_named, rank_of
from graphdsl.ir.nodes import Output
from graphdsl.ir.types.dtypes import DType
from graphdsl.ir.types.sizes.dims import Size


def _sequence(node: Node, dtype: DType, items: Sequence[Output]) -> Tensors:
    common.count(node, len(items))
    if any(x.dtype != dtype for x in items):
        node.refuse(f"every tensor in its sequence must be {dtype}")
    return Tensors(dtype, tuple(items))


def _position(node: Node, position: Output | None, length: int, last: int) -> int:
    """A position from 0 to `last`, which is also the default."""
    at = last if position is None else common.integer(node, position)
    if not -length <= at <= last:
        node.refuse(f"a sequence of {length} tensors has no position {at}")
    return at + length if at < 0 else at


@converter("SequenceEmpty")
def empty(node: Node) -> Tensors:
    number = node.attr("dtype", None)
    return Tensors(gd.float32 if number is None else dtype_named(node, number))


@converter("SequenceConstruct")
def construct(node: Node, *items: Output) -> Tensors:
    return _sequence(node, items[0].dtype, items)


@converter("SequenceLength")
def length(node: Node, sequence: Tensors) -> Output:
    return gd.constant(len(sequence.items), gd.int64)


@converter("SequenceAt")
def item_at(node: Node, sequence: Tensors, position: Output) -> Output:
    items = sequence.items
    if not node.is_constant(position) and len({x.type for x in items}) == 1:
        return gd.stack(items)[gd.reshape(position, [])]
    return items[_position(node, position, len(items), len(items) - 1)]


@converter("SequenceInsert")
def insert(node: Node, sequence: Tensors, x: Output, position: Output | None = None) -> Tensors:
    items = sequence.items
    at = _position(node, position, len(items), len(items))
    common.count(node, len(items) + 1)
    return Tensors(x.dtype, items[:at] + _sequence(node, sequence.dtype, [x]).items + items[at:])


@converter("SequenceErase")
def erase(node: Node, sequence: Tensors, position: Output | None = None) -> Tensors:
    items = sequence.items
    at = _position(node, position, len(items), len(items) - 1)
    return Tensors(sequence.dtype, items[:at] + items[at + 1 :])


@converter("ConcatFromSequence")
def join(node: Node, sequence: Tensors) -> Output:
    joined = gd.stack if node.choice("new_axis", 0, 1) else gd.concat
    return joined(sequence.items, axis=node.attr("axis"))


@converter("SplitToSequence")
def split(node: Node, x: Output, lengths: Output | None = None) -> Tensors:
    axis, keeps_axis = axis_in(node, node.attr("axis"), rank_of(node, x)), node.attr("keepdims")
    sizes = _lengths(node, x.shape[axis], lengths)
    if lengths is None and not keeps_axis:
        return Tensors(x.dtype, tuple(gd.unstack(x, axis=axis)) if sizes else ())
    ends = list(itertools.accumulate(sizes, initial=0))
    x = common.shaped(x, [*x.shape[:axis], ends[-1], *x.shape[axis + 1 :]])
    cuts = [(*[slice(None)] * axis, slice(*pair)) for pair in itertools.pairwise(ends)]
    return Tensors(x.dtype, tuple(x[cut] for cut in cuts))


def _lengths(node: Node, total: Size, given: Output | None) -> list[Size]:
    if given is not None and rank_of(node, given):
        sizes = node.sizes(given)
        if any(isinstance(n, int) and n < 0 for n in sizes):
            node.refuse("the length of a part cannot be negative")
        return sizes
    if (each := 1 if given is None else common.integer(node, given)) < 1:
        node.refuse("the length of the parts must be above 0")
    if not isinstance(total, int):
        node.refuse(f"the length of its sequence follows from the size {total}", GIVE_SHAPES)
    return [min(each, total - i * each) for i in range(common.count(node, -(-total // each)))]


@converter("Optional")
def optional(node: Node, x: Value | None = None) -> Value:
    node._read.add("type")  # that of the absent value, which nothing can read
    return Nothing() if x is None else x


@converter("OptionalHasElement")
def has_element(node: Node, x: Value | None = None) -> Output:
    return gd.constant(x is not None and not isinstance(x, Nothing))


@converter("OptionalGetElement")
def get_element(node: Node, x: Value) -> Value:
    if isinstance(x, Nothing):
        node.refuse("its optional input is absent")
    return x
