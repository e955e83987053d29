"""Gaussian elimination, on which solving and determinants are built."""

from typing import Any, Self

import numpy as np

from graphdsl.array import reductions
from graphdsl.array.grids import tril, triu
from graphdsl.array.indexing import take, take_along_axis
from graphdsl.array.logic import where
from graphdsl.array.sorting import argsort
from graphdsl.ir.nodes import Output
from graphdsl.ir.opdef.fields import Input, result
from graphdsl.ir.opdef.samples import Gen
from graphdsl.ir.scope import Scope
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.dtypes import Array
from graphdsl.ir.types.shapes import TensorType
from graphdsl.ir.types.sizes.dims import Size, product
from graphdsl.linalg import references, samples
from graphdsl.linalg.diagonals import diagonal
from graphdsl.linalg.matrices import Factoring, adjoint, least_pivot, on_diagonal, square_type
from graphdsl.linalg.triangular import solve_triangular


class Lu(Factoring):
    """Factors each square matrix as `x[order] = L @ U`, with the largest pivot in each column.

    `factors` holds `U` in its upper triangle, and below that `L`, whose diagonal is ones. `is_odd`
    is the parity of `order`. A matrix that is not finite gives NaN, and keeps its order.
    """

    x: Input
    factors: Output = result()
    order: Output = result()
    is_odd: Output = result()

    def infer(self) -> list[TensorType]:
        type_ = square_type(self.x)
        order = TensorType(dtypes.int32, type_.shape[:-1])
        return [type_, order, TensorType(dtypes.bool_, type_.shape[:-2])]

    def reference(self, x: Array) -> list[Array]:
        return eliminated(x)

    def flops(self) -> Size:
        return product(2, self.factors.shape[-1], *self.factors.shape) // 3

    def vjp(self, scope: Scope, dy: Output, *_: None) -> Any:
        factors = self.factors
        lower = where(on_diagonal(factors.shape[-1]), 1, tril(factors))
        found = tril(adjoint(lower) @ dy, k=-1) + triu(dy @ adjoint(triu(factors)))
        found = adjoint(solve_triangular(factors, adjoint(found), upper=True))
        found = solve_triangular(factors, found, adjoint=True, unit_diagonal=True)
        return in_order(found, argsort(self.order))

    @classmethod
    def sample(cls, g: Gen) -> Self:
        return cls(samples.square(g))


def eliminated(x: Array) -> list[Array]:
    """What `Lu` gives."""
    size = references.side(x)

    def factored(a: Array) -> list[Array]:
        return list(references.routine("getrf", a)(a)[:2])

    factors, swaps = references.for_each(factored, x, (x.dtype, [size, size]), (float, [size]))
    swaps = np.where(np.isnan(swaps), np.arange(size), swaps).astype(np.int32)
    order = np.broadcast_to(np.arange(size, dtype=np.int32), swaps.shape).copy()
    for row in range(size):
        other, own = swaps[..., row, None], order[..., row, None].copy()
        order[..., row, None] = np.take_along_axis(order, other, -1)
        np.put_along_axis(order, other, own, -1)
    return [factors, order, (swaps != np.arange(size)).sum(-1) % 2 == 1]


def in_order(x: Output, order: Output) -> Output:
    """The rows of each matrix in an order of its own. The two batches broadcast."""
    if order.rank == 1:
        return take(x, order, axis=-2, mode="clip")
    missing = len(order.shape) + 1 - len(x.shape)
    x, order = x[(*[None] * missing, ...)], order[(*[None] * -missing, ..., None)]
    return take_along_axis(x, order, axis=-2, mode="clip")


def has_lost_pivot(factors: Output) -> Output:
    """For each matrix, whether a pivot is within rounding of 0, given what was subtracted from it.

    Unlike a condition number, this does not count it against a matrix that its scales differ.
    """
    sizes = abs(factors)
    terms = reductions.sum(tril(sizes * sizes.mT, k=-1), axis=-1)
    return reductions.any(diagonal(sizes) <= least_pivot(factors.dtype) * terms, axis=-1)


def has_lost_pivot_array(factors: Array) -> Array:
    terms = np.tril(abs(factors) * abs(factors.mT), -1).sum(-1)
    least = least_pivot(dtypes.as_dtype(factors.dtype)) * terms
    return np.asarray(np.any(abs(np.linalg.diagonal(factors)) <= least, axis=-1))
