"""The type rules and the small formulas that the ops on matrices share."""

from collections.abc import Callable

import numpy as np

from graphdsl.array.builders import common
from graphdsl.array.complex_numbers import conjugated
from graphdsl.array.grids import eye, tril
from graphdsl.array.logic import where
from graphdsl.array.sizes import ensure_shape
from graphdsl.ir.nodes import Operand, Output
from graphdsl.ir.opdef.constraints import broadcast, expect, same_dtype, same_size
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.dtypes import INEXACT, DType
from graphdsl.ir.types.shapes import TensorType
from graphdsl.ir.types.sizes.dims import Size, min_size


class Factoring(Op, family=True):
    """An op that may factorise a matrix or solve with one, and so must know its true size."""

    BROADCASTS = True


def square_size(x: Output) -> Size:
    """Requires square matrices of floats or complex numbers, and returns their size."""
    expect(x, INEXACT, min_rank=2)
    return same_size((x, -2), (x, -1), "the numbers of rows and columns")


def square_type(x: Output) -> TensorType:
    size = square_size(x)
    return TensorType(x.dtype, [*x.shape[:-2], size, size])


def shorter_side(x: Output) -> Size:
    """Requires matrices of floats or complex numbers, and returns the lesser of their two sizes."""
    return min_size(*expect(x, INEXACT, min_rank=2).shape[-2:])


def solution_type(a: Output, b: Output) -> TensorType:
    """The type of `x` in `a @ x = b`, where both are matrices."""
    dtype, size = same_dtype(INEXACT, a, b), square_size(a)
    columns = expect(b, min_rank=2).shape[-1]
    rows = same_size((a, -1), (b, -2), "the numbers of rows on the two sides")
    batch = broadcast(a, b, skip_last=2)
    return TensorType(dtype, [*batch, size if isinstance(size, int) else rows, columns])


def with_sides(x: Output, rows: Size, columns: Size) -> Output:
    """`x` with its last sizes written as these equal ones, so that later types stay simple."""
    shape = (*x.shape[:-2], rows, columns)
    return x if tuple(x.shape) == shape else ensure_shape(x, shape)


def solved(
    op_class: type[Op], a: Operand, b: Operand, solve: Callable[[Output, Output], Output]
) -> Output:
    """`solve` of the promoted operands. A `b` with one axis counts as one column."""
    a, b = common(op_class, a, b)
    return solve(a, b[:, None])[..., 0] if b.rank == 1 else solve(a, b)


def epsilon(dtype: DType) -> float:
    """The spacing of floats at 1, in the precision in which this dtype is factorised."""
    return float(np.finfo(dtypes.at_least_32_bits(dtype).dtype).eps)


def least_pivot(dtype: DType) -> float:
    """A pivot that is no more than this share of the terms behind it is only their rounding."""
    return 4 * epsilon(dtype)


def adjoint(x: Output) -> Output:
    return conjugated(x.mT)


def on_diagonal(size: Size) -> Output:
    return eye(size, dtype=dtypes.bool_)


def diagonal_matrix(x: Output) -> Output:
    return where(on_diagonal(x.shape[-1]), x[..., None, :], 0)


def lower_half(x: Output) -> Output:
    """The lower triangle, with its diagonal halved."""
    return where(on_diagonal(x.shape[-1]), x * 0.5, tril(x))


def from_lower(gradient: Output) -> Output:
    """The gradient of a lower triangle, from that of the Hermitian matrix which it stands for."""
    return lower_half(gradient + adjoint(gradient))
