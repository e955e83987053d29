"""Position, the state of one iterator, and the form in which a checkpoint holds it."""

import math
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from graphdsl.data.elements import Element
from graphdsl.data.packing import packed, unpacked
from graphdsl.data.recipes import DatasetOp, Place, Recipe
from graphdsl.errors import GraphError
from graphdsl.host.context import RunContext
from graphdsl.host.items import End, Item, Line, Span
from graphdsl.host.spills import SpillFile
from graphdsl.ir.nodes import Output
from graphdsl.ir.opdef.builtin import Parameter
from graphdsl.ir.traversal import needed
from graphdsl.ir.types.dtypes import Array

_CRC = 4  # bytes


class Saved(NamedTuple):
    """An iterator in a checkpoint."""

    outline: Any
    """The kinds and traits of its dataset's steps, which a dataset must have to go on from here."""
    obstacle: str | None
    has_ended: bool
    """Whether a run has been told of the end of the data."""
    drawn: Any
    """The inputs of the dataset's ops that came from variables or random numbers."""
    entries: Sequence[Any]
    """What no run has used: each is an element, or a place with a count, which is None for all."""

    def as_array(self) -> Array:
        data = packed(tuple(self))
        return np.frombuffer(zlib.crc32(data).to_bytes(_CRC, "little") + data, np.uint8)

    @staticmethod
    def of(array: Array) -> "Saved | None":
        """The inverse of `as_array`, or None for an array that is damaged."""
        data = array.tobytes()
        if zlib.crc32(data[_CRC:]) != int.from_bytes(data[:_CRC], "little"):
            return None
        try:
            return Saved(*unpacked(data[_CRC:]))
        except (ValueError, TypeError, RecursionError, GraphError):
            return None

    def obstacle_in(self, recipe: Recipe) -> str | None:
        """Why a dataset cannot go on from here, if it cannot."""
        differs = self.outline != _outline(recipe)
        return "the checkpoint is of another dataset" if differs else self.obstacle


class Position:
    """A pass over a dataset, from `entries` on as `Saved` has them, or else from the start."""

    def __init__(self, recipe: Recipe, entries: Sequence[Any] | None = None) -> None:
        self.recipe, self._line, self.has_ended = recipe, Line(self, recipe), False
        line, number = self._line, 0
        for first, count in [(recipe.start(), None)] if entries is None else entries:
            stop = math.inf if count is None else number + count
            is_place = isinstance(first, Place)
            line.free.append(
                Span(line, number, stop, recipe, first) if is_place else Item(line, number, first)
            )
            # Elements may have been used or dropped in between, so the entries must never merge.
            number += (count or 0) + 1

    @staticmethod
    def resumed(recipe: Recipe, saved: Saved, run: RunContext) -> "Position":
        position = Position(_with_drawn(recipe, saved.drawn, run), saved.entries)
        position.has_ended = saved.has_ended
        return position

    def take(self, run: RunContext) -> Element | None:
        """The next element, or None at the end."""
        found = self._line.take(run)
        if isinstance(found, End):
            self.has_ended |= not run.is_dry
            return None
        return found

    def saved(self) -> Saved:
        recipe = self.recipe
        entries = list(self._entries())
        return Saved(_outline(recipe), recipe.obstacle, self.has_ended, _drawn(recipe), entries)

    def _entries(self) -> Iterator[tuple[Any, int | None]]:
        for entry in self._line.unused():
            if isinstance(entry, Item):
                yield entry.value, 1
            elif isinstance(entry.reader, SpillFile):
                place = entry.place
                for _ in range(entry.number, int(entry.stop)):
                    value, place = entry.reader.value_at(place)
                    yield value, 1
            else:
                yield (
                    entry.place,
                    None if entry.stop == math.inf else int(entry.stop) - entry.number,
                )


def _outline(recipe: Recipe) -> tuple[Any, ...]:
    return recipe.KIND, recipe.traits, tuple(map(_outline, recipe.sources))


def _drawn(recipe: Recipe) -> tuple[Any, ...]:
    """For each input of its op: the same for a dataset, a value that is drawn, or else None."""
    return tuple(
        _drawn(value) if isinstance(value, Recipe) else value if _is_drawn(x) else None
        for value, x in zip(recipe.operands, recipe.at.inputs, strict=False)
    )


def _is_drawn(x: Output) -> bool:
    """Whether running the initializer again, with the same feeds, might give `x` another value."""
    makers = () if x.dtype.is_opaque else needed([x], (), initial_values=False)
    return any(op.spec.effects != "none" or op.is_a(Parameter) for op in makers)


def _with_drawn(recipe: Recipe, drawn: Sequence[Any], run: RunContext) -> Recipe:
    """The dataset as it was made in the job that was saved."""
    operands = list(recipe.operands)
    for position, value in enumerate(drawn[: len(recipe.at.inputs)]):
        if isinstance(old := operands[position], Recipe):
            operands[position] = _with_drawn(old, value, run)
        elif value is not None and (value.dtype, value.ndim) == (old.dtype, old.ndim):
            operands[position] = value
    if all(a is b for a, b in zip(operands, recipe.operands, strict=True)):
        return recipe
    return cast(DatasetOp, recipe.at.op_class.wrap(recipe.at)).built(run, recipe.at, operands)
