"""Indexing by tensors."""

from collections.abc import Sequence
from typing import Any, Literal, Self, TypeAlias, get_args

import attrs
import numpy as np

from graphdsl.array.builders import build
from graphdsl.array.creation import zeros
from graphdsl.array.ranges import arange
from graphdsl.array.reshapes import moveaxis, reshape
from graphdsl.ir.nodes import Operand, Output
from graphdsl.ir.opdef.batches import Batch
from graphdsl.ir.opdef.constraints import (
    Fault,
    ValueFault,
    axis_of,
    broadcast,
    broadcast_axes,
    expect,
    require,
)
from graphdsl.ir.opdef.fields import Input, SideInput, SideInputs, result
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.opdef.samples import Gen
from graphdsl.ir.scope import Scope
from graphdsl.ir.types.dtypes import DATA, INTEGER, Array
from graphdsl.ir.types.shapes import TensorType
from graphdsl.ir.types.sizes.dims import Size, equal, product

Mode: TypeAlias = Literal["raise", "clip", "strict"]
MODES: tuple[Mode, ...] = get_args(Mode)


@attrs.frozen(eq=False)
class Rows:
    """A sparse cotangent: zeros, with `values` added to the rows `indices` as by `scatter_add`."""

    indices: Output
    values: Output
    mode: Mode


def out_of_range(size: Size, span: Size = 1) -> str:
    what = "index {}" if span == 1 else f"a slice of {span} from index {{}}"
    return f"{what} is out of range for an axis of size {size}"


def in_range(indices: Array, size: int, mode: Mode, span: int = 1) -> Array:
    """NumPy `indices` as the starts of slices of length `span`, from 0 to `size - span`.

    An index outside that range counts from the end, is clipped or raises ValueFault, by `mode`.
    """
    positions = np.where(indices > size, size + 1, indices.astype(np.int64))
    if mode == "raise":
        positions = np.where(positions < 0, positions + size, positions)
    bad = (positions < 0) | (positions > size - span)
    if np.any(bad) and (mode != "clip" or size < span):
        raise ValueFault(out_of_range(size, span).format(indices[bad].max()))
    return np.asarray(np.clip(positions, 0, size - span))


def can_index(size: Size, indices: Sequence[Size], *blamed: tuple[Output, int]) -> None:
    """Requires that an axis of `size` is not empty, unless the shape `indices` has no elements."""
    require((size >= 1) | equal(product(*indices), 0), "an empty axis cannot be indexed", *blamed)


def sample_indices(g: Gen, size: Size, shape: Sequence[Size], mode: Mode) -> Output:
    dtype, length = g.dtype(INTEGER), min(g.value_of(size), 128)
    lowest = -length if dtype.kind == "int" and mode == "raise" else 0
    return g.tensor(dtype, shape, within=None if mode == "clip" else (lowest, max(length - 1, 0)))


class Gather(Op):
    """Indexes consecutive axes of `x`, from `axis` on, with integer tensors that broadcast.

    The broadcast shape of `indices` replaces those axes. `mode` is as in `gd.take`.
    """

    RAISES = (IndexError,)
    MOVED_INPUTS = ("x",)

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

    def checks_values(self) -> bool:
        return self.mode != "clip"

    def reference(self, x: Array, indices: Sequence[Array]) -> Any:
        first = range(x.ndim)[self.axis]
        spread = enumerate(np.broadcast_arrays(*indices), first)
        return x[
            (slice(None),) * first + tuple(in_range(i, x.shape[a], self.mode) for a, i in spread)
        ]

    def vjp(self, scope: Scope, dy: Output) -> Any:
        from graphdsl.array.scatters import scatter_add  # which is built on this module

        shape, first, count = self.x.shape, axis_of(self.x, self.axis), len(self.indices)
        if (first, count) == (0, 1):
            return Rows(self.indices[0], dy, self.mode), None
        # Merge the indexed axes into one leading axis, so that `scatter_add` can add rows to it.
        sizes, others = shape[first : first + count], [*shape[:first], *shape[first + count :]]
        rows, mode = self.indices[0], self.mode
        if count > 1:
            numbered = reshape(arange(product(*sizes)), sizes)
            rows, mode = build(Gather, numbered, self.indices, 0, mode), "clip"
        picks = moveaxis(dy, range(first, first + len(rows.shape)), range(len(rows.shape)))
        summed = scatter_add(
            zeros([product(*sizes), *others], dtype=dy.dtype), rows, picks, mode=mode
        )
        return moveaxis(
            reshape(summed, [*sizes, *others]), range(count), range(first, first + count)
        ), None

    def vmap(self, batch: Batch) -> Any:
        first = axis_of(self.x, self.axis)
        rank = max(len(index.shape) for index in self.indices)
        indices = [batch.aligned(index, rank) for index in self.indices]
        if not any(map(batch.varies, self.indices)):
            return batch.again(indices=indices, axis=first + 1)
        if batch.varies(self.x):  # the examples become one more indexed axis
            x = moveaxis(batch[self.x], 0, first)
            indices.insert(0, reshape(arange(batch.size), [batch.size, *[1] * rank]))
        else:
            x = batch.aligned(self.x, 0)
        return moveaxis(batch.again(x=x, indices=indices, axis=first)[0], first, 0)

    @classmethod
    def sample(cls, g: Gen) -> Self:
        x = g.tensor(DATA, min_rank=1, max_rank=3, min_size=1)
        axis, shape = g.axis(x), g.shape(max_rank=2)
        mode = g.choice(MODES)
        sizes = x.shape[axis:][: g.integer(1, 3)]
        indices = [sample_indices(g, n, g.broadcastable(shape, grow=False), mode) for n in sizes]
        return cls(x, indices, axis, mode)


