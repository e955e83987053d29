"""Datasets that stack several elements of another into one."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphdsl.data.elements import Component, Elements, stacked
from graphdsl.data.recipes import (
    AT_ONCE,
    DatasetOp,
    Place,
    Read,
    Reads,
    Recipe,
    Stage,
    check_integers,
)
from graphdsl.host.context import RunContext
from graphdsl.host.items import END, Halt
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.opdef.constraints import ValueFault, expect, require, scalars
from graphdsl.ir.opdef.fields import SideInput, SideInputs
from graphdsl.ir.types.dtypes import BOOL, DATA, INTEGER, Array
from graphdsl.ir.types.shapes import Shape


class _Batched(Stage):
    """A place has the pieces of the next batch that have been read."""

    KIND = "batch"

    size: int
    drops: bool

    @property
    def traits(self) -> tuple[object, ...]:
        return *super().traits, self.size

    def first(self, before: object) -> tuple[Elements, ...]:
        return ()

    def read(self, place: Place, count: int, run: RunContext) -> Read:
        pieces, source = list(place.own), place.sources[0]
        have = sum(map(len, pieces))
        goal, halt = min(self.size, have + AT_ONCE), None
        while have < goal and not halt:
            elements, halt, source = self.source.read(source, goal - have, run)
            if not elements:
                break
            pieces.append(elements)
            have += len(elements)
        if have < self.size and (halt is not END or self.drops or not have):
            return (), halt, Place(tuple(pieces), (source,))
        return *self.joined(pieces), Place((), (source,))

    def joined(self, pieces: Sequence[Elements]) -> tuple[Elements, Halt]:
        try:
            return [stacked(pieces)], None
        except ValueError:
            columns = zip(*(element for piece in pieces for element in piece), strict=True)
            shapes = (sorted({x.shape for x in each}) for each in columns)
            a, b, *_ = next(each for each in shapes if each[1:])
            reason = f"elements of shapes {list(a)} and {list(b)} cannot be in one batch"
            return (), self.fault(f"{reason}; padded_batch takes them")


class _Padded(_Batched):
    KIND = "padded batch"

    shapes: Sequence[tuple[int | None, ...]]
    fills: Sequence[Array]

    def joined(self, pieces: Sequence[Elements]) -> tuple[Elements, Halt]:
        batch, columns = [], zip(*(element for piece in pieces for element in piece), strict=True)
        for rows, shape, fill in zip(columns, self.shapes, self.fills, strict=True):
            sizes = [max(x.shape[i] for x in rows) if n is None else n for i, n in enumerate(shape)]
            whole = np.empty((len(rows), *sizes), fill.dtype)
            whole[...] = fill
            for position, x in enumerate(rows):
                corner: Any = (position, *map(slice, x.shape), ...)
                whole[corner] = x
            batch.append(whole)
        return [batch], None


class _Fitting(Stage):
    """Fails each element that is too large to pad, so that the rest of its batch is not lost."""

    KIND = "fitting"

    shapes: Sequence[tuple[int | None, ...]]

    def read(self, place: Place, count: int, run: RunContext) -> Read:
        elements, halt, source = self.source.read(place.sources[0], 1, run)
        for x, shape in zip(elements[0], self.shapes, strict=True) if elements else ():
            if not _can_pad(x.shape, shape):
                reason = f"an element of shape {list(x.shape)} cannot be padded to {Shape(shape)}"
                return (), self.fault(reason), Place(None, (source,))
        return elements, halt, Place(None, (source,))


def _can_pad(shape: Sequence[int | None], padded: Sequence[int | None]) -> bool:
    return len(shape) == len(padded) and all(
        a is None or b is None or a <= b for a, b in zip(shape, padded, strict=True)
    )


def padded_components(
    components: Sequence[Component], shapes: Sequence[tuple[int | None, ...]]
) -> list[Component]:
    """The types of elements once they are padded. It raises ValueFault if none could be."""
    found: list[Component] = []
    for (dtype, own), shape in zip(components, shapes, strict=True):
        if own is not None and not _can_pad(own, shape):
            raise ValueFault(f"elements of shape {Shape(own)} cannot be padded to {Shape(shape)}")
        pairs = zip(own or [None] * len(shape), shape, strict=True)
        found.append((dtype, tuple(a if b is None else b for a, b in pairs)))
    return found


def batch_count(count: float | None, size: int, drops: bool) -> float | None:
    if count is None or count == math.inf:
        return count
    return count // size if drops else -(-count // size)


def batched(components: Sequence[Component], rows: int | None) -> list[Component]:
    return [(dtype, None if shape is None else (rows, *shape)) for dtype, shape in components]


def _check_settings(batch_size: Output, drop_remainder: Output) -> None:
    check_integers(batch_size)
    scalars(drop_remainder)
    expect(drop_remainder, BOOL)


def _settings(batch_size: Array, drop_remainder: Array) -> tuple[int, bool]:
    if batch_size < 1:
        raise ValueFault(f"a batch has at least 1 element, not {batch_size}")
    return int(batch_size), bool(drop_remainder)


class _BatchInputs(Reads, family=True):
    batch_size: SideInput
    drop_remainder: SideInput


class BatchDatasetV2(DatasetOp, _BatchInputs):
    """Stacks `batch_size` elements at a time. `drop_remainder` leaves out a short last batch."""

    parallel_copy: bool = False

    def check(self) -> None:
        super().check()
        _check_settings(self.batch_size, self.drop_remainder)

    def recipe(self, run: RunContext, at: Operation, source: Recipe, *given: Array) -> Recipe:
        size, drops = _settings(*given)
        return _Batched(
            at=at,
            source=source,
            components=batched(source.components, size if drops else None),
            count=batch_count(source.count, size, drops),
            size=size,
            drops=drops,
        )


class _PaddedInputs(Reads, family=True):
    batch_size: SideInput
    padded_shapes: SideInputs
    padding_values: SideInputs
    drop_remainder: SideInput


class PaddedBatchDatasetV2(DatasetOp, _PaddedInputs):
    """`BatchDatasetV2`, with each tensor padded at the end of each axis to a shape, with a value.

    A size of -1 stands for the largest in the batch.
    """

    def check(self) -> None:
        super().check()
        _check_settings(self.batch_size, self.drop_remainder)
        shapes, values = self.padded_shapes, self.padding_values
        require(len(shapes) == len(values), "it needs a padding value for each padded shape")
        scalars(*values)
        for shape, value in zip(shapes, values, strict=True):
            require(len(expect(shape, INTEGER).shape) == 1, f"{shape.op.name} must have 1 axis")
            expect(value, DATA)

    def recipe(
        self,
        run: RunContext,
        at: Operation,
        source: Recipe,
        batch_size: Array,
        padded_shapes: Sequence[Array],
        fills: Sequence[Array],
        drop_remainder: Array,
    ) -> Recipe:
        size, drops = _settings(batch_size, drop_remainder)
        if [x.dtype for x in fills] != [dtype.dtype for dtype, _ in source.components]:
            raise ValueFault(f"it needs a padding value of each dtype of {source}")
        if any(n < -1 for each in padded_shapes for n in each):
            raise ValueFault("a padded size is from 0 up, or -1")
        shapes = [tuple(None if n < 0 else n for n in each.tolist()) for each in padded_shapes]
        return _Padded(
            at=at,
            source=_Fitting(at=at, source=source, shapes=shapes),
            components=batched(
                padded_components(source.components, shapes), size if drops else None
            ),
            count=batch_count(source.count, size, drops),
            size=size,
            drops=drops,
            shapes=shapes,
            fills=fills,
        )
