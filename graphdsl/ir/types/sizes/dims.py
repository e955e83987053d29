"""Dim, a size that is an expression, and Condition, a fact about sizes that may not hold."""

from __future__ import annotations

import itertools
import math
import numbers
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property, partial
from typing import Any, SupportsIndex, TypeAlias

from graphdsl.errors import MisuseError
from graphdsl.ir.locations import here, misuse, validation_error
from graphdsl.ir.types.sizes import algebra, limits, simplification, solver
from graphdsl.ir.types.sizes.notation import UNNAMED, clause_text, to_text
from graphdsl.ir.types.sizes.polynomial import Atom, Limits, Poly
from graphdsl.ir.types.sizes.solver import Clause, Constraint


def _arithmetic(combine: Callable[[Poly, Poly], Poly]) -> Callable[[Dim, Size], Size]:
    def method(self: Dim, other: Size) -> Size:
        right = _integer_like(other)
        if right is None:
            return self._leave_to(other)  # type: ignore[no-any-return]
        return from_poly(combine(self.poly, to_poly(right)))

    return method


def _remainder(top: Poly, bottom: Poly) -> Poly:
    return top - bottom * algebra.divide(top, bottom)


def _ordering(sign: str) -> Callable[[Dim, Size], Truth]:
    def method(self: Dim, other: Size) -> Truth:
        right = _integer_like(other)
        if right is None:
            return NotImplemented  # type: ignore[no-any-return]
        return _compare(self, sign, right)

    return method


class Dim:
    """A symbolic size: an expression in named sizes, each an integer within its bounds.

    Get one from `gd.dim` or from a tensor's shape. `+`, `-`, `*`, `//`, `%` and `**` work as on
    integers, and give an `int` when the names cancel. `==` is true when the two sides are proved
    equal for all sizes. An ordering gives a `bool` if it is the same for all sizes, and otherwise a
    `Condition`, which `if` cannot test. A Dim has no value until a run, so `int()` of one is a
    ValidationError.

    >>> n = gd.dim("n")
    >>> (2 * n + 2) // 2, n - n
    (n + 1, 0)
    >>> n >= 0, n > 3
    (True, n > 3)
    """

    __array_ufunc__ = None  # so that a NumPy integer on the left leaves the arithmetic to us

    def __init__(self, poly: Poly) -> None:
        self.poly = poly

    __add__ = __radd__ = _arithmetic(operator.add)
    __mul__ = __rmul__ = _arithmetic(operator.mul)
    __sub__ = _arithmetic(operator.sub)
    __rsub__ = _arithmetic(lambda a, b: b - a)
    __floordiv__ = _arithmetic(simplification.divide)
    __rfloordiv__ = _arithmetic(lambda a, b: simplification.divide(b, a))
    __mod__ = _arithmetic(_remainder)
    __rmod__ = _arithmetic(lambda a, b: _remainder(b, a))
    __lt__, __le__ = _ordering("<"), _ordering("<=")
    __gt__, __ge__ = _ordering(">"), _ordering(">=")

    def _leave_to(self, other: object) -> Any:
        """Defers an operator to `other`, such as a tensor. Raises if `other` is a number."""
        if isinstance(other, numbers.Real | Dim):
            raise self._refusal("used in arithmetic that gives a fraction")
        return NotImplemented

    __truediv__ = __rtruediv__ = _leave_to

    def __neg__(self) -> Size:
        return 0 - self

    def __pos__(self) -> Size:
        return self

    def __abs__(self) -> Size:
        return max_size(self, -self)

    def __divmod__(self, other: Size) -> tuple[Size, Size]:
        return self // other, self % other

    def __pow__(self, exponent: int) -> Size:
        if not isinstance(exponent, int) or exponent < 0:
            raise self._refusal(f"raised to the power {exponent!r}")
        return product(*[self] * exponent)

    def __eq__(self, other: object) -> bool:
        right = _integer_like(other)
        if right is None:
            return NotImplemented
        return hash(self) == hash(right) and solver.is_zero(self.poly - to_poly(right))

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        """A hash of the values at a few points, so that sizes proved equal hash alike."""
        points = (solver.scattered(self.poly.symbols, 0, bits) for bits in (4, 40, 1000))
        try:
            values = tuple(algebra.evaluate(self.poly, point) for point in points)
        except ZeroDivisionError:
            return 0
        return hash(values[0] if len(set(values)) == 1 else values)

    def __bool__(self) -> bool:
        return bool(unequal(self, 0))

    def __index__(self) -> int:
        raise self._refusal("used as a Python number")

    def _refusal(self, use: str) -> MisuseError:
        return misuse(
            f"the size {self} has no value until a run, so it cannot be {use}",
            hint="use it in a shape, a slice or arithmetic with a tensor; make it a tensor with "
            "gd.constant(size, dtype=...); or get a number with shape.evaluate({...})",
        )

    @cached_property
    def _text(self) -> str:
        return to_text(self.poly)

    def __repr__(self) -> str:
        return self._text

    def __reduce__(self) -> tuple[Any, ...]:
        # With the innermost atoms first, pickle meets each one again only in its memo, and so
        # does not recurse through a deeply nested size.
        return _unpickled, (self.poly.atoms, self.poly)


