"""Writes the text form: a header, one line an op, and a closing mark."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from graphdsl.ir.locations import printable
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.opdef.builtin import Const, Source
from graphdsl.ir.opdef.fields import OpField
from graphdsl.ir.opdef.signature import Spec
from graphdsl.ir.text import literals
from graphdsl.ir.types.dtypes import Array, DType, as_dtype
from graphdsl.ir.types.shapes import TensorType
from graphdsl.ir.types.sizes.dims import Dim

# The mark has two words so that no line, wherever it is cut, can pass for it.
MAGIC, VERSION, CLOSING_MARK = "graphdsl", 1, "end graph"

_MOST_ELEMENTS = 8
_LONGEST_STRING = 60


class Writer:
    """Writes ops as text for people, with `...` for large constants.

    Subclasses override `array`, `data`, `region` and `other` to spell those values differently.
    """

    def __init__(self) -> None:
        self._attributes: dict[Spec, dict[str, str]] = {}
        self._written: set[object] = set()

    def text(self, operations: Iterable[Operation]) -> str:
        return "\n".join([f"{MAGIC} {VERSION}", *self.lines(operations), CLOSING_MARK, ""])

    def lines(self, operations: Iterable[Operation], indent: str = "") -> Iterator[str]:
        """Yields a line for each op, with each region before the first op that holds it."""
        for operation in operations:
            for region in operation.spec.regions:
                if region not in self._written:
                    self._written.add(region)
                    yield f"{indent}region {region.name}"
                    yield from self.lines(region.operations, f"{indent}  ")
                    yield f"{indent}  return {', '.join(map(_operand, region.results))}".rstrip()
            yield indent + self.line(operation)

    def line(self, operation: Operation) -> str:
        """One op's statement, with its fault or its requirements as a comment."""
        signature = operation.signature
        operands = [_operand(x) for x in operation.inputs]
        call = self.call(signature.spec, operands, _said_by_type(operation))
        line = f"{operation.path}: {result_types(operation)} = {call}"
        if operation.control_inputs:
            line += f" after {', '.join(each.path for each in operation.control_inputs)}"
        if operation.device is not None:
            line += f" on device {operation.device}"
        if operation in operation.env.built_in:
            line += " built in"
        if signature.fault:
            line += f"  # error: {printable(signature.fault.reason)}"
        elif signature.requirements:
            needs = "; ".join(str(need.condition) for need in signature.requirements)
            line += f"  # requires {needs}"
        return line

    def call(self, spec: Spec, operands: Sequence[str], hidden: Sequence[str] = ()) -> str:
        """The call `Op(operands, attribute=value)`, without the `hidden` attributes."""
        schema = spec.op_class.schema
        words: list[str] = []
        skipped = False
        for field, group in zip(schema.inputs, schema.grouped(operands, spec.arity), strict=True):
            skipped |= group is None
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
        if value is None or isinstance(value, DType if field.holds_dtypes else Dim):
            return str(value)
        if isinstance(value, bytes):
            return self.data(value)
        if isinstance(value, str | int | float | np.number | np.bool_):
            return literals.scalar(value)
        return "..." if value is ... else self.other(value, field)

    def region(self, region: Any) -> str:
        return f"@{region.name}"

    def array(self, array: Array) -> str:
        long = array.size > _MOST_ELEMENTS or (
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


def _operand(x: Output) -> str:
    path = x.op.path
    is_plain = not x.index and path != "None" and not literals.NUMBER.fullmatch(path)
    return path if is_plain else f"{path}:{x.index}"


def result_types(operation: Operation) -> str:
    if len(operation.outputs) == 1:
        return str(operation.outputs[0].type)
    return f"({', '.join(str(output.type) for output in operation.outputs)})"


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
