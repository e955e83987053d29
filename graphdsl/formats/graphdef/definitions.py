"""A GraphDef's nodes and functions, as the importer holds them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import attrs

from graphdsl.formats.graphdef import table

_LONGEST_NAME = 4096


class Ref(NamedTuple):
    """One output of a node."""

    node: str
    output: int = 0

    def __str__(self) -> str:
        return f"{self.node}:{self.output}"


@attrs.define(eq=False)
class Definition:
    """A node. An attribute is an AttrValue, or a plain value if the importer made the node."""

    name: str
    op: str
    inputs: Sequence[Ref] = ()
    after: Sequence[str] = ()
    attrs: Mapping[str, Any] = attrs.field(factory=dict)
    is_made_up: bool = False
    """Its name is not in the file. A colon in it keeps it apart from those that are."""
    is_repeated: bool = False
    """It runs once in TensorFlow, but is in several of our blocks."""
    has_unnamed_outputs: bool = False
    """A function names its outputs, and its converter does not say which those are."""

    @property
    def needs(self) -> list[str]:
        return [ref.node for ref in self.inputs] + [*self.after]


@attrs.define(eq=False)
class Block:
    """A graph, a function, a branch or a part of a loop, with its nodes in an order to run in."""

    parameters: Sequence[str]
    nodes: Sequence[Definition]
    results: Sequence[Ref]
    after: Sequence[str] = ()
    """The nodes that must run, whether or not the results need them."""
    prefix: str = ""
    """What its nodes' names need not repeat."""
    outer: Sequence[str] = ()
    """The nodes of the block around it that it names."""


class MalformedError(Exception):
    """The nodes do not form a valid graph. `node` names the one at which that shows."""

    def __init__(self, node: str, reason: str, hint: str = "") -> None:
        super().__init__(reason)
        self.node, self.reason, self.hint = node, reason, hint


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
        if ":" in name or not 0 < len(name) <= _LONGEST_NAME:
            reason = f"a node's name has from 1 to {_LONGEST_NAME} characters, and no colon"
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
        if output in (names := table.output_names(nodes[name].op)):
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
