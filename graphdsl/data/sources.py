"""Datasets that start a pipeline."""

from collections.abc import Callable, Sequence

import numpy as np

from graphdsl.data.elements import Block, Elements
from graphdsl.data.recipes import DatasetOp, Place, Read, Recipe, check_integers
from graphdsl.host.context import RunContext
from graphdsl.host.items import END, Halt
from graphdsl.ir.nodes import Operation
from graphdsl.ir.opdef.constraints import ValueFault, expect, require, same_size
from graphdsl.ir.opdef.fields import SideInput, SideInputs
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.dtypes import DATA, Array


class Indexed(Recipe):
    """The base of the sources that can give any element at once. A place is an index."""

    count: int

    def first(self, before: int | None) -> int:
        return 0

    def skip(self, place: Place, count: int, run: RunContext) -> tuple[int, Halt, Place]:
        skipped = min(count, self.count - place.own)
        return skipped, END if skipped < count else None, Place(place.own + skipped)


class _Rows(Indexed):
    KIND = "rows"

    rows: Callable[[int, int], Elements]
    """Gives the elements from one index up to another."""
    ends: tuple[int, ...] = ()

    @property
    def traits(self) -> tuple[object, ...]:
        return *super().traits, *self.ends

    def read(self, place: Place, count: int, run: RunContext) -> Read:
        taken, halt, after = self.skip(place, count, run)
        return self.rows(place.own, after.own) if taken else (), halt, after


def range_count(start: int, stop: int, step: int) -> int:
    return max(-((start - stop) // step), 0)  # len(range(...)) overflows


class _Slices(Op, family=True):
    components: SideInputs


class TensorSliceDataset(DatasetOp, _Slices):
    """A dataset of the slices of `components` along their first axes, which have equal sizes."""

    is_files: bool = False

    def check(self) -> None:
        require(bool(self.components), "it needs at least one tensor")
        for x in self.components:
            expect(x, DATA, min_rank=1)
            same_size((self.components[0], 0), (x, 0), "the first axes")

    def recipe(self, run: RunContext, at: Operation, given: Sequence[Array]) -> Recipe:
        block, rows = Block(given), [(dtypes.as_dtype(x.dtype), x.shape[1:]) for x in given]
        return _Rows(at=at, components=rows, count=len(block), rows=lambda i, j: block[i:j])


class _Ends(Op, family=True):
    start: SideInput
    stop: SideInput
    step: SideInput


class RangeDataset(DatasetOp, _Ends):
    """A dataset of the integers in Python's `range(start, stop, step)`, as int64."""

    def check(self) -> None:
        check_integers(*self.op.inputs)

    def recipe(self, run: RunContext, at: Operation, *given: Array) -> Recipe:
        start, stop, step = map(int, given)
        if not step:
            raise ValueFault("the step cannot be 0")
        count = range_count(start, stop, step)

        def rows(i: int, j: int) -> Block:
            return Block([np.array(range(start + i * step, start + j * step, step), np.int64)])

        scalar = [(dtypes.int64, ())]
        return _Rows(at=at, components=scalar, count=count, rows=rows, ends=(start, step))