def _unpickled(atoms: tuple[Atom, ...], poly: Poly) -> Dim:
    return Dim(poly)


class UndecidedError(MisuseError):
    """A Condition was asked for its truth."""


class Condition:
    """A fact that holds for some sizes and not for others. `|` joins alternatives."""

    def __init__(self, clause: Clause, text: Callable[[], str] | None = None) -> None:
        self.clause, self._text = clause, text or partial(clause_text, clause)

    def __or__(self, other: Truth) -> Truth:
        if not isinstance(other, Condition):
            return other or self
        return _decided(self.clause + other.clause, lambda: f"{self} or {other}")

    __ror__ = __or__

    @property
    def witness(self) -> Size:
        """A size that is 0 exactly where the condition is false."""
        gaps = ((from_poly(poly), relation) for poly, relation in self.clause)
        return total(
            abs(gap)
            if relation == "!="
            else max_size(0, gap + 1 if relation == ">=" else 1 - abs(gap))
            for gap, relation in gaps
        )

    def __bool__(self) -> bool:
        reason = f"whether {self} depends on sizes that have no value until a run"
        hint = "for the larger or smaller of two sizes use gd.max_size or gd.min_size; "
        raise UndecidedError(here(reason, hint=f"{hint}to choose between tensors use gd.where"))

    def __repr__(self) -> str:
        return self._text()

    def __reduce__(self) -> tuple[Any, ...]:
        return Condition, (self.clause, partial(str, self._text()))


Size: TypeAlias = int | Dim
Truth: TypeAlias = bool | Condition


_LITERALS = ("None", "True", "False", "nan", "inf")  # the text form could not tell them from sizes


def named_size(name: str, low: int = 0, high: int | None = None, multiple: int = 1) -> Dim:
    """The size that a user names, with the limits declared for it. `gd.dim` says what is valid."""
    if not isinstance(name, str) or not name.isidentifier() or name in _LITERALS:
        raise validation_error(
            f"{name!r} cannot name a size: a name is a Python identifier other than "
            + ", ".join(_LITERALS),
            hint='for an expression, do arithmetic on gd.dim, as in gd.dim("n") + 1',
        )
    if (type(low), low, high, type(multiple), multiple) == (int, 0, None, int, 1):
        return symbol(name)
    given = {"min": (low, 0), "max": (0 if high is None else high, 0), "multiple_of": (multiple, 1)}
    for keyword, (value, least) in given.items():
        if not isinstance(value, numbers.Integral) or isinstance(value, bool) or value < least:
            reason = f"{keyword} must be an integer from {least} up, not {value!r}"
            raise validation_error(f"for the size {name}, {reason}")
    found = limits.between(int(low), None if high is None else int(high), int(multiple))
    if found is None:
        kind = f"multiple of {multiple}" if multiple > 1 else "integer"
        raise validation_error(
            f"the bounds of {name} leave it no value: no {kind} is from {low} to {high}"
        )
    return Dim(limits.symbol(name, found))


