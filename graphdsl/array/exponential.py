"""Exponentials, logarithms and the error function."""

import numpy as np

from graphdsl.array.calling import unary
from graphdsl.array.casting import wide_call
from graphdsl.array.families import FloatUnary
from graphdsl.ir.dtypes import Array


class Exp(FloatUnary):
    """Raises e to the power of each element."""

    NUMPY = np.exp


class Expm1(FloatUnary):
    """`exp(x) - 1`, accurate for small `x`."""

    NUMPY = np.expm1


class Log(FloatUnary):
    """The natural logarithm of each element."""

    NUMPY = np.log


class Log1p(FloatUnary):
    """`log(1 + x)`, accurate for small `x`."""

    NUMPY = np.log1p


class Tanh(FloatUnary):
    """The hyperbolic tangent of each element."""

    NUMPY = np.tanh


class Erf(FloatUnary):
    """The error function of each element."""

    def reference(self, x: Array) -> Array:
        import scipy.special  # slow to import, and only this needs it

        return wide_call(scipy.special.erf, x)


exp = unary(Exp, "exp")
expm1 = unary(Expm1, "expm1")
log = unary(Log, "log")
log1p = unary(Log1p, "log1p")
tanh = unary(Tanh, "tanh")
erf = unary(Erf, "erf")
