"""Matrix products."""

from typing import Any, Self

import numpy as np

from graphdsl.array.builders import binary
from graphdsl.array.complex_numbers import conjugated
from graphdsl.array.promotion import wide_call
from graphdsl.array.reshapes import reshape
from graphdsl.ir.nodes import Output
from graphdsl.ir.opdef.batches import Batch
from graphdsl.ir.opdef.constraints import broadcast, expect, same_dtype, same_size
from graphdsl.ir.opdef.fields import Input, result
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.opdef.samples import Gen
from graphdsl.ir.scope import Scope
from graphdsl.ir.types.dtypes import NUMERIC, Array
from graphdsl.ir.types.shapes import TensorType
from graphdsl.ir.types.sizes.dims import Size, product


class MatMul(Op):
    """`x1 @ x2`: multiplies the matrices in the last two axes. Leading axes broadcast.

    Shapes `[..., m, k]` and `[..., k, n]` give `[..., m, n]`. An operand with one axis is a vector,
    and the result then lacks `m` or `n`. Scalars and bools are refused.

    >>> with gd.Graph():
    ...     x = gd.placeholder(gd.float32, ("batch", 5, 3))
    ...     gd.matmul(x, gd.ones((3, 8))).shape, (x @ gd.ones(3)).shape
    ([batch, 5, 8], [batch, 5])
    """

    HAS_WIDE_VJP = False

    x1: Input
    x2: Input
    y: Output = result()

    def infer(self) -> TensorType:
        dtype = same_dtype(NUMERIC, self.x1, self.x2)
        left, right = expect(self.x1, min_rank=1).shape, expect(self.x2, min_rank=1).shape
        same_size((self.x1, -1), (self.x2, -min(2, len(right))), "the inner sizes")
        batch = broadcast(self.x1, self.x2, skip_last=2)
        return TensorType(dtype, [*batch, *left[-2:-1], *right[1:][-1:]])

    def reference(self, x1: Array, x2: Array) -> Array:
        return wide_call(np.matmul, x1, x2)

    def flops(self) -> Size:
        return product(2, self.x1.shape[-1], *self.y.shape)

    def vjp(self, scope: Scope, dy: Output) -> Any:
        x1, x2 = conjugated(self.x1), conjugated(self.x2)
        if len(x2.shape) == 1:
            x2, dy = x2[:, None], dy[..., None]
        if len(x1.shape) == 1:
            x1, dy = x1[None], dy[..., None, :]
        left, rows, errors = dy @ x2.mT, x1, dy
        if len(x2.shape) == 2 < len(x1.shape):  # one matmul for the batch, not one per matrix
            rows, errors = (reshape(z, [product(*z.shape[:-1]), z.shape[-1]]) for z in (x1, dy))
        right = rows.mT @ errors
        return left, right[..., 0] if len(self.x2.shape) == 1 else right

    def vmap(self, batch: Batch) -> Any:
        ranks = len(self.x1.shape), len(self.x2.shape)
        if not batch.varies(self.x2) and ranks[1] <= 2:
            return batch[self.x1] @ batch.aligned(self.x2, 0)
        x1, x2 = (batch.aligned(x, max(*ranks, 2) - (x.rank == 1)) for x in (self.x1, self.x2))
        y = (x1[..., None, :] if ranks[0] == 1 else x1) @ (x2[..., None] if ranks[1] == 1 else x2)
        return reshape(y, [batch.size, *self.y.shape])

    @classmethod
    def sample(cls, g: Gen) -> Self:
        x = g.tensor(NUMERIC, min_rank=1)
        inner = g.alike(x.shape[-1:])
        shape = [*g.broadcastable(x.shape[:-2]), *inner, g.size()]
        return cls(x, g.tensor(x.dtype, g.choice([shape, shape, list(inner)])))


matmul = binary(MatMul, "matmul")
