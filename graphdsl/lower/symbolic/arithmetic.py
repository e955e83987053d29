"""SizeArithmetic, which computes sizes and conditions on them with StableHLO's scalar ops."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence

from graphdsl.ir.types import dtypes
from graphdsl.ir.types.sizes.dims import Size, to_poly
from graphdsl.ir.types.sizes.polynomial import Atom, Poly
from graphdsl.ir.types.sizes.solver import Clause, Constraint
from graphdsl.lower.bounds import capped
from graphdsl.lower.builder import Builder
from graphdsl.lower.values import Value

_DIRECTIONS = {"==": "EQ", "!=": "NE", ">=": "GE"}
_HUGE = 2**62  # past this, a constant leaves no room in an int64 for what is added to it


class SizeArithmetic:
    """The value of each size, given those of the names. Each is written once, into `lines`.

    It keeps to the ops that refinement folds. Dividing by zero gives some number, since a size
    may be computed before the requirement that guards it is known to hold.

    `named` gives the int64 scalar for a name, unless `definitions` has an expression for it.
    """

    def __init__(
        self, b: Builder, named: Callable[[str], Value], definitions: Mapping[str, Size]
    ) -> None:
        self._b, self._named, self._definitions = b, named, definitions
        self.lines: list[str] = []
        self._atoms: dict[Atom, Value] = {}
        self._polys: dict[Poly, Value] = {}
        self._vectors: dict[tuple[Poly, ...], Value] = {}

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Sends the builder's statements to `lines`, where every later block can see them."""
        outer, self._b.lines = self._b.lines, self.lines
        try:
            yield
        finally:
            self._b.lines = outer

    def scalar(self, size: Size) -> Value:
        with self.writing():
            return self._value(_tamed(to_poly(size)))

    def vector(self, sizes: Sequence[Size]) -> Value:
        key, b = tuple(map(to_poly, sizes)), self._b
        if key not in self._vectors:
            with self.writing():
                if all(isinstance(size, int) for size in sizes):
                    self._vectors[key] = b.sizes(sizes)
                else:
                    parts = [b.reshape(self.scalar(size), [1]) for size in sizes]
                    self._vectors[key] = b.concatenate(parts, 0)
        return self._vectors[key]

    def holds(self, clause: Clause) -> Value:
        """A bool scalar: whether any of the constraints is true."""
        with self.writing():
            return functools.reduce(functools.partial(self._b.map, "or"), map(self._meets, clause))

    def _meets(self, constraint: Constraint) -> Value:
        b, poly = self._b, _tamed(constraint.poly)
        if abs(poly.offset) > _HUGE:  # no tensor is so large, so the constant decides
            return b.scalar(
                Constraint(Poly.of(poly.offset), constraint.relation).holds_at({}), dtypes.bool_
            )
        verdict = b.compare(_DIRECTIONS[constraint.relation], self._value(poly), 0)
        for divisor in divisors(poly):
            verdict = b.map("and", verdict, b.compare("NE", self._value(divisor), 0))
        return verdict

    def _value(self, poly: Poly) -> Value:
        pending = [] if poly in self._polys else list(reversed(poly.atoms))
        while pending:
            atom = pending[-1]
            if atom in self._atoms:
                pending.pop()
            elif atom.name in self._definitions:
                meaning = _tamed(to_poly(self._definitions[atom.name]))
                missing = [each for each in reversed(meaning.atoms) if each not in self._atoms]
                pending += missing
                if not missing:
                    self._atoms[atom] = self._sum(meaning)
            else:
                self._atoms[atom] = self._named(atom.name) if atom.name else self._applied(atom)
        return self._sum(poly)

    def _sum(self, poly: Poly) -> Value:
        """A polynomial whose atoms have their values already. It wraps around at 64 bits."""
        if poly not in self._polys:
            b, terms = self._b, []
            for monomial, coefficient in poly.terms or [((), 0)]:
                factors = [self._atoms[atom] for atom in monomial]
                if coefficient != 1 or not factors:
                    factors.append(b.scalar((coefficient + 2**63) % 2**64 - 2**63, dtypes.int64))
                terms.append(functools.reduce(functools.partial(b.map, "multiply"), factors))
            self._polys[poly] = functools.reduce(functools.partial(b.map, "add"), terms)
        return self._polys[poly]

    def _applied(self, atom: Atom) -> Value:
        if any(map(_has_huge_constant, atom.args)):
            raise NotImplementedError("a size here has a number that is too large for 64 bits")
        b, args = self._b, list(map(self._sum, atom.args))
        if atom.kind == "floor":
            return self._floor(atom, *args)
        if atom.kind == "broadcast":
            return functools.reduce(self._broadcast, args)
        name = "minimum" if atom.kind == "min" else "maximum"
        return functools.reduce(functools.partial(b.map, name), args)

    def _broadcast(self, x: Value, y: Value) -> Value:
        """The larger size, unless one is 0. `to_jax` tells JAX the same, even for a misfit."""
        b = self._b
        return b.map(
            "multiply", b.map("minimum", b.map("minimum", x, y), 1), b.map("maximum", x, y)
        )

    def _floor(self, atom: Atom, top: Value, bottom: Value) -> Value:
        """Python's `//`, from StableHLO's division, which rounds towards zero."""
        b = self._b
        if not atom.divisor:
            bottom = b.select(b.compare("EQ", bottom, 0), 1, bottom)
        quotient = b.map("divide", top, bottom)
        if all(arg.bounds[0] >= 0 for arg in atom.args):
            return quotient
        left = b.map("multiply", b.map("remainder", top, bottom), b.map("sign", bottom))
        return b.select(b.compare("LT", left, 0), b.map("subtract", quotient, 1), quotient)


def divisors(poly: Poly) -> list[Poly]:
    """The sizes by which `poly` divides, and which may be zero."""
    found = (each.args[1] for each in poly.atoms if each.kind == "floor" and not each.divisor)
    return [each for each in found if each.bounds[0] <= 0]


def _has_huge_constant(poly: Poly) -> bool:
    return any(abs(coefficient) > _HUGE for _, coefficient in poly.terms)


def _tamed(poly: Poly) -> Poly:
    """`poly` without bounds that no axis reaches, such as that of `x[:2**63 - 1]`."""
    is_huge = any(_has_huge_constant(arg) for each in poly.atoms for arg in each.args)
    return capped(poly) if is_huge else poly
