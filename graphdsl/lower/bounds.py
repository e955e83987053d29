"""What a rule may assume of a size, whether or not it is static."""

import contextlib
import functools
import itertools
import math

from graphdsl.ir.types.sizes import algebra
from graphdsl.ir.types.sizes.dims import Dim, Size, equal
from graphdsl.ir.types.sizes.polynomial import Poly

LONGEST_AXIS = 2**31 - 2
"""StableHLO gives the size of an axis as an int32, and one more must fit too."""
DERIVED = "#"
"""Marks a name that stands for a long expression, and so may exceed the longest axis."""
PADDED = "~"
"""Starts the name of a size that a program carries as a scalar, beside a padded axis."""
_LARGEST = 2**63 - 2  # sizes are computed in int64
_MOST_TRIED = 2**13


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
    return int(min(capped(size.poly).bounds[1], _LARGEST) if isinstance(size, Dim) else size)


def capacity(size: Size) -> int | None:
    """The static length of an axis of this size, padding included, or None if it has none."""
    if isinstance(size, int):
        return size
    is_padded = all(name.startswith(PADDED) for name in size.poly.symbols)
    return max(_greatest(size.poly), 1) if is_padded else None


@functools.lru_cache(maxsize=4096)
def _greatest(poly: Poly) -> int:
    """`highest`, but if intervals give no bound, as for `5 % n`, it tries each value."""
    names = {each.name: highest(Dim(Poly.of(each))) + 1 for each in poly.atoms if each.name}
    if poly.bounds[1] < math.inf or math.prod(names.values()) > _MOST_TRIED:
        return highest(Dim(poly))
    found = 0
    for point in itertools.product(*map(range, names.values())):
        with contextlib.suppress(ZeroDivisionError):  # which a check rules out
            found = max(found, algebra.evaluate(poly, dict(zip(names, point, strict=True))))
    return found


def may_be_one(size: Size) -> bool:
    return size == 1 if isinstance(size, int) else equal(size, 1) is not False
