"""Ranks and pseudo-inverses, for which small singular values count as zero."""

from typing import Any, Self

import numpy as np

from graphdsl.array import reductions
from graphdsl.array.builders import build, build_all
from graphdsl.array.casts import astype
from graphdsl.array.floats import isnan
from graphdsl.array.logic import where
from graphdsl.array.promotion import widened
from graphdsl.array.reshapes import broadcast_to
from graphdsl.ir.nodes import Operand, Output
from graphdsl.ir.opdef.builtin import SizeValue
from graphdsl.ir.opdef.constraints import broadcasts_to, expect
from graphdsl.ir.opdef.fields import Input, OptionalInput, default, result
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.opdef.samples import Gen
from graphdsl.ir.operands import lift
from graphdsl.ir.scope import Scope, scope_for
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.dtypes import FLOAT, Array
from graphdsl.ir.types.shapes import TensorType
from graphdsl.ir.types.sizes.dims import max_size
from graphdsl.linalg import references, samples
from graphdsl.linalg.matrices import Factoring, adjoint, epsilon, shorter_side
from graphdsl.linalg.singular_values import Svd, decomposed, svdvals, values_of


class _Truncating(Factoring, family=True):
    BROADCASTS = False  # `rtol` has no matrix axes

    x: Input
    rtol: OptionalInput = default(None)
    y: Output = result()

    def check(self) -> None:
        shorter_side(self.x)
        if self.rtol is not None:
            expect(self.rtol, FLOAT)
            broadcasts_to(self.rtol, self.x.shape[:-2])

    def is_cut(self, s: Output) -> Output:
        """Which singular values count as zero. NaN does not."""
        if self.rtol is None:
            share = build(SizeValue, max_size(*self.x.shape[-2:]), s.dtype) * epsilon(s.dtype)
        else:
            share = broadcast_to(astype(self.rtol, s.dtype), s.shape[:-1])[..., None]
        return (s <= share * build(reductions.Max, s, -1, True, allow_empty=True)) | (s == 0)

    def is_cut_in(self, x: Array, rtol: Array | None, s: Array) -> Array:
        share = max(references.sides(x)) * epsilon(self.x.dtype) if rtol is None else rtol
        shares = np.broadcast_to(np.asarray(share, s.dtype), s.shape[:-1])[..., None]
        return np.asarray((s <= shares * s[..., :1]) | (s == 0))

    @classmethod
    def sample(cls, g: Gen) -> Self:
        x = samples.rectangular(g)
        if not g.flag():
            return cls(x)
        shape = [g.value_of(size) for size in g.broadcastable(x.shape[:-2], grow=False)]
        # Neither is near the ratio of two of the sample's singular values.
        return cls(x, g.holding(np.full(shape, g.choice([0.45, 0.9]), np.float32)))


class MatrixRank(_Truncating):
    """How many singular values exceed `rtol` times the largest, or -1 if a matrix is not finite."""

    def expand(self, scope: Scope) -> Output:
        s = svdvals(widened(self.x))
        return where(
            reductions.any(isnan(s), axis=-1), -1, reductions.sum(~self.is_cut(s), axis=-1)
        )

    def reference(self, x: Array, rtol: Array | None) -> Array:
        s = values_of(references.wide(x))
        count = (~self.is_cut_in(x, rtol, s)).sum(-1)
        return np.where(np.isnan(s).any(-1), -1, count).astype(np.int32)


class Pinv(_Truncating):
    """The pseudo-inverse of each matrix, without singular values up to `rtol` times the largest."""

    def infer(self) -> TensorType:
        *batch, rows, columns = self.x.shape
        return TensorType(self.x.dtype, [*batch, columns, rows])

    def expand(self, scope: Scope) -> Output:
        u, s, vh = build_all(Svd, widened(self.x))
        is_cut = self.is_cut(s)
        inverses = where(is_cut, 0, 1 / where(is_cut, 1, s))
        return astype(adjoint(u * inverses[..., None, :] @ vh), self.x.dtype)

    def reference(self, x: Array, rtol: Array | None) -> Array:
        u, s, vh = decomposed(references.wide(x))
        inverses = np.where(self.is_cut_in(x, rtol, s), 0, 1 / s)
        return np.asarray((u * inverses[..., None, :] @ vh).conj().mT, x.dtype)

    def vjp(self, scope: Scope, dy: Output) -> Any:
        # This is Golub and Pereyra's formula, which holds at repeated singular values too.
        x, y, yh = self.x, self.y, adjoint(self.y)
        left, right = adjoint(dy) @ y @ yh, yh @ (y @ adjoint(dy))
        found = left - x @ (y @ left) + right - right @ y @ x - yh @ (dy @ yh)
        # It takes the values that were cut to be zero. What they add mixes each with a kept one.
        u, s, vh = build_all(Svd, x)
        is_cut, row = self.is_cut(s), s[..., None, :]
        is_pair = ~is_cut[..., None] & is_cut[..., None, :]
        ratios = where(is_pair, row / where(is_pair, row.mT, 1), 0)
        ratios += ratios.mT
        inner = adjoint(u) @ found @ adjoint(vh)
        mixing = (inner * ratios + adjoint(inner)) * (ratios / (1 - ratios * ratios))
        return found + u @ mixing @ vh, None


def _truncating(op_class: type[Op], x: Operand, rtol: Operand | None) -> Output:
    scope = scope_for([x, rtol])
    x = lift(scope, x, None, op_class.OP_NAME)
    if rtol is not None:
        dtype = dtypes.float64 if dtypes.real_of(x.dtype) is dtypes.float64 else dtypes.float32
        rtol = lift(scope, rtol, dtype, op_class.OP_NAME, is_typed=True)
    return build(op_class, x, rtol)


def matrix_rank(x: Operand, /, *, rtol: Operand | None = None) -> Output:
    """How many singular values of each matrix exceed `rtol` times its largest, as an int32.

    `rtol` is as in `pinv`. A matrix with a NaN or an infinity gives -1.
    """
    return _truncating(MatrixRank, x, rtol)


def pinv(x: Operand, /, *, rtol: Operand | None = None) -> Output:
    """The pseudo-inverse of each matrix. `pinv(a) @ b` is the least-squares solution of least norm.

    Singular values of up to `rtol` times the largest count as zero. `rtol` broadcasts to the batch.
    By default it is the longer side times the epsilon of the dtype, or of float32 for 16 bits.
    """
    return _truncating(Pinv, x, rtol)
