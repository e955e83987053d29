"""Well-conditioned operands for the ops' samples, on which two correct backends agree."""

from collections.abc import Sequence

import numpy as np

from graphdsl.ir.nodes import Output
from graphdsl.ir.opdef.samples import Gen
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.dtypes import COMPLEX, INEXACT, Array, DType


def _size(g: Gen) -> int:
    return g.value_of(g.size(0, 4)) or g.choice([2, 3, 0])  # or half of all cases would be empty


def _batch(g: Gen) -> list[int]:
    return [g.value_of(g.size(0, 2)) or g.choice([2, 0]) for _ in range(g.choice([0, 1, 1, 2]))]


def _orthonormal(g: Gen, dtype: DType, shape: Sequence[int]) -> Array:
    drawn = g.array(dtypes.int8, shape)  # which refuses a shape that is too large
    real, imag = np.random.default_rng(g.integer(0, 2**16)).normal(size=(2, *drawn.shape))
    return np.linalg.qr(real + 1j * imag if dtype in COMPLEX else real).Q


def _spectrum(count: int) -> Array:
    return np.linspace(1.5, 0.5, count)


def rectangular(g: Gen, is_square: bool = False) -> Output:
    """Matrices whose singular values are far from 0 and from each other."""
    dtype, batch, rows = g.dtype(INEXACT), _batch(g), _size(g)
    columns = rows if is_square else _size(g)
    count = min(rows, columns)
    left, right = (_orthonormal(g, dtype, [*batch, n, count]) for n in (rows, columns))
    return g.holding((left * _spectrum(count) @ right.mT).astype(dtype.dtype))


def square(g: Gen) -> Output:
    return rectangular(g, is_square=True)


def definite(g: Gen) -> Output:
    """Positive definite matrices. Each of their triangles is well conditioned too."""
    dtype, batch, size = g.dtype(INEXACT), _batch(g), _size(g)
    vectors = _orthonormal(g, dtype, [*batch, size, size])
    return g.holding((vectors * _spectrum(size) @ vectors.conj().mT).astype(dtype.dtype))


def right_side(g: Gen, a: Output) -> Output:
    """A `b` for `a @ x = b`."""
    batch = g.broadcastable(a.shape[:-2], grow=False) if a.shape[:-2] else _batch(g)
    return g.tensor(a.dtype, [*batch, *g.alike(a.shape[-1:]), g.size_of(_size(g))], within=(-2, 2))
