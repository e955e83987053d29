"""Which sizes a graph's inputs may have."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs

from graphdsl.control.custom_gradient import CustomGradient
from graphdsl.control.function import Calling
from graphdsl.control.while_loop import While
from graphdsl.errors import InvalidArgumentError, ValidationError
from graphdsl.ir.check import validation
from graphdsl.ir.check.refinement import borrowed_requirements
from graphdsl.ir.graph import Graph
from graphdsl.ir.locations import here
from graphdsl.ir.lookup import fetches_of, graph_of
from graphdsl.ir.nodes import Operation, SupportsOutput
from graphdsl.ir.opdef.builtin import Placeholder
from graphdsl.ir.traversal import declared_symbols, needed, sinks
from graphdsl.ir.types.shapes import read_sizes
from graphdsl.ir.types.sizes import algebra, limits, ranges, solver
from graphdsl.ir.types.sizes.dims import Condition, to_poly
from graphdsl.ir.types.sizes.polynomial import Limits, Poly
from graphdsl.ir.types.sizes.solver import Clause, Constraint

_MOST_ROUNDS = 8
_MOST_PREMISES = 8

_Asked = dict[Clause, dict[Operation, None]]
"""Each clause, with the ops that ask for it."""


@attrs.frozen(eq=False, repr=False)
class SizeRequirement:
    """One condition on the sizes of a graph's inputs, which prints as `seq <= 512` does.

    `ops` has the operations that ask for it. A declared bound is asked for by its placeholders.
    """

    _condition: Condition
    ops: tuple[Operation, ...]

    def holds(self, sizes: Mapping[str, int]) -> bool:
        """Returns whether it is true for these values, by name, of the sizes in it."""
        known, clause = read_sizes(sizes), self._condition.clause
        if missing := solver.symbols_of((clause,)) - known.keys():
            raise InvalidArgumentError(here(f"{self} needs a value for {min(missing)}"))
        return solver.satisfies(known, (clause,))

    def __repr__(self) -> str:
        return str(self._condition)


def requirements(outputs: Graph | Sequence[SupportsOutput | Operation]) -> list[SizeRequirement]:
    """Returns what the sizes of the inputs must satisfy for a run to compute `outputs`.

    `outputs` is a list of tensors or operations, or a whole graph. The conditions are solved where
    they can be, and none follows from the others. Left out are those on sizes that data decides,
    and those inside a branch or a loop's body, which may not run. A fault among the ops that are
    needed, such as conditions that no sizes satisfy, is a ValidationError.

    >>> with gd.Graph():
    ...     x = gd.placeholder(gd.float32, ("seq",))
    ...     halves = gd.split(x + gd.zeros(512)[: x.shape[0]], 2)
    >>> gd.requirements(halves)
    [seq <= 512, seq % 2 == 0]
    """
    if isinstance(outputs, Graph):
        graph, ends = outputs, list[Any](sinks(outputs))
    else:
        listed = outputs if isinstance(outputs, list | tuple) else [outputs]
        ends = fetches_of(graph := graph_of(listed), listed)
    operations = needed(ends, (), initial_values=False)
    if found := validation.faults(operations):
        raise ValidationError(found)
    texts: dict[Clause, Condition] = {}
    asked: _Asked = {}
    for operation, condition in _on_inputs(graph, operations):
        asked.setdefault(condition.clause, {})[operation] = None
        texts.setdefault(_without_limits(condition.clause), condition)
    return [
        SizeRequirement(texts.get(clause, Condition(clause)), tuple(ops))
        for clause, ops in _independent(_solved(asked)).items()
    ]


def _sure_to_run(operations: Iterable[Operation]) -> Iterator[Operation]:
    """The operations, and those in the functions that they call and in the tests of their loops."""
    pending, seen = list(operations)[::-1], set()
    while pending:
        yield (operation := pending.pop())
        if (
            operation.is_a(Calling, CustomGradient, While)
            and (region := operation.spec.regions[0]) not in seen
        ):
            seen.add(region)
            pending += list(region.live.operations)[::-1]


def _on_inputs(
    graph: Graph, operations: Sequence[Operation]
) -> Iterator[tuple[Operation, Condition]]:
    """The conditions that some ops have on the sizes which the feeds give, bounds included."""
    others: dict[str, Poly] = {}  # for each name that an op gave, the size that it names

    def is_fed(name: str, operation: Operation) -> bool:
        source = operation.env.source_of(name)
        if source is None and operation.env is not graph:
            is_outside = not name.startswith("?") or name[1:].rpartition(".")[0] in graph
            source = graph.source_of(name) if is_outside else operation.outputs[0]
        return source is None or source.op.is_a(Placeholder)

    declared = declared_symbols(op.outputs[0] for op in operations if op.is_a(Placeholder))
    for operation in _sure_to_run(operations):
        if operation.op_class.NAMES_SIZES and operation.inputs[0].rank:
            pairs = zip(operation.attrs["names"], operation.inputs[0].shape, strict=True)
            others |= {
                str(a): algebra.renamed(to_poly(b), others) for a, b in pairs if a is not None
            }
        needs = *operation.signature.requirements, *borrowed_requirements(operation)
        conditions = [need.condition for need in needs]
        sizes = operation.spec.sizes if operation.spec.symbols else ()
        for size in solver.limited_symbols(sizes):
            if not operation.is_a(Placeholder) and size.name in declared:
                continue
            conditions += map(Condition, solver.limit_clauses(size))
        for condition in conditions:
            clause = tuple(Constraint(algebra.renamed(p, others), r) for p, r in condition.clause)
            if all(is_fed(name, operation) for name in solver.symbols_of((clause,))):
                yield operation, condition if clause == condition.clause else Condition(clause)


def _solved(asked: _Asked) -> _Asked:
    """The conditions with each that is on one size as bounds, and the others cut down by those."""
    bounds: _Asked = {}
    within: dict[str, Limits] = {}
    for _ in range(_MOST_ROUNDS):
        pending, asked, before = asked, {}, dict(within)
        for clause, ops in pending.items():
            if not (plain := _without_limits(clause)):
                continue
            found = ranges.range_of(plain) or ranges.range_of(clause)
            if found is None:
                asked.setdefault(_still_open(clause, before), {}).update(ops)
                continue
            name, wanted = found[0].name, found[1]
            within[name] = limits.both(within.get(name, limits.ANY), wanted) or within[name]
            for each in ranges.clauses_of(algebra.symbol(name).atoms[0], wanted):
                bounds.setdefault(each, {}).update(ops)
        if within == before and asked.keys() <= pending.keys():
            break
    tightest: _Asked = {}
    for name, wanted in within.items():
        own = [each for each in bounds if each[0].poly.symbols == {name}]
        for clause in solver.clauses_of(algebra.symbol(name), wanted):
            # A bound may come of several, as a multiple of 6 does of those of 2 and 3.
            askers = [each for each in own if solver.implies((each,), clause)]
            askers = askers or [each for each in own if _is_part_of(each, clause)] or own
            tightest[clause] = {op: None for each in askers for op in bounds[each]}
    return tightest | {_without_limits(clause): ops for clause, ops in asked.items() if clause}


def _is_part_of(bound: Clause, tighter: Clause) -> bool:
    return bound[0].relation == tighter[0].relation and solver.implies((tighter,), bound)


def _without_limits(clause: Clause) -> Clause:
    plain = {name: algebra.symbol(name) for name in solver.symbols_of((clause,))}
    return tuple(Constraint(algebra.renamed(poly, plain), relation) for poly, relation in clause)


def _still_open(clause: Clause, within: Mapping[str, Limits]) -> Clause:
    """The alternatives of a clause that the bounds leave possible, or none if it always holds."""
    names = sorted(solver.symbols_of((clause,)) & within.keys())
    premises = tuple(c for n in names for c in solver.clauses_of(algebra.symbol(n), within[n]))
    plain = _without_limits(clause)
    if solver.implies(premises, plain):
        return ()
    fixed = {name: within[name].low for name in names if within[name].low == within[name].high}
    possible = [each for each in plain if not solver.is_impossible((*premises, (each,)))] or plain
    with contextlib.suppress(ZeroDivisionError):
        return tuple(Constraint(algebra.renamed(p, fixed), relation) for p, relation in possible)
    return tuple(possible)


def _independent(asked: _Asked) -> _Asked:
    """The conditions less those that follow from others. The longest are the first to go."""
    kept, by_name = dict(asked), dict[str, list[Clause]]()
    shortest_first = sorted(asked, key=lambda clause: sum(poly.weight for poly, _ in clause))
    for clause in shortest_first:
        for name in sorted(solver.symbols_of((clause,))):
            by_name.setdefault(name, []).append(clause)
    for clause in reversed(shortest_first):
        near = dict.fromkeys([clause])
        for _ in range(2):  # those that share a name with it, and then with those
            names = sorted(solver.symbols_of(tuple(near)))
            linked = (each for name in names for each in by_name[name] if each in kept)
            near |= dict.fromkeys(itertools.islice(linked, 2 * _MOST_PREMISES))
        premises = tuple(near)[1 : _MOST_PREMISES + 1]
        same = [each for each in premises if solver.implies((each,), clause)][:1]
        if same and solver.implies((clause,), same[0]):
            kept[same[0]] = kept[same[0]] | kept[clause]
        if same or solver.implies(premises, clause):
            del kept[clause]
    return kept
