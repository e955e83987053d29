"""Facts, what is known of the sizes wherever some tensor exists, and how that shortens a size."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from typing import Any

from graphdsl._util.interning import InternTable
from graphdsl.ir.types.sizes import algebra, limits, ranges, simplification, solver
from graphdsl.ir.types.sizes.dims import Dim, Size, from_poly
from graphdsl.ir.types.sizes.polynomial import Atom, Limits, Poly
from graphdsl.ir.types.sizes.solver import Clause, Constraint, Problem

# To forget a fact, or to give up on a proof, is always sound. These keep the cost of an op bounded.
_MOST_OF_A_KIND = 32
_MOST_PREMISES = 6
_MOST_ARGUMENTS = 3
_HEAVIEST = 48  # atoms, in a clause that is kept or in an atom that the solver is asked about
_EFFORT = 100


class Facts:
    """Clauses that all hold. Make one with `facts_of`; equal ones are one object.

    An equation `a - b == 0` between two names also says that `b` is the one to use.
    """

    def __init__(self, clauses: Problem) -> None:
        self.clauses, self.names = clauses, solver.symbols_of(clauses)
        self._simplified: dict[Poly, Size] = {}
        self._meanings: dict[str, Poly] = {}
        """For a name, an integer, or the name to use with all the limits that are known of it."""
        self._declared: dict[Atom, Poly] = {}
        """The way back from those symbols to the graph's own."""
        aliases, within, others = _sorted_out(clauses)
        for size, group in _groups(aliases, within).items():
            self._give_meaning(size, group, within)
        self._others = [each for clause in others for each in self._in_own_terms(clause)]

    def _give_meaning(self, size: Atom, group: list[Atom], within: dict[Atom, Limits]) -> None:
        known = size.limits or limits.ANY
        for each in group:
            for more in (limits.numbers_of(each), within.get(each, limits.ANY)):
                known = limits.both(known, more) or known
        if known.high == limits.ZERO:  # likely a mistake, which types full of zeros would hide
            known = size.limits or limits.ANY
        meaning = limits.symbol(size.name, known)
        if symbol := meaning.lone_symbol:
            self._declared[symbol] = Poly.of(size)
        is_fixed = known.low == known.high and known.low.constant
        self._meanings |= {each.name: known.low if is_fixed else meaning for each in group}

    def _in_own_terms(self, clause: Clause) -> Problem:
        """The clause with each name's meaning put in, or nothing if that makes it plainly true."""
        try:
            changed = tuple(Constraint(self._meant(poly), relation) for poly, relation in clause)
        except ZeroDivisionError:
            return (clause,)
        reduced = solver.reduced_problem((changed,))
        return (clause,) if reduced is None else reduced

    def _meant(self, poly: Poly) -> Poly:
        return algebra.renamed(poly, self._meanings)

    def implies(self, clause: Clause) -> bool:
        """Whether the clause is proved to follow."""
        if self.names.isdisjoint(solver.symbols_of((clause,))):
            return False
        return all(
            solver.implies(self._premises(solver.symbols_of((each,))), each, _EFFORT)
            for each in self._in_own_terms(clause)
        )

    def simplified(self, size: Size) -> Size:
        """A size that is no longer than `size`, and equal to it wherever the facts hold."""
        if isinstance(size, int) or self.names.isdisjoint(size.poly.symbols):
            return size
        found = self._simplified.get(size.poly)
        if found is None:
            found = self._simplified[size.poly] = self._shortest(size)
        return found

    def _shortest(self, size: Dim) -> Size:
        try:
            poly = self._by_equations(self._with_fewer_choices(self._meant(size.poly)))
            poly = algebra.substitute(simplification.tidied(poly), self._declared)
        except ZeroDivisionError:
            return size
        # Only facts that contradict each other make a size negative.
        is_worse = poly.weight > size.poly.weight or poly.bounds[1] < 0
        # A name is short as it is. Unlike a number, it stays right if an edit lifts the fact.
        is_worse |= size.poly.lone_symbol is not None and poly.constant is not None
        return size if is_worse or poly == size.poly else from_poly(poly)

    def _with_fewer_choices(self, poly: Poly) -> Poly:
        """Drops each argument of a minimum, maximum or broadcast that never decides it."""
        tried: set[Atom] = set()
        while choice := next((each for each in _choices(poly) if each not in tried), None):
            tried.add(choice)
            premises = self._premises(choice.symbols)
            if not premises and self._meanings.keys().isdisjoint(choice.symbols):
                continue
            for rest in _without_one_argument(choice):
                same = (Constraint(Poly.of(choice) - rest, "=="),)
                if solver.implies(premises, same, _EFFORT):
                    poly = algebra.substitute(poly, {choice: rest})
                    break
        return poly

    def _by_equations(self, poly: Poly) -> Poly:
        """Takes away multiples of what is known to be zero, wherever that shortens `poly`."""
        for (zero, relation), *alternatives in self._others:
            if relation != "==" or alternatives or zero.symbols.isdisjoint(poly.symbols):
                continue
            have = dict(poly.terms)
            steps = {have.get(monomial, 0) // c for monomial, c in zero.variable_terms} - {0}
            forms = [poly, *(poly - zero * step for step in sorted(steps))]
            poly = min([*forms, algebra.long_division(poly, zero)[1]], key=lambda p: p.weight)
        return poly

    def _premises(self, names: frozenset[str]) -> Problem:
        """The clauses that have some of these names, those with the fewest others first."""
        strangers = {
            clause: len(symbols - names)
            for clause in self._others
            if not (symbols := solver.symbols_of((clause,))).isdisjoint(names)
        }
        return tuple(sorted(strangers, key=strangers.__getitem__)[:_MOST_PREMISES])

    def __bool__(self) -> bool:
        return bool(self.clauses)

    def __reduce__(self) -> tuple[Any, ...]:
        return _interned, (self.clauses,)


def _choices(poly: Poly) -> Iterator[Atom]:
    kinds = ("min", "max", "broadcast")
    light = (each for each in poly.atoms if each.kind in kinds and each.weight <= _HEAVIEST)
    return (each for each in light if len(each.args) <= _MOST_ARGUMENTS)


def _without_one_argument(choice: Atom) -> Iterator[Poly]:
    """Yields the atom without each argument in turn, the longest first."""
    for dropped in sorted(choice.args, key=lambda arg: arg.weight)[::-1]:
        rest = [arg for arg in choice.args if arg is not dropped]
        is_broadcast = choice.kind == "broadcast"
        yield algebra.broadcast(rest) if is_broadcast else algebra.extremum(choice.kind, rest)


def alias_in(clause: Clause) -> tuple[Atom, Atom] | None:
    """The names `a` and `b` of a clause that is `a - b == 0`."""
    (poly, relation), *alternatives = clause
    if alternatives or relation != "==" or poly.weight != 2 or poly.offset:
        return None
    by_sign = {c: each for each, c in poly.lone_atoms() if each.name}
    return (by_sign[1], by_sign[-1]) if by_sign.keys() == {1, -1} else None


def _sorted_out(clauses: Iterable[Clause]) -> tuple[list[Clause], dict[Atom, Limits], list[Clause]]:
    """Parts clauses into equations between two names, the limits of single names, and the rest."""
    aliases: list[Clause] = []
    within: dict[Atom, Limits] = {}
    others: list[Clause] = []
    for clause in clauses:
        if alias_in(clause):
            aliases.append(clause)
        elif found := ranges.range_of(clause):
            size, new = found
            within[size] = limits.both(within.get(size, limits.ANY), new) or within[size]
        else:
            others.append(clause)
    return aliases, within, others


def _groups(aliases: list[Clause], others: Iterable[Atom]) -> dict[Atom, list[Atom]]:
    """Maps each name that is to be used to all the names that equal it, itself included."""
    pairs = [pair for pair in map(alias_in, aliases) if pair]
    head = {each: each for each in (*(each for pair in pairs for each in pair), *others)}
    for old, new in pairs:
        lost, kept = head[old], head[new]
        head = {each: kept if now is lost else now for each, now in head.items()}
    groups: dict[Atom, list[Atom]] = {}
    for each, now in head.items():
        groups.setdefault(now, []).append(each)
    return groups


@functools.lru_cache(maxsize=4096)
def _order(clause: Clause) -> tuple[int, list[tuple[int, str, list[int]]]]:
    """The lightest first, and otherwise the same in every process, as stored types must be."""
    parts = [(poly.digest, str(sign), [c for _, c in poly.terms]) for poly, sign in clause]
    return sum(poly.weight for poly, _ in clause), parts


_facts: InternTable[Facts] = InternTable()


def _interned(clauses: Problem) -> Facts:
    found = _facts.get(clauses)
    return _facts.add(clauses, Facts(clauses)) if found is None else found


NO_FACTS = _interned(())


def facts_of(clauses: Iterable[Clause]) -> Facts:
    """The facts that these clauses state. Of very many, the shortest are kept."""
    light = (each for each in set(clauses) if _order(each)[0] <= _HEAVIEST)
    aliases, within, others = _sorted_out(sorted(light, key=_order))
    names = sorted(within, key=lambda size: size.order)[:_MOST_OF_A_KIND]
    simple = _interned(
        (
            *aliases[:_MOST_OF_A_KIND],
            *(clause for size in names for clause in ranges.clauses_of(size, within[size])),
        )
    )
    news = [clause for clause in others if simple._in_own_terms(clause)][:_MOST_OF_A_KIND]
    return _interned((*simple.clauses, *news))


@functools.lru_cache(maxsize=4096)
def union(a: Facts, b: Facts) -> Facts:
    """The facts of both."""
    if set(b.clauses) <= set(a.clauses):
        return a
    return facts_of(a.clauses + b.clauses) if a else b
