"""Marks, which says what colours an op in a picture: a fault, a change, or its time."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol

import attrs

from graphdsl.analysis.differences import GraphDiff
from graphdsl.errors import Diagnostic, InvalidArgumentError
from graphdsl.ir.check import validation
from graphdsl.ir.graph import Graph
from graphdsl.ir.locations import here, misuse
from graphdsl.ir.nodes import Operation
from graphdsl.ir.opdef.builtin import Const
from graphdsl.ir.text.printer import MOST_ELEMENTS
from graphdsl.ir.traversal import nested


class Times(Protocol):
    """What a picture needs of a profile."""

    @property
    def ops(self) -> Mapping[str, float]: ...


@attrs.frozen
class Marks:
    """Each mapping is by the names of ops."""

    faults: Mapping[str, Diagnostic]
    changes: Mapping[str, Sequence[str]]
    """What a diff says of each op that it lists. For one that was added, that is nothing."""
    removed: Sequence[str]
    seconds: Mapping[str, float]

    @staticmethod
    def of(graph: Graph, diff: GraphDiff | None, profile: Times | None) -> "Marks":
        if not isinstance(diff, GraphDiff | None):
            raise misuse(f"diff is what gd.diff_graphs gives, not a {type(diff).__name__}")
        if profile is not None and not isinstance(getattr(profile, "ops", None), Mapping):
            raise misuse(f"profile is what gd.profile gives, not a {type(profile).__name__}")
        diff = diff or GraphDiff([], [], [])
        changes: dict[str, Sequence[str]] = {op.name: [] for op in nested(diff.added)}
        for change in diff.changed:
            changes[change.name] = [f"{k}: {a} → {b}" for k, (a, b) in change.differences.items()]
            if change.new.is_a(Const) and change.new.attrs["value"].size > MOST_ELEMENTS:
                changes[change.name] = ["its elements or its type"]  # a page holds no weights
        names = {op.name for op in nested(graph.operations)}
        for what, marked in {"diff": changes, "profile": profile.ops if profile else {}}.items():
            if marked and names.isdisjoint(marked):
                raise InvalidArgumentError(here(f"the {what} has none of this graph's ops"))
        return Marks(
            {each.op_name: each for each in validation.faults(graph.operations)},
            changes,
            [op.name for op in diff.removed],
            {} if profile is None else profile.ops,
        )

    def reason(self, operation: Operation) -> str:
        """The op's fault in a line, or nothing."""
        fault = self.faults.get(operation.name)
        return fault.headline.removeprefix(f"{operation.name}: ") if fault else ""

    def change(self, operations: Iterable[Operation]) -> str:
        """Whether these ops are all "added", or else some "changed", or neither."""
        found = [self.changes.get(op.name) for op in operations]
        if all(each is None for each in found):
            return ""
        return "added" if all(each == [] for each in found) else "changed"

    def time(self, operations: Iterable[Operation]) -> float:
        return sum(self.seconds.get(op.name, 0) for op in operations)
