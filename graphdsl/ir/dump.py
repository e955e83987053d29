"""The graph as text that a person reads: one line an op."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from graphdsl.ir.nodes import Operation, label
from graphdsl.ir.signature import Spec

_MOST_ELEMENTS = 8
_LONGEST_STRING = 60


def to_text(operations: Iterable[Operation]) -> str:
    return "\n".join(map(_line, operations))


def _line(operation: Operation) -> str:
    signature = operation.signature
    types = ", ".join(str(output.type) for output in operation.outputs)
    # Where there are no inputs, the type on the left already says what these two would.
    hidden = () if operation.inputs or signature.fault else ("dtype", "shape")
    call = call_text(signature.spec, list(map(label, operation.inputs)), hidden)
    line = f"{operation.name}: {types if len(operation.outputs) == 1 else f'({types})'} = {call}"
    if operation.control_inputs:
        line += f" after {', '.join(each.name for each in operation.control_inputs)}"
    if operation.device is not None:
        line += f" on device {operation.device}"
    if signature.fault:
        line += f"  # error: {signature.fault.reason}"
    elif signature.requirements:
        line += f"  # requires {'; '.join(str(need.condition) for need in signature.requirements)}"
    return line


def call_text(spec: Spec, operands: Sequence[str], hidden: Sequence[str] = ()) -> str:
    """The op as a call, without the attributes that have their default."""
    schema = spec.op_class.schema
    words: list[str] = []
    skipped = False
    for field, group in zip(schema.inputs, schema.grouped(operands, spec.arity), strict=True):
        skipped |= group is None
        if group is not None:
            text = group if isinstance(group, str) else f"[{', '.join(filter(None, group))}]"
            words.append(f"{field.name}={text}" if skipped else text)
    for field in schema.attrs:
        text = _attribute(spec.attrs[field.name])
        if field.name not in hidden and text != _attribute(field.default):
            words.append(f"{field.name}={text}")
    return f"{spec.op_class.OP_NAME}({', '.join(words)})"


def _attribute(value: Any) -> str:
    if isinstance(value, np.ndarray) and value.size > _MOST_ELEMENTS:
        return "..."
    if isinstance(value, np.ndarray) and value.ndim == 0:
        return _attribute(value[()])
    if isinstance(value, np.ndarray) and value.size == 0:
        return "[]"
    if isinstance(value, tuple | np.ndarray):
        return f"[{', '.join(map(_attribute, value))}]"
    if isinstance(value, slice):
        parts = [value.start, value.stop] + ([] if value.step is None else [value.step])
        return ":".join("" if part is None else str(part) for part in parts)
    if isinstance(value, str | bytes):
        text = value if isinstance(value, str) else value.decode(errors="backslashreplace")
        return json.dumps(text if len(text) <= _LONGEST_STRING else f"{text[:_LONGEST_STRING]}...")
    if callable(value) and not isinstance(value, type):
        return json.dumps(getattr(value, "__name__", type(value).__name__))
    return "..." if value is ... else " ".join(str(value).split())
