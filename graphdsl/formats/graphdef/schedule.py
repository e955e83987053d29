"""Finds the nodes that some results need, and an order in which they can run."""

from collections.abc import Container, Iterable, Mapping

from graphdsl.formats.graphdef.definitions import Definition, MalformedError
from graphdsl.ir import names
from graphdsl.ir.traversal import reachable

_MOST_SHOWN = 8


def needed(
    nodes: Mapping[str, Definition], ends: Iterable[str], given: Container[str] = ()
) -> list[Definition]:
    """The nodes that `ends` need, in depth-first postorder. The search stops at names in `given`.

    The edge from a Merge to the NextIteration that closes its loop does not count as a cycle: that
    NextIteration starts a later search. Any other cycle, or a missing node, is a MalformedError.
    """
    import networkx  # it takes a while to import

    order: dict[str, Definition] = {}

    def unmet(name: str, closing: bool = False) -> list[str]:
        """The needs of a node that are not yet in the order: those that close a loop, or others."""
        op, needs = (nodes[name].op, nodes[name].needs) if name in nodes else ("", [])
        left = (each for each in needs if each not in given and each not in order)
        return [x for x in left if closing == (op == "Merge" and closes_loop(nodes.get(x)))]

    while roots := [name for name in ends if name not in given and name not in order]:
        edges: dict[str, Iterable[str]] = {x: unmet(x) for x in [*roots, *reachable(roots, unmet)]}
        graph = networkx.from_dict_of_lists(edges, networkx.DiGraph)
        path, ends = dict[str, None](), list[str]()
        for reader, name, step in networkx.dfs_labeled_edges(graph):
            if step == "reverse":
                order[path.popitem()[0]] = nodes[name]
            elif name in path:
                raise _cycle([*path], name)
            elif name not in nodes:
                raise _dangling(reader if path else "", name, nodes)
            elif step == "forward":
                path[name] = None
                ends += reversed(unmet(name, closing=True)) if nodes[name].op == "Merge" else ()
    return list(order.values())


def closes_loop(node: Definition | None) -> bool:
    return node is not None and node.op == "NextIteration"


def _cycle(path: list[str], name: str) -> MalformedError:
    cycle = [*path[path.index(name) :], name]
    shown = [*cycle[: _MOST_SHOWN - 1], "...", name] if cycle[_MOST_SHOWN:] else cycle
    return MalformedError(name, f"there is a cycle: {' needs '.join(shown)}")


def _dangling(reader: str, name: str, nodes: Iterable[str]) -> MalformedError:
    hint = names.suggestion(name, nodes) or "the file may have been cut short"
    return MalformedError(reader, f"it needs {name!r}, but no node has that name", hint)


def sinks(nodes: Mapping[str, Definition]) -> list[str]:
    """The nodes that no other needs."""
    used = {name for each in nodes.values() for name in each.needs}
    messages = (each.attrs["data"] for each in nodes.values() if each.op == "Assert")
    used.update(ref.node for refs in messages for ref in refs)
    return [name for name in nodes if name not in used]
