"""The boxes of a page, with the text and the place of each node."""

from collections.abc import Mapping, Sequence
from typing import Any

from graphdsl.analysis.explorer.boxes import Box, Member, Nest, Port
from graphdsl.analysis.explorer.layout import Sketch, layouts
from graphdsl.ir.locations import printable
from graphdsl.ir.nodes import Operation, Output, label
from graphdsl.ir.opdef.builtin import Const
from graphdsl.ir.text.printer import Writer, result_types

_LONGEST, _CHARACTER, _MARGIN = 40, 7.3, 24  # characters, and pixels
_BOX_CAPTION = "0,000 ops · 000.0 ms"  # the page writes it, and needs this much room


def diagram(
    nest: Nest, numbers: Mapping[Operation, int], writer: Writer, timeout: float | None
) -> list[dict[str, Any]]:
    """What the page needs of each box. `numbers` has the place of each op in the page's list."""
    box_numbers = {box: number for number, box in enumerate(nest.boxes)}

    def node(member: Member) -> dict[str, Any]:
        if isinstance(member, Box):
            return _sized(
                [member.label], max(_BOX_CAPTION, f"+ {member.label:.{_LONGEST}}", key=len)
            ) | {"box": box_numbers[member]}
        if isinstance(member, Port):
            x = member.tensor
            text = "others" if x is None else printable(label(x))
            shown = _sized([text if len(text) <= 24 else f"…{text[-23:]}"])
            return shown | {"port": None if x is None else numbers.get(x.op)}
        return _sized(_lines(member, writer)) | {"op": numbers[member]}

    found, sketches = [], []
    for box in nest.boxes:
        entering = [port for port in box.ports if port.enters]
        members = [*entering, *box.members, *(port for port in box.ports if not port.enters)]
        places = {member: place for place, member in enumerate(members)}
        nodes = list(map(node, members))
        edges = {(places[a], places[b]): carries for (a, b), carries in box.edges.items()}
        first = tuple(range(len(entering)))
        last = tuple(range(len(entering) + len(box.members), len(members)))
        sketches.append(Sketch(tuple(n["width"] for n in nodes), tuple(edges), first, last))
        found.append((box, nodes, edges))
    return [
        {
            "label": printable(box.label),
            "nodes": [n | {"row": row, "x": x} for n, (row, x) in zip(nodes, places, strict=True)],
            "edges": [[*edge, carries, routes.get(edge)] for edge, carries in edges.items()],
        }
        for (box, nodes, edges), (places, routes) in zip(
            found, layouts(sketches, timeout), strict=True
        )
    ]


def _lines(operation: Operation, writer: Writer) -> list[str]:
    """An op's name, its call with the constants that it reads, and its types."""

    def operand(x: Output) -> str:
        if not x.op.is_a(Const):
            return "·"
        value = x.op.attrs["value"]
        return writer.array(value) if value.size <= 2 else f"const{x.shape}"

    name, operands = operation.name.rpartition("/")[2], [*map(operand, operation.inputs[:_LONGEST])]
    call = f"{operation.type}({', '.join(operands)})" if {*operands} - {"·"} else operation.type
    is_said = name.rstrip("0123456789").rstrip("_") == call
    return [name, *([] if is_said else [call]), result_types(operation, writer.type)]


def _sized(lines: Sequence[str], least: str = "") -> dict[str, Any]:
    shown = [printable(line[: _LONGEST + 1]) for line in lines]
    shown = [line if len(line) <= _LONGEST else f"{line[: _LONGEST - 1]}…" for line in shown]
    return {"lines": shown, "width": round(_MARGIN + _CHARACTER * max(map(len, [*shown, least])))}
