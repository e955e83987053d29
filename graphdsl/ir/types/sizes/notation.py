"""Writes sizes as Python expressions."""

from graphdsl.ir.types.sizes.polynomial import Atom, Poly

UNNAMED = "?#"  # starts the names of sizes that exist only while a rule runs


def to_text(poly: Poly) -> str:
    """`poly` as a Python expression, with `%` wherever its terms make up a remainder."""
    texts: dict[Atom, str] = {}
    for each in poly.atoms:
        if each.name:
            texts[each] = "?" if each.name.startswith(UNNAMED) else each.name
        elif each.kind == "floor":
            texts[each] = _infix(each, "//", texts)
        else:
            texts[each] = f"{each.kind}({', '.join(_sum(arg, texts) for arg in each.args)})"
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
    parts = remainders + [(c, [(texts[f], f.kind == "floor") for f in m]) for m, c in poly.terms]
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
