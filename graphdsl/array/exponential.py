"""Exponentials, logarithms and the error function."""

import math
from typing import Any

import numpy as np

from graphdsl.array import arithmetic, rounding
from graphdsl.array.builders import binary, unary
from graphdsl.array.families import FloatBinary, FloatUnary, Formula, InexactUnary
from graphdsl.array.logic import where
from graphdsl.array.promotion import wide_call
from graphdsl.ir.nodes import Output
from graphdsl.ir.types.dtypes import COMPLEX, Array


class Exp(InexactUnary):
    """e to the power of each float or complex number."""

    NUMPY = np.exp

    def slopes(self) -> Any:
        return self.y


class Expm1(InexactUnary):
    """`exp(x) - 1` for each float or complex number, accurate even where `x` is near 0."""

    def reference(self, x: Array) -> Array:
        y = np.array(np.expm1(x))
        if self.x.dtype in COMPLEX:  # NumPy's has neither the special values nor the range of exp
            whole = np.exp(x)
            y.real, y.imag = np.where(abs(x.real) < 1, y.real + 0.0, whole.real - 1), whole.imag
        return y

    def slopes(self) -> Any:
        return exp(self.x)


class Log(InexactUnary):
    """The natural logarithm of each float or complex number.

    Zero gives -inf, and a negative float gives NaN.
    """

    NUMPY = np.log

    def slopes(self) -> Any:
        return 1 / self.x


class Log1p(InexactUnary):
    """`log(1 + x)` for each float or complex number, accurate even where `x` is near 0.

    A float below -1 gives NaN.
    """

    def reference(self, x: Array) -> Array:
        y = np.array(np.log1p(x))
        if self.x.dtype in COMPLEX:  # NumPy's loses a small `x`, and overflows on a large one
            a, b = x.real, x.imag
            y.real = np.where(abs(x) < 0.5, 0.5 * np.log1p(a * (2 + a) + b * b), np.log(1 + x).real)
        return y

    def slopes(self) -> Any:
        return 1 / (1 + self.x)


def _logarithm(x: Output, base: float) -> Output:
    """The logarithm to `base`, exact at whole powers of it so that `floor` is right there."""
    rough = log(x) * (1 / math.log(base))
    whole = rounding.round(rough)
    return where(base**whole == x, whole, rough)


class Log2(Formula, InexactUnary):
    """The base-2 logarithm of each float or complex number.

    Zero gives -inf, and a negative float gives NaN.
    """

    NUMPY = np.log2

    def formula(self, x: Output) -> Output:
        return _logarithm(x, 2)

    def slopes(self) -> Any:
        return (1 / math.log(2)) / self.x


class Log10(Formula, InexactUnary):
    """The base-10 logarithm of each float or complex number.

    Zero gives -inf, and a negative float gives NaN.
    """

    NUMPY = np.log10

    def formula(self, x: Output) -> Output:
        return _logarithm(x, 10)

    def slopes(self) -> Any:
        return (1 / math.log(10)) / self.x


class Logaddexp(Formula, FloatBinary):
    """`log(exp(x1) + exp(x2))` for floats, elementwise with broadcasting, without overflow."""

    IS_COMMUTATIVE = True
    NUMPY = np.logaddexp

    def formula(self, x1: Output, x2: Output) -> Output:
        gap = where(x1 == x2, 0, abs(x1 - x2))  # inf - inf would be NaN
        return arithmetic.maximum(x1, x2) + log1p(exp(-gap))

    def slopes(self) -> Any:
        gap = where((self.x1 == self.x2) & (abs(self.y) == math.inf), 0, self.x1 - self.x2)
        lesser = exp(where(gap < 0, gap, -gap))
        return where(gap < 0, lesser, 1) / (1 + lesser), where(gap < 0, 1, lesser) / (1 + lesser)


class Erf(FloatUnary):
    """The Gauss error function of each element of a float tensor, from -1 to 1."""

    def reference(self, x: Array) -> Array:
        import scipy.special  # slow to import

        return wide_call(scipy.special.erf, x)

    def slopes(self) -> Any:
        return 2 / math.sqrt(math.pi) * exp(-self.x * self.x)


class Erfc(FloatUnary):
    """`1 - erf(x)` for each element of a float tensor, accurate even where `x` is large."""

    def reference(self, x: Array) -> Array:
        import scipy.special  # slow to import

        return wide_call(scipy.special.erfc, x)

    def slopes(self) -> Any:
        return -2 / math.sqrt(math.pi) * exp(-self.x * self.x)


exp = unary(Exp, "exp")
expm1 = unary(Expm1, "expm1")
log = unary(Log, "log")
log1p = unary(Log1p, "log1p")
log2 = unary(Log2, "log2")
log10 = unary(Log10, "log10")
logaddexp = binary(Logaddexp, "logaddexp")
erf = unary(Erf, "erf")
erfc = unary(Erfc, "erfc")
