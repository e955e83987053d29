"""A depthwise convolution as a sum of slices, which XLA's CPU compiler runs far faster."""

import functools
import itertools
import math
from collections.abc import Iterator

from graphdsl.ir.types.shapes import TensorType
from graphdsl.lower.builder import Builder
from graphdsl.lower.values import Value
from graphdsl.nn.convolution import Conv

_MOST_TAPS = 49  # each one adds to the compile time


def unrolled(b: Builder, op: Conv, out: TensorType, x: Value, kernel: Value) -> Value | None:
    """A small depthwise convolution as a sum of slices if the target asks for it, or else None."""
    if not (b.target.unroll_depthwise and x.type.is_static and kernel.type.is_static):
        return None
    *window, taken, _ = map(int, kernel.shape)
    if not (taken == 1 < op.groups and math.prod(window) <= _MOST_TAPS) or x.type.is_empty:
        return None
    return b.convert(_sum_of_taps(b, op, out, b.widen(x), b.widen(kernel)), out.dtype)


def _sum_of_taps(b: Builder, op: Conv, out: TensorType, x: Value, kernel: Value) -> Value:
    channels, made = x.shape[-1], kernel.shape[-1]
    if made > channels:
        repeated = b.broadcast(b.reshape(x, [*x.shape, 1]), (*x.shape, made // channels))
        x = b.reshape(repeated, [*x.shape[:-1], made])
    rows = b.reshape(kernel, [math.prod(kernel.shape[:-1]), made])
    products = (
        b.map(
            "multiply", seen, b.broadcast(b.slice(rows, [range(i, i + 1), range(made)]), out.shape)
        )
        for i, seen in enumerate(_taps(b, op, x))
    )
    return functools.reduce(functools.partial(b.map, "add"), products)


def _taps(b: Builder, op: Conv, x: Value) -> Iterator[Value]:
    """Yields, for each position in the window, the slice of `x` that the position passes over."""
    axes = op.axes
    padded = b.pad(x, [(0, 0), *(each.widths for each in axes), (0, 0)])
    picks = (
        [
            range(start, start + int(each.count) * each.stride, each.stride)
            for start in range(0, int(each.reach), each.dilation)
        ]
        for each in axes
    )
    for spatial in itertools.product(*picks):
        yield b.slice(padded, [range(x.shape[0]), *spatial, range(x.shape[-1])])
