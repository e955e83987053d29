"""Makes and combines the limits of named sizes, and finds the ends of an expression's range."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from graphdsl.ir.types.sizes import algebra
from graphdsl.ir.types.sizes.polynomial import Atom, Limits, Poly

_DEEPEST = 6  # limits within limits; past that, only their numbers are kept
_HEAVIEST = 32  # atoms in one end

ZERO = Poly.of(0)
ANY = Limits(ZERO, None)


def between(low: int, high: int | None, multiple: int = 1) -> Limits | None:
    """Limits with integer ends, moved in to the nearest multiples. None if no size is within."""
    low = max(low, 0) + -max(low, 0) % multiple
    if high is None:
        return Limits(Poly.of(low), None, multiple)
    high -= high % multiple
    return Limits(Poly.of(low), Poly.of(high), multiple) if low <= high else None


def numbers_of(size: Atom | Poly) -> Limits:
    """The limits of a size, with ends that are integers."""
    low, high = size.bounds
    top = None if isinstance(high, float) else int(high)
    return between(0 if isinstance(low, float) else int(low), top, size.multiple or 1) or ANY


def is_numeric(limits: Limits) -> bool:
    return all(end.constant is not None for end in limits.ends)


def both(a: Limits, b: Limits) -> Limits | None:
    """The limits of a size that is within `a` and within `b`, or None if plainly none is."""
    low = algebra.extremum("max", [a.low, b.low])
    highs = [each.high for each in (a, b) if each.high is not None]
    high = algebra.extremum("min", highs) if highs else None
    met = Limits(low, high, math.lcm(a.multiple, b.multiple))
    return between(low.offset, high and high.offset, met.multiple) if is_numeric(met) else met


def symbol(name: str, limits: Limits) -> Poly:
    """A symbol with these limits, less any end that is too costly to carry through a graph."""
    low, high, multiple = limits
    if low.depth >= _DEEPEST or low.weight > _HEAVIEST:
        low = numbers_of(low).low
    if high is not None and (high.depth >= _DEEPEST or high.weight > _HEAVIEST):
        high = numbers_of(high).high
    kept = Limits(ZERO if low.bounds[1] <= 0 else low, high, multiple)
    return algebra.symbol(name, None if kept == ANY else kept)


def named(size: Poly, name: Atom) -> Poly:
    """The symbol `name` as another name for `size`, with the limits of both."""
    lone = size.lone_symbol
    own = (lone.limits or ANY) if lone else numbers_of(size)._replace(high=size)
    return symbol(name.name, both(own, name.limits or ANY) or own)


def keywords(limits: Limits) -> dict[str, Any]:
    """The arguments of `gd.dim` that declare limits with integer ends."""
    low, high, multiple = limits
    given = {"min": low.offset or None, "max": high and high.offset, "multiple_of": multiple}
    return {k: v for k, v in given.items() if v is not None and (k, v) != ("multiple_of", 1)}


def clamped(size: Poly, limits: Limits) -> Poly:
    """An expression that equals `size` exactly where that is within `limits`, which are numeric."""
    low, high, multiple = limits
    raised = algebra.extremum("max", [algebra.floor(size, multiple) * multiple, low])
    return raised if high is None else algebra.extremum("min", [raised, high])


_Ends = tuple[Poly | None, Poly | None]


def ends_without(
    poly: Poly, is_hidden: Callable[[str], bool], assumed: Mapping[str, _Ends] | None = None
) -> _Ends:
    """A least and a greatest value of `poly`, in terms of only the names that are not hidden.

    A hidden name counts as anything between its `assumed` ends, or else within its limits. An end
    is None if none was found.
    """
    found: dict[Atom, _Ends] = {}

    def of_sum(part: Poly) -> _Ends:
        low: Poly | None = ZERO
        high: Poly | None = ZERO
        for monomial, c in part.terms:
            least, most = _of_product([found[factor] for factor in monomial])[:: 1 if c > 0 else -1]
            low, high = low and least and low + least * c, high and most and high + most * c
        return low, high

    for each in poly.atoms:
        if not any(map(is_hidden, each.symbols)) and not _may_divide_by_zero(Poly.of(each)):
            found[each] = Poly.of(each), Poly.of(each)
        elif assumed and each.name in assumed:
            found[each] = assumed[each.name]
        elif each.name:
            low, high, _ = each.limits or ANY
            least = ends_without(low, is_hidden, assumed)[0] or ZERO
            found[each] = least, high and ends_without(high, is_hidden, assumed)[1]
        else:
            found[each] = _of_atom(each, [of_sum(arg) for arg in each.args])
    return of_sum(poly)


def _may_divide_by_zero(poly: Poly) -> bool:
    """Such a size has no value in a run that does not take the branch which computes it."""
    return any(each.kind == "floor" and each.args[1].bounds[0] <= 0 for each in poly.atoms)


def _of_product(factors: list[_Ends]) -> _Ends:
    if len(factors) == 1:
        return factors[0]
    low, high = (_product([each[end] for each in factors]) for end in (0, 1))
    rises = all(least is not None and least.bounds[0] >= 0 for least, _ in factors)
    return (low, high) if rises or all(a == b for a, b in factors) else (None, None)


def _product(factors: list[Poly | None]) -> Poly | None:
    known = [each for each in factors if each is not None]
    return math.prod(known, start=Poly.of(1)) if len(known) == len(factors) else None


def _of_atom(each: Atom, args: list[_Ends]) -> _Ends:
    lows, highs = ([ends[end] for ends in args if ends[end]] for end in (0, 1))
    if each.kind == "floor" and not each.divisor:
        return (ZERO, args[0][1]) if each.bounds[0] >= 0 else (None, None)
    if each.kind == "floor":
        low, high = (end and each.divisor and algebra.floor(end, each.divisor) for end in args[0])
        return low or None, high or None
    # A broadcast is one of its arguments. A minimum is below each, and a maximum above each.
    least = _extremum("max", lows, 1) if each.kind == "max" else _extremum("min", lows, len(args))
    most = _extremum("min", highs, 1) if each.kind == "min" else _extremum("max", highs, len(args))
    return least, most


def _extremum(kind: Any, ends: list[Any], needed: int) -> Poly | None:
    return algebra.extremum(kind, ends) if len(ends) >= needed else None
