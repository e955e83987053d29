"""Orders a GraphDef's nodes, in which a loop is a cycle."""

import functools
from collections.abc import Mapping

from graphdsl.formats.importer import schedule
from graphdsl.formats.importer.definitions import Definition


def closes_loop(node: Definition | None) -> bool:
    return node is not None and node.op == "NextIteration"


def _is_back_edge(reader: Definition, source: Definition) -> bool:
    return reader.op == "Merge" and closes_loop(source)


needed = functools.partial(schedule.needed, is_back_edge=_is_back_edge)


def sinks(nodes: Mapping[str, Definition]) -> list[str]:
    """The nodes that no other needs."""
    used = {name for each in nodes.values() for name in each.needs}
    messages = (each.attrs["data"] for each in nodes.values() if each.op == "Assert")
    used.update(ref.node for refs in messages for ref in refs)
    return [name for name in nodes if name not in used]
