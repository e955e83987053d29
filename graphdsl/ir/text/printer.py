"""Writes the text form: a header, one line an op, and a closing mark."""

import json
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from graphdsl.ir.check.refinement import new_requirements
from graphdsl.ir.locations import GivenLocation, printable
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.opdef.builtin import Const, Source
from graphdsl.ir.opdef.fields import OpField
from graphdsl.ir.opdef.signature import Spec, spec_of
from graphdsl.ir.size_names import bounds_text
from graphdsl.ir.text import literals
from graphdsl.ir.types.dtypes import Array, DType, as_dtype
from graphdsl.ir.types.shapes import TensorType
from graphdsl.ir.types.sizes.dims import Condition, Dim, to_poly
from graphdsl.ir.types.sizes.notation import ShortNames, clause_text, to_text
from graphdsl.ir.types.sizes.polynomial import Poly

if TYPE_CHECKING:
    from graphdsl.ir.graph import Graph

# The mark has two words so that no line, wherever it is cut, can pass for it.
MAGIC, CLOSING_MARK = "graphdsl", "end graph"
VERSION = 2
"""The newest. It has `size` lines, `%x.0`, `from`, `with` and `as`. All else is version 1."""

MOST_ELEMENTS = 8
"""Of a constant that is shown to people."""
_LONGEST_STRING = 60
_LIGHT_CONDITION = 12  # atoms; a heavier one is written with short names

Row: TypeAlias = tuple[Operation | None, str]
"""A line, with the op whose statement it is."""


