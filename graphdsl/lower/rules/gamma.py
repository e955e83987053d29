"""Rules for the ops of `array/special.py`, in plain StableHLO. `lower/series.py` has the terms."""

import itertools
import math
from collections.abc import Sequence

import attrs

from graphdsl.array.special import Digamma, Erfinv, Lgamma, Polygamma, derivative_of_cotangent
from graphdsl.ir.types.shapes import TensorType
from graphdsl.lower import series
from graphdsl.lower.builder import Builder
from graphdsl.lower.registry import lowers
from graphdsl.lower.values import Value


@attrs.frozen
class _Lengths:
    """How many terms each series needs, to be as exact as one width of float."""

    far: int
    """Stirling's series serves from this number on."""
    stirling: int
    lgamma: int
    digamma: int
    erfinv: int
    erfinv_edges: Sequence[float]
    """The intervals of `series.erfinv_fit`, which reach to the last float below 1."""


_LENGTHS = {
    32: _Lengths(6, 5, 12, 18, 10, (2, 3, 4.5)),
    64: _Lengths(10, 11, 26, 38, 21, (2, 3, 4.5, 6.5)),
}


def _polynomial(b: Builder, coefficients: Sequence[float], x: Value) -> Value:
    total = b.like(coefficients[-1], x)
    for coefficient in coefficients[-2::-1]:
        total = b.map("multiply", total, x)
        total = b.map("add", total, coefficient) if coefficient else total
    return total


def _over(b: Builder, top: float, x: Value) -> Value:
    return b.map("divide", b.like(top, x), x)


