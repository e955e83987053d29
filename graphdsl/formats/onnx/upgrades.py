"""Takes a model of an old opset through onnx's version converter, where that is right."""

from pathlib import Path
from typing import Any

from graphdsl.formats import disk
from graphdsl.formats.onnx.messages import domain_of, nested_nodes, schema_of
from graphdsl.formats.onnx.package import onnx

OLDEST_OPSET = 11
UPGRADED = "graphdsl.upgraded"
"""The attribute that marks a Resize from an old opset, whose definition left more open."""
_FIRST_SOUND = {"Scan": 9, "PRelu": 7}  # before these, the converter changes what the op means
_HINT = "export it at a newer opset"


def upgraded(file: Path, model: Any, opset: int) -> Any:
    """The model at the oldest opset that the converters know, if any of its ops has changed."""
    nodes = [node for holder in (model.graph, *model.functions) for node in nested_nodes(holder)]
    ops = {node.op_type for node in nodes if not domain_of(node)}
    if unsound := [op for op, first in _FIRST_SOUND.items() if op in ops and opset < first]:
        reason = f"it uses the {unsound[0]} of opset {opset}, which is not supported"
        raise disk.unreadable(file, reason, _HINT)
    if not any(_has_changed(op, opset) for op in ops):
        return model
    if model.functions:  # the converter would drop them
        reason = f"its own functions need opset {OLDEST_OPSET} or later, but it uses {opset}"
        raise disk.unreadable(file, reason, _HINT)
    try:
        model = onnx.version_converter.convert_version(model, OLDEST_OPSET)
    except Exception as error:  # it raises errors of several kinds from C++
        cause = str(error).strip().rpartition("failed: ")[2].partition("\n")[0]
        reason = f"it uses opset {opset}, which onnx cannot convert to {OLDEST_OPSET}: {cause:.300}"
        raise disk.unreadable(file, reason, _HINT) from None
    for node in nested_nodes(model.graph):
        if node.op_type == "Resize":
            node.attribute.append(onnx.helper.make_attribute(UPGRADED, 1))
    return model


def _has_changed(op: str, opset: int) -> bool:
    old, new = schema_of(op, opset), schema_of(op, OLDEST_OPSET)
    return bool(old and new and old.since_version != new.since_version)
