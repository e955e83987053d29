"""One error for all the nodes that could not be converted."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from graphdsl.errors import LoadError, ValidationError
from graphdsl.formats.importer.definitions import Definition
from graphdsl.formats.importer.translation import Importer, NodeError, has_wrong_dtypes
from graphdsl.ir.check import validation
from graphdsl.ir.graph import Graph

_WAYS_OUT = (
    "cut these out with load(inputs=..., outputs=...), "
    "or write converters for them with gd.extend.converter"
)


class Group(NamedTuple):
    """Nodes of one op that fail alike. If there is no reason, the op has no converter."""

    op: str
    reason: str
    hint: str
    nodes: list[Definition]

    @property
    def message(self) -> str:
        if self.reason:
            return f"{self.op} ({count(self.nodes)}) cannot be converted: {self.reason}"
        return f"the op {self.op!r} is not supported ({count(self.nodes)})"


def grouped(
    errors: Sequence[NodeError], unsupported: Iterable[Definition], graph: Graph
) -> list[Group]:
    """The failures, the commonest first. Raises the graph's faults if they may be the cause."""
    groups: dict[tuple[str, str, str], list[Definition]] = {}
    for node in unsupported:
        groups.setdefault((node.op, "", ""), []).append(node)
    of_any_dtype = (op for op in graph.operations if not has_wrong_dtypes(op))
    if not groups and (faults := validation.faults(of_any_dtype)):
        raise ValidationError(faults)
    for error in (error for error in errors if error.reason):
        groups.setdefault((error.node.op, error.reason, error.hint), []).append(error.node)
    return sorted(
        (Group(*key, nodes) for key, nodes in groups.items()), key=lambda g: -len(g.nodes)
    )


def report(importer: Importer, found: Sequence[tuple[Definition, str, str]]) -> LoadError:
    """The error for some nodes, each with a message and a hint."""
    return LoadError(
        importer.location(node).diagnostic(node.name, message, [f"hint: {hint}"] * bool(hint))
        for node, message, hint in found
    )


def explained(importer: Importer, groups: Sequence[Group]) -> LoadError:
    """Nodes that fail alike are counted, and one of them is named."""
    hints = [*(each.hint for each in groups[:-1]), groups[-1].hint or _WAYS_OUT]
    return report(
        importer, [(g.nodes[0], g.message, h) for g, h in zip(groups, hints, strict=True)]
    )


def count(nodes: Sequence[Definition]) -> str:
    return f"{len(nodes):,} nodes" if nodes[1:] else "1 node"
