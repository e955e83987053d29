"""Variables whose initial values read other variables."""

import threading

from graphdsl.ir.graph import Graph
from graphdsl.ir.nodes import Operation
from graphdsl.ir.traversal import needed
from graphdsl.variables import is_variable


class Copies:
    """A session computes an initial value only when it must. For a copy of another variable, that
    is before the next write, or the copy would get a later value than it was made from.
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
            self._waiting += _copies_among(list(filter(is_variable, new)))
            self._scanned = count
            return list(self._waiting)

    def drop(self, taken: list[Operation]) -> None:
        done = set(taken)
        with self._lock:
            self._waiting = [op for op in self._waiting if op not in done]


def _copies_among(variables: list[Operation]) -> list[Operation]:
    reading: set[Operation] = set()
    for op in needed([each.inputs[0] for each in variables], (), initial_values=False):
        if is_variable(op) or any(x.op in reading for x in op.inputs):
            reading.add(op)
    return [each for each in variables if each.inputs[0].op in reading]
