"""Functions that StableHLO lacks, written out so that any compiler of it can take our modules."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from graphdsl.array.exponential import Erf, Erfc
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.shapes import TensorType
from graphdsl.lower.builder import Builder
from graphdsl.lower.registry import lowers
from graphdsl.lower.values import Value

# erf(x) / x as a ratio of polynomials in x*x: a minimax fit up to 3.9, past which float32 gives 1.
_ERF_TOP = (1.12837915, 0.189667892, 0.0526682267, 0.00373839283, 0.000285063415, 2.06646712e-06)
_ERF_BOTTOM = (1.0, 0.501421575, 0.113819402, 0.0149143702, 0.00115738783, 3.8270021e-05)
_ERF_PAST_ONE = 4.5  # here the ratio is safely above 1, so a clamp makes it exactly 1
_ERFC_SHIFT = 2.5
_ERFC_FITS = {32: (8, 9.3), 64: (22, 26.5)}
"""By the width of a float: the degree of the fit, and about where erfc underflows."""


def _polynomial(b: Builder, coefficients: Sequence[float], x: Value) -> Value:
    total = b.constant(coefficients[-1], x.type)
    for coefficient in coefficients[-2::-1]:
        total = b.map("add", b.map("multiply", total, x), coefficient)
    return total


def _clamp(b: Builder, x: Value, limit: float) -> Value:
    """Clamps `x` to within `limit` of 0 by selections, since StableHLO's clamp may lose a NaN."""
    raised = b.select(b.compare("LT", x, -limit), -limit, x)
    return b.select(b.compare("GT", x, limit), limit, raised)


@lowers(Erf)
def _erf(b: Builder, op: Erf, out: TensorType, x: Value) -> Value:
    if x.dtype is dtypes.float64:
        return _erf_float64(b, x)
    x = _clamp(b, b.widen(x), _ERF_PAST_ONE)
    square = b.map("multiply", x, x)
    top = b.map("multiply", x, _polynomial(b, _ERF_TOP, square))
    ratio = b.map("divide", top, _polynomial(b, _ERF_BOTTOM, square))
    return b.convert(_clamp(b, ratio, 1), out.dtype)


def _erf_float64(b: Builder, x: Value) -> Value:
    """The Taylor series below 1, and from there on `1 - erfc(x)`."""
    size, square = b.map("abs", x), b.map("multiply", x, x)
    series = [
        2 / math.sqrt(math.pi) * (-1) ** n / math.factorial(n) / (2 * n + 1) for n in range(19)
    ]
    near = b.map("multiply", x, _polynomial(b, series, square))
    far = b.map("multiply", b.map("sign", x), b.map("subtract", b.like(1, x), _tail(b, size)))
    return b.select(b.compare("LT", size, 1), near, far)


@lowers(Erfc)
def _erfc(b: Builder, op: Erfc, out: TensorType, x: Value) -> Value:
    x = b.widen(x)
    tail = _tail(b, b.map("abs", x))
    mirrored = b.map("subtract", b.like(2, x), tail)
    return b.convert(b.select(b.compare("LT", x, 0), mirrored, tail), out.dtype)


def _tail(b: Builder, x: Value) -> Value:
    """`erfc(x)` from 0 on, as `exp(-x*x) * t * fit(t)` with `t = 1 / (x + shift)`."""
    offset, scale, coefficients = _fit(x.dtype.bits)
    t = b.map("divide", b.like(scale, x), b.map("add", x, _ERFC_SHIFT))
    fit = _polynomial(b, coefficients, b.map("add", t, offset))
    decay = b.map("exponential", b.map("negate", b.map("multiply", x, x)))
    return b.map("multiply", decay, b.map("multiply", t, fit))


@functools.cache
def _fit(bits: int) -> tuple[float, float, list[float]]:
    """The polynomial of `_tail`, in `offset + scale * t`, by Chebyshev interpolation."""
    degree, end = _ERFC_FITS[bits]

    def wanted(t: float) -> float:
        x = 1 / t - _ERFC_SHIFT
        return math.exp(x * x) * math.erfc(x) / t

    ends = [1 / (end + _ERFC_SHIFT), 1 / _ERFC_SHIFT]
    fit = np.polynomial.Chebyshev.interpolate(np.vectorize(wanted), degree, ends)
    offset, scale = fit.mapparms()
    return (
        float(offset),
        float(scale),
        (np.polynomial.chebyshev.cheb2poly(fit.coef) / scale).tolist(),
    )
