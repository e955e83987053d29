"""Reads an ONNX model: cuts it, converts what is left, and reports all that stood in the way."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

from graphdsl.errors import GraphError, InvalidArgumentError, LoadError, NotFoundError
from graphdsl.formats.importer import inputs as given_inputs, refusals
from graphdsl.formats.importer.definitions import Definition, MalformedError, Ref
from graphdsl.formats.importer.inputs import Type
from graphdsl.formats.importer.translation import Converted, Frame
from graphdsl.formats.onnx import (
    blocks,
    converters,  # noqa: F401  (they fill the table)
    tensors,
)
from graphdsl.formats.onnx.importer import OnnxImporter
from graphdsl.formats.onnx.messages import opsets_of
from graphdsl.formats.onnx.parser import Model, parsed
from graphdsl.ir.graph import Graph
from graphdsl.ir.locations import Location, here
from graphdsl.ir.names import suggestion
from graphdsl.ir.nodes import Output
from graphdsl.ir.types.dtypes import Array, DType
from graphdsl.ir.types.sizes.dims import Dim, Size, name_of

_UNNAMED = ("", "?", "*", "None", "-1")  # as exporters write a size that has no name


def read(
    file: Path, inputs: Sequence[str] | Mapping[str, Any], outputs: Sequence[str] | None
) -> Graph:
    try:
        source = _Source(parsed(file))
        return source.graph(
            source.given(inputs), None if outputs is None else source.known(outputs)
        )
    except MalformedError as error:
        notes = [f"hint: {error.hint}"] if error.hint else []
        raise LoadError([Location(str(file)).diagnostic(error.node, error.reason, notes)]) from None


class _Source:
    def __init__(self, model: Model) -> None:
        self._model, graph = model, model.message.graph
        self._stored = {each.name: each for each in graph.initializer}
        self._inputs = {each.name: each.type for each in graph.input}
        """An input that is also stored has that value, unless the user lists it."""
        self._declared = {
            each.name: each.type for each in (*graph.value_info, *graph.output, *graph.input)
        }
        made = (name for node in graph.node for name in node.output if name)
        self._names = dict.fromkeys([*self._inputs, *self._stored, *made])
        self._before: Graph | None = None
        """The part of the model that gives the tensors at which it is cut."""

    def known(self, names: Any) -> list[str]:
        found = given_inputs.names_in(names)
        for name in (name for name in found if name not in self._names):
            hint = suggestion(name, map(str, self._names))
            raise NotFoundError(here(f"the model has no tensor called {name!r}", hint=hint))
        return found

    def given(self, inputs: Sequence[str] | Mapping[str, Any]) -> dict[str, Type | Array | None]:
        """What `inputs` says of each tensor, or None for an input that keeps its declared type."""
        names = self.known(inputs)
        if len(set(names)) < len(names):
            raise InvalidArgumentError(here(f"a tensor is among the inputs twice: {names}"))
        if not isinstance(inputs, Mapping):
            inner = [name for name in names if name not in self._inputs]
            if inner[1:]:  # one conversion types them all, unless something is in its way
                with contextlib.suppress(GraphError, MalformedError):
                    self._before = self.graph({}, inner)
            return {name: None if name in self._inputs else self._own_type(name) for name in names}
        return {
            name: given_inputs.given(name, entry, functools.partial(self._own_dtype, name))
            for name, entry in inputs.items()
        }

    def _own_dtype(self, name: str) -> DType:
        return self._own_type(name)[0]

    def _own_type(self, name: str) -> Type:
        """The type of a tensor by the ops before it or, if they do not convert, by the file."""
        try:
            x = (self.graph({}, [name]) if self._before is None else self._before).output(name)
        except (GraphError, MalformedError):
            declared = self._declared.get(name)
            if declared is None or not declared.tensor_type.elem_type:
                hint = f"give it, as in inputs={{{name!r}: (gd.float32, ('batch', 10))}}"
                raise MalformedError(
                    name, "the file does not say what its dtype is", hint
                ) from None
            dtype, shape = _declared_type(name, declared)
            return dtype, shape and [n if isinstance(n, int) else None for n in shape]
        return x.dtype, None if x.rank is None else list(map(_if_plain, x.shape))

    def graph(
        self, given: Mapping[str, Type | Array | None], outputs: Sequence[str] | None
    ) -> Graph:
        model, graph = self._model.message, Graph(defer_errors=True)
        reader, refs = blocks.Reader(opsets_of(model), self._names), dict[str, Ref]()
        wanted = [each.name for each in model.graph.output] if outputs is None else outputs
        fed = dict.fromkeys([*(name for name in self._inputs if name not in self._stored), *given])
        starts = [self._start(reader, name, given.get(name)) for name in fed]
        refs.update((node.outputs[0], Ref(node.name)) for node in starts if node.outputs)
        # An output gets an op of its own, so that it is among the graph's results, in order.
        ends = [reader.made_up(blocks.OUTPUT, name) for name in dict.fromkeys(wanted)]
        nodes = {node.name: node for node in starts} | reader.nodes(model.graph, refs, list(refs))
        for node in ends:
            node.inputs = [blocks.ref_to(_tensor(node), refs, node.name)]
        kept = [n for n in starts if outputs is None or _tensor(n) in (*given, *wanted)]
        nodes |= {node.name: node for node in ends}
        order, _ = reader.ordered(nodes, refs, [node.name for node in (*kept, *ends)])
        self._give_sizes([node for node in order if node.op == blocks.INPUT], given, graph)
        importer = OnnxImporter(self._model, [*reader.taken, *map(str, self._names)])
        frame = Frame(importer, graph.scope, {blocks.ABSENT.node: Converted([cast(Output, None)])})
        if errors := frame.convert_all(order):
            unsupported = importer.unsupported(order)
            raise refusals.explained(importer, refusals.grouped(errors, unsupported, graph))
        read = {ref for node in order if node.source.message for ref in node.inputs}
        read.update(Ref(name) for node in order for name in node.after)
        # A feed for an output that other nodes read must reach them.
        refs |= {
            _tensor(n): Ref(n.name)
            for n in ends
            if n.inputs[0] not in read and _tensor(n) not in fed
        }
        for name, ref in refs.items():
            if ref.node in frame.nodes and isinstance(x := frame.value(ref), Output):
                graph.aliases.add(name, x)
            elif name in wanted:
                raise MalformedError(name, "it is not a tensor, so it cannot be an output")
        return graph

    def _start(self, reader: blocks.Reader, name: str, given: Type | Array | None) -> Definition:
        if given is None or isinstance(given, tuple):
            return reader.made_up(blocks.INPUT, name)
        declared = _declared_shape(self._inputs[name]) if name in self._inputs else None
        if declared is not None and len(declared) != given.ndim:
            reason = f"it has {len(declared)} axes, but is given a value with {given.ndim}"
            hint = f"a shape comes with a dtype, as in inputs={{{name!r}: (gd.float32, (1, 3))}}"
            raise InvalidArgumentError(here(reason, name, hint=hint))
        return reader.made_up(blocks.CONSTANT, name, value=given)

    def _give_sizes(
        self, nodes: Sequence[Definition], given: Mapping[str, Type | Array | None], graph: Graph
    ) -> None:
        """Types the placeholders. A size that the user gives a name's axis holds for that name."""
        sizes = given_inputs.Sizes(each for each in given.values() if each is not None)
        meanings: dict[str, Size] = {}
        for name, entry in given.items():
            shape = entry[1] if isinstance(entry, tuple) else None if entry is None else entry.shape
            declared = _declared_shape(self._inputs[name]) if name in self._inputs else None
            for size in (each for each in shape or () if isinstance(each, Dim) and each.poly.depth):
                graph.size_names.meaning(size, {})  # bounds come before any use of their name
            if shape is not None and declared is not None and len(shape) == len(declared):
                pairs = zip(declared, shape, strict=True)
                meanings |= {a: b for a, b in pairs if isinstance(a, str) and b is not None}
        for node in nodes:
            type_ = given.get(name := _tensor(node))
            if not isinstance(type_, tuple):
                try:
                    dtype, shape = _declared_type(name, self._inputs[name])
                except MalformedError as error:
                    node.attrs = {"problem": error.reason}
                    continue
                for word in (n for n in shape or () if isinstance(n, str) and n not in meanings):
                    meanings[word] = sizes.new(word, is_shared=True)
                type_ = dtype, shape and [meanings[n] if isinstance(n, str) else n for n in shape]
            node.attrs = dict(zip(("dtype", "shape"), sizes.named(node.name, type_), strict=True))


def _if_plain(size: Size) -> Size | None:
    """A size that a feed can give: an integer, or a name from the model's inputs."""
    return size if isinstance(size, int) or (name_of(size) or "").isidentifier() else None


def _tensor(node: Definition) -> str:
    assert node.outputs
    return node.outputs[0]


def _declared_shape(declared: Any) -> list[int | str | None] | None:
    if not declared.tensor_type.HasField("shape"):
        return None
    return [
        size.dim_value
        if size.HasField("dim_value") and size.dim_value >= 0
        else None
        if size.dim_param in _UNNAMED
        else str(size.dim_param)
        for size in declared.tensor_type.shape.dim
    ]


def _declared_type(name: str, declared: Any) -> tuple[DType, list[int | str | None] | None]:
    if (kind := declared.WhichOneof("value")) != "tensor_type":
        what = (kind or "missing_type").removesuffix("_type").replace("_", " ")
        raise MalformedError(name, f"only tensors are supported, and its type is: {what}")
    try:
        return tensors.dtype_of(declared.tensor_type.elem_type), _declared_shape(declared)
    except ValueError as error:
        raise MalformedError(name, str(error)) from None
