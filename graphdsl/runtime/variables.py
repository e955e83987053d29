"""Variables: the values that a session keeps between runs, and its state of random numbers."""

from __future__ import annotations

import threading
from collections.abc import Iterable
from typing import Any

import attrs
import numpy as np

from graphdsl.errors import OutOfRangeError
from graphdsl.ir.graph import Graph
from graphdsl.ir.nodes import Operation
from graphdsl.ir.traversal import needed
from graphdsl.ir.types.shapes import Shape
from graphdsl.random.keys import digest
from graphdsl.runtime.late_state import LateState
from graphdsl.runtime.plan import Plan
from graphdsl.variables import Cell, VariableOp


class _Cells(dict[Operation, Cell]):
    def __missing__(self, variable: Operation) -> Cell:
        return self.setdefault(variable, Cell(variable.name, variable.outputs[0].shape))


@attrs.define(eq=False)
class Draw:
    """The random state of a run that may wait.

    It outlives a run that is stopped, and goes into checkpoints, so that the job's numbers are the
    same whether or not it was stopped.
    """

    name: str
    number: int
    keys: dict[str, int] = attrs.field(factory=dict)
    """For each loop that the run is in, the key of its next turn."""
    has_begun: bool = False
    is_running: bool = False
    among: dict[str, Draw] = attrs.field(factory=dict)

    def end(self) -> None:
        if self.among.get(self.name) is self:
            del self.among[self.name]

    def stop(self, error: BaseException, is_undone: bool, has_committed: bool) -> None:
        self.has_begun |= has_committed or bool(self.keys)
        if not is_undone or (self.has_begun and isinstance(error, OutOfRangeError)):
            self.end()
        self.is_running = False


class Variables:
    """A cell for each variable, made when first asked for, and the state of the random numbers."""

    def __init__(self, seed: int, draws: int = 0) -> None:
        self.seed = seed
        self.draws = draws
        """How many runs have drawn random numbers. Initial values are drawn as run 0."""
        self.cells = _Cells()
        self.copies: dict[Graph, Copies] = {}
        self.unfinished: dict[str, Draw] = {}
        """The draws of runs that are waiting or were stopped, by their first op that may wait."""
        self.late = LateState()
        self.of_ops = Cell("ops", Shape(()))
        """A lock for the variables of ops' own programs, so that a checkpoint has whole steps."""
        self._lock = threading.Lock()

    def start_from(self, seed: int, draws: int, unfinished: Iterable[Draw]) -> None:
        self.seed, self.draws = seed, draws
        self.unfinished = {draw.name: draw for draw in unfinished}

    def next_draw(self) -> int:
        with self._lock:
            self.draws += 1
            return self.draws

    def go_back_to(self, draws: int) -> None:
        with self._lock:
            self.draws = draws

    def draw_for(self, name: str) -> Draw:
        """The draw of a run that may wait. It is that of a stopped one, if this run takes over."""
        with self._lock:
            found = self.unfinished.get(name)
            if found is None or found.is_running:
                self.draws += 1
                found = Draw(name, self.draws)
                self.unfinished.setdefault(name, found)
            found.is_running, found.among = True, self.unfinished
            return found

    def new_seed(self) -> int:
        """A seed for an op that has a generator of its own."""
        return digest(f"{self.seed} {self.next_draw()}")

    def supply(self, plan: Plan, draw: int) -> list[Any]:
        """The values of a plan's implicit inputs: cells, and the random keys of that draw."""
        if len(plan.variables) == len(plan.implicit):
            return list(map(self.cells.__getitem__, plan.variables))
        return [
            self.cells[op]
            if op.is_a(VariableOp)
            else np.array(digest(f"{self.seed} {draw} {op.name}"), np.uint64)
            for op in plan.implicit
        ]

    def close(self) -> None:
        self.cells, self.copies, self.late = _Cells(), {}, LateState()


class Copies:
    """The variables of a graph whose initial values read other variables.

    A session computes an initial value only when it must. For such a copy, that is before the next
    write, or the copy would get a later value than it was made from.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph, self._scanned = graph, 0
        self._waiting: list[Operation] = []
        self._lock = threading.Lock()

    def waiting(self) -> list[Operation]:
        """The copies that may not have been taken yet."""
        if self._scanned == len(self._graph) and not self._waiting:  # a scan sets `_waiting` first
            return []
        with self._lock:
            with self._graph.lock:
                new, count = self._graph.added_after(self._scanned), len(self._graph)
            self._waiting += _copies_among([op for op in new if op.is_a(VariableOp)])
            self._scanned = count
            return list(self._waiting)

    def drop(self, taken: list[Operation]) -> None:
        done = set(taken)
        with self._lock:
            self._waiting = [op for op in self._waiting if op not in done]


def _copies_among(variables: list[Operation]) -> list[Operation]:
    reading: set[Operation] = set()
    for op in needed([each.inputs[0] for each in variables], (), initial_values=False):
        if op.is_a(VariableOp) or any(x.op in reading for x in op.inputs):
            reading.add(op)
    return [each for each in variables if each.inputs[0].op in reading]
