"""Elementwise arithmetic. Integers wrap around, as NumPy's do."""

import operator
from typing import Any, Self

import numpy as np

from graphdsl.array.builders import binary, build, common_or_none, unary
from graphdsl.array.casts import astype
from graphdsl.array.complex_numbers import conj, real
from graphdsl.array.families import Binary, InexactUnary, Unary
from graphdsl.array.logic import where
from graphdsl.array.promotion import wide_call, widened
from graphdsl.array.rounding import round
from graphdsl.ir.nodes import Operand, Output
from graphdsl.ir.opdef.builtin import Const
from graphdsl.ir.opdef.constraints import ValueFault, broadcast, same_dtype
from graphdsl.ir.opdef.fields import Input, OptionalInput, default, result
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.opdef.samples import Gen
from graphdsl.ir.scope import Scope
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.conversion import as_parts, from_parts
from graphdsl.ir.types.dtypes import (
    COMPLEX,
    INEXACT,
    INTEGER,
    NUMBER,
    NUMBER_OR_BOOL,
    NUMERIC,
    Array,
)
from graphdsl.ir.types.shapes import TensorType
from graphdsl.ir.types.sizes.dims import Size, max_size, min_size, to_poly, unequal

NEGATIVE_POWER = "an integer cannot be raised to a negative power, such as {}"


def _quotient(top: Size, bottom: Size) -> Size | None:
    """`top // bottom` as tensors compute it, which is 0 where a size in the divisor is 0."""
    if unequal(bottom, 0) is True:
        return top // bottom
    if (bottom >= 0) is not True or bottom == 0:
        return None
    whole = top // bottom
    if any(each.kind == "floor" and not each.divisor for each in to_poly(whole).atoms):
        whole = top // max_size(bottom, 1)  # the divisor has not cancelled out
    return whole * min_size(bottom, 1)


def _remainder(top: Size, bottom: Size) -> Size | None:
    if unequal(bottom, 0) is True:
        return top % bottom
    return top % max_size(bottom, 1) if (bottom >= 0) is True else None


def _truncated_quotient(top: Size, bottom: Size) -> Size | None:
    return _quotient(top, bottom) if (top >= 0) is True and (bottom >= 0) is True else None


class Add(Binary):
    """`x1 + x2` for numbers, elementwise with broadcasting. Integers wrap around on overflow."""

    IS_COMMUTATIVE = True
    SIZES = operator.add
    ACCEPTS = NUMERIC
    NUMPY = np.add

    def slopes(self) -> Any:
        return 1, 1


class Subtract(Binary):
    """`x1 - x2` for numbers, elementwise with broadcasting. Integers wrap around on overflow."""

    SIZES = operator.sub
    ACCEPTS = NUMERIC
    NUMPY = np.subtract

    def slopes(self) -> Any:
        return 1, -1


class Multiply(Binary):
    """`x1 * x2` for numbers, elementwise with broadcasting. Integers wrap around on overflow."""

    IS_COMMUTATIVE = True
    SIZES = operator.mul
    ACCEPTS = NUMERIC
    NUMPY = np.multiply

    def slopes(self) -> Any:
        return self.x2, self.x1


class Divide(Binary):
    """`x1 / x2` for floats or complex numbers, elementwise with broadcasting.

    Dividing by zero gives an infinity, or NaN for 0 / 0. Integers are refused: use `floor_divide`,
    or cast them first.
    """

    ACCEPTS = INEXACT
    NUMPY = np.divide

    def slopes(self) -> Any:
        return 1 / self.x2, -self.y / self.x2


