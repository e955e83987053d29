"""Rules for matrix factorisations and triangular systems.

StableHLO has Cholesky's factorisation and triangular solving. Each of the others is a custom call,
which `runtime/xla/factorisations.py` replaces by JAX's code for the platform.
"""

import math
from collections.abc import Sequence

from graphdsl.ir.opdef.op import Op
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.shapes import TensorType
from graphdsl.ir.types.sizes.dims import Dim, Size, max_size, min_size, product
from graphdsl.linalg.cholesky_factors import NOT_DEFINITE, Cholesky
from graphdsl.linalg.eigenvalues import Eigh
from graphdsl.linalg.lu_factors import Lu
from graphdsl.linalg.matrices import least_pivot
from graphdsl.linalg.qr_factors import Householder
from graphdsl.linalg.singular_values import Svd, Svdvals
from graphdsl.linalg.triangular import ZERO_ON_DIAGONAL, TriangularSolve
from graphdsl.lower.bounds import capacity
from graphdsl.lower.builder import Builder
from graphdsl.lower.lowering import Lowering
from graphdsl.lower.padded.storage import NoPaddedFormError
from graphdsl.lower.registry import StableHloLimitError, lowers
from graphdsl.lower.spans import Span
from graphdsl.lower.values import Value

FACTORISATION = "graphdsl.factorisation"
"""The custom call. Its `backend_config` is the name of a primitive."""


def _matrices(b: Builder, x: Value, sides: Sequence[Size]) -> Value:
    """`x` in at least 32 bits, with these last sizes, along which there must be no padding."""
    if any(isinstance(size, Dim) and capacity(size) is not None for size in sides):
        raise NoPaddedFormError("the size of a matrix varies")
    return b.widen(b.conform(x, [*x.shape[:-2], *sides]))


def _is_finite(b: Builder, x: Value, axes: Sequence[int]) -> Value:
    """Whether all the elements along some of the last axes are finite."""
    return b.reduce("and", b.is_finite(x), True, [axis % len(x.shape) for axis in axes])


def _where_batch(b: Builder, condition: Value, x: Value, otherwise: float) -> Value:
    """`x` in each example for which `condition` holds."""
    spread = b.reshape(condition, [*condition.shape, *[1] * (len(x.shape) - len(condition.shape))])
    return b.select(b.broadcast(spread, x.shape), x, b.like(otherwise, x))


def _triangle(b: Builder, x: Value, upper: bool = False) -> Value:
    positions = TensorType(dtypes.int32, x.shape[-2:])
    is_inside = b.compare("LE" if upper else "GE", b.iota(positions, 0), b.iota(positions, 1))
    return b.select(b.broadcast(is_inside, x.shape), x, b.zeros(x.type))


def _diagonal(b: Builder, x: Value) -> Value:
    places = b.iota(TensorType(dtypes.int32, [x.shape[-1], 2]), 0)
    return b.gather(x, places, len(x.shape) - 2, TensorType(x.dtype, x.shape[:-1]))


def _sizes(b: Builder, x: Value) -> Value:
    return b.call("abs", [x], TensorType(dtypes.real_of(x.dtype), x.shape))


def _transposed(b: Builder, x: Value) -> Value:
    rank = len(x.shape)
    return b.transpose(x, [*range(rank - 2), rank - 1, rank - 2])


def _fail_if_finite(b: Lowering, is_bad: Value, x: Value, upper: bool) -> None:
    """Fails if a bad matrix has a finite triangle. It reads the triangles only if some is bad."""

    def any_of(flags: Value) -> Value:
        return b.reduce("or", flags, False, range(len(flags.shape)))

    def is_to_blame() -> list[Value]:
        return [any_of(b.map("and", is_bad, _is_finite(b, _triangle(b, x, upper), [-2, -1])))]

    (has_failed,) = b.branch(any_of(is_bad), is_to_blame, lambda: [b.scalar(False, dtypes.bool_)])
    b.fail_where(has_failed, None, NOT_DEFINITE)


@lowers(Cholesky)
def _cholesky(b: Lowering, op: Cholesky, out: TensorType, x: Value) -> Value:
    x = _matrices(b, x, out.shape[-2:])
    given = _transposed(b, x) if op.upper else x
    (lower,) = b.generic("cholesky", [given], [given.type], "lower = true")
    # A NaN or an infinity anywhere in the triangle reaches the diagonal, as a failure does.
    roots, terms = (_sizes(b, _diagonal(b, each)) for each in (lower, x))
    least = b.map("multiply", terms, least_pivot(x.dtype))
    is_clear = b.compare("GT", b.map("multiply", roots, roots), least)
    is_clear = b.map("and", is_clear, b.compare("LT", roots, math.inf))
    is_good = b.reduce("and", is_clear, True, [len(is_clear.shape) - 1])
    _fail_if_finite(b, b.map("not", is_good), x, op.upper)
    y = _where_batch(b, is_good, _triangle(b, lower), math.nan)
    return b.convert(_transposed(b, y) if op.upper else y, out.dtype)


