"""Writes a picture of a graph as DOT text."""

import html
import itertools
import textwrap
from collections.abc import Iterator, Sequence

import attrs

from graphdsl.analysis.flows import flows
from graphdsl.analysis.marks import Marks
from graphdsl.analysis.parts import Part
from graphdsl.analysis.summary import duration, scopes_of
from graphdsl.ir.locations import printable
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.opdef.builtin import Const, Parameter
from graphdsl.ir.text.printer import Writer
from graphdsl.ir.traversal import nested

_MOST_ON_AN_EDGE = 3
_RED = "#c62828"
_FILLS = {
    "Placeholder": "#e4e8ee",
    "Parameter": "#f0f2f5",
    "Const": "#f1f1f1",
    "Variable": "#fff3d6",
}
_CHANGES = {"added": "#b9efc4", "changed": "#ffe08a"}
_PREAMBLE = """digraph {
graph [fontname="Helvetica" fontsize=11 ranksep=0.25 nodesep=0.25 labeljust=l color="#9aa7b8"]
node [fontname="Helvetica" fontsize=11 shape=box style="rounded,filled" height=0.3 color="#555555"]
edge [fontname="Helvetica" fontsize=9 color="#777777" fontcolor="#444444" arrowsize=0.6]"""


@attrs.define(eq=False)
class _Box:
    """A scope that is drawn open, around its nodes."""

    boxes: dict[str, "_Box"] = attrs.field(factory=dict)
    nodes: list[str] = attrs.field(factory=list)


def dot_text(part: Part, depth: int | None, marks: Marks) -> str:
    """The picture of some ops, whose names are shown to `depth` parts."""
    root, writer, nodes = _Box(), Writer(), folded(part.shown, depth)
    slowest = max(map(marks.time, nodes.values()), default=0)
    ids: dict[Operation, str] = {}
    for number, (path, members) in enumerate(nodes.items()):
        box = root
        for scope in path[:-1]:
            box = box.boxes.setdefault(scope, _Box())
        box.nodes.append(f"n{number} [{_node(path[-1], members, marks, slowest, writer)}]")
        ids.update(dict.fromkeys(members, f"n{number}"))
    return "\n".join([_PREAMBLE, *_lines(root, itertools.count(1)), *_edges(part, ids), "}\n"])


def folded(
    operations: Sequence[Operation], depth: int | None
) -> dict[tuple[str, ...], list[Operation]]:
    """The ops of each node of the picture, by its path. A folded scope's path ends in a slash."""
    nodes: dict[tuple[str, ...], list[Operation]] = {}
    for operation in operations:
        scopes = scopes_of(operation)
        if depth is not None and len(scopes) >= depth:
            path = (*scopes[:depth][:-1], "".join(scopes[:depth][-1:]) + "/")
        else:
            path = (*scopes, operation.name.split("/", len(scopes))[-1])
        nodes.setdefault(path, []).append(operation)
    return nodes


def _node(
    name: str, members: Sequence[Operation], marks: Marks, slowest: float, writer: Writer
) -> str:
    first, is_folded = members[0], name.endswith("/")
    detail = f"{len(members):,} op{'s' * (len(members) > 1)}" if is_folded else first.type
    if not is_folded and first.is_a(Const):
        detail = writer.array(first.attrs["value"]).replace("...", first.type)
    rows = [f"<b>{_text(name)}</b>"]
    if detail != name.rstrip("0123456789").rstrip("_"):
        rows.append(f'<font point-size="9">{_text(detail)}</font>')
    if seconds := marks.time(members):
        rows.append(f'<font point-size="9">{duration(seconds)}</font>')
    faulty = [op for op in members if op.name in marks.faults]
    for op in faulty[:3]:
        reason = f"{op.name}: {marks.reason(op)}" if is_folded else marks.reason(op)
        lines = textwrap.wrap(reason, 44, max_lines=4)
        rows += [f'<font point-size="9" color="{_RED}">{_text(line)}</font>' for line in lines]
    fill = "#dbe7f6" if is_folded else _FILLS.get(first.type, "#ffffff")
    fill = f"0.08 {0.8 * seconds / slowest:.2f} 1" if seconds else fill  # hue, saturation, value
    fill = _CHANGES.get(marks.change(members), fill)
    look = f'fillcolor="#fde3e1" color="{_RED}" penwidth=2' if faulty else f'fillcolor="{fill}"'
    shape = ' style="filled" shape=box3d' * is_folded
    return f"label=<{'<br/>'.join(rows)}> {look}{shape}"


def _text(text: str) -> str:
    """Text for a label. Graphviz reads markup in one, and escapes such as `\\N`."""
    shown = printable(text if len(text) <= 80 else f"{text[:77]}...")
    return html.escape(shown).replace("\\", "\\\\") or " "


def _lines(box: _Box, serial: Iterator[int]) -> Iterator[str]:
    yield from box.nodes
    for name, inner in box.boxes.items():
        yield f'subgraph cluster{next(serial)} {{ label=<{_text(name)}> style="rounded"'
        yield from _lines(inner, serial)
        yield "}"


def _edges(part: Part, ids: dict[Operation, str]) -> Iterator[str]:
    carried: dict[tuple[str, str], dict[Output, None]] = {}
    ordered: dict[tuple[str, str], None] = {}
    labelled: set[Output] = set()
    edges = [e for op in nested(part.graph.operations) for e in flows(op) if e[1] in ids]
    read, outside = {x for x, _ in edges}, dict[Operation, str]()
    for x, reader in edges:
        if x.op not in ids and x.op not in outside:  # it is not shown, but for its name
            outside[x.op] = f"outside{len(outside)}"
            look = 'shape=plain style="" fontcolor="#777777"'
            yield f"{outside[x.op]} [label=<{_text(x.op.name)}> {look}]"
        carried.setdefault((ids.get(x.op) or outside[x.op], ids[reader]), {})[x] = None
    for operation in part.shown:
        earlier = (ids[each] for each in operation.control_inputs if each in ids)
        ordered.update(((each, ids[operation]), None) for each in earlier)
        for x in operation.outputs:
            # An arrow to nothing carries the type of a result.
            if x not in read and not operation.is_a(Parameter):
                carried.setdefault((ids[operation], f"{ids[operation]}_end"), {})[x] = None
    for (source, target), tensors in carried.items():
        if target.endswith("_end"):
            yield f'{target} [label="" shape=point style=invis height=0.01]'
        if source != target:
            # A type is written once, and the edges that repeat a tensor give way in the layout.
            new = [x for x in tensors if x not in labelled]
            labelled.update(new)
            types = [f":{x.index} {x.type}" if len(x.op.outputs) > 1 else str(x.type) for x in new]
            shown = [*types[:_MOST_ON_AN_EDGE], *["..."] * (len(types) > _MOST_ON_AN_EDGE)]
            label = f"label=<{'<br/>'.join(f' {_text(each)}' for each in shown)}> weight=20"
            yield f"{source} -> {target} [{label if new else ''}]"
    yield from (f"{a} -> {b} [style=dashed]" for a, b in ordered if a != b)
