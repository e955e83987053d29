"""Rules for convolution and pooling."""

import math
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from graphdsl.ir.types import dtypes
from graphdsl.ir.types.shapes import TensorType
from graphdsl.ir.types.sizes.dims import max_size
from graphdsl.lower.bounds import highest, lowest
from graphdsl.lower.forms import Convolving, Window
from graphdsl.lower.lowering import Lowering
from graphdsl.lower.registry import lowers
from graphdsl.lower.rules.arithmetic import divide
from graphdsl.lower.rules.depthwise import unrolled
from graphdsl.lower.spans import Span
from graphdsl.lower.values import Value
from graphdsl.nn.convolution import Conv, ConvKernel, Convolution, ConvTranspose
from graphdsl.nn.pooling import AvgPool, MaxPool, MaxPoolArgmax, Pool
from graphdsl.nn.windows import Slide

AnyConv: TypeAlias = Convolution | ConvKernel
Settings: TypeAlias = Mapping[str, Any]


@lowers(Conv)
def _conv(b: Lowering, op: Conv, out: TensorType, x: Value, kernel: Value) -> Value:
    axes = op.axes
    return unrolled(b, op, out, x, kernel) or _convolution(
        b, op, out, x, kernel,
        stride=[each.stride for each in axes],
        pad=[list(each.widths) for each in axes],
        rhs_dilate=[each.dilation for each in axes],
    )  # fmt: skip


@lowers(ConvTranspose)
def _conv_transpose(
    b: Lowering, op: ConvTranspose, out: TensorType, x: Value, kernel: Value
) -> Value:
    """Spreads `x` out by the strides, and convolves that with the kernel flipped."""
    axes = op.axes
    pad = [
        [
            each.reach - 1 - each.widths[0],
            each.size + each.widths[0] - (each.count - 1) * each.stride - 1,
        ]
        for each in axes
    ]
    shape = list(out.shape)
    for axis, (each, widths) in enumerate(zip(axes, pad, strict=True), 1):
        # XLA takes an unpadded window of 2 over a spread of 2 for its own notation for a batch
        # axis, and may abort the process. So such an axis gets more padding, and is cut after.
        may_be_zero = [lowest(n) <= 0 <= highest(n) for n in (each.reach - 2, *widths)]
        if each.stride == 2 and all(may_be_zero):
            more = max_size(1 - widths[1], 1)
            widths[1], shape[axis] = widths[1] + more, shape[axis] + more
    y = _convolution(
        b, op, TensorType(out.dtype, shape), x, kernel,
        pad=pad,
        lhs_dilate=[each.stride for each in axes],
        rhs_dilate=[each.dilation for each in axes],
    )  # fmt: skip
    return b.slice(y, [Span(0, size) for size in out.shape])


@lowers(ConvKernel)
def _conv_kernel(b: Lowering, op: ConvKernel, out: TensorType, x: Value, errors: Value) -> Value:
    """Slides the errors over `x`, with the batch in the place of the channels."""
    axes = op.axes
    pad = [
        [each.widths[0], (each.count - 1) * each.stride + each.reach - each.size - each.widths[0]]
        for each in axes
    ]
    return _convolution(
        b, op, out, x, errors,
        stride=[each.dilation for each in axes],
        pad=pad,
        rhs_dilate=[each.stride for each in axes],
    )  # fmt: skip


def _convolution(
    b: Lowering,
    op: AnyConv,
    out: TensorType,
    x: Value,
    kernel: Value,
    **window: Any,
) -> Value:
    if x.type.is_empty or kernel.type.is_empty:
        return b.constant(0, out)
    is_finite = b.target.fast_math or b.is_known_finite(kernel)
    if isinstance(op, ConvTranspose):
        kernel = b.reverse(kernel, range(len(x.shape) - 2))
    if b.target.standalone:  # StableHLO's interpreter sums in the dtype of the operands
        x, kernel = b.widen(x), b.widen(kernel)
    y = _by_group(b, op, out, x, kernel, window)
    is_padded = any(highest(width) > 0 for pair in window["pad"] for width in pair)
    if (is_padded or max(window.get("lhs_dilate", [1])) > 1) and not is_finite:
        y = _with_nan_over_zeros(b, op, y, x, kernel, window)
    # A size that the result has too needs no care, since then there is nothing to get wrong.
    for size in dict.fromkeys((*x.shape, *kernel.shape)):
        if lowest(size) <= 0 and size not in out.shape:
            y = b.select(b.compare("EQ", b.size(size), 0), 0, y)
    return y


def _with_nan_over_zeros(
    b: Lowering, op: AnyConv, y: Value, x: Value, kernel: Value, window: Settings
) -> Value:
    """`y`, with NaN wherever a weight that is not finite lies over the padding or a gap.

    XLA skips those zeros for some shapes and not for others. A convolution of one channel counts
    the bad weights that lie over `x` itself.
    """
    summed = 0 if isinstance(op, ConvKernel) else len(kernel.shape) - 2
    is_bad = b.map("not", b.compare("LT", b.map("abs", kernel), math.inf))
    shape = [1 if axis == summed else size for axis, size in enumerate(kernel.shape)]
    bad = b.reshape(b.convert(b.reduce("or", is_bad, False, [summed]), dtypes.float32), shape)
    ones = b.constant(1, TensorType(bad.dtype, [1, *x.shape[1:-1], 1]))
    copied = len(y.shape) - 2 if isinstance(op, ConvKernel) else 0
    counts = TensorType(bad.dtype, [1 if i == copied else n for i, n in enumerate(y.shape)])
    total = b.broadcast(b.reduce("add", bad, 0, range(len(shape) - 1)), counts.shape)
    is_short = b.compare("LT", _convolve(b, op, counts, ones, bad, 1, window), total)
    return b.select(b.broadcast(is_short, y.shape), math.nan, y)


