"""Circular and hyperbolic functions. Angles are in radians."""

import math
from typing import Any

import numpy as np

from graphdsl.array.arithmetic import maximum, minimum, sign, sqrt
from graphdsl.array.builders import binary, unary
from graphdsl.array.exponential import exp, expm1, log, log1p
from graphdsl.array.families import FloatBinary, FloatUnary, Formula
from graphdsl.array.floats import copysign, isinf
from graphdsl.array.gradient_ops import chain
from graphdsl.array.logic import where
from graphdsl.array.sources import stop_gradient
from graphdsl.ir.nodes import Output

_LOG_2 = math.log(2)
_NEAR_OVERFLOW = 80.0  # exp overflows float32 at 88.7, a little before sinh and cosh do
_TOO_LARGE_TO_SQUARE = 1e9  # from here on, x*x + 1 is x*x even in float64


class Sin(FloatUnary):
    """The sine of each element of a float tensor, taken as an angle in radians."""

    NUMPY = np.sin

    def slopes(self) -> Any:
        return cos(self.x)


class Cos(FloatUnary):
    """The cosine of each element of a float tensor, taken as an angle in radians."""

    NUMPY = np.cos

    def slopes(self) -> Any:
        return -sin(self.x)


class Tan(FloatUnary):
    """The tangent of each element of a float tensor, taken as an angle in radians."""

    NUMPY = np.tan

    def slopes(self) -> Any:
        return 1 + self.y * self.y


def _direction(x1: Output, x2: Output) -> tuple[Output, Output]:
    """The unit vector along `(x1, x2)`, even if those are infinite. The zero vector gives zeros."""
    long = stop_gradient(maximum(abs(x1), abs(x2)))
    a, b = (where(isinf(x), sign(x), x / where(long == 0, 1, long)) for x in (x1, x2))
    length = where(long == 0, 1, sqrt(a * a + b * b))
    return a / length, b / length


class Atan2(FloatBinary):
    """The angle in radians, from -pi to pi, of the point whose y is `x1` and whose x is `x2`.

    The operands are floats that broadcast together.
    """

    NUMPY = np.arctan2

    def slopes(self) -> Any:
        sine, cosine = _direction(self.x1, self.x2)
        length = hypot(self.x1, self.x2)
        return chain(cosine, 1 / length), chain(-sine, 1 / length)


class Asin(Formula, FloatUnary):
    """The inverse sine of each float, in radians from -pi/2 to pi/2. Outside [-1, 1] it is NaN."""

    NUMPY = np.arcsin

    def formula(self, x: Output) -> Output:
        return atan2(x, sqrt((1 - x) * (1 + x)))

    def slopes(self) -> Any:
        return 1 / sqrt((1 - self.x) * (1 + self.x))


class Acos(Formula, FloatUnary):
    """The inverse cosine of each float, in radians from 0 to pi. Outside [-1, 1] it is NaN."""

    NUMPY = np.arccos

    def formula(self, x: Output) -> Output:
        return atan2(sqrt((1 - x) * (1 + x)), x)

    def slopes(self) -> Any:
        return -1 / sqrt((1 - self.x) * (1 + self.x))


class Atan(Formula, FloatUnary):
    """The inverse tangent of each float, in radians from -pi/2 to pi/2."""

    NUMPY = np.arctan

    def formula(self, x: Output) -> Output:
        return atan2(x, 1)

    def slopes(self) -> Any:
        return 1 / (1 + self.x * self.x)


class Hypot(Formula, FloatBinary):
    """`sqrt(x1*x1 + x2*x2)` for floats, with broadcasting, and without overflow in the squares."""

    IS_COMMUTATIVE = True
    NUMPY = np.hypot

    def formula(self, x1: Output, x2: Output) -> Output:
        a, b = abs(x1), abs(x2)
        long = maximum(a, b)
        ratio = minimum(a, b) / where(long == 0, 1, long)
        return where(isinf(a) | isinf(b), math.inf, long * sqrt(1 + ratio * ratio))

    def slopes(self) -> Any:
        return _direction(self.x1, self.x2)


class Sinh(Formula, FloatUnary):
    """The hyperbolic sine of each element of a float tensor."""

    NUMPY = np.sinh

    def formula(self, x: Output) -> Output:
        size = abs(x)
        grown = expm1(size)
        usual = 0.5 * (grown + grown / (grown + 1))
        return copysign(where(size < _NEAR_OVERFLOW, usual, exp(size - _LOG_2)), x)

    def slopes(self) -> Any:
        return cosh(self.x)


class Cosh(Formula, FloatUnary):
    """The hyperbolic cosine of each element of a float tensor."""

    NUMPY = np.cosh

    def formula(self, x: Output) -> Output:
        size = abs(x)
        return where(size < _NEAR_OVERFLOW, 0.5 * (exp(x) + exp(-x)), exp(size - _LOG_2))

    def slopes(self) -> Any:
        return sinh(self.x)


class Tanh(FloatUnary):
    """The hyperbolic tangent of each element of a float tensor, from -1 to 1."""

    NUMPY = np.tanh

    def slopes(self) -> Any:
        # Far from 0, `y` has rounded to 1 and says nothing of the slope.
        small = exp(-2 * abs(self.x))
        in_tails = 4 * small / ((1 + small) * (1 + small))
        return where(abs(self.x) < 1, (1 - self.y) * (1 + self.y), in_tails)


class Asinh(Formula, FloatUnary):
    """The inverse hyperbolic sine of each element of a float tensor."""

    NUMPY = np.arcsinh

    def formula(self, x: Output) -> Output:
        size, square = abs(x), x * x
        usual = log1p(size + square / (1 + sqrt(1 + square)))
        return copysign(where(size < _TOO_LARGE_TO_SQUARE, usual, log(size) + _LOG_2), x)

    def slopes(self) -> Any:
        return 1 / hypot(self.x, 1)


class Acosh(Formula, FloatUnary):
    """The inverse hyperbolic cosine of each element of a float tensor. Below 1 it is NaN."""

    NUMPY = np.arccosh

    def formula(self, x: Output) -> Output:
        usual = log1p(x - 1 + sqrt(x - 1) * sqrt(x + 1))
        return where(x < _TOO_LARGE_TO_SQUARE, usual, log(x) + _LOG_2)

    def slopes(self) -> Any:
        return 1 / (sqrt(self.x - 1) * sqrt(self.x + 1))


class Atanh(Formula, FloatUnary):
    """The inverse hyperbolic tangent of each float: infinite at -1 and 1, and NaN beyond them."""

    NUMPY = np.arctanh

    def formula(self, x: Output) -> Output:
        return 0.5 * (log1p(x) - log1p(-x))

    def slopes(self) -> Any:
        return 1 / ((1 - self.x) * (1 + self.x))


sin = unary(Sin, "sin")
cos = unary(Cos, "cos")
tan = unary(Tan, "tan")
asin = unary(Asin, "asin")
acos = unary(Acos, "acos")
atan = unary(Atan, "atan")
atan2 = binary(Atan2, "atan2")
hypot = binary(Hypot, "hypot")
sinh = unary(Sinh, "sinh")
cosh = unary(Cosh, "cosh")
tanh = unary(Tanh, "tanh")
asinh = unary(Asinh, "asinh")
acosh = unary(Acosh, "acosh")
atanh = unary(Atanh, "atanh")
