"""The requirements on sizes that a block collects, and a choice of sizes that meets them all."""

from collections.abc import Iterator, Mapping, Sequence

import attrs

from graphdsl.errors import InvalidArgumentError
from graphdsl.ir.nodes import Operation
from graphdsl.ir.types.sizes import algebra, solver
from graphdsl.ir.types.sizes.dims import Condition, Size, Truth, symbol, to_poly
from graphdsl.ir.types.sizes.polynomial import Poly
from graphdsl.ir.types.sizes.solver import Clause, Constraint, Point, Problem, Verdict

_BOUNDS = 2**3, 2**6, 2**9, 2**12, 2**20, 2**30
_EFFORT = 10 * solver.EFFORT


@attrs.frozen(eq=False)
class Need:
    """A check on sizes: at least one constraint of `clause` must hold."""

    clause: Clause
    operation: Operation
    reason: str
    shown: Mapping[str, Size]
    """The sizes whose values a failure reports, by their labels."""

    @property
    def description(self) -> str:
        return f"{self.operation.name}: {self.reason}"


def need_of(
    fact: Truth, operation: Operation, reason: str, shown: Mapping[str, Size] | None = None
) -> list[Need]:
    """The check for a fact, or none if it always holds. One that never does is an error.

    Without `shown`, the check states the fact, and reports the names in it.
    """
    if not isinstance(fact, Condition):
        if not fact:
            raise InvalidArgumentError([operation.location.diagnostic(operation.name, reason)])
        return []
    if shown is None:
        shown = {name: symbol(name) for name in sorted(solver.symbols_of((fact.clause,)))}
        reason = f"it requires {fact} ({reason})"
    return [Need(fact.clause, operation, reason, shown)]


def example(problem: Problem, definitions: Mapping[str, Size]) -> Point | Verdict:
    """Small sizes that satisfy `problem`. A name that is left out may have any value.

    Each of `definitions` gives a name in terms of earlier ones, and is too long for the solver. So
    the solver takes those names as free, and each point is tested with their true values.
    """
    names = solver.symbols_of(problem).union(*(to_poly(n).symbols for n in definitions.values()))
    for point in _candidates(problem, sorted(names)):
        try:
            for name, size in definitions.items():
                point[name] = algebra.evaluate(to_poly(size), point)
        except ZeroDivisionError:
            continue
        if solver.satisfies(point, problem):
            return point
    return Verdict.IMPOSSIBLE if solver.is_impossible(problem) else Verdict.UNKNOWN


def _candidates(problem: Problem, names: Sequence[str]) -> Iterator[Point]:
    for size in (*range(1, 33), 0):
        yield dict.fromkeys(names, size)
    atoms = (atom for clause in problem for each in clause for atom in each.poly.atoms)
    free = [Poly.of(atom) for atom in dict.fromkeys(atoms) if atom.name]
    for most in _BOUNDS:  # left to itself, the solver may give sizes that no tensor can have
        bounds = ((Constraint(-each + most, ">="),) for each in free)
        if not isinstance(found := solver.solve((*problem, *bounds), _EFFORT), Verdict):
            yield dict.fromkeys(names, 1) | found
        yield dict.fromkeys(names, most)
