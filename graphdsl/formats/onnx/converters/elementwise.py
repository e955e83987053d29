"""Arithmetic, comparisons, casts and products of matrices."""

import functools
import math
from collections.abc import Callable

from graphdsl import _namespace as gd
from graphdsl.array.arithmetic import TruncateDivide, TruncateRemainder
from graphdsl.formats.importer.common import checked, in_32_bits, is_float, ranked
from graphdsl.formats.importer.node import Node
from graphdsl.formats.onnx.converters.conventions import (
    converter,
    dtype_named,
    plain,
    rank_of,
    scalar,
)
from graphdsl.ir.nodes import Output


def _folded(function: Callable[[Output, Output], Output]) -> Callable[..., Output]:
    return lambda *inputs: functools.reduce(function, inputs)


_total = _folded(gd.add)

_FUNCTIONS: dict[str, Callable[..., Output]] = {
    "Abs": gd.abs,
    "Acos": gd.acos,
    "Acosh": gd.acosh,
    "Add": gd.add,
    "And": gd.logical_and,
    "Asin": gd.asin,
    "Asinh": gd.asinh,
    "Atan": gd.atan,
    "Atanh": gd.atanh,
    "BitwiseAnd": gd.bitwise_and,
    "BitwiseNot": gd.bitwise_invert,
    "BitwiseOr": gd.bitwise_or,
    "BitwiseXor": gd.bitwise_xor,
    "Ceil": gd.ceil,
    "Cos": gd.cos,
    "Cosh": gd.cosh,
    "Equal": gd.equal,
    "Erf": gd.erf,
    "Exp": gd.exp,
    "Expm1": gd.expm1,
    "Floor": gd.floor,
    "Greater": gd.greater,
    "GreaterOrEqual": gd.greater_equal,
    "IsNaN": gd.isnan,
    "Less": gd.less,
    "LessOrEqual": gd.less_equal,
    "Log": gd.log,
    "Log1p": gd.log1p,
    "MatMul": gd.matmul,
    "Max": _folded(gd.maximum),
    "Mean": functools.partial(in_32_bits, lambda *terms: _total(*terms) / len(terms)),
    "Min": _folded(gd.minimum),
    "Mul": gd.multiply,
    "Neg": gd.negative,
    "Not": gd.logical_not,
    "Or": gd.logical_or,
    "PRelu": lambda x, slope: gd.where(x < 0, x * slope, x),
    "Reciprocal": gd.reciprocal,
    "Relu": gd.nn.relu,
    "Round": gd.round,
    "Sigmoid": gd.nn.sigmoid,
    "Sign": gd.sign,
    "Sin": gd.sin,
    "Sinh": gd.sinh,
    "Softplus": lambda x: gd.logaddexp(x, 0),  # ONNX's own formula overflows
    "Sqrt": gd.sqrt,
    "Sub": gd.subtract,
    "Sum": functools.partial(in_32_bits, _total),
    "Tan": gd.tan,
    "Tanh": gd.tanh,
    "Where": gd.where,
    "Xor": gd.logical_xor,
}
for _name, _function in _FUNCTIONS.items():
    plain(_name, _function)


def truncated_quotient(x: Output, y: Output) -> Output:
    return TruncateDivide.create(gd.current_scope(), x, y).y


def _divisor(node: Node, x: Output, y: Output) -> Output:
    """An integer divided by zero is 0 in graphdsl, but an error in ONNX."""
    if is_float(y) or (node.is_constant(y) and node.constant(y).all()):
        return y
    is_idle = x.rank is not None and math.prod(x.shape) < 1
    is_valid = y != 0 if is_idle is False else (y != 0) | is_idle
    return checked(y, is_valid, "an integer is divided by zero")


@converter("Div")
def divide(node: Node, x: Output, y: Output) -> Output:
    return x / y if is_float(x) else truncated_quotient(x, _divisor(node, x, y))


@converter("Mod")
def mod(node: Node, x: Output, y: Output) -> Output:
    y = _divisor(node, x, y)
    if node.choice("fmod", 0, 1):
        return TruncateRemainder.create(gd.current_scope(), x, y).y
    return gd.remainder(x, y)


