"""A matrix product that leaves some of its terms out."""

from typing import Any, Self

import numpy as np

from graphdsl.array.arithmetic import sign
from graphdsl.array.builders import build
from graphdsl.array.casts import astype
from graphdsl.array.floats import isfinite, isinf
from graphdsl.array.logic import where
from graphdsl.array.promotion import widened
from graphdsl.array.reshapes import broadcast_to
from graphdsl.ir.nodes import Output
from graphdsl.ir.opdef.batches import Batch
from graphdsl.ir.opdef.constraints import broadcast, broadcasts_to, expect, same_dtype, same_size
from graphdsl.ir.opdef.fields import Input, SideInput, result
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.opdef.samples import Gen
from graphdsl.ir.scope import Scope
from graphdsl.ir.types.dtypes import BOOL, FLOAT, Array
from graphdsl.ir.types.shapes import TensorType
from graphdsl.ir.types.sizes.dims import Size, product


class MaskedMatMul(Op):
    """`x1 @ x2` for floats, leaving out the terms whose element of `x1` has a false `mask`.

    Unlike a zero in `x1`, the mask also keeps out a NaN or an infinity in `x2`.
    """

    x1: Input
    x2: Input
    mask: SideInput
    y: Output = result()

    def infer(self) -> TensorType:
        left, right = (expect(x, min_rank=2).shape for x in (self.x1, self.x2))
        same_size((self.x1, -1), (self.x2, -2), "the inner sizes")
        expect(self.mask, BOOL)
        broadcasts_to(self.mask, left, like=self.x1)
        batch = broadcast(self.x1, self.x2, skip_last=2)
        return TensorType(same_dtype(FLOAT, self.x1, self.x2), [*batch, left[-2], right[-1]])

    def expand(self, scope: Scope) -> Output:
        """One matmul sums the finite terms, one counts the others, and one adds their signs."""
        x1, x2 = where(self.mask, widened(self.x1), 0), widened(self.x2)
        infinities = where(isinf(x2), sign(x2), 0)
        finite = x1 @ where(isfinite(x2), x2, infinities)
        count = astype(broadcast_to(self.mask, x1.shape), x1.dtype) @ astype(
            ~isfinite(x2), x1.dtype
        )
        signs = sign(x1) @ infinities
        rest = where(abs(signs) == count, signs * np.inf, np.nan)
        return astype(where(count == 0, finite, finite + rest), self.x1.dtype)

    def reference(self, x1: Array, x2: Array, mask: Array) -> Array:
        if x1.mT.shape[-2] != x2.mT.shape[-1]:  # .mT refuses a vector
            raise ValueError("the inner sizes differ")
        return masked_product(x1, x2, np.broadcast_to(mask, x1.shape)).astype(x1.dtype)

    def flops(self) -> Size:
        return product(2, self.x1.shape[-1], *self.y.shape)

    def vjp(self, scope: Scope, dy: Output) -> Any:
        mask = broadcast_to(self.mask, self.x1.shape)
        return where(mask, dy @ self.x2.mT, 0), masked_matmul(self.x1.mT, dy, mask.mT), None

    def vmap(self, batch: Batch) -> Any:
        rank = max(len(self.x1.shape), len(self.x2.shape))
        x1, x2, mask = (batch.aligned(x, rank) for x in self.op.inputs)
        if batch.varies(self.mask):  # it must broadcast to x1
            x1 = broadcast_to(x1, [batch.size, *[1] * (rank - len(self.x1.shape)), *self.x1.shape])
        return masked_matmul(x1, x2, mask)

    @classmethod
    def sample(cls, g: Gen) -> Self:
        x1 = g.tensor(FLOAT, min_rank=2, max_rank=3)
        shape = [*g.broadcastable(x1.shape[:-2]), *g.alike(x1.shape[-1:]), g.size()]
        mask = g.tensor(BOOL, g.broadcastable(x1.shape, grow=False))
        return cls(x1, g.tensor(x1.dtype, shape), mask)


def masked_matmul(x1: Output, x2: Output, mask: Output) -> Output:
    return build(MaskedMatMul, x1, x2, mask)


def masked_product(x1: Array, x2: Array, mask: Array) -> Array:
    """The masked matmul in NumPy's float64. Rows of `x2` that are not finite are added singly."""
    x1, x2 = np.where(mask, x1.astype(np.float64), 0), x2.astype(np.float64)
    is_plain = np.isfinite(x2).all(axis=(*range(x2.ndim - 2), -1))
    total = x1[..., is_plain] @ x2[..., is_plain, :]
    for k in np.flatnonzero(~is_plain):
        total += np.where(mask[..., k, None], x1[..., k, None] * x2[..., None, k, :], 0)
    return np.asarray(total)
