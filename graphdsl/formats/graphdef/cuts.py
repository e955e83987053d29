"""Puts placeholders where a graph is cut, and says what types those have."""

from collections.abc import Mapping
from typing import Any

import attrs

from graphdsl.formats import protos
from graphdsl.formats.graphdef.frames import FORWARD
from graphdsl.formats.importer.definitions import Definition, MalformedError, Ref
from graphdsl.formats.importer.inputs import Type
from graphdsl.formats.tensorflow_dtypes import BY_NUMBER
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.dtypes import Array

GIVEN = "given type"
"""The attribute of a placeholder that a cut made."""
_FIRST_EXACT_SCALARS = 22  # before this version, the shape [] also stood for any shape
# The attribute that has the dtype of each input, where that is not T for the first alone.
_INPUT_TYPES = {
    **dict.fromkeys(["Select", "SelectV2"], ("", "T", "T")),
    **dict.fromkeys(["Split", "Concat", "Fill"], ("", "T")),
    **dict.fromkeys(["Gather", "GatherV2", "GatherNd"], ("Tparams", "Tindices")),
    **dict.fromkeys(["Add", "AddV2", "Sub", "Mul", "RealDiv", "MatMul", "Pack"], ("T", "T")),
    **dict.fromkeys(["Conv2DBackpropInput", "Conv3DBackpropInputV2"], ("", "T", "T")),
    **dict.fromkeys(["RandomUniform", "Equal", "Less", "Greater", "ConcatV2"], ("T",)),
    "Cast": ("SrcT",),
    "OneHot": ("TI",),
    "Reshape": ("T", "Tshape"),
    "ScatterNd": ("Tindices", "T"),
    "Bincount": (),
}


def has_exact_scalars(graph: Any, nodes: Mapping[str, Definition]) -> bool:
    """Whether a placeholder's shape `[]` means a scalar, and not, as in old graphs, any shape.

    Freezing drops a graph's version, but an unknown size also shows that the graph is not old.
    """
    shapes = (
        node.attrs["shape"].shape
        for node in nodes.values()
        if node.op == "Placeholder" and "shape" in node.attrs
    )
    is_partial = any(s.unknown_rank or any(d.size < 0 for d in s.dim) for s in shapes)
    return is_partial or bool(graph.versions.producer >= _FIRST_EXACT_SCALARS)


def placeholder_type(node: Definition, exact_scalars: bool) -> Type:
    try:
        shape = protos.shape_of(node.attrs["shape"].shape) if "shape" in node.attrs else None
        dtype = protos.dtype_of(node.attrs["dtype"].type if "dtype" in node.attrs else 0)
    except ValueError as error:
        raise MalformedError(node.name, f"its type cannot be read: {error}") from None
    return dtype, shape if shape or exact_scalars else None


def guessed_type(ref: Ref, nodes: Mapping[str, Definition]) -> Type:
    """The type of a tensor whose op cannot be converted, from the attributes around it."""
    attrs, shape = nodes[ref.node].attrs, None
    numbers: list[int] = []
    for listing in ("output_types", "component_types", "dtypes", "Tout"):
        numbers += attrs[listing].list.type[ref.output :][:1] if listing in attrs else []
    for node in nodes.values():
        for name, read in zip(_INPUT_TYPES.get(node.op, ("T",)), node.inputs, strict=False):
            numbers += [node.attrs[name].type] if read == ref and name in node.attrs else []
    for listing in ("_output_shapes", "output_shapes"):
        for each in attrs[listing].list.shape[ref.output :][:1] if listing in attrs else []:
            shape = protos.shape_of(each)
    found = [BY_NUMBER[number] for number in numbers if number in BY_NUMBER]
    if not found:
        hint = f"give it, as in inputs={{{str(ref)!r}: (gd.float32, ('batch', 10))}}"
        hint += f" or --input '{ref}=float32[batch, 10]'"
        raise MalformedError(ref.node, f"the file does not say what dtype {ref} has", hint)
    return found[0], shape


def cut(
    nodes: Mapping[str, Definition], types: Mapping[Ref, Type | Array]
) -> dict[str, Definition]:
    """The nodes, with a placeholder or a constant for each of these tensors, under its name.

    A node of which other outputs are read stays for those, under a made-up name.
    """
    counts: dict[str, int] = {}
    for ref in types:
        counts[ref.node] = max(counts.get(ref.node, 0), ref.output + 1)
    # To wait for a node with several outputs, a run would need all of them. It can wait for these.
    copies = {ref: f"{ref.node}:input_{ref.output}" for ref in types if counts[ref.node] > 1}

    def rewired(ref: Ref) -> Ref:
        if ref in types:
            return Ref(copies.get(ref, ref.node))
        return Ref(f"{ref.node}:rest", ref.output) if ref.node in counts else ref

    result = dict(nodes)
    for name, node in nodes.items() if counts else ():
        if any(ref.node in counts for ref in node.inputs):
            result[name] = attrs.evolve(node, inputs=list(map(rewired, node.inputs)))
    added = [Definition(copy, FORWARD, [ref]) for ref, copy in copies.items()]
    for name, count in counts.items():
        added.append(attrs.evolve(result[name], name=f"{name}:rest", is_made_up=True))
        parts = [name] if count == 1 else [f"{name}:output_{i}" for i in range(count)]
        added.append(Definition(name, FORWARD, list(map(Ref, parts))))
        for output, part in enumerate(parts):
            type_ = types.get(Ref(name, output), (dtypes.bool_, ()))
            op, field = ("Placeholder", GIVEN) if isinstance(type_, tuple) else ("Const", "value")
            added.append(Definition(part, op, attrs={field: type_}))
    return result | {node.name: node for node in added}
