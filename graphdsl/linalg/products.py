"""The outer and cross products of vectors."""

from typing import Self

import numpy as np

from graphdsl.array.builders import build, common
from graphdsl.array.casts import astype
from graphdsl.array.joins import stack
from graphdsl.array.promotion import wide_call, widened
from graphdsl.array.reshapes import moveaxis
from graphdsl.ir.nodes import Operand, Output
from graphdsl.ir.opdef.constraints import axis_of, broadcast_axes, require, same_dtype
from graphdsl.ir.opdef.fields import Input, result
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.opdef.samples import Gen
from graphdsl.ir.scope import Scope
from graphdsl.ir.types.dtypes import NUMERIC, Array
from graphdsl.ir.types.sizes.dims import equal


class Outer(Op):
    """The matrix of the products `x1[i] * x2[j]`, for two vectors."""

    x1: Input
    x2: Input
    y: Output = result()

    def check(self) -> None:
        same_dtype(NUMERIC, self.x1, self.x2)
        for x in (self.x1, self.x2):
            require(len(x.shape) == 1, f"{x.op.name} must have 1 axis, but it is {x.type}")

    def expand(self, scope: Scope) -> Output:
        return self.x1[:, None] * self.x2

    def reference(self, x1: Array, x2: Array) -> Array:
        return np.linalg.outer(x1, x2)

    @classmethod
    def sample(cls, g: Gen) -> Self:
        x1 = g.tensor(NUMERIC, [g.size()], within=(-4, 4))
        return cls(x1, g.tensor(x1.dtype, [g.size()], within=(-4, 4)))


class Cross(Op):
    """The cross products of the vectors of 3 elements along `axis`. The other axes broadcast."""

    x1: Input
    x2: Input
    axis: int = -1
    y: Output = result()

    def check(self) -> None:
        same_dtype(NUMERIC, self.x1, self.x2)
        others = []
        for x in (self.x1, self.x2):
            along = axis_of(x, self.axis)
            reason = f"a cross product needs 3 elements, but {x.op.name} has {x.shape[along]}"
            require(equal(x.shape[along], 3), reason, (x, along))
            others.append([(x, axis) for axis in reversed(range(len(x.shape))) if axis != along])
        for pair in zip(*others, strict=False):
            broadcast_axes(*pair)

    def rank_of_axes(self) -> int | None:
        return self.x1.rank if self.x1.rank == self.x2.rank else None

    def expand(self, scope: Scope) -> Output:
        a, b = (
            [vectors[..., i] for i in range(3)]
            for vectors in (moveaxis(widened(x), self.axis, -1) for x in (self.x1, self.x2))
        )
        parts = [a[i - 2] * b[i - 1] - a[i - 1] * b[i - 2] for i in range(3)]
        return astype(stack(parts, axis=self.axis), self.x1.dtype)

    def reference(self, x1: Array, x2: Array) -> Array:
        return wide_call(np.linalg.cross, x1, x2, axis=self.axis)

    @classmethod
    def sample(cls, g: Gen) -> Self:
        others = g.shape(max_rank=2)
        at = g.integer(0, len(others))
        before, after = others[:at], others[at:]
        x1 = g.tensor(NUMERIC, [*before, g.size_of(3), *after], within=(-4, 4))
        shape = [*g.broadcastable(before), g.size_of(3), *g.alike(after)]
        return cls(x1, g.tensor(x1.dtype, shape, within=(-4, 4)), -1 - len(after))


def outer(x1: Operand, x2: Operand, /) -> Output:
    """The matrix of the products `x1[i] * x2[j]`, for two vectors. Neither is conjugated."""
    x1, x2 = common(Outer, x1, x2)
    return build(Outer, x1, x2)


def cross(x1: Operand, x2: Operand, /, *, axis: int = -1) -> Output:
    """The cross products of the vectors of 3 elements along `axis`. The other axes broadcast."""
    x1, x2 = common(Cross, x1, x2)
    return build(Cross, x1, x2, axis)
