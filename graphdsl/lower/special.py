"""Functions that StableHLO lacks, written out so that any compiler of it can take our modules."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from graphdsl.array.exponential import Erf
from graphdsl.ir import dtypes
from graphdsl.ir.shapes import TensorType
from graphdsl.lower.builder import Builder, Value, lowers

# erf(x) / x as a ratio of polynomials in x*x: a minimax fit up to 3.9, past which float32 gives 1.
_ERF_TOP = (1.12837915, 0.189667892, 0.0526682267, 0.00373839283, 0.000285063415, 2.06646712e-06)
_ERF_BOTTOM = (1.0, 0.501421575, 0.113819402, 0.0149143702, 0.00115738783, 3.8270021e-05)
_ERF_PAST_ONE = 4.5  # here the ratio is safely above 1, so a clamp makes it exactly 1
_ERF_FLOAT64_END = 6.0


def _polynomial(b: Builder, coefficients: Sequence[float], x: Value) -> Value:
    total = b.constant(coefficients[-1], x.type)
    for coefficient in coefficients[-2::-1]:
        total = b.map("add", b.map("multiply", total, x), coefficient)
    return total


def _clamp(b: Builder, x: Value, limit: float) -> Value:
    return b.map("clamp", b.like(-limit, x), x, limit)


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
    """The Taylor series below 1, and from there on `1 - exp(-x*x) * tail(1 / x)`."""
    x = _clamp(b, x, _ERF_FLOAT64_END)
    size, square = b.map("abs", x), b.map("multiply", x, x)
    series = [
        2 / math.sqrt(math.pi) * (-1) ** n / math.factorial(n) / (2 * n + 1) for n in range(19)
    ]
    near = b.map("multiply", x, _polynomial(b, series, square))
    offset, scale, coefficients = _tail()
    mapped = b.map("add", b.map("divide", b.like(scale, x), size), offset)
    tail = b.map(
        "multiply",
        b.map("exponential", b.map("negate", square)),
        _polynomial(b, coefficients, mapped),
    )
    far = b.map("multiply", b.map("sign", x), b.map("subtract", b.like(1, x), tail))
    return b.select(b.compare("LT", size, 1), near, far)


@functools.cache
def _tail() -> tuple[float, float, list[float]]:
    """`exp(x*x) * erfc(x)` from 1 on, interpolated as a polynomial in `offset + scale / x`."""
    scaled = np.vectorize(lambda t: math.exp(t**-2) * math.erfc(1 / t))
    fit = np.polynomial.Chebyshev.interpolate(scaled, 24, [1 / _ERF_FLOAT64_END, 1])
    offset, scale = fit.mapparms()
    return float(offset), float(scale), np.polynomial.chebyshev.cheb2poly(fit.coef).tolist()
