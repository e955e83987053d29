"""SizeNames, which says what each size's name means in one graph."""

from graphdsl.ir.locations import Location, caller, validation_error
from graphdsl.ir.types.sizes import algebra, limits
from graphdsl.ir.types.sizes.dims import Dim, Size, from_poly, to_poly
from graphdsl.ir.types.sizes.polynomial import Atom, Poly


class SizeNames:
    """The named sizes of a graph and its regions. A name gets its bounds once, before any use."""

    def __init__(self) -> None:
        self.declared: dict[str, Atom] = {}
        """The symbol for each name, with the bounds that the user gave it."""
        self.used: set[str] = set()
        """The names that some op needs the value of."""
        self._places: dict[str, Location] = {}

    def __copy__(self) -> "SizeNames":
        new = SizeNames()
        new.declared, new.used, new._places = (
            dict(self.declared),
            set(self.used),
            dict(self._places),
        )
        return new

    def declare(self, size: Atom) -> Atom:
        """Returns the graph's symbol of this name. Raises if `size` has other bounds than that."""
        found = self.declared.get(size.name)
        if size.limits and not limits.is_numeric(size.limits):  # an op of another graph named it
            size = found or limits.symbol(size.name, limits.numbers_of(size)).atoms[0]
        if found is None:
            self._places[size.name] = caller()
            return self.declared.setdefault(size.name, size)
        if size.limits and size is not found:
            raise validation_error(
                f"the size {size.name} is declared with {bounds_text(size)}, but at "
                f"{self._places[size.name]} it has {bounds_text(found)}",
                hint="give a name its bounds once, before any shape uses it",
            )
        return found

    def meaning(self, size: Dim, given: dict[str, Size]) -> Size:
        """`size` in the graph's own symbols. `given` has the sizes that ops have named."""
        changes: dict[Atom, Poly] = {}
        for each in size.poly.atoms:
            if each.name.isidentifier():
                named = given.get(each.name)
                is_own = named is not None and to_poly(named).lone_symbol is each
                own = Poly.of(each if is_own else self.declare(each))
                own = own if named is None else to_poly(named)
                if own.lone_symbol is not each:
                    changes[each] = own
        return from_poly(algebra.substitute(size.poly, changes)) if changes else size


def bounds_text(size: Atom) -> str:
    """A symbol's bounds as the arguments of `gd.dim`."""
    given = limits.keywords(size.limits or limits.ANY)
    return ", ".join(f"{name}={value}" for name, value in given.items()) or "no bounds"
