"""Inputs, which solves the declared shapes of a module's arguments for the named sizes."""

from collections.abc import Mapping, Sequence

from graphdsl.ir.check.specialiser import bad_feed
from graphdsl.ir.nodes import Output
from graphdsl.ir.types.shapes import TensorType
from graphdsl.ir.types.sizes import algebra, limits, solver
from graphdsl.ir.types.sizes.bindings import Bindings
from graphdsl.ir.types.sizes.dims import (
    Condition,
    Dim,
    Size,
    Truth,
    equal,
    from_poly,
    substituted,
    symbol,
    symbols_in,
    to_poly,
    unequal,
)
from graphdsl.ir.types.sizes.facts import alias_in
from graphdsl.ir.types.sizes.polynomial import Poly
from graphdsl.ir.types.sizes.solver import Clause, Constraint
from graphdsl.lower.symbolic.requirements import Need, need_of


def axis_size(number: int) -> Dim:
    """Stands for the actual size of some axis of an argument. No graph can use its name."""
    return symbol(f"?axis {number}")


class Inputs:
    """What the arguments' shapes say about the named sizes, and what they must satisfy.

    In `given`, each size is an integer or an `axis_size`. `dims` has names whose values are fixed.
    """

    def __init__(self, given: Mapping[Output, TensorType], dims: Mapping[str, int]) -> None:
        self.given = given
        self._axes = [(x, axis) for x, type_ in given.items() for axis in _axes_of(x, type_)]
        self.fixed: dict[str, Size] = dict(self._bind_integers(dims))
        """The names that are static."""
        self.solved: dict[str, Size] = {}
        """The other names that the shapes determine, in terms of the actual sizes."""
        self.needs: list[Need] = []
        """That the actual sizes agree with the declared ones."""
        self.premises: list[Need] = []
        """What the names must satisfy for there to be arguments at all."""
        self.unsolved: dict[Dim, Size] = {}
        """The actual size for each declared one, such as `n + m`, whose names stay unknown."""
        self._solve()
        self.types = [self._declared(x) for x in given]
        """The arguments' types in the graph's own terms."""
        self._add_premises()

    def _bind_integers(self, dims: Mapping[str, int]) -> dict[str, int]:
        sizes = Bindings(dims)
        for x, axis in self._axes:
            declared, actual = x.shape[axis], self.given[x].shape[axis]
            if isinstance(actual, int) and not sizes.bind(declared, actual):
                raise bad_feed(
                    x, f"has a size of {actual} on axis {axis}, which {declared} cannot be"
                )
        return sizes.values

    def _solve(self) -> None:
        """Solves each equation that has one unknown name, and is linear in it, plain ones first."""
        pending = sorted(self._axes, key=lambda at: to_poly(at[0].shape[at[1]]).weight)
        count = 0
        while count != len(pending):
            count, pending = len(pending), [at for at in pending if not self._settle(*at)]
        for x, axis in pending:
            declared, actual = x.shape[axis], self.given[x].shape[axis]
            assert isinstance(declared, Dim)
            self._agree(x, axis, equal(self.unsolved.setdefault(declared, actual), actual))
            for clause in solver.clauses_of(to_poly(actual), limits.numbers_of(declared.poly)):
                if isinstance(actual, Dim):
                    self.premises += need_of(Condition(clause), x.op, f"it is to be {declared}")

    def _settle(self, x: Output, axis: int) -> bool:
        """Uses up one axis, unless too many of its names are unknown as yet."""
        declared, actual = substituted(x.shape[axis], self.fixed), self.given[x].shape[axis]
        unknown = sorted(symbols_in(declared) - self.solved.keys())
        if unknown:
            line = None if unknown[1:] else _as_line(to_poly(declared), unknown[0])
            if line is None:
                return False
            slope, rest = line
            reason = f"axis {axis} of {x.type} must determine {unknown[0]}"
            self.premises += need_of(unequal(slope, 0), x.op, reason)
            known = substituted(rest, self.solved), substituted(slope, self.solved)
            self.solved[unknown[0]] = value = (actual - known[0]) // known[1]
            self._agree(x, axis, value >= 0)
        self._agree(x, axis, equal(substituted(declared, self.solved), actual))
        return True

    def _agree(self, x: Output, axis: int, fact: Truth) -> None:
        declared, reason = x.shape[axis], f"axis {axis} of the input must be {x.shape[axis]}"
        names = sorted(symbols_in(declared) & self.solved.keys())
        shown = {"it": self.given[x].shape[axis]} | {name: symbol(name) for name in names}
        self.needs += need_of(fact, x.op, f"{reason}, as in {x.type}", shown)

    def _add_premises(self) -> None:
        """Adds what the declarations ask of the names, and so of their stand-ins too."""
        for x, type_ in zip(self.given, self.types, strict=True):
            for size in type_.shape:
                self.premises += need_of(size >= 0, x.op, f"a size of {x.type} cannot be negative")
            symbols = solver.limited_symbols(map(to_poly, x.shape if x.rank else ()))
            for clause in (each for symbol_ in symbols for each in solver.limit_clauses(symbol_)):
                self._assume(clause, x, f"the sizes of {x.type} have bounds")
        fed = [(x, clause) for x in self.given for clause in x.op.facts.clauses]
        for pair in [alias_in(clause) for _, clause in fed] * 2:
            for new, old in (pair, pair[::-1]) if pair else ():
                if old.name in self.solved and new.name not in self.fixed:
                    self.solved.setdefault(new.name, self.solved[old.name])
        for x, clause in fed:
            self._assume(clause, x, "what reads this input counts on it")

    def _assume(self, clause: Clause, x: Output, reason: str) -> None:
        """Adds a premise, if the module knows its names. Their own limits must not prove it."""
        names = solver.symbols_of((clause,))
        if names <= self.fixed.keys() | self.solved.keys():
            plain = {name: to_poly(self.fixed.get(name, symbol(name))) for name in names}
            left = tuple(Constraint(algebra.renamed(poly, plain), sign) for poly, sign in clause)
            is_open = bool(names - self.fixed.keys())
            fact = Condition(left) if is_open else solver.satisfies({}, (left,))
            self.premises += need_of(fact, x.op, reason)

    def _declared(self, x: Output) -> TensorType:
        if x.rank is None:
            return self.given[x]
        sizes = (self.unsolved.get(n, n) if isinstance(n, Dim) else n for n in x.shape)
        return TensorType(x.dtype, [substituted(size, self.fixed) for size in sizes])


def _axes_of(x: Output, type_: TensorType) -> Sequence[int]:
    if x.rank not in (None, len(type_.shape)):
        raise bad_feed(x, f"has {len(type_.shape)} axes")
    return range(x.rank or 0)


def _as_line(poly: Poly, name: str) -> tuple[Size, Size] | None:
    """`poly` as `slope * name + rest`, or None if it is not linear in the name."""
    unknown = next(each for each in poly.atoms if each.name == name)
    slope, rest = algebra.long_division(poly, Poly.of(unknown))
    return None if name in slope.symbols | rest.symbols else (from_poly(slope), from_poly(rest))
