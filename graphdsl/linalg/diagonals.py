"""The diagonals of matrices, and their sums."""

from typing import Self

import numpy as np

from graphdsl.array import reductions
from graphdsl.array.builders import build
from graphdsl.array.indexing import Gather
from graphdsl.array.ranges import arange
from graphdsl.ir.nodes import Operand, Output
from graphdsl.ir.opdef.constraints import expect
from graphdsl.ir.opdef.fields import Input, result
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.opdef.samples import Gen
from graphdsl.ir.scope import Scope, scope_for
from graphdsl.ir.types.dtypes import NUMERIC_OR_BOOL, Array, DTypeLike
from graphdsl.ir.types.shapes import TensorType
from graphdsl.ir.types.sizes.dims import max_size, min_size


class Diagonal(Op):
    """The elements `x[..., i, i + offset]` of each matrix."""

    BROADCASTS = True

    x: Input
    offset: int = 0
    y: Output = result()

    def infer(self) -> TensorType:
        *batch, rows, columns = expect(self.x, NUMERIC_OR_BOOL, min_rank=2).shape
        count = min_size(rows - max(-self.offset, 0), columns - max(self.offset, 0))
        return TensorType(self.x.dtype, [*batch, max_size(count, 0)])

    def expand(self, scope: Scope) -> Output:
        steps, starts = arange(self.infer().shape[-1]), (-self.offset, self.offset)
        indices = [
            steps + min_size(start, size) if start > 0 else steps
            for start, size in zip(starts, self.x.shape[-2:], strict=True)
        ]
        return Gather.create(scope, self.x, indices, -2, "clip").y

    def reference(self, x: Array) -> Array:
        return np.linalg.diagonal(x, offset=self.offset)

    @classmethod
    def sample(cls, g: Gen) -> Self:
        return cls(g.tensor(NUMERIC_OR_BOOL, min_rank=2), g.choice([0, 1, -1, 3, -2]))


def diagonal(x: Operand, /, *, offset: int = 0) -> Output:
    """A diagonal of each matrix, along one last axis. A positive `offset` is above the main one."""
    return build(Diagonal, x, offset)


def trace(x: Operand, /, *, offset: int = 0, dtype: DTypeLike | None = None) -> Output:
    """The sum of `diagonal(x, offset=offset)` for each matrix. `dtype` is as in `gd.sum`."""
    with scope_for([x]).unnamed:
        elements = diagonal(x, offset=offset)
    return reductions.sum(elements, axis=-1, dtype=dtype)
