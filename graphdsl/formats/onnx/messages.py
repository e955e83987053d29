"""Questions about ONNX's messages, and its definitions of ops."""

import functools
from typing import Any

from graphdsl.formats.onnx.package import onnx


def opsets_of(holder: Any) -> dict[str, int]:
    """The version of each domain in a model or a function. The standard domain is ""."""
    return {domain_of(each): each.version for each in holder.opset_import}


def domain_of(message: Any) -> str:
    return "" if message.domain == "ai.onnx" else str(message.domain)


def nested_nodes(graph: Any) -> list[Any]:
    """The nodes of a graph or a function, and those of the graphs in their attributes."""
    nodes = list(graph.node)
    for node in nodes:
        nodes += [inner for each in node.attribute for inner in each.g.node]
    return nodes


@functools.lru_cache(1024)
def schema_of(op: str, opset: int, domain: str = "") -> Any:
    """ONNX's definition of an op at an opset, or None if it has none."""
    try:
        return onnx.defs.get_schema(op, opset, domain)
    except (onnx.defs.SchemaError, TypeError):
        return None


@functools.lru_cache(1024)
def defaults_of(schema: Any) -> dict[str, Any]:
    """The AttributeProto that stands for each attribute that a node may leave out."""
    defaults = {name: declared.default_value for name, declared in schema.attributes.items()}
    return {name: value for name, value in defaults.items() if value.type}
