"""Slices, whose bounds may be numbers, sizes or data."""

from typing import Any

from graphdsl import _namespace as gd
from graphdsl.formats.importer.common import integers, ranked, size
from graphdsl.formats.importer.node import Node
from graphdsl.formats.importer.table import converter
from graphdsl.ir.nodes import Output
from graphdsl.ir.types.sizes.dims import Size


@converter("Slice")
def slice_(node: Node, x: Output, begin: Output, lengths: Output) -> Output:
    starts, spans = node.known_sizes(begin), node.known_sizes(lengths)
    x = ranked(x, len(starts))
    sizes: list[Size] = []
    for axis, (start, span) in enumerate(zip(starts, spans, strict=True)):
        if span is None or (span == -1 and start is None):
            rest = x.shape[axis] - begin[axis]
            sizes.append(size(node, gd.where(lengths[axis] == -1, rest, lengths[axis])))
        else:
            sizes.append(x.shape[axis] - (start or 0) if span == -1 else span)
    if any(start is None or (start >= 0) is not True for start in starts):
        return gd.dynamic_slice(x, begin, sizes, mode="strict")
    part = x[tuple(slice(start, (start or 0) + n) for start, n in zip(starts, sizes, strict=True))]
    return part if part.shape == tuple(sizes) else gd.ensure_shape(part, sizes)


@converter("StridedSlice")
def strided_slice(node: Node, x: Output, begin: Output, end: Output, strides: Output) -> Output:
    """What is known makes a key. What the data decide is taken afterwards, axis by axis."""
    names = ("ellipsis", "new_axis", "shrink_axis", "begin", "end")
    masks = {name: node.attr(f"{name}_mask", 0) for name in names}
    steps, starts, stops = integers(node, strides), node.known_sizes(begin), node.known_sizes(end)
    key: list[Any] = []
    later: dict[int, Any] = {}
    for i, (step, start, stop) in enumerate(zip(steps, starts, stops, strict=True)):
        flags = {name for name in names if masks[name] >> i & 1}
        low: Any = begin[i] if start is None else start
        if "ellipsis" in flags or "new_axis" in flags:
            key.append(... if "ellipsis" in flags else None)
            continue
        item = low
        if "shrink_axis" not in flags:
            high = None if "end" in flags else end[i] if stop is None else stop
            item = slice(None if "begin" in flags else low, high, None if step == 1 else step)
        bounds = (item.start, item.stop) if isinstance(item, slice) else (item,)
        if any(isinstance(each, Output) for each in bounds):
            later[i], item = item, slice(None)
        key.append(item)
    x = x[tuple(key)]
    axes = {i: _axis_of(key, i, len(x.shape)) for i in later}
    for i, item in reversed(later.items()):
        places = _places(node, item, x.shape[axes[i]]) if isinstance(item, slice) else item
        x = gd.take(x, places, axis=axes[i])
    return x


def _axis_of(key: list[Any], position: int, rank: int) -> int:
    """The axis of `x[key]` that an item of the key makes."""
    makes_one = [item is None or isinstance(item, slice) for item in key]
    is_after_ellipsis = any(item is ... for item in key[:position])
    return rank - sum(makes_one[position:]) if is_after_ellipsis else sum(makes_one[:position])


def _places(node: Node, item: slice, length: Size) -> Output:
    step = item.step or 1
    low, high = (0, length) if step > 0 else (-1, length - 1)

    def clamped(bound: Any, default: Size) -> Output:
        if bound is None:
            return gd.constant(default, gd.int64)
        wide = (
            gd.astype(bound, gd.int64)
            if isinstance(bound, Output)
            else gd.constant(bound, gd.int64)
        )
        return gd.clip(gd.where(wide < 0, wide + length, wide), low, high)

    start = clamped(item.start, low if step > 0 else high)
    stop = clamped(item.stop, high if step > 0 else low)
    return start + step * gd.arange(
        size(node, gd.maximum(-((start - stop) // step), 0)), dtype=gd.int64
    )
