"""Turns an ONNX graph, whose tensors have names, into a block of nodes that have names of ours."""

import re
from collections import ChainMap
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple, cast

from graphdsl.formats.importer import schedule
from graphdsl.formats.importer.definitions import (
    LONGEST_NAME,
    Block,
    Definition,
    MalformedError,
    Ref,
)
from graphdsl.formats.onnx.messages import domain_of
from graphdsl.ir.names import Names, legalised, suggestion
from graphdsl.ir.regions import MOST_DEPTH

INPUT, CONSTANT, OUTPUT = "input", "Constant", "Identity"
"""The ops of the nodes that stand for a graph's inputs, initializers and outputs."""
ABSENT = Ref("")
"""An optional input that is left out."""
_PLAIN = re.compile(r"[A-Za-z0-9.][\w.\-]*(?:/[A-Za-z0-9.][\w.\-]*)*", re.ASCII)
_TORCH_SCOPES = "pkg.torch.onnx.name_scopes"


class Source(NamedTuple):
    """Where a node came from. `message` is its NodeProto, if the file has it as a node."""

    opsets: Mapping[str, int]
    description: str
    message: Any = None


def op_of(node: Any) -> str:
    return f"{domain}.{node.op_type}" if (domain := domain_of(node)) else str(node.op_type)


def _path(text: str) -> str:
    """A legal path that is close to `text`, in which each slash still starts a scope."""
    if _PLAIN.fullmatch(path := text[:LONGEST_NAME].strip("/")):
        return path
    parts = [legalised(part) for part in path.split("/") if part]
    return "/".join(parts) or "unnamed"


def _wanted_name(node: Any) -> str:
    name = _text(node.name) or next(filter(None, node.output), _text(node.op_type))
    for each in getattr(node, "metadata_props", ()):  # PyTorch keeps the layer's name apart
        if each.key == _TORCH_SCOPES and "/" not in name:
            layers = re.findall(r"'([^']*)'", each.value)[-2:-1]
            name = "/".join([*(layer.replace(".", "/") for layer in layers), name])
    return _path(name)


