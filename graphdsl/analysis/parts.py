"""Chooses a part of a graph to look at, and the sizes at which to show it."""

import fnmatch
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import attrs

from graphdsl._util import trees
from graphdsl.analysis.flows import flows
from graphdsl.analysis.summary import scopes_of
from graphdsl.errors import InvalidArgumentError, NotFoundError
from graphdsl.ir import names
from graphdsl.ir.graph import Graph, as_graph
from graphdsl.ir.locations import here, misuse
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.traversal import nested
from graphdsl.ir.types.shapes import read_sizes
from graphdsl.ir.types.sizes.dims import within_limits
from graphdsl.passes import copies

Texts: TypeAlias = str | Sequence[str] | None
Ops: TypeAlias = Operation | Output | str | Sequence[Operation | Output | str]


def find_ops(
    graph: Graph,
    name: Texts = None,
    *,
    scope: Texts = None,
    type: Texts = None,
    around: Ops | None = None,
    steps: int = 1,
) -> list[Operation]:
    """The ops that meet every condition given, in order, with those inside regions.

    `name`, `scope` and `type` are each a pattern such as "layer*", or a list of them. `around` is
    an op, a tensor, a name or a list, from which the ops may be `steps` edges back or on. A
    condition that no op meets is a NotFoundError.

    >>> with gd.Graph() as graph:
    ...     y = gd.sum(gd.tanh(gd.exp(gd.placeholder(gd.float32, ["n"], name="x"))))
    >>> gd.find_ops(graph, around="Tanh", type=["Exp", "S*"])
    [<Exp 'Exp'>, <Sum 'Sum'>]
    """
    everything = list(nested(as_graph(graph, "find_ops").operations))
    conditions: list[tuple[str, Texts, Callable[[Operation], Iterable[str]]]] = [
        ("name", name, _names),
        ("scope", scope, _scopes),
        ("type", type, lambda op: [op.type]),
    ]
    chosen = [_matching(everything, *each) for each in conditions if each[1] is not None]
    if around is not None:
        chosen.append(_near(everything, _resolved(graph, around), steps))
    return [op for op in everything if all(op in each for each in chosen)]


def _names(operation: Operation) -> list[str]:
    return [operation.name, *(n for x in operation.outputs for n in operation.env.aliases.of(x))]


def _scopes(operation: Operation) -> list[str]:
    path = scopes_of(operation)
    return ["/".join(path[:end]) for end in range(1, len(path) + 1)]


def _matching(
    operations: Sequence[Operation],
    kind: str,
    patterns: Texts,
    texts_of: Callable[[Operation], Iterable[str]],
) -> set[Operation]:
    by_text = defaultdict(list)
    for operation in operations:
        for text in texts_of(operation):
            by_text[text].append(operation)
    found: set[Operation] = set()
    for pattern in trees.flatten(patterns):
        if not isinstance(pattern, str):
            raise misuse(f"{kind} is a pattern or a list of them, not {patterns!r:.60}")
        wanted = pattern.strip("/") if kind == "scope" else pattern
        matches = re.compile(fnmatch.translate(wanted)).match
        if not (texts := [text for text in by_text if text == wanted or matches(text)]):
            hint = names.suggestion(wanted, by_text)
            raise NotFoundError(here(f"no op's {kind} matches {pattern!r}", hint=hint))
        found.update(op for text in texts for op in by_text[text])
    return found


def _near(
    operations: Sequence[Operation], starts: Sequence[Operation], steps: int
) -> set[Operation]:
    """What leads to the starts and what follows from them, but not what else that touches."""
    if type(steps) is not int or steps < 0:
        raise misuse(f"steps is a number from 0 up, not {steps!r}")
    back, on = defaultdict(list), defaultdict(list)
    for operation in operations:
        edges = [(x.op, reader) for x, reader in flows(operation)]
        for source, reader in [*edges, *((op, operation) for op in operation.control_inputs)]:
            back[reader].append(source)
            on[source].append(reader)
    found: set[Operation] = set()
    for neighbours in back, on:
        seen, edge = set(starts), set(starts)
        for _ in range(min(steps, len(operations))):
            edge = {each for op in edge for each in neighbours[op]} - seen
            seen |= edge
        found |= seen
    return found


def _resolved(graph: Graph, items: Ops) -> list[Operation]:
    """The ops that a user's list stands for. Those in regions count too."""
    by_name = {op.name: op for op in nested(graph.operations)}

    def operation(item: Any) -> Operation:
        if isinstance(item, str):
            is_own = item in by_name and item not in graph.aliases.tensors
            return by_name[item] if is_own else graph.output(item).op
        found = item.op if isinstance(item, Output) else item
        if not isinstance(found, Operation) or by_name.get(found.name) is not found:
            reason = f"expected an op, a tensor or a name of this graph, not {item!r:.60}"
            raise InvalidArgumentError(here(reason))
        return found

    return list(map(operation, trees.flatten(items)))


@attrs.frozen
class Part:
    """A graph, and those of its ops and its regions' that are shown."""

    graph: Graph
    shown: Sequence[Operation]

    @staticmethod
    def of(graph: Graph, only: Ops | None, dims: Mapping[str, int] | None) -> "Part":
        wanted = None if only is None else {op.name for op in _resolved(graph, only)}
        graph = at_sizes(graph, dims) if dims is not None else graph
        operations = nested(graph.operations)
        return Part(graph, [op for op in operations if wanted is None or op.name in wanted])


def at_sizes(graph: Graph, dims: Mapping[str, int]) -> Graph:
    """A copy in which some named sizes have values. An op that they do not suit has a fault."""
    if not (sizes := read_sizes(dims)):
        return graph
    declared = graph.size_names.declared
    for name, value in sizes.items():
        if name not in declared:
            reason = f"the graph's inputs have no size called {name!r}"
            raise InvalidArgumentError(here(reason, hint=names.suggestion(name, declared)))
        for bound in (text for fits, text in within_limits(value, declared[name]) if not fits):
            raise InvalidArgumentError(here(f"{name} cannot be {value}: its bounds say {bound}"))
    copier = copies.new_copier()
    copier.sizes.update(sizes)
    copier.copy_all(graph.operations)
    return copier.graph
