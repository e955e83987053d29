"""Diagonals, triangles and coordinate grids."""

from collections.abc import Sequence
from typing import ClassVar, Literal, Self

import numpy as np

from graphdsl.array.array_api import Device, scope_on
from graphdsl.array.builders import build, build_all
from graphdsl.array.casts import astype
from graphdsl.array.logic import where
from graphdsl.array.ranges import arange
from graphdsl.array.reshapes import broadcast_to, reshape
from graphdsl.ir.nodes import Operand, Output
from graphdsl.ir.opdef.constraints import Fault, check_dtype, expect, not_negative
from graphdsl.ir.opdef.fields import DTypeAttr, Input, SideInputs, SizeAttr, default, result
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.opdef.samples import Gen
from graphdsl.ir.scope import Scope
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.dtypes import DATA, NUMERIC_OR_BOOL, Array, DTypeLike
from graphdsl.ir.types.shapes import SizeLike, TensorType
from graphdsl.ir.types.sizes.dims import Size, max_size, min_size


def _past_diagonal(rows: Size, columns: Size, k: Size) -> Output:
    """How far each element is above the `k`th diagonal."""
    return arange(columns) - arange(rows)[:, None] - min_size(max_size(k, -rows), columns)


class Eye(Op):
    """A matrix with ones on its `k`th diagonal above the main one, and zeros elsewhere."""

    rows: SizeAttr
    columns: SizeAttr
    k: SizeAttr = default(0)
    dtype: DTypeAttr = default(dtypes.float32)
    y: Output = result()

    def infer(self) -> TensorType:
        not_negative([self.rows, self.columns])
        check_dtype(self.dtype, NUMERIC_OR_BOOL)
        return TensorType(self.dtype, [self.rows, self.columns])

    def expand(self, scope: Scope) -> Output:
        return astype(_past_diagonal(self.rows, self.columns, self.k) == 0, self.dtype)

    def reference(self) -> Array:
        return np.eye(int(self.rows), int(self.columns), int(self.k), self.dtype.dtype)

    @classmethod
    def sample(cls, g: Gen) -> Self:
        return cls(g.size(), g.size(), g.size(0, 4) - 2, g.dtype(NUMERIC_OR_BOOL))


class _Triangle(Op, family=True):
    LOWER: ClassVar[bool]

    x: Input
    k: SizeAttr = default(0)
    y: Output = result()

    def infer(self) -> TensorType:
        return expect(self.x, NUMERIC_OR_BOOL, min_rank=2)

    def expand(self, scope: Scope) -> Output:
        offsets = _past_diagonal(self.x.shape[-2], self.x.shape[-1], self.k)
        return where(offsets <= 0 if self.LOWER else offsets >= 0, self.x, False)

    def reference(self, x: Array) -> Array:
        k = max(-x.size, min(int(self.k), x.size))
        return (np.tril if self.LOWER else np.triu)(x.mT.mT, k)  # .mT refuses a vector

    @classmethod
    def sample(cls, g: Gen) -> Self:
        return cls(g.tensor(NUMERIC_OR_BOOL, min_rank=2), g.size(0, 4) - 2)


class Tril(_Triangle):
    """Zeroes the elements above diagonal `k` of the last two axes. Positive `k` is higher up."""

    LOWER = True


class Triu(_Triangle):
    """Zeroes the elements below diagonal `k` of the last two axes. Positive `k` is higher up."""

    LOWER = False


class Meshgrid(Op):
    """Broadcasts each vector in `arrays` along its own axis of the grid that they span.

    With "ij" indexing, vector `i` varies along axis `i`. With "xy", the first two axes are swapped.
    """

    arrays: SideInputs
    indexing: Literal["xy", "ij"] = "xy"
    grids: tuple[Output, ...] = result()

    def expand(self, scope: Scope) -> list[Output]:
        axes = list(range(len(self.arrays)))
        if self.indexing == "xy":
            axes[:2] = axes[:2][::-1]
        for x in self.arrays:
            if len(x.shape) != 1:
                raise Fault(f"{x.op.name} must have 1 axis, but it is {x.type}")
        shape = [self.arrays[axis].shape[0] for axis in axes]
        return [
            broadcast_to(reshape(x, [*x.shape, *[1] * (len(axes) - 1 - axis)]), shape)
            for x, axis in zip(self.arrays, axes, strict=True)
        ]

    def reference(self, arrays: Sequence[Array]) -> Sequence[Array]:
        if any(x.ndim != 1 for x in arrays):
            raise ValueError("NumPy would flatten it")
        return np.meshgrid(*arrays, indexing=self.indexing)

    @classmethod
    def sample(cls, g: Gen) -> Self:
        arrays = [g.tensor(DATA, [g.size()]) for _ in range(g.integer(1, 3))]
        return cls(arrays, "ij" if g.flag() else "xy")


def eye(
    n_rows: SizeLike,
    n_cols: SizeLike | None = None,
    /,
    *,
    k: SizeLike = 0,
    dtype: DTypeLike | None = None,
    device: Device | None = None,
) -> Output:
    """A matrix of zeros with ones on diagonal `k`, float32 by default.

    `n_cols` defaults to `n_rows`. Diagonal 0 is the main one, a positive `k` is above it and a
    negative `k` below it.
    """
    columns = n_rows if n_cols is None else n_cols
    chosen = dtypes.float32 if dtype is None else dtype
    exact = np.array([0.0, 1.0]) if dtype is None else None
    return scope_on(device).add(Eye(n_rows, columns, k, chosen), exact).outputs[0]


def tril(x: Operand, /, *, k: SizeLike = 0) -> Output:
    """The lower triangle of each matrix in the last two axes of `x`, with zeros above diagonal `k`.

    Diagonal 0 is the main one, a positive `k` is above it and a negative `k` below it.
    """
    return build(Tril, x, k)


def triu(x: Operand, /, *, k: SizeLike = 0) -> Output:
    """The upper triangle of each matrix in the last two axes of `x`, with zeros below diagonal `k`.

    Diagonal 0 is the main one, a positive `k` is above it and a negative `k` below it.
    """
    return build(Triu, x, k)


def meshgrid(*arrays: Operand, indexing: Literal["xy", "ij"] = "xy") -> list[Output]:
    """A list of coordinate grids of one shape, one for each of the given vectors, in its dtype.

    For vectors of lengths m, n, p, the shape is `[m, n, p]` with `indexing="ij"`. The default,
    "xy", swaps the first two axes to give `[n, m, p]`.
    """
    return list(build_all(Meshgrid, arrays, indexing)) if arrays else []