def _power(b: Builder, x: Value, exponent: int) -> Value:
    if exponent == 1:
        return x
    even = _power(b, b.map("multiply", x, x), exponent // 2)
    return b.map("multiply", even, x) if exponent % 2 else even


def _offset(b: Builder, x: Value) -> Value:
    """`x` less the nearest integer. It is exact, so a sine of it stays accurate beside a pole."""
    return b.map("subtract", x, b.map("round_nearest_even", x))


def _sine_of_pi_times(b: Builder, x: Value) -> Value:
    return b.map("sine", b.map("multiply", x, math.pi))


def _is_pole(b: Builder, x: Value) -> Value:
    return b.map("and", b.compare("LE", x, 0), b.compare("EQ", _offset(b, x), 0))


def _stirling(b: Builder, order: int, inverse: Value, scale: float = 1) -> Value:
    """The polynomial of `series.asymptotic`, times `scale`, from `1 / x`."""
    coefficients = series.asymptotic(order, _LENGTHS[inverse.dtype.bits].stirling)
    return _polynomial(b, [scale * c for c in coefficients], b.map("multiply", inverse, inverse))


@lowers(Erfinv)
def _erfinv(b: Builder, op: Erfinv, out: TensorType, x: Value) -> Value:
    x = b.widen(x)
    lengths, size = _LENGTHS[x.dtype.bits], b.map("abs", x)
    gap = b.map("multiply", b.map("subtract", b.like(1, x), size), b.map("add", size, 1))
    r = b.map("sqrt", b.map("subtract", b.like(series.ERFINV_SHIFT, x), b.map("log", gap)))
    ratio = b.select(b.compare("EQ", size, 1), math.inf, b.like(math.nan, x))
    for low, high in reversed(list(itertools.pairwise(lengths.erfinv_edges))):
        fit = series.erfinv_fit(low, high, lengths.erfinv)
        piece = _polynomial(b, fit, b.map("subtract", r, (low + high) / 2))
        ratio = b.select(b.compare("LT", r, high), piece, ratio)
    return b.convert(b.map("multiply", x, ratio), out.dtype)


@lowers(Lgamma)
def _lgamma(b: Builder, op: Lgamma, out: TensorType, x: Value) -> Value:
    x = b.widen(x)
    size, is_reflected = b.map("abs", x), b.compare("LT", x, -0.5)
    direct = _lgamma_from_minus_half(b, b.select(is_reflected, size, x))
    # gamma(x) * gamma(-x) is -pi / (x * sin(pi * x)).
    wave = b.map("abs", b.map("multiply", x, _sine_of_pi_times(b, _offset(b, x))))
    reflected = b.map("subtract", b.map("log", _over(b, math.pi, wave)), direct)
    is_infinite = b.map("or", _is_pole(b, x), b.compare("EQ", size, math.inf))
    y = b.select(is_infinite, math.inf, b.select(is_reflected, reflected, direct))
    return b.convert(y, out.dtype)


def _lgamma_from_minus_half(b: Builder, x: Value) -> Value:
    """Near 0, it steps from `2 + t` to `x` by `gamma(x + 1) = x * gamma(x)`."""
    lengths, whole = _LENGTHS[x.dtype.bits], b.map("round_nearest_even", x)
    t = b.map("subtract", x, whole)
    steps = b.like(1, x)
    for k in range(lengths.far):
        is_passed = b.compare("LE" if k < 2 else "GT", whole, k)
        steps = b.select(is_passed, b.map("multiply", steps, b.map("add", t, k)), steps)
    is_far = b.compare("GE", x, lengths.far)
    log = b.map("log", b.map("abs", b.select(is_far, x, steps)))
    about_two = b.map("multiply", t, _polynomial(b, series.lgamma_about_two(lengths.lgamma), t))
    near = b.map("add", about_two, b.select(b.compare("LT", whole, 2), b.map("negate", log), log))
    inverse = _over(b, 1, x)
    rest = b.map("multiply", inverse, _stirling(b, -1, inverse))
    leading = b.map("multiply", b.map("subtract", x, 0.5), b.map("subtract", log, 1))
    far = b.map("add", leading, b.map("add", rest, (math.log(2 * math.pi) - 1) / 2))
    return b.select(is_far, far, near)


def _mirrored(b: Builder, x: Value) -> Value:
    """`1 - x` where `x` is negative, and otherwise `x`."""
    return b.select(b.compare("LT", x, 0), b.map("add", b.map("abs", x), 1), x)


def _reflected(b: Builder, order: int, x: Value, of_mirrored: Value) -> Value:
    """A derivative of digamma, by those of `digamma(x) = digamma(1 - x) - pi * cot(pi * x)`."""
    t = _offset(b, x)
    # As a sine, the cosine is exactly 0 halfway between two poles.
    cosine = _sine_of_pi_times(b, b.map("subtract", b.like(0.5, x), b.map("abs", t)))
    cotangent = b.map("divide", cosine, _sine_of_pi_times(b, t))
    periodic = _polynomial(b, derivative_of_cotangent(order), cotangent)
    total = b.map("subtract" if order % 2 else "add", periodic, of_mirrored)
    return b.select(b.compare("LT", x, 0), total, of_mirrored)


@lowers(Digamma)
def _digamma(b: Builder, op: Digamma, out: TensorType, x: Value) -> Value:
    x = b.widen(x)
    y = _reflected(b, 0, x, _digamma_from_zero(b, _mirrored(b, x)))
    has_no_limit = b.map("and", _is_pole(b, x), b.compare("NE", x, 0))
    return b.convert(b.select(has_no_limit, math.nan, y), out.dtype)


def _digamma_from_zero(b: Builder, x: Value) -> Value:
    """Near 0, it steps from `1 + t` to `x` by `digamma(x + 1) = digamma(x) + 1 / x`."""
    lengths, whole = _LENGTHS[x.dtype.bits], b.map("floor", x)
    t, inverse = b.map("subtract", x, whole), _over(b, 1, x)
    root = float(x.dtype.dtype.type(float(series.ROOT_OF_DIGAMMA)))
    coefficients = series.digamma_about(root, lengths.digamma)
    near = _polynomial(b, coefficients, b.map("subtract", t, root - 1))
    near = b.select(b.compare("LT", x, 1), b.map("subtract", near, inverse), near)
    for k in range(1, lengths.far - 1):
        stepped = b.map("add", near, _over(b, 1, b.map("add", t, k)))
        near = b.select(b.compare("GT", whole, k), stepped, near)
    rest = b.map("add", b.map("multiply", inverse, _stirling(b, 0, inverse)), 0.5)
    far = b.map("subtract", b.map("log", x), b.map("multiply", inverse, rest))
    return b.select(b.compare("GE", x, lengths.far), far, near)


@lowers(Polygamma)
def _polygamma(b: Builder, op: Polygamma, out: TensorType, x: Value) -> Value:
    x, sign = b.widen(x), (-1) ** (op.order + 1)
    size = _size_of_polygamma(b, op.order, _mirrored(b, x))
    y = _reflected(b, op.order, x, size if sign > 0 else b.map("negate", size))
    return b.convert(b.select(_is_pole(b, x), sign * math.inf, y), out.dtype)


def _size_of_polygamma(b: Builder, order: int, x: Value) -> Value:
    """The sum of `order! / (x + k) ** (order + 1)`: the first terms, and a series for the rest."""
    count, factorial = _LENGTHS[x.dtype.bits].far, math.factorial(order)
    # With the factorial inside the power, a term underflows no sooner than the sum.
    scale = factorial ** (1 / (order + 1))
    inverse = _over(b, 1, b.map("add", x, count))
    rest = b.map("multiply", inverse, _stirling(b, order, inverse, scale / factorial))
    rest = b.map("add", b.map("multiply", inverse, b.map("add", rest, scale / 2)), scale / order)
    total = b.map("multiply", _power(b, b.map("multiply", inverse, scale), order), rest)
    for k in reversed(range(count)):
        total = b.map("add", total, _power(b, _over(b, scale, b.map("add", x, k)), order + 1))
    return total
