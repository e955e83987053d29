"""What the shapes of a run's inputs say about the named sizes."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from graphdsl.ir.types.sizes import algebra, solver
from graphdsl.ir.types.sizes.dims import Condition, Size, given, to_poly
from graphdsl.ir.types.sizes.polynomial import Atom, Poly
from graphdsl.ir.types.sizes.solver import Clause, Constraint, Problem, Verdict


class Bindings:
    """Values of named sizes, and clauses such as `m + n == 7` that do not yet give one."""

    def __init__(self, values: Mapping[str, int]) -> None:
        self.values = dict(values)
        self.broken: Clause = ()
        """The limit or the assumption that the last failure went against, if it was one."""
        self._open: dict[Clause, bool] = {}
        """The clauses that wait for the values of more names, and whether each was assumed."""
        self._waiting: defaultdict[str, list[Clause]] = defaultdict(list)
        self._limited: set[Atom] = set()

    def without(self, names: Iterable[str]) -> "Bindings":
        """A copy that knows nothing of `names`."""
        gone = set(names)
        other = Bindings({name: n for name, n in self.values.items() if name not in gone})
        for clause, is_assumed in self._open.items():
            if gone.isdisjoint(solver.symbols_of((clause,))):
                other._wait(clause, is_assumed)
        return other

    def bind(self, declared: Size, actual: int) -> bool:
        """Records that `declared` equals `actual`. Returns False if that contradicts the rest."""
        self.broken = ()
        if isinstance(declared, int):
            return declared == actual
        if (name := declared.poly.lone_symbol) and self.values.get(name.name) == actual:
            return self.assume_limits(declared.poly)
        equation = (Constraint(declared.poly - actual, "=="),)
        return self.assume_limits(declared.poly) and self._add(equation, is_assumed=False)

    def assume(self, clause: Clause) -> bool:
        """Records that `clause` holds. Returns False if that contradicts the rest."""
        return self.assume_limits(*(poly for poly, _ in clause)) and self._add(clause, True)

    def assume_limits(self, *polys: Poly) -> bool:
        """Records the limits of the names in some sizes. Returns False if a value is outside."""
        new = [each for each in solver.limited_symbols(polys) if each not in self._limited]
        self._limited.update(new)
        return all(self._add(clause, True) for each in new for clause in solver.limit_clauses(each))

    def _add(self, first: Clause, is_assumed: bool) -> bool:
        pending, is_open = [(first, is_assumed)], False
        while pending:
            clause, is_assumed = pending.pop()
            left = self._remainder(clause)
            equation = (
                left[0].poly if left and len(left) == 1 and left[0].relation == "==" else None
            )
            if equation and _is_monotone(equation):
                (name,) = equation.symbols
                if (root := _root(equation, name)) is not None:
                    self.values[name] = root
                    pending += self._woken_by(name)
                    continue
                left = ()
            if left == ():
                self.broken = clause if is_assumed else ()
                return False
            if left:
                is_open |= bool(equation) and not is_assumed
                self._wait(clause, is_assumed)
        return not is_open or not solver.is_impossible(self._problem())

    def _remainder(self, clause: Clause) -> Clause | None:
        """What is undecided of a clause: nothing if it is false, or None if it is true."""
        if solver.symbols_of((clause,)) <= self.values.keys():
            return None if solver.satisfies(self.values, (clause,)) else ()
        try:
            left = tuple(Constraint(given(poly, self.values), sign) for poly, sign in clause)
        except ZeroDivisionError:
            return ()
        decided = [each for each in left if each.poly.constant is not None]
        if solver.satisfies({}, (tuple(decided),)):
            return None
        return tuple(each for each in left if each not in decided)

    def _wait(self, clause: Clause, is_assumed: bool) -> None:
        """Has the clause looked at again once one of two of its unknown names has a value.

        Until then it has two unknowns, so a sum of many sizes is not gone through for each.
        """
        self._open[clause] = is_assumed
        for name in sorted(solver.symbols_of((clause,)) - self.values.keys())[-2:]:
            self._waiting[name].append(clause)

    def _woken_by(self, name: str) -> list[tuple[Clause, bool]]:
        clauses = dict.fromkeys(self._waiting.pop(name, ()))
        return [(each, self._open.pop(each)) for each in clauses if each in self._open]

    def resolve(self, size: Size) -> int | None:
        """The one value that `size` can have, or None if the inputs leave it open."""
        if to_poly(size).symbols <= self.values.keys():
            return algebra.evaluate(to_poly(size), self.values)
        poly = given(to_poly(size), self.values)
        if poly.constant is not None or not self._open:
            return poly.constant
        example = solver.solve(known := self._problem())
        if isinstance(example, Verdict):
            return None
        value = algebra.evaluate(poly, dict.fromkeys(poly.symbols, 1) | example)
        return value if solver.implies(known, (Constraint(poly - value, "=="),)) else None

    def rules_out(self, condition: Condition) -> bool:
        """Whether `condition` is proved false, given what is bound."""
        left = self._remainder(condition.clause)
        return left is not None and (not left or solver.is_impossible((*self._problem(), left)))

    def _problem(self) -> Problem:
        left = map(self._remainder, self._open)
        return tuple(clause for clause in left if clause is not None)


def _is_monotone(poly: Poly) -> bool:
    """Whether `poly` has one size and only rises or only falls with it, as `n*n + 1` does."""
    is_of_one_name = len(poly.symbols) == 1 and all(each.name for each in poly.atoms)
    return is_of_one_name and len({c > 0 for _, c in poly.variable_terms}) == 1


def _root(poly: Poly, name: str) -> int | None:
    """The size from 0 up at which a monotone polynomial is zero, or None. Found by bisection."""
    rising = poly if poly.terms[0][1] > 0 else -poly
    if (rising - rising.offset).lone_symbol:
        return -rising.offset if rising.offset <= 0 else None
    low, high = 0, max(-rising.offset, 0)
    while low < high:
        middle = (low + high) // 2
        below = algebra.evaluate(rising, {name: middle}) < 0
        low, high = (middle + 1, high) if below else (low, middle)
    return low if algebra.evaluate(rising, {name: low}) == 0 else None
