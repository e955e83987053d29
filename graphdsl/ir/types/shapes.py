"""Shape, and TensorType: a dtype with a shape."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NoReturn, TypeAlias

from graphdsl._util.interning import InternTable
from graphdsl.errors import InvalidArgumentError
from graphdsl.ir.locations import here, misuse
from graphdsl.ir.types.dtypes import DType, DTypeLike, as_dtype
from graphdsl.ir.types.sizes import solver
from graphdsl.ir.types.sizes.dims import (
    Condition,
    Dim,
    as_size,
    equal,
    evaluate,
    product,
    unknown_size,
)

SizeLike: TypeAlias = int | str | Dim
ShapeLike: TypeAlias = Iterable[SizeLike | None] | None

MAX_RANK = 32


class Shape(tuple[int | Dim, ...]):
    """A tuple of integers and Dims. `Shape(None)` has an unknown rank, and so has no items."""

    __slots__ = ()

    def __new__(cls, sizes: ShapeLike) -> Shape:
        if sizes is None:
            return UNKNOWN_RANK
        if isinstance(sizes, Shape):
            return sizes
        read = (s if type(s) is int else unknown_size() if s is None else as_size(s) for s in sizes)
        return super().__new__(cls, read)

    @property
    def rank(self) -> int | None:
        return len(self)

    @property
    def size(self) -> int | Dim | None:
        """The number of elements."""
        return product(*self)

    @property
    def is_static(self) -> bool:
        return all(isinstance(size, int) for size in self)

    def is_compatible_with(self, other: ShapeLike) -> bool:
        """Whether some values of the named sizes make the two shapes the same."""
        theirs = Shape(other)
        if self.rank is None or theirs.rank is None:
            return True
        if self.rank != theirs.rank:
            return False
        facts = [equal(a, b) for a, b in zip(self, theirs, strict=True)]
        open_facts = tuple(fact.clause for fact in facts if isinstance(fact, Condition))
        return all(fact is not False for fact in facts) and not solver.is_impossible(open_facts)

    def evaluate(self, sizes: Mapping[str, int]) -> tuple[int | None, ...]:
        """This shape at the given sizes, with None wherever they do not decide it."""
        known = read_sizes(sizes)
        try:
            return tuple(evaluate(size, known) for size in self)
        except ZeroDivisionError:
            raise InvalidArgumentError(here(f"{self} divides by zero at {known}")) from None

    def __repr__(self) -> str:
        return f"[{', '.join(map(str, self))}]"


class _UnknownRank(Shape):
    __slots__ = ()
    rank = size = None
    is_static = False

    def _refuse(self, *_: Any) -> NoReturn:
        raise misuse(
            "this shape has an unknown rank, so it has no sizes to read",
            hint="declare the placeholder with one entry for each axis; an entry may be None",
        )

    __len__ = __iter__ = __getitem__ = __add__ = __radd__ = __contains__ = _refuse

    def __eq__(self, other: object) -> bool:
        return self is other

    def __ne__(self, other: object) -> bool:
        return self is not other

    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return "[...]"

    def __reduce__(self) -> str:
        return "UNKNOWN_RANK"


UNKNOWN_RANK: Shape = tuple.__new__(_UnknownRank)


def read_sizes(sizes: Mapping[Any, Any]) -> dict[str, int]:
    """Checks values that a user gives for named sizes."""
    if not isinstance(sizes, Mapping):
        raise InvalidArgumentError(here(f"sizes are a dict from names to integers, not {sizes!r}"))
    for name, value in sizes.items():
        if isinstance(value, Dim) or not hasattr(value, "__index__") or value < 0:
            reason = f"the size {name} must be an integer from 0 up, not {value!r}"
            raise InvalidArgumentError(here(reason))
    return {str(name): int(value) for name, value in sizes.items()}


class TensorType:
    """A dtype and a shape. Types are interned: two that are written alike are one object."""

    __slots__ = ("__weakref__", "dtype", "is_empty", "is_static", "shape")
    dtype: DType
    shape: Shape
    is_static: bool
    is_empty: bool

    def __new__(cls, dtype: DTypeLike, shape: ShapeLike) -> TensorType:
        dtype, sizes = as_dtype(dtype), Shape(shape)
        # Keyed by form, not by value, so that how a size prints never depends on what came before.
        forms = None if sizes.rank is None else [getattr(size, "poly", size) for size in sizes]
        key = (dtype, None) if forms is None else (dtype, *forms)
        if (found := _types.get(key)) is not None:
            return found
        new = super().__new__(cls)
        new.dtype, new.shape, new.is_static = dtype, sizes, sizes.is_static
        new.is_empty = 0 in (forms or ())
        return _types.add(key, new)

    def __repr__(self) -> str:
        return f"{self.dtype}{self.shape}"

    def __reduce__(self) -> tuple[Any, ...]:
        return TensorType, (self.dtype, self.shape)


_types: InternTable[TensorType] = InternTable()
