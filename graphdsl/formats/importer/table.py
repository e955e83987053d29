"""The converter for each op of each format."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

from graphdsl.ir.locations import misuse

F = TypeVar("F", bound=Callable[..., Any])


class Entry(NamedTuple):
    """A registered converter, with the names of its op's outputs and whether it is our own."""

    convert: Callable[..., Any]
    outputs: Sequence[str]
    is_builtin: bool


entries: dict[str, dict[str, Entry]] = {"tensorflow": {}, "onnx": {}}


def converter(
    *op_types: str,
    outputs: Sequence[str] = (),
    format: Literal["tensorflow", "onnx"] = "tensorflow",
) -> Callable[[F], F]:
    """Returns a decorator that registers `convert(node, *inputs)` for the named ops of a format.

    `load` calls the function for each such node, with a Node and the node's input tensors. The
    function builds with graphdsl's functions, and returns a tensor or a list of them. It replaces
    any other converter for those ops, for the rest of the process.

    An ONNX op outside the standard domain is named as "com.example.MyOp", and an input that its
    node leaves out is None. For a TensorFlow op with several outputs, `outputs` lists their names,
    by which a function in the file picks one.
    """
    if not op_types or not all(isinstance(each, str) for each in op_types):
        raise misuse('it takes the names of ops, as in @converter("MyOp")', "converter")
    if isinstance(outputs, str):
        raise misuse(f"outputs is a list of names, not {outputs!r}", "converter")

    if format not in entries:
        raise misuse(f"format is one of {list(entries)}, not {format!r}", "converter")
    own = entries[format]

    def register(convert: F) -> F:
        is_builtin = getattr(convert, "__module__", "").startswith("graphdsl.")
        for op_type in op_types:
            if not is_builtin or op_type not in own:  # ours are imported late
                own[op_type] = Entry(convert, tuple(outputs), is_builtin)
        return convert

    return register
