"""Making complex numbers, and taking them apart."""

from typing import Any

import numpy as np

from graphdsl.array.builders import build, common
from graphdsl.array.creation import zeros_like
from graphdsl.array.families import Binary, Unary
from graphdsl.array.promotion import widened
from graphdsl.ir.nodes import Operand, Output
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.operands import lift
from graphdsl.ir.scope import Scope, scope_for
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.dtypes import COMPLEX, Array, Family
from graphdsl.ir.types.shapes import TensorType


class Complex(Binary):
    """The complex numbers with real parts `x1` and imaginary parts `x2`, with broadcasting."""

    ACCEPTS = Family("float32 or float64", dtypes.float32, dtypes.float64)

    def infer(self) -> TensorType:
        parts = super().infer()
        return TensorType(dtypes.complex_of(parts.dtype), parts.shape)

    def reference(self, x1: Array, x2: Array) -> Array:
        y = np.empty(np.broadcast_shapes(x1.shape, x2.shape), np.result_type(x1, np.complex64))
        y.real, y.imag = x1, x2  # `x1 + 1j * x2` would make NaN of an infinity
        return y

    def vjp(self, scope: Scope, dy: Output) -> Any:
        return real(dy), imag(dy)

    def flops(self) -> int:
        return 0


class _Part(Unary, family=True):
    ACCEPTS = COMPLEX

    def infer(self) -> TensorType:
        whole = super().infer()
        return TensorType(dtypes.real_of(whole.dtype), whole.shape)

    def flops(self) -> int:
        return 0


class Real(_Part):
    """The real part of each complex number, as a float."""

    def reference(self, x: Array) -> Array:
        return x.real.copy()

    def vjp(self, scope: Scope, dy: Output) -> Any:
        return complex(dy, 0)


class Imag(_Part):
    """The imaginary part of each complex number, as a float."""

    def reference(self, x: Array) -> Array:
        return x.imag.copy()

    def vjp(self, scope: Scope, dy: Output) -> Any:
        return complex(0, dy)


class Conj(Unary):
    """Each complex number with its imaginary part negated."""

    ACCEPTS = COMPLEX
    NUMPY = np.conjugate

    def expand(self, scope: Scope) -> Output:
        return complex(real(self.x), -imag(self.x))

    def vjp(self, scope: Scope, dy: Output) -> Any:
        return conj(dy)


def complex(real: Operand, imag: Operand, /) -> Output:
    """The complex numbers with these real and imaginary parts, which are floats that broadcast.

    float64 gives complex128, and any other float complex64. Unlike `real + 1j * imag`, it keeps
    infinities and the signs of zeros.

    >>> with gd.Eager():
    ...     gd.complex([1.0, 2.0], 0.5).as_tensor()
    array([1.+0.5j, 2.+0.5j], dtype=complex64)
    """
    if type(real) is int:  # so that `complex(1, 2)` is made of floats
        real = float(real)
    with scope_for([real, imag]).unnamed:
        x1, x2 = map(widened, common(Complex, real, imag))
    return build(Complex, x1, x2)


def _tensor(x: Operand, op_class: type[Op]) -> Output:
    return lift(scope_for([x]), x, None, op_class.OP_NAME)


def real(x: Operand, /) -> Output:
    """The real part of each number: float32 for complex64, and float64 for complex128.

    A real number is its own real part.
    """
    x = _tensor(x, Real)
    return build(Real, x) if x.dtype in COMPLEX else +x


def imag(x: Operand, /) -> Output:
    """The imaginary part of each number: float32 for complex64, and float64 for complex128.

    That of a real number is zero.
    """
    x = _tensor(x, Imag)
    return build(Imag, x) if x.dtype in COMPLEX else zeros_like(x)


def conj(x: Operand, /) -> Output:
    """The complex conjugate of each number. A real number is its own conjugate."""
    x = _tensor(x, Conj)
    return build(Conj, x) if x.dtype in COMPLEX else +x


def conjugated(x: Output) -> Output:
    """`conj`, but with no op for a real `x`. A vjp multiplies by the conjugate of a slope."""
    return conj(x) if x.dtype in COMPLEX else x


def squared_abs(x: Output, unit: Output) -> Output:
    """`(abs(x) / unit) ** 2`, with its second derivative at 0, which `abs` would lose."""
    if x.dtype not in COMPLEX:
        return (ratio := x / unit) * ratio
    return squared_abs(real(x), unit) + squared_abs(imag(x), unit)