@lowers(TriangularSolve, even_if_empty=True)
def _triangular_solve(
    b: Lowering, op: TriangularSolve, out: TensorType, a: Value, y: Value
) -> Value:
    if a.type.is_empty:
        return b.zeros(out)
    size, columns = out.shape[-2:]
    a = _matrices(b, a, [size, size])
    if not op.unit_diagonal:
        pivots = _diagonal(b, a)
        b.fail_where(b.compare("EQ", pivots, 0), None, ZERO_ON_DIAGONAL)
    if out.is_empty:
        return b.zeros(out)
    x = _substituted(b, op, a, b.widen(b.conform(y, [*y.shape[:-2], size, columns])), out.shape)
    # What is not finite reaches the row that is found last, but for an infinity on the diagonal.
    last = Span(0 if op.upper != op.adjoint else max_size(size - 1, 0), min_size(size, 1))
    row = b.slice(x, [*(Span(0, n) for n in x.shape[:-2]), last, Span(0, columns)])
    is_good = b.reshape(_is_finite(b, row, [-2]), [*out.shape[:-2], 1, columns])
    x = b.select(b.broadcast(is_good, x.shape), x, b.like(math.nan, x))
    if not op.unit_diagonal:
        x = _where_batch(b, b.broadcast(_is_finite(b, pivots, [-1]), x.shape[:-2]), x, math.nan)
    return b.convert(x, out.dtype)


def _substituted(
    b: Builder, op: TriangularSolve, a: Value, y: Value, shape: Sequence[Size]
) -> Value:
    *batch, size, columns = shape
    rank = len(shape)
    if batch and len(a.shape) == 2:  # one matrix for all is not copied: the batch becomes columns
        rows_first = b.transpose(y, [rank - 2, *range(rank - 2), rank - 1])
        flat = b.reshape(rows_first, [size, product(*batch, columns)])
        x = b.reshape(_substituted(b, op, a, flat, flat.shape), rows_first.shape)
        return b.transpose(x, [*range(1, rank - 1), 0, rank - 1])
    a, y = b.broadcast(a, (*batch, size, size)), b.broadcast(y, tuple(shape))
    # StableHLO's interpreter crashes on the adjoint of a real matrix.
    transpose = "ADJOINT" if a.dtype in dtypes.COMPLEX else "TRANSPOSE"
    properties = (
        f"left_side = true, lower = {str(not op.upper).lower()}, "
        f"transpose_a = #stablehlo<transpose {transpose if op.adjoint else 'NO_TRANSPOSE'}>, "
        f"unit_diagonal = {str(op.unit_diagonal).lower()}"
    )
    return b.generic("triangular_solve", [a, y], [y.type], properties)[0]


def _by_jax(b: Lowering, op: Op, x: Value) -> list[Value]:
    """Factorises each matrix. One that is not finite, on which LAPACK may hang, gives NaN."""
    if b.target.is_pure:
        raise StableHloLimitError(
            "this op needs a factorisation that StableHLO lacks: use gd.to_jax, which has JAX's"
        )
    if b.target.standalone and not x.type.is_static:
        raise StableHloLimitError("JAX writes this factorisation, and is given static sizes only")
    types = [y.type for y in op.op.outputs]
    is_finite = _is_finite(b, x, [-2, -1])
    results = b.generic(
        "custom_call",
        [_where_batch(b, is_finite, x, 0)],
        [TensorType(dtypes.at_least_32_bits(each.dtype), each.shape) for each in types],
        f'call_target_name = "{FACTORISATION}", backend_config = "{op.OP_NAME}"',
    )
    return [
        b.convert(_where_batch(b, is_finite, y, math.nan), type_.dtype)
        if type_.dtype in dtypes.INEXACT
        else y
        for y, type_ in zip(results, types, strict=True)
    ]


@lowers(Lu)
def _lu(b: Lowering, op: Lu, out: TensorType, x: Value) -> list[Value]:
    return _by_jax(b, op, _matrices(b, x, out.shape[-2:]))


@lowers(Eigh)
def _eigh(b: Lowering, op: Eigh, out: TensorType, x: Value) -> list[Value]:
    return _by_jax(b, op, _triangle(b, _matrices(b, x, [out.shape[-1]] * 2)))


@lowers(Householder, Svd, Svdvals)
def _rectangular(b: Lowering, op: Op, out: TensorType, x: Value) -> list[Value]:
    return _by_jax(b, op, _matrices(b, x, x.shape[-2:]))
