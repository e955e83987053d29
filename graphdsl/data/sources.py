"""Datasets that start a pipeline."""

from collections.abc import Callable, Sequence

import numpy as np

from graphdsl.data.recipes import Cursor, DatasetOp, Element, Recipe, check_integers
from graphdsl.host.context import RunContext
from graphdsl.ir.nodes import Operation
from graphdsl.ir.opdef.constraints import ValueFault, expect, require, same_size
from graphdsl.ir.opdef.fields import SideInput, SideInputs
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.dtypes import DATA, Array


class Counting(Cursor):
    """A cursor that returns `element(i)` for each `i` in `range(count)`."""

    def __init__(self, count: int, element: Callable[[int], Element]) -> None:
        self._count, self._element, self._position = count, element, 0

    def next(self, run: RunContext) -> Element | None:
        if self._position == self._count:
            return None
        self._position += 1
        return self._element(self._position - 1)

    def extend(self, elements: list[Element], count: int, run: RunContext) -> None:
        end = min(self._position + count - len(elements), self._count)
        elements += map(self._element, range(self._position, end))
        self._position = end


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
        # A feed's owner may change it later, but a constant never changes.
        pairs = zip(given, at.inputs, strict=True)
        arrays = [x if x is source.op.attrs.get("value") else np.array(x) for x, source in pairs]
        count, rows = len(arrays[0]), [(dtypes.as_dtype(x.dtype), x.shape[1:]) for x in arrays]
        return Recipe(rows, count, lambda: Counting(count, lambda i: [x[i, ...] for x in arrays]))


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
        return Recipe(
            [(dtypes.int64, ())],
            count,
            lambda: Counting(count, lambda i: [np.array(start + i * step, np.int64)]),
        )
