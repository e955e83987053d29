"""Ops that repeat a tensor or its elements."""

from typing import Any, Self

import numpy as np

from graphdsl.array.builders import build
from graphdsl.array.creation import full
from graphdsl.array.indexing import take
from graphdsl.array.joins import concat
from graphdsl.array.ranges import arange
from graphdsl.array.reshapes import Sizes, broadcast_to, expand_dims, moveaxis, reshape
from graphdsl.array.scatters import segment_sum
from graphdsl.array.sources import in_steps
from graphdsl.ir.nodes import Operand, Output
from graphdsl.ir.opdef.batches import Batch, next_axis
from graphdsl.ir.opdef.constraints import ValueFault, axis_of, broadcasts_to, expect, require
from graphdsl.ir.opdef.fields import Input, SideInput, SizesAttr, result
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.opdef.samples import Gen
from graphdsl.ir.scope import Scope, scope_for
from graphdsl.ir.types.dtypes import DATA, INTEGER, Array
from graphdsl.ir.types.shapes import TensorType
from graphdsl.ir.types.sizes.dims import Dim, Size, equal, total


class Tile(Op):
    """Lays `repetitions[i]` copies of `x` end to end along each axis `i`.

    The shorter of `repetitions` and the shape of `x` gets leading ones.
    """

    x: Input
    repetitions: SizesAttr
    y: Output = result()

    def check(self) -> None:
        for count in self.repetitions:
            require(count >= 0, f"a tensor cannot be repeated {count} times")

    def expand(self, scope: Scope) -> Output:
        extra = len(self.repetitions) - len(self.x.shape)
        pairs = list(
            zip((1,) * -extra + self.repetitions, (1,) * extra + self.x.shape, strict=True)
        )
        steps = [(count, size) if count != 1 else (size,) for count, size in pairs]
        spaced = reshape(self.x, [n for step in steps for n in (1, step[-1])[-len(step) :]])
        repeated = broadcast_to(spaced, [n for step in steps for n in step])
        return reshape(repeated, [count * size for count, size in pairs])

    def reference(self, x: Array) -> Array:
        if any(count < 0 for count in self.repetitions):
            raise ValueError("NumPy misses a negative count beside an empty axis")
        return np.tile(x, self.repetitions)  # type: ignore[arg-type]

    @classmethod
    def sample(cls, g: Gen) -> Self:
        return cls(g.tensor(DATA, max_rank=3), [g.size(0, 3) for _ in range(g.integer(0, 3))])


class Repeat(Op):
    """Repeats each slice along `axis`.

    `repeats` has one count for all, or a count for each slice.
    """

    x: Input
    repeats: SizesAttr
    axis: int = 0
    y: Output = result()

    def infer(self) -> TensorType:
        shape, counts = list(self.x.shape), self.repeats
        size = shape[axis_of(self.x, self.axis)]
        for count in counts:
            require(count >= 0, f"an element cannot be repeated {count} times")
        if len(counts) != 1:
            reason = f"there are {len(counts)} counts for an axis of size {size}"
            require(equal(size, len(counts)), reason, (self.x, self.axis))
        shape[self.axis] = size * counts[0] if len(counts) == 1 else total(counts)
        return TensorType(self.x.dtype, shape)

    def expand(self, scope: Scope) -> Output:
        if len(self.repeats) > 1 and any(isinstance(count, Dim) for count in self.repeats):
            rows = [full([count], row) for row, count in enumerate(self.repeats)]
            return take(self.x, concat(rows), axis=self.axis, mode="clip")
        if len(self.repeats) != 1:
            sources = np.arange(len(self.repeats), dtype=np.int32).repeat(
                list(map(int, self.repeats))
            )
            return take(self.x, sources, axis=self.axis)
        after = axis_of(self.x, self.axis) + 1
        shape = [*self.x.shape[:after], self.repeats[0], *self.x.shape[after:]]
        return reshape(broadcast_to(expand_dims(self.x, after), shape), self.y.shape)

    def reference(self, x: Array) -> Array:
        return _repeated(x, np.array(self.repeats, np.int64), self.axis)

    def vjp(self, scope: Scope, dy: Output) -> Any:
        if len(self.repeats) == 1:
            return NotImplemented
        return _summed_repeats(dy, build(Repeat, arange(len(self.repeats)), self.repeats), self)

    def vmap(self, batch: Batch) -> Any:
        return batch.again(axis=next_axis(self.axis))

    @classmethod
    def sample(cls, g: Gen) -> Self:
        x = g.tensor(DATA, min_rank=1, max_rank=3)
        axis = g.axis(x)
        length = g.choice([1, g.value_of(x.shape[axis])])
        return cls(x, [g.size(0, 3) for _ in range(length if length < 8 else 1)], axis)


