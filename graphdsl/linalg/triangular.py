"""Triangular systems of equations."""

from typing import Any, Self

import numpy as np

from graphdsl.array.builders import build
from graphdsl.array.grids import tril, triu
from graphdsl.ir.nodes import Operand, Output
from graphdsl.ir.opdef.constraints import ValueFault
from graphdsl.ir.opdef.fields import Input, result
from graphdsl.ir.opdef.samples import Gen
from graphdsl.ir.scope import Scope
from graphdsl.ir.types.dtypes import Array
from graphdsl.ir.types.shapes import TensorType
from graphdsl.ir.types.sizes.dims import Size, product
from graphdsl.linalg import references, samples
from graphdsl.linalg.matrices import Factoring, adjoint, solution_type, solved, with_sides

ZERO_ON_DIAGONAL = "the matrix is singular: its triangular form has a zero on the diagonal"


class TriangularSolve(Factoring):
    """Solves `a @ x = b`, where `a` stands for its lower or `upper` triangle.

    With `adjoint`, it solves for the conjugate transpose of that triangle. With `unit_diagonal`,
    the diagonal is taken to be ones. Otherwise a zero on it fails the run. A column of `x` that is
    not finite, or whose triangle is not, is NaN throughout.
    """

    a: Input
    b: Input
    upper: bool = False
    adjoint: bool = False
    unit_diagonal: bool = False
    x: Output = result()

    def infer(self) -> TensorType:
        return solution_type(self.a, self.b)

    def checks_values(self) -> bool:
        return not self.unit_diagonal

    def reference(self, a: Array, b: Array) -> Array:
        return substituted(a, b, self.upper, self.adjoint, self.unit_diagonal).astype(a.dtype)

    def flops(self) -> Size:
        return product(self.x.shape[-2], *self.x.shape)

    def vjp(self, scope: Scope, dx: Output) -> Any:
        db = build(TriangularSolve, self.a, dx, self.upper, not self.adjoint, self.unit_diagonal)
        db = with_sides(db, *self.x.shape[-2:])
        da = -(self.x @ adjoint(db) if self.adjoint else db @ adjoint(self.x))
        skipped = int(self.unit_diagonal)
        return triu(da, k=skipped) if self.upper else tril(da, k=-skipped), db

    @classmethod
    def sample(cls, g: Gen) -> Self:
        a = samples.definite(g)
        return cls(a, samples.right_side(g, a), g.flag(), g.flag(), g.flag())


def substituted(
    a: Array, b: Array, upper: bool, adjoint: bool = False, unit_diagonal: bool = False
) -> Array:
    """What `TriangularSolve` gives, in at least 32 bits."""
    a, b, shape = references.wide(a), references.wide(b), references.solution_shape(a, b)
    triangle = np.triu(a, int(unit_diagonal)) if upper else np.tril(a, -int(unit_diagonal))
    is_finite = references.is_finite(triangle)
    if not unit_diagonal and np.any(np.linalg.diagonal(a) == 0):
        raise ValueFault(ZERO_ON_DIAGONAL)
    x, solve = np.full(shape, np.nan, a.dtype), references.routine("trtrs", a)
    a, b = (np.broadcast_to(each, shape[:-2] + each.shape[-2:]) for each in (a, b))
    for at in map(tuple, np.argwhere(np.broadcast_to(is_finite, shape[:-2])) if x.size else ()):
        x[at], _ = solve(a[at], b[at], lower=not upper, trans=2 * adjoint, unitdiag=unit_diagonal)
    return np.where(np.isfinite(x).all(-2, keepdims=True), x, np.nan)


def solve_triangular(
    x1: Operand,
    x2: Operand,
    /,
    *,
    upper: bool = False,
    adjoint: bool = False,
    unit_diagonal: bool = False,
) -> Output:
    """Solves `x1 @ x = x2`, reading only the lower triangle of `x1`, or the `upper` one.

    With `adjoint`, it solves for the conjugate transpose of that triangle. With `unit_diagonal`,
    the diagonal is taken to be ones. Otherwise a zero on it raises InvalidArgumentError in the run.
    Shapes are as in `solve`.

    >>> with gd.Eager():
    ...     gd.linalg.solve_triangular([[2.0, 0.0], [1.0, 1.0]], [4.0, 5.0]).as_tensor()
    array([2., 3.], dtype=float32)
    """
    options = upper, adjoint, unit_diagonal
    return solved(TriangularSolve, x1, x2, lambda a, b: build(TriangularSolve, a, b, *options))
