"""Variables whose initial values read other variables."""

import threading
from collections.abc import Sequence

from graphdsl.control.variables import is_variable
from graphdsl.ir.graph import Graph
from graphdsl.ir.nodes import Operation
from graphdsl.ir.pruning import needed


class Copies:
    """A session computes an initial value only when it must. For a copy of another variable, that
    is before the other is next written, or the copy would get a later value than it was made from.
    """

    def __init__(self) -> None:
        self._waiting: dict[Operation, list[Operation]] = {}
        self._scanned: dict[Graph, int] = {}
        self._lock = threading.Lock()

    def of(self, variables: Sequence[Operation]) -> list[Operation]:
        """The copies of some variables of one graph that may not have been taken yet."""
        graph = variables[0].env
        assert isinstance(graph, Graph)
        if not self._waiting and self._scanned.get(graph) == len(graph):
            return []
        with self._lock:
            self._scan(graph)
            return [copy for each in variables for copy in self._waiting.get(each, ())]

    def drop(self, variables: Sequence[Operation], taken: Sequence[Operation]) -> None:
        done = set(taken)
        with self._lock:
            for each in variables:
                if left := [op for op in self._waiting.pop(each, ()) if op not in done]:
                    self._waiting[each] = left

    def _scan(self, graph: Graph) -> None:
        with graph.lock:
            new, count = graph.added_after(self._scanned.get(graph, 0)), len(graph)
        for copy in filter(is_variable, new):
            for source in filter(is_variable, needed(copy.inputs, (), initial_values=False)):
                self._waiting.setdefault(source, []).append(copy)
        self._scanned[graph] = count
