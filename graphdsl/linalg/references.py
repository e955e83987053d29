"""What the references share. They call SciPy's LAPACK, at the precision of their operands.

JAX calls the same routines on a CPU. So the backends agree even where rounding decides, as for the
vectors of a repeated eigenvalue. NumPy's own functions would work in float64.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphdsl.ir.types import dtypes
from graphdsl.ir.types.dtypes import Array


def scipy_linalg() -> Any:
    import scipy.linalg  # it takes longer to import than graphdsl does

    return scipy.linalg


def routine(name: str, x: Array) -> Any:
    """LAPACK's routine for the dtype of `x`."""
    return scipy_linalg().get_lapack_funcs(name, (x,))


def real_dtype(x: Array) -> np.dtype[Any]:
    return dtypes.real_of(dtypes.as_dtype(x.dtype)).dtype


def wide(x: Array) -> Array:
    return x.astype(dtypes.at_least_32_bits(dtypes.as_dtype(x.dtype)).dtype, copy=False)


def sides(x: Array) -> tuple[int, int]:
    rows, columns = x.shape[-2:]
    return rows, columns


def side(x: Array) -> int:
    """The size of square matrices."""
    rows, columns = sides(x)
    if rows != columns:
        raise ValueError("the matrices are not square")
    return rows


def solution_shape(a: Array, b: Array) -> tuple[int, ...]:
    if side(a) != sides(b)[0]:
        raise ValueError("the two sides have different numbers of rows")
    return (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), *sides(b))


def is_finite(x: Array) -> Array:
    """For each matrix, whether it has no NaN or infinity."""
    return np.asarray(np.isfinite(x).all((-2, -1)))


def for_each(
    compute: Callable[[Array], Sequence[Array]], x: Array, *types: tuple[Any, Sequence[int]]
) -> list[Array]:
    """The results of `compute` on each matrix, which have these dtypes and shapes.

    They are NaN for a matrix that is not finite, or on which LAPACK does not converge.
    """
    results = [np.full((*x.shape[:-2], *shape), np.nan, dtype) for dtype, shape in types]
    x = wide(x)
    for place in map(tuple, np.argwhere(is_finite(x)) if x.size else ()):
        try:
            parts = compute(x[place])
        except np.linalg.LinAlgError:
            continue
        for whole, part in zip(results, parts, strict=True):
            whole[place] = part
    return results