class Reader:
    """Reads the graphs of one model, or of one function, and keeps their nodes' names apart."""

    def __init__(self, opsets: Mapping[str, int], tensor_names: Iterable[str] = ()) -> None:
        self._opsets = opsets
        self.names = Names("")
        self.taken: set[str] = set()
        self._spellings: dict[str, set[tuple[str, int]]] = {}
        """For a path, the tensors that a name such as `path:1` would be mistaken for."""
        for name in tensor_names:
            stem, colon, index = str(name).rpartition(":")
            path, at = (stem, int(index[:9])) if colon and index.isdecimal() else (name, 0)
            self._spellings.setdefault(path, set()).add((name, at))

    def claim(self, wanted: str, outputs: Sequence[str] = ()) -> str:
        """A free path, under which no other op's tensor is known."""
        own = {(name, index) for index, name in enumerate(outputs)}
        while True:
            path = self.names.claim(wanted)
            if self._spellings.get(path, own) <= own:
                self.taken.add(path)
                return path

    def made_up(self, op: str, tensor: str, folder: str = "", **given: Any) -> Definition:
        """The node for an input, an initializer or an output, which is named after its tensor."""
        wanted = _path(re.sub(r":0$", "", _text(tensor)))
        path = self.claim(f"{folder}{wanted.replace('/', '.')}" if folder else wanted, [tensor])
        source = Source(self._opsets, f"the tensor {tensor!r}")
        return Definition(path, op, attrs=given, outputs=[tensor], source=source)

    def nodes(
        self, graph: Any, refs: MutableMapping[str, Ref], cut: Iterable[str] = ()
    ) -> dict[str, Definition]:
        """A node for each of the graph's nodes and initializers, with no inputs as yet.

        It adds their tensors to `refs`, but for those in `cut`, which something else gives.
        """
        found, replaced, own = dict[str, Definition](), set(cut), set[str]()
        folders: dict[str, str] = {}

        def add(node: Definition) -> None:
            found[node.name] = node
            for index, name in enumerate(node.outputs or ()):
                if name in own:
                    raise MalformedError(node.name, f"two nodes give the tensor {name!r}")
                if name and name not in replaced:
                    refs[name] = Ref(node.name, index)
                    own.add(name)

        for message in graph.node:
            outputs = [_text(name) for name in message.output]
            while outputs and not outputs[-1]:
                outputs.pop()
            kept = [name if name not in replaced else "" for name in outputs]
            path, op = self.claim(_wanted_name(message), kept), op_of(message)
            description = f"the ONNX node {message.name!r}" if message.name else "an ONNX node"
            source = Source(self._opsets, f"{description}, of type {op}", message)
            given = {each.name: each for each in message.attribute}
            add(Definition(path, op, attrs=given, outputs=outputs, source=source))
            for name in message.input:  # a weight goes in the scope of the first op to read it
                folders.setdefault(name, path[: path.rfind("/") + 1])
        for tensor in getattr(graph, "initializer", ()):
            if tensor.name not in replaced:
                add(self.made_up(CONSTANT, tensor.name, folders.get(tensor.name, ""), value=tensor))
        for tensor in getattr(graph, "sparse_initializer", ()):
            add(self.made_up(CONSTANT, tensor.values.name, sparse_value=tensor))
        return found

    def ordered(
        self,
        nodes: dict[str, Definition],
        refs: Mapping[str, Ref],
        ends: Sequence[str],
        depth: int = 0,
    ) -> tuple[list[Definition], list[str]]:
        """The nodes that `ends` need, in order, and the names of the others that those read."""
        pending, seen, outer = list(ends), set[str](), {ABSENT.node: None}
        while pending:
            if (name := pending.pop()) not in nodes:
                outer[name] = None
            elif name not in seen:
                seen.add(name)
                pending += self._linked(nodes[name], refs, depth).needs
        # The file's own order is kept, where it is one in which the nodes can run.
        roots = [name for name, node in nodes.items() if name in seen and node.op != CONSTANT]
        return schedule.needed(nodes, [*roots, *ends], outer), list(outer)

    def _linked(self, node: Definition, refs: Mapping[str, Ref], depth: int) -> Definition:
        """Fills in the node's inputs, and makes a block of each graph among its attributes."""
        if (message := node.source.message) is not None:
            node.inputs = [
                ref_to(name, refs, node.name) if name else ABSENT for name in message.input
            ]
            graphs = {each.name: each.g for each in message.attribute if each.HasField("g")}
            if graphs and depth >= MOST_DEPTH:
                raise MalformedError(node.name, f"graphs nest more than {MOST_DEPTH} deep here")
            blocks = {name: self.block(graph, refs, depth + 1) for name, graph in graphs.items()}
            node.attrs = {**node.attrs, **blocks}
            node.after = [name for each in blocks.values() for name in each.outer]
        return node

    def block(self, graph: Any, around: Mapping[str, Ref], depth: int = 0) -> Block:
        """A branch, or the body of a loop or a function. It may use the tensors `around` it."""
        refs = ChainMap({}, cast(MutableMapping[str, Ref], around))
        stored = {tensor.name for tensor in graph.initializer}
        given = [each.name for each in graph.input if each.name not in stored]
        parameters = [self.claim(_path(_text(name))) for name in given]
        refs.update(zip(given, map(Ref, parameters), strict=True))
        nodes = self.nodes(graph, refs)
        results = [ref_to(each.name, refs, graph.name) for each in graph.output]
        order, outer = self.ordered(nodes, refs, [ref.node for ref in results], depth)
        return Block(parameters, order, results, outer=[n for n in outer if n not in parameters])


def ref_to(name: str, refs: Mapping[str, Ref], reader: str) -> Ref:
    if name not in refs:
        hint = suggestion(str(name), refs) or "the file may be damaged"
        raise MalformedError(reader, f"it needs {name!r}, but nothing gives that tensor", hint)
    return refs[name]


def inside(nodes: Iterable[Definition]) -> list[Definition]:
    """The nodes, and those of the blocks in their attributes."""
    found = list(nodes)
    for node in found:
        found += [n for each in node.attrs.values() if isinstance(each, Block) for n in each.nodes]
    return found


def _text(name: Any) -> str:
    if not isinstance(name, str):
        raise MalformedError("", f"the name {name!r:.60} is not UTF-8", "the file may be damaged")
    return name
