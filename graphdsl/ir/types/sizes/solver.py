"""Finds sizes that satisfy some constraints, or proves that there are none.

Every question about sizes comes here: a fact always holds when its negation has no solution. Trying
a few points settles most questions. The rest are split into cases until each is plainly impossible,
a solution is found, or the effort runs out.
"""

import contextlib
import enum
import functools
import math
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias

from graphdsl.ir.types.sizes import algebra
from graphdsl.ir.types.sizes.polynomial import Atom, Limits, Poly, multiple_of_term

Relation: TypeAlias = Literal["==", "!=", ">="]
Point: TypeAlias = dict[str, int]

EFFORT = 300  # small cases to try before a question is left open
_IDENTITY_EFFORT = 300_000  # identities among floor divisions always come to an end
_LARGEST_SPLIT = 1000


class Constraint(NamedTuple):
    """The statement `poly == 0`, `poly != 0` or `poly >= 0`, as `relation` says."""

    poly: Poly
    relation: Relation

    def negated(self) -> "Constraint":
        if self.relation == ">=":
            return Constraint(-self.poly - 1, ">=")
        return Constraint(self.poly, "!=" if self.relation == "==" else "==")

    def holds_at(self, point: Mapping[str, int]) -> bool:
        try:
            value = algebra.evaluate(self.poly, point)
        except ZeroDivisionError:
            return False
        return value >= 0 if self.relation == ">=" else (value == 0) == (self.relation == "==")


Clause: TypeAlias = tuple[Constraint, ...]  # at least one holds
Problem: TypeAlias = tuple[Clause, ...]  # all hold
_Change: TypeAlias = dict[Atom, Poly]
_Trail: TypeAlias = "tuple[_Change, _Trail] | None"


class Verdict(enum.Enum):
    """Why `solve` has no solution: there is none, or the search gave up."""

    IMPOSSIBLE = enum.auto()
    UNKNOWN = enum.auto()


def symbols_of(problem: Problem) -> frozenset[str]:
    return frozenset().union(*(each.poly.symbols for clause in problem for each in clause))


def satisfies(point: Mapping[str, int], problem: Problem) -> bool:
    return all(any(each.holds_at(point) for each in clause) for clause in problem)


