"""Ops that write rows of a tensor, chosen by a tensor of indices."""

from typing import Any, ClassVar, Self

import numpy as np

from graphdsl.array.builders import build, common
from graphdsl.array.creation import full, zeros
from graphdsl.array.indexing import MODES, Gather, Mode, can_index, in_range, sample_indices, take
from graphdsl.array.logic import where
from graphdsl.array.promotion import wide_call
from graphdsl.array.ranges import arange
from graphdsl.array.reshapes import reshape
from graphdsl.ir.nodes import Operand, Output
from graphdsl.ir.opdef.batches import Batch
from graphdsl.ir.opdef.constraints import broadcasts_to, expect, not_negative, same_dtype, same_size
from graphdsl.ir.opdef.fields import Input, SideInput, SizeAttr, result
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.opdef.samples import Gen
from graphdsl.ir.scope import Scope, scope_for
from graphdsl.ir.types.dtypes import DATA, INTEGER, NUMERIC, Array, Family
from graphdsl.ir.types.shapes import SizeLike, TensorType
from graphdsl.ir.types.sizes.dims import Size, product


def check_rows(x: Output, indices: Output, updates: Output) -> None:
    rows, *rest = expect(x, min_rank=1).shape
    broadcasts_to(updates, [*expect(indices, INTEGER).shape, *rest])
    can_index(rows, indices.shape, (x, 0))


def _flattened(x: Array, indices: Array, updates: Array, mode: Mode) -> tuple[Array, Array]:
    rows = np.broadcast_to(updates, indices.shape + x.shape[1:])
    return in_range(indices, len(x), mode).ravel(), rows.reshape(indices.size, *x.shape[1:])


def with_rows(x: Array, indices: Array, updates: Array, mode: Mode) -> Array:
    positions, rows = _flattened(x, indices, updates, mode)
    distinct, last = np.unique(positions[::-1], return_index=True)
    y = x.copy()
    y[distinct] = rows[::-1][last]
    return y


def added_to_rows(x: Array, indices: Array, updates: Array, mode: Mode) -> Array:
    def add(wide: Array, wide_updates: Array) -> Array:
        y = wide.copy()
        np.add.at(y, *_flattened(wide, indices, wide_updates, mode))
        return y

    return wide_call(add, x, updates)


class Scatter(Op):
    """`x` with `x[indices]` replaced by `updates`. Where an index repeats, the last update wins."""

    RAISES = (IndexError,)
    ACCEPTS: ClassVar[Family] = DATA

    x: Input
    indices: SideInput
    updates: Input
    mode: Mode = "raise"
    y: Output = result()

    def infer(self) -> TensorType:
        same_dtype(self.ACCEPTS, self.x, self.updates)
        check_rows(self.x, self.indices, self.updates)
        return self.x.type

    def checks_values(self) -> bool:
        return self.mode != "clip"

    def reference(self, x: Array, indices: Array, updates: Array) -> Array:
        return with_rows(x, indices, updates, self.mode)

    def vjp(self, scope: Scope, dy: Output) -> Any:
        indices, mode = self.indices, self.mode
        numbers = reshape(arange(product(*indices.shape)), indices.shape)
        winners = scatter(full(self.x.shape[:1], -1), indices, numbers, mode=mode)
        won = take(winners, indices, axis=0, mode=mode) == numbers
        rows = take(dy, indices, axis=0, mode=mode)
        kept = where(won[(..., *[None] * (len(self.x.shape) - 1))], rows, 0)
        return scatter(dy, indices, 0, mode=mode), None, kept

    def vmap(self, batch: Batch) -> Any:
        (rows, *rest), size = self.x.shape, batch.size
        examples = reshape(arange(size), [size, *[1] * len(self.indices.shape)])
        # Looking an index up in its example's own rows also checks it.
        numbered = reshape(arange(size * rows), [size, rows])
        indices = build(Gather, numbered, [examples, batch[self.indices]], 0, self.mode)
        updates = batch.aligned(self.updates, len(self.indices.shape) + len(rest))
        x = reshape(batch[self.x], [size * rows, *rest])
        (y,) = batch.again(x=x, indices=indices, updates=updates, mode="clip")
        return reshape(y, [size, rows, *rest])

    @classmethod
    def sample(cls, g: Gen) -> Self:
        x = g.tensor(cls.ACCEPTS, min_rank=1, max_rank=3)
        shape = g.shape(max_rank=2) if g.value_of(x.shape[0]) else [g.size_of(0)]
        mode = g.choice(MODES)
        updates = g.tensor(x.dtype, g.broadcastable([*shape, *x.shape[1:]], grow=False))
        return cls(x, sample_indices(g, x.shape[0], shape, mode), updates, mode)


