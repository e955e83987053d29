"""Drops dead ops, shares common subexpressions and folds constants."""

import math
from collections.abc import Container, Hashable, Sequence
from typing import Any

from graphdsl.array.sources import Identity
from graphdsl.errors import GraphError, ValidationError
from graphdsl.ir.check import validation
from graphdsl.ir.graph import Graph, as_graph
from graphdsl.ir.lookup import fetches_of
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.opdef.builtin import ArrayAttr, Const, Placeholder
from graphdsl.ir.opdef.signature import Spec, spec_of
from graphdsl.ir.reference import evaluate
from graphdsl.ir.regions import Region
from graphdsl.ir.traversal import needed
from graphdsl.ir.types import conversion
from graphdsl.ir.types.dtypes import DATA, Array
from graphdsl.passes import copies
from graphdsl.passes.flops import flops_of

_SMALL = 2**16  # elements; folding may make a constant this large from smaller ones
_MOST_FOLDED = 2**27  # elements
_MOST_FLOPS = 10**10


def simplify(graph: Graph, outputs: Sequence[Any]) -> Graph:
    """A new graph that gives the same `outputs`, under the same names, with fewer ops.

    Every placeholder stays, and every op with an effect. An op that fails on its constant
    operands is not folded, so that a run still reports it.
    """
    fetches = fetches_of(as_graph(graph, "simplify"), outputs)
    wanted = {x if isinstance(x, Operation) else x.op for x in fetches}
    roots = wanted | {op for op in graph.operations if copies.is_interface(op)}
    operations = needed(roots, ())
    if found := validation.faults(operations):
        raise ValidationError(found)
    simplifier = _Simplifier(Graph(defer_errors=True).scope)
    simplifier.visit_all(operations, wanted)
    return copies.finished(simplifier, graph)


class _Simplifier(copies.Copier):
    known: dict[Output, Array]
    """Constants, each of which becomes an op only when an op that stays reads it."""
    _seen: dict[Hashable, Operation]

    def fill(self, region: Region) -> Sequence[Output]:
        self.visit_all(region.live, set(), kept=set(region.results))
        return [self._constant(x) if x in self.known else self.values[x] for x in region.results]

    def visit_all(
        self, operations: Sequence[Operation], named: set[Operation], kept: Container[Output] = ()
    ) -> None:
        self.known, self._seen = {}, {}
        last_use = {x: op for op in operations for x in op.inputs}
        for operation in operations:
            self._visit(operation, operation in named)
            for x in operation.inputs:
                if last_use[x] is operation and x not in kept:
                    self.known.pop(x, None)

    def _visit(self, operation: Operation, keeps_name: bool) -> None:
        several = len(operation.outputs) != 1
        if not (keeps_name and several) and (results := self._folded(operation)) is not None:
            self.known.update(zip(operation.outputs, results, strict=True))
            self.operations[operation] = ()
            if keeps_name:
                self._constant(operation.outputs[0], shared=False)
            return
        inputs = tuple(
            self._constant(x) if x in self.known else self.values[x] for x in operation.inputs
        )
        spec = self.spec(operation)
        earlier = frozenset(new for old in operation.control_inputs for new in self.operations[old])
        key = (_identity_of(spec), *map(id, inputs), earlier, operation.device)
        twin = self._seen.get(key) if _is_pure(spec) else None
        if twin is None or (keeps_name and (several or spec.op_class is Identity)):
            self._seen.setdefault(key, self.copy(operation, inputs))
            return
        self.merge(operation, twin)
        if keeps_name:
            self.add(operation, spec_of(Identity, {}), twin.outputs)

    def _constant(self, x: Output, shared: bool = True) -> Output:
        if x not in self.values:
            is_own = x.op.signature.spec.op_class is Const
            spec = (
                x.op.signature.spec
                if is_own
                else spec_of(Const, {"value": ArrayAttr.convert(self.known[x])})
            )
            key = (_identity_of(spec), frozenset[Operation](), x.op.device)
            new = self._seen.get(key) if shared else None
            new = new or self.add(x.op, spec, (), copies.name_for(x, op_stays=False))
            self._seen.setdefault(key, new)
            self.values[x] = new.outputs[0]
        return self.values[x]

    def _folded(self, operation: Operation) -> Sequence[Array] | None:
        signature, known = operation.signature, self.known
        if not _is_pure(signature.spec) or not all(x in known for x in operation.inputs):
            return None
        if any(self.operations[each] for each in operation.control_inputs):
            return None
        if signature.spec.op_class is Const:
            return [operation.attrs["value"]]
        types = signature.results
        if (
            signature.spec.symbols
            or signature.spec.regions
            or not all(t.is_static and t.dtype in DATA for t in types)
        ):
            return None
        operands = [known[x] for x in operation.inputs]
        held = sum(conversion.compact(array).size for array in operands)
        made = sum(math.prod(map(int, type_.shape)) for type_ in types)
        read = sum(array.size for array in operands)
        if max(made, read) > min(max(held, _SMALL), _MOST_FOLDED):
            return None
        if read > _SMALL and int(flops_of(signature, {}) or 0) > _MOST_FLOPS:
            return None
        try:
            return evaluate(operation, signature, operands)
        except GraphError:
            return None


def _is_pure(spec: Spec) -> bool:
    return spec.effects == "none" and spec.op_class is not Placeholder


def _identity_of(spec: Spec) -> Hashable:
    return conversion.fingerprint(spec.attrs["value"]) if spec.op_class is Const else spec
