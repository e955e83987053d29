"""Ordering. NaN sorts above every number, and equal elements keep their order."""

from typing import Any, NamedTuple, Self

import numpy as np

from graphdsl.array.builders import build_all
from graphdsl.array.indexing import take_along_axis
from graphdsl.ir.nodes import Operand, Output
from graphdsl.ir.opdef.batches import Batch, next_axis
from graphdsl.ir.opdef.constraints import axis_of, expect, require
from graphdsl.ir.opdef.fields import Input, SizeAttr, result
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.opdef.samples import Gen
from graphdsl.ir.scope import Scope
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.dtypes import HALF, NUMBER_OR_BOOL, Array
from graphdsl.ir.types.shapes import SizeLike, TensorType


def sort_keys(x: Array) -> Array:
    """`x` in a dtype that NumPy sorts with NaN last, which it does not do for bfloat16."""
    return x.astype(np.float32) if dtypes.as_dtype(x.dtype) in HALF else x


def _sorted(x: Array, axis: int, descending: bool) -> tuple[Array, Array]:
    if descending:
        backwards = np.argsort(np.flip(sort_keys(x), axis), axis, kind="stable")
        order = x.shape[axis] - 1 - np.flip(backwards, axis)
    else:
        order = np.argsort(sort_keys(x), axis, kind="stable")
    return np.take_along_axis(x, order, axis), order.astype(np.int32)


class Sort(Op):
    """Sorts along an axis, giving the values and the int32 position that each came from.

    The sort is stable, and NaN counts as above every number.
    """

    x: Input
    axis: int = -1
    descending: bool = False
    values: Output = result()
    indices: Output = result()

    def infer(self) -> tuple[TensorType, TensorType]:
        axis_of(self.x, self.axis)
        return expect(self.x, NUMBER_OR_BOOL), TensorType(dtypes.int32, self.x.shape)

    def reference(self, x: Array) -> tuple[Array, Array]:
        return _sorted(x, self.axis, self.descending)

    def vjp(self, scope: Scope, dy: Output, _: None) -> Any:
        return take_along_axis(
            dy, argsort(self.indices, axis=self.axis), axis=self.axis, mode="clip"
        )

    def vmap(self, batch: Batch) -> Any:
        return batch.again(axis=next_axis(self.axis))

    @classmethod
    def sample(cls, g: Gen) -> Self:
        x = g.tensor(NUMBER_OR_BOOL, min_rank=1)
        return cls(x, g.axis(x), g.flag())


class TopK(Op):
    """The `k` largest elements along the last axis, largest first, and their int32 positions."""

    x: Input
    k: SizeAttr
    values: Output = result()
    indices: Output = result()

    def infer(self) -> tuple[TensorType, TensorType]:
        *batch, size = expect(self.x, NUMBER_OR_BOOL, min_rank=1).shape
        require(self.k >= 0, f"k cannot be negative, but it is {self.k}")
        require(size >= self.k, f"k is {self.k}, but the last axis is only {size}", (self.x, -1))
        shape = [*batch, self.k]
        return TensorType(self.x.dtype, shape), TensorType(dtypes.int32, shape)

    def expand(self, scope: Scope) -> tuple[Output, Output]:
        indices = argsort(self.x, descending=True)[..., : self.k]
        return take_along_axis(self.x, indices, mode="clip"), indices

    def reference(self, x: Array) -> tuple[Array, Array]:
        values, indices = _sorted(x, -1, descending=True)
        if not 0 <= self.k <= x.shape[-1]:
            raise ValueError("a slice would hide that there are not k elements")
        return values[..., : self.k], indices[..., : self.k]

    @classmethod
    def sample(cls, g: Gen) -> Self:
        x = g.tensor(NUMBER_OR_BOOL, min_rank=1)
        return cls(x, g.size(0, g.value_of(x.shape[-1])))


class TopKResult(NamedTuple):
    """What `top_k` returns."""

    values: Output
    indices: Output


def top_k(x: Operand, k: SizeLike) -> TopKResult:
    """The `k` largest elements along the last axis, as a named tuple `(values, indices)`.

    Both have `k` as their last size, and come largest first. `indices` is int32. Equal elements
    keep their order, and NaN counts as above every number. It is an error if the axis is shorter
    than `k`.

    >>> with gd.Eager():
    ...     values, indices = gd.top_k([3, 9, 1, 5], 2)
    >>> values.as_tensor(), indices.as_tensor()
    (array([9, 5], dtype=int32), array([1, 3], dtype=int32))
    """
    return TopKResult(*build_all(TopK, x, k))


def sort(x: Operand, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Output:
    """The numbers or bools in `x` sorted along `axis`, ascending unless `descending`.

    NaN counts as above every number. The sort is always stable, whatever `stable` says.

    >>> with gd.Eager():
    ...     gd.sort([2.0, np.nan, -1.0]).as_tensor()
    array([-1.,  2., nan], dtype=float32)
    """
    return build_all(Sort, x, axis, descending)[0]


def argsort(
    x: Operand, /, *, axis: int = -1, descending: bool = False, stable: bool = True
) -> Output:
    """The int32 positions that sort `x` along `axis`, ascending unless `descending`.

    The result has the shape of `x`. NaN counts as above every number. Equal elements keep their
    order in both directions, whatever `stable` says.

    >>> with gd.Eager():
    ...     gd.argsort([5, 9, 5], descending=True).as_tensor()
    array([1, 0, 2], dtype=int32)
    """
    return build_all(Sort, x, axis, descending)[1]
