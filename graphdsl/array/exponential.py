"""Exponentials, logarithms and the error function."""

import math
from typing import Any

import numpy as np

from graphdsl.array import arithmetic, rounding
from graphdsl.array.builders import binary, unary
from graphdsl.array.families import FloatBinary, FloatUnary, Formula
from graphdsl.array.logic import where
from graphdsl.array.promotion import wide_call
from graphdsl.ir.nodes import Output
from graphdsl.ir.types.dtypes import Array


class Exp(FloatUnary):
    """Raises e to the power of each element."""

    NUMPY = np.exp

    def slopes(self) -> Any:
        return self.y


class Expm1(FloatUnary):
    """`exp(x) - 1`, accurate for small `x`."""

    NUMPY = np.expm1

    def slopes(self) -> Any:
        return exp(self.x)


class Log(FloatUnary):
    """The natural logarithm of each element."""

    NUMPY = np.log

    def slopes(self) -> Any:
        return 1 / self.x


class Log1p(FloatUnary):
    """`log(1 + x)`, accurate for small `x`."""

    NUMPY = np.log1p

    def slopes(self) -> Any:
        return 1 / (1 + self.x)


def _logarithm(x: Output, base: float) -> Output:
    """Exact at whole powers of the base, so that `floor` of it can be trusted there."""
    rough = log(x) * (1 / math.log(base))
    whole = rounding.round(rough)
    return where(base**whole == x, whole, rough)


class Log2(Formula, FloatUnary):
    """The logarithm to base 2 of each element."""

    NUMPY = np.log2

    def formula(self, x: Output) -> Output:
        return _logarithm(x, 2)

    def slopes(self) -> Any:
        return (1 / math.log(2)) / self.x


class Log10(Formula, FloatUnary):
    """The logarithm to base 10 of each element."""

    NUMPY = np.log10

    def formula(self, x: Output) -> Output:
        return _logarithm(x, 10)

    def slopes(self) -> Any:
        return (1 / math.log(10)) / self.x


class Logaddexp(Formula, FloatBinary):
    """`log(exp(x1) + exp(x2))`, without overflow."""

    NUMPY = np.logaddexp

    def formula(self, x1: Output, x2: Output) -> Output:
        gap = where(x1 == x2, 0, abs(x1 - x2))  # inf - inf would be NaN
        return arithmetic.maximum(x1, x2) + log1p(exp(-gap))

    def slopes(self) -> Any:
        gap = where((self.x1 == self.x2) & (abs(self.y) == math.inf), 0, self.x1 - self.x2)
        lesser = exp(where(gap < 0, gap, -gap))
        return where(gap < 0, lesser, 1) / (1 + lesser), where(gap < 0, 1, lesser) / (1 + lesser)


class Erf(FloatUnary):
    """The error function of each element."""

    def reference(self, x: Array) -> Array:
        import scipy.special  # slow to import

        return wide_call(scipy.special.erf, x)

    def slopes(self) -> Any:
        return 2 / math.sqrt(math.pi) * exp(-self.x * self.x)


class Erfc(FloatUnary):
    """`1 - erf(x)`, accurate for large `x`."""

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