def _by_group(
    b: Lowering, op: AnyConv, out: TensorType, x: Value, kernel: Value, window: Settings
) -> Value:
    """The convolution, as a loop over its groups if XLA would spread a NaN from one to another."""
    has_wide_groups = isinstance(op, ConvKernel) and out.shape[-1] != op.groups
    if op.groups == 1 or not (has_wide_groups or x.dtype is dtypes.float64):
        return _convolve(b, op, out, x, kernel, op.groups, window)
    part = TensorType(out.dtype, [*out.shape[:-1], out.shape[-1] // op.groups])

    def starts(z: Value, group: Value) -> list[Value]:
        first_channel = b.map("multiply", group, z.shape[-1] // op.groups)
        return [*[b.like(0, group)] * (len(z.shape) - 1), first_channel]

    def share(z: Value, group: Value) -> Value:
        return b.dynamic_slice(z, starts(z, group), [*z.shape[:-1], z.shape[-1] // op.groups])

    def step(group: Value, y: Value) -> list[Value]:
        made = _convolve(b, op, part, share(x, group), share(kernel, group), 1, window)
        filled = b.dynamic_update_slice(y, made, starts(y, group))
        return [b.map("add", group, 1), filled]

    state = [b.scalar(0, dtypes.int32), b.zeros(out)]
    types = [each.type for each in state]
    test = b.block(types, lambda group, y: [b.compare("LT", group, op.groups)])
    return b.with_blocks("while", state, types, [test, b.block(types, step)])[1]


def _convolve(
    b: Lowering,
    op: AnyConv,
    out: TensorType,
    x: Value,
    kernel: Value,
    count: int,
    window: Settings,
) -> Value:
    """Writes one `stablehlo.convolution` with `count` groups."""
    how = Convolving(window, count, is_for_kernel=isinstance(op, ConvKernel))
    sums = TensorType(dtypes.at_least_32_bits(out.dtype), out.shape)
    return b.convert(b.convolution(x, kernel, how, sums), out.dtype)


def _windows(op: Pool) -> list[Window]:
    alone: Window = (1, 1, (0, 0))
    return [alone, *((each.window, each.stride, each.widths) for each in op.axes), alone]


@lowers(MaxPool)
def _max_pool(b: Lowering, op: MaxPool, out: TensorType, x: Value) -> Value:
    return b.reduce_window("maximum", x, dtypes.limits(x.dtype)[0], out.shape, _windows(op))


@lowers(MaxPoolArgmax)
def _max_pool_argmax(b: Lowering, op: MaxPoolArgmax, out: TensorType, x: Value) -> Value:
    if x.type.is_empty:
        return b.constant(-1, out)
    sizes = x.shape[1:-1]
    numbers = b.reshape(b.iota(TensorType(out.dtype, [math.prod(sizes)]), 0), [*sizes, 1])

    def better(value: Value, place: Value, other: Value, elsewhere: Value) -> list[Value]:
        is_nan, both = b.compare("NE", value, value), (value, other)
        ties = b.map(
            "or", b.compare("EQ", *both), b.map("and", is_nan, b.compare("NE", other, other))
        )
        beats = b.map("or", b.compare("GT", *both), is_nan)
        # As an unsigned number, the place of padding is past every other.
        is_earlier = b.compare(
            "LT", *(b.bitcast(each, dtypes.uint32) for each in (place, elsewhere))
        )
        wins = b.select(ties, is_earlier, beats)
        return [b.select(wins, value, other), b.select(wins, place, elsewhere)]

    operands = [x, b.broadcast(numbers, x.shape)]
    starts = [b.scalar(-np.inf, x.dtype), b.scalar(-1, out.dtype)]
    return b.reduce_windows(operands, starts, out.shape, _windows(op), better)[1]


@lowers(AvgPool)
def _avg_pool(b: Lowering, op: AvgPool, out: TensorType, x: Value) -> Value:
    total = b.reduce_window("add", b.widen(x), 0, out.shape, _windows(op))
    counts = b.constant(1, TensorType(total.dtype, (*out.shape[1:-1], 1)))
    for axis, each in enumerate(op.axes, 1):
        shape = [each.count, *[1] * (len(out.shape) - 1 - axis)]
        along_axis = _inside(b, each, TensorType(total.dtype, shape))
        counts = b.map("multiply", counts, b.broadcast(along_axis, counts.shape))
    return b.convert(divide(b, op, total.type, total, counts), out.dtype)


def _inside(b: Lowering, slide: Slide, type_: TensorType) -> Value:
    """How many elements of each window along one axis are not padding."""
    size, before, window = slide.size, slide.widths[0], int(slide.window)
    if type_.is_static and isinstance(size, int) and isinstance(before, int):
        known = np.arange(int(slide.count)) * slide.stride - before
        inside = np.clip(known + window, 0, size) - np.clip(known, 0, size)
        return b.constant(inside.reshape(tuple(map(int, type_.shape))), type_)
    steps = b.map("multiply", b.iota(TensorType(dtypes.int64, type_.shape), 0), slide.stride)
    low, high = (
        b.map("clamp", b.like(0, steps), b.map("add", steps, offset - before), size)
        for offset in (0, window)
    )
    return b.convert(b.map("subtract", high, low), type_.dtype)
