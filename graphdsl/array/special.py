"""The inverse error function, and the logarithm of the gamma function with its derivatives."""

import functools
import math
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from graphdsl.array.builders import build, unary
from graphdsl.array.exponential import exp
from graphdsl.array.families import FloatUnary
from graphdsl.ir.opdef.constraints import require
from graphdsl.ir.opdef.samples import Gen
from graphdsl.ir.types.dtypes import FLOAT, Array

_HIGHEST_ORDER = 20  # a little beyond it, the factorials in a derivative overflow float32


def derivative_of_cotangent(order: int) -> list[float]:
    """A derivative of `-pi * cot(pi * x)`, as a polynomial in that cotangent."""
    polynomial = np.polynomial.Polynomial([0, -math.pi])
    for _ in range(order):
        polynomial = polynomial.deriv() * np.polynomial.Polynomial([-math.pi, 0, -math.pi])
    return [float(each) for each in polynomial.coef]


def _reflected(order: int, from_zero: Callable[[Array], Array], x: Array, at_poles: float) -> Array:
    """A derivative of digamma, by those of `digamma(x) = digamma(1 - x) - pi * cot(pi * x)`.

    Below 0, SciPy's own functions lose digits beside a pole, or take a step for each integer.
    """
    offset, direct = x - np.round(x), from_zero(np.where(x < 0, 1 - x, x))
    cotangent = np.sin(np.pi * (0.5 - abs(offset))) / np.sin(np.pi * offset)
    *rest, periodic = derivative_of_cotangent(order)
    for coefficient in reversed(rest):
        periodic = periodic * cotangent + coefficient
    reflected = np.where(offset == 0, at_poles, periodic + (-1) ** order * direct)
    return np.where(x < 0, reflected, direct)


class Special(FloatUnary, family=True):
    """An op whose reference is SciPy's function in float64, rounded once."""

    def in_float64(self, special: Any, x: Array) -> Any:
        """Computes the op with the module `scipy.special`."""
        raise NotImplementedError

    def reference(self, x: Array) -> Array:
        import scipy.special  # slow to import

        return np.asarray(self.in_float64(scipy.special, x.astype(np.float64))).astype(x.dtype)


class Erfinv(Special):
    """The inverse of `erf` for each float. -1 and 1 give infinities, and beyond them it is NaN."""

    def in_float64(self, special: Any, x: Array) -> Any:
        return np.copysign(special.erfinv(x), x)  # SciPy loses the sign of a zero

    def slopes(self) -> Any:
        return math.sqrt(math.pi) / 2 * exp(self.y * self.y)


class Lgamma(Special):
    """`log(abs(gamma(x)))` for each float. It is inf at 0, -1, -2, ... and at both infinities."""

    def in_float64(self, special: Any, x: Array) -> Any:
        y = np.where(np.isinf(x), np.inf, special.gammaln(x))
        # Only SciPy's complex function keeps its relative accuracy beside the zeros at 1 and 2.
        is_near_zero = (abs(x - 1) < 0.2) | (abs(x - 2) < 0.2)
        y[is_near_zero] = special.loggamma(x[is_near_zero] + 0j).real + 0.0
        return y

    def slopes(self) -> Any:
        return digamma(self.x)


class Digamma(Special):
    """The derivative of `lgamma` for each float.

    0.0 gives -inf and -0.0 gives inf. The negative integers and -inf give NaN.
    """

    def in_float64(self, special: Any, x: Array) -> Any:
        return _reflected(0, special.psi, x, np.nan)

    def slopes(self) -> Any:
        return build(Polygamma, self.x, 1)


class Polygamma(Special):
    """A derivative of `digamma` for each float, of an `order` from 1 to 20.

    At 0, -1, -2, ... it has its limit from the right, which is an infinity. -inf gives NaN.
    """

    order: int = 1

    def check(self) -> None:
        reason = f"the order must be from 1 to {_HIGHEST_ORDER}, not {self.order}"
        require(1 <= self.order <= _HIGHEST_ORDER, reason)

    def in_float64(self, special: Any, x: Array) -> Any:
        if not 1 <= self.order <= _HIGHEST_ORDER:
            raise ValueError("the order is out of range")
        from_zero = functools.partial(special.polygamma, self.order)
        return _reflected(self.order, from_zero, x, (-1) ** (self.order + 1) * np.inf)

    def slopes(self) -> Any:
        return build(Polygamma, self.x, self.order + 1)

    @classmethod
    def sample(cls, g: Gen) -> Self:
        return cls(g.tensor(FLOAT, wide=True), g.integer(1, 3))


erfinv = unary(Erfinv, "erfinv")
lgamma = unary(Lgamma, "lgamma")
digamma = unary(Digamma, "digamma")
