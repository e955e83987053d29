"""Finds the requirements of a graph that cannot hold together."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence

from graphdsl.ir.types.sizes import solver
from graphdsl.ir.types.sizes.solver import Clause, Problem, Verdict

_MOST_LINKED = 64  # clauses weighed against a new one, nearest first


def find_clashes(clauses: Sequence[Clause]) -> Iterator[Problem]:
    """Yields minimal sets of clauses that are proved unsatisfiable, each in the order given.

    The last clause of each set is then dropped, so that one wrong requirement is reported once.
    """
    accepted: dict[str, deque[Clause]] = defaultdict(deque)
    example: dict[str, int] = {}  # meets all accepted clauses, and spares most of them a search
    order = {clause: position for position, clause in enumerate(clauses)}
    for clause in clauses if len(clauses) > 1 else ():
        names = solver.symbols_of((clause,))
        if not names <= example.keys() or not solver.satisfies(example, (clause,)):
            linked = _linked(clause, accepted)
            answer = solver.solve(linked)
            if answer is Verdict.IMPOSSIBLE:
                yield tuple(sorted(_smallest(linked), key=order.__getitem__))
                continue
            if answer is not Verdict.UNKNOWN and len(linked) < _MOST_LINKED:
                example |= answer
            else:
                for name in solver.symbols_of(linked):
                    example.pop(name, None)
        is_equation = len(clause) == 1 and clause[0].relation == "=="
        for name in names:  # equations say the most, so they are weighed first
            (accepted[name].appendleft if is_equation else accepted[name].append)(clause)


def _linked(clause: Clause, accepted: dict[str, deque[Clause]]) -> Problem:
    """`clause` and the accepted clauses that shared sizes connect it to, nearest first."""
    found, seen = [clause], {clause}
    for each in found:
        for name in sorted(solver.symbols_of((each,))):
            for other in accepted[name]:
                if len(found) == _MOST_LINKED:
                    return tuple(found)
                if other not in seen:
                    seen.add(other)
                    found.append(other)
    return tuple(found)


def _smallest(problem: Problem) -> Problem:
    """An unsatisfiable problem without the clauses that the proof does not need."""
    for clause in problem[:0:-1]:
        fewer = tuple(other for other in problem if other is not clause)
        if solver.is_impossible(fewer):
            problem = fewer
    return problem
