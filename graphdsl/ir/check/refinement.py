"""Shortens an op's result types by its own requirements, and by those behind its operands.

An op runs only after the ops that it reads, so their requirements hold wherever its results exist.
Facts therefore follow tensors alone. They pass no control input, and no region's boundary.
"""

import functools
from collections.abc import Sequence

from graphdsl.ir.nodes import Operation, Output, label
from graphdsl.ir.opdef.builtin import ImplicitInput
from graphdsl.ir.opdef.constraints import Requirement
from graphdsl.ir.opdef.signature import Signature, Spec
from graphdsl.ir.traversal import symbols_of_types
from graphdsl.ir.types.shapes import MAX_RANK, TensorType
from graphdsl.ir.types.sizes.dims import Condition, Dim, Size, equal
from graphdsl.ir.types.sizes.facts import NO_FACTS, Facts, alias_in, facts_of, union
from graphdsl.ir.types.sizes.polynomial import Atom
from graphdsl.ir.types.sizes.ranges import range_of
from graphdsl.ir.types.sizes.solver import Clause, Constraint, implies

_MOST_REMEMBERED = 64  # sets of facts, for one signature


def facts_from(signature: Signature, results: Sequence[TensorType]) -> Facts:
    """What a signature's requirements say. Of two names that must be equal, it picks one to use."""
    if not signature.requirements:
        return NO_FACTS
    written = {name for size in signature.spec.sizes for name in size.symbols}
    given, first = symbols_of_types(results), symbols_of_types(signature.operands[:1])

    def merit(size: Atom) -> tuple[bool, ...]:
        return size.name[0] != "?", size.name in written, size.name in given, size.name in first

    def directed(clause: Clause) -> Clause:
        pair = alias_in(clause)
        is_backwards = pair and merit(pair[0]) > merit(pair[1])
        return (Constraint(-clause[0].poly, "=="),) if is_backwards else clause

    return facts_of(directed(need.condition.clause) for need in signature.requirements)


def own_results(signature: Signature, results: Sequence[TensorType]) -> tuple[TensorType, ...]:
    """A rule's results, given its requirements and that no operand has a negative size."""
    facts, had = signature.facts, {getattr(n, "poly", n) for n in signature.operand_sizes()}
    made = (size.poly for t in results if t.shape.rank for size in t.shape if isinstance(size, Dim))
    if any(poly not in had and poly.has_choice for poly in made):
        sizes = (size.poly for size in signature.operand_sizes() if isinstance(size, Dim))
        doubtful = [(Constraint(poly, ">="),) for poly in sizes if poly.bounds[0] < 0]
        facts = union(facts, _remembered_facts(tuple(doubtful[:MAX_RANK])))
    return _simplified(results, facts, signature.spec)


_remembered_facts = functools.lru_cache(maxsize=1024)(facts_of)


def refined(
    signature: Signature, results: Sequence[TensorType], before: Facts
) -> tuple[Sequence[TensorType], Facts]:
    """The types of an op's results and what is known of them, given `before` of its operands."""
    if signature.refined and (known := signature.refined.get(before)):
        return known
    if signature.fault or signature.spec.is_a(ImplicitInput):  # whose inputs do not run
        return results, NO_FACTS
    after = union(before, signature.facts)
    found = _simplified(results, after, signature.spec), after
    if not signature.unnamed:
        if signature.refined is None or len(signature.refined) > _MOST_REMEMBERED:
            signature.refined = {}
        signature.refined[before] = found
    return found


def _simplified(results: Sequence[TensorType], facts: Facts, spec: Spec) -> tuple[TensorType, ...]:
    """A size that the user wrote in an attribute stays as it is."""

    def simplified(type_: TensorType) -> TensorType:
        sizes = [
            size if isinstance(size, int) or size.poly in spec.sizes else facts.simplified(size)
            for size in type_.shape
        ]
        return TensorType(type_.dtype, sizes)

    return tuple(
        simplified(t) if facts and t.shape.rank and not t.is_static else t for t in results
    )


def new_requirements(operation: Operation) -> list[Requirement]:
    """The op's requirements, without those that follow from its others or from its operands."""
    before = functools.reduce(union, (x.op.facts for x in operation.inputs), NO_FACTS)
    needs = operation.signature.requirements
    bounds = [need.condition.clause for need in needs[:MAX_RANK] if range_of(need.condition.clause)]

    def follows(clause: Clause) -> bool:
        others = (each for each in bounds if clause in bounds and each != clause)
        return before.implies(clause) or any(implies((each,), clause) for each in others)

    return [need for need in needs if not follows(need.condition.clause)]


def borrowed_requirements(operation: Operation) -> list[Requirement]:
    """What the shapes that an op was given as sizes count on, and its operands do not.

    A run does not compute the tensors that have those shapes, so their ops check nothing.
    """
    return [
        Requirement(Condition(clause), f"the size that {label(x)} gives counts on it", ())
        for x in operation.env.size_tensors(operation)
        if x.op.facts is not operation.facts
        for clause in x.op.facts.clauses
        if clause not in operation.facts.clauses
    ]


def is_size_of(x: Output, axis: int, size: Size) -> bool:
    """Whether an axis of `x` is proved to have this size, wherever `x` can be computed."""
    same = equal(x.shape[axis], size)
    return x.op.facts.implies(same.clause) if isinstance(same, Condition) else same
