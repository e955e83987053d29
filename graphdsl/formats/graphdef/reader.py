"""Reads a GraphDef: cuts it, converts what is left, and reports all that stood in the way."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs

from graphdsl.errors import GraphError, InvalidArgumentError, LoadError, NotFoundError
from graphdsl.formats.graphdef import (
    control,  # noqa: F401  (they fill the table)
    converters,  # noqa: F401  (they fill the table)
    cuts,
    frames,
    refusals,
    schedule,
)
from graphdsl.formats.graphdef.definitions import definitions, ref_of
from graphdsl.formats.graphdef.importer import GraphDefImporter
from graphdsl.formats.graphdef.library import Library
from graphdsl.formats.graphdef.parser import parsed
from graphdsl.formats.importer import inputs as given_inputs
from graphdsl.formats.importer.common import MOST_PARTS
from graphdsl.formats.importer.definitions import Block, Definition, MalformedError, Ref
from graphdsl.formats.importer.inputs import Type
from graphdsl.formats.importer.translation import Frame
from graphdsl.ir.graph import Graph
from graphdsl.ir.locations import Location, here
from graphdsl.ir.names import suggestion
from graphdsl.ir.nodes import Output
from graphdsl.ir.types.dtypes import Array, DType

_PLACEHOLDERS = ("Placeholder", "PlaceholderV2")
_LEFT_BY_FREEZING = "unused_control_flow_input"


def read(
    file: Path, inputs: Sequence[str] | Mapping[str, Any], outputs: Sequence[str] | None
) -> Graph:
    message, location_of = parsed(file)
    try:
        source = _Source(message, location_of)
        return source.graph(
            source.input_types(inputs), None if outputs is None else source.refs(outputs)
        )
    except MalformedError as error:
        notes = [f"hint: {error.hint}"] if error.hint else []
        raise LoadError(
            [location_of(error.node).diagnostic(error.node, error.reason, notes)]
        ) from None


class _Source:
    def __init__(self, message: Any, location_of: Callable[[str], Location]) -> None:
        self._nodes, self._location_of = definitions(message.node), location_of
        self._functions = message.library.function
        self._exact_scalars = cuts.has_exact_scalars(message, self._nodes)

    def refs(self, names: Iterable[Any]) -> list[Ref]:
        refs = list(map(ref_of, given_inputs.names_in(names)))
        for name in (ref.node for ref in refs if ref.node not in self._nodes):
            hint = suggestion(name, self._nodes)
            raise NotFoundError(here(f"the graph has no op called {name!r}", hint=hint))
        return refs

    def input_types(self, inputs: Sequence[str] | Mapping[str, Any]) -> dict[Ref, Type | Array]:
        refs = self.refs(inputs)
        for ref in (ref for ref in refs if ref.output >= MOST_PARTS):
            raise NotFoundError(here(f"there is no output {ref}", ref.node))
        if len(set(refs)) < len(refs):
            raise InvalidArgumentError(here(f"a tensor is among the inputs twice: {list(inputs)}"))
        if isinstance(inputs, Mapping):
            return {
                ref: given_inputs.given(ref.node, entry, functools.partial(self._own_dtype, ref))
                for ref, entry in zip(refs, inputs.values(), strict=True)
            }
        return {ref: self._own_type(ref) for ref in refs}

    def _own_dtype(self, ref: Ref) -> DType:
        return self._own_type(ref)[0]

    def _own_type(self, ref: Ref) -> Type:
        if (node := self._nodes[ref.node]).op in (*_PLACEHOLDERS, "PlaceholderWithDefault"):
            return cuts.placeholder_type(node, self._exact_scalars or node.op not in _PLACEHOLDERS)
        try:
            x = self.graph({}, [ref]).output(str(ref))
        except (GraphError, MalformedError):
            return cuts.guessed_type(ref, self._nodes)
        return x.dtype, given_inputs.without_names(x.shape)

    def graph(self, given: Mapping[Ref, Type | Array], outputs: Sequence[Ref] | None) -> Graph:
        library = Library(self._functions)
        library.link(self._nodes)
        block = self._block(given, outputs)
        library.check(block)
        graph, sizes = Graph(defer_errors=True), given_inputs.Sizes(list(given.values()))
        importer = GraphDefImporter(library, self._location_of, self._nodes)
        frame = Frame(importer, graph.scope)
        errors = frame.convert_all(
            block.nodes, lambda node: self._typed(node, sizes) if node.op in _PLACEHOLDERS else node
        )
        if errors:
            raise refusals.explained(errors, graph, importer)
        for ref in outputs or ():
            if self._nodes[ref.node].op in frames.SWITCHES:
                raise MalformedError(ref.node, "it starts a branch, so it cannot be an output")
            values = frame.nodes[ref.node].values
            if ref.output >= max(len(values), 1):
                raise NotFoundError(
                    here(f"there is no output {ref}; it has {len(values)}", ref.node)
                )
            if values and not isinstance(values[ref.output], Output):
                raise MalformedError(ref.node, "it is a list of tensors, so it cannot be an output")
        return graph

    def _block(self, given: Mapping[Ref, Type | Array], outputs: Sequence[Ref] | None) -> Block:
        sinks = schedule.sinks(self._nodes) if outputs is None else []
        sinks = [name for name in sinks if not name.startswith(_LEFT_BY_FREEZING)]
        cut_nodes = {ref.node for ref in given}
        for ref in (ref for ref in outputs or () if ref.node in cut_nodes and ref not in given):
            raise MalformedError(ref.node, f"{ref} cannot be an output, since its op has an input")
        nodes = cuts.cut(self._nodes, given)
        block = frames.nested(nodes, [], outputs or [], [ref.node for ref in given], sinks)
        if outputs is None and not given:  # a cycle need not lead to any sink
            schedule.needed(nodes, nodes, {node.name for node in block.nodes})
        return block

    def _typed(self, node: Definition, sizes: given_inputs.Sizes) -> Definition:
        """A placeholder with a name for each of its sizes."""
        type_ = node.attrs.get(cuts.GIVEN) or cuts.placeholder_type(node, self._exact_scalars)
        dtype, shape = sizes.named(node.name, type_)
        return attrs.evolve(node, attrs={"dtype": dtype, "shape": shape})
