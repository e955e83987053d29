"""Shuffling, in the order that TensorFlow gives for the same seeds."""

import itertools
import math
import threading
from collections.abc import Iterator

import numpy as np

from graphdsl.data.handles import DummyHandle
from graphdsl.data.recipes import Cursor, DatasetOp, Element, Over, Reads, Recipe, check_integers
from graphdsl.host.context import RunContext
from graphdsl.ir.nodes import Operation
from graphdsl.ir.opdef.constraints import ValueFault, handles
from graphdsl.ir.opdef.fields import SideInput
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.dtypes import Array
from graphdsl.runtime.executor import executor_of

_WHOLE_INPUT = -2
_WORD = 2**32 - 1
_BLOCKS = 256  # made at a time


def philox_words(seed: int, stream: int) -> Iterator[int]:
    """The output of Philox4x32-10 (Salmon et al.), with `stream` in the counter's high half."""
    for first in itertools.count(0, _BLOCKS):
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
        yield from np.stack([a, b, c, d], axis=1).ravel().tolist()


class _Shuffling(Over):
    def __init__(self, source: Cursor, size: float, words: Iterator[int]) -> None:
        super().__init__(source)
        self._size, self._words = size, words
        self._buffer: list[Element] = []
        self._start = 0  # the elements before this position have been returned

    def next(self, run: RunContext) -> Element | None:
        buffer = self._buffer
        self.source.fill(buffer, self._start + self._size, run)
        if self._start == len(buffer):
            return None
        chosen = self._start + next(self._words) % (len(buffer) - self._start)
        element, buffer[chosen] = buffer[chosen], buffer[self._start]
        self._start += 1
        if 2 * self._start > len(buffer):
            del buffer[: self._start]
            self._start = 0
        return element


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
        seed = seed if seed or seed2 else executor_of(run).variables.new_seed()
        seeds, lock = philox_words(seed, seed2), threading.Lock()

        def start() -> Cursor:
            with lock:
                own = (next(seeds), next(seeds)) if self.reshuffle_each_iteration else (seed, seed2)
            return _Shuffling(source.start(), size if size > 0 else math.inf, philox_words(*own))

        return Recipe(source.components, source.count, start)
