"""Circular and hyperbolic functions. Angles are in radians."""

import math
from typing import Any

import numpy as np

from graphdsl.array.arithmetic import maximum, minimum, sign, sqrt
from graphdsl.array.builders import binary, unary
from graphdsl.array.complex_numbers import complex, imag, real
from graphdsl.array.exponential import exp, expm1, log, log1p
from graphdsl.array.families import FloatBinary, Formula, InexactUnary
from graphdsl.array.floats import copysign, isinf
from graphdsl.array.gradient_ops import chain
from graphdsl.array.logic import where
from graphdsl.array.sources import stop_gradient
from graphdsl.ir.nodes import Output
from graphdsl.ir.types.dtypes import COMPLEX

_LOG_2 = math.log(2)
_NEAR_OVERFLOW = 80.0  # exp overflows float32 at 88.7, a little before sinh and cosh do
_TOO_LARGE_TO_SQUARE = 1e9  # from here on, x*x + 1 is x*x even in float64


class Sin(InexactUnary):
    """The sine of each float or complex number, taken as an angle in radians."""

    NUMPY = np.sin

    def slopes(self) -> Any:
        return cos(self.x)


class Cos(InexactUnary):
    """The cosine of each float or complex number, taken as an angle in radians."""

    NUMPY = np.cos

    def slopes(self) -> Any:
        return -sin(self.x)


class Tan(InexactUnary):
    """The tangent of each float or complex number, taken as an angle in radians."""

    NUMPY = np.tan

    def slopes(self) -> Any:
        if self.x.dtype in COMPLEX:
            return _slope_of_tanh(_times_i(self.x), _times_i(self.y))
        return 1 + self.y * self.y


def _times_i(z: Output) -> Output:
    """`1j * z`, but with the signs of zeros kept, since they choose the side of a branch cut."""
    return complex(-imag(z), real(z))


def _slope_of_tanh(x: Output, y: Output) -> Output:
    # Far from 0, `y` has rounded to 1 and says nothing of the slope.
    is_complex = x.dtype in COMPLEX
    folded = where(real(x) < 0, -x, x) if is_complex else abs(x)
    small = exp(-2 * folded)
    in_tails = 4 * small / ((1 + small) * (1 + small))
    return where((real(folded) if is_complex else folded) < 1, (1 - y) * (1 + y), in_tails)


def _cosine_of_asin(x: Output) -> Output:
    """`sqrt(1 - x*x)`. Only subtracting a real number keeps the sign of an imaginary zero."""
    return sqrt(-(x - 1)) * sqrt(x - -1) if x.dtype in COMPLEX else sqrt((1 - x) * (1 + x))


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


class Asin(Formula, InexactUnary):
    """The inverse sine of each float or complex number, in radians from -pi/2 to pi/2.

    A float outside [-1, 1] gives NaN.
    """

    NUMPY = np.arcsin

    def formula(self, x: Output) -> Output:
        return atan2(x, sqrt((1 - x) * (1 + x)))

    def slopes(self) -> Any:
        return 1 / _cosine_of_asin(self.x)


class Acos(Formula, InexactUnary):
    """The inverse cosine of each float or complex number, in radians from 0 to pi.

    A float outside [-1, 1] gives NaN.
    """

    NUMPY = np.arccos

    def formula(self, x: Output) -> Output:
        return atan2(sqrt((1 - x) * (1 + x)), x)

    def slopes(self) -> Any:
        return -1 / _cosine_of_asin(self.x)


class Atan(Formula, InexactUnary):
    """The inverse tangent of each float or complex number, in radians from -pi/2 to pi/2."""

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


def _half_of_exp(x: Output) -> Output:
    """`exp(x) / 2`, where `exp(x)` itself may overflow."""
    root = exp(0.5 * x)
    return 0.5 * root * root


class Sinh(Formula, InexactUnary):
    """The hyperbolic sine of each float or complex number."""

    NUMPY = np.sinh

    def formula(self, x: Output) -> Output:
        size = abs(x)
        grown = expm1(size)
        usual = 0.5 * (grown + grown / (grown + 1))
        return copysign(where(size < _NEAR_OVERFLOW, usual, _half_of_exp(size)), x)

    def slopes(self) -> Any:
        return cosh(self.x)


class Cosh(Formula, InexactUnary):
    """The hyperbolic cosine of each float or complex number."""

    NUMPY = np.cosh

    def formula(self, x: Output) -> Output:
        size = abs(x)
        return where(size < _NEAR_OVERFLOW, 0.5 * (exp(x) + exp(-x)), _half_of_exp(size))

    def slopes(self) -> Any:
        return sinh(self.x)


class Tanh(InexactUnary):
    """The hyperbolic tangent of each float or complex number. A float gives -1 to 1."""

    NUMPY = np.tanh

    def slopes(self) -> Any:
        return _slope_of_tanh(self.x, self.y)


class Asinh(Formula, InexactUnary):
    """The inverse hyperbolic sine of each float or complex number."""

    NUMPY = np.arcsinh

    def formula(self, x: Output) -> Output:
        size, square = abs(x), x * x
        usual = log1p(size + square / (1 + sqrt(1 + square)))
        return copysign(where(size < _TOO_LARGE_TO_SQUARE, usual, log(size) + _LOG_2), x)

    def slopes(self) -> Any:
        if self.x.dtype in COMPLEX:
            return 1 / _cosine_of_asin(_times_i(self.x))
        return 1 / hypot(self.x, 1)


class Acosh(Formula, InexactUnary):
    """The inverse hyperbolic cosine of each float or complex number. A float below 1 gives NaN."""

    NUMPY = np.arccosh

    def formula(self, x: Output) -> Output:
        usual = log1p(x - 1 + sqrt(x - 1) * sqrt(x + 1))
        return where(x < _TOO_LARGE_TO_SQUARE, usual, log(x) + _LOG_2)

    def slopes(self) -> Any:
        return 1 / (sqrt(self.x - 1) * sqrt(self.x - -1))  # as in `_cosine_of_asin`


class Atanh(Formula, InexactUnary):
    """The inverse hyperbolic tangent of each float or complex number.

    It is infinite at -1 and 1, and a float beyond them gives NaN.
    """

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
