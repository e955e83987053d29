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
from typing import Any, Literal, NamedTuple, TypeAlias, final
from weakref import WeakValueDictionary

Kind: TypeAlias = Literal["symbol", "floor", "min", "max", "broadcast"]
Monomial: TypeAlias = tuple["Atom", ...]
Term: TypeAlias = tuple[Monomial, int]
Bound: TypeAlias = int | Fraction | float  # the only floats are the two infinities
Interval: TypeAlias = tuple[Bound, Bound]
Envelope: TypeAlias = tuple[dict[Monomial, Fraction], Fraction, Fraction]


class Limits(NamedTuple):
    """What a named size can be: a multiple of `multiple` from `low` to `high`, both included.

    A user declares integers. A size that data decides may have ends in terms of other sizes.
    """

    low: Poly
    high: Poly | None
    multiple: int = 1

    @property
    def ends(self) -> tuple[Poly, ...]:
        return (self.low,) if self.high is None else (self.low, self.high)


class Atom:
    """A factor that addition and multiplication cannot take apart. Make one with `atom`.

    Two symbols with one name are one size, even if only one of them carries its `limits`.
    """

    def __init__(self, kind: Kind, args: tuple[Poly, ...], name: str, limits: Limits | None):
        self.kind, self.args, self.name, self.limits = kind, args, name, limits
        self.depth: int = max((each.depth for each in args), default=0)
        """How far limits refer to sizes that have limits of their own. It is 0 if none has any."""
        if limits:
            self.depth = 1 + max(end.depth for end in limits.ends)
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
        self.is_exact = bool(self.divisor and args[0].multiple % self.divisor == 0)
        """Whether it is a floor division that leaves no remainder."""
        self.multiple = self._multiple()
        self.envelope: Envelope | None = None
        if self.divisor:
            slopes, low, high = args[0].envelope
            scaled = {monomial: slope / self.divisor for monomial, slope in slopes.items()}
            lost = 0 if self.is_exact else self.divisor - 1
            self.envelope = scaled, (low - lost) / self.divisor, high / self.divisor

    def _multiple(self) -> int:
        if self.kind == "symbol":
            return self.limits.multiple if self.limits else 1
        if self.kind == "floor":
            return self.args[0].multiple // self.divisor if self.divisor and self.is_exact else 1
        return math.gcd(*(arg.multiple for arg in self.args))

    def _bounds(self) -> Interval:
        if self.kind == "symbol":
            if self.limits is None:
                return 0, math.inf
            low, high, _ = self.limits
            return max(low.bounds[0], 0), math.inf if high is None else high.bounds[1]
        lows, highs = zip(*(arg.bounds for arg in self.args), strict=True)
        if self.kind == "min":
            return min(lows), min(highs)
        if self.kind == "max":
            return max(lows), max(highs)
        if self.kind == "broadcast":
            return min(lows), max(highs)
        if self.divisor:
            least, most = (
                b if isinstance(b, float) else b // self.divisor for b in (lows[0], highs[0])
            )
            return least, most
        return (0, highs[0]) if min(lows) >= 0 else (-math.inf, math.inf)

    def __reduce__(self) -> tuple[Any, ...]:
        return atom, (self.kind, self.args, self.name, self.limits)


_atoms: WeakValueDictionary[tuple[Any, ...], Atom] = WeakValueDictionary()
_interning = threading.RLock()


def atom(
    kind: Kind, args: tuple[Poly, ...] = (), name: str = "", limits: Limits | None = None
) -> Atom:
    """The interned atom with these parts, so that equal atoms are one object."""
    key = kind, args, name, limits
    with _interning:
        return _atoms.get(key) or _atoms.setdefault(key, Atom(*key))


