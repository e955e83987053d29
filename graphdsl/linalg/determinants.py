"""Determinants, and the adjugates that are their gradients."""

import math
from typing import Any, NamedTuple, Self

import numpy as np

from graphdsl.array import reductions
from graphdsl.array.builders import build, build_all
from graphdsl.array.casts import astype
from graphdsl.array.complex_numbers import complex, conj, conjugated, imag
from graphdsl.array.exponential import exp, log
from graphdsl.array.gradient_ops import chain
from graphdsl.array.grids import eye
from graphdsl.array.logic import where
from graphdsl.array.promotion import widened
from graphdsl.ir.nodes import Operand, Output
from graphdsl.ir.opdef.fields import Input, result
from graphdsl.ir.opdef.samples import Gen
from graphdsl.ir.scope import Scope, current_scope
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
from graphdsl.linalg.scaling import scaled, scaled_array, shifted, shifted_array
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


class _Pivots(NamedTuple):
    """The factors of a determinant: each pivot of `lu`, times 2 to one of `exponents`."""

    lu: Lu
    exponents: Output

    @classmethod
    def of(cls, x: Output) -> Self:
        matrices, rows, columns = scaled(x)
        return cls(Lu.create(current_scope(), matrices), rows + columns)

    def sign_and_log(self) -> tuple[Output, Output]:
        pivots = diagonal(self.lu.factors)
        sizes = abs(pivots)
        sign = reductions.prod(pivots / where(sizes == 0, 1, sizes), axis=-1)
        # The power of two is rounded into the logarithm only where the pivot cannot hold it.
        whole = shifted(sizes, self.exponents)
        apart = log(sizes) + astype(self.exponents, sizes.dtype) * math.log(2)
        logs = where(_is_normal(whole), log(whole), apart)
        return where(sign == 0, 0, where(self.lu.is_odd, -sign, sign)), reductions.sum(
            logs, axis=-1
        )

    def product(self) -> Output:
        pivots = shifted(diagonal(self.lu.factors), self.exponents)
        direct, (sign, logarithm) = reductions.prod(pivots, axis=-1), self.sign_and_log()
        # The product is more exact, but may leave the range on the way to a result within it.
        is_in_range = _is_normal(abs(direct)) & reductions.all(_is_normal(abs(pivots)), axis=-1)
        return where(is_in_range, where(self.lu.is_odd, -direct, direct), sign * exp(logarithm))


def _is_normal(sizes: Output) -> Output:
    return (sizes >= float(np.finfo(sizes.dtype.dtype).tiny)) & (sizes < math.inf)


def _determinant_of(x: Array) -> tuple[Array, Array, Array]:
    """The determinant, its sign and its logarithm, in 64 bits."""
    matrices, rows, columns = scaled_array(references.wide(x))
    factors, _, is_odd = eliminated(matrices)
    pivots = np.linalg.diagonal(factors).astype(np.result_type(factors, np.float64))
    parity, whole = np.where(is_odd, -1, 1), shifted_array(pivots, rows + columns)
    is_normal = (abs(whole) >= np.finfo(np.float64).tiny) & np.isfinite(whole)
    apart = np.log(abs(pivots)) + (rows + columns) * math.log(2)
    logarithm = np.where(is_normal, np.log(abs(whole)), apart).sum(-1)
    sign, direct = parity * np.sign(pivots).prod(-1), parity * whole.prod(-1)
    sign = np.where(sign == 0, 0, sign)
    is_in_range = np.isfinite(direct) & (direct != 0) & is_normal.all(-1)
    return np.where(is_in_range, direct, sign * np.exp(logarithm)), sign, logarithm


class Slogdet(_OfSquare):
    """The sign or phase of each determinant, and the logarithm of its absolute value."""

    sign: Output = result()
    logabsdet: Output = result()

    def infer(self) -> list[TensorType]:
        batch = square_type(self.x).shape[:-2]
        return [TensorType(self.x.dtype, batch), TensorType(real_of(self.x.dtype), batch)]

    def expand(self, scope: Scope) -> list[Output]:
        sign, logarithm = _Pivots.of(self.matrices).sign_and_log()
        return [astype(sign, self.x.dtype), astype(logarithm, real_of(self.x.dtype))]

    def reference(self, x: Array) -> list[Array]:
        _, sign, logarithm = _determinant_of(x)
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
        return astype(_Pivots.of(self.matrices).product(), self.x.dtype)

    def reference(self, x: Array) -> Array:
        return _determinant_of(x)[0].astype(x.dtype)

    def vjp(self, scope: Scope, dy: Output) -> Any:
        return chain(dy[..., None, None], adjoint(build(Adjugate, self.x)))


class Adjugate(_OfSquare):
    """The transposed matrix of cofactors: `det(x) * inv(x)`, and the limit of that if singular."""

    y: Output = result()

    def infer(self) -> TensorType:
        return square_type(self.x)

    def expand(self, scope: Scope) -> Output:
        x = self.matrices
        pivots = _Pivots.of(x)
        determinant = pivots.product()[..., None, None]
        # Elimination is the more exact where it works, if the rows or columns differ in scale.
        is_regular = ~has_lost_pivot(pivots.lu.factors)[..., None, None]
        is_regular &= (determinant != 0) & (abs(determinant) < math.inf)
        regular = determinant * inv(where(is_regular, x, eye(x.shape[-1], dtype=x.dtype)))
        units = _units(x)
        u, s, vh = build_all(Svd, where(is_regular, 0, x / units))
        others = _products_of_others(s)[..., None, :]
        singular = det(u @ vh)[..., None, None] * adjoint(u * others @ vh) / units.mT
        return astype(where(is_regular, regular, singular), self.x.dtype)

    def reference(self, x: Array) -> Array:
        size, finer = references.side(x), np.result_type(references.wide(x), np.float64)
        _, rows, columns = scaled_array(references.wide(x))
        rows, columns = (
            each - each.sum(-1, keepdims=True) / max(size, 1) for each in (rows, columns)
        )
        units = np.exp2(rows[..., None] + columns[..., None, :])
        u, s, vh = decomposed(x.astype(finer) / units)
        others = np.where(np.eye(size, dtype=bool), 1, s[..., None, :]).prod(-1)[..., None, :]
        phase = _determinant_of(u @ vh)[1][..., None, None]
        return np.asarray(phase * (u * others @ vh).conj().mT / units.mT, x.dtype)

    def vjp(self, scope: Scope, dy: Output) -> Any:
        # In the singular vectors' bases the matrix is diagonal, and each element of the adjugate
        # changes by a product of all the values but two.
        units = _units(x := self.matrices)
        u, s, vh = build_all(Svd, x / units)
        is_own = on_diagonal(s.shape[-1])
        pairs = where(is_own, 0, _products_of_others(where(is_own, 1, s[..., None, :])))
        inner = conjugated(det(u @ vh))[..., None, None] * (vh @ (dy / units.mT) @ u)
        own = reductions.sum(pairs * diagonal(inner)[..., None, :], axis=-1)
        return u @ (diagonal_matrix(own) - pairs * inner) @ vh / units


def _units(x: Output) -> Output:
    """A divisor for each element, which evens out the rows and columns and keeps the determinant.

    An SVD is only exact beside its largest element, so it would lose a row in small units.
    """
    rows, columns = (astype(each, real_of(x.dtype)) for each in scaled(x)[1:])
    rows, columns = (
        each - reductions.mean(each, axis=-1, keepdims=True) for each in (rows, columns)
    )
    return 2.0 ** (rows[..., None] + columns[..., None, :])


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
