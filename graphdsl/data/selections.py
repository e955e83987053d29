"""Datasets that repeat another, take a part of it, or read several side by side."""

import math
from collections.abc import Sequence
from typing import Any

from graphdsl.data.recipes import (
    DatasetOp,
    Place,
    Read,
    Reads,
    Recipe,
    Stage,
    check_integers,
    detached,
)
from graphdsl.host.context import RunContext
from graphdsl.host.items import END, blames_value
from graphdsl.ir.nodes import Operation
from graphdsl.ir.opdef.constraints import ValueFault, handles, require
from graphdsl.ir.opdef.fields import SideInput, SideInputs
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.dtypes import Array


class _Counting(Stage):
    """The base of the stages whose place is a count, and that go on up to `limit`."""

    limit: float

    def first(self, before: int | None) -> int:
        return 0


class _Repeated(Stage):
    """A place has the number of finished passes, and whether the present one has given nothing."""

    KIND = "repeat"

    passes: float

    def first(self, before: object) -> tuple[int, bool]:
        return 0, True

    def read(self, place: Place, count: int, run: RunContext) -> Read:
        done, is_fresh = place.own
        if done >= self.passes:
            return (), END, place
        elements, halt, source = self.source.read(place.sources[0], count, run)
        is_fresh &= not elements
        is_last = done + 1 >= self.passes or (is_fresh and self.passes == math.inf)
        if halt is not END or is_last:
            return elements, halt, Place((done, is_fresh), (source,))
        return elements, None, Place((done + 1, True), (self.source.start(source),))


class _Taken(_Counting):
    KIND = "take"

    def read(self, place: Place, count: int, run: RunContext) -> Read:
        if place.own >= self.limit:
            return (), END, place
        wanted = int(min(count, self.limit - place.own))
        elements, halt, source = self.source.read(place.sources[0], wanted, run)
        taken = place.own + len(elements)
        return elements, halt, Place(taken, (source if taken < self.limit else detached(source),))


class _Skipped(_Counting):
    KIND = "skip"

    def read(self, place: Place, count: int, run: RunContext) -> Read:
        if (left := self.limit - place.own) > 0:
            skipped, halt, source = self.source.skip(place.sources[0], int(left), run)
            return (), halt, Place(place.own + skipped, (source,))
        elements, halt, source = self.source.read(place.sources[0], count, run)
        return elements, halt, Place(place.own, (source,))


class _Sharded(Stage):
    """A place has the source's position. A failed element has one too, so shards never overlap."""

    KIND = "shard"

    shards: int
    index: int

    @property
    def traits(self) -> tuple[object, ...]:
        return *super().traits, self.shards, self.index

    def first(self, before: int | None) -> int:
        return 0

    def read(self, place: Place, count: int, run: RunContext) -> Read:
        position, source = place.own, place.sources[0]
        if others := (self.index - position) % self.shards:
            skipped, halt, source = self.source.skip(source, others, run)
            position += skipped
            if skipped < others:
                return (), halt, Place(position, (source,))
        elements, halt, source = self.source.read(source, 1, run)
        return elements, halt, Place(position + len(elements) + blames_value(halt), (source,))


class _Zipped(Recipe):
    """A place has the elements that the first sources have given, with None for one that failed.

    A failed element takes its partners with it, so that the sources stay in step.
    """

    KIND = "zip"

    def first(self, before: object) -> tuple[Any, ...]:
        return ()

    def read(self, place: Place, count: int, run: RunContext) -> Read:
        found, places = list(place.own), list(place.sources)
        for position in range(len(found), len(places)):
            elements, halt, places[position] = self.sources[position].read(places[position], 1, run)
            if elements or blames_value(halt):
                found.append(elements[0] if elements else None)
            if not elements:
                return (), halt, Place(tuple(found), tuple(places))
        is_whole = all(each is not None for each in found)
        return (
            [[x for each in found for x in each]] if is_whole else (),
            None,
            Place((), tuple(places)),
        )


def repeat_count(count: float | None, passes: int) -> float | None:
    if count == 0 or passes == 0:
        return 0
    return math.inf if passes < 0 else count and count * passes


def take_count(count: float | None, most: int) -> float | None:
    return count if count is None or most < 0 else min(count, most)


def skip_count(count: float | None, skipped: int) -> float | None:
    return 0 if skipped < 0 else count and max(count - skipped, 0)


def shard_count(count: float | None, shards: int, index: int) -> float | None:
    return count if count is None or count == math.inf else max(-((index - count) // shards), 0)


def zip_count(counts: Sequence[float | None]) -> float | None:
    known = [count for count in counts if count is not None]
    return min(known) if len(known) == len(counts) else None


def check_shard(shards: int, index: int) -> None:
    if not 0 <= index < shards:
        raise ValueFault(f"{shards} shards have no shard {index}")


def _or_endless(count: Array) -> float:
    return math.inf if count < 0 else int(count)


class _Counted(Reads, family=True):
    count: SideInput

    def check(self) -> None:
        super().check()
        check_integers(self.count)


class RepeatDataset(DatasetOp, _Counted):
    """`count` passes over a dataset, or endless passes if `count` is negative."""

    def recipe(self, run: RunContext, at: Operation, source: Recipe, count: Array) -> Recipe:
        known = repeat_count(source.count, int(count))
        return _Repeated(at=at, source=source, count=known, passes=_or_endless(count))


class TakeDataset(DatasetOp, _Counted):
    """The first `count` elements, or all if `count` is negative. No further element is read."""

    def recipe(self, run: RunContext, at: Operation, source: Recipe, count: Array) -> Recipe:
        known = take_count(source.count, int(count))
        return _Taken(at=at, source=source, count=known, limit=_or_endless(count))


class SkipDataset(DatasetOp, _Counted):
    """The elements after the first `count`, or none if `count` is negative."""

    def recipe(self, run: RunContext, at: Operation, source: Recipe, count: Array) -> Recipe:
        if count < 0:
            return _Taken(at=at, source=source, count=0, limit=0)
        known = skip_count(source.count, int(count))
        return _Skipped(at=at, source=source, count=known, limit=int(count))


class _ShardInputs(Reads, family=True):
    num_shards: SideInput
    index: SideInput


class ShardDataset(DatasetOp, _ShardInputs):
    """The element at `index`, and every `num_shards`th after it."""

    def check(self) -> None:
        super().check()
        check_integers(self.num_shards, self.index)

    def recipe(self, run: RunContext, at: Operation, source: Recipe, *given: Array) -> Recipe:
        shards, index = map(int, given)
        check_shard(shards, index)
        count = shard_count(source.count, shards, index)
        return _Sharded(at=at, source=source, count=count, shards=shards, index=index)


class _ZipInputs(Op, family=True):
    input_datasets: SideInputs


class ZipDataset(DatasetOp, _ZipInputs):
    """Joins one element of each of `input_datasets` into one, until any of them ends."""

    @property
    def datasets(self) -> int:
        return len(self.input_datasets)

    def check(self) -> None:
        require(bool(self.input_datasets), "it needs at least one dataset")
        handles(dtypes.variant, *self.input_datasets)

    def recipe(self, run: RunContext, at: Operation, sources: Sequence[Recipe]) -> Recipe:
        return _Zipped(
            at=at,
            sources=sources,
            components=[each for source in sources for each in source.components],
            count=zip_count([source.count for source in sources]),
        )
