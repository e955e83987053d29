"""The coefficients of the series behind the special functions, from the constant term up."""

import functools
import math
import statistics
from fractions import Fraction

import numpy as np

ROOT_OF_DIGAMMA = Fraction("1.461632144968362341262659542325721328468")
"""The only positive one."""
ERFINV_SHIFT = 4.0
"""It moves the singularities of the function that `erfinv_fit` fits away from its intervals."""


@functools.cache
def _bernoulli(n: int) -> Fraction:
    earlier = (math.comb(n + 1, k) * _bernoulli(k) for k in range(n))
    return -sum(earlier, Fraction(0)) / (n + 1) if n else Fraction(1)


def asymptotic(order: int, count: int) -> list[float]:
    """The sum in Stirling's series for a derivative of digamma, as a polynomial in `1 / x**2`.

    Term `k`, from 1 up, is `B(2k) * (2k + order - 1)! / (2k)!`. An order of -1 is lgamma itself.
    """
    return [
        float(_bernoulli(n) * math.factorial(n + order - 1) / math.factorial(n))
        for n in range(2, 2 * count + 1, 2)
    ]


def _zeta(power: int, start: float) -> float:
    """The sum of `(start + k) ** -power` over all `k` from 0, by the Euler-Maclaurin formula."""
    far, order = start + 30, power - 1
    terms = [(start + k) ** -power for k in range(30)] + [far**-order / order, far**-power / 2]
    for k, coefficient in enumerate(asymptotic(order, 8), 1):
        terms.append(coefficient / math.factorial(order) * far ** -(order + 2 * k))
    return math.fsum(terms)


def _derivatives_of_digamma(at: float, count: int) -> list[float]:
    """Its Taylor series, without the constant term."""
    return [(-1) ** power * _zeta(power, at) for power in range(2, count + 2)]


@functools.cache
def lgamma_about_two(count: int) -> list[float]:
    """The Taylor series of `lgamma(2 + t) / t`."""
    of_digamma = [1 - np.euler_gamma, *_derivatives_of_digamma(2, count - 1)]
    return [each / k for k, each in enumerate(of_digamma, 1)]


@functools.cache
def digamma_about(centre: float, count: int) -> list[float]:
    """The Taylor series of `digamma(centre + t)`, where `centre` is its root after rounding."""
    rest, miss = _derivatives_of_digamma(centre, count - 1), Fraction(centre) - ROOT_OF_DIGAMMA
    return [rest[0] * float(miss) - rest[1] * float(miss) ** 2, *rest]


@functools.cache
def erfinv_fit(low: float, high: float, degree: int) -> list[float]:
    """`erfinv(x) / x` as a polynomial in `r - (low + high) / 2`, by Chebyshev interpolation.

    Here `r` is `sqrt(ERFINV_SHIFT - log(1 - x*x))`, and lies between `low` and `high`.
    """
    centre, radius = (low + high) / 2, (high - low) / 2

    def wanted(position: float) -> float:
        logarithm = ERFINV_SHIFT - (centre + radius * position) ** 2
        x = math.sqrt(-math.expm1(logarithm))
        y = -statistics.NormalDist().inv_cdf(math.exp(logarithm) / (1 + x) / 2) / math.sqrt(2)
        if x < 0.5:  # `1 - x` has lost the last digits of x, which a step of Newton's restores
            y -= (math.erf(y) - x) * math.sqrt(math.pi) / 2 * math.exp(y * y)
        return y / x

    nodes = np.polynomial.chebyshev.chebpts1(degree + 1)
    values = np.array([wanted(node) for node in nodes])
    middle = values.mean()  # taken out, so that the fit rounds only what varies
    fit = np.linalg.solve(np.polynomial.chebyshev.chebvander(nodes, degree), values - middle)
    fit[0] += middle
    return [float(c) / radius**k for k, c in enumerate(np.polynomial.chebyshev.cheb2poly(fit))]
