"""Small ONNX models, from the text that onnx's own parser reads."""

import numpy as np
import onnx
import onnx.parser


def model_of(text, opset=18, domains="", **weights):
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": {opset}{domains}]>\n{text}'
    )
    for name, value in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    return model


def renamed(model, **names):
    """The model with other names for some tensors, which its text could not spell."""
    graph = model.graph
    for each in (*graph.input, *graph.output, *graph.initializer):
        each.name = names.get(each.name, each.name)
    for node in graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
    return model