class Take(Op):
    """Picks slices of `x` along an axis, or elements of the flattened `x` if there is none.

    A negative index counts from the end, and one out of range is an error. With `mode="clip"`,
    each index is instead moved to the nearest one from 0 to the last. With `mode="strict"`, a
    negative index is an error too.
    """

    RAISES = (IndexError,)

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
        mode = g.choice(MODES)
        shape = g.shape(max_rank=2) if g.value_of(size) else [g.size_of(0)]
        return cls(x, sample_indices(g, size, shape, mode), axis, mode)


class TakeAlongAxis(Op):
    """Picks one element of `x` along `axis` for each element of `indices`, of the same rank.

    The other axes broadcast. `mode` is as in `gd.take`.
    """

    RAISES = (IndexError,)

    x: Input
    indices: SideInput
    axis: int = -1
    mode: Mode = "raise"
    y: Output = result()

    def infer(self) -> TensorType:
        x, indices, along = self.x, self.indices, axis_of(self.x, self.axis)
        if len(expect(indices, INTEGER).shape) != len(x.shape):
            raise Fault(f"indices must have as many axes as {x.type}, but it is {indices.type}")
        shape = [
            size if axis == along else broadcast_axes((x, axis), (indices, axis))
            for axis, size in enumerate(indices.shape)
        ]
        can_index(x.shape[along], shape, (x, along))
        return TensorType(x.dtype, shape)

    def expand(self, scope: Scope) -> Output:
        rank = len(self.x.shape)
        grid = [reshape(arange(n), [n, *[1] * (rank - 1 - i)]) for i, n in enumerate(self.x.shape)]
        grid[self.axis] = self.indices
        return Gather.create(scope, self.x, grid, 0, self.mode).y

    def reference(self, x: Array, indices: Array) -> Array:
        others = list(x.shape)
        others[self.axis] = 1
        if indices.ndim != x.ndim:
            raise ValueError("the ranks differ")
        spread = np.broadcast_to(indices, np.broadcast_shapes(others, indices.shape))
        return np.take_along_axis(x, in_range(spread, x.shape[self.axis], self.mode), self.axis)

    @classmethod
    def sample(cls, g: Gen) -> Self:
        x = g.tensor(DATA, min_rank=1, min_size=1)
        axis, mode = g.axis(x), g.choice(MODES)
        shape = [(g.broadcastable([size]) or [1])[0] for size in x.shape]
        shape[axis] = g.size()
        return cls(x, sample_indices(g, x.shape[axis], shape, mode), axis, mode)


def take(
    x: Operand, indices: Operand, /, *, axis: int | None = None, mode: Mode = "raise"
) -> Output:
    """The slices of `x` at the integer `indices` along `axis`, or of the flattened `x` if None.

    In the result, the shape of `indices` replaces that axis. By default a negative index counts
    from the end, and an index out of range raises InvalidArgumentError in the run. `mode="strict"`
    refuses negative indices too. `mode="clip"` moves each index to the nearest one from 0 to the
    last, so a negative index becomes 0.

    >>> with gd.Eager():
    ...     gd.take([[1, 2], [3, 4], [5, 6]], [-1, 0], axis=0).as_tensor()
    array([[5, 6], [1, 2]], dtype=int32)
    """
    return build(Take, x, indices, axis, mode)


def take_along_axis(
    x: Operand, indices: Operand, /, *, axis: int = -1, mode: Mode = "raise"
) -> Output:
    """Picks one element of `x` along `axis` for each element of the integer tensor `indices`.

    `indices` has the rank of `x`, as the result of `argsort` does, and the other axes broadcast.
    `mode` treats indices that are negative or out of range as in `take`.

    >>> with gd.Eager():
    ...     gd.take_along_axis([[1, 2], [3, 4]], [[1], [0]], axis=1).as_tensor()
    array([[2], [3]], dtype=int32)
    """
    return build(TakeAlongAxis, x, indices, axis, mode)
