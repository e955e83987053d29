"""Sorts a graph's ops into nested boxes, and gives each box the edges between its members."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import attrs

from graphdsl.analysis.flows import flows
from graphdsl.analysis.parts import Part
from graphdsl.analysis.summary import scopes_of
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.opdef.builtin import Const
from graphdsl.ir.traversal import nested

_MOST_MEMBERS = 100  # Graphviz's time grows faster than a box's size, and so does a reader's
_MOST_PORTS = _MOST_LOOSE = 8
_LARGE = 20  # ops in a scope that stays in view when what is around it is divided


@attrs.frozen
class Port:
    """A tensor that enters a box or leaves it. None stands for all that have no port to spare."""

    tensor: Output | None = attrs.field(eq=id)  # == on tensors would add an op
    enters: bool


Member: TypeAlias = "Box | Operation | Port"


@attrs.define(eq=False)
class Box:
    """A scope, or a stretch of one that has too many members."""

    label: str
    members: list["Box | Operation"] = attrs.field(factory=list)
    ports: dict[Port, None] = attrs.field(factory=dict)
    edges: dict[tuple[Member, Member], bool] = attrs.field(factory=dict)
    """Whether each carries a tensor, and is not just a control input."""

    def port(self, x: Output, enters: bool) -> Port:
        port = Port(x, enters)
        if port not in self.ports and sum(p.enters == enters for p in self.ports) >= _MOST_PORTS:
            port = Port(None, enters)
        self.ports[port] = None
        return port


class Nest:
    """The boxes of a part. A constant has no place of its own, but shows in its readers'."""

    def __init__(self, part: Part) -> None:
        shown = set(part.shown)
        edges = [e for op in nested(part.graph.operations) for e in flows(op) if e[1] in shown]
        self.readers = {x.op: reader for x, reader in reversed(edges) if _is_plain_constant(x.op)}
        """The first reader of each constant."""
        self.root = _tidied(_by_scope([op for op in part.shown if op not in self.readers]))
        self.boxes = list(_boxes(self.root))
        self._parents = {member: box for box in self.boxes for member in box.members}
        for x, reader in edges:
            if x.op not in self.readers:
                self._connect(x.op, reader, x)
        for operation in part.shown:
            for earlier in operation.control_inputs:
                if earlier in self._parents and operation in self._parents:
                    self._connect(earlier, operation, None)

    def _path(self, operation: Operation) -> list[Box | Operation]:
        path: list[Box | Operation] = [operation]
        while path[-1] in self._parents:
            path.append(self._parents[path[-1]])
        return path

    def _connect(self, source: Operation, reader: Operation, x: Output | None) -> None:
        """Adds the edge to the smallest box that has both ends, and its ports to those inside."""
        up, down = self._path(source), self._path(reader)
        around = None
        while up and down and up[-1] is down[-1]:
            around, _ = up.pop(), down.pop()
        if isinstance(around, Box):
            around.edges[up[-1], down[-1]] = x is not None or around.edges.get(
                (up[-1], down[-1]), False
            )
        for path, enters in ((up, False), (down, True)) if x is not None else ():
            for member, box in itertools.pairwise(path):
                assert isinstance(box, Box) and x is not None
                port = box.port(x, enters)
                box.edges[(port, member) if enters else (member, port)] = True


def _is_plain_constant(operation: Operation) -> bool:
    return operation.is_a(Const) and not operation.control_inputs and not operation.signature.fault


def _scopes(operation: Operation) -> tuple[str, ...]:
    return tuple(scopes_of(operation))


def _by_scope(operations: Sequence[Operation]) -> Box:
    boxes: dict[tuple[str, ...], Box] = {(): Box("")}
    paths = set(map(_scopes, operations))
    scopes = {"/".join(path[: end + 1]) for path in paths for end in range(len(path))}
    unread = Counter(_scopes(op) for op in operations if _is_plain_constant(op))
    for operation in operations:
        path = _scopes(operation)
        if operation.name in scopes:  # as a loop is named like the scope of its body
            path = tuple(operation.name.split("/"))
        elif _is_plain_constant(operation) and unread[path] > _MOST_LOOSE:
            path = (*path, "constants that nothing reads")
        for end in range(1, len(path) + 1):
            if path[:end] not in boxes:
                boxes[path[:end]] = Box(path[end - 1])
                boxes[path[: end - 1]].members.append(boxes[path[:end]])
        boxes[path].members.append(operation)
    return boxes[()]


def _tidied(box: Box) -> Box:
    """Joins a scope with its only member, and divides one that has too many."""
    members: list[Box | Operation] = []
    for member in box.members:
        inner = _tidied(member) if isinstance(member, Box) else None
        if inner is not None and len(inner.members) == 1:
            (only,) = inner.members
            if isinstance(only, Box):
                only.label = f"{inner.label}/{only.label}"
            members.append(only)
        else:
            members.append(member)
    if len(members) > _MOST_MEMBERS:
        runs = itertools.groupby(members, lambda each: _count(each) >= _LARGE)
        members = [m for is_large, run in runs for m in (run if is_large else _stretches([*run]))]
    while len(members) > _MOST_MEMBERS:
        members = _stretches(members)
    box.members = members
    return box


def _stretches(members: list[Box | Operation]) -> list[Box | Operation]:
    """Boxes of equal size for members in a row, unless they are few."""
    if len(members) <= _MOST_LOOSE:
        return members
    step = math.ceil(len(members) / math.ceil(len(members) / _MOST_MEMBERS))
    parts = (members[start : start + step] for start in range(0, len(members), step))
    return [Box(f"ops from {_first_name(each[0])}", each) for each in parts]


def _count(member: Box | Operation) -> int:
    return sum(map(_count, member.members)) if isinstance(member, Box) else 1


def _first_name(member: Box | Operation) -> str:
    if isinstance(member, Box):
        return member.label.removeprefix("ops from ")
    return member.name.rpartition("/")[2]


def _boxes(box: Box) -> Iterator[Box]:
    yield box
    for member in box.members:
        if isinstance(member, Box):
            yield from _boxes(member)