def symbol(name: str) -> Dim:
    """The size called `name`, unchecked, so that it may be an internal name such as `?x.0`."""
    return Dim(algebra.symbol(name))


_serial = itertools.count()


def unnamed() -> str:
    """A name that no other size has, for one that exists only while a rule runs."""
    return f"{UNNAMED}{next(_serial)}"


def unknown_size(min: Size = 0, max: Size | None = None) -> Dim:
    """Returns a new size that a rule cannot work out, from `min` to `max` if those are known.

    Use it in the `infer` of an op whose data decides a size. A graph names it after the op.

    >>> n = gd.dim("n")
    >>> gd.extend.unknown_size(max=n) <= n
    True
    """
    ends = Limits(to_poly(min), None if max is None else to_poly(max))
    return Dim(limits.symbol(unnamed(), ends))


def is_unnamed(size: Size) -> bool:
    """Whether `size` depends on an `unknown_size` that no op has given its name to."""
    return any(name.startswith(UNNAMED) for name in symbols_in(size))


def _integer_like(value: Any) -> Size | None:
    if isinstance(value, Dim | int):
        return value
    try:
        return operator.index(value) if isinstance(value, SupportsIndex) else None
    except TypeError:
        return None


def read_size(value: Any) -> Size:
    """Reads an integer, a name or a Dim."""
    size = named_size(value) if isinstance(value, str) else _integer_like(value)
    if size is None or isinstance(size, bool):
        raise TypeError(f"a size is an integer, a name or a Dim, not {value!r}")
    return size


def to_poly(size: Size) -> Poly:
    return size.poly if isinstance(size, Dim) else Poly.of(int(size))


def from_poly(poly: Poly) -> Size:
    poly = simplification.tidied(poly)
    return Dim(poly) if poly.constant is None else poly.constant


def symbols_in(size: Size) -> frozenset[str]:
    return size.poly.symbols if isinstance(size, Dim) else frozenset()


def evaluate(size: Size, sizes: Mapping[str, int]) -> int | None:
    """The value of `size`, or None if `sizes` lacks what decides it."""
    if isinstance(size, int):
        return size
    if size.poly.symbols <= sizes.keys():
        return algebra.evaluate(size.poly, sizes)
    return given(size.poly, sizes).constant


def given(poly: Poly, sizes: Mapping[str, int]) -> Poly:
    """`poly` with the values in `sizes` substituted for their names."""
    known = {each: Poly.of(sizes[each.name]) for each in poly.atoms if each.name in sizes}
    return algebra.substitute(poly, known)


def substituted(size: Size, sizes: Mapping[str, Size]) -> Size:
    """`size` with other sizes in place of some names, all at once."""
    if isinstance(size, int) or sizes.keys().isdisjoint(size.poly.symbols):
        return size
    known = {each: to_poly(sizes[each.name]) for each in size.poly.atoms if each.name in sizes}
    return from_poly(algebra.substitute(size.poly, known))


def name_of(size: Size) -> str | None:
    """The name of a size that is a bare symbol, or None for any other size."""
    found = size.poly.lone_symbol if isinstance(size, Dim) else None
    return found.name if found else None


def product(*sizes: Size) -> Size:
    return math.prod(sizes)


def total(sizes: Iterable[Size]) -> Size:
    """The sum, in time that is linear in the number of sizes."""
    return from_poly(Poly(term for size in sizes for term in to_poly(size).terms))


