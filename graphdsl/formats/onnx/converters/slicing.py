"""Ops that take parts of a tensor or pad it, by bounds that may be numbers, sizes or data."""

import itertools
from collections.abc import Sequence

from graphdsl import _namespace as gd
from graphdsl.array.slicing import along
from graphdsl.formats.importer.common import count, integers, shaped, size
from graphdsl.formats.importer.node import Node
from graphdsl.formats.onnx.converters.conventions import axis_in, converter, rank_of, scalar
from graphdsl.ir.nodes import Output
from graphdsl.ir.types.sizes.dims import Size

_FAR = 2**31 - 1  # exporters write "to the end" as the greatest int32 or int64


@converter("Gather")
def gather(node: Node, x: Output, indices: Output) -> Output:
    return gd.take(x, indices, axis=node.attr("axis"))


def _axes(node: Node, x: Output, axes: Output | None, default: int) -> list[int]:
    given = range(default) if axes is None else integers(node, axes)
    found = [axis_in(node, each, rank_of(node, x)) for each in given]
    if len(set(found)) < len(found):
        node.refuse(f"its axes {found} name one twice")
    return found


@converter("Slice")
def slice_(
    node: Node,
    x: Output,
    starts: Output,
    ends: Output,
    axes: Output | None = None,
    steps: Output | None = None,
) -> Output:
    """What is known makes a key. What the data decide is taken axis by axis."""
    firsts, lasts = node.known_sizes(starts), node.known_sizes(ends)
    strides = [1] * len(firsts) if steps is None else integers(node, steps)
    if 0 in strides:
        node.refuse("a step cannot be 0")
    key = [slice(None)] * rank_of(node, x)
    items = zip(_axes(node, x, axes, len(firsts)), firsts, lasts, strides, strict=True)
    for i, (axis, start, end, step) in enumerate(items):
        if step < 0 and end in (_FAR, 2**63 - 1):
            node.refuse(f"runtimes disagree on a backward slice that ends at {end}")
        if start is None or end is None:
            places = _places(node, starts[i], ends[i], step, x.shape[axis])
            x = gd.take(x, places, axis=axis, mode="strict")
        else:
            key[axis] = _python_slice(start, end, step, x.shape[axis])
    return x if all(each == slice(None) for each in key) else x[tuple(key)]


def _python_slice(start: Size, end: Size, step: int, length: Size) -> slice:
    if not isinstance(length, int):
        start, end = map(_unbounded, (start, end))
        step = max(-_FAR, min(step, _FAR))
    if step > 0:
        is_open = end == 2**63 - 1
        return slice(
            None if start == 0 else start, None if is_open else end, step if step > 1 else None
        )
    # Going backwards from before the front, ONNX takes the first element and Python takes none.
    if start != -1 and (start >= 0) is not True:
        start = 0 if start == -(2**63) else gd.max_size(start, -length)
    return slice(start, end, step)


def _unbounded(position: Size) -> Size:
    """An end of int64 for a far position, since a slice knows that no axis reaches those."""
    if isinstance(position, int) and abs(position) >= _FAR:
        return 2**63 - 1 if position > 0 else -(2**63)
    return position


def _places(node: Node, start: Output, end: Output, step: int, length: Size) -> Output:
    def clamped(position: Output, lowest: int) -> Output:
        wide = gd.astype(position, gd.int64)
        return gd.clip(gd.where(wide < 0, wide + length, wide), lowest, length - (step < 0))

    first, last = clamped(start, 0), clamped(end, -(step < 0))
    taken = size(node, gd.maximum(-((first - last) // step), 0))
    return first + step * gd.arange(taken, dtype=gd.int64)


def _part(x: Output, axis: int, start: Size, length: Size) -> Output:
    """`length` elements along an axis, in a run that fails if there are not as many."""
    wanted = [length if each == axis else None for each in range(len(x.shape))]
    return shaped(along(x, axis, start, start + length), wanted)


@converter("Split")
def split(node: Node, x: Output, lengths: Output | None = None) -> Sequence[Output]:
    axis = axis_in(node, node.attr("axis"), rank_of(node, x))
    sizes = node.attr("split", None) if lengths is None else node.sizes(lengths)
    parts = count(node, len(node._definition.source.message.output))  # those with no name too
    if not sizes:
        if node.attr("num_outputs", parts) != parts:
            node.refuse(f"it has {parts} outputs, but num_outputs={node.attr('num_outputs')}")
        if node.opset < 18 or x.shape[axis] % parts == 0:
            return gd.split(x, parts, axis)
        most = -(-x.shape[axis] // parts)
        sizes = [*[most] * (parts - 1), x.shape[axis] - most * (parts - 1)]
    if len(sizes) != parts or any((n < 0) is True for n in sizes):
        node.refuse(f"it cannot cut {parts} parts of the sizes {sizes}")
    x = shaped(x, [sum(sizes) if each == axis else None for each in range(len(x.shape))])
    starts = itertools.accumulate(sizes, initial=0)
    return [_part(x, axis, start, n) for start, n in zip(starts, sizes, strict=False)]


@converter("Pad")
def pad(
    node: Node, x: Output, pads: Output, value: Output | None = None, axes: Output | None = None
) -> Output:
    """A negative width removes elements."""
    mode, rank = node.choice("mode", "constant", "reflect", "edge", "wrap"), rank_of(node, x)
    padded, known = _axes(node, x, axes, rank), node.known_sizes(pads)
    if len(known) != 2 * len(padded):
        node.refuse(f"it has {len(known)} widths for {len(padded)} axes")
    flat = [_signed_size(node, pads[i]) if n is None else n for i, n in enumerate(known)]
    widths = {axis: (flat[i], flat[i + len(padded)]) for i, axis in enumerate(padded)}
    added = [
        (gd.max_size(before, 0), gd.max_size(after, 0))
        for before, after in (widths.get(axis, (0, 0)) for axis in range(rank))
    ]
    y = x
    if mode == "constant" and any(pair != (0, 0) for pair in added):
        filler = None if value is None or value.size == 0 else scalar(value)
        if filler is not None and filler.dtype != x.dtype:  # as onnx's version converter writes it
            filler = gd.astype(filler, x.dtype)
        y = gd.pad(x, added, constant_values=filler)
    for axis, (before, after) in widths.items():
        length = x.shape[axis] + before + after
        if (before, after) != added[axis]:
            kept = length if mode == "constant" else length - sum(added[axis])
            y = _part(y, axis, gd.max_size(-before, 0), kept)
        if mode != "constant" and added[axis] != (0, 0):
            places = _continued(mode, y.shape[axis], added[axis][0], length)
            y = gd.take(y, places, axis=axis, mode="clip")
    return y


def _signed_size(node: Node, x: Output) -> Size:
    """A size that data decides cannot be negative, so this is the difference of two."""
    return size(node, gd.maximum(x, 0)) - size(node, gd.maximum(-x, 0))


def _continued(mode: str, length: Size, before: Size, total: Size) -> Output:
    """The place on an axis that each element of the padded axis comes from, once clipped."""
    places = gd.arange(total) - before
    if mode == "reflect":
        period = 2 * (length - 1)
        return length - 1 - gd.abs(places % period - (length - 1))
    return places % length if mode == "wrap" else places
