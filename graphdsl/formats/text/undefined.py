"""Explains a name that no earlier line defines: it is misspelt, comes later, or makes a cycle."""

import itertools
import re
from collections.abc import Iterator

from graphdsl.errors import LoadError
from graphdsl.formats.text.scanner import Scanner
from graphdsl.ir import names
from graphdsl.ir.graph import Graph

_DEFINITION = re.compile(rf"^[ \t]*+((?>{names.PATH}))[ \t]*+[:=]", re.MULTILINE)
_MENTION = re.compile(rf'"(?:[^"\\\n]|\\.)*+"?|#.*|((?>{names.PATH}))(\[|[ \t]*[=(])?')
_MOST_SHOWN = 8


def definitions(text: str) -> Iterator[tuple[str, int]]:
    """Each name that starts a statement, and where it ends. This is a glance, not a parse."""
    return ((match[1], match.end(1)) for match in _DEFINITION.finditer(text))


def error(scan: Scanner, name: str, at: int, graph: Graph) -> LoadError:
    defined = list(definitions(scan.text))
    prefix = graph.scope.names.prefix
    first = max((position for _, position in defined if position <= at), default=0)
    later = {
        each: position
        for each, position in defined
        if position >= first and prefix + each not in graph
    }
    if name not in later:
        if scan.is_done:
            return scan.unexpected("the rest of the line")
        hint = names.suggestion(name, (each for each, _ in defined))
        return scan.error(f"no op is called {name!r}", at, [hint and f"hint: {hint}"])
    if cycle := _path(scan.text, later, name, scan.op_name.removeprefix(prefix)):
        shown = [*cycle[: _MOST_SHOWN - 1], "...", cycle[-1]] if cycle[_MOST_SHOWN:] else cycle
        return scan.error(f"there is a cycle: {' needs '.join([scan.op_name, *shown])}", at)
    reason = f"{name!r} is used before line {scan.location(later[name]).line}, which defines it"
    return scan.error(reason, at, ["hint: write each op after its inputs"])


def _path(text: str, starts: dict[str, int], source: str, target: str) -> list[str]:
    import networkx

    needs: networkx.DiGraph[str] = networkx.DiGraph()
    needs.add_nodes_from([source, target])
    for (name, start), (after, end) in itertools.pairwise([*starts.items(), ("", len(text))]):
        mentions = _MENTION.finditer(text, start, end - len(after))
        needs.add_edges_from((name, m[1]) for m in mentions if m[1] in starts and not m[2])
    found = networkx.has_path(needs, source, target)
    return list(networkx.shortest_path(needs, source, target)) if found else []
