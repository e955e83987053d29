"""Singular value decompositions."""

from typing import Any, NamedTuple, Self

import numpy as np

from graphdsl.array.builders import build, build_all
from graphdsl.array.casts import astype
from graphdsl.array.complex_numbers import complex
from graphdsl.array.joins import concat
from graphdsl.array.logic import where
from graphdsl.array.promotion import widened
from graphdsl.ir.locations import validation_error
from graphdsl.ir.nodes import Operand, Output
from graphdsl.ir.opdef.builtin import SizeValue
from graphdsl.ir.opdef.fields import Input, result
from graphdsl.ir.opdef.samples import Gen
from graphdsl.ir.scope import Scope
from graphdsl.ir.types.dtypes import COMPLEX, Array, bool_, real_of
from graphdsl.ir.types.shapes import TensorType
from graphdsl.ir.types.sizes.dims import Size, product
from graphdsl.linalg import references, samples
from graphdsl.linalg.eigenvalues import inverse_gaps, weighted
from graphdsl.linalg.matrices import (
    Factoring,
    adjoint,
    diagonal_matrix,
    shorter_side,
    with_sides,
)
from graphdsl.linalg.phases import held_in_phase, phases, turning
from graphdsl.linalg.qr_factors import Householder, reflected


def _values_type(x: Output) -> TensorType:
    count = shorter_side(x)
    return TensorType(real_of(x.dtype), [*x.shape[:-2], count])


class _Svd(Factoring, family=True):
    x: Input
    u: Output = result()
    s: Output = result()
    vh: Output = result()

    def types(self, is_full: bool) -> list[TensorType]:
        values = _values_type(self.x)
        *batch, rows, columns = self.x.shape
        left, right = (rows, columns) if is_full else [values.shape[-1]] * 2
        u, vh = (TensorType(self.x.dtype, [*batch, *s]) for s in ((rows, left), (right, columns)))
        return [u, values, vh]

    @classmethod
    def sample(cls, g: Gen) -> Self:
        return cls(samples.rectangular(g))


class Svd(_Svd):
    """Factors each matrix as `(u * s) @ vh`, with as many falling values `s` as its shorter side.

    The largest element of each column of `u` is real and positive.
    """

    def infer(self) -> list[TensorType]:
        return self.types(is_full=False)

    def reference(self, x: Array) -> list[Array]:
        return decomposed(x)

    def flops(self) -> Size:
        return product(14, self.s.shape[-1], *self.x.shape)

    def vjp(self, scope: Scope, du: Output, ds: Output, dvh: Output) -> Any:
        u, s, v, dv = self.u, self.s, adjoint(self.vh), adjoint(dvh)
        row, own = s[..., None, :], diagonal_matrix(ds)
        if u.dtype in COMPLEX:
            turns = turning(v, dv)
            du = held_in_phase(u, du, turning(u, du) + turns)
            own = complex(own, -diagonal_matrix(weighted(turns, 1 / row)[..., 0, :]))
        left, right = adjoint(u) @ du, self.vh @ dv
        # These are s[j] / (s[j]**2 - s[i]**2), without the squares, which may overflow.
        sums = row + row.mT
        weights = inverse_gaps(s) * where(sums == 0, 1, row / where(sums == 0, 1, sums))
        inner = own + weighted(left, weights) - weighted(adjoint(left), weights)
        inner += weighted(adjoint(right), weights.mT) - weighted(right, weights.mT)
        found = (u @ inner + _outside(u, du, left, row)) @ self.vh
        return found + u @ adjoint(_outside(v, dv, right, row))


def _outside(vectors: Output, gradient: Output, inside: Output, values: Output) -> Output:
    """The part of a gradient that moves the vectors out of their span, over their values."""
    rows, count = vectors.shape[-2:]
    has_outside = build(SizeValue, rows - count, bool_)  # or rounding would meet a value of 0
    return weighted(where(has_outside, gradient - vectors @ inside, 0), 1 / values)


def decomposed(x: Array) -> list[Array]:
    """What `Svd` gives."""

    def factors(a: Array) -> list[Array]:
        u, s, vh = references.scipy_linalg().svd(a, full_matrices=False, check_finite=False)
        turns = phases(u)
        return [u / turns, s, vh * turns.mT]

    rows, columns = references.sides(x)
    count = min(rows, columns)
    values = references.real_dtype(x), [count]
    return references.for_each(
        factors, x, (x.dtype, [rows, count]), values, (x.dtype, [count, columns])
    )


class FullSvd(_Svd):
    """`Svd` with `u` and `vh` made square, by the further vectors that a complete `Qr` gives."""

    def infer(self) -> list[TensorType]:
        return self.types(is_full=True)

    def expand(self, scope: Scope) -> list[Output]:
        u, s, vh = build_all(Svd, widened(self.x))
        found = _completed(u), s, adjoint(_completed(adjoint(vh)))
        return [astype(y, type_.dtype) for y, type_ in zip(found, self.infer(), strict=True)]

    def reference(self, x: Array) -> list[Array]:
        def completed(q: Array) -> Array:
            return np.concatenate([q, reflected(q, True)[0][..., q.shape[-1] :]], -1)

        u, s, vh = decomposed(references.wide(x))
        u, vh = completed(u), completed(vh.conj().mT).conj().mT
        return [u.astype(x.dtype), s.astype(references.real_dtype(x)), vh.astype(x.dtype)]


def _completed(vectors: Output) -> Output:
    rows, count = vectors.shape[-2:]
    if rows == count:
        return vectors
    rest = build(Householder, vectors, True)[..., count:]
    return with_sides(concat([vectors, rest], axis=-1), rows, rows)


class Svdvals(Factoring):
    """The singular values of each matrix, in falling order."""

    x: Input
    s: Output = result()

    def infer(self) -> TensorType:
        return _values_type(self.x)

    def reference(self, x: Array) -> Array:
        return values_of(x)

    def flops(self) -> Size:
        return product(4, self.s.shape[-1], *self.x.shape)

    def vjp(self, scope: Scope, ds: Output) -> Any:
        u, _, vh = build_all(Svd, self.x)
        return u * ds[..., None, :] @ vh

    @classmethod
    def sample(cls, g: Gen) -> Self:
        return cls(samples.rectangular(g))


def values_of(x: Array) -> Array:
    """What `Svdvals` gives."""
    type_ = references.real_dtype(x), [min(references.sides(x))]
    return references.for_each(lambda a: [references.scipy_linalg().svdvals(a)], x, type_)[0]


class SVDResult(NamedTuple):
    """The factors that `svd` gives."""

    U: Output
    S: Output
    Vh: Output


def svd(x: Operand, /, *, full_matrices: bool = True) -> SVDResult:
    """Factors each matrix as `U @ diag(S) @ Vh`, with the singular values `S` in falling order.

    For `[..., m, n]`, there are `k = min(m, n)` values. `U` and `Vh` are square, or without
    `full_matrices` they are `[..., m, k]` and `[..., k, n]`. The largest element in each of the
    first `k` columns of `U` is real and positive.
    """
    if not isinstance(full_matrices, bool | np.bool_):
        raise validation_error(f"full_matrices is a bool, not {full_matrices!r}", Svd.OP_NAME)
    return SVDResult(*build_all(FullSvd if full_matrices else Svd, x))


def svdvals(x: Operand, /) -> Output:
    """The singular values of each matrix, in falling order."""
    return build(Svdvals, x)