def scattered(names: Iterable[str], seed: int, bits: int) -> Point:
    """Arbitrary sizes of up to `bits` bits, the same on every call."""
    return {
        name: pow(zlib.crc32(f"{seed} {name}".encode()) | 1, 5 + bits // 16) // 8 % (1 << bits)
        for name in names
    }


@functools.lru_cache(maxsize=4096)
def is_impossible(problem: Problem, effort: int = EFFORT) -> bool:
    """Whether the problem is proved to have no solution. False may mean that it is undecided."""
    return solve(problem, effort) is Verdict.IMPOSSIBLE


def implies(premises: Problem, clause: Clause, effort: int = EFFORT) -> bool:
    """Whether `clause` is proved to hold wherever the premises do."""
    return is_impossible((*premises, *((each.negated(),) for each in clause)), effort)


def is_zero(poly: Poly) -> bool:
    """Whether `poly` is proved to be zero for all sizes."""
    periodic = all(each.kind == "symbol" or each.divisor for each in poly.atoms)
    return is_impossible(((Constraint(poly, "!="),),), _IDENTITY_EFFORT if periodic else EFFORT)


def is_not_negative(poly: Poly) -> bool:
    """Whether `poly` is proved to be zero or more for all sizes."""
    return is_impossible(((Constraint(poly, ">=").negated(),),))


def solve(problem: Problem, effort: int = EFFORT) -> Point | Verdict:
    """Returns sizes within their limits that satisfy every clause, or else a Verdict."""
    start = reduced_problem(problem)
    if start is None:
        return Verdict.IMPOSSIBLE
    limited = limited_symbols(each.poly for clause in problem for each in clause)
    problem += tuple(clause for each in limited for clause in limit_clauses(each))
    names = symbols_of(problem)
    for likely in _likely_points(problem, names):
        with contextlib.suppress(ZeroDivisionError):
            if satisfies(point := _moved_within(limited, likely), problem):
                return point
    first: _Trail = None
    if limited:
        first = (_without_limits(limited, problem), None)
        try:
            start = reduced_problem(_changed(problem, first[0]))
        except ZeroDivisionError:
            return Verdict.UNKNOWN
        if start is None:
            return Verdict.IMPOSSIBLE
    # Breadth first, so that small solutions come early and cases that meet again are merged.
    cases: dict[Problem, _Trail] = {start: first}
    while cases:
        parents, cases = cases, {}
        for parent, trail in parents.items():
            if satisfies(origin := dict.fromkeys(names, 0), parent):
                with contextlib.suppress(ZeroDivisionError):
                    if satisfies(point := _traced_back(origin, trail), problem):
                        return point
                return Verdict.UNKNOWN
            cost = 1 + sum(each.poly.weight for clause in parent for each in clause) // 16
            for change, unchanged in _split(parent):
                if (effort := effort - cost) < 0:
                    return Verdict.UNKNOWN
                try:
                    case = reduced_problem(_changed(unchanged, change))
                except ZeroDivisionError:
                    return Verdict.UNKNOWN
                if case is not None:
                    cases.setdefault(case, (change, trail))
    return Verdict.IMPOSSIBLE


def limited_symbols(polys: Iterable[Poly]) -> list[Atom]:
    """The symbols with limits, in `polys` or in those limits. Each follows those that it names."""
    found: set[Atom] = set()
    pending = [poly for poly in polys if poly.depth]
    while pending:
        for each in pending.pop().atoms:
            if each.limits and each not in found:
                found.add(each)
                pending += each.limits.ends
    return sorted(found, key=lambda each: (each.depth, each.order))


def limit_clauses(size: Atom) -> Problem:
    """The limits of a symbol as clauses. They name it without limits, or they would be trivial."""
    return clauses_of(algebra.symbol(size.name), size.limits) if size.limits else ()


def clauses_of(size: Poly, limits: Limits) -> Problem:
    """The clauses that hold `size` within `limits`."""
    low, high, multiple = limits
    if low == high:
        return ((Constraint(size - low, "=="),),)
    found = [Constraint(size - low, ">=")] if low.terms else []
    found += [] if high is None else [Constraint(high - size, ">=")]
    if multiple > 1:
        found.append(Constraint(size - algebra.floor(size, multiple) * multiple, "=="))
    return tuple((each,) for each in found)


def _moved_within(limited: Sequence[Atom], point: Point) -> Point:
    for size in limited:
        assert size.limits
        low, *high = (algebra.evaluate(end, point) for end in size.limits.ends)
        value = max(point[size.name], low)
        if high and value > high[0] >= low:  # half go to the very end, where faults gather
            value = low + value % (high[0] - low + 1) if value % 2 else high[0]
        point[size.name] = max(value - value % size.multiple, 0)
    return point


def _without_limits(limited: Sequence[Atom], problem: Problem) -> _Change:
    """Has each name count the steps from its lowest value, since the search takes any from 0 up."""
    steps = {
        size.name: (algebra.symbol(size.name) + -(-int(size.bounds[0]) // size.multiple))
        * size.multiple
        for size in limited
    }
    symbols = (each for clause in problem for poly, _ in clause for each in poly.atoms)
    return {each: steps[each.name] for each in symbols if each.name in steps}


def _likely_points(problem: Problem, names: frozenset[str]) -> Iterator[Point]:
    """Yields points that often satisfy a problem, to try before any search."""
    bits = 16 + max((each.poly.bits for clause in problem for each in clause), default=0)
    for size in (math.factorial(16) << bits, 1, 0):
        yield dict.fromkeys(names, size)
    for seed, width in enumerate((bits, bits, 2, 3, 4, 6, bits, bits)):
        yield scattered(names, seed, width)
    # For an equation such as a*b*c == 12, solve for one size with the others at 1.
    ones = dict.fromkeys(names, 1)
    for poly, relation in problem[0] if problem else ():
        for name in sorted(poly.symbols)[:4] if relation == "==" else ():
            with contextlib.suppress(ZeroDivisionError):
                at_1, at_2 = (algebra.evaluate(poly, ones | {name: size}) for size in (1, 2))
                yield ones | {name: max(1 - at_1 // (at_2 - at_1), 0)}


def _traced_back(point: Point, trail: _Trail) -> Point:
    """Turns a solution of a case into one of the whole problem, by undoing its substitutions."""
    while trail:
        change, trail = trail
        point |= {old.name: algebra.evaluate(new, point) for old, new in change.items() if old.name}
    return point


def _changed(problem: Problem, change: _Change) -> Problem:
    return tuple(
        tuple(Constraint(algebra.substitute(poly, change), relation) for poly, relation in clause)
        for clause in problem
    )


def reduced_problem(problem: Problem) -> Problem | None:
    """The problem without its plainly true clauses, or None if a clause is plainly false."""
    clauses: dict[Clause, None] = {}
    products: list[Poly] = []
    for clause in problem:
        # A known product, such as b*n == 12, is put in wherever it appears later.
        reduced = [
            _reduced(functools.reduce(_remainder, products, poly), relation)
            for poly, relation in clause
        ]
        if any(each is True for each in reduced):
            continue
        undecided = tuple(dict.fromkeys(each for each in reduced if not isinstance(each, bool)))
        if not undecided:
            return None
        clauses[undecided] = None
        poly, relation = undecided[0]
        if len(undecided) == 1 and relation == "==" and len(poly.terms[0][0]) > 1:
            products.append(poly)
    return tuple(clauses)


def _remainder(poly: Poly, zero: Poly) -> Poly:
    return algebra.long_division(poly, zero)[1]


def _reduced(poly: Poly, relation: Relation) -> Constraint | bool:
    """The constraint in lowest terms, or its truth where bounds or divisibility give that."""
    common = math.gcd(*(c for _, c in poly.variable_terms)) or 1
    if relation != ">=" and poly.offset % (
        math.gcd(*map(multiple_of_term, poly.variable_terms)) or 1
    ):
        return relation == "!="
    if common > 1:
        poly = Poly((monomial, c // common) for monomial, c in poly.terms)
    low, high = poly.bounds
    if relation == ">=":
        if low >= 0 or high < 0:
            return low >= 0
        cleared = _without_floor(poly)
        return _reduced(cleared, relation) if cleared else Constraint(poly, relation)
    if low > 0 or high < 0 or low == high:
        return (low == high == 0) == (relation == "==")
    return Constraint(poly if poly.terms[0][1] > 0 else -poly, relation)


def _without_floor(poly: Poly) -> Poly | None:
    """Clears the only floor from `poly >= 0`, as `n // 4 >= 2` is `n >= 8`."""
    floors = [(each, c) for each, c in poly.lone_atoms() if each.divisor]
    if len(floors) != 1 or abs(floors[0][1]) != 1:
        return None
    ((floor, sign),) = floors
    top, divisor = floor.args
    slack = (divisor - 1) * (sign < 0)
    return top * sign + (poly - Poly.of(floor) * sign) * divisor + slack


def _split(problem: Problem) -> Iterable[tuple[_Change, Problem]]:
    """Cases that cover the problem's solutions, each a substitution and the clauses to satisfy."""
    certain = [clause[0] for clause in problem if len(clause) == 1]
    for poly, relation in sorted(certain, key=lambda each: each.relation != "=="):
        for size, rest in _isolated(poly, either_sign=relation == "=="):
            if relation == "==":
                return [({size: rest}, (*problem, (Constraint(rest, ">="),)))]
            if relation == ">=" and rest.bounds[0] >= 0:
                return [({size: rest + Poly.of(size)}, problem)]  # it now stands for the excess
        if relation == "==" and _without_floor(poly):
            others = tuple(clause for clause in problem if clause != ((poly, relation),))
            return [({}, ((Constraint(poly, ">="),), (Constraint(-poly, ">="),), *others))]
    for clause in problem:
        if len(clause) > 1:
            others = tuple(other for other in problem if other is not clause)
            return [({}, ((choice,), *others)) for choice in clause]
    atoms = sorted({each for poly, _ in certain for each in poly.atoms}, key=lambda a: a.order)
    for each in atoms:
        if each.kind in ("min", "max", "broadcast"):
            return _by_argument(each, problem)
        if each.divisor and (cases := _by_remainder(each.args[0], each.divisor)):
            return [(change, problem) for change in cases]
    size = atoms[0]
    return [({size: Poly.of(0)}, problem), ({size: Poly.of(size) + 1}, problem)]


def _isolated(poly: Poly, either_sign: bool) -> Iterator[tuple[Atom, Poly]]:
    """Each way to write `poly` as `size - rest`, with a symbol that `rest` does not hold."""
    for size, coefficient in poly.lone_atoms():
        if size.name and (coefficient == 1 or (either_sign and coefficient == -1)):
            rest = Poly.of(size) - poly * coefficient
            if size.name not in rest.symbols:
                yield size, rest


def _by_argument(choice: Atom, problem: Problem) -> Iterator[tuple[_Change, Problem]]:
    """Splits a problem into cases by which argument decides a min, max or broadcast."""
    first, *others = choice.args
    if choice.kind == "broadcast":
        for arg in choice.args:
            rest = algebra.broadcast(other for other in choice.args if other is not arg)
            yield {choice: rest}, (*problem, (Constraint(arg - 1, "=="),))
        none_is_one = [(Constraint(arg - 1, "!="),) for arg in choice.args]
        yield {choice: algebra.extremum("max", choice.args)}, (*problem, *none_is_one)
        return
    rest = algebra.extremum(choice.kind, others)
    first_wins = Constraint(first - rest if choice.kind == "max" else rest - first, ">=")
    yield {choice: first}, (*problem, (first_wins,))
    yield {choice: rest}, (*problem, (first_wins.negated(),))


def _by_remainder(top: Poly, divisor: int) -> list[_Change]:
    """Substitutions `k -> p*k + r` for each remainder r, where the prime p divides `divisor`."""
    prime = next((p for p in range(2, _LARGEST_SPLIT) if divisor % p == 0), None)
    for monomial, coefficient in top.variable_terms:
        if prime and coefficient % prime and monomial[0].name:
            size = monomial[0]
            return [{size: Poly.of(size) * prime + remainder} for remainder in range(prime)]
    return []
