"""Ops that read the elements that a tensor of indices names."""

from collections.abc import Sequence

from graphdsl import _namespace as gd
from graphdsl.formats.importer import common
from graphdsl.formats.importer.node import GIVE_SHAPES, Node
from graphdsl.formats.onnx.converters.conventions import axis_in, converter, rank_of
from graphdsl.ir.nodes import Output


def positions(x: Output, axis: int, rank: int) -> Output:
    """0, 1, 2 and so on along an axis of `x`, to broadcast at `rank`."""
    return common.along(gd.arange(x.shape[axis]), axis, rank)


def coordinates(indices: Output, axis: int) -> tuple[Output, ...]:
    """Each element's own place in `indices`, but with its value as the place along `axis`."""
    rank = len(indices.shape)
    return tuple(indices if i == axis else positions(indices, i, rank) for i in range(rank))


def tuple_length(node: Node, indices: Output, most: int) -> int:
    """How many axes each row of `indices` names."""
    if not rank_of(node, indices):
        node.refuse(f"its input {indices.name} must have an axis")
    if not isinstance(length := indices.shape[-1], int):
        node.refuse(f"the last size of its input {indices.name} is not known", GIVE_SHAPES)
    if length > most:
        node.refuse(f"its indices name {length} axes, and there are {most}")
    return length


def picked(x: Output, indices: Output, leading: Sequence[Output] = ()) -> Output:
    """The slices of `x` that the rows of `indices` name, after the `leading` indices."""
    key = (*leading, *(gd.unstack(indices, axis=-1) if indices.shape[-1] != 0 else ()))
    return x[key] if key else gd.broadcast_to(x, [*indices.shape[:-1], *x.shape])


@converter("GatherElements")
def gather_elements(node: Node, x: Output, indices: Output) -> Output:
    rank = rank_of(node, x)
    axis, indices = axis_in(node, node.attr("axis"), rank), common.ranked(indices, rank)
    if all(x.shape[i] == indices.shape[i] for i in range(rank) if i != axis):
        return gd.take_along_axis(x, indices, axis=axis)
    return x[coordinates(indices, axis)]  # the other axes may be shorter, and never broadcast


@converter("GatherND")
def gather_nd(node: Node, x: Output, indices: Output) -> Output:
    shared, rank = node.attr("batch_dims", 0), rank_of(node, indices)
    if not 0 <= shared < min(rank, rank_of(node, x)):
        node.refuse(f"batch_dims={shared} does not fit the ranks of its inputs")
    if not tuple_length(node, indices, len(x.shape) - shared):
        node.refuse("its indices name no axis")
    indices = common.shaped(indices, [*x.shape[:shared], *indices.shape[shared:]])
    return picked(x, indices, [positions(indices, i, rank - 1) for i in range(shared)])


@converter("OneHot")
def one_hot(node: Node, indices: Output, depth: Output, values: Output) -> Output:
    """An index out of range is no error here: ONNX gives it a row that is all off."""
    axis, rank = node.attr("axis"), rank_of(node, indices) + 1
    length = common.size(node, gd.astype(depth, gd.int64) if common.is_float(depth) else depth)
    places = gd.expand_dims(gd.astype(indices, gd.int64), axis_in(node, axis, rank))
    places = gd.where(places < 0, places + length, places)
    off, on = gd.unstack(common.shaped(values, [2]))
    return gd.where(places == common.along(gd.arange(length), axis, rank), on, off)


def checked_lengths(lengths: Output, x: Output, time_axis: int) -> Output:
    """The lengths of the sequences in `x`, whose first two axes are time and batch."""
    lengths, longest = common.shaped(lengths, [x.shape[1 - time_axis]]), x.shape[time_axis]
    message = "a sequence's length must be from 0 to the size of the time axis"
    return common.checked(lengths, (lengths >= 0) & (lengths <= longest), message)


@converter("ReverseSequence")
def reverse_sequence(node: Node, x: Output, lengths: Output) -> Output:
    time, batch = node.choice("time_axis", 0, 1), node.choice("batch_axis", 1, 0)
    if time == batch or rank_of(node, x) < 2:
        node.refuse("it needs one axis for time and another for the batch")
    ends = common.along(checked_lengths(lengths, x, time), batch, 2)
    steps = positions(x, time, 2)
    return x[coordinates(gd.where(steps < ends, ends - 1 - steps, steps), time)]
