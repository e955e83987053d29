"""What the shared importer needs to know of ONNX's nodes."""

from collections.abc import Iterable
from typing import Any, cast

from graphdsl.formats.importer import table
from graphdsl.formats.importer.definitions import MOST_NODES, Definition
from graphdsl.formats.importer.node import Node
from graphdsl.formats.importer.translation import Importer
from graphdsl.formats.onnx import blocks, tensors
from graphdsl.formats.onnx.functions import by_definition
from graphdsl.formats.onnx.messages import (
    defaults_of,
    domain_of,
    nested_nodes,
    opsets_of,
    schema_of,
)
from graphdsl.formats.onnx.package import onnx
from graphdsl.formats.onnx.parser import Model
from graphdsl.ir.locations import Location

_BY_DEFINITION = table.Entry(by_definition, (), is_builtin=True)


class OnnxImporter(Importer):
    RUNS_BUILT_IN = False

    def __init__(self, model: Model, names: Iterable[str]) -> None:
        super().__init__(names)
        self._model, self.opsets = model, opsets_of(model.message)
        self.functions = {_key(each, each.name): each for each in model.message.functions}
        self.depth = self.inlined = 0

    def count_written_out(self, node: Node, count: int) -> None:
        """Counts nodes of a body that is converted, as it may be many times over."""
        self.inlined += count
        if self.inlined > MOST_NODES:
            node.refuse(
                f"with its functions and loops written out, the graph passes {MOST_NODES:,} nodes"
            )

    def schema(self, definition: Definition) -> Any:
        if (message := definition.source.message) is None:
            return None
        domain = domain_of(message)
        return schema_of(message.op_type, definition.source.opsets.get(domain, 0), domain)

    def function(self, definition: Definition) -> Any:
        """The model's own function that the node calls, if it does."""
        message = definition.source.message
        return self.functions and message and self.functions.get(_key(message, message.op_type))

    def entry(self, definition: Definition) -> table.Entry | None:
        found, schema = table.entries["onnx"].get(definition.op), self.schema(definition)
        if found and (not found.is_builtin or schema or definition.source.message is None):
            return found
        has_body = schema and (schema.has_function or schema.has_context_dependent_function)
        return _BY_DEFINITION if has_body or self.function(definition) else None

    def unsupported(self, nodes: Iterable[Definition]) -> list[Definition]:
        """The nodes with no converter, in branches, loops and the model's functions too."""
        found, seen = blocks.inside(nodes), set[int]()
        for node in found:
            if (function := self.function(node)) and id(function) not in seen:
                seen.add(id(function))
                source = node.source._replace(opsets=self.opsets | opsets_of(function))
                found += [
                    Definition(node.name, blocks.op_of(each), source=source._replace(message=each))
                    for each in nested_nodes(function)
                ]
        return [node for node in found if not self.entry(node)]

    def location(self, definition: Definition) -> Location:
        return Location(str(self._model.file), source=definition.source.description)

    def opset(self, definition: Definition) -> int:
        message = definition.source.message
        return cast(int, definition.source.opsets.get(domain_of(message) if message else "", 0))

    def default(self, definition: Definition, name: str) -> Any:
        return (schema := self.schema(definition)) and defaults_of(schema).get(name)

    def decoded(self, value: Any) -> Any:
        if isinstance(value, onnx.AttributeProto):
            value = onnx.helper.get_attribute_value(value)
        if isinstance(value, list):
            return list(map(self.decoded, value))
        if isinstance(value, onnx.TensorProto):
            return tensors.array_of(value, self._model)
        if isinstance(value, onnx.SparseTensorProto | onnx.TypeProto | onnx.GraphProto):
            raise ValueError(f"a {type(value).__name__} is not supported")
        return value.decode(errors="surrogateescape") if isinstance(value, bytes) else value


def _key(message: Any, name: str) -> tuple[str, str, str]:
    return domain_of(message), name, getattr(message, "overload", "")
