"""The three texts of a page: the source, the dump and the StableHLO, each line with its ops."""

import itertools
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

from graphdsl.analysis.parts import Part
from graphdsl.errors import GraphError
from graphdsl.ir.check.unknown_rank import is_incomplete
from graphdsl.ir.locations import printable
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.opdef.builtin import Const, Source
from graphdsl.ir.opdef.signature import Body
from graphdsl.ir.text.printer import Writer
from graphdsl.ir.traversal import nested, running, size_sources
from graphdsl.ir.types.dtypes import NUMBER_OR_BOOL
from graphdsl.lower.export import lowered_block, obstacle, types_at
from graphdsl.lower.module import OP_LOCATION
from graphdsl.lower.registry import USES_TOKEN, is_beyond_stablehlo, runs_on_device
from graphdsl.lower.target import Target

Line: TypeAlias = tuple[str, Sequence[Operation]]

_LONGEST = 400  # characters
_TARGET = Target(True, gives_status=True, asserts_sizes=False, omits_constants=True)


def dump(part: Part, writer: Writer) -> list[Line]:
    return [(line, [op] if op else []) for op, line in writer.rows(part.graph, set(part.shown))]


def source(part: Part, writer: Writer) -> Iterator[Line]:
    """Only the lines that built ops, under the names of their files without the folders."""
    files = defaultdict[str, dict[tuple[int, str], list[Operation]]](dict)
    for operation in part.shown:
        place = operation.location
        text = place.source.strip()
        if place.is_loaded and place.line and operation.is_a(Const):
            text = writer.line(operation)  # the line of a saved graph may hold a weight
        files[place.file].setdefault((place.line, text), []).append(operation)
    for file, lines in files.items():
        yield printable(os.path.basename(file)), []
        for (number, text), operations in sorted(lines.items(), key=lambda item: item[0][0]):
            yield (
                (f"{number:4}  " if number else "") + (_shortened(text) or "(no text)"),
                operations,
            )


def stablehlo(part: Part) -> Iterator[Line]:
    """A module for all sizes, and one for each region of an op that has no StableHLO."""
    by_name = {op.name: op for op in nested(part.graph.operations)}
    shown, pending, seen = set(part.shown), [part.graph.operations], set()
    while pending:
        operations = pending.pop(0)
        wanted = (op for op in operations if shown.intersection(nested([op])))
        kept, module = _most_of([op for op in wanted if _can_be_lowered(op)], operations, by_name)
        for region in (r for op in operations if op not in kept for r in op.spec.regions):
            pending += [] if region in seen else [region.operations]
            seen.add(region)
        for line in module.splitlines():
            if not line.startswith("#site"):
                named = [by_name.get(name) for name in OP_LOCATION.findall(line)]
                text = OP_LOCATION.sub("", line).removesuffix(" loc(unknown)")
                yield _shortened(text), [op for op in named if op in shown]


def _is_array(x: Output) -> bool:
    return not is_incomplete(x.type) and x.dtype in NUMBER_OR_BOOL


def _can_be_lowered(operation: Operation) -> bool:
    tensors = (*operation.inputs, *operation.outputs, *size_sources(operation))
    if not all(map(_is_array, tensors)):
        return False
    if operation.is_a(Source) or operation.signature.fault or not runs_on_device(operation):
        return False
    return not any(obstacle(op) or op.op_class in USES_TOKEN for op in running([operation]))


def _most_of(
    operations: Sequence[Operation], block: Sequence[Operation], by_name: Mapping[str, Operation]
) -> tuple[set[Operation], str]:
    """The ops that are kept, and their module. A kind of op that needs static sizes is left out."""
    while operations:
        try:
            return set(operations), _module(operations, block)
        except GraphError as error:
            if not is_beyond_stablehlo(error):
                found = "; ".join(each.headline for each in error.diagnostics[:3]) or str(error)
                return set(operations), f"// There is no module for all sizes: {found}"
            kind = by_name[error.diagnostics[0].op_name].op_class
            operations = [op for op in operations if not any(x.is_a(kind) for x in running([op]))]
    return set(), ""


def _module(operations: Sequence[Operation], block: Sequence[Operation]) -> str:
    """The module takes what other ops give, and returns what none of these ops reads."""
    inside = set(operations)
    read = {x: None for op in operations for x in (*op.inputs, *size_sources(op))}
    inputs = (op.outputs[0] for op in block if op.is_a(Source))  # an unread one may name a size
    arguments = [
        x for x in {**dict.fromkeys(filter(_is_array, inputs)), **read} if x.op not in inside
    ]
    ends = [
        x
        for x in itertools.chain.from_iterable(op.outputs for op in operations)
        if x not in read or not (x.op.is_a(Const) or inside.issuperset(x.consumers))
    ]
    body, types = Body(arguments, operations, ends), types_at(arguments, {})
    return lowered_block(body, types, {}, _TARGET).text


def _shortened(line: str) -> str:
    return printable(line if len(line) <= _LONGEST else f"{line[:_LONGEST]}…")
