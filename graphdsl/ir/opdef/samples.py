"""What an op's `sample` draws from. `graphdsl.testing` provides it, with Hypothesis."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Protocol, TypeVar

from graphdsl.ir.nodes import Output
from graphdsl.ir.types.dtypes import Array, DType, Family
from graphdsl.ir.types.sizes.dims import Size

if TYPE_CHECKING:
    from graphdsl.ir.regions import Region
    from graphdsl.ir.types.shapes import TensorType

T = TypeVar("T")


class Gen(Protocol):
    """Draws operands and attributes. Each symbolic size that it gives has a value behind it."""

    def choice(self, options: Sequence[T]) -> T:
        """One of `options`. A failing case shrinks towards the first."""

    def integer(self, low: int, high: int) -> int:
        """An integer from `low` to `high`, both included."""

    def flag(self) -> bool: ...

    def permutation(self, count: int) -> list[int]: ...

    def dtype(self, family: Family) -> DType: ...

    def size(self, low: int = 0, high: int | None = None) -> Size:
        """An integer or a Dim, with a value of at least `low`, and small unless `high` is given."""

    def size_of(self, value: int) -> Size:
        """An integer or a Dim that has this value."""

    def value_of(self, size: Size) -> int: ...

    def shape(
        self, min_rank: int = 0, max_rank: int = 4, min_size: int = 0
    ) -> tuple[Size, ...]: ...

    def alike(self, shape: Sequence[Size]) -> tuple[Size, ...]:
        """A shape with the same values, some of them under other names."""

    def broadcastable(self, shape: Sequence[Size], *, grow: bool = True) -> tuple[Size, ...]:
        """A shape that broadcasts with `shape`; or, if not `grow`, one that broadcasts to it."""

    def array(self, dtype: DType, shape: Sequence[int]) -> Array: ...

    def tensor(
        self,
        dtype: DType | Family,
        shape: Sequence[Size] | None = None,
        *,
        min_rank: int = 0,
        max_rank: int = 4,
        min_size: int = 0,
        within: tuple[int, int] | None = None,
        wide: bool = False,
    ) -> Output:
        """An operand, with small elements among which are NaN, infinities and integers' limits.

        `within` keeps them to a range. `wide` adds floats of any magnitude, which suits an op whose
        result does not depend on an order of summation.
        """

    def holding(self, value: Array) -> Output:
        """An operand with exactly these elements."""

    def axis(self, x: Output) -> int:
        """An axis of `x`, counted from either end."""

    def axes(self, x: Output) -> tuple[int, ...]:
        """Distinct axes of `x`, in any order."""

    def region(self, types: Sequence[TensorType], build: Callable[..., Sequence[Output]]) -> Region:
        """A region of what `build` makes of parameters of these types."""

    def changed(self, x: Output, *others: Output) -> Output:
        """Inside `region`: a tensor like `x`, made from it and `others` with no rounding."""
