"""Integers that stand for floats, by a scale and a zero point."""

from graphdsl import _namespace as gd
from graphdsl.formats.importer.common import along, shaped, widened
from graphdsl.formats.importer.node import Node
from graphdsl.formats.onnx.converters import convolutions
from graphdsl.formats.onnx.converters.conventions import (
    axis_in,
    converter,
    dtype_named,
    rank_of,
    scalar,
)
from graphdsl.ir.nodes import Output


def _dtype_in(node: Node, name: str, default: gd.DType) -> gd.DType:
    number = node.attr(name, 0)
    return dtype_named(node, number) if number else default


def _spread(node: Node, parameter: Output, x: Output) -> Output:
    """A scale or a zero point for all of `x`, each slice or each block, to broadcast with `x`."""
    axis, block = node.attr("axis", 1), node.attr("block_size", 0)
    if rank_of(node, parameter) == 0 or parameter.size == 1:
        return scalar(parameter)
    axis = axis_in(node, axis, rank_of(node, x))
    size = x.shape[axis]
    if block == 0:
        return along(shaped(parameter, [size]), axis, len(x.shape))
    if block < 0:
        node.refuse(f"block_size={block} is not supported")
    blocks = shaped(parameter, [*x.shape[:axis], -(-size // block), *x.shape[axis + 1 :]])
    return gd.take(blocks, gd.arange(size) // block, axis=axis, mode="clip")


def _centred(x: Output, zero: Output | None) -> Output:
    return (
        gd.astype(x, gd.int32)
        if zero is None
        else gd.astype(x, gd.int32) - gd.astype(zero, gd.int32)
    )


def _saturated(steps: Output, zero: Output | None, dtype: gd.DType) -> Output:
    """Rounds halves to even. A cast takes what is out of range to the nearest end."""
    whole = gd.round(widened(steps))
    return gd.astype(whole if zero is None else whole + gd.astype(zero, whole.dtype), dtype)


@converter("QuantizeLinear")
def quantize(node: Node, x: Output, scale: Output, zero: Output | None = None) -> Output:
    node.attr("saturate", None)  # it is about 8-bit floats alone
    dtype = _dtype_in(node, "output_dtype", gd.uint8 if zero is None else zero.dtype)
    if not gd.isdtype(dtype, "integral") or (zero is not None and zero.dtype != dtype):
        node.refuse(f"it cannot give {dtype}")
    precision = _dtype_in(node, "precision", scale.dtype)
    precision = gd.float64 if precision == gd.int32 else precision
    steps = gd.astype(x, precision) / _spread(node, gd.astype(scale, precision), x)
    return _saturated(steps, None if zero is None else _spread(node, zero, x), dtype)


@converter("DequantizeLinear")
def dequantize(node: Node, x: Output, scale: Output, zero: Output | None = None) -> Output:
    dtype = _dtype_in(node, "output_dtype", scale.dtype)
    steps = x if zero is None else _centred(x, _spread(node, zero, x))
    return gd.astype(gd.astype(steps, gd.float32) * _spread(node, widened(scale), x), dtype)


def _per_row(node: Node, parameter: Output) -> Output:
    if rank_of(node, parameter) == 0 or parameter.shape == (1,):
        return scalar(parameter)
    return parameter[:, None] if parameter.rank == 1 else parameter


def _per_column(parameter: Output) -> Output:
    return scalar(parameter) if parameter.shape == (1,) else parameter


@converter("MatMulInteger")
def matmul_integer(
    node: Node, a: Output, b: Output, a_zero: Output | None = None, b_zero: Output | None = None
) -> Output:
    return _centred(a, None if a_zero is None else _per_row(node, a_zero)) @ _centred(b, b_zero)


@converter("ConvInteger")
def conv_integer(
    node: Node, x: Output, w: Output, x_zero: Output | None = None, w_zero: Output | None = None
) -> Output:
    x, w = convolutions.operands(node, x, w)
    x = _centred(x, None if x_zero is None else scalar(x_zero))
    w = _centred(w, None if w_zero is None else along(gd.reshape(w_zero, -1), 0, len(w.shape)))
    # `conv` takes only floats, and a float64 holds every such sum exactly.
    sums = convolutions.conv(node, gd.astype(x, gd.float64), gd.astype(w, gd.float64))
    return gd.astype(gd.astype(gd.round(sums), gd.int64), gd.int32)


@converter("QLinearMatMul")
def quantised_matmul(node: Node, *inputs: Output) -> Output:
    a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero = inputs
    sums = gd.astype(matmul_integer(node, a, b, a_zero, b_zero), gd.float32)
    scale = widened(_per_row(node, a_scale)) * widened(_per_column(b_scale))
    if scale.rank and 1 in (rank_of(node, a), rank_of(node, b)):
        node.refuse("a product with a vector can have only one scale for each operand")
    steps = sums * (scale / widened(scalar(y_scale)))
    return _saturated(steps, scalar(y_zero), y_zero.dtype)


@converter("QLinearConv")
def quantised_conv(node: Node, *inputs: Output) -> Output:
    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, *bias = inputs
    sums = convolutions.biased(conv_integer(node, x, w, x_zero, w_zero), bias[0] if bias else None)
    scale = scalar(x_scale) * gd.reshape(w_scale, -1) / scalar(y_scale)
    steps = gd.astype(sums, gd.float32) * along(scale, 1, len(sums.shape))
    return _saturated(steps, scalar(y_zero), y_zero.dtype)
