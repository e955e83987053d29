"""Prints a part of a graph, with layers that repeat once."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence

from graphdsl.analysis.parts import Ops, Part
from graphdsl.analysis.summary import scopes_of
from graphdsl.ir.graph import Graph, as_graph
from graphdsl.ir.nodes import Operation
from graphdsl.ir.opdef.builtin import Const
from graphdsl.ir.text.printer import Writer
from graphdsl.ir.traversal import nested

_NUMBERS = re.compile(r"[_.]?[0-9]+")
_FEWEST_OPS = 2  # in a layer that is worth a line in place of its own


def listing(
    graph: Graph, only: Ops | None = None, dims: Mapping[str, int] | None = None, fold: bool = False
) -> str:
    """The lines that `print(graph)` has for the ops in `only`, with values for the sizes in `dims`.

    With `fold`, a scope that repeats an earlier one but for its weights is only counted. The text
    is for reading: `gd.dumps` gives one that can be loaded.

    >>> with gd.Graph() as graph:
    ...     x = gd.placeholder(gd.float32, ["n"], name="x")
    ...     for _ in range(3):
    ...         with gd.name_scope("layer"):
    ...             x = gd.tanh(-x)
    >>> print(gd.listing(graph, dims={"n": 8}, fold=True))
    x: float32[8] = Placeholder()
    layer/Negative: float32[8] = Negative(x)
    layer/Tanh: float32[8] = Tanh(layer/Negative)
    # 2 more like layer: layer_1, layer_2
    """
    part = Part.of(as_graph(graph, "listing"), only, dims)
    shown, notes = set(part.shown), dict[Operation, list[str]]()
    for first, *others in _repeats(part.shown) if fold else ():
        if shown.issuperset(first[1]):  # or a scope around it has been folded already
            shown.difference_update(op for _, ops in others for op in ops)
            paths = [path for path, _ in others]
            listed = ", ".join(paths if len(paths) <= 3 else [paths[0], "...", paths[-1]])
            note = f"# {len(paths):,} more like {first[0]}: {listed}"
            notes.setdefault(first[1][-1], []).insert(0, note)
    folded = set(part.shown) - shown
    for operation in part.shown if folded else ():  # a layer's weights may be outside its scope
        readers = operation.outputs[0].consumers if operation.is_a(Const) else ()
        if readers and folded.issuperset(readers):
            shown.discard(operation)
    lines: list[str] = []
    for op, line in Writer().rows(part.graph, shown):
        lines += [line, *notes.get(op, ())] if op else [line]
    if left_out := len(list(nested(part.graph.operations))) - len(part.shown):
        lines.append(f"# {left_out:,} other op{'s are' if left_out > 1 else ' is'} not shown")
    return "\n".join(lines)


def _repeats(operations: Sequence[Operation]) -> Iterator[list[tuple[str, list[Operation]]]]:
    """Groups of scopes that are side by side and alike, each with its ops, outermost first."""
    members = defaultdict(list)
    for operation in operations:
        path = tuple(scopes_of(operation))
        for end in range(1, len(path) + 1):
            members[path[:end]].append(operation)
    groups, writer = defaultdict(list), Writer()
    for path, ops in sorted(members.items(), key=lambda item: len(item[0])):
        if len(ops) >= _FEWEST_OPS and not any(op.signature.fault for op in ops):
            key = path[:-1], _NUMBERS.sub("", path[-1]), _structure(ops, writer)
            groups[key].append(("/".join(path), ops))
    return (group for group in groups.values() if group[1:])


def _structure(operations: Sequence[Operation], writer: Writer) -> Hashable:
    """All that the ops' lines say, but for names, and for which tensors come in from outside."""
    places = {op: position for position, op in enumerate(operations)}
    outside: dict[object, int] = {}

    def place(operation: Operation) -> int:
        return (
            places[operation]
            if operation in places
            else outside.setdefault(operation, ~len(outside))
        )

    def outline(op: Operation) -> object:
        fields = writer.attributes(op.spec).items()
        shared = [r.name for r in op.spec.regions if not r.name.startswith(f"{op.name}/")]
        return (
            op.op_class,
            op.device,
            tuple(item for item in fields if item[0] not in op.op_class.schema.regions),
            tuple(shared),
            tuple(op.result_types),
            tuple((place(x.op), x.index, x.type, _value(x.op, writer)) for x in op.inputs),
            tuple(map(place, op.control_inputs)),
        )

    return tuple(map(outline, operations))


def _value(operation: Operation, writer: Writer) -> str:
    return writer.array(operation.attrs["value"]) if operation.is_a(Const) else ""
