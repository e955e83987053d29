"""Arithmetic, comparisons and casts."""

import functools
import math
from collections.abc import Callable

from graphdsl import _namespace as gd
from graphdsl.array.arithmetic import TruncateDivide, TruncateRemainder
from graphdsl.formats.graphdef.converters.conventions import plain
from graphdsl.formats.importer.common import alike, along, checked, in_32_bits, is_float, shaped
from graphdsl.formats.importer.node import Node
from graphdsl.formats.importer.table import converter
from graphdsl.ir.nodes import Output


def truncate_divide(x: Output, y: Output) -> Output:
    if is_float(x):
        return gd.trunc(x / y)
    return TruncateDivide.create(gd.current_scope(), x, y).as_output()


def _truncate_remainder(x: Output, y: Output) -> Output:
    return TruncateRemainder.create(gd.current_scope(), x, y).as_output()


def _division(
    for_floats: Callable[..., Output], for_integers: Callable[..., Output]
) -> Callable[..., Output]:
    """An integer divided by zero is 0 in graphdsl, but an error in TensorFlow."""

    def divide(x: Output, y: Output) -> Output:
        if is_float(x):
            return for_floats(x, y)
        is_idle = x.rank is not None and math.prod(x.shape) < 1
        is_valid = y != 0 if is_idle is False else (y != 0) | is_idle
        return for_integers(x, checked(y, is_valid, "an integer is divided by zero"))

    return divide


def _clip(x: Output, *bounds: Output) -> Output:
    """A bound that is NaN limits nothing. Where the bounds cross, the lower one wins."""
    low, high = (alike(each, x) if each.rank else each for each in bounds)
    if not is_float(x):
        return gd.maximum(gd.minimum(x, high), low)
    capped = gd.where(x > high, high, x)
    return gd.where(capped < low, low, capped)


def _shift(function: Callable[..., Output]) -> Callable[..., Output]:
    return lambda x, bits: function(x, gd.clip(bits, 0, gd.iinfo(x.dtype).bits - 1))


_FUNCTIONS: dict[str, Callable[..., Output]] = {
    "Abs": gd.abs,
    "Acos": gd.acos,
    "Acosh": gd.acosh,
    "Add AddV2": gd.add,
    "Asin": gd.asin,
    "Asinh": gd.asinh,
    "Atan": gd.atan,
    "Atan2": gd.atan2,
    "Atanh": gd.atanh,
    "BitwiseAnd": gd.bitwise_and,
    "BitwiseOr": gd.bitwise_or,
    "BitwiseXor": gd.bitwise_xor,
    "Ceil": gd.ceil,
    "ClipByValue": _clip,
    "Cos": gd.cos,
    "Cosh": gd.cosh,
    "Div RealDiv": _division(gd.divide, truncate_divide),
    "DivNoNan": lambda x, y: gd.where(y == 0, 0, x / gd.where(y == 0, 1, y)),
    "Erf": gd.erf,
    "Erfc": gd.erfc,
    "Exp": gd.exp,
    "Expm1": gd.expm1,
    "Floor": gd.floor,
    "FloorDiv": _division(lambda x, y: gd.floor(x / y), gd.floor_divide),
    "FloorMod": _division(gd.remainder, gd.remainder),
    "Greater": gd.greater,
    "GreaterEqual": gd.greater_equal,
    "Invert": gd.bitwise_invert,
    "IsFinite": gd.isfinite,
    "IsInf": gd.isinf,
    "IsNan": gd.isnan,
    "LeftShift": _shift(gd.bitwise_left_shift),
    "Less": gd.less,
    "LessEqual": gd.less_equal,
    "Log": gd.log,
    "Log1p": gd.log1p,
    "LogicalAnd": gd.logical_and,
    "LogicalNot": gd.logical_not,
    "LogicalOr": gd.logical_or,
    "Maximum": gd.maximum,
    "Minimum": gd.minimum,
    "Mod TruncateMod": _division(_truncate_remainder, _truncate_remainder),
    "Mul": gd.multiply,
    "MulNoNan": lambda x, y: gd.where(y == 0, 0, x * y),
    "Neg": gd.negative,
    "NextAfter": gd.nextafter,
    "Pow": gd.pow,
    "Reciprocal Inv": gd.reciprocal,
    "RightShift": _shift(gd.bitwise_right_shift),
    "Round Rint": gd.round,
    "Rsqrt": lambda x: gd.reciprocal(gd.sqrt(x)),
    "SelectV2": gd.where,
    "Sign": gd.sign,
    "Sin": gd.sin,
    "Sinh": gd.sinh,
    "Sqrt": gd.sqrt,
    "Square": gd.square,
    "SquaredDifference": lambda x, y: gd.square(x - y),
    "Sub": gd.subtract,
    "Tan": gd.tan,
    "Tanh": gd.tanh,
    "TruncateDiv": _division(truncate_divide, truncate_divide),
    "Xdivy": lambda x, y: gd.where(x == 0, 0, x / y),
    "Xlog1py": lambda x, y: gd.where(x == 0, 0, x * gd.log1p(y)),
    "Xlogy": lambda x, y: gd.where(x == 0, 0, x * gd.log(y)),
}
for _names, _function in _FUNCTIONS.items():
    plain(_names, _function)


@converter("AddN", "AccumulateNV2")
def add_n(node: Node, first: Output, *rest: Output) -> Output:
    """The terms do not broadcast."""
    node.attr("shape", None)
    rest = tuple(x if x.shape == first.shape else gd.ensure_shape(x, first.shape) for x in rest)
    return in_32_bits(lambda *terms: functools.reduce(gd.add, terms), first, *rest)


@converter("Equal", "NotEqual")
def equal(node: Node, x: Output, y: Output) -> Output:
    if not node.attr("incompatible_shape_error", True) and None not in (x.rank, y.rank):
        for sizes in zip(x.shape[::-1], y.shape[::-1], strict=False):
            if len({size for size in sizes if isinstance(size, int)} - {1}) > 1:
                return gd.constant(node.type == "NotEqual")
    return gd.equal(x, y) if node.type == "Equal" else gd.not_equal(x, y)


@converter("ApproximateEqual")
def approximate_equal(node: Node, x: Output, y: Output) -> Output:
    return gd.less_equal(gd.abs(x - alike(y, x)), node.attr("tolerance", 1e-5))


@converter("Select")
def select(node: Node, condition: Output, x: Output, y: Output) -> Output:
    """A vector chooses among the rows."""
    if len(condition.shape) == 1:
        condition = along(shaped(condition, x.shape[:1]), 0, len(x.shape))
    elif condition.shape:
        condition = alike(condition, x)
    return gd.where(condition, x, alike(y, x))


@converter("Cast")
def cast(node: Node, x: Output) -> Output:
    node.choice("Truncate", False)
    return gd.astype(x, node.attr("DstT"))


@converter("Bitcast")
def bitcast(node: Node, x: Output) -> Output:
    return gd.bitcast(x, node.attr("type"))
