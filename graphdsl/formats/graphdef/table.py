"""The converter for each of TensorFlow's ops."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from graphdsl.ir.locations import misuse

F = TypeVar("F", bound=Callable[..., Any])


class Entry(NamedTuple):
    """A registered converter, with the names of its op's outputs and whether it is our own."""

    convert: Callable[..., Any]
    outputs: Sequence[str]
    is_builtin: bool


entries: dict[str, Entry] = {}
# These have no converter, since they become part of a branch or a loop.
_PLUMBING = {"Switch": ["output_false", "output_true"], "Merge": ["output", "value_index"]}


def converter(*op_types: str, outputs: Sequence[str] = ()) -> Callable[[F], F]:
    """Returns a decorator that registers `convert(node, *inputs)` for the named TensorFlow ops.

    `load` calls the function for each such node, with a Node and the node's input tensors. The
    function builds with graphdsl's functions, and returns a tensor or a list of them. It replaces
    any other converter for those ops, for the rest of the process.

    For an op with several outputs, `outputs` lists their names in TensorFlow, by which a function
    in the file picks one.
    """
    if not op_types or not all(isinstance(each, str) for each in op_types):
        raise misuse('it takes the names of ops, as in @converter("MyOp")', "converter")
    if isinstance(outputs, str):
        raise misuse(f"outputs is a list of names, not {outputs!r}", "converter")

    def register(convert: F) -> F:
        is_builtin = getattr(convert, "__module__", "").startswith("graphdsl.")
        for op_type in op_types:
            if not is_builtin or op_type not in entries:  # ours are imported late
                entries[op_type] = Entry(convert, tuple(outputs), is_builtin)
        return convert

    return register


def output_names(op_type: str) -> Sequence[str]:
    return entries[op_type].outputs if op_type in entries else _PLUMBING.get(op_type, ())