class ScatterAdd(Scatter):
    """`x` with `updates` added to `x[indices]`. Where an index repeats, every update counts."""

    ACCEPTS = NUMERIC

    def reference(self, x: Array, indices: Array, updates: Array) -> Array:
        return added_to_rows(x, indices, updates, self.mode)

    def flops(self) -> Size:
        return product(*self.indices.shape, *self.x.shape[1:])

    def vjp(self, scope: Scope, dy: Output) -> Any:
        return dy, None, take(dy, self.indices, axis=0, mode=self.mode)


class SegmentSum(Op):
    """Adds up the rows of `data` that have the same id, giving `num_segments` rows.

    Ids may come in any order. An id that is negative or not below `num_segments` fails the run.
    """

    data: Input
    segment_ids: SideInput
    num_segments: SizeAttr
    y: Output = result()

    def infer(self) -> TensorType:
        ids = expect(self.segment_ids, INTEGER).shape
        shape = expect(self.data, NUMERIC, min_rank=len(ids)).shape
        for axis in range(len(ids)):
            same_size((self.data, axis), (self.segment_ids, axis), f"the sizes of axis {axis}")
        not_negative([self.num_segments])
        can_index(self.num_segments, ids)
        return TensorType(self.data.dtype, [self.num_segments, *shape[len(ids) :]])

    def expand(self, scope: Scope) -> Output:
        return scatter_add(
            zeros(self.y.shape, dtype=self.y.dtype), self.segment_ids, self.data, mode="strict"
        )

    def reference(self, data: Array, segment_ids: Array) -> Array:
        if data.shape[: segment_ids.ndim] != segment_ids.shape:
            raise ValueError("the ids do not match the data")

        def add(wide: Array) -> Array:
            y = np.zeros((int(self.num_segments), *data.shape[segment_ids.ndim :]), wide.dtype)
            np.add.at(y, in_range(segment_ids, len(y), "strict"), wide)
            return y

        return wide_call(add, data)

    @classmethod
    def sample(cls, g: Gen) -> Self:
        data, count = g.tensor(NUMERIC, min_rank=1, max_rank=3), g.size(1)
        shape = g.alike(data.shape[: g.choice([1, 2, 0])])
        return cls(data, sample_indices(g, count, shape, "strict"), count)


def scatter(x: Operand, indices: Operand, updates: Operand, *, mode: Mode = "raise") -> Output:
    """A copy of `x` with the rows `x[indices]` of its first axis replaced by `updates`.

    `updates` broadcasts to `[*indices.shape, *x.shape[1:]]`, and is promoted with `x`. Where an
    index repeats, the last update wins. By default a negative index counts from the end, and an
    index out of range raises InvalidArgumentError in the run; `mode` changes that as in `take`.

    >>> with gd.Eager():
    ...     gd.scatter([0, 0, 0], [2, 0, 2], [5, 6, 7]).as_tensor()
    array([6, 0, 7], dtype=int32)
    """
    with scope_for([x, indices, updates]):
        x, updates = common(Scatter, x, updates)
        return build(Scatter, x, indices, updates, mode)


def scatter_add(x: Operand, indices: Operand, updates: Operand, *, mode: Mode = "raise") -> Output:
    """A copy of `x` with `updates` added to the rows `x[indices]` of its first axis.

    `updates` broadcasts to `[*indices.shape, *x.shape[1:]]`, and is promoted with `x`. Where an
    index repeats, every update is added. By default a negative index counts from the end, and an
    index out of range raises InvalidArgumentError in the run; `mode` changes that as in `take`.

    >>> with gd.Eager():
    ...     gd.scatter_add([1, 1, 1], [2, 0, 2], [5, 6, 7]).as_tensor()
    array([ 7,  1, 13], dtype=int32)
    """
    with scope_for([x, indices, updates]):
        x, updates = common(ScatterAdd, x, updates)
        return build(ScatterAdd, x, indices, updates, mode)


def segment_sum(data: Operand, segment_ids: Operand, num_segments: SizeLike) -> Output:
    """Adds up the rows of `data` by id: row `i` of the result sums those whose id is `i`.

    `segment_ids` has integers in any order, and the shape of the leading axes of `data`. The result
    has `num_segments` rows, with zeros for an id that does not occur. An id that is negative or too
    large raises InvalidArgumentError in the run.

    >>> with gd.Eager():
    ...     gd.segment_sum([1, 2, 4], [2, 0, 2], 3).as_tensor()
    array([2, 0, 5], dtype=int32)
    """
    return build(SegmentSum, data, segment_ids, num_segments)