@final
class Poly:
    """A polynomial: a sum of terms, highest degree first. `==` compares forms, not values.

    `offset` is the constant term. `constant` is the value if there is no other term, or else None.
    """

    def __init__(self, terms: Iterable[Term]) -> None:
        total: dict[Monomial, int] = {}
        for monomial, coefficient in terms:
            total[monomial] = total.get(monomial, 0) + coefficient
        self.offset = offset = total.pop((), 0)
        kept = [term for term in total.items() if term[1]]
        if len(kept) > 1:
            kept.sort(key=lambda term: (-len(term[0]), [factor.order for factor in term[0]]))
        self.variable_terms: tuple[Term, ...] = tuple(kept)
        self.terms = (*kept, ((), offset)) if offset else self.variable_terms
        self.constant = None if kept else offset
        self._hash = hash(self.terms)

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
        taken = other.terms if isinstance(other, Poly) else (((), other),)
        return Poly([*self.terms, *[(monomial, -c) for monomial, c in taken]])

    def __mul__(self, other: Poly | int) -> Poly:
        if isinstance(other, int):
            return self if other == 1 else Poly([(m, c * other) for m, c in self.terms])
        return Poly(
            (tuple(sorted(left + right, key=lambda factor: factor.order)), c * d)
            for left, c in self.terms
            for right, d in other.terms
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Poly) and self.terms == other.terms

    def __hash__(self) -> int:
        return self._hash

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
        found = {factor for monomial, _ in self.terms for factor in monomial}
        pending = [each for each in found if each.args]
        while pending:
            inner = {factor for arg in pending.pop().args for factor in arg.factors()} - found
            found |= inner
            pending += [each for each in inner if each.args]
        return tuple(sorted(found, key=lambda factor: factor.order))

    @cached_property
    def symbols(self) -> frozenset[str]:
        return frozenset().union(*(factor.symbols for factor in self.factors()))

    @property
    def lone_symbol(self) -> Atom | None:
        """The symbol, if the polynomial is nothing but one."""
        if len(self.terms) != 1:
            return None
        ((monomial, coefficient),) = self.terms
        return monomial[0] if coefficient == 1 == len(monomial) and monomial[0].name else None

    @property
    def depth(self) -> int:
        """The greatest `depth` of an atom: not 0 if any size in the polynomial has limits."""
        return max([factor.depth for monomial, _ in self.terms for factor in monomial], default=0)

    @property
    def has_choice(self) -> bool:
        """Whether it has a minimum, a maximum or a broadcast."""
        return any(each.kind not in ("symbol", "floor") for each in self.atoms)

    @property
    def multiple(self) -> int:
        """An integer that always divides the value."""
        return math.gcd(*map(multiple_of_term, self.terms))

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


def multiple_of_term(term: Term) -> int:
    return math.prod([factor.multiple for factor in term[0]], start=term[1])


def _sum_bounds(
    terms: Iterable[tuple[Monomial, int | Fraction]], low: Bound, high: Bound
) -> Interval:
    for monomial, coefficient in terms:
        least, most = monomial[0].bounds if monomial else (1, 1)
        for factor in monomial[1:]:
            corners = [_times(a, b) for a in (least, most) for b in factor.bounds]
            least, most = min(corners), max(corners)
        span = (least, most) if coefficient == 1 else _scaled(least, most, coefficient)
        low, high = _plus(low, span[0]), _plus(high, span[1])
    return low, high


def _scaled(least: Bound, most: Bound, scale: int | Fraction) -> Interval:
    ends = _times(least, scale), _times(most, scale)
    return ends if scale >= 0 else (ends[1], ends[0])


# Python cannot mix an infinity with an integer past the range of floats, which deep strides reach.
def _plus(a: Bound, b: Bound) -> Bound:
    return a if isinstance(a, float) else b if isinstance(b, float) else a + b


def _times(a: Bound, b: Bound) -> Bound:
    if not a or not b:
        return 0
    if isinstance(a, float) or isinstance(b, float):
        return math.inf if (a > 0) == (b > 0) else -math.inf
    return a * b
