"""Converts a node through a function: the model's own, or the one by which ONNX defines its op."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

from graphdsl.formats.importer.definitions import MalformedError
from graphdsl.formats.importer.node import Node
from graphdsl.formats.importer.translation import NodeError, Value
from graphdsl.formats.onnx import blocks, tensors
from graphdsl.formats.onnx.bundles import Tensors
from graphdsl.formats.onnx.messages import defaults_of, nested_nodes, opsets_of
from graphdsl.formats.onnx.package import onnx
from graphdsl.ir.nodes import Output
from graphdsl.ir.regions import MOST_DEPTH
from graphdsl.ir.scope import current_scope

if TYPE_CHECKING:
    from graphdsl.formats.onnx.importer import OnnxImporter

_CALLED = "graphdsl.called"  # a domain for the one function that is to be inlined


def by_definition(node: Node, *inputs: Value | None) -> Sequence[Value]:
    """Converts the ops that ONNX, or a function in the model, says the node stands for."""
    frame, definition = node._frame, node._definition
    importer = cast("OnnxImporter", frame.importer)
    call = onnx.NodeProto()
    call.CopyFrom(definition.source.message)
    if any(name != blocks.ABSENT.node for name in definition.after):
        node.refuse("a graph among its attributes cannot use the tensors around it")
    if function := importer.function(definition):
        node._read.update(function.attribute, (each.name for each in function.attribute_proto))
    else:
        function = _standard_body(node, schema := importer.schema(definition), call, inputs)
        node._read.update(schema.attributes)
    written = {each.name for each in call.attribute}  # onnx's inliner leaves the defaults out
    call.attribute.extend(each for each in function.attribute_proto if each.name not in written)
    graph, opsets = _inlined(node, call, function, importer.opsets | opsets_of(function))
    if importer.depth >= MOST_DEPTH:
        node.refuse(f"functions nest more than {MOST_DEPTH} deep", "a function cannot call itself")
    importer.count_written_out(node, len(nested_nodes(graph)))
    prefix = current_scope().names.prefix.removeprefix(frame.scope.names.prefix)
    importer.depth += 1
    try:
        block = blocks.Reader(opsets).block(graph, {})
        for each in blocks.inside(block.nodes):
            each.source = each.source._replace(description=definition.source.description)
        given = [x for x, name in zip(inputs, call.input, strict=True) if name and x is not None]
        results, node._after = frame.call(block, given, frame.scope, prefix)
    except MalformedError as error:
        node.refuse(f"in its definition, {error.reason}")
    except NodeError as error:
        reason = error.reason or f"the op {error.node.op!r} is not supported"
        is_nested = reason.startswith(("in its definition", "functions nest"))
        node.refuse(
            reason if is_nested else f"in its definition, {error.node.op}: {reason}", error.hint
        )
    finally:
        importer.depth -= 1
    # Nothing reads an output with no name, so any tensor keeps its place.
    each_result = iter(results)
    return [next(each_result) if is_used else results[0] for is_used in node.used_outputs]


def _standard_body(node: Node, schema: Any, call: Any, inputs: Sequence[Value | None]) -> Any:
    """The function that defines a standard op for these inputs. `call` gets its defaults."""
    given = {each.name for each in call.attribute}
    call.attribute.extend(x for name, x in defaults_of(schema).items() if name not in given)
    by_types = schema.has_context_dependent_function
    versions = (
        schema.context_dependent_function_opset_versions
        if by_types
        else schema.function_opset_versions
    )
    version = max((each for each in versions if each <= node.opset), default=min(versions))
    try:
        if by_types:
            types = [_type_proto(x).SerializeToString() for x in inputs]
            body = schema.get_context_dependent_function_with_opset_version(
                version, call.SerializeToString(), types
            )
        else:
            body = schema.get_function_with_opset_version(version)
    except Exception:  # it raises errors of several kinds from C++
        body = b""
    if not body:
        node.refuse("ONNX has no definition of it for these inputs and attributes")
    return onnx.FunctionProto.FromString(body)


def _type_proto(x: Value | None) -> Any:
    if isinstance(x, Tensors):
        each = onnx.helper.make_tensor_type_proto(tensors.NUMBERS[x.dtype], None)
        return onnx.helper.make_sequence_type_proto(each)
    if not isinstance(x, Output):
        return onnx.TypeProto()
    shape = None if x.rank is None else [n if isinstance(n, int) else str(n) for n in x.shape]
    return onnx.helper.make_tensor_type_proto(tensors.NUMBERS[x.dtype], shape)


def _inlined(
    node: Node, call: Any, function: Any, opsets: dict[str, int]
) -> tuple[Any, dict[str, int]]:
    """A graph of the function's nodes, with the call's attributes. Calls among them stay calls."""
    helper, callee = onnx.helper, onnx.FunctionProto()
    callee.CopyFrom(function)
    callee.domain, call.domain, callee.name = _CALLED, _CALLED, call.op_type
    for side, names in (("in", call.input), ("out", call.output)):  # since one may be given twice
        names[:] = [name and f"{side}put_{index}" for index, name in enumerate(names)]
    inputs, outputs = (
        [onnx.ValueInfoProto(name=n) for n in names if n] for names in (call.input, call.output)
    )
    imports = [helper.make_opsetid(*each) for each in (opsets | {_CALLED: 1}).items()]
    model = helper.make_model(
        helper.make_graph([call], "call", inputs, outputs),
        opset_imports=imports,
        functions=[callee],
    )
    try:
        return onnx.inliner.inline_local_functions(model).graph, opsets
    except Exception as error:  # it raises errors of several kinds from C++
        node.refuse(f"it does not fit its function: {str(error).rpartition('failed: ')[2]:.200}")