class Writer:
    """Writes ops as text for people, with `...` for large constants.

    Subclasses override `array`, `data`, `region` and `other` to spell those values differently.
    """

    def __init__(self) -> None:
        self._attributes: dict[Spec, dict[str, str]] = {}
        self._written: set[object] = set()
        self._short_names: ShortNames | None = None
        self._types: dict[TensorType, str] = {}
        self.version = 1

    def text(self, graph: "Graph") -> str:
        """The whole graph, with its bounds, and with short names for its long sizes."""
        lines = [line for _, line in self.rows(graph)]
        return "\n".join([f"{MAGIC} {self.version}", *lines, CLOSING_MARK, ""])

    def rows(self, graph: "Graph", shown: Container[Operation] | None = None) -> Iterator[Row]:
        """The lines between the header and the closing mark, for all ops or those in `shown`."""
        self._short_names = ShortNames()
        yield from ((None, line) for line in self.declarations(graph))
        yield from self._rows(graph.operations, "", shown)

    def declarations(self, graph: "Graph") -> list[str]:
        """A line for each size that has bounds."""
        sizes = (size for _, size in sorted(graph.size_names.declared.items()) if size.limits)
        return self._size_lines([f"{size.name}({bounds_text(size)})" for size in sizes])

    def _size_lines(self, statements: Sequence[str]) -> list[str]:
        self.version = VERSION if statements else self.version
        return [f"size {each}" for each in statements]

    def size(self, size: Poly) -> str:
        return self._short_names(size) if self._short_names else to_text(size)

    @property
    def short_sizes(self) -> dict[str, str]:
        """What each short name that has been written stands for."""
        return self._short_names.meanings if self._short_names else {}

    def type(self, type_: TensorType) -> str:
        if type_.is_static or not type_.shape.rank:
            return str(type_)
        if type_ not in self._types:
            sizes = (self.size(to_poly(size)) for size in type_.shape)
            self._types[type_] = f"{type_.dtype}[{', '.join(sizes)}]"
        return self._types[type_]

    def lines(self, operations: Iterable[Operation], indent: str = "") -> Iterator[str]:
        """Yields a line for each op, with each region before the first op that holds it."""
        return (line for _, line in self._rows(operations, indent, None))

    def _rows(
        self, operations: Iterable[Operation], indent: str, shown: Container[Operation] | None
    ) -> Iterator[Row]:
        for operation in operations:
            for region in operation.spec.regions:
                if region not in self._written:
                    self._written.add(region)
                    inner = list(self._rows(region.operations, f"{indent}  ", shown))
                    if inner or shown is None:
                        results = ", ".join(map(_operand, region.results))
                        yield None, f"{indent}region {region.name}"
                        yield from inner
                        yield None, f"{indent}  return {results}".rstrip()
            if shown is None or operation in shown:
                line = self.line(operation)
                if self._short_names:
                    for each in self._size_lines(self._short_names.definitions()):
                        yield None, indent + each
                yield operation, indent + line

    def line(self, operation: Operation, aliases: Sequence[Sequence[str]] = ()) -> str:
        """One op's statement, with its fault or its requirements as a comment."""
        signature = operation.signature
        operands = [_operand(x) for x in operation.inputs]
        spec, hidden = signature.spec, _said_by_type(operation)
        if written := operation.env.attrs_as_written.get(operation):
            spec, hidden, self.version = spec_of(spec.op_class, written, spec.arity), (), VERSION
        call = self.call(spec, operands, hidden)
        line = f"{operation.path}: {result_types(operation, self.type)} = {call}"
        if operation.control_inputs:
            line += f" after {', '.join(each.path for each in operation.control_inputs)}"
        if operation.device is not None:
            line += f" on device {operation.device}"
        if operation in operation.env.built_in:
            line += " built in"
        if isinstance(place := operation.location, GivenLocation):
            line, self.version = f"{line} from {_json([place.file, place.line])}", VERSION
        if metadata := operation.scope.metadata:
            line, self.version = f"{line} with {_json(dict(metadata))}", VERSION
        if aliases:
            line, self.version = f"{line} as {_json(aliases)}", VERSION
        if signature.fault:
            line += f"  # error: {printable(signature.fault.reason)}"
        elif needs := signature.requirements and new_requirements(operation):
            line += f"  # requires {'; '.join(self.condition(need.condition) for need in needs)}"
        return line

    def condition(self, condition: Condition) -> str:
        is_short = sum(poly.weight for poly, _ in condition.clause) <= _LIGHT_CONDITION
        return str(condition) if is_short else clause_text(condition.clause, self.size)

    def call(self, spec: Spec, operands: Sequence[str], hidden: Sequence[str] = ()) -> str:
        """The call `Op(operands, attribute=value)`, without the `hidden` attributes."""
        schema = spec.op_class.schema
        words: list[str] = []
        skipped = False
        for field, group in zip(schema.inputs, schema.grouped(operands, spec.arity), strict=True):
            skipped |= group is None or field.annotation.IS_KEYWORD
            if group is not None:
                text = group if isinstance(group, str) else f"[{', '.join(filter(None, group))}]"
                words.append(f"{field.name}={text}" if skipped else text)
        if spec.attrs:
            given = self.attributes(spec).items()
            words += [f"{name}={text}" for name, text in given if name not in hidden]
        return f"{spec.op_class.OP_NAME}({', '.join(words)})"

    def attributes(self, spec: Spec) -> dict[str, str]:
        """The text of each attribute that does not have its default."""
        found = self._attributes.get(spec)
        if found is None:
            found = self._attributes[spec] = {}
            for field in spec.op_class.schema.attrs:
                value = spec.attrs[field.name]
                # A constant's type is on the left of its line.
                text = self.array(value) if spec.is_a(Const) else self.value(value, field)
                if not field.has_default or text != Writer.value(_PLAIN, field.default, field):
                    found[field.name] = text
        return found

    def value(self, value: Any, field: OpField) -> str:
        if getattr(field.annotation, "IS_REGION", False):
            return self.region(value)
        if isinstance(value, tuple | list):
            return f"[{', '.join(self.value(item, field) for item in value)}]"
        if isinstance(value, slice):
            parts = [value.start, value.stop] + ([] if value.step is None else [value.step])
            return ":".join("" if part is None else self.value(part, field) for part in parts)
        if isinstance(value, np.ndarray):
            return f"array({TensorType(as_dtype(value.dtype), value.shape)}, {self.array(value)})"
        if isinstance(value, Dim) and not field.holds_dtypes:
            return self.size(value.poly)
        if value is None or (isinstance(value, DType) and field.holds_dtypes):
            return str(value)
        if isinstance(value, bytes):
            return self.data(value)
        if isinstance(value, str | int | float | np.number | np.bool_):
            return literals.scalar(value)
        return "..." if value is ... else self.other(value, field)

    def region(self, region: Any) -> str:
        return f"@{region.name}"

    def array(self, array: Array) -> str:
        long = array.size > MOST_ELEMENTS or (
            array.dtype.hasobject and any(len(item) > _LONGEST_STRING for item in array.flat)
        )
        return "..." if long else literals.array(array)

    def data(self, data: bytes) -> str:
        return "..." if len(data) > _LONGEST_STRING else literals.encoded(data)

    def other(self, value: Any, field: OpField) -> str:
        """The text for a value that the text form cannot hold, such as a function."""
        name = getattr(value, "__name__", type(value).__name__) if callable(value) else str(value)
        return f"<{printable(name).strip('<>')}>"


_PLAIN = Writer()


def _json(value: Any) -> str:
    readable = json.dumps(value, ensure_ascii=False)
    return readable if readable.isprintable() else json.dumps(value)


def _operand(x: Output) -> str:
    path = x.op.path
    is_plain = not x.index and path != "None" and not literals.NUMBER.fullmatch(path)
    return path if is_plain else f"{path}:{x.index}"


def result_types(operation: Operation, write: Callable[[TensorType], str] = str) -> str:
    if len(operation.outputs) == 1:
        return write(operation.outputs[0].type)
    return f"({', '.join(write(output.type) for output in operation.outputs)})"


def _said_by_type(operation: Operation) -> Sequence[str]:
    """The attributes of a placeholder or parameter that its written type makes redundant."""
    if not operation.is_a(Source) or operation.signature.fault:
        return ()
    (x,) = operation.outputs
    pairs = zip(operation.attrs["shape"] or (), x.shape if x.rank else (), strict=True)
    is_said = all(given is None or given == size for given, size in pairs)
    return ("dtype", "shape") if is_said else ()


def columns(rows: Sequence[Sequence[str]]) -> str:
    """Cells as a table that is aligned on the left."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, cells, widths)).rstrip() for cells in rows)
