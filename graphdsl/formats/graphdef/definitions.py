"""A GraphDef's nodes and functions, as the importer holds them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from graphdsl.formats.importer import table
from graphdsl.formats.importer.definitions import (
    LONGEST_NAME,
    Block,
    Definition,
    MalformedError,
    Ref,
)


def ref_of(text: str) -> Ref:
    name, colon, index = text.rpartition(":")
    return Ref(name, int(index)) if colon and index.isdecimal() and len(index) < 10 else Ref(text)


def definitions(nodes: Iterable[Any]) -> dict[str, Definition]:
    """The NodeDefs by name."""
    found: dict[str, Definition] = {}
    for node in nodes:
        name, given = node.name, list(node.input)
        if name in found:
            raise MalformedError(name, "two nodes have this name")
        if ":" in name or not 0 < len(name) <= LONGEST_NAME:
            reason = f"a node's name has from 1 to {LONGEST_NAME} characters, and no colon"
            raise MalformedError(name[:99], reason)
        inputs = [ref_of(text) for text in given if text[:1] != "^"]
        after = [text[1:] for text in given if text[:1] == "^"]
        found[name] = Definition(name, node.op, inputs, after, node.attr)
    for each in found.values():
        if each.op == "Assert":
            _fold_message(each, found)
    return found


def _fold_message(assertion: Definition, nodes: Mapping[str, Definition]) -> None:
    """No device holds strings, so the constant ones become an attribute, and the rest are lost."""
    sources = (nodes.get(ref.node.partition(":")[0]) for ref in assertion.inputs[1:])
    constants = (x.attrs["value"] for x in sources if x and x.op == "Const" and "value" in x.attrs)
    words = [text.decode(errors="replace") for x in constants for text in x.tensor.string_val]
    assertion.attrs = {"message": " ".join(words), "data": assertion.inputs[1:]}
    assertion.inputs = assertion.inputs[:1]


def of_function(function: Any) -> tuple[dict[str, Definition], list[str], list[Ref]]:
    """A function's nodes, parameters and results.

    A function refers to an output as `node:name:0`, where a graph has `node:3`.
    """
    nodes = definitions(function.node_def)
    parameters = [argument.name for argument in function.signature.input_arg]
    for name in (name for name in parameters if name in nodes):
        raise MalformedError(name, "a node and an input of its function both have this name")

    def numbered(ref: Ref) -> Ref:
        name, _, output = ref.node.partition(":")
        if not output or name not in nodes:
            return Ref(name, ref.output)
        if output in (names := _output_names(nodes[name].op)):
            return Ref(name, names.index(output) + ref.output)
        nodes[name].has_unnamed_outputs = True
        return Ref(name, ref.output)

    for each in nodes.values():
        each.inputs = list(map(numbered, each.inputs))
    returned = [function.ret.get(argument.name, "") for argument in function.signature.output_arg]
    return nodes, parameters, [numbered(ref_of(text)) for text in returned]


def held(definition: Definition) -> Iterator[Block | str]:
    """The blocks in a node's attributes, and the names of the functions there."""
    for value in definition.attrs.values():
        if hasattr(value, "WhichOneof"):
            yield from (each.name for each in (value.func, *value.list.func) if each.name)
        else:
            items = value if isinstance(value, list) else [value]
            yield from (each for each in items if isinstance(each, Block))


# These have no converter, since they become part of a branch or a loop.
_PLUMBING = {"Switch": ["output_false", "output_true"], "Merge": ["output", "value_index"]}


def _output_names(op_type: str) -> Sequence[str]:
    entry = table.entries["tensorflow"].get(op_type)
    return entry.outputs if entry else _PLUMBING.get(op_type, ())
