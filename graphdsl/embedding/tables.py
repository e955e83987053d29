"""One table in a session: pads what the host has to a few sizes, and runs the table's programs."""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from graphdsl.embedding.batches import Lookup
from graphdsl.embedding.config import Table
from graphdsl.embedding.layout import Layout, rounded_up
from graphdsl.embedding.machine import Machine
from graphdsl.embedding.programs import Piece, TableGraph
from graphdsl.host.context import RunContext
from graphdsl.host.kernels import Runner
from graphdsl.ir.types.dtypes import Array
from graphdsl.runtime.transfers import on_host

_FEWEST = 64  # ids in a program
_MOST_UPDATED = 2**18  # elements
_MOST_MOVED = 2**22  # elements of a slot that a load or a retrieve moves at once


def bucket(count: int) -> int:
    """The size that `count` ids are padded to: a power of two, so that few programs are needed."""
    return max(_FEWEST, 1 << (count - 1).bit_length())


def ids_at_once(table: Table) -> int:
    """The ids in one part of an update. Parts that fit a CPU's cache halve the update's time."""
    return bucket(_MOST_UPDATED // table.dimension)


def _parts(ids: Array, most: int) -> Iterator[slice]:
    """Cuts sorted ids so that equal ones stay together."""
    start = 0
    while start < len(ids):
        stop = (
            len(ids) if start + most >= len(ids) else int(np.searchsorted(ids, ids[start + most]))
        )
        stop = max(stop, int(np.searchsorted(ids, ids[start], "right")))
        yield slice(start, stop)
        start = stop


def _padded(array: Array, size: int, fill: float, dtype: Any) -> Array:
    whole = np.empty((size, *array.shape[1:]), dtype)
    whole[: len(array)], whole[len(array) :] = array, fill
    return whole


def sliced(slots: Sequence[Array]) -> Callable[[slice], list[Array]]:
    return lambda part: [array[part] for array in slots]


class HeldTable:
    """One table in a session. It pads the host's ids, and runs the programs of its TableGraph."""

    def __init__(self, table: Table, layout: Layout, machine: Machine) -> None:
        self.table, self._layout, self._machine = table, layout, machine
        self._past_end = layout.rows(table)
        self._graph = TableGraph(table, self._past_end, machine.mesh)
        self._programs: dict[object, Runner] = {}
        self._lock = threading.Lock()

    def _run(
        self, build: Callable[..., Piece], key: Any, given: list[Any], run: RunContext
    ) -> Sequence[Any]:
        with self._lock:
            if (build, key) not in self._programs:
                piece = build(self._graph, *key)
                self._programs[build, key] = self._machine.program(*piece)
        return self._programs[build, key](given, run)

    def _rows(self, ids: Array, size: int) -> Array:
        rows = self._layout.rows_of(self.table, ids)
        return _padded(rows, size, self._past_end, self._graph.index_dtype)

    def reserve(self, run: RunContext) -> None:
        """Allocates the table's variables by reading a row, and waits until they exist."""
        self.retrieve(range(1), 1, run)

    def free(self) -> None:
        self._machine.forget([v.op for v in self._graph.variables])

    def lookup(self, each: Lookup, run: RunContext) -> Any:
        size = bucket(len(each.ids))
        given = [
            self._rows(each.ids, size),
            _padded(each.samples, size, math.prod(each.shape), np.int32),
            _padded(each.scales, size, 0, np.float32),
            np.empty((*each.shape, 0), bool),
        ]
        return self._run(TableGraph.lookup, (len(each.shape),), given, run)[0]

    def update(self, pairs: Sequence[tuple[Lookup, Any]], rate: Any, run: RunContext) -> None:
        """Applies the optimiser. `pairs` has each lookup with the gradient of its activations."""
        lookups, gradients = zip(*pairs, strict=True)
        starts = np.cumsum([0, *(math.prod(each.shape) for each in lookups)])
        samples = np.concatenate(
            [each.samples + n for each, n in zip(lookups, starts, strict=False)]
        )
        ids = np.concatenate([each.ids for each in lookups])
        scales, order = np.concatenate([each.scales for each in lookups]), np.argsort(ids)
        ids, samples, scales = ids[order], samples[order], scales[order]
        ranks = tuple(len(each.shape) for each in lookups)
        for part in _parts(ids, ids_at_once(self.table)):
            is_first, size = np.diff(ids[part], prepend=-1) != 0, bucket(part.stop - part.start)
            # If there is any padding, the last row is padding too, so it can be summed there.
            given = [
                self._rows(ids[part][is_first], size),
                _padded(samples[part], size, 0, np.int32),
                _padded(scales[part], size, 0, np.float32),
                _padded(is_first.cumsum() - 1, size, size - 1, np.int32),
            ]
            self._run(TableGraph.update, (ranks,), [*given, rate, *gradients], run)

    def _steps(self, most: int) -> tuple[range, int]:
        """The starts and the size of a transfer's chunks, which are the same in every process."""
        rows = min(most, max(_MOST_MOVED // self.table.dimension, 1))
        size = rounded_up(rows, self._machine.devices)
        return range(0, most, size), size

    def load(
        self, ids: range, most: int, values: Callable[[slice], Sequence[Array]], run: RunContext
    ) -> None:
        """Writes the rows `ids`, in chunks.

        `values` gives each slot's rows for a slice of `ids`. No process has over `most` ids.
        """
        starts, size = self._steps(most)
        for start in starts:
            own = ids[(part := slice(start, start + size))]
            given = [_padded(array, size, 0, np.float32) for array in values(part)]
            rows = self._rows(np.arange(own.start, own.stop, own.step), size)
            self._run(TableGraph.load, (), [rows, *given], run)

    def retrieve(self, ids: range, most: int, run: RunContext) -> list[Array]:
        whole = [np.empty((len(ids), self.table.dimension), np.float32) for _ in self.table.slots]
        starts, size = self._steps(most)
        for start in starts:
            own, first = ids[start : start + size], self._machine.process * size
            rows = self._rows(np.arange(own.start, own.stop, own.step), size)
            for array, found in zip(
                whole, self._run(TableGraph.retrieve, (), [rows], run), strict=True
            ):
                array[start : start + size] = on_host(found, None)[first : first + len(own)]
        return whole
