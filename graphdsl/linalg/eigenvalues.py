"""The eigenvalues and eigenvectors of Hermitian matrices."""

from typing import Any, NamedTuple, Self

import numpy as np

from graphdsl.array.builders import build_all
from graphdsl.array.casts import astype
from graphdsl.array.complex_numbers import complex, imag, real
from graphdsl.array.gradient_ops import chain
from graphdsl.array.logic import where
from graphdsl.ir.nodes import Operand, Output
from graphdsl.ir.opdef.fields import Input, result
from graphdsl.ir.opdef.samples import Gen
from graphdsl.ir.scope import Scope
from graphdsl.ir.types.dtypes import COMPLEX, Array, real_of
from graphdsl.ir.types.shapes import TensorType
from graphdsl.ir.types.sizes.dims import Size, product
from graphdsl.linalg import references, samples
from graphdsl.linalg.matrices import (
    Factoring,
    adjoint,
    diagonal_matrix,
    from_lower,
    on_diagonal,
    square_type,
)
from graphdsl.linalg.phases import held_in_phase, phases, turning


class Eigh(Factoring):
    """The rising eigenvalues of each Hermitian matrix, and its eigenvectors as columns.

    It reads only the lower triangle. The largest element of each vector is real and positive.
    """

    x: Input
    values: Output = result()
    vectors: Output = result()

    def infer(self) -> list[TensorType]:
        type_ = square_type(self.x)
        return [TensorType(real_of(type_.dtype), type_.shape[:-1]), type_]

    def reference(self, x: Array) -> list[Array]:
        def decomposed(a: Array) -> list[Array]:
            values, vectors = references.scipy_linalg().eigh(a, driver="evd", check_finite=False)
            return [values, vectors / phases(vectors)]

        size = references.side(x)
        types = (references.real_dtype(x), [size]), (x.dtype, [size, size])
        return references.for_each(decomposed, np.tril(x), *types)

    def flops(self) -> Size:
        return product(9, self.vectors.shape[-1], *self.vectors.shape)

    def vjp(self, scope: Scope, d_values: Output, d_vectors: Output) -> Any:
        vectors = self.vectors
        if vectors.dtype in COMPLEX:
            d_vectors = held_in_phase(vectors, d_vectors, turning(vectors, d_vectors))
        mixing = weighted(adjoint(vectors) @ d_vectors, inverse_gaps(self.values))
        inner = mixing + astype(diagonal_matrix(d_values), vectors.dtype)
        return from_lower(vectors @ inner @ adjoint(vectors))

    @classmethod
    def sample(cls, g: Gen) -> Self:
        return cls(samples.definite(g))


def inverse_gaps(values: Output) -> Output:
    """The matrix of `1 / (values[j] - values[i])`, with zeros on its diagonal."""
    is_own = on_diagonal(values.shape[-1])
    return where(is_own, 0, 1 / where(is_own, 1, values[..., None, :] - values[..., None]))


def weighted(gradient: Output, weights: Output) -> Output:
    """`gradient` times real weights. An infinite one, from a tie, does not spoil a zero."""
    if gradient.dtype not in COMPLEX:
        return chain(gradient, weights)
    return complex(chain(real(gradient), weights), chain(imag(gradient), weights))


class EighResult(NamedTuple):
    """What `eigh` gives."""

    eigenvalues: Output
    eigenvectors: Output


def eigh(x: Operand, /) -> EighResult:
    """The eigenvalues of each Hermitian matrix in rising order, and its eigenvectors as columns.

    Only the lower triangle is read. The largest element of each eigenvector is real and positive.

    >>> with gd.Eager():
    ...     gd.linalg.eigh([[2.0, 1.0], [1.0, 2.0]]).eigenvectors.as_tensor().round(2)
    array([[ 0.71,  0.71], [-0.71,  0.71]], dtype=float32)
    """
    return EighResult(*build_all(Eigh, x))


def eigvalsh(x: Operand, /) -> Output:
    """The eigenvalues of each Hermitian matrix in rising order. Only the lower triangle is read."""
    return eigh(x).eigenvalues
