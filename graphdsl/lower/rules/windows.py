"""Rules for convolution and pooling."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from graphdsl.ir.types import dtypes
from graphdsl.ir.types.shapes import TensorType
from graphdsl.ir.types.sizes.dims import Size
from graphdsl.lower import syntax
from graphdsl.lower.builder import Value, Window, function_type, window_properties
from graphdsl.lower.effects import Effects
from graphdsl.lower.registry import lowers
from graphdsl.lower.rules.arithmetic import divide
from graphdsl.lower.rules.depthwise import unrolled
from graphdsl.nn.convolution import Conv, ConvKernel, Convolution, ConvTranspose
from graphdsl.nn.pooling import AvgPool, MaxPool, MaxPoolArgmax, Pool


@lowers(Conv)
def _conv(b: Effects, op: Conv, out: TensorType, x: Value, kernel: Value) -> Value:
    axes = op.axes
    return unrolled(b, op, out, x, kernel) or _convolution(
        b, op, out, x, kernel,
        stride=[each.stride for each in axes],
        pad=[list(each.widths) for each in axes],
        rhs_dilate=[each.dilation for each in axes],
    )  # fmt: skip


@lowers(ConvTranspose)
def _conv_transpose(
    b: Effects, op: ConvTranspose, out: TensorType, x: Value, kernel: Value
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
    return _convolution(
        b, op, out, x, b.reverse(kernel, range(len(axes))),
        pad=pad,
        lhs_dilate=[each.stride for each in axes],
        rhs_dilate=[each.dilation for each in axes],
    )  # fmt: skip


@lowers(ConvKernel)
def _conv_kernel(b: Effects, op: ConvKernel, out: TensorType, x: Value, errors: Value) -> Value:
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
    b: Effects,
    op: Convolution | ConvKernel,
    out: TensorType,
    x: Value,
    kernel: Value,
    **window: Any,
) -> Value:
    if x.type.is_empty or kernel.type.is_empty:
        return b.constant(0, out)
    if b.target.standalone:  # StableHLO's interpreter sums in the dtype of the operands
        x, kernel = b.widen(x), b.widen(kernel)
    # An infinite weight turns the padding into NaN. XLA skips the padding for a window of one
    # element, and in its CPU loop for float64, which also spreads a NaN from group to group.
    is_float64, is_pointwise = x.dtype is dtypes.float64, math.prod(kernel.shape[:-2]) == 1
    if is_float64 or (is_pointwise and not isinstance(op, ConvKernel)):
        x = _padded(b, x, window.pop("pad"), window.pop("lhs_dilate", [1] * (len(x.shape) - 2)))
    if op.groups == 1 or not is_float64:
        return _convolve(b, op, out, x, kernel, op.groups, window)
    part = TensorType(out.dtype, [*out.shape[:-1], out.shape[-1] // op.groups])

    def starts(z: Value, group: Value) -> list[Value]:
        first_channel = b.map("multiply", group, z.shape[-1] // op.groups)
        return [*[b.like(0, group)] * (len(z.shape) - 1), first_channel]

    def share(z: Value, group: Value) -> Value:
        type_ = TensorType(z.dtype, [*z.shape[:-1], z.shape[-1] // op.groups])
        sizes = f"slice_sizes = {syntax.array(type_.shape)}"
        return b.generic("dynamic_slice", [z, *starts(z, group)], [type_], sizes)[0]

    def step(group: Value, y: Value) -> list[Value]:
        made = _convolve(b, op, part, share(x, group), share(kernel, group), 1, window)
        filled = b.call("dynamic_update_slice", [y, made, *starts(y, group)], out)
        return [b.map("add", group, 1), filled]

    state = [b.scalar(0, dtypes.int32), b.zeros(out)]
    types = [each.type for each in state]
    test = b.block(types, lambda group, y: [b.compare("LT", group, op.groups)])
    return b.with_blocks("while", state, types, [test, b.block(types, step)])[1]


def _padded(b: Effects, x: Value, widths: Sequence[Sequence[int]], strides: Sequence[int]) -> Value:
    """`x` spread out and padded with zeros that XLA cannot see. A negative width cuts instead."""
    if not any(map(any, widths)) and set(strides) == {1}:
        return x
    edges = [(0, 0), *((max(low, 0), max(high, 0)) for low, high in widths), (0, 0)]
    x = b.pad(x, edges, b.sealed(b.scalar(0, x.dtype)), [0, *(n - 1 for n in strides), 0])
    sizes = zip(x.shape, [(0, 0), *widths, (0, 0)], strict=True)
    return b.slice(x, [range(max(-low, 0), n + min(high, 0)) for n, (low, high) in sizes])


def _convolve(
    b: Effects,
    op: Convolution | ConvKernel,
    out: TensorType,
    x: Value,
    kernel: Value,
    count: int,
    window: Mapping[str, Sequence[Size | list[Size]]],
) -> Value:
    """Writes one `stablehlo.convolution` with `count` groups."""
    spatial = ", ".join(map(str, range(len(x.shape) - 2)))
    layouts, groups = f"[b, {spatial}, f]x[{spatial}, i, o]->[b, {spatial}, f]", (1, count)
    if isinstance(op, ConvKernel):
        layouts, groups = f"[f, {spatial}, b]x[i, {spatial}, o]->[{spatial}, b, f]", groups[::-1]
    settings = f"batch_group_count = {groups[0]} : i64, feature_group_count = {groups[1]} : i64"
    precision = f"#stablehlo<precision {b.target.precision.upper()}>"
    settings += f", precision_config = [{precision}, {precision}]"
    sums = TensorType(dtypes.at_least_32_bits(out.dtype), out.shape)
    result = b.emit(
        f"convolution({x.name}, {kernel.name}) "
        f"dim_numbers = {layouts}, "
        f"window = {{{', '.join(f'{name} = {value}' for name, value in window.items())}}} "
        f"{{{settings}}} : {function_type([x, kernel], [sums])}",
        sums,
    )
    return b.convert(result, out.dtype)


def _windows(op: Pool) -> list[Window]:
    alone: Window = (1, 1, (0, 0))
    return [alone, *((each.window, each.stride, each.widths) for each in op.axes), alone]


@lowers(MaxPool)
def _max_pool(b: Effects, op: MaxPool, out: TensorType, x: Value) -> Value:
    return b.reduce_window("maximum", x, dtypes.limits(x.dtype)[0], out.shape, _windows(op))


@lowers(MaxPoolArgmax)
def _max_pool_argmax(b: Effects, op: MaxPoolArgmax, out: TensorType, x: Value) -> Value:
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

    operands = [
        x,
        b.broadcast(numbers, x.shape),
        b.scalar(-np.inf, x.dtype),
        b.scalar(-1, out.dtype),
    ]
    types, region = [TensorType(x.dtype, out.shape), out], ([x.dtype, out.dtype] * 2, better)
    return b.generic("reduce_window", operands, types, window_properties(_windows(op)), region)[1]


@lowers(AvgPool)
def _avg_pool(b: Effects, op: AvgPool, out: TensorType, x: Value) -> Value:
    total = b.reduce_window("add", b.widen(x), 0, out.shape, _windows(op))
    counts = b.constant(1, TensorType(total.dtype, (*out.shape[1:-1], 1)))
    for axis, each in enumerate(op.axes, 1):
        starts = np.arange(int(each.count)) * each.stride - int(each.widths[0])
        inside = np.clip(starts + int(each.window), 0, int(each.size)) - np.clip(
            starts, 0, int(each.size)
        )
        shape = [len(inside), *[1] * (len(out.shape) - 1 - axis)]
        along_axis = b.constant(inside.reshape(shape), TensorType(total.dtype, shape))
        counts = b.map("multiply", counts, b.broadcast(along_axis, counts.shape))
    return b.convert(divide(b, op, total.type, total, counts), out.dtype)
