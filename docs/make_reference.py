"""Writes ops.md and graphdsl/ops.pyi from the registry: `python docs/make_reference.py`."""

import inspect
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import graphdsl as gd
from graphdsl.formats.graphdef import (
    control,
    converters,  # noqa: F401
    frames,
)
from graphdsl.formats.importer import table
from graphdsl.formats.onnx import blocks, reader  # noqa: F401  (the reader fills the table)
from graphdsl.ir.opdef.builtin import ImplicitInput, Source
from graphdsl.ir.opdef.fields import OpField
from graphdsl.ir.opdef.op import Op, registry
from graphdsl.lower.registry import RULES

PAGE = Path(__file__).with_name("ops.md")
STUB = Path(gd.__file__).with_name("ops.pyi")
_PREFIXES = {
    "data": "Datasets: ",
    "debug": "Debugging: ",
    "embedding": "Embeddings: ",
    "fft": "FFT: ",
    "linalg": "Linear algebra: ",
}
_SUBJECTS = ("array", "nn", "linalg", "fft", "control", "dependencies", "random", "variables")
_PACKAGES = tuple(f"graphdsl.{name}" for name in _SUBJECTS)
INTRODUCTION = """\
# Op reference

Made from the code by `python docs/make_reference.py`. Each subject lists its functions, then its
classes in `graphdsl.ops`, whose `create` takes a scope before the arguments shown. In those, `[x]`
is a list of tensors, and attributes follow the semicolon. A primitive has a StableHLO rule, a
composite expands into other ops, and a host op runs in Python.
"""


def function_row(prefix: str, name: str, function: Any) -> str:
    signature = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    return f"| `{prefix}.{name}{inspect.Signature(bare)}` | {prose(function)} |"


def op_row(op_class: type[Op]) -> str:
    def shown(field: OpField) -> str:
        name = f"[{field.name}]" if field.is_input and field.annotation.IS_LIST else field.name
        return f"{name}={field.default!r}" if field.has_default else name

    schema = op_class.schema
    groups = (", ".join(map(shown, fields)) for fields in (schema.inputs, schema.attrs))
    call = f"{op_class.OP_NAME}({'; '.join(groups).rstrip('; ')})"
    outputs = ", ".join(f"`{field.name}`" for field in schema.outputs)
    lowered = op_class in RULES or issubclass(op_class, Source | ImplicitInput)
    kind = "primitive" if lowered else "composite" if op_class.defines("expand") else "host"
    return f"| `{call}` | {outputs} | {kind} | {prose(op_class)} |"


def prose(documented: Any) -> str:
    return " ".join((documented.__doc__ or "").partition(">>>")[0].split()).replace("|", "\\|")


def lines() -> Iterator[str]:
    functions = [
        (function.__module__, function_row(prefix, name, function))
        for prefix, package in (
            ("gd", gd),
            ("gd.nn", gd.nn),
            ("gd.linalg", gd.linalg),
            ("gd.fft", gd.fft),
            ("gd.random", gd.random),
        )
        for name in package.__all__
        if inspect.isfunction(function := getattr(package, name))
        and function.__module__.startswith(_PACKAGES)
    ]
    classes = [(op.__module__, op_row(op)) for _, op in sorted(registry.items()) if op.is_builtin()]
    tables = {
        "| Function | |\n|---|---|": functions,
        "| Op | Outputs | Kind | |\n|---|---|---|---|": classes,
    }
    yield INTRODUCTION
    for module in sorted({module for module, _ in itertools.chain(functions, classes)}):
        package, subject = module.split(".")[1], module.rpartition(".")[2].replace("_", " ")
        yield f"## {_PREFIXES.get(package, '')}{subject.capitalize()}\n"
        for heading, rows in tables.items():
            if own := [row for source, row in rows if source == module]:
                yield "\n".join([heading, *own, ""])
    yield "## TensorFlow's ops\n\nThese have [converters](tensorflow.md).\n"
    for subject, names in converted().items():
        yield f"- **{subject}**: {', '.join(names)}"
    yield "\n## ONNX's ops\n\nThese have [converters](onnx.md#what-converts).\n"
    own = [name for name, entry in table.entries["onnx"].items() if entry.is_builtin]
    yield ", ".join(sorted(set(own) - {blocks.INPUT}))
    yield ""


def converted() -> dict[str, list[str]]:
    found: dict[str, list[str]] = {"Control flow": sorted(frames.PLUMBING)}
    for name, entry in sorted(table.entries["tensorflow"].items()):
        if entry.is_builtin and name not in (frames.FORWARD, frames.BRANCHES):
            is_control = entry.convert.__module__ == control.__name__
            found.setdefault("Control flow" if is_control else "Others", []).append(name)
    return found


def text() -> str:
    return "\n".join(lines())


def stub() -> str:
    classes = {name: registry[name] for name in gd.ops.__all__}
    imports = [f"from {op.__module__} import {op.__name__} as {n}" for n, op in classes.items()]
    heading = "# Made from the registry by `python docs/make_reference.py`."
    return "\n".join([heading, *imports, f"__all__ = {list(classes)}", ""])


if __name__ == "__main__":
    STUB.write_text(stub(), encoding="utf-8")
    PAGE.write_text(text(), encoding="utf-8")
