"""Drops dead ops, shares common subexpressions, folds constants and applies the exact rules."""

from collections.abc import Hashable, Sequence
from typing import Any

from graphdsl.errors import ValidationError
from graphdsl.ir.check.refinement import borrowed_requirements
from graphdsl.ir.graph import Graph, as_graph
from graphdsl.ir.lookup import fetches_of
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.opdef.builtin import ArrayAttr, Const, Placeholder
from graphdsl.ir.opdef.signature import Spec, spec_of
from graphdsl.ir.scope import Scope, current_scope
from graphdsl.ir.traversal import needed, nested
from graphdsl.ir.types import conversion
from graphdsl.passes import copies
from graphdsl.passes.folding import folded
from graphdsl.passes.rule import rewrite
from graphdsl.passes.transformation import transform

_MOST_ROUNDS = 8  # each is a copy of the graph, and the third seldom finds anything


def simplify(graph: Graph, outputs: Sequence[Any], *, fast_math: bool = False) -> Graph:
    """Returns a new graph that gives the same `outputs`, under the same names, with fewer ops.

    `outputs` lists tensors, operations or names. Dead ops are dropped, common subexpressions are
    shared, constants are folded where the result is not much larger than the operands, and
    `gd.rules.EXACT` are applied. `fast_math` adds `gd.rules.FAST_MATH`, which may change a float.
    Every placeholder stays, and every op that writes state or has another side effect.

    An op that fails on its constant operands is not folded, so that a run still reports it. A fault
    among the ops that are needed is a ValidationError.

    >>> with gd.Graph() as graph:
    ...     x = gd.placeholder(gd.float32, ("n",), name="x")
    ...     y = gd.exp(x * 1) + gd.exp(x)
    >>> print(gd.simplify(graph, [y]))
    graphdsl 1
    x: float32[n] = Placeholder()
    Exp: float32[n] = Exp(x)
    Add: float32[n] = Add(Exp, Exp)
    end graph
    """
    from graphdsl.passes import algebra  # whose patterns are traced as it is imported

    rules = (algebra.EXACT, algebra.FAST_MATH) if fast_math else algebra.EXACT
    fetches = fetches_of(as_graph(graph, "simplify"), outputs)
    names = [(x if isinstance(x, Operation) else x.op).name for x in fetches]
    steps = _shared_and_folded, lambda each, ends: rewrite(each, rules, ends)
    count = -1
    for turn in range(2 * _MOST_ROUNDS):
        graph = steps[turn % 2](graph, list(map(graph.operation, names)))
        before, count = count, sum(1 for _ in nested(graph.operations))
        if count == before:
            break
    return graph


def _shared_and_folded(graph: Graph, ends: Sequence[Operation]) -> Graph:
    try:
        return transform(graph, _Sharing(graph, ends, sized_by_data=True).visit, ends)
    except ValidationError:
        # A size that folding makes static may show a fault in a branch that never runs.
        return transform(graph, _Sharing(graph, ends, sized_by_data=False).visit, ends)


class _Sharing:
    """Replaces an op that folds by constants, and one that repeats another by that one."""

    def __init__(self, graph: Graph, ends: Sequence[Operation], sized_by_data: bool) -> None:
        live = needed(
            [*ends, *filter(copies.is_interface, graph.operations)], (), size_tensors=True
        )
        blocks = [(live, set(ends))]
        for region in {each for op in nested(live) for each in op.spec.regions}:
            blocks.append((list(region.live.operations), {x.op for x in region.results}))
        self._listed = set(ends)
        self._constants: dict[Operation, list[Spec]] = {}
        for operations, kept in blocks:
            for op, arrays in folded(operations, kept, sized_by_data).items():
                if not op.is_a(Const) or op.control_inputs:
                    values = map(ArrayAttr.convert, arrays)
                    self._constants[op] = [spec_of(Const, {"value": each}) for each in values]
        self._seen: dict[Hashable, Sequence[Output]] = {}

    def visit(self, op: Operation, inputs: list[Output]) -> Sequence[Output] | None:
        scope = current_scope()
        if op in self._constants:
            plain = scope.with_control_dependencies([])
            return [self._constant(op, spec, plain) for spec in self._constants[op]]
        if op.spec.effects != "none" or op.is_a(Placeholder) or op.op_class.NAMES_SIZES:
            return None
        waits = frozenset(scope.control_dependencies)
        key = (scope.env, _identity_of(op.spec), *map(id, inputs), waits, op.device)
        borrowed = tuple(need.condition.clause for need in borrowed_requirements(op))
        twin = self._seen.setdefault((*key, borrowed), op.outputs)
        # An output needs an op for its name, so sharing would only put an Identity in its place.
        gains_nothing = op in self._listed and (not inputs or op.op_class.IS_IDENTITY)
        if twin is not op.outputs and not gains_nothing:
            return twin
        # A copy has the sizes themselves, and so frees the tensors that gave them.
        return op.copy(scope).outputs if op.env.size_tensors(op) and not borrowed else None

    def _constant(self, op: Operation, spec: Spec, scope: Scope) -> Output:
        key = (scope.env, _identity_of(spec), frozenset[Operation](), op.device, ())
        if key in self._seen and op not in self._listed:
            return self._seen[key][0]
        made = scope.apply(spec, ()).outputs
        self._seen.setdefault(key, made)
        return made[0]


def _identity_of(spec: Spec) -> Hashable:
    return conversion.fingerprint(spec.attrs["value"]) if spec.is_a(Const) else spec
