"""Determinants, and the adjugates that are their gradients."""

import math
from typing import Any, NamedTuple, Self

import numpy as np

from graphdsl.array import reductions
from graphdsl.array.builders import build, build_all
from graphdsl.array.casts import astype
from graphdsl.array.complex_numbers import complex, conj, conjugated, imag
from graphdsl.array.exponential import exp, log
from graphdsl.array.floats import isfinite
from graphdsl.array.gradient_ops import chain
from graphdsl.array.grids import eye
from graphdsl.array.logic import where
from graphdsl.array.promotion import widened
from graphdsl.ir.nodes import Operand, Output
from graphdsl.ir.opdef.fields import Input, result
from graphdsl.ir.opdef.samples import Gen
from graphdsl.ir.scope import Scope
from graphdsl.ir.types.dtypes import COMPLEX, Array, real_of
from graphdsl.ir.types.shapes import TensorType
from graphdsl.linalg import references, samples
from graphdsl.linalg.diagonals import diagonal
from graphdsl.linalg.lu_factors import Lu, eliminated, has_lost_pivot
from graphdsl.linalg.matrices import (
    Factoring,
    adjoint,
    diagonal_matrix,
    on_diagonal,
    square_type,
    with_sides,
)
from graphdsl.linalg.singular_values import Svd, decomposed
from graphdsl.linalg.systems import inv


class _OfSquare(Factoring, family=True):
    x: Input

    @property
    def matrices(self) -> Output:
        """`x` in at least 32 bits, with one size for both sides."""
        rows, columns = self.x.shape[-2:]
        size = columns if isinstance(columns, int) else rows
        return with_sides(widened(self.x), size, size)

    @classmethod
    def sample(cls, g: Gen) -> Self:
        return cls(samples.square(g))


def _sign_and_log(lu: Lu) -> tuple[Output, Output]:
    pivots = diagonal(lu.factors)
    sizes = abs(pivots)
    sign = reductions.prod(pivots / where(sizes == 0, 1, sizes), axis=-1)
    return where(sign == 0, 0, where(lu.is_odd, -sign, sign)), reductions.sum(log(sizes), axis=-1)


def _determinant(lu: Lu) -> Output:
    direct = reductions.prod(diagonal(lu.factors), axis=-1)
    sign, logarithm = _sign_and_log(lu)
    # The product is more exact, but may leave the dtype's range on the way to a result within it.
    is_in_range = isfinite(direct) & (direct != 0)
    return where(is_in_range, where(lu.is_odd, -direct, direct), sign * exp(logarithm))


def _sign_and_log_of(x: Array) -> tuple[Array, Array]:
    factors, _, is_odd = eliminated(references.wide(x))
    pivots = np.linalg.diagonal(factors).astype(np.result_type(factors, np.float64))
    sign = np.where(is_odd, -1, 1) * np.sign(pivots).prod(-1)
    return np.where(sign == 0, 0, sign), np.log(abs(pivots)).sum(-1)


class Slogdet(_OfSquare):
    """The sign or phase of each determinant, and the logarithm of its absolute value."""

    sign: Output = result()
    logabsdet: Output = result()

    def infer(self) -> list[TensorType]:
        batch = square_type(self.x).shape[:-2]
        return [TensorType(self.x.dtype, batch), TensorType(real_of(self.x.dtype), batch)]

    def expand(self, scope: Scope) -> list[Output]:
        sign, logarithm = _sign_and_log(Lu.create(scope, self.matrices))
        return [astype(sign, self.x.dtype), astype(logarithm, real_of(self.x.dtype))]

    def reference(self, x: Array) -> list[Array]:
        sign, logarithm = _sign_and_log_of(x)
        return [sign.astype(x.dtype), logarithm.astype(references.real_dtype(x))]

    def vjp(self, scope: Scope, d_sign: Output, d_log: Output) -> Any:
        x = self.matrices
        if x.dtype in COMPLEX:
            d_log = complex(d_log, imag(conj(self.sign) * d_sign))
        # A singular matrix has no gradient, which is no failure if its result was left unused.
        is_unused = ((self.sign == 0) & (d_log == 0))[..., None, None]
        inverse = inv(where(is_unused, eye(x.shape[-1], dtype=x.dtype), x))
        return chain(d_log[..., None, None], adjoint(inverse))


