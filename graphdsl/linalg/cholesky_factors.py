"""Positive definite matrices: their Cholesky factors, and solving from those."""

from typing import Any, Self

import numpy as np

from graphdsl.array.builders import build
from graphdsl.array.casts import astype
from graphdsl.array.promotion import widened
from graphdsl.ir.nodes import Operand, Output
from graphdsl.ir.opdef.constraints import ValueFault
from graphdsl.ir.opdef.fields import Input, result
from graphdsl.ir.opdef.samples import Gen
from graphdsl.ir.scope import Scope
from graphdsl.ir.types.dtypes import Array
from graphdsl.ir.types.shapes import TensorType
from graphdsl.ir.types.sizes.dims import Size, product
from graphdsl.linalg import references, samples
from graphdsl.linalg.matrices import (
    Factoring,
    adjoint,
    from_lower,
    least_pivot,
    lower_half,
    solution_type,
    solved,
    square_type,
    with_sides,
)
from graphdsl.linalg.triangular import TriangularSolve, solve_triangular, substituted

NOT_DEFINITE = "the matrix is not positive definite, or is within rounding of one that is not"


class Cholesky(Factoring):
    """The lower triangular `L` with `L @ Lᴴ = x`, or with `upper` its conjugate transpose.

    It reads only that triangle of `x`. A finite matrix that is not positive definite fails the run,
    and one that is not finite gives NaN.
    """

    x: Input
    upper: bool = False
    y: Output = result()

    def infer(self) -> TensorType:
        return square_type(self.x)

    def checks_values(self) -> bool:
        return True

    def reference(self, x: Array) -> Array:
        least, size = least_pivot(self.x.dtype), references.side(x)

        def factor(a: Array) -> list[Array]:
            lower, has_failed = references.routine("potrf", a)(a, lower=True)
            if has_failed or not np.all(abs(lower.diagonal()) ** 2 > least * abs(a.diagonal())):
                raise ValueFault(NOT_DEFINITE)
            return [lower]

        given = np.tril(x.mT if self.upper else x)
        (y,) = references.for_each(factor, given, (x.dtype, [size, size]))
        return y.mT if self.upper else y

    def flops(self) -> Size:
        return product(self.y.shape[-1], *self.y.shape) // 3

    def vjp(self, scope: Scope, dy: Output) -> Any:
        lower, dy = (self.y.mT, dy.mT) if self.upper else (self.y, dy)
        found = lower_half(adjoint(lower) @ dy)
        for _ in range(2):
            found = adjoint(solve_triangular(lower, found, adjoint=True))
        return from_lower(found).mT if self.upper else from_lower(found)

    @classmethod
    def sample(cls, g: Gen) -> Self:
        return cls(samples.definite(g), g.flag())


class CholeskySolve(Factoring):
    """Solves `a @ x = b`, given the lower or `upper` Cholesky factor of `a`."""

    factor: Input
    b: Input
    upper: bool = False
    x: Output = result()

    def infer(self) -> TensorType:
        return solution_type(self.factor, self.b)

    def expand(self, scope: Scope) -> Output:
        size = self.infer().shape[-2]
        factor = with_sides(widened(self.factor), size, size)
        x = with_sides(widened(self.b), size, self.b.shape[-1])
        for is_adjoint in (self.upper, not self.upper):
            x = build(TriangularSolve, factor, x, self.upper, is_adjoint)
        return astype(x, self.b.dtype)

    def reference(self, factor: Array, b: Array) -> Array:
        half = substituted(factor, b, self.upper, self.upper)
        return substituted(factor, half, self.upper, not self.upper).astype(b.dtype)

    @classmethod
    def sample(cls, g: Gen) -> Self:
        factor = samples.definite(g)
        return cls(factor, samples.right_side(g, factor), g.flag())


def cholesky(x: Operand, /, *, upper: bool = False) -> Output:
    """The lower triangular `L` with `L @ Lᴴ = x`, or with `upper` its conjugate transpose.

    Each matrix is taken to be Hermitian, and only that triangle of it is read. One that is not
    positive definite raises InvalidArgumentError in the run.

    >>> with gd.Eager():
    ...     gd.linalg.cholesky([[4.0, 2.0], [2.0, 10.0]]).as_tensor()
    array([[2., 0.], [1., 3.]], dtype=float32)
    """
    return build(Cholesky, x, upper)


def cholesky_solve(factor: Operand, b: Operand, /, *, upper: bool = False) -> Output:
    """Solves `a @ x = b`, given `factor = cholesky(a, upper=upper)`. Shapes are as in `solve`."""
    return solved(CholeskySolve, factor, b, lambda a, b: build(CholeskySolve, a, b, upper))
