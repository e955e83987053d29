"""Elementwise functions of complex numbers, as formulas on their real and imaginary parts.

A device computes these, and not StableHLO's complex ops, which leave open what happens at
infinities, at NaNs and on either side of a branch cut. A formula takes the two parts of each
operand, and gives the two parts of the result, or one float.
"""

import math
from collections.abc import Callable
from typing import TypeAlias, TypeVar

from graphdsl.array import arithmetic, exponential, rounding, trigonometry
from graphdsl.array.arithmetic import maximum, minimum, sqrt
from graphdsl.array.casts import astype
from graphdsl.array.complex_numbers import complex, imag, real
from graphdsl.array.creation import ones_like, zeros_like
from graphdsl.array.exponential import exp, expm1, log, log1p
from graphdsl.array.floats import copysign, isfinite, isinf
from graphdsl.array.logic import where
from graphdsl.array.trigonometry import asinh, atan2, cos, cosh, hypot, sin, sinh, tan
from graphdsl.ir.nodes import Output
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.types import dtypes

Parts: TypeAlias = tuple[Output, Output]
F = TypeVar("F", bound=Callable[..., Parts | Output])

_MOST_FACTORS = 100  # as in NumPy
_NEAR_OVERFLOW = 80.0  # exp overflows float32 at 88.7, but its product with a sine may not
_SATURATED = 20.0  # from here on, tanh is 1 even in float64
_SWAMPS_ONE = 1e17  # from here on, x + 1 is x even in float64, and x * x still fits in float32

FORMULAS: dict[type[Op], Callable[..., Parts | Output]] = {}


def on_parts(op_class: type[Op], *operands: Output) -> Output:
    """What an op gives for complex operands, by its formula."""
    made = FORMULAS[op_class](*(part(z) for z in operands for part in (real, imag)))
    return complex(*made) if isinstance(made, tuple) else made


def _formula(op_class: type[Op]) -> Callable[[F], F]:
    def register(formula: F) -> F:
        FORMULAS[op_class] = formula
        return formula

    return register


def _chosen(condition: Output, first: Parts, second: Parts) -> Parts:
    return where(condition, first[0], second[0]), where(condition, first[1], second[1])


def _is_large(a: Output, b: Output, limit: float) -> Output:
    """Whether either part is past `limit`, even if the other is NaN."""
    return (abs(a) > limit) | (abs(b) > limit)


@_formula(arithmetic.Add)
def _add(a: Output, b: Output, c: Output, d: Output) -> Parts:
    return a + c, b + d


@_formula(arithmetic.Subtract)
def _subtract(a: Output, b: Output, c: Output, d: Output) -> Parts:
    return a - c, b - d


@_formula(arithmetic.Multiply)
def _multiply(a: Output, b: Output, c: Output, d: Output) -> Parts:
    return a * c - b * d, a * d + b * c


@_formula(arithmetic.Divide)
def _divide(a: Output, b: Output, c: Output, d: Output) -> Parts:
    """Smith's method, which divides through by the divisor's longer part and so squares nothing."""
    is_flat, is_zero = abs(c) >= abs(d), (c == 0) & (d == 0)
    long, short = where(is_flat, c, d), where(is_flat, d, c)
    ratio = short / long
    scale = where(is_zero, 0, long + short * ratio)
    first = where(is_flat, a + b * ratio, a * ratio + b)
    second = where(is_flat, b - a * ratio, b * ratio - a)
    return where(is_zero, a, first) / scale, where(is_zero, b, second) / scale


@_formula(arithmetic.Pow)
def _pow(a: Output, b: Output, c: Output, d: Output) -> Parts:
    """`exp(w * log(z))`, but by multiplication for a small whole `w`, so that `1j ** 2` is -1."""
    is_whole = (d == 0) & (c == rounding.round(c)) & (abs(c) < _MOST_FACTORS)
    power = _chosen(is_whole, _whole_power(a, b, c), _exp(*_multiply(c, d, *_log(a, b))))
    of_zero = where(c > 0, zeros_like(c), math.nan)
    return _chosen((a == 0) & (b == 0) & ((c != 0) | (d != 0)), (of_zero, of_zero), power)


