"""Indexing by tensors."""

from collections.abc import Sequence
from typing import Any, Literal, Self, TypeAlias

import numpy as np

from graphdsl.array.calling import build
from graphdsl.array.shaping import reshape
from graphdsl.array.slicing import Slice
from graphdsl.ir.dtypes import DATA, INTEGER, Array
from graphdsl.ir.fields import Input, SideInput, SideInputs, result
from graphdsl.ir.nodes import Operand, Output
from graphdsl.ir.op import Op
from graphdsl.ir.rules import Fault, ValueFault, axis_of, broadcast, expect, require
from graphdsl.ir.sampling import Gen
from graphdsl.ir.scope import Scope
from graphdsl.ir.shapes import TensorType
from graphdsl.ir.sizes.dims import Size, equal, product

Mode: TypeAlias = Literal["raise", "clip"]


def out_of_range(size: int) -> str:
    return f"index {{}} is out of range for an axis of size {size}"


def in_range(indices: Array, size: int, mode: Mode) -> Array:
    """For references: the indices, from 0 to `size - 1`."""
    bad = indices >= size if mode == "clip" else (indices >= size) | (indices < -size)
    if np.any(bad | (size == 0)) and (mode == "raise" or size == 0):
        raise ValueFault(out_of_range(size).format(indices[bad | (size == 0)].max()))
    positions = np.where(bad, size - 1, indices.astype(np.int64))
    return np.maximum(positions, 0) if mode == "clip" else positions % max(size, 1)


def can_index(size: Size, indices: Sequence[Size], *blamed: tuple[Output, int]) -> None:
    require((size >= 1) | equal(product(*indices), 0), "an empty axis cannot be indexed", *blamed)


def sample_indices(g: Gen, size: Size, shape: Sequence[Size], mode: Mode) -> Output:
    dtype, length = g.dtype(INTEGER), min(g.value_of(size), 128)
    within = (-length * (dtype.kind == "int"), max(length - 1, 0))
    return g.tensor(dtype, shape, within=within if mode == "raise" else None)


class Gather(Op):
    """Indexes consecutive axes of `x`, from `axis` on, with tensors that broadcast together."""

    x: Input
    indices: SideInputs
    axis: int = 0
    mode: Mode = "raise"
    y: Output = result()

    def infer(self) -> TensorType:
        first = axis_of(self.x, self.axis)
        end = first + len(self.indices)
        if not first < end <= len(self.x.shape):
            raise Fault(
                f"{len(self.indices)} indices do not fit {self.x.type} from axis {first} on"
            )
        shape = broadcast(*self.indices)
        for axis, index in enumerate(self.indices, first):
            expect(index, INTEGER)
            can_index(self.x.shape[axis], shape, (self.x, axis))
        return TensorType(self.x.dtype, [*self.x.shape[:first], *shape, *self.x.shape[end:]])

    def reference(self, x: Array, indices: Sequence[Array]) -> Any:
        first = range(x.ndim)[self.axis]
        spread = enumerate(np.broadcast_arrays(*indices), first)
        return x[
            (slice(None),) * first + tuple(in_range(i, x.shape[a], self.mode) for a, i in spread)
        ]

    @classmethod
    def sample(cls, g: Gen) -> Self:
        x = g.tensor(DATA, min_rank=1, max_rank=3, min_size=1)
        axis, shape = g.axis(x), g.shape(max_rank=2)
        mode: Mode = "clip" if g.flag() else "raise"
        sizes = x.shape[axis:][: g.integer(1, 3)]
        indices = [sample_indices(g, n, g.broadcastable(shape, grow=False), mode) for n in sizes]
        return cls(x, indices, axis, mode)


class Take(Op):
    """Picks slices of `x` along an axis, or elements of the flattened `x` if there is none.

    A negative index counts from the end, and one out of range is an error. With `mode="clip"`,
    each index is instead moved to the nearest one from 0 to the last.
    """

    x: Input
    indices: SideInput
    axis: int | None = None
    mode: Mode = "raise"
    y: Output = result()

    def check(self) -> None:
        expect(self.indices, INTEGER)
        if self.axis is None:
            can_index(product(*self.x.shape), self.indices.shape)
        else:
            size = self.x.shape[axis_of(self.x, self.axis)]
            can_index(size, self.indices.shape, (self.x, self.axis))

    def expand(self, scope: Scope) -> Output:
        x = reshape(self.x, -1) if self.axis is None else self.x
        return Gather.create(scope, x, [self.indices], self.axis or 0, self.mode).y

    def reference(self, x: Array, indices: Array) -> Any:
        size = x.size if self.axis is None else x.shape[self.axis]
        return np.take(x, in_range(indices, size, self.mode), self.axis)

    @classmethod
    def sample(cls, g: Gen) -> Self:
        x = g.tensor(DATA, max_rank=3)
        axis = g.axis(x) if x.shape and g.choice([True, True, False]) else None
        size = product(*x.shape) if axis is None else x.shape[axis]
        mode: Mode = "clip" if g.flag() else "raise"
        shape = g.shape(max_rank=2) if g.value_of(size) else [g.size_of(0)]
        return cls(x, sample_indices(g, size, shape, mode), axis, mode)


def take(
    x: Operand, indices: Operand, /, *, axis: int | None = None, mode: Mode = "raise"
) -> Output:
    """Picks slices of `x` along an axis, as `ops.Take` describes."""
    return build(Take, x, indices, axis, mode)


def subscript(x: Output, key: Any) -> Output:
    """`x[key]`."""
    return build(Slice, x, key)
