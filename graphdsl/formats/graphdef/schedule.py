"""Finds the nodes that some results need, and an order in which they can run."""

from collections.abc import Container, Iterable, Mapping

from graphdsl.formats.graphdef.definitions import Definition, MalformedError
from graphdsl.ir import names

_MOST_SHOWN = 8


def needed(
    nodes: Mapping[str, Definition], ends: Iterable[str], given: Container[str] = ()
) -> list[Definition]:
    """Each node comes after those it needs, but for the NextIteration that closes a loop."""
    order: dict[str, Definition] = {}
    roots = [(name, "") for name in ends if name not in given]
    for root in roots:  # it grows
        path: dict[str, None] = {}
        pending = [(*root, False)]
        while pending:
            name, reader, is_ready = pending.pop()
            if is_ready:
                order[path.popitem()[0]] = nodes[name]
            elif name in path:
                raise _cycle([*path], name)
            elif name not in order and name not in given:
                if name not in nodes:
                    raise _dangling(reader, name, nodes)
                path[name] = None
                pending.append((name, reader, True))
                is_merge = nodes[name].op == "Merge"
                for each in reversed(nodes[name].needs):
                    if is_merge and closes_loop(nodes.get(each)):
                        roots.append((each, name))
                    else:
                        pending.append((each, name, False))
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
