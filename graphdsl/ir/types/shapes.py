"""Shape, and TensorType: a dtype with a shape."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias, Union

from graphdsl._util.interning import InternTable
from graphdsl.errors import InvalidArgumentError
from graphdsl.ir.locations import here, misuse
from graphdsl.ir.types.dtypes import DType, DTypeLike, as_dtype
from graphdsl.ir.types.sizes import solver
from graphdsl.ir.types.sizes.dims import (
    Condition,
    Dim,
    equal,
    evaluate,
    product,
    read_size,
    unknown_size,
)

if TYPE_CHECKING:
    from graphdsl.ir.nodes import Output

SizeLike: TypeAlias = Union[int, str, Dim, "Output"]
ShapeLike: TypeAlias = Iterable[SizeLike | None] | None

MAX_RANK = 32


class Shape(tuple[int | Dim, ...]):
    """The sizes of a tensor's axes, as a tuple of integers and Dims.

    Each size is given as an integer, a Dim, a name, or None for a new unknown size. `Shape(None)`
    has an unknown rank: its `rank` and `size` are None, and indexing it, iterating over it or
    taking its length is a ValidationError.

    >>> shape = gd.Shape(["batch", 3])
    >>> shape, shape.rank, shape.size
    ([batch, 3], 2, 3*batch)
    """

    __slots__ = ()

    def __new__(cls, sizes: ShapeLike) -> Shape:
        if sizes is None:
            return UNKNOWN_RANK
        if isinstance(sizes, Shape):
            return sizes
        read = (
            s if type(s) is int else unknown_size() if s is None else read_size(s) for s in sizes
        )
        return super().__new__(cls, read)

    @property
    def rank(self) -> int | None:
        """The number of axes, or None if that is unknown."""
        return len(self)

    @property
    def size(self) -> int | Dim | None:
        """The number of elements: an integer or a Dim, or None if the rank is unknown."""
        return product(*self)

    @property
    def is_static(self) -> bool:
        """Whether the rank is known and every size is an integer."""
        return all(isinstance(size, int) for size in self)

    def is_compatible_with(self, other: ShapeLike) -> bool:
        """Returns False if no values of the named sizes can make the two shapes the same.

        An unknown rank is compatible with any shape. The answer is also True where the solver
        cannot decide.

        >>> gd.Shape(["n", "n"]).is_compatible_with([2, 2])
        True
        >>> gd.Shape(["n", "n"]).is_compatible_with([2, 3])
        False
        """
        theirs = Shape(other)
        if self.rank is None or theirs.rank is None:
            return True
        if self.rank != theirs.rank:
            return False
        facts = [equal(a, b) for a, b in zip(self, theirs, strict=True)]
        open_facts = tuple(fact.clause for fact in facts if isinstance(fact, Condition))
        return all(fact is not False for fact in facts) and not solver.is_impossible(open_facts)

    def evaluate(self, sizes: Mapping[str, int]) -> tuple[int | None, ...]:
        """Returns the shape as a tuple of integers, given the values of sizes by name.

        An axis that `sizes` does not determine is None. A value that is not an integer from 0 up,
        or that makes a size divide by zero, is an InvalidArgumentError.

        >>> gd.Shape([2 * gd.dim("n"), "m", 3]).evaluate({"n": 4})
        (8, None, 3)
        """
        known = read_sizes(sizes)
        try:
            return tuple(evaluate(size, known) for size in self)
        except ZeroDivisionError:
            raise InvalidArgumentError(here(f"{self} divides by zero at {known}")) from None

    def __repr__(self) -> str:
        return f"[{', '.join(map(str, self))}]"


class _UnknownRank(Shape):
    """The class of `Shape(None)`, which refuses every attempt to read its sizes."""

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
    """A tensor's `dtype` and `shape`, which is what an op's `infer` returns for each output.

    The shape is given as to `Shape`. `is_static` says that every size is an integer, and `is_empty`
    that one of them is 0. Types are interned: two that are written alike are one object.

    >>> gd.extend.TensorType(gd.float32, ("n", 3))
    float32[n, 3]
    """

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
