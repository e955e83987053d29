"""Writes sizes as Python expressions."""

from collections.abc import Callable, Iterator

from graphdsl.ir.types.sizes.polynomial import Atom, Poly
from graphdsl.ir.types.sizes.solver import Clause

UNNAMED = "?#"  # starts the names of sizes that exist only while a rule runs
_LONGEST = 60  # characters


class ShortNames:
    """Writes sizes, with a name such as `$1` for each long one and for each long part of one."""

    def __init__(self) -> None:
        self._names: dict[str, str] = {}
        self._atoms: dict[Atom, str] = {}
        self._new: list[str] = []

    def __call__(self, poly: Poly) -> str:
        return self._shortened(_written(poly, self._atoms, self._shortened))

    @property
    def meanings(self) -> dict[str, str]:
        return {name: text for text, name in self._names.items()}

    def definitions(self) -> list[str]:
        """`name = expression` for each name that was given since the last call."""
        new, self._new = self._new, []
        return new

    def _shortened(self, text: str) -> str:
        if len(text) > _LONGEST and text not in self._names and (" " in text or "*" in text):
            self._names[text] = f"${len(self._names) + 1}"
            self._new.append(f"{self._names[text]} = {text}")
        return self._names.get(text, text)


def to_text(poly: Poly) -> str:
    """`poly` as a Python expression, with `%` wherever its terms make up a remainder."""
    return _written(poly, {}, str)


def clause_text(clause: Clause, write: Callable[[Poly], str] = to_text) -> str:
    """A clause as comparisons joined by `or`. No term on either side has a minus sign."""
    return " or ".join(_comparison(*each, write) for each in clause)


def _comparison(poly: Poly, relation: str, write: Callable[[Poly], str]) -> str:
    remainder = next((r for r in _remainders(poly) if (poly - r).constant is not None), None)
    left = remainder or Poly(term for term in poly.terms if term[1] > 0)
    right = left - poly
    if left.constant is not None and right.constant is None:
        left, right, relation = right, left, relation.replace(">", "<")
    return f"{write(left)} {relation} {write(right)}"


def _remainders(poly: Poly) -> Iterator[Poly]:
    floors = (factor for factor in poly.factors() if factor.kind == "floor")
    return (floor.args[0] - floor.args[1] * Poly.of(floor) for floor in floors)


def _written(poly: Poly, texts: dict[Atom, str], shortened: Callable[[str], str]) -> str:
    for each in poly.atoms:
        if each in texts:
            continue
        if each.name:
            texts[each] = "?" if each.name.startswith(UNNAMED) else each.name
        elif each.kind == "floor":
            texts[each] = shortened(_infix(each, "//", texts))
        else:
            args = ", ".join(shortened(_sum(arg, texts)) for arg in each.args)
            texts[each] = shortened(f"{each.kind}({args})")
    return _sum(poly, texts)


def _infix(floor: Atom, operator: str, texts: dict[Atom, str]) -> str:
    top, bottom = (_sum(arg, texts) for arg in floor.args)
    if len(floor.args[0].terms) > 1 or " // " in top:
        top = f"({top})"
    if " " in bottom or "*" in bottom:
        bottom = f"({bottom})"
    return f"{top} {operator} {bottom}"


def _sum(poly: Poly, texts: dict[Atom, str]) -> str:
    # Each part: its coefficient, and its factors with whether they need brackets in a product.
    remainders: list[tuple[int, list[tuple[str, bool]]]] = []
    for floor in [factor for factor in poly.factors() if factor.kind == "floor"]:
        top, bottom = floor.args
        remainder = top - bottom * Poly.of(floor)
        monomial, scale = remainder.terms[0]
        times = dict(poly.terms).get(monomial, 0) // scale
        wanted = (remainder * times).variable_terms
        if times and set(wanted) <= set(poly.terms):
            poly -= remainder * times
            remainders.append((times, [(_infix(floor, "%", texts), True)]))
    parts = remainders + [(c, [(texts[f], _is_loose(f, texts)) for f in m]) for m, c in poly.terms]
    first = next((part for part in parts if part[0] > 0), None)
    parts.sort(key=lambda part: part is not first)
    text = ""
    for coefficient, factors in parts:
        alone = len(factors) == 1 and (coefficient == 1 or (coefficient == -1 and text))
        words = [f"({word})" if loose and not alone else word for word, loose in factors]
        if abs(coefficient) != 1 or not words:
            words.insert(0, str(abs(coefficient)))
        sign = (" - " if text else "-") if coefficient < 0 else (" + " if text else "")
        text += sign + "*".join(words)
    return text or "0"


def _is_loose(factor: Atom, texts: dict[Atom, str]) -> bool:
    return factor.kind == "floor" and " " in texts[factor]
