"""Pairs the ops of two graphs by their structure, since a number in a name may be automatic."""

import re
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from graphdsl.ir.graph import Graph
from graphdsl.ir.nodes import Operation
from graphdsl.ir.opdef.builtin import Const, Parameter, Placeholder
from graphdsl.ir.opdef.fields import OpField
from graphdsl.ir.regions import Region
from graphdsl.ir.text.printer import Writer
from graphdsl.ir.traversal import predecessors
from graphdsl.ir.types import conversion
from graphdsl.ir.types.dtypes import Array

_NUMBERING = re.compile(r"(?:_[0-9]+)+(?=/|$|[.:][0-9])")

_Key = Callable[[Operation], Hashable]


class Fingerprints(Writer):
    """Attributes as short texts that differ whenever the values do."""

    def array(self, array: Array) -> str:
        return conversion.fingerprint(array)

    def region(self, region: Any) -> str:
        return "a region"  # whose ops are compared by themselves

    def data(self, data: bytes) -> str:
        return repr(data)

    def other(self, value: Any, field: OpField) -> str:
        return (
            f"{super().other(value, field)} at {id(value):#x}" if callable(value) else repr(value)
        )


def match(a: Graph, b: Graph, writer: Fingerprints) -> dict[Operation, Operation]:
    """Maps each op of `a` that is still in `b` to its counterpart there."""
    return _Matcher(a.operations, b.operations, writer).pairs()


def _stem(operation: Operation) -> str:
    return _NUMBERING.sub("", operation.path)


class _Matcher:
    """Pairs the ops that match for certain, then spreads from each pair to its neighbours."""

    def __init__(self, a: Sequence[Operation], b: Sequence[Operation], writer: Writer) -> None:
        self._a, self._b = a, b
        self._is_same_call = len({sum(op.is_a(Parameter) for op in ops) for ops in (a, b)}) == 1
        self._partner: dict[Operation, Operation] = {}
        self._matched: list[Operation] = []
        self._kind: dict[Operation, int] = {}  # the name without its numbers, and the type
        self._label: dict[Operation, int] = {}  # and the attributes
        self._weights: dict[Operation, int] = {}  # and the constants that it reads
        self._upstream: dict[Operation, int] = {}  # and all that it is computed from
        self._downstream: dict[Operation, int] = {}  # and all that is computed from it
        self._readers: dict[Operation, list[tuple[int, Operation]]] = {op: [] for op in (*a, *b)}
        numbers: dict[Hashable, int] = {}

        def number(*key: Hashable) -> int:
            return numbers.setdefault(key, len(numbers))

        for op in self._readers:
            attrs = writer.attributes(op.spec).items()
            needs = predecessors(op)
            self._kind[op] = number(_stem(op), op.type)
            self._label[op] = label = number(
                self._kind[op], *((k, _NUMBERING.sub("", v)) for k, v in attrs)
            )
            leaves = (self._label[each] if each.is_a(Const) else None for each in needs)
            self._weights[op] = number("weights", label, *leaves)
            sources = (self._upstream[each] for each in needs)
            self._upstream[op] = number("up", label, *sources, *(x.index for x in op.inputs))
            for position, each in enumerate(needs):
                self._readers[each].append((position, op))
        for op in reversed(self._readers):
            readers = sorted((i, self._downstream[reader]) for i, reader in self._readers[op])
            self._downstream[op] = number("down", self._weights[op], *readers)

    def pairs(self) -> dict[Operation, Operation]:
        up, down = self._upstream, self._downstream
        numbered = {_stem(op) for op in self._readers if _stem(op) != op.path}
        alike: list[_Key] = [self._weights.get, self._label.get, self._kind.get]
        blocks = {op.env for op in self._readers if op.is_a(Parameter) and self._is_same_call}
        places = {
            x.op: i for b in blocks if isinstance(b, Region) for i, x in enumerate(b.parameters)
        }
        certain: list[_Key] = [
            places.get,
            lambda op: op.name if op.is_a(Placeholder) and is_named_by_user(op) else None,
            lambda op: (up[op], down[op]),
            up.get,
            down.get,
            self._weights.get,
        ]
        for key in certain:
            self._join_unique(key)
            self._spread([self._weights.get], 0)
        self._join_unique(lambda op: None if _stem(op) in numbered else op.path)
        for count in range(1, len(alike) + 1):
            self._spread(alike[:count], 0)
        likely: list[_Key] = [
            lambda op: (op.path, up[op], down[op]),
            lambda op: (up[op], down[op]),
            lambda op: (op.path, self._label[op]),
            self._label.get,
            lambda op: (op.path, op.type),
        ]
        for key in likely:
            waiting = self._grouped(self._b, key)
            for op in self._a:
                others = waiting.get(key(op), deque())
                while others and others[0] in self._partner:
                    others.popleft()
                if others and op not in self._partner:
                    self._join(op, others.popleft())
                    self._spread(alike, len(self._matched) - 1)
        return {op: self._partner[op] for op in self._a if op in self._partner}

    def _join(self, old: Operation, new: Operation) -> None:
        self._partner[old], self._partner[new] = new, old
        self._matched.append(old)

    def _grouped(self, ops: Iterable[Operation], key: _Key) -> dict[Hashable, deque[Operation]]:
        groups: dict[Hashable, deque[Operation]] = {}
        for op in ops:
            if op not in self._partner and (found := key(op)) is not None:
                groups.setdefault(found, deque()).append(op)
        return groups

    def _join_unique(self, key: _Key) -> None:
        theirs = self._grouped(self._b, key)
        for found, ours in self._grouped(self._a, key).items():
            if len(ours) == len(theirs.get(found, ())) == 1:
                self._join(ours[0], theirs[found][0])

    def _spread(self, keys: Sequence[_Key], start: int) -> None:
        """Pairs the neighbours of the pairs from `start` on, where they agree in some key."""
        while start < len(self._matched):
            old, start = self._matched[start], start + 1
            new = self._partner[old]
            for key in keys:
                for x, y in zip(predecessors(old), predecessors(new), strict=False):
                    if x not in self._partner and y not in self._partner and key(x) == key(y):
                        self._join(x, y)
                theirs: dict[Hashable, deque[Operation]] = {}
                for position, y in self._readers[new]:
                    theirs.setdefault((position, key(y)), deque()).append(y)
                for position, x in self._readers[old]:
                    others = theirs.get((position, key(x)))
                    while others and x not in self._partner:
                        if (y := others.popleft()) not in self._partner:
                            self._join(x, y)


def is_named_by_user(op: Operation) -> bool:
    """Whether an op's name is other than its type with an automatic number."""
    return _stem(op).rpartition("/")[2] != op.type
