"""Special values of floats, and their bits."""

from typing import Any, Self

import numpy as np

from graphdsl.array.builders import binary, build, unary
from graphdsl.array.casts import astype, bitcast
from graphdsl.array.families import FloatBinary, FloatUnary, Unary
from graphdsl.array.logic import where
from graphdsl.ir.nodes import Operand, Output
from graphdsl.ir.opdef.constraints import ValueFault
from graphdsl.ir.opdef.samples import Gen
from graphdsl.ir.scope import Scope
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.dtypes import FLOAT, NUMBER_OR_BOOL, Array


class _Test(Unary, family=True):
    ACCEPTS = NUMBER_OR_BOOL
    GIVES = dtypes.bool_


class Isnan(_Test):
    """Whether each element is NaN."""

    NUMPY = np.isnan

    def expand(self, scope: Scope) -> Output:
        return self.x != self.x


class Isinf(_Test):
    """Whether each element is an infinity."""

    NUMPY = np.isinf

    def expand(self, scope: Scope) -> Output:
        return abs(self.x) == np.inf if self.x.dtype in FLOAT else isnan(self.x)


class Isfinite(_Test):
    """Whether each element is neither NaN nor an infinity."""

    NUMPY = np.isfinite

    def expand(self, scope: Scope) -> Output:
        return ~(isnan(self.x) | isinf(self.x))


def _bits(x: Output) -> Output:
    return bitcast(x, f"int{x.dtype.bits}")


class Signbit(_Test):
    """Whether each element has its sign bit set, as -0.0 does."""

    ACCEPTS = FLOAT
    NUMPY = np.signbit

    def expand(self, scope: Scope) -> Output:
        return _bits(self.x) < 0


class Copysign(FloatBinary):
    """The magnitude of `x1` with the sign of `x2`."""

    NUMPY = np.copysign

    def expand(self, scope: Scope) -> Output:
        sign = -(2 ** (self.x1.dtype.bits - 1))
        return bitcast(_bits(self.x1) & ~sign | _bits(self.x2) & sign, self.x1.dtype)

    def slopes(self) -> Any:
        return where(
            self.x1 == 0, 0, 1 - 2 * astype(signbit(self.x1) != signbit(self.x2), self.y.dtype)
        ), None


class Nextafter(FloatBinary):
    """The float next to `x1` in the direction of `x2`."""

    NUMPY = np.nextafter

    def expand(self, scope: Scope) -> Output:
        # On integers that are in the floats' order, since XLA takes a subnormal float for zero.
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


class CheckNumerics(FloatUnary):
    """Gives its input, and fails the run if that holds a NaN or an infinity."""

    message: str = ""

    @property
    def reason(self) -> str:
        return f"{self.message and f'{self.message}: '}the tensor holds a NaN or an infinity"

    def reference(self, x: Array) -> Array:
        if not np.all(np.isfinite(x)):
            raise ValueFault(self.reason)
        return x

    def slopes(self) -> Any:
        return 1

    @classmethod
    def sample(cls, g: Gen) -> Self:
        return cls(g.tensor(FLOAT, within=(-4, 4)))


isnan = unary(Isnan, "isnan")
isinf = unary(Isinf, "isinf")
isfinite = unary(Isfinite, "isfinite")
signbit = unary(Signbit, "signbit")
copysign = binary(Copysign, "copysign")
nextafter = binary(Nextafter, "nextafter")


def check_numerics(x: Operand, message: str = "") -> Output:
    """`x`, unless it holds a NaN or an infinity: then the run raises InvalidArgumentError."""
    return build(CheckNumerics, x, message)
