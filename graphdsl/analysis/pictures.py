"""Writes a picture of a graph as DOT text."""

import html
import itertools
import textwrap
from collections.abc import Iterator, Sequence

import attrs

from graphdsl.analysis.renderer import Drawing
from graphdsl.analysis.summary import check_depth, scopes_of
from graphdsl.errors import GraphError
from graphdsl.ir.check import validation
from graphdsl.ir.graph import Graph, as_graph
from graphdsl.ir.locations import printable
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.opdef.builtin import Const, Parameter
from graphdsl.ir.regions import RegionOp
from graphdsl.ir.text.printer import Writer
from graphdsl.ir.traversal import nested

_MOST_IN_NOTEBOOK = 150  # nodes
_NOTEBOOK_SECONDS = 10
_MOST_ON_AN_EDGE = 3
_RED = "#c62828"
_FILLS = {
    "Placeholder": "#dcf1dc",
    "Parameter": "#eef8ee",
    "Const": "#f1f1f1",
    "Variable": "#fff3d6",
}
_PREAMBLE = """digraph {
graph [fontname="Helvetica" fontsize=11 ranksep=0.25 nodesep=0.25 labeljust=l color="#9aa7b8"]
node [fontname="Helvetica" fontsize=11 shape=box style="rounded,filled" height=0.3 color="#555555"]
edge [fontname="Helvetica" fontsize=9 color="#777777" fontcolor="#444444" arrowsize=0.6]"""


@attrs.define(eq=False)
class _Box:
    """A scope that is drawn open, around its nodes."""

    boxes: dict[str, "_Box"] = attrs.field(factory=dict)
    nodes: list[str] = attrs.field(factory=list)


def draw(graph: Graph, depth: int | None = None) -> Drawing:
    """Returns a picture of the graph, with scopes as boxes, types on edges and faulty ops in red.

    Names are shown to `depth` parts, so at 1 each top-level scope is folded into one node. None
    shows every op. The result has Graphviz's text as `.dot`, and the methods `svg()` and
    `save(path)`; a notebook displays it. Graphviz is needed only to render an image.

    >>> with gd.Graph() as graph, gd.name_scope("layer"):
    ...     y = gd.exp(gd.placeholder(gd.float32, ("n", 3)))
    >>> "2 ops" in gd.draw(graph, depth=1).dot
    True
    """
    check_depth(depth)
    operations = list(nested(as_graph(graph, "draw").operations))
    faults = {
        each.op_name: each.headline.removeprefix(f"{each.op_name}: ")
        for each in validation.faults(graph.operations)
    }
    root, writer = _Box(), Writer()
    ids: dict[Operation, str] = {}
    for number, (path, members) in enumerate(_folded(operations, depth).items()):
        box = root
        for scope in path[:-1]:
            box = box.boxes.setdefault(scope, _Box())
        box.nodes.append(f"n{number} [{_node(path[-1], members, faults, writer)}]")
        ids.update(dict.fromkeys(members, f"n{number}"))
    lines = [_PREAMBLE, *_lines(root, itertools.count(1)), *_edges(operations, ids), "}\n"]
    return Drawing("\n".join(lines))


def for_notebook(graph: Graph) -> str | None:
    """SVG at the greatest depth that stays legible, or None to have the notebook show text."""
    operations = list(nested(graph.operations))
    depths = (d for d in (None, 3, 2, 1) if len(_folded(operations, d)) <= _MOST_IN_NOTEBOOK)
    try:
        return next((draw(graph, depth).svg(_NOTEBOOK_SECONDS) for depth in depths), None)
    except GraphError:
        return None


def _folded(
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


def _node(name: str, members: Sequence[Operation], faults: dict[str, str], writer: Writer) -> str:
    first, is_folded = members[0], name.endswith("/")
    detail = f"{len(members):,} op{'s' * (len(members) > 1)}" if is_folded else first.type
    if not is_folded and first.is_a(Const):
        detail = writer.array(first.attrs["value"]).replace("...", first.type)
    rows = [f"<b>{_text(name)}</b>"]
    if detail != name.rstrip("0123456789").rstrip("_"):
        rows.append(f'<font point-size="9">{_text(detail)}</font>')
    faulty = [op for op in members if op.name in faults]
    for op in faulty[:3]:
        reason = f"{op.name}: {faults[op.name]}" if is_folded else faults[op.name]
        lines = textwrap.wrap(reason, 44, max_lines=4)
        rows += [f'<font point-size="9" color="{_RED}">{_text(line)}</font>' for line in lines]
    fill = "#dbe7f6" if is_folded else _FILLS.get(first.type, "#ffffff")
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


def _flows(operation: Operation) -> list[tuple[Output, Operation]]:
    """An op's edges as (tensor, reader). Operands enter its regions, and their results return."""
    regions = operation.spec.regions
    if not regions:
        return [(x, operation) for x in operation.inputs]
    op = type(operation.signature.op).wrap(operation)
    assert isinstance(op, RegionOp)
    passed = [
        pair
        for region, xs in zip(regions, op.arguments().values(), strict=True)
        for pair in zip(xs, region.parameters, strict=False)
    ]
    entering = {x for x, _ in passed}
    own = [x for x in operation.inputs if x not in entering] + [
        x for r in regions for x in r.results
    ]
    return [*((x, inner.op) for x, inner in passed), *((x, operation) for x in own)]


def _edges(operations: Sequence[Operation], ids: dict[Operation, str]) -> Iterator[str]:
    carried: dict[tuple[str, str], dict[Output, None]] = {}
    ordered: dict[tuple[str, str], None] = {}
    labelled: set[Output] = set()
    flows = [flow for operation in operations for flow in _flows(operation)]
    read = {x for x, _ in flows}
    for x, reader in flows:
        carried.setdefault((ids[x.op], ids[reader]), {})[x] = None
    for operation in operations:
        ordered.update(((ids[each], ids[operation]), None) for each in operation.control_inputs)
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


Graph._repr_svg_ = for_notebook
