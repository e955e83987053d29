"""The form that every size takes: a polynomial with integer coefficients over atoms.

An atom is a named size, or a floor division, minimum, maximum or broadcast of polynomials. Atoms
are interned and carry what is known of them, so no question recurses into their arguments.
"""

from __future__ import annotations

import math
import threading
import zlib
from collections.abc import Iterable, Iterator
from fractions import Fraction
from functools import cached_property
from typing import Any, Literal, TypeAlias
from weakref import WeakValueDictionary

Kind: TypeAlias = Literal["symbol", "floor", "min", "max", "broadcast"]
Monomial: TypeAlias = tuple["Atom", ...]
Term: TypeAlias = tuple[Monomial, int]
Bound: TypeAlias = int | Fraction | float  # the only floats are the two infinities
Interval: TypeAlias = tuple[Bound, Bound]
Envelope: TypeAlias = tuple[dict[Monomial, Fraction], Fraction, Fraction]


class Atom:
    """A factor that addition and multiplication cannot take apart. Make one with `atom`."""

    def __init__(self, kind: Kind, args: tuple[Poly, ...], name: str) -> None:
        self.kind, self.args, self.name = kind, args, name
        self.symbols: frozenset[str] = frozenset([name] if name else []).union(
            *(arg.symbols for arg in args)
        )
        self.weight: int = 1 + sum(arg.weight for arg in args)
        self.bits: int = sum(arg.bits for arg in args)
        # Unlike hash() of a string, this is the same in every process, and so is the term order.
        self.digest: int = hash((zlib.crc32((kind + name).encode()), *(a.digest for a in args)))
        self.order = (self.weight, name, self.digest)
        self.divisor: int | None = args[1].constant if kind == "floor" else None
        self.bounds = self._bounds()
        self.envelope: Envelope | None = None
        if self.divisor:
            slopes, low, high = args[0].envelope
            scaled = {monomial: slope / self.divisor for monomial, slope in slopes.items()}
            self.envelope = scaled, (low + 1) / self.divisor - 1, high / self.divisor

    def _bounds(self) -> Interval:
        if self.kind == "symbol":
            return 0, math.inf
        lows, highs = zip(*(arg.bounds for arg in self.args), strict=True)
        if self.kind == "min":
            return min(lows), min(highs)
        if self.kind == "max":
            return max(lows), max(highs)
        if self.kind == "broadcast":
            return min(lows), max(highs)
        if self.divisor:
            low, high = (
                b if isinstance(b, float) else b // self.divisor for b in (lows[0], highs[0])
            )
            return low, high
        return (0, highs[0]) if min(lows) >= 0 else (-math.inf, math.inf)

    def __reduce__(self) -> tuple[Any, ...]:
        return atom, (self.kind, self.args, self.name)


_atoms: WeakValueDictionary[tuple[Kind, tuple[Poly, ...], str], Atom] = WeakValueDictionary()
_interning = threading.RLock()


def atom(kind: Kind, args: tuple[Poly, ...] = (), name: str = "") -> Atom:
    """The interned atom with these parts, so that equal atoms are one object."""
    with _interning:
        return _atoms.get((kind, args, name)) or _atoms.setdefault(
            (kind, args, name), Atom(kind, args, name)
        )


