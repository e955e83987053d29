"""Square systems of equations, inverses and powers."""

import math
from typing import Any, Self

import numpy as np

from graphdsl.array import reductions
from graphdsl.array.assertions import Assert
from graphdsl.array.builders import build
from graphdsl.array.casts import astype
from graphdsl.array.floats import isfinite
from graphdsl.array.grids import eye
from graphdsl.array.logic import where
from graphdsl.array.promotion import widened
from graphdsl.array.reshapes import broadcast_to
from graphdsl.array.sorting import argsort
from graphdsl.ir.nodes import Operand, Output
from graphdsl.ir.opdef.constraints import ValueFault
from graphdsl.ir.opdef.fields import Input, result
from graphdsl.ir.opdef.samples import Gen
from graphdsl.ir.scope import Scope
from graphdsl.ir.types.dtypes import Array
from graphdsl.ir.types.shapes import TensorType
from graphdsl.linalg import references, samples
from graphdsl.linalg.lu_factors import (
    Lu,
    eliminated,
    has_lost_pivot,
    has_lost_pivot_array,
    in_order,
)
from graphdsl.linalg.matrices import (
    Factoring,
    adjoint,
    solution_type,
    solved,
    square_size,
    square_type,
    with_sides,
)
from graphdsl.linalg.scaling import scaled, scaled_array, shifted, shifted_array
from graphdsl.linalg.triangular import solve_triangular, substituted

_SINGULAR = "the matrix is singular, or is within rounding of one that is"


class Solve(Factoring):
    """Solves `a @ x = b`, or with `adjoint` `aᴴ @ x = b`. A singular matrix fails the run."""

    a: Input
    b: Input
    adjoint: bool = False
    x: Output = result()

    def infer(self) -> TensorType:
        return solution_type(self.a, self.b)

    def expand(self, scope: Scope) -> Output:
        type_ = self.infer()
        size, columns = type_.shape[-2:]
        a, *units = scaled(with_sides(widened(self.a), size, size))
        before, after = reversed(units) if self.adjoint else units
        lu = Lu.create(scope, a)
        Assert.create(scope, ~has_lost_pivot(lu.factors), _SINGULAR)
        x = shifted(with_sides(widened(self.b), size, columns), -before[..., None])
        if self.adjoint:
            x = solve_triangular(lu.factors, x, upper=True, adjoint=True)
            x = solve_triangular(lu.factors, x, adjoint=True, unit_diagonal=True)
            x = in_order(x, argsort(lu.order))
        else:
            x = solve_triangular(lu.factors, in_order(x, lu.order), unit_diagonal=True)
            x = solve_triangular(lu.factors, x, upper=True)
        x = shifted(x, -after[..., None])
        is_finite = reductions.all(isfinite(x), axis=-2, keepdims=True)
        return astype(where(is_finite, x, math.nan), type_.dtype)

    def reference(self, a: Array, b: Array) -> Array:
        return _solution(a, b, self.adjoint).astype(a.dtype)

    def vjp(self, scope: Scope, dx: Output) -> Any:
        db = with_sides(build(Solve, self.a, dx, not self.adjoint), *self.x.shape[-2:])
        return -(self.x @ adjoint(db) if self.adjoint else db @ adjoint(self.x)), db

    @classmethod
    def sample(cls, g: Gen) -> Self:
        a = samples.square(g)
        return cls(a, samples.right_side(g, a), g.flag())


def _solution(a: Array, b: Array, is_adjoint: bool = False) -> Array:
    shape = references.solution_shape(a, b)
    matrices, *units = scaled_array(references.wide(a))
    before, after = reversed(units) if is_adjoint else units
    factors, order, _ = eliminated(matrices)
    if has_lost_pivot_array(factors).any():
        raise ValueFault(_SINGULAR)
    x = shifted_array(references.wide(b), -before[..., None])
    x, order = np.broadcast_to(x, shape), np.broadcast_to(order[..., None], shape)
    if is_adjoint:
        x = substituted(factors, substituted(factors, x, True, True), False, True, True)
        x = np.take_along_axis(x, np.argsort(order, -2), -2)
    else:
        x = substituted(factors, np.take_along_axis(x, order, -2), False, unit_diagonal=True)
        x = substituted(factors, x, True)
    x = shifted_array(x, -after[..., None])
    return np.where(np.isfinite(x).all(-2, keepdims=True), x, np.nan)


def _inverse(x: Array) -> Array:
    return _solution(x, np.eye(references.side(x), dtype=x.dtype))


class Inv(Factoring):
    """The inverse of each square matrix. A singular one fails the run."""

    x: Input
    y: Output = result()

    def infer(self) -> TensorType:
        return square_type(self.x)

    def expand(self, scope: Scope) -> Output:
        return build(Solve, self.x, eye(square_size(self.x), dtype=self.x.dtype))

    def reference(self, x: Array) -> Array:
        return _inverse(x).astype(x.dtype)

    def vjp(self, scope: Scope, dy: Output) -> Any:
        return -(adjoint(self.y) @ dy @ adjoint(self.y))

    @classmethod
    def sample(cls, g: Gen) -> Self:
        return cls(samples.square(g))


class MatrixPower(Factoring):
    """The product of `n` copies of each square matrix, or of `-n` copies of its inverse."""

    x: Input
    n: int
    y: Output = result()

    def infer(self) -> TensorType:
        return square_type(self.x)

    def expand(self, scope: Scope) -> Output:
        type_ = self.infer()
        size = type_.shape[-1]
        if self.n == 0:
            return broadcast_to(eye(size, dtype=type_.dtype), type_.shape)
        x = with_sides(widened(self.x), size, size)
        power = base = inv(x) if self.n < 0 else x
        for digit in f"{abs(self.n):b}"[1:]:
            power = power @ power @ base if digit == "1" else power @ power
        return astype(power, type_.dtype)

    def reference(self, x: Array) -> Array:
        base = _inverse(x) if self.n < 0 else references.wide(x)
        return np.linalg.matrix_power(base, abs(self.n)).astype(x.dtype)

    @classmethod
    def sample(cls, g: Gen) -> Self:
        return cls(samples.square(g), g.choice([2, -1, 0, 1, 3, -2, 5]))


def solve(x1: Operand, x2: Operand, /) -> Output:
    """Solves `x1 @ x = x2`. A singular matrix raises InvalidArgumentError in the run.

    `x1` is `[..., n, n]`. `x2` is either one vector, `[n]`, or matrices, `[..., n, k]`, whose
    leading axes broadcast with those of `x1`.

    >>> with gd.Eager():
    ...     gd.linalg.solve([[0.0, 2.0], [4.0, 0.0]], [6.0, 8.0]).as_tensor()
    array([2., 3.], dtype=float32)
    """
    return solved(Solve, x1, x2, lambda a, b: build(Solve, a, b))


def inv(x: Operand, /) -> Output:
    """The inverse of each square matrix. A singular one raises InvalidArgumentError in the run."""
    return build(Inv, x)


def matrix_power(x: Operand, n: int, /) -> Output:
    """Each square matrix to the power `n`. The power 0 is the identity, and -1 is `inv(x)`."""
    return build(MatrixPower, x, n)