def max_size(first: Size, *others: Size) -> Size:
    """Returns the largest of some sizes: an integer if that is the same for all, or else a Dim.

    Use it on Dims in place of Python's `max`, which raises where the order depends on the sizes.

    >>> n = gd.dim("n")
    >>> gd.max_size(n, 3), gd.max_size(n, n + 1)
    (max(n, 3), n + 1)
    """
    return from_poly(
        simplification.extremum("max", [to_poly(read_size(s)) for s in (first, *others)])
    )


def min_size(first: Size, *others: Size) -> Size:
    """Returns the smallest of some sizes: an integer if that is the same for all, or else a Dim.

    Use it on Dims in place of Python's `min`, which raises where the order depends on the sizes.

    >>> n = gd.dim("n")
    >>> gd.min_size(n, 3), gd.min_size(n, 0)
    (min(n, 3), 0)
    """
    return from_poly(
        simplification.extremum("min", [to_poly(read_size(s)) for s in (first, *others)])
    )


def broadcast_size(a: Size, b: Size) -> Size:
    """The size that `a` and `b` broadcast to, given that they do."""
    if a == b or equal(a, 1) is False:
        return b if isinstance(b, int) and b != 1 else a
    if equal(b, 1) is False:
        return b
    return from_poly(algebra.broadcast([to_poly(a), to_poly(b)]))


def equal(a: Size, b: Size) -> Truth:
    """Returns True or False if that holds for all sizes, and otherwise the condition `a == b`.

    Pass the result to `require` in a type rule. Python's `a == b` would be False for two sizes that
    are only sometimes equal. Join alternatives with `|`.

    >>> n = gd.dim("n")
    >>> gd.extend.equal(n, n), gd.extend.equal(n, n + 1), gd.extend.equal(n, 3)
    (True, False, n == 3)
    """
    return a == b or _compare(a, "==", b)


def unequal(a: Size, b: Size) -> Truth:
    """Returns True or False if that holds for all sizes, and otherwise the condition `a != b`."""
    return a != b and _compare(a, "!=", b)


def within_limits(size: Size, symbol: Atom) -> Iterator[tuple[Truth, str]]:
    """Yields whether `size` meets each of the limits of `symbol`, and the text of that limit."""
    for clause in solver.limit_clauses(symbol):
        ((poly, relation),) = clause
        gap = substituted(Dim(poly), {symbol.name: size})
        yield (gap >= 0 if relation == ">=" else equal(gap, 0)), clause_text(clause)


def follows_from_sizes(fact: Truth, sizes: Iterable[Size]) -> bool:
    """Whether `fact` must hold, given that tensors have these sizes, so that none is negative."""
    if not isinstance(fact, Condition):
        return fact
    maybe_negative = {
        size.poly: None for size in sizes if isinstance(size, Dim) and size.poly.bounds[0] < 0
    }
    premises = [(Constraint(poly, ">="),) for poly in maybe_negative]
    return bool(premises) and solver.implies(tuple(premises), fact.clause)


def _compare(a: Size, sign: str, b: Size) -> Truth:
    if isinstance(a, int) and isinstance(b, int) and sign in ("==", "!="):
        return (a == b) == (sign == "==")
    gap = to_poly(b) - to_poly(a) if "<" in sign else to_poly(a) - to_poly(b)
    if sign in ("==", "!="):
        constraint = Constraint(gap, "==" if sign == "==" else "!=")
        a, b = (b, a) if isinstance(a, int) else (a, b)
    else:
        constraint = Constraint(gap if "=" in sign else gap - 1, ">=")
    return _decided((constraint,), lambda: f"{a} {sign} {b}")


def _decided(clause: Clause, text: Callable[[], str]) -> Truth:
    """True or False if the solver proves the clause or its negation, or else a Condition."""
    if solver.implies((), clause):
        return True
    return False if solver.is_impossible((clause,)) else Condition(clause, text)
