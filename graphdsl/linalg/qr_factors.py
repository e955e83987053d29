"""QR factorisations, by Householder's reflections."""

from typing import Any, Literal, NamedTuple, Self

import numpy as np

from graphdsl.array import reductions
from graphdsl.array.builders import build_all
from graphdsl.array.complex_numbers import real
from graphdsl.array.grids import eye, triu
from graphdsl.array.joins import concat
from graphdsl.array.logic import where
from graphdsl.ir.locations import validation_error
from graphdsl.ir.nodes import Operand, Output
from graphdsl.ir.opdef.fields import Input, result
from graphdsl.ir.opdef.samples import Gen
from graphdsl.ir.scope import Scope
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.dtypes import Array
from graphdsl.ir.types.shapes import TensorType
from graphdsl.ir.types.sizes.dims import Size, product
from graphdsl.linalg import references, samples
from graphdsl.linalg.diagonals import diagonal
from graphdsl.linalg.lu_factors import Lu, has_lost_pivot
from graphdsl.linalg.matrices import (
    Factoring,
    adjoint,
    lower_half,
    shorter_side,
    with_sides,
)
from graphdsl.linalg.systems import Solve
from graphdsl.linalg.triangular import solve_triangular


class _Qr(Factoring, family=True):
    x: Input
    complete: bool = False
    q: Output = result()
    r: Output = result()

    def infer(self) -> list[TensorType]:
        count = shorter_side(self.x)
        *batch, rows, columns = self.x.shape
        inner = rows if self.complete else count
        return [TensorType(self.x.dtype, [*batch, *s]) for s in ((rows, inner), (inner, columns))]

    @classmethod
    def sample(cls, g: Gen) -> Self:
        return cls(samples.rectangular(g), g.flag())


class Householder(_Qr):
    """`Qr` with the signs that Householder's reflections give: `r` has a real diagonal."""

    def reference(self, x: Array) -> list[Array]:
        return reflected(x, self.complete)

    def flops(self) -> Size:
        return product(4, self.q.shape[-1], *self.x.shape)

    def vjp(self, scope: Scope, dq: Output, dr: Output) -> Any:
        q, r, count = self.q, self.r, shorter_side(self.x)
        if q.shape[-1] != count:
            (q, rest), (dq, d_rest) = (_cut(each, count) for each in (q, dq))
            dq += _through_completion(q, rest, d_rest)
            r, dr = (with_sides(each[..., :count, :], count, r.shape[-1]) for each in (r, dr))
        if r.shape[-1] == count:
            return _of_tall(q, r, dq, dr)
        # The first columns of a wide matrix decide `q`, and the others are only rotated by it.
        (r, rest), (dr, d_rest) = (_cut(each, count) for each in (r, dr))
        return concat([_of_tall(q, r, dq + q @ rest @ adjoint(d_rest), dr), q @ d_rest], axis=-1)


def _cut(x: Output, count: Size) -> tuple[Output, Output]:
    """The first `count` columns, and the others."""
    rows, columns = x.shape[-2:]
    first, rest = x[..., :count], x[..., count:]
    return with_sides(first, rows, count), with_sides(rest, rows, columns - count)


def _of_tall(q: Output, r: Output, dq: Output, dr: Output) -> Output:
    """The gradient of `q @ r`, for a square `r`."""
    half = lower_half(r @ adjoint(dr) - adjoint(dq) @ q)
    # A matrix of low rank has no gradient, which is no failure if its factors were left unused.
    is_unused = reductions.any(diagonal(r) == 0, axis=-1)[..., None, None]
    for each in (dq, dr):
        is_unused &= reductions.all(each == 0, axis=(-2, -1), keepdims=True)
    r = where(is_unused, eye(r.shape[-1], dtype=r.dtype), r)
    return adjoint(solve_triangular(r, adjoint(dq + q @ (half + adjoint(half))), upper=True))


def _through_completion(q: Output, rest: Output, d_rest: Output) -> Output:
    """The gradient that `q` has through the columns `rest`, which complete it to a square.

    All the reflections together are `I - W @ S @ Wᴴ`, where `W` is `eye - q`, and `S` is the
    inverse of the adjoint of the top square of `W`. So `rest` is a function of `q`.
    """
    (rows, count), extra = q.shape[-2:], rest.shape[-1]
    # Only a rotation within the span of `rest` depends on that function. The span itself does not.
    overlap = adjoint(rest) @ d_rest
    rotation = rest @ (overlap - adjoint(overlap)) * 0.5
    w = eye(rows, count, dtype=q.dtype) - q
    top, below = _cut(adjoint(w), count)
    # Where the top is singular, a reflection was skipped, and the rotation has no derivative.
    is_skipped = has_lost_pivot(build_all(Lu, top)[0])[..., None, None]
    top = where(is_skipped, eye(count, dtype=q.dtype), top)
    (z,) = build_all(Solve, top, -below)
    (y,) = build_all(Solve, top, adjoint(w) @ rotation, True)
    stacked = with_sides(concat([z @ adjoint(y), adjoint(y)], axis=-2), count + extra, count)
    return stacked - rotation @ adjoint(z) - rest @ (adjoint(d_rest) @ q)


def reflected(x: Array, complete: bool) -> list[Array]:
    """What `Householder` gives."""
    rows, columns = references.sides(x)
    inner, mode = (rows, "full") if complete else (min(rows, columns), "economic")
    q, r = references.for_each(
        lambda a: references.scipy_linalg().qr(a, mode=mode, check_finite=False),
        x,
        (x.dtype, [rows, inner]),
        (x.dtype, [inner, columns]),
    )
    if not columns:
        q[...] = np.eye(rows, inner)
    return [q, r]


class Qr(_Qr):
    """Factors each matrix as `q @ r`, where `q` has orthonormal columns and `r` is triangular.

    The diagonal of `r` is real and not negative. With `complete`, `q` is square.
    """

    def expand(self, scope: Scope) -> list[Output]:
        q, r = build_all(Householder, self.x, self.complete)
        on_diagonal = eye(*r.shape[-2:], dtype=dtypes.bool_)
        is_negative = reductions.any(on_diagonal & (real(r) < 0), axis=-1)
        return [where(is_negative[..., None, :], -q, q), where(is_negative[..., None], triu(-r), r)]

    def reference(self, x: Array) -> list[Array]:
        q, r = reflected(x, self.complete)
        is_negative = np.zeros(r.shape[:-1], bool)
        is_negative[..., : r.shape[-1]] = np.linalg.diagonal(references.wide(r)).real < 0
        flipped = np.where(is_negative[..., None], np.triu(-r), r)
        return [np.where(is_negative[..., None, :], -q, q), flipped]


class QRResult(NamedTuple):
    """The factors that `qr` gives."""

    Q: Output
    R: Output


def qr(x: Operand, /, *, mode: Literal["reduced", "complete"] = "reduced") -> QRResult:
    """Factors each matrix as `Q @ R`, with orthonormal columns in `Q` and an upper triangular `R`.

    For `[..., m, n]`, they are `[..., m, k]` and `[..., k, n]`. `k` is `min(m, n)`, or `m` if the
    mode is "complete". The diagonal of `R` is real and not negative.
    """
    if mode not in ("reduced", "complete"):
        raise validation_error(f"mode is 'reduced' or 'complete', not {mode!r}", Qr.OP_NAME)
    return QRResult(*build_all(Qr, x, mode == "complete"))