def _whole_power(a: Output, b: Output, power: Output) -> Parts:
    count, one = astype(abs(power), dtypes.int32), (ones_like(a), zeros_like(a))
    product, square = one, (a, b)
    for bit in (1 << i for i in range(_MOST_FACTORS.bit_length())):
        # The first factor is not multiplied by 1, which would make NaN of an infinity.
        longer = _chosen(count & (bit - 1) == 0, square, _multiply(*product, *square))
        product, square = _chosen(count & bit != 0, longer, product), _multiply(*square, *square)
    return _chosen(power < 0, _divide(*one, *product), product)


@_formula(rounding.Round)
def _round(a: Output, b: Output) -> Parts:
    return rounding.round(a), rounding.round(b)


@_formula(arithmetic.Abs)
def _abs(a: Output, b: Output) -> Output:
    return hypot(a, b)


@_formula(arithmetic.Sign)
def _sign(a: Output, b: Output) -> Parts:
    """The unit vector, also where a part is infinite or the length overflows."""
    long = maximum(abs(a), abs(b))
    x, y = (where(abs(p) == long, arithmetic.sign(p), p / long) for p in (a, b))
    length = where(long == 0, 1, sqrt(x * x + y * y))
    return x / length, y / length


@_formula(arithmetic.Sqrt)
def _sqrt(a: Output, b: Output) -> Parts:
    """The longer part of the root comes from a sum in which nothing cancels, and then the other."""
    scale = where(_is_large(a, b, 1), 0.5, 2 * ones_like(a))  # away from overflow and underflow
    x, y = (part * (scale * scale) for part in (a, b))
    long = sqrt((abs(x) + hypot(x, y)) * 0.5) / scale
    short = abs(b) / where(long == 0, 1, 2 * long)
    long, short = (where(isinf(b), math.inf, part) for part in (long, short))
    return where(a < 0, short, long), copysign(where(a < 0, long, short), b)


@_formula(exponential.Exp)
def _exp(a: Output, b: Output) -> Parts:
    is_split = a > _NEAR_OVERFLOW
    first = exp(where(is_split, a * 0.5, a))
    second = where(is_split, first, 1)
    has_no_angle = isinf(a) & ~isfinite(b)
    return (
        where(has_no_angle, first, first * cos(b) * second),
        where(b == 0, b, where(has_no_angle & (a < 0), 0, first * sin(b) * second)),
    )


@_formula(exponential.Expm1)
def _expm1(a: Output, b: Output) -> Parts:
    (x, y), half = _exp(a, b), sin(b * 0.5)
    return where(abs(a) < 1, expm1(a) * cos(b) - 2 * half * half + 0.0, x - 1), y


def _log_length(a: Output, b: Output) -> Output:
    """`log(hypot(a, b))`, without overflow, and accurate near 1."""
    long, short = maximum(abs(a), abs(b)), minimum(abs(a), abs(b))
    is_near_one, ratio = (long > 0.5) & (long < 2), short / where(long == 0, 1, long)
    rest = where(is_near_one, (long - 1) * (long + 1) + short * short, ratio * ratio)
    usual = where(is_near_one, 0, log(long)) + 0.5 * log1p(rest)
    return where(isinf(a) | isinf(b), math.inf, usual)


@_formula(exponential.Log)
def _log(a: Output, b: Output) -> Parts:
    return _log_length(a, b), atan2(b, a)


@_formula(exponential.Log1p)
def _log1p(a: Output, b: Output) -> Parts:
    x, y = _log(1 + a, b)
    return where(_is_large(a, b, 0.5), x, 0.5 * log1p(a * (2 + a) + b * b)), y


@_formula(exponential.Log2)
def _log2(a: Output, b: Output) -> Parts:
    x, y = _log(a, b)
    return x / math.log(2), y / math.log(2)


@_formula(exponential.Log10)
def _log10(a: Output, b: Output) -> Parts:
    x, y = _log(a, b)
    return x / math.log(10), y / math.log(10)


def _hyperbolic(a: Output) -> tuple[Output, Output, Output]:
    """`sinh(a)` and `cosh(a)`, each short of a third factor that keeps it from overflowing."""
    is_split, root = abs(a) > _NEAR_OVERFLOW, exp(abs(a) * 0.5)
    sine, cosine = _chosen(is_split, (copysign(0.5 * root, a), 0.5 * root), (sinh(a), cosh(a)))
    return sine, cosine, where(is_split, root, 1)


