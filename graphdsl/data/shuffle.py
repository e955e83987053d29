"""Shuffling, in the order that TensorFlow gives for the same seeds."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from graphdsl.data.elements import Element
from graphdsl.data.handles import DummyHandle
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
from graphdsl.host.items import END
from graphdsl.ir.nodes import Operation
from graphdsl.ir.opdef.constraints import ValueFault, handles
from graphdsl.ir.opdef.fields import SideInput
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.dtypes import Array
from graphdsl.runtime.executor import executor_of

_WHOLE_INPUT = -2
_WORD = 2**32 - 1
_BLOCKS = 256  # of four words, made at a time
_PAGE = 64  # elements in a page, and pages in a book


def philox_word(seed: int, stream: int, position: int) -> int:
    """An output of Philox4x32-10 (Salmon et al.), with `stream` in the counter's high half."""
    batch, within = divmod(position, 4 * _BLOCKS)
    return _philox_words(seed, stream, batch * _BLOCKS)[within]


@functools.lru_cache(16)
def _philox_words(seed: int, stream: int, first: int) -> Sequence[int]:
    counts = np.arange(first, first + _BLOCKS, dtype=np.uint64)
    a: Array = counts & _WORD
    b: Array = counts >> 32
    c: Array = np.full(_BLOCKS, stream & _WORD, np.uint64)
    d: Array = np.full(_BLOCKS, stream >> 32 & _WORD, np.uint64)
    low, high = seed & _WORD, seed >> 32 & _WORD
    for _ in range(10):
        p, q = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = q >> 32 ^ b ^ low, q & _WORD, p >> 32 ^ d ^ high, p & _WORD
        low, high = (low + 0x9E3779B9) & _WORD, (high + 0xBB67AE85) & _WORD
    return tuple(np.stack([a, b, c, d], axis=1).ravel().tolist())


class _Buffer:
    """A queue of elements, in books of pages. A change copies one of each, so old places stay."""

    def __init__(self, books: Sequence[Any], start: int, size: int) -> None:
        self._books, self._start, self.size = list(books), start, size
        self._copied: dict[int, list[Any]] = {}

    def _own(self, holder: list[Any], index: int) -> list[Any]:
        """The book or page at an index, as a list that no earlier place has."""
        if id(found := holder[index]) not in self._copied:
            found = holder[index] = list(found) if found else [None] * _PAGE
            self._copied[id(found)] = found
        return self._copied[id(found)]

    def _exchange(self, position: int, element: Element | None) -> Any:
        page, line = divmod(self._start + position, _PAGE)
        book, page = divmod(page, _PAGE)
        if book == len(self._books):
            self._books.append(None)
        lines = self._own(self._own(self._books, book), page)
        old, lines[line] = lines[line], element
        return old

    def append(self, element: Element) -> None:
        self._exchange(self.size, element)
        self.size += 1

    def pop(self, position: int) -> Element:
        """Removes an element, and moves the first into its place."""
        first = self._exchange(0, None)
        chosen: Element = self._exchange(position, first) if position else first
        self._start, self.size = self._start + 1, self.size - 1
        return chosen

    def frozen(self) -> tuple[Any, ...]:
        passed, start = divmod(self._start, _PAGE * _PAGE)
        del self._books[:passed]
        return self._books, start, self.size


class _Shuffled(Stage):
    """A place has the seeds, the number of the pass, how many it has drawn, and the buffer."""

    KIND = "shuffle"

    size: float
    seeds: tuple[int, int]
    reshuffles: bool
    _passes: int = attrs.field(default=0, init=False)

    def first(self, before: Any) -> tuple[Any, ...]:
        seeds, number = (before[0], before[1] + 1) if before else (self.seeds, self._passes)
        self._passes = max(self._passes, number + 1)
        return seeds, number, 0, ((), 0, 0)

    def read(self, place: Place, count: int, run: RunContext) -> Read:
        (seeds, number, drawn, held), source = place.own, place.sources[0]
        buffer, halt = _Buffer(*held), None
        goal = int(min(self.size + count - 1, buffer.size + AT_ONCE))
        while buffer.size < goal and not halt:
            elements, halt, source = self.source.read(source, goal - buffer.size, run)
            if not elements:
                break
            for element in elements:
                buffer.append(element)
        seed, stream = seeds
        if self.reshuffles:
            seed, stream = (philox_word(seeds[0], seeds[1], 2 * number + i) for i in range(2))
        chosen: list[Element] = []
        while len(chosen) < count and buffer.size >= (1 if halt is END else self.size):
            word = philox_word(seed, stream, drawn + len(chosen))
            chosen.append(buffer.pop(word % int(min(buffer.size, self.size))))
        own = seeds, number, drawn + len(chosen), buffer.frozen()
        return chosen, None if len(chosen) == count else halt, Place(own, (source,))


class DummySeedGenerator(DummyHandle):
    """A placeholder seed generator, with which `ShuffleDatasetV3` draws its own seeds."""


class _ShuffleInputs(Reads, family=True):
    buffer_size: SideInput
    seed: SideInput
    seed2: SideInput
    seed_generator: SideInput


class ShuffleDatasetV3(DatasetOp, _ShuffleInputs):
    """Draws each element at random from the next `buffer_size`, or from all if that is -2.

    With both seeds 0, the order comes from the session's seed.
    """

    reshuffle_each_iteration: bool = True

    def check(self) -> None:
        super().check()
        check_integers(self.buffer_size, self.seed, self.seed2)
        handles(dtypes.resource, self.seed_generator)

    def recipe(self, run: RunContext, at: Operation, source: Recipe, *given: Array) -> Recipe:
        size, seed, seed2 = map(int, given[:3])
        if size < 1 and size != _WHOLE_INPUT:
            raise ValueFault(f"the buffer holds at least 1 element, or is -2 for all, not {size}")
        if size == _WHOLE_INPUT and source.count == math.inf:
            raise ValueFault("the whole of an endless dataset cannot be shuffled")
        seed = seed if seed or seed2 else run.once(at, executor_of(run).variables.new_seed)
        return _Shuffled(
            at=at,
            source=source,
            size=size if size > 0 else math.inf,
            seeds=(seed, seed2),
            reshuffles=self.reshuffle_each_iteration,
        )
