"""Solves a clause in one size, as `min(n, 512) == n` is `n <= 512`."""

import functools
import math
from collections.abc import Callable

from graphdsl.ir.types.sizes import limits, solver
from graphdsl.ir.types.sizes.polynomial import Atom, Limits, Poly
from graphdsl.ir.types.sizes.solver import Clause, Constraint, Problem, Verdict

_LONGEST_PERIOD = 1024
_HEAVIEST = 200  # atoms


@functools.lru_cache(maxsize=4096)
def range_of(clause: Clause) -> tuple[Atom, Limits] | None:
    """The one size in `clause`, and the limits within which exactly it holds.

    It is None if the clause has other sizes too, or holds on a set of another kind.
    """
    symbols = {each for poly, _ in clause for each in poly.atoms if each.name}
    if len(symbols) != 1 or sum(poly.weight for poly, _ in clause) > _HEAVIEST:
        return None
    (size,) = symbols
    found = _read_off(size, clause)
    if found is None and (found := _guessed(size, clause)) and not _is_same(size, found, clause):
        return None
    return found and (size, found)


def clauses_of(size: Atom, wanted: Limits) -> Problem:
    """The clauses that hold a size within `wanted`, less those that its own limits make true."""
    clauses = solver.clauses_of(Poly.of(size), wanted)
    return tuple(each for each in clauses if solver.reduced_problem((each,)) != ())


def solved(clause: Clause) -> Problem:
    """Clauses that say the same as `clause`, as plainly as was found."""
    if found := range_of(clause):
        return clauses_of(*found)
    if factors := _positive_factors(clause):
        return tuple(each for f in factors for each in solved((Constraint(Poly.of(f) - 1, ">="),)))
    return (clause,)


def _positive_factors(clause: Clause) -> list[Atom]:
    """The factors of a product, if the clause says only that none of them is 0."""
    (poly, relation), *alternatives = clause
    if alternatives or len(poly.variable_terms) != 1:
        return []
    ((factors, scale),) = poly.variable_terms
    is_positive = (
        -scale <= poly.offset < 0 if relation == ">=" else relation == "!=" and not poly.offset
    )
    is_product = len(factors) > 1 and all(each.bounds[0] >= 0 for each in factors)
    return list(dict.fromkeys(factors)) if is_positive and is_product else []


def _read_off(size: Atom, clause: Clause) -> Limits | None:
    """The limits of a clause that comes down to `n >= c`, `n <= c` or `n == c`."""
    reduced = solver.reduced_problem((clause,))
    if not reduced or len(reduced[0]) > 1:
        return None
    poly, relation = reduced[0][0]
    if poly.variable_terms == (((size,), 1),) and relation != "!=":
        return limits.between(-poly.offset, -poly.offset if relation == "==" else None)
    is_upper = poly.variable_terms == (((size,), -1),) and relation == ">="
    return limits.between(0, poly.offset) if is_upper else None


def _guessed(size: Atom, clause: Clause) -> Limits | None:
    """The evenly spaced run of solutions around one of them."""
    example = solver.solve((clause,))
    if isinstance(example, Verdict):
        return None
    start, own = example[size.name], limits.numbers_of(size)
    first, last = own.low.offset, own.high and own.high.offset

    def holds(value: int) -> bool:
        is_possible = first <= value and (last is None or value <= last)
        return is_possible and solver.satisfies({size.name: value}, (clause,))

    divisors = (each.divisor or 1 for poly, _ in clause for each in poly.atoms)
    period = min(math.prod(divisors), _LONGEST_PERIOD)
    steps = range(own.multiple, period * own.multiple + 1, own.multiple)
    step = next((each for each in steps if holds(start + each) or holds(start - each)), None)
    if step is None:
        return limits.between(start, start)
    if start % step:
        return None
    far = 1 << (16 + max(poly.bits for poly, _ in clause))
    low = start - step * _last_true(lambda count: holds(start - step * count), start // step + 1)
    if last is None and holds(start + step * far):
        return limits.between(low, None, step)
    above = _last_true(lambda count: holds(start + step * count), far + (last or 0) + 1)
    return limits.between(low, start + step * above, step)


def _last_true(holds: Callable[[int], bool], false_at: int) -> int:
    true_at = 0
    while false_at - true_at > 1:
        middle = (true_at + false_at) // 2
        true_at, false_at = (middle, false_at) if holds(middle) else (true_at, middle)
    return true_at


def _is_same(size: Atom, guess: Limits, clause: Clause) -> bool:
    """Whether the clause is proved to hold within `guess`, and nowhere else."""
    within = clauses_of(size, guess)
    return solver.implies(within, clause) and all(solver.implies((clause,), c) for c in within)
