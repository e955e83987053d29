"""Special values of floats, and their bits."""

from typing import Any, Self

import numpy as np

from graphdsl.array.builders import binary, build, unary
from graphdsl.array.casts import astype, bitcast
from graphdsl.array.complex_numbers import imag, real
from graphdsl.array.families import FloatBinary, InexactUnary, Unary
from graphdsl.array.logic import where
from graphdsl.ir.nodes import Operand, Output
from graphdsl.ir.opdef.constraints import ValueFault
from graphdsl.ir.opdef.samples import Gen
from graphdsl.ir.scope import Scope
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.dtypes import COMPLEX, FLOAT, NUMERIC_OR_BOOL, Array


class _Test(Unary, family=True):
    ACCEPTS = NUMERIC_OR_BOOL
    GIVES = dtypes.bool_


class Isnan(_Test):
    """A bool tensor that is true where `x`, or either part of it, is NaN.

    For integers and bools it is all false.
    """

    NUMPY = np.isnan

    def expand(self, scope: Scope) -> Output:
        return self.x != self.x


class Isinf(_Test):
    """A bool tensor that is true where `x`, or either part of it, is inf or -inf.

    For integers and bools it is all false.
    """

    NUMPY = np.isinf

    def expand(self, scope: Scope) -> Output:
        if self.x.dtype in COMPLEX:
            return isinf(real(self.x)) | isinf(imag(self.x))
        return abs(self.x) == np.inf if self.x.dtype in FLOAT else isnan(self.x)


class Isfinite(_Test):
    """A bool tensor that is true where `x` is neither NaN nor infinite, as every integer is."""

    NUMPY = np.isfinite

    def expand(self, scope: Scope) -> Output:
        return ~(isnan(self.x) | isinf(self.x))


def _bits(x: Output) -> Output:
    return bitcast(x, f"int{x.dtype.bits}")


class Signbit(_Test):
    """A bool tensor that is true where the float `x` has its sign bit set, which includes -0.0."""

    ACCEPTS = FLOAT
    NUMPY = np.signbit

    def expand(self, scope: Scope) -> Output:
        return _bits(self.x) < 0


class Copysign(FloatBinary):
    """The magnitude of `x1` with the sign bit of `x2`, for floats, with broadcasting."""

    NUMPY = np.copysign

    def expand(self, scope: Scope) -> Output:
        sign = -(2 ** (self.x1.dtype.bits - 1))
        return bitcast(_bits(self.x1) & ~sign | _bits(self.x2) & sign, self.x1.dtype)

    def slopes(self) -> Any:
        return where(
            self.x1 == 0, 0, 1 - 2 * astype(signbit(self.x1) != signbit(self.x2), self.y.dtype)
        ), None


class Nextafter(FloatBinary):
    """The closest float to `x1` in the direction of `x2`, elementwise with broadcasting.

    It is `x2` where the two are equal, and NaN where either is NaN.
    """

    NUMPY = np.nextafter

    def expand(self, scope: Scope) -> Output:
        # Step on integers ordered as the floats are, since XLA treats a subnormal float as zero.
        sign = -(2 ** (self.x1.dtype.bits - 1))
        start, goal = (where(bits < 0, sign - bits, bits) for bits in map(_bits, self.op.inputs))
        moved = start + astype(goal > start, start.dtype) - astype(goal < start, start.dtype)
        negative = (moved < 0) | ((moved == 0) & (start < 0))
        neighbour = bitcast(where(negative, sign - moved, moved), self.x1.dtype)
        return where(
            isnan(self.x1) | isnan(self.x2), np.nan, where(start == goal, self.x2, neighbour)
        )

    def slopes(self) -> Any:
        return 1, None


class CheckNumerics(InexactUnary):
    """Returns `x`, and fails the run with `message` if `x` holds a NaN or an infinity."""

    message: str = ""

    @property
    def reason(self) -> str:
        return f"{self.message and f'{self.message}: '}the tensor holds a NaN or an infinity"

    def checks_values(self) -> bool:
        return True

    def reference(self, x: Array) -> Array:
        if not np.all(np.isfinite(x)):
            raise ValueFault(self.reason)
        return x

    def slopes(self) -> Any:
        return 1

    @classmethod
    def sample(cls, g: Gen) -> Self:
        return cls(g.tensor(cls.ACCEPTS, within=(-4, 4)))


isnan = unary(Isnan, "isnan")
isinf = unary(Isinf, "isinf")
isfinite = unary(Isfinite, "isfinite")
signbit = unary(Signbit, "signbit")
copysign = binary(Copysign, "copysign")
nextafter = binary(Nextafter, "nextafter")


def check_numerics(x: Operand, message: str = "") -> Output:
    """Returns the float or complex tensor `x`, checked to hold no NaN and no infinity.

    A run that finds one raises InvalidArgumentError, whose text includes `message`. The check is
    made only in runs that need the result, so use the result in place of `x`.
    """
    return build(CheckNumerics, x, message)
