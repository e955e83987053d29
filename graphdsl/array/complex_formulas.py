"""Elementwise functions of complex numbers, as formulas on their real and imaginary parts.

A device computes these, and not StableHLO's complex ops, which leave open what happens at
infinities, at NaNs and on either side of a branch cut. A formula takes the two parts of each
operand, and gives the two parts of the result, or one float.
"""

from collections.abc import Callable
from typing import TypeAlias, TypeVar

from graphdsl.array import arithmetic
from graphdsl.array.complex_numbers import complex, imag, real
from graphdsl.array.logic import where
from graphdsl.array.trigonometry import hypot
from graphdsl.ir.nodes import Output
from graphdsl.ir.opdef.op import Op

Parts: TypeAlias = tuple[Output, Output]
F = TypeVar("F", bound=Callable[..., Parts | Output])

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


@_formula(arithmetic.Abs)
def _abs(a: Output, b: Output) -> Output:
    return hypot(a, b)


@_formula(arithmetic.Sign)
def _sign(a: Output, b: Output) -> Parts:
    """The unit vector, also where a part is infinite or the length overflows."""
    long = arithmetic.maximum(abs(a), abs(b))
    x, y = (where(abs(p) == long, arithmetic.sign(p), p / long) for p in (a, b))
    length = where(long == 0, 1, arithmetic.sqrt(x * x + y * y))
    return x / length, y / length
