"""Finds the nodes that some results need, and an order in which they can run."""

from collections.abc import Callable, Container, Iterable, Mapping

from graphdsl.formats.importer.definitions import Definition, MalformedError
from graphdsl.ir import names
from graphdsl.ir.traversal import reachable

_MOST_SHOWN = 8


def needed(
    nodes: Mapping[str, Definition],
    ends: Iterable[str],
    given: Container[str] = (),
    is_back_edge: Callable[[Definition, Definition], bool] | None = None,
) -> list[Definition]:
    """The nodes that `ends` need, in depth-first postorder. The search stops at names in `given`.

    A back edge, which closes a loop, does not count as a cycle: its source starts a later search.
    Any other cycle, or a missing node, is a MalformedError.
    """
    import networkx  # it takes a while to import

    order: dict[str, Definition] = {}

    def unmet(name: str, closing: bool = False) -> list[str]:
        """The needs of a node that are not yet in the order: those that close a loop, or others."""
        if name not in nodes or (closing and not is_back_edge):
            return []
        left = [x for x in nodes[name].needs if x not in given and x not in order]
        if not is_back_edge:
            return left
        return [x for x in left if closing == (x in nodes and is_back_edge(nodes[name], nodes[x]))]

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
                ends += reversed(unmet(name, closing=True))
    return list(order.values())


def _cycle(path: list[str], name: str) -> MalformedError:
    cycle = [*path[path.index(name) :], name]
    shown = [*cycle[: _MOST_SHOWN - 1], "...", name] if cycle[_MOST_SHOWN:] else cycle
    return MalformedError(name, f"there is a cycle: {' needs '.join(shown)}")


def _dangling(reader: str, name: str, nodes: Iterable[str]) -> MalformedError:
    hint = names.suggestion(name, nodes) or "the file may have been cut short"
    return MalformedError(reader, f"it needs {name!r}, but no node has that name", hint)
