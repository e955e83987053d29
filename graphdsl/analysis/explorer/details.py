"""What a page says of each op."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

from graphdsl.analysis.marks import Marks
from graphdsl.ir.check.diagnostics import Tracer
from graphdsl.ir.graph import Graph
from graphdsl.ir.locations import printable
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.opdef.constraints import Axis
from graphdsl.ir.text.printer import Writer
from graphdsl.ir.types.sizes.dims import Dim, Size, to_poly

_LONGEST = 2000  # characters of an attribute or a requirement


class Details:
    """Ops refer to one another by their `numbers`. One that is not shown has none."""

    def __init__(
        self, graph: Graph, numbers: Mapping[Operation, int], marks: Marks, writer: Writer
    ) -> None:
        self._numbers, self._marks, self._writer, self._tracer = numbers, marks, writer, Tracer()
        self._first: dict[Size, Axis] = {}
        """Where each symbolic size first appears. A reshape hands none on, but names them."""
        for x in (x for op in (*graph.operations, *numbers) for x in op.outputs if x.rank):
            for axis, size in enumerate(x.shape):
                if isinstance(size, Dim):
                    self._first.setdefault(size, (x, axis))
        folders = {os.path.dirname(op.file) for op in numbers} - {"", os.sep}
        self._folders = sorted(folders, key=len, reverse=True)

    def of(self, op: Operation) -> dict[str, Any]:
        marks, writer = self._marks, self._writer
        fault, change = marks.faults.get(op.name), marks.change([op])
        found = {
            "name": printable(op.name),
            "type": op.type,
            "place": op.location.brief,
            "aliases": [printable(name) for x in op.outputs for name in op.env.aliases.of(x)],
            "inputs": list(self._inputs(op)),
            "after": [self._link(each) for each in op.control_inputs],
            "outputs": [[writer.type(x.type), list(self._sizes(x))] for x in op.outputs],
            "attributes": [[k, v[:_LONGEST]] for k, v in writer.attributes(op.spec).items()],
            "requires": [writer.condition(n.condition) for n in op.signature.requirements],
            "fault": fault and self._without_folders(fault.message),
            "change": change and [change, *map(printable, marks.changes[op.name])],
            "seconds": marks.seconds.get(op.name),
        }
        return {key: value for key, value in found.items() if value}

    def _link(self, operation: Operation) -> int | str:
        return self._numbers.get(operation, printable(operation.name))

    def _inputs(self, op: Operation) -> Iterator[list[Any]]:
        """Each operand's field, producer, index and, if the page lacks its producer, its type."""
        sizes: tuple[str, Any] = ("size", op.env.size_tensors(op))
        for field, group in *op.named_inputs.items(), sizes:
            for x in group if isinstance(group, tuple | list) else [group]:
                if x is not None:
                    type_ = [] if x.op in self._numbers else [self._writer.type(x.type)]
                    yield [field, self._link(x.op), x.index, *type_]

    def _sizes(self, x: Output) -> Iterator[list[Any]]:
        """Each size, with the op and the axis that it comes from."""
        for axis, size in enumerate(x.shape if x.rank and not x.op.signature.fault else ()):
            origin, its_axis = self._first.get(size) or self._tracer.origin((x, axis))
            yield [self._writer.size(to_poly(size)), self._link(origin.op), its_axis]

    def _without_folders(self, message: str) -> str:
        """A page is passed on, and a path may name its author."""
        for folder in self._folders:
            message = message.replace(folder + os.sep, "")
        return message
