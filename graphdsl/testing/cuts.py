"""Cut, one edit that makes a case's graph smaller, and the copier that carries it out."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import attrs

from graphdsl.errors import GraphError
from graphdsl.ir.graph import Graph, validate
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.opdef.builtin import ArrayAttr, Const, Placeholder
from graphdsl.ir.opdef.signature import Spec, spec_of
from graphdsl.ir.regions import RegionOp
from graphdsl.ir.traversal import declared_symbols, needed, sinks
from graphdsl.ir.types.dtypes import Array
from graphdsl.ir.types.sizes.dims import Size
from graphdsl.passes.copies import Copier, LiveCopier, name_for
from graphdsl.passes.extraction import size_givers
from graphdsl.testing.case import Case


@attrs.frozen(eq=False)
class Source:
    """A placeholder of some shape that is fed `value`, or a constant if it has no shape."""

    value: Array
    shape: Sequence[Size] | None


@attrs.frozen(eq=False)
class Cut:
    """What to change in a case. Afterwards, the ops that are no longer needed go."""

    fetches: Sequence[Output] | None = None
    dropped: Collection[Operation] = ()
    """Ops that nothing needs. Others of that kind stay, since a pass may stumble over one."""
    sources: Mapping[Output, Source] = attrs.Factory(dict)
    bypassed: Mapping[Operation, Output] = attrs.Factory(dict)
    """For an op, the tensor that its readers get instead."""
    released: Collection[Operation] = ()
    """Ops that are no longer control inputs."""
    hoisted: tuple[Operation, str] | None = None
    """An op, and the field of the region whose ops take its place."""
    attributes: Mapping[Operation, Mapping[str, Any]] = attrs.Factory(dict)
    sizes: Mapping[str, int] = attrs.Factory(dict)
    """Named sizes that become numbers."""


def spare(case: Case) -> list[Operation]:
    """The ops that no other op needs, and that are no output."""
    fetched = {x.op for x in case.fetches}
    return [op for op in sinks(case.graph) if op not in fetched]


def apply(case: Case, cut: Cut, values: Mapping[Output, Array]) -> Case | None:
    """The case after the cut, or None if that is not valid. `values` are those of its tensors."""
    cutter, pruner = _Cutter(cut, case.feeds, values), LiveCopier(Graph(defer_errors=True).scope)
    try:
        cutter.copy_all(case.graph.operations)
        fetches = list(dict.fromkeys(map(cutter.value, cut.fetches or case.fetches)))
        extra = [op for op in spare(case) if op not in cut.dropped]
        ends: list[Output | Operation] = [new for op in extra for new in cutter.copies.get(op, ())]
        kept = set(needed([*fetches, *ends], (), size_tensors=True))
        kept.update(x.op for x in size_givers(cutter.graph, kept, ()))
        pruner.copy_all([op for op in cutter.graph.operations if op in kept])
        validate(pruner.graph)
    except GraphError:
        return None
    feeds = {pruner.value(x): value for x, value in cutter.feeds.items() if x.op in kept}
    dims = {name: size for name, size in case.dims.items() if name in declared_symbols(feeds)}
    return Case(pruner.graph, feeds, list(map(pruner.value, fetches)), dims, {})


class _Cutter(Copier):
    def __init__(
        self, cut: Cut, feeds: Mapping[Output, Array], values: Mapping[Output, Array]
    ) -> None:
        super().__init__(Graph(defer_errors=True).scope)
        self.sizes.update(cut.sizes)
        self._cut, self._fed, self._known = cut, feeds, values
        self.feeds: dict[Output, Array] = {}
        self.copies: dict[Operation, Sequence[Operation]] = {}
        """Like `operations`, whatever has been released."""

    def visit(self, old: Operation) -> None:
        cut = self._cut
        if old.outputs and all(x in cut.sources for x in old.outputs):
            for x in old.outputs:
                self.bind(x, self._source(x, cut.sources[x], name_for(x, op_stays=False)))
            self.copies[old], self.operations[old] = [self.values[x].op for x in old.outputs], ()
        elif old in cut.bypassed:
            for x in old.outputs:
                self.bind(x, self.value(cut.bypassed[old]))
            # What waited for the op still waits for all that the op did.
            earlier = [*old.control_inputs, *(x.op for x in old.inputs)]
            self.operations[old] = [new for op in earlier for new in self.operations[op]]
        elif cut.hoisted and old is cut.hoisted[0]:
            self._hoist(*cut.hoisted)
        else:
            self.copies[old] = [self.copy(old)]
            self.feeds.update((self.values[x], self._fed[x]) for x in old.outputs if x in self._fed)
        if old in cut.released:
            self.operations[old] = ()

    def spec(self, old: Operation) -> Spec:
        if changes := self._cut.attributes.get(old):
            spec = spec_of(old.op_class, {**old.attrs, **changes}, old.spec.arity)
            return spec.with_sizes(self.size)
        return super().spec(old)

    def _source(self, x: Output, source: Source, name: str) -> Output:
        if source.shape is None:
            spec = spec_of(Const, {"value": ArrayAttr.convert(source.value)})
        else:
            spec = spec_of(Placeholder, {"dtype": x.dtype, "shape": tuple(source.shape)})
        (new,) = self.scope.apply(spec.with_sizes(self.size), (), name, x.op.location).outputs
        if source.shape is not None:
            self.feeds[new] = source.value
        return new

    def _hoist(self, old: Operation, field: str) -> None:
        """Puts one call of a region in the place of its op."""
        region, op = old.attrs[field], old.signature.op
        assert isinstance(op, RegionOp)
        stand_ins = dict(zip(op.op.inputs, old.inputs, strict=True))
        for x, given in zip(region.parameters, op.arguments()[field], strict=True):
            outer = stand_ins[given]
            rows = self._known.get(outer) if x.rank != outer.rank else None
            if rows is not None and rows.ndim and len(rows):  # a scan gives its step one row
                row = Source(rows[0, ...], rows.shape[1:])
                self.bind(x, self._source(x, row, f"{old.path}.{x.op.path}"))
            else:
                self.bind(x, self.value(outer))
            self.operations[x.op] = ()
        for inner in region.live.operations:
            self.copy(inner, path=f"{old.path}.{inner.path}")
        for x, result in zip(old.outputs, itertools.cycle(region.results)):  # a test gives one
            self.bind(x, self.value(result))
        writes = (op for op in region.ends if isinstance(op, Operation))
        self.operations[old] = [new for op in writes for new in self.operations[op]]