@_formula(trigonometry.Sinh)
def _sinh(a: Output, b: Output) -> Parts:
    sine, cosine, rest = _hyperbolic(a)
    is_kept = ~isfinite(b) & ((a == 0) | isinf(a))
    return where(is_kept, a, sine * cos(b) * rest), where(b == 0, b, cosine * sin(b) * rest)


@_formula(trigonometry.Cosh)
def _cosh(a: Output, b: Output) -> Parts:
    sine, cosine, rest = _hyperbolic(a)
    y = where(~isfinite(b) & (a == 0), 0, sine * sin(b) * rest)
    return (
        where(~isfinite(b) & isinf(a), math.inf, cosine * cos(b) * rest),
        where(b == 0, b * copysign(1, a), y),
    )


@_formula(trigonometry.Tanh)
def _tanh(a: Output, b: Output) -> Parts:
    """Kahan's formula, in which nothing cancels, and its limit far from the imaginary axis."""
    tangent, sine = tan(b), sinh(a)
    secant_squared = 1 + tangent * tangent
    divisor = 1 + secant_squared * sine * sine
    near = secant_squared * sqrt(1 + sine * sine) * sine / divisor, tangent / divisor
    fading = 4 * tangent / secant_squared * exp(-2 * abs(a))
    far = copysign(1, a), where(isinf(a) & ~isfinite(b), copysign(0, b), fading)
    x, y = _chosen(isinf(a) | ((abs(a) > _SATURATED) & isfinite(b)), far, near)
    return where(a == 0, a, x), where(b == 0, b, y)


def _inverse_sine(a: Output, b: Output) -> tuple[Output, Output, Output]:
    """The real parts of `asin` and of `acos`, and the imaginary part of `asin`.

    These are Kahan's formulas, from the roots of `1 - z` and `1 + z`, which take a zero's sign to
    the right side of each cut.
    """
    (p, q), (r, s) = _sqrt(1 - a, -b), _sqrt(1 + a, b)
    is_large = _is_large(a, b, _SWAMPS_ONE)
    sine = atan2(a, where(is_large, abs(b), p * r - q * s))
    cosine = where(is_large, atan2(abs(b), a), 2 * atan2(p, r))
    height = where(is_large, _log_length(a, b) + math.log(2), asinh(p * s - q * r))
    return where(a == 0, a, sine), where(a == 0, math.pi / 2, cosine), copysign(height, b)


@_formula(trigonometry.Asin)
def _asin(a: Output, b: Output) -> Parts:
    angle, _, height = _inverse_sine(a, b)
    return angle, height


@_formula(trigonometry.Acos)
def _acos(a: Output, b: Output) -> Parts:
    _, angle, height = _inverse_sine(a, b)
    return angle, -height


@_formula(trigonometry.Acosh)
def _acosh(a: Output, b: Output) -> Parts:
    _, angle, height = _inverse_sine(a, b)
    return abs(height), copysign(angle, b)


@_formula(trigonometry.Atanh)
def _atanh(a: Output, b: Output) -> Parts:
    """`(log(1 + z) - log(1 - z)) / 2`, with the two logarithms joined so that nothing cancels."""
    x, length = abs(a), hypot(a, b)
    usual = 0.25 * log1p(4 * x / ((1 - x) * (1 - x) + b * b))
    at_pole = 0.5 * (_log_length(1 + x, b) - log(abs(b)))  # where `b * b` may underflow
    near = where(x == 1, at_pole, usual), 0.5 * atan2(2 * b, (1 - x) * (1 + x) - b * b)
    far = where(isinf(length), 0, x / length / length), where(b != b, b, copysign(math.pi / 2, b))
    p, q = _chosen(_is_large(a, b, _SWAMPS_ONE), far, near)
    return where(a == 0, a, copysign(p, a)), where((a != a) & ~isinf(b), a, q)


def _turned(formula: Callable[[Output, Output], Parts]) -> Callable[[Output, Output], Parts]:
    """`-i f(iz)`, which takes an odd function from circular to hyperbolic, and back."""

    def turned(a: Output, b: Output) -> Parts:
        x, y = formula(-b, a)
        return y, -x

    return turned


FORMULAS.update(
    {
        trigonometry.Sin: _turned(_sinh),
        trigonometry.Cos: lambda a, b: _cosh(-b, a),
        trigonometry.Tan: _turned(_tanh),
        trigonometry.Asinh: _turned(_asin),
        trigonometry.Atan: _turned(_atanh),
    }
)