class Det(_OfSquare):
    """The determinant of each square matrix."""

    y: Output = result()

    def infer(self) -> TensorType:
        return TensorType(self.x.dtype, square_type(self.x).shape[:-2])

    def expand(self, scope: Scope) -> Output:
        return astype(_determinant(Lu.create(scope, self.matrices)), self.x.dtype)

    def reference(self, x: Array) -> Array:
        factors, _, is_odd = eliminated(references.wide(x))
        pivots = np.linalg.diagonal(factors).astype(np.result_type(factors, np.float64))
        direct, (sign, logarithm) = np.where(is_odd, -1, 1) * pivots.prod(-1), _sign_and_log_of(x)
        is_in_range = np.isfinite(direct) & (direct != 0)
        return np.where(is_in_range, direct, sign * np.exp(logarithm)).astype(x.dtype)

    def vjp(self, scope: Scope, dy: Output) -> Any:
        return chain(dy[..., None, None], adjoint(build(Adjugate, self.x)))


class Adjugate(_OfSquare):
    """The transposed matrix of cofactors: `det(x) * inv(x)`, and the limit of that if singular."""

    y: Output = result()

    def infer(self) -> TensorType:
        return square_type(self.x)

    def expand(self, scope: Scope) -> Output:
        x = self.matrices
        lu = Lu.create(scope, x)
        determinant = _determinant(lu)[..., None, None]
        # Elimination is the more exact where it works, if the rows or columns differ in scale.
        is_regular = ~has_lost_pivot(lu.factors)[..., None, None]
        is_regular &= (determinant != 0) & (abs(determinant) < math.inf)
        regular = determinant * inv(where(is_regular, x, eye(x.shape[-1], dtype=x.dtype)))
        u, s, vh = build_all(Svd, where(is_regular, 0, x))
        others = _products_of_others(s)[..., None, :]
        singular = det(u @ vh)[..., None, None] * adjoint(u * others @ vh)
        return astype(where(is_regular, regular, singular), self.x.dtype)

    def reference(self, x: Array) -> Array:
        size, finer = references.side(x), np.result_type(references.wide(x), np.float64)
        u, s, vh = decomposed(x.astype(finer))
        others = np.where(np.eye(size, dtype=bool), 1, s[..., None, :]).prod(-1)[..., None, :]
        phase = _sign_and_log_of(u @ vh)[0][..., None, None]
        return np.asarray(phase * (u * others @ vh).conj().mT, x.dtype)

    def vjp(self, scope: Scope, dy: Output) -> Any:
        # In the singular vectors' bases the matrix is diagonal, and each element of the adjugate
        # changes by a product of all the values but two.
        u, s, vh = build_all(Svd, self.matrices)
        is_own = on_diagonal(s.shape[-1])
        pairs = where(is_own, 0, _products_of_others(where(is_own, 1, s[..., None, :])))
        inner = conjugated(det(u @ vh))[..., None, None] * (vh @ dy @ u)
        own = reductions.sum(pairs * diagonal(inner)[..., None, :], axis=-1)
        return u @ (diagonal_matrix(own) - pairs * inner) @ vh


def _products_of_others(x: Output) -> Output:
    """For each element, none negative, the product of the others on the last axis.

    It adds logarithms, since a running product of sorted values soon overflows.
    """
    is_zero = x == 0
    logs, zeros = log(where(is_zero, 1, x)), where(is_zero, 1, 0)
    logs, zeros = (reductions.sum(each, axis=-1, keepdims=True) - each for each in (logs, zeros))
    return where(zeros > 0, 0, exp(logs))


class SlogdetResult(NamedTuple):
    """What `slogdet` gives."""

    sign: Output
    logabsdet: Output


def det(x: Operand, /) -> Output:
    """The determinant of each square matrix. That of an empty one is 1."""
    return build(Det, x)


def slogdet(x: Operand, /) -> SlogdetResult:
    """The sign of each determinant and the logarithm of its absolute value, which do not overflow.

    The sign of a complex one is its phase. A determinant of zero gives 0 and `-inf`.
    """
    return SlogdetResult(*build_all(Slogdet, x))