class RepeatByTensor(Op):
    """Repeats each slice along `axis` by an integer tensor: one count, or a count for each slice.

    It runs on the host, since the counts decide the size of the result.
    """

    SIZED_BY_DATA = True

    x: Input
    repeats: SideInput
    axis: int = 0
    y: Output = result()

    def infer(self) -> TensorType:
        shape: list[Size | None] = list(self.x.shape)
        expect(self.repeats, INTEGER)
        broadcasts_to(self.repeats, [self.x.shape[axis_of(self.x, self.axis)]])
        shape[self.axis] = None
        return TensorType(self.x.dtype, shape)

    def checks_values(self) -> bool:
        return True

    def result_size(self, x: Array, repeats: Array) -> float:
        return x.size * float(repeats.max(initial=0))

    def reference(self, x: Array, repeats: Array) -> Array:
        return _repeated(x, repeats.astype(np.int64), self.axis)

    def vjp(self, scope: Scope, dy: Output) -> Any:
        sources = build(RepeatByTensor, arange(self.x.shape[self.axis]), self.repeats)
        return _summed_repeats(dy, sources, self), None

    @classmethod
    def sample(cls, g: Gen) -> Self:
        x = g.tensor(DATA, min_rank=1, max_rank=3)
        axis = g.axis(x)
        shape = g.broadcastable([x.shape[axis]], grow=False)
        return cls(x, g.tensor(INTEGER, shape, within=(0, 3)), axis)


def _summed_repeats(dy: Output, sources: Output, op: Repeat | RepeatByTensor) -> Output:
    sums = segment_sum(moveaxis(dy, op.axis, 0), sources, op.x.shape[op.axis])
    return moveaxis(sums, 0, op.axis)


def _repeated(x: Array, counts: Array, axis: int) -> Array:
    if np.any(counts < 0):
        raise ValueFault(f"an element cannot be repeated {counts.min()} times")
    if counts.sum(dtype=np.float64) * max(x.size, 1) > 2**60:
        raise MemoryError
    return np.take(x, np.repeat(np.arange(x.shape[axis]), counts), axis)


def tile(x: Operand, repetitions: Sizes, /) -> Output:
    """Lays `repetitions[i]` copies of `x` end to end along each axis `i`.

    The shorter of `repetitions` and the shape of `x` gets leading ones. A count may be a Dim or 0,
    and cannot be negative.

    >>> with gd.Eager():
    ...     gd.tile([1, 2], (2, 2)).as_tensor()
    array([[1, 2, 1, 2], [1, 2, 1, 2]], dtype=int32)
    """
    return build(Tile, x, repetitions)


@in_steps
def repeat(x: Operand, repeats: Operand, /, *, axis: int | None = None) -> Output:
    """Repeats each slice along `axis` in place, or each element of the flattened `x` if None.

    `repeats` is one count for all slices or a count for each, and none may be negative. If it is a
    tensor, the op runs on the host and the size of that axis is known only in the run.

    >>> with gd.Eager():
    ...     gd.repeat([7, 8], [1, 3]).as_tensor()
    array([7, 8, 8, 8], dtype=int32)
    """
    with scope_for([x, repeats]):
        if axis is None:
            x, axis = reshape(x, -1), 0
        if isinstance(repeats, Output | Op):
            return build(RepeatByTensor, x, repeats, axis)
        return build(Repeat, x, repeats, axis)  # type: ignore[arg-type]
