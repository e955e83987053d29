"""What the shapes of a run's inputs say about the named sizes."""

from collections.abc import Mapping

from graphdsl.ir.types.sizes import algebra, solver
from graphdsl.ir.types.sizes.dims import Condition, Size, given, to_poly
from graphdsl.ir.types.sizes.polynomial import Poly
from graphdsl.ir.types.sizes.solver import Constraint, Problem, Verdict


class Bindings:
    """Values of named sizes, and equations such as `m + n == 7` that do not yet give one."""

    def __init__(self, values: Mapping[str, int]) -> None:
        self.values = dict(values)
        self._zeros: list[Poly] = []

    def copy(self) -> "Bindings":
        other = Bindings(self.values)
        other._zeros = list(self._zeros)
        return other

    def bind(self, declared: Size, actual: int) -> bool:
        """Records that `declared` equals `actual`. Returns False if that contradicts the rest."""
        if isinstance(declared, int):
            return declared == actual
        pending, self._zeros = [*self._zeros, declared.poly - actual], []
        while pending:
            try:
                zero = given(pending.pop(), self.values)
            except ZeroDivisionError:
                return False
            if zero.constant:
                return False
            if _is_monotone(zero):
                (name,) = zero.symbols
                if (root := _root(zero, name)) is None:
                    return False
                self.values[name] = root
                pending, self._zeros = pending + self._zeros, []
            elif zero.constant is None:
                self._zeros.append(zero)
        return not self._zeros or not solver.is_impossible(self._equations())

    def resolve(self, size: Size) -> int | None:
        """The one value that `size` can have, or None if the inputs leave it open."""
        poly = given(to_poly(size), self.values)
        if poly.constant is not None or not self._zeros:
            return poly.constant
        example = solver.solve(self._equations())
        if isinstance(example, Verdict):
            return None
        value = algebra.evaluate(poly, dict.fromkeys(poly.symbols, 1) | example)
        another = (*self._equations(), (Constraint(poly - value, "!="),))
        return value if solver.is_impossible(another) else None

    def rules_out(self, condition: Condition) -> bool:
        """Whether `condition` is proved false, given what is bound."""
        clause = tuple(Constraint(given(p, self.values), sign) for p, sign in condition.clause)
        return solver.is_impossible((*self._equations(), clause))

    def _equations(self) -> Problem:
        return tuple((Constraint(zero, "=="),) for zero in self._zeros)


def _is_monotone(poly: Poly) -> bool:
    """Whether `poly` has one size and only rises or only falls with it, as `n*n + 1` does."""
    return len(poly.atoms) == 1 and len({c > 0 for _, c in poly.variable_terms}) == 1


def _root(poly: Poly, name: str) -> int | None:
    """The size from 0 up at which a monotone polynomial is zero, or None. Found by bisection."""
    rising = poly if poly.terms[0][1] > 0 else -poly
    low, high = 0, max(-rising.offset, 0)
    while low < high:
        middle = (low + high) // 2
        below = algebra.evaluate(rising, {name: middle}) < 0
        low, high = (middle + 1, high) if below else (low, middle)
    return low if algebra.evaluate(rising, {name: low}) == 0 else None
