"""What a rule may assume of a size, whether or not it is static."""

import functools

from graphdsl.ir.types.sizes import algebra
from graphdsl.ir.types.sizes.dims import Size, equal
from graphdsl.ir.types.sizes.polynomial import Poly

LONGEST_AXIS = 2**31 - 2
"""StableHLO gives the size of an axis as an int32, and one more must fit too."""
DERIVED = "#"
"""Marks a name that stands for a long expression, and so may exceed the longest axis."""
_LARGEST = 2**63 - 2  # sizes are computed in int64


@functools.lru_cache(maxsize=4096)
def capped(poly: Poly) -> Poly:
    """`poly` with the same value, in a form that shows that no name exceeds the longest axis."""
    names = (each for each in poly.atoms if each.name and DERIVED not in each.name)
    caps = {x: algebra.extremum("min", [Poly.of(x), Poly.of(LONGEST_AXIS)]) for x in names}
    return algebra.substitute(poly, caps)


def lowest(size: Size) -> int:
    """A value that `size` is never below."""
    return size if isinstance(size, int) else int(max(capped(size.poly).bounds[0], -_LARGEST))


def highest(size: Size) -> int:
    """A value that `size` is never above."""
    return size if isinstance(size, int) else int(min(capped(size.poly).bounds[1], _LARGEST))


def may_be_one(size: Size) -> bool:
    return size == 1 if isinstance(size, int) else equal(size, 1) is not False
