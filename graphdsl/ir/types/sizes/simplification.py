"""Keeps sizes short as they pass through layer after layer, with the solver's help."""

from collections.abc import Iterable

from graphdsl.ir.types.sizes import algebra, solver
from graphdsl.ir.types.sizes.polynomial import Atom, Kind, Poly, Term

_MOST_ALTERNATIVES = 8


def extremum(kind: Kind, args: Iterable[Poly]) -> Poly:
    """The "min" or "max" of `args` as a maximum of minimums, so that nested clamps merge."""
    flat: list[Poly] = []
    pending = list(args)
    while pending:
        arg = pending.pop()
        inner_kind, inner = _opened(arg)
        if inner_kind == kind:
            pending += inner
        else:
            flat.append(arg)
    result = algebra.extremum(kind, flat, solver.is_not_negative)
    kept_kind, kept = _opened(result)
    if kind == kept_kind == "min":
        for arg in kept:
            inner_kind, inner = _opened(arg)
            if inner_kind == "max" and len(inner) * len(kept) <= _MOST_ALTERNATIVES:
                others = [other for other in kept if other is not arg]
                return extremum("max", [extremum("min", [each, *others]) for each in inner])
    return result


def divide(top: Poly, bottom: Poly) -> Poly:
    """Floor division, distributed over a minimum or maximum so that nested divisions merge."""
    kind, args = _opened(top)
    if kind and bottom.constant and bottom.constant > 1:
        return extremum(kind, [divide(arg, bottom) for arg in args])
    return algebra.divide(top, bottom)


def _opened(poly: Poly) -> tuple[Kind | None, list[Poly]]:
    """Reads `k*max(a, b) + c` as `max(k*a + c, k*b + c)`, and likewise for "min"."""
    choices = [factor for factor in poly.factors() if factor.kind in ("min", "max")]
    scale = dict(poly.lone_atoms()).get(choices[0]) if len(choices) == 1 else None
    if not scale:
        return None, []
    rest = poly - Poly.of(choices[0]) * scale
    kind: Kind = "max" if (choices[0].kind == "max") == (scale > 0) else "min"
    return kind, [arg * scale + rest for arg in choices[0].args]


def tidied(poly: Poly) -> Poly:
    """`poly` with the parts of a whole, such as `(n + 1) // 2 + n // 2`, put together again."""
    if poly.depth:
        poly = _without_exact_floors(_one_symbol_a_name(poly))
    if sum(factor.kind != "symbol" for factor in poly.factors()) < 2:
        return poly
    while joined := _joined_floors(poly):
        poly = joined
    if all(each.kind == "symbol" or each.divisor for each in poly.atoms):
        return poly
    # Pieces cut by min and max often add up to something linear, which a few points can suggest.
    zeros = dict.fromkeys(poly.symbols, 0)
    try:
        base = algebra.evaluate(poly, zeros)
        slopes = [
            ((each,), algebra.evaluate(poly, zeros | {each.name: 1}) - base)
            for each in poly.atoms
            if each.name
        ]
    except ZeroDivisionError:
        return poly
    line = Poly([*slopes, ((), base)])
    return line if solver.is_zero(poly - line) else poly


def _one_symbol_a_name(poly: Poly) -> Poly:
    """`poly` with its limits given to each name that also occurs without them."""
    if sum(bool(each.name) for each in poly.atoms) == len(poly.symbols):
        return poly
    limited = {each.name: Poly.of(each) for each in poly.atoms if each.limits}
    plain = (each for each in poly.atoms if each.name in limited and not each.limits)
    return algebra.substitute(poly, {each: limited[each.name] for each in plain})


def _without_exact_floors(poly: Poly) -> Poly:
    """Writes `8*b*(n // 8)` as `b*n`, where `n` is a multiple of 8."""
    terms: list[Term] = []
    for monomial, coefficient in poly.terms:
        scale, product = coefficient, Poly.of(1)
        for factor in monomial:
            if factor.divisor and factor.is_exact and scale % factor.divisor == 0:
                scale, product = scale // factor.divisor, product * factor.args[0]
            else:
                product *= Poly.of(factor)
        terms += (product * scale).terms
    return Poly(terms)


def _joined_floors(poly: Poly) -> Poly | None:
    """Hermite's identity: `(x + j*d) // (k*d)`, summed over j below k, is `x // d`."""
    floors: dict[Atom, int] = {each: c for each, c in poly.lone_atoms() if each.divisor}
    for first, coefficient in floors.items():
        top, divisor = first.args[0], first.divisor or 1
        for count in range(2, len(floors) + 1):
            step = divisor // count
            if divisor % count or top.offset >= step:
                continue
            parts = [algebra.floor(top + j * step, divisor) for j in range(count)]
            rest = poly - sum(parts, Poly.of(0)) * coefficient
            if len(rest.variable_terms) == len(poly.variable_terms) - count:
                return rest + algebra.floor(top, step) * coefficient
    return None