@converter("Pow")
def power(node: Node, x: Output, y: Output) -> Output:
    """The result has the dtype of the base, and is computed in one that holds both operands."""
    if x.dtype == y.dtype:
        return gd.pow(x, y)
    if not is_float(x):
        wide = gd.float64 if is_float(y) else gd.int64
    elif is_float(y) or (node.is_constant(y) and (abs(node.constant(y) / 2**24) <= 1).all()):
        wide = gd.float64 if gd.float64 in (x.dtype, y.dtype) else gd.float32
    else:
        wide = gd.float64  # float32 would make a large odd exponent even
    return gd.astype(gd.pow(gd.astype(x, wide), gd.astype(y, wide)), x.dtype)


@converter("BitShift")
def bit_shift(node: Node, x: Output, bits: Output) -> Output:
    node.attr("direction")  # it has no default
    return x << bits if node.choice("direction", "LEFT", "RIGHT") == "LEFT" else x >> bits


@converter("IsInf")
def is_inf(node: Node, x: Output) -> Output:
    above, below = node.attr("detect_positive"), node.attr("detect_negative")
    if above and below:
        return gd.isinf(x)
    if above or below:
        return gd.equal(x, math.inf if above else -math.inf)
    return gd.zeros_like(x, dtype=gd.bool)


@converter("Gelu")
def gelu(node: Node, x: Output) -> Output:
    return gd.nn.gelu(x, approximate=node.choice("approximate", "none", "tanh") == "tanh")


@converter("LeakyRelu")
def leaky_relu(node: Node, x: Output) -> Output:
    return gd.where(x < 0, x * node.attr("alpha"), x)


@converter("Clip")
def clip(node: Node, x: Output, *bounds: Output | None) -> Output:
    # onnx's version converter writes float32 bounds, whatever the dtype.
    return gd.clip(x, *(None if n is None else gd.astype(scalar(n), x.dtype) for n in bounds))


@converter("Cast", "CastLike")
def cast(node: Node, x: Output, like: Output | None = None) -> Output:
    for name in ("saturate", "round_mode"):  # these are for 8-bit floats, which are refused
        node.attr(name, None)
    dtype = dtype_named(node, node.attr("to")) if like is None else like.dtype
    if dtype != x.dtype and gd.string in (dtype, x.dtype):
        node.refuse("a cast to or from strings is not supported")
    return x if dtype == x.dtype else gd.astype(x, dtype)


@converter("BitCast")
def bit_cast(node: Node, x: Output) -> Output:
    dtype = dtype_named(node, node.attr("to"))
    if dtype.dtype.itemsize != x.dtype.dtype.itemsize:
        node.refuse(f"{x.dtype} and {dtype} differ in width")
    return gd.astype(x, dtype) if gd.bool in (x.dtype, dtype) else gd.bitcast(x, dtype)


@converter("Gemm")
def gemm(node: Node, *inputs: Output | None) -> Output:
    return in_32_bits(functools.partial(_gemm, node), *(x for x in inputs if x is not None))


def _gemm(node: Node, a: Output, b: Output, c: Output | None = None) -> Output:
    def scaled(x: Output, name: str) -> Output:
        factor: float = node.attr(name)
        if not is_float(x) and not factor.is_integer():
            node.refuse(f"{name}={factor} is not supported for integers")
        return x if factor == 1 else x * (factor if is_float(x) else int(factor))

    a, b = a if node.opset >= 29 else ranked(a, 2), ranked(b, 2)
    a = a.mT if node.attr("transA") and rank_of(node, a) > 1 else a
    y = scaled(a @ (b.mT if node.attr("transB") else b), "alpha")
    if node.attr("beta") == 0 or c is None:
        return y
    # The product does not broadcast to the shape of `c`.
    fits = c.rank in range(rank_of(node, y) + 1) and all(
        had in (1, wanted) for had, wanted in zip(c.shape[::-1], y.shape[::-1], strict=False)
    )
    return y + scaled(c if fits else gd.broadcast_to(c, y.shape), "beta")


@converter("Einsum")
def einsum(node: Node, *operands: Output) -> Output:
    return gd.einsum(node.attr("equation").replace(" ", ""), *operands)