class TruncateDivide(Binary):
    """`x1 / x2` for integers, rounded towards zero, with broadcasting. Dividing by zero gives 0."""

    SIZES = _truncated_quotient
    ACCEPTS = INTEGER

    def reference(self, x1: Array, x2: Array) -> Array:
        return np.asarray((x1 - np.fmod(x1, x2)) // x2)


class TruncateRemainder(Binary):
    """The remainder of `x1 / x2` that has the sign of `x1`, elementwise with broadcasting.

    Dividing by zero gives 0 for integers and NaN for floats.
    """

    NUMPY = np.fmod

    def slopes(self) -> Any:
        return 1, round((self.y - self.x1) / self.x2)


def _rounds_up(remainder: Output, divisor: Output) -> Output:
    """True where the quotient rounded towards zero is one above the quotient rounded down."""
    return (remainder != 0) & ((remainder < 0) != (divisor < 0))


class FloorDivide(Binary):
    """`x1 // x2`: the quotient rounded down, elementwise with broadcasting.

    It takes integers or floats and keeps their dtype. An integer divided by zero gives 0.
    """

    SIZES = _quotient

    def expand(self, scope: Scope) -> Output:
        x, y = widened(self.x1), widened(self.x2)
        left = TruncateRemainder.create(scope, x, y).y
        excess = astype(_rounds_up(left, y), x.dtype)
        if x.dtype in INTEGER:
            return TruncateDivide.create(scope, x, y).y - excess
        # floor(x / y) would be one too high where the quotient rounds up to a whole number.
        whole = round((x - left) / y) - excess
        signed_zero = x / y * 0
        return astype(where(y == 0, x / y, where(whole == 0, signed_zero, whole)), self.x1.dtype)

    def reference(self, x1: Array, x2: Array) -> Array:
        return wide_call(np.floor_divide, x1, x2)

    def slopes(self) -> Any:
        return None, None


class Remainder(Binary):
    """`x1 % x2`: the remainder that has the sign of `x2`, elementwise with broadcasting.

    Dividing by zero gives 0 for integers and NaN for floats.
    """

    SIZES = _remainder

    def expand(self, scope: Scope) -> Output:
        left = TruncateRemainder.create(scope, self.x1, self.x2).y
        moved = where(_rounds_up(left, self.x2), left + self.x2, left)
        if left.dtype in INTEGER:
            return moved
        return where(left == 0, where(self.x2 < 0, -abs(left), abs(left)), moved)

    def reference(self, x1: Array, x2: Array) -> Array:
        return wide_call(np.remainder, x1, x2)

    def slopes(self) -> Any:
        return 1, -floor_divide(self.x1, self.x2)


class Pow(Binary):
    """`x1 ** x2` for numbers, elementwise with broadcasting.

    An integer to a negative power raises InvalidArgumentError in the run. A negative float to a
    fractional power gives NaN.
    """

    ACCEPTS = NUMERIC

    def checks_values(self) -> bool:
        if self.x1.dtype.kind != "int":
            return False
        is_safe = self.x2.op.is_a(Const) and np.all(self.x2.op.attrs["value"] >= 0)
        return not is_safe

    def reference(self, x1: Array, x2: Array) -> Array:
        bases, powers = np.broadcast_arrays(x1, x2)
        if self.x1.dtype in INTEGER and np.any(powers < 0):
            raise ValueFault(NEGATIVE_POWER.format(powers[powers < 0].max()))
        # Given one exponent for all, NumPy takes short cuts that differ at -inf and -0.0.
        return wide_call(np.power, bases.flatten(), powers.flatten()).reshape(bases.shape)

    def slopes(self) -> Any:
        from graphdsl.array.exponential import log
        from graphdsl.array.gradient_ops import chain  # these are built on this module

        x, power = self.x1, self.x2
        is_bounded = (real(power) if power.dtype in COMPLEX else power) >= 0
        by_power = chain(self.y, log(where((x == 0) & is_bounded, 1, x)))
        return chain(power, x ** (power - 1)), by_power

    @classmethod
    def sample(cls, g: Gen) -> Self:
        x = g.tensor(NUMERIC)
        within = (0, 127) if x.dtype in INTEGER else None
        return cls(x, g.tensor(x.dtype, g.broadcastable(x.shape), within=within))


def _shares(x1: Output, x2: Output) -> tuple[Output, Output]:
    """The derivatives of `maximum(x1, x2)` by each operand: 1 or 0, and 0.5 each at a tie."""
    first = where(x1 == x2, 0.5, astype(x1 > x2, x1.dtype))
    return first, 1 - first


class Maximum(Binary):
    """The larger of `x1` and `x2`, elementwise with broadcasting, or NaN if either is NaN.

    It takes numbers or bools. At a tie, each operand gets half of the gradient.
    """

    IS_COMMUTATIVE = True
    SIZES = max_size
    ACCEPTS = NUMBER_OR_BOOL

    def reference(self, x1: Array, x2: Array) -> Array:
        return wide_call(np.maximum, x1, x2)

    def slopes(self) -> Any:
        return _shares(self.x1, self.x2)


class Minimum(Binary):
    """The smaller of `x1` and `x2`, elementwise with broadcasting, or NaN if either is NaN.

    It takes numbers or bools. At a tie, each operand gets half of the gradient.
    """

    IS_COMMUTATIVE = True
    SIZES = min_size
    ACCEPTS = NUMBER_OR_BOOL

    def reference(self, x1: Array, x2: Array) -> Array:
        return wide_call(np.minimum, x1, x2)

    def slopes(self) -> Any:
        return _shares(self.x2, self.x1)


class Negative(Unary):
    """`-x` for each element of a tensor of numbers. Unsigned integers wrap around."""

    SIZES = operator.neg
    ACCEPTS = NUMERIC
    NUMPY = np.negative

    def slopes(self) -> Any:
        return -1


class Positive(Unary):
    """`+x`: the same values and dtype as `x`, which must hold numbers."""

    ACCEPTS = NUMERIC
    NUMPY = np.positive

    def expand(self, scope: Scope) -> Output:
        return self.x

    def slopes(self) -> Any:
        return 1


class Abs(Unary):
    """The absolute value of each number, in the dtype of `x`, or as a float if that is complex.

    The lowest signed integer has no positive counterpart, and stays as it is. The gradient at 0 is
    0.
    """

    SIZES = operator.abs
    ACCEPTS = NUMERIC
    NUMPY = np.absolute

    def infer(self) -> TensorType:
        return TensorType(dtypes.real_of(super().infer().dtype), self.x.shape)

    def slopes(self) -> Any:
        return sign(self.x)

    def vjp(self, scope: Scope, dy: Output) -> Any:
        from graphdsl.array.gradient_ops import chain  # which is built on this module

        return chain(astype(dy, self.x.dtype), self.slopes())


class Square(Unary):
    """`x * x` for each number, in the dtype of `x`. Integers wrap around on overflow."""

    ACCEPTS = NUMERIC
    NUMPY = np.square

    def expand(self, scope: Scope) -> Output:
        return self.x * self.x

    def slopes(self) -> Any:
        return 2 * self.x


class Reciprocal(InexactUnary):
    """`1 / x` for each float or complex number. Zero gives an infinity."""

    def reference(self, x: Array) -> Array:
        return np.asarray(np.ones_like(x) / x)  # np.reciprocal gives NaN for a complex zero

    def expand(self, scope: Scope) -> Output:
        return 1 / self.x

    def slopes(self) -> Any:
        return -self.y * self.y


class Sign(Unary):
    """-1, 0 or 1 by the sign of each number, in the dtype of `x`. NaN stays NaN.

    For a complex number it is `x / abs(x)`, and 0 at 0.
    """

    ACCEPTS = NUMERIC

    def reference(self, x: Array) -> Array:
        if self.x.dtype not in COMPLEX:
            return np.asarray(np.sign(x))
        # NumPy's own sign ignores a NaN beside an infinity, and is 0 where the length overflows.
        parts = as_parts(x)
        long = np.max(np.abs(parts), axis=-1, keepdims=True)
        scaled = np.where(np.abs(parts) == long, np.sign(parts), parts / long)
        return np.asarray(np.sign(from_parts(scaled, dtypes.as_dtype(x.dtype))))

    def vjp(self, scope: Scope, dy: Output) -> Any:
        from graphdsl.array.gradient_ops import chain  # which is built on this module

        if self.x.dtype not in COMPLEX:
            return super().vjp(scope, dy)
        # It moves only around the unit circle, so only that part of `dy` counts.
        around, length = self.y * 1j, abs(self.x)
        along = chain(real(chain(dy, conj(around))), 1 / where(length == 0, 1, length))
        return chain(astype(along, dy.dtype), around)

    def expand(self, scope: Scope) -> Output:
        x = self.x
        if x.dtype in COMPLEX:
            return self.on_parts()
        return where(x != x, x, astype(x > 0, x.dtype) - astype(x < 0, x.dtype))

    def slopes(self) -> Any:
        return None


class Clip(Op):
    """Limits each number to the range from `min` to `max`, which broadcast with `x`.

    A bound of None leaves that side open. Where `min` is above `max`, the result is `max`.
    """

    BROADCASTS = True

    x: Input
    min: OptionalInput = default(None)
    max: OptionalInput = default(None)
    y: Output = result()

    def infer(self) -> TensorType:
        return TensorType(same_dtype(NUMBER, *self.op.inputs), broadcast(*self.op.inputs))

    def expand(self, scope: Scope) -> Output:
        raised = self.x if self.min is None else maximum(self.x, self.min)
        return raised if self.max is None else minimum(raised, self.max)

    def reference(self, x: Array, low: Array | None, high: Array | None) -> Array:
        raised = x if low is None else wide_call(np.maximum, x, low)
        return raised if high is None else wide_call(np.minimum, raised, high)

    @classmethod
    def sample(cls, g: Gen) -> Self:
        x = g.tensor(NUMBER)
        shapes = g.broadcastable(x.shape), g.broadcastable(x.shape, grow=False)
        return cls(x, *(g.tensor(x.dtype, shape) if g.flag() else None for shape in shapes))


class Sqrt(InexactUnary):
    """The square root of each float or complex number. A negative float gives NaN."""

    NUMPY = np.sqrt

    def slopes(self) -> Any:
        return 0.5 / (self.y + 0.0)  # the root of -0.0 is -0.0


add = binary(Add, "add")
subtract = binary(Subtract, "subtract")
multiply = binary(Multiply, "multiply")
divide = binary(Divide, "divide")
floor_divide = binary(FloorDivide, "floor_divide")
remainder = binary(Remainder, "remainder")
pow = binary(Pow, "pow")
maximum = binary(Maximum, "maximum")
minimum = binary(Minimum, "minimum")
negative = unary(Negative, "negative")
positive = unary(Positive, "positive")
abs = unary(Abs, "abs")
square = unary(Square, "square")
sqrt = unary(Sqrt, "sqrt")
reciprocal = unary(Reciprocal, "reciprocal")
sign = unary(Sign, "sign")


def clip(x: Operand, /, min: Operand | None = None, max: Operand | None = None) -> Output:
    """Limits each number in `x` to the range from `min` to `max`, both included.

    The bounds broadcast with `x`, and None leaves that side open. Where `min` is above `max`, the
    result is `max`. NaN stays NaN.

    >>> with gd.Eager():
    ...     gd.clip([-2, 1, 7], 0, 5).as_tensor()
    array([0, 1, 5], dtype=int32)
    """
    if isinstance(x, Output) and x.dtype in INTEGER:  # a bound past the dtype's range does nothing
        lowest, highest = dtypes.limits(x.dtype)
        min = None if type(min) is int and min < lowest else min
        max = None if type(max) is int and max > highest else max
    return build(Clip, *common_or_none(Clip, x, min, max))