class Poly:
    """A polynomial: a sum of terms, highest degree first. `==` compares forms, not values.

    `offset` is the constant term. `constant` is the value if there is no other term, or else None.
    """

    def __init__(self, terms: Iterable[Term]) -> None:
        total: dict[Monomial, int] = {}
        for monomial, coefficient in terms:
            total[monomial] = total.get(monomial, 0) + coefficient
        kept = [term for term in total.items() if term[1]]
        if len(kept) > 1:
            kept.sort(key=lambda term: (-len(term[0]), [factor.order for factor in term[0]]))
        self.terms: tuple[Term, ...] = tuple(kept)
        self.offset = total.get((), 0)
        self.variable_terms = self.terms[:-1] if self.offset else self.terms
        self.constant = None if self.variable_terms else self.offset

    @staticmethod
    def of(value: Poly | Atom | int) -> Poly:
        if isinstance(value, Poly):
            return value
        return Poly([((value,), 1) if isinstance(value, Atom) else ((), value)])

    def __add__(self, other: Poly | int) -> Poly:
        return Poly(self.terms + (other.terms if isinstance(other, Poly) else (((), other),)))

    def __neg__(self) -> Poly:
        return self * -1

    def __sub__(self, other: Poly | int) -> Poly:
        return self + -other

    def __mul__(self, other: Poly | int) -> Poly:
        if isinstance(other, int):
            return Poly((monomial, c * other) for monomial, c in self.terms)
        return Poly(
            (tuple(sorted(left + right, key=lambda factor: factor.order)), c * d)
            for left, c in self.terms
            for right, d in other.terms
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Poly) and self.terms == other.terms

    def __hash__(self) -> int:
        return hash(self.terms)

    def __reduce__(self) -> tuple[Any, ...]:
        return Poly, (self.terms,)

    def factors(self) -> Iterator[Atom]:
        return (factor for monomial, _ in self.terms for factor in monomial)

    def lone_atoms(self) -> Iterator[tuple[Atom, int]]:
        """The terms that are a multiple of a single atom."""
        return ((monomial[0], c) for monomial, c in self.terms if len(monomial) == 1)

    @cached_property
    def atoms(self) -> tuple[Atom, ...]:
        """Every atom at any depth, each after those inside it."""
        found = set(self.factors())
        pending = list(found)
        while pending:
            inner = {factor for arg in pending.pop().args for factor in arg.factors()} - found
            found |= inner
            pending += inner
        return tuple(sorted(found, key=lambda factor: factor.order))

    @cached_property
    def symbols(self) -> frozenset[str]:
        return frozenset().union(*(factor.symbols for factor in self.factors()))

    @cached_property
    def weight(self) -> int:
        """How many atoms the polynomial has when written out, which measures its length."""
        return sum(factor.weight for factor in self.factors())

    @cached_property
    def bits(self) -> int:
        """The total length of the constants: sizes far above 2**bits are past every threshold."""
        inner = max((factor.bits for factor in self.factors()), default=0)
        return inner + max((c.bit_length() for _, c in self.terms), default=0)

    @cached_property
    def digest(self) -> int:
        """A hash that is the same in every process."""
        return hash(tuple((c, *(factor.digest for factor in m)) for m, c in self.terms))

    @cached_property
    def envelope(self) -> Envelope:
        """The terms with each floor division made exact, and bounds on the error this brings."""
        slopes: dict[Monomial, Fraction] = {}
        low = high = Fraction(self.offset)
        for monomial, c in self.variable_terms:
            relaxed = monomial[0].envelope if len(monomial) == 1 else None
            inner, below, above = relaxed or ({monomial: Fraction(1)}, Fraction(), Fraction())
            for key, slope in inner.items():
                slopes[key] = slopes.get(key, 0) + c * slope
            low, high = low + min(c * below, c * above), high + max(c * below, c * above)
        return slopes, low, high

    @cached_property
    def bounds(self) -> Interval:
        """An interval that holds the value for all sizes, though perhaps not the tightest."""
        low, high = _sum_bounds(self.variable_terms, self.offset, self.offset)
        if len(self.variable_terms) > 1 and any(factor.divisor for factor in self.factors()):
            # Term by term, n - 2*(n // 2) has no bound at all. Its envelope gives 0 to 1.
            slopes, below, above = self.envelope
            below_all, above_all = _sum_bounds(slopes.items(), below, above)
            low = low if isinstance(below_all, float) else max(low, math.ceil(below_all))
            high = high if isinstance(above_all, float) else min(high, math.floor(above_all))
        return low, high


def _sum_bounds(
    terms: Iterable[tuple[Monomial, int | Fraction]], low: Bound, high: Bound
) -> Interval:
    for monomial, coefficient in terms:
        span: Interval = (coefficient, coefficient)
        for factor in monomial:
            corners = [_times(a, b) for a in span for b in factor.bounds]
            span = min(corners), max(corners)
        low, high = _plus(low, span[0]), _plus(high, span[1])
    return low, high


# Python cannot mix an infinity with an integer past the range of floats, which deep strides reach.
def _plus(a: Bound, b: Bound) -> Bound:
    return a if isinstance(a, float) else b if isinstance(b, float) else a + b


def _times(a: Bound, b: Bound) -> Bound:
    if not a or not b:
        return 0
    if isinstance(a, float) or isinstance(b, float):
        return math.inf if (a > 0) == (b > 0) else -math.inf
    return a * b
