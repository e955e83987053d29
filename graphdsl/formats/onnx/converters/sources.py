"""Inputs, constants and Identity."""

from typing import Any

import numpy as np

from graphdsl import _namespace as gd
from graphdsl.formats.importer.node import Node, Refusal
from graphdsl.formats.importer.translation import Value
from graphdsl.formats.onnx.blocks import INPUT
from graphdsl.formats.onnx.converters.conventions import converter
from graphdsl.ir.nodes import Output
from graphdsl.ir.opdef.builtin import Const

_SHORT_FORMS: dict[str, Any] = {"float": np.float32, "int": np.int64, "string": object}


@converter(INPUT)
def input_(node: Node) -> Output:
    if problem := node.attr("problem", None):
        node.refuse(problem)
    return gd.placeholder(node.attr("dtype"), node.attr("shape", None))


@converter("Constant")
def constant(node: Node) -> Output:
    if (value := node.attr("value", None)) is not None:
        return Const.create(gd.current_scope(), value).output
    for kind, dtype in _SHORT_FORMS.items():
        for name in (f"value_{kind}", f"value_{kind}s"):
            if (value := node.attr(name, None)) is not None:
                return gd.constant(np.array(value, dtype))
    node.attr("sparse_value", None)  # which refuses the node, if it is there
    raise Refusal("it has no value")


@converter("Identity")
def identity(node: Node, x: Value) -> Value:
    return x
