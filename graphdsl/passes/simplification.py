"""Drops dead ops, shares common subexpressions and folds constants."""

import math
from collections.abc import Collection, Hashable, Sequence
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
from graphdsl.ir.scope import Scope
from graphdsl.ir.traversal import last_uses, needed
from graphdsl.ir.types import conversion
from graphdsl.ir.types.dtypes import DATA, Array
from graphdsl.passes import copies
from graphdsl.passes.flops import flops_of

_SMALL = 2**16  # elements; folding may make a constant this large from smaller ones
_MOST_FOLDED = 2**27  # elements
_MOST_FLOPS = 10**10


def simplify(graph: Graph, outputs: Sequence[Any]) -> Graph:
    """Returns a new graph that gives the same `outputs`, under the same names, with fewer ops.

    `outputs` lists tensors, operations or names. Dead ops are dropped, common subexpressions are
    shared, and constants are folded where the result is not much larger than the operands. Every
    placeholder stays, and every op that writes state or has another side effect.

    An op that fails on its constant operands is not folded, so that a run still reports it. A fault
    among the ops that are needed is a ValidationError.

    >>> with gd.Graph() as graph:
    ...     x = gd.placeholder(gd.float32, ("n",), name="x")
    ...     y = gd.exp(x) + gd.exp(x)
    >>> print(gd.simplify(graph, [y]))
    graphdsl 1
    x: float32[n] = Placeholder()
    Exp: float32[n] = Exp(x)
    Add: float32[n] = Add(Exp, Exp)
    end graph
    """
    fetches = fetches_of(as_graph(graph, "simplify"), outputs)
    wanted = {x if isinstance(x, Operation) else x.op for x in fetches}
    roots = wanted | {op for op in graph.operations if copies.is_interface(op)}
    operations = needed(roots, ())
    if found := validation.faults(operations):
        raise ValidationError(found)
    simplifier = _Simplifier(Graph(defer_errors=True).scope, wanted)
    simplifier.copy_all(operations)
    return copies.finish(simplifier, graph)


class _Simplifier(copies.Copier):
    """A copier that folds constants and shares common subexpressions as it goes."""

    def __init__(self, scope: Scope, named: Collection[Operation]) -> None:
        super().__init__(scope)
        self._named = named
        """The operations whose names must stay."""
        self.known: dict[Output, Array] = {}
        """Constants, each of which becomes an op only when an op that stays reads it."""
        self._seen: dict[Hashable, Operation] = {}

    def kept(self, region: Region) -> Sequence[Operation]:
        return region.live.operations

    def value(self, old: Output) -> Output:
        return self._constant(old) if old in self.known else self.values[old]

    def copy_all(self, operations: Sequence[Operation]) -> None:
        """Simplifies one block apart from the others, freeing each array after its last use."""
        self.known, self._seen = {}, {}
        block = operations[0].env if operations else None
        dead = last_uses(operations, block.results if isinstance(block, Region) else ())
        for operation in operations:
            self.visit(operation)
            for x in dead.get(operation, ()):
                self.known.pop(x, None)

    def visit(self, operation: Operation) -> None:
        keeps_name = operation in self._named
        several = len(operation.outputs) != 1
        if not (keeps_name and several) and (results := self._folded(operation)) is not None:
            self.known.update(zip(operation.outputs, results, strict=True))
            self.operations[operation] = ()
            if keeps_name:
                self._constant(operation.outputs[0], shared=False)
            return
        inputs = tuple(map(self.value, operation.inputs))
        spec = self.spec(operation)
        earlier = frozenset(new for old in operation.control_inputs for new in self.operations[old])
        key = (_identity_of(spec), *map(id, inputs), earlier, operation.device)
        twin = self._seen.get(key) if _is_pure(spec) else None
        if twin is None or (keeps_name and (several or spec.is_a(Identity))):
            self._seen.setdefault(key, self.copy(operation, inputs))
            return
        self.merge(operation, twin)
        if keeps_name:
            self.add(operation, spec_of(Identity, {}), twin.outputs)

    def _constant(self, x: Output, shared: bool = True) -> Output:
        """The Const op's output for a folded tensor. If `shared`, an equal one is reused."""
        if x not in self.values:
            is_own = x.op.is_a(Const)
            spec = (
                x.op.spec if is_own else spec_of(Const, {"value": ArrayAttr.convert(self.known[x])})
            )
            key = (_identity_of(spec), frozenset[Operation](), x.op.device)
            new = self._seen.get(key) if shared else None
            new = new or self.add(x.op, spec, (), copies.name_for(x, op_stays=False))
            self._seen.setdefault(key, new)
            self.values[x] = new.outputs[0]
        return self.values[x]

    def _folded(self, operation: Operation) -> Sequence[Array] | None:
        """The op's results as arrays, or None if folding is impossible or too costly."""
        signature, known = operation.signature, self.known
        if not _is_pure(signature.spec) or not all(x in known for x in operation.inputs):
            return None
        if any(self.operations[each] for each in operation.control_inputs):
            return None
        if signature.spec.is_a(Const):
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
    return spec.effects == "none" and not spec.is_a(Placeholder)


def _identity_of(spec: Spec) -> Hashable:
    return conversion.fingerprint(spec.attrs["value"]) if spec.is_a(Const) else spec
