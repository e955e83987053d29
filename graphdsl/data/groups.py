"""Datasets that group, repeat or cut short the elements of another."""

import math
from collections.abc import Sequence

import numpy as np

from graphdsl.data.recipes import (
    Component,
    Cursor,
    DatasetOp,
    Element,
    Over,
    Reads,
    Recipe,
    check_integers,
)
from graphdsl.host.context import RunContext
from graphdsl.ir.nodes import Operation
from graphdsl.ir.opdef.constraints import ValueFault, expect, scalars
from graphdsl.ir.opdef.fields import SideInput
from graphdsl.ir.types.dtypes import BOOL, Array


class _Batching(Over):
    def __init__(self, source: Cursor, size: int, drops: bool) -> None:
        super().__init__(source)
        self._size, self._drops, self._rows = size, drops, list[Element]()

    def next(self, run: RunContext) -> Element | None:
        self.source.fill(self._rows, self._size, run)
        rows, self._rows = self._rows, []
        if not rows or (self._drops and len(rows) < self._size):
            return None
        columns = list(zip(*rows, strict=True))
        try:  # np.array is several times as fast as np.stack, but would nest arrays of strings
            return [
                np.stack(each) if each[0].dtype.hasobject else np.array(each) for each in columns
            ]
        except ValueError:
            shapes = [sorted({row.shape for row in each}) for each in columns]
            a, b, *_ = next(each for each in shapes if each[1:])
            raise ValueFault(
                f"elements of shapes {list(a)} and {list(b)} cannot be in one batch"
            ) from None


def batch_count(count: float | None, size: int, drops: bool) -> float | None:
    if count is None or count == math.inf:
        return count
    return count // size if drops else -(-count // size)


def stacked(components: Sequence[Component], rows: int | None) -> list[Component]:
    return [(dtype, None if shape is None else (rows, *shape)) for dtype, shape in components]


class _BatchInputs(Reads, family=True):
    batch_size: SideInput
    drop_remainder: SideInput


class BatchDatasetV2(DatasetOp, _BatchInputs):
    """Stacks `batch_size` elements at a time. `drop_remainder` leaves out a short last batch."""

    parallel_copy: bool = False

    def check(self) -> None:
        super().check()
        check_integers(self.batch_size)
        scalars(self.drop_remainder)
        expect(self.drop_remainder, BOOL)

    def recipe(
        self, run: RunContext, at: Operation, source: Recipe, batch_size: Array, drop: Array
    ) -> Recipe:
        size, drops = int(batch_size), bool(drop)
        if size < 1:
            raise ValueFault(f"a batch has at least 1 element, not {size}")
        return Recipe(
            stacked(source.components, size if drops else None),
            batch_count(source.count, size, drops),
            lambda: _Batching(source.start(), size, drops),
        )


class _Counted(Reads, family=True):
    count: SideInput

    def check(self) -> None:
        super().check()
        check_integers(self.count)


class _Repeating(Over):
    def __init__(self, recipe: Recipe, passes: float) -> None:
        super().__init__(recipe.start())
        self._recipe, self._left, self._is_fresh = recipe, passes, True

    def next(self, run: RunContext) -> Element | None:
        while self._left:
            if (element := self.source.next(run)) is not None:
                self._is_fresh = False
                return element
            run.check_now()
            self._left = 0 if self._is_fresh and self._left == math.inf else self._left - 1
            self.source.close()
            self.source, self._is_fresh = self._recipe.start(), True
        return None

    def extend(self, elements: list[Element], count: int, run: RunContext) -> None:
        if self._left and not self._is_fresh:
            self.source.extend(elements, count, run)
        super().extend(elements, count, run)


def repeat_count(count: float | None, passes: int) -> float | None:
    if count == 0 or passes == 0:
        return 0
    return math.inf if passes < 0 else count and count * passes


class RepeatDataset(DatasetOp, _Counted):
    """`count` passes over a dataset, or endless passes if `count` is negative."""

    def recipe(self, run: RunContext, at: Operation, source: Recipe, count: Array) -> Recipe:
        passes = int(count)
        return Recipe(
            source.components,
            repeat_count(source.count, passes),
            lambda: _Repeating(source, math.inf if passes < 0 else passes) if passes else _Empty(),
        )


class _Empty(Cursor):
    def next(self, run: RunContext) -> Element | None:
        return None


class _Taking(Over):
    def __init__(self, source: Cursor, count: float) -> None:
        super().__init__(source)
        self._left = count

    def next(self, run: RunContext) -> Element | None:
        element = self.source.next(run) if self._left else None
        self._left = 0 if element is None else self._left - 1
        if not self._left:
            self.close()
        return element


def take_count(count: float | None, most: int) -> float | None:
    return count if count is None or most < 0 else min(count, most)


class TakeDataset(DatasetOp, _Counted):
    """The first `count` elements, or all if `count` is negative. No further element is read."""

    def recipe(self, run: RunContext, at: Operation, source: Recipe, count: Array) -> Recipe:
        most = int(count)
        return Recipe(
            source.components,
            take_count(source.count, most),
            lambda: _Taking(source.start(), math.inf if most < 0 else most) if most else _Empty(),
        )
