"""Builds atoms in normal form, substitutes for them and evaluates them, without the solver."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence

from graphdsl.ir.types.sizes.polynomial import (
    Atom,
    Kind,
    Limits,
    Monomial,
    Poly,
    Term,
    atom,
    multiple_of_term,
)


def symbol(name: str, limits: Limits | None = None) -> Poly:
    return Poly.of(atom("symbol", name=name, limits=limits))


def floor(top: Poly, divisor: int) -> Poly:
    """`top // divisor`, with whole multiples taken out and nested floor divisions merged."""
    if divisor < 0:
        return floor(-top, -divisor)
    whole = Poly((m, c // divisor) for m, c in top.terms if not m or c % divisor == 0)
    left = [(m, c) for m, c in top.variable_terms if c % divisor]
    if not left:
        return whole
    exact = [term for term in left if multiple_of_term(term) % divisor == 0]
    if exact and (len(left) > 1 or top.offset % divisor):  # a size is a multiple of the divisor
        parts = [*(Poly([term]) for term in exact), top - whole * divisor - Poly(exact)]
        return sum((floor(part, divisor) for part in parts), whole)
    common = math.gcd(divisor, *(c for _, c in left))
    rest = Poly((m, c // common) for m, c in [*left, ((), top.offset % divisor)])
    divisor //= common
    if left[0][1] < 0:
        return whole - floor(-rest + (divisor - 1), divisor)
    for inner, coefficient in rest.lone_atoms():
        if inner.divisor and coefficient == 1:
            merged = inner.args[0] + (rest - Poly.of(inner)) * inner.divisor
            return whole + floor(merged, divisor * inner.divisor)
    result = atom("floor", (rest, Poly.of(divisor)))
    low, high = result.bounds
    return whole + (int(low) if low == high else Poly.of(result))


def divide(top: Poly, bottom: Poly) -> Poly:
    """`top // bottom`, simplified on the assumption that `bottom` is not zero."""
    if bottom.constant == 0:
        raise ZeroDivisionError("a size is divided by zero")
    if bottom.constant is not None:
        return floor(top, bottom.constant)
    shared = Counter(bottom.terms[0][0])
    for monomial, _ in top.terms + bottom.terms:
        shared &= Counter(monomial)
    if shared:
        factor = Poly([(tuple(shared.elements()), 1)])
        return divide(long_division(top, factor)[0], long_division(bottom, factor)[0])
    content = math.gcd(*(c for _, c in bottom.terms))
    quotient, remainder = long_division(top, Poly((m, c // content) for m, c in bottom.terms))
    return Poly.of(atom("floor", (top, bottom))) if remainder.terms else floor(quotient, content)


def long_division(top: Poly, bottom: Poly) -> tuple[Poly, Poly]:
    """The quotient and remainder. No term of the remainder is a multiple of `bottom`'s first."""
    (lead, scale), quotient = bottom.terms[0], Poly.of(0)
    while True:
        for monomial, coefficient in top.terms:
            if coefficient % scale == 0 and (rest := _without(monomial, lead)) is not None:
                step = Poly([(rest, coefficient // scale)])
                quotient, top = quotient + step, top - step * bottom
                break
        else:
            return quotient, top


def _without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    have, wanted = Counter(monomial), Counter(factors)
    return tuple((have - wanted).elements()) if wanted <= have else None


def _plainly_not_negative(value: Poly) -> bool:
    return value.bounds[0] >= 0


def extremum(
    kind: Kind, args: Iterable[Poly], not_negative: Callable[[Poly], bool] = _plainly_not_negative
) -> Poly:
    """The "min" or "max" of `args`, less any that `not_negative` shows can never decide it."""
    sign = 1 if kind == "max" else -1
    kept: list[Poly] = []
    for arg in sorted(set(args), key=lambda arg: (arg.weight, arg.digest)):
        if not any(not_negative((other - arg) * sign) for other in kept):
            kept = [other for other in kept if not not_negative((arg - other) * sign)] + [arg]
    return _gather(kind, kept)


def broadcast(args: Iterable[Poly]) -> Poly:
    """The largest of `args` that is not 1, or 1 if they all are."""
    flat: set[Poly] = set()
    for arg in args:
        inner = next(arg.factors(), None)
        nested = inner and inner.kind == "broadcast" and arg == Poly.of(inner)
        flat.update(inner.args if inner and nested else [arg])
    flat.discard(Poly.of(1))
    if flat and all(arg.bounds[0] > 1 or arg.bounds[1] < 1 for arg in flat):
        return extremum("max", flat)
    return _gather("broadcast", list(flat)) if flat else Poly.of(1)


def _gather(kind: Kind, args: list[Poly]) -> Poly:
    if len(args) == 1:
        return args[0]
    args.sort(key=lambda arg: (not arg.symbols, sorted(arg.symbols), arg.weight, arg.digest))
    return Poly.of(atom(kind, tuple(args)))


def substitute(poly: Poly, replacements: Mapping[Atom, Poly]) -> Poly:
    """`poly` with some atoms replaced, all at once and at any depth."""
    done = dict(replacements)

    def rebuilt(part: Poly) -> Poly:
        terms: list[Term] = []
        is_same = True
        for monomial, coefficient in part.terms:
            if done.keys().isdisjoint(monomial):
                terms.append((monomial, coefficient))
            elif len(monomial) == 1:
                terms += [(inner, c * coefficient) for inner, c in done[monomial[0]].terms]
                is_same = False
            else:
                kept = Poly([(tuple([f for f in monomial if f not in done]), coefficient)])
                terms += math.prod([done[f] for f in monomial if f in done], start=kept).terms
                is_same = False
        return part if is_same else Poly(terms)

    for old in poly.atoms:
        if old.args and old not in done and (args := tuple(map(rebuilt, old.args))) != old.args:
            if old.kind == "floor":
                done[old] = divide(*args)
            else:
                done[old] = broadcast(args) if old.kind == "broadcast" else extremum(old.kind, args)
    return rebuilt(poly)


def renamed(poly: Poly, sizes: Mapping[str, Poly]) -> Poly:
    """`poly` with a polynomial in place of each name in `sizes`, all at once."""
    return substitute(poly, {each: sizes[each.name] for each in poly.atoms if each.name in sizes})


_MEANINGS: dict[Kind, Callable[[Sequence[int]], int]] = {
    "floor": lambda args: args[0] // args[1],
    "min": min,
    "max": max,
    "broadcast": lambda args: max((arg for arg in args if arg != 1), default=1),
}


def evaluate(poly: Poly, sizes: Mapping[str, int]) -> int:
    """The value of `poly`, given a size for each of its symbols."""
    values: dict[Atom, int] = {}

    def total(part: Poly) -> int:
        result = 0
        for monomial, coefficient in part.terms:
            term = coefficient
            for factor in monomial:
                term = term * values[factor]
            result = result + term
        return result

    for each in poly.atoms:
        if each.name:
            values[each] = sizes[each.name]
        else:
            values[each] = _MEANINGS[each.kind]([total(arg) for arg in each.args])
    return total(poly)
