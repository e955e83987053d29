"""The source of random choices for an op's `sample`. `graphdsl.testing` implements it."""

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
    """Draws random operands and attributes, as the argument of an op's `sample` method.

    Each symbolic size that it gives has a concrete value behind it, which `value_of` returns. Make
    every random choice through it, so that Hypothesis can replay and shrink a failing case.
    """

    def choice(self, options: Sequence[T]) -> T:
        """One of `options`. A failing case shrinks towards the first."""

    def integer(self, low: int, high: int) -> int:
        """An integer from `low` to `high`, both included."""

    def flag(self) -> bool:
        """True or False."""

    def permutation(self, count: int) -> list[int]:
        """The integers from 0 to `count - 1`, in any order."""

    def dtype(self, family: Family) -> DType:
        """One of the dtypes in `family`, such as `FLOAT`."""

    def size(self, low: int = 0, high: int | None = None) -> Size:
        """An integer or a Dim with a value from `low` to `high`. Without `high`, it is small."""

    def size_of(self, value: int) -> Size:
        """An integer or a Dim that has this value."""

    def value_of(self, size: Size) -> int:
        """The concrete value behind a size that this generator drew, or an expression in such."""

    def shape(self, min_rank: int = 0, max_rank: int = 4, min_size: int = 0) -> tuple[Size, ...]:
        """A shape with `min_rank` to `max_rank` axes, of small sizes from `min_size` up."""

    def alike(self, shape: Sequence[Size]) -> tuple[Size, ...]:
        """A shape with the same values, some of them under other names."""

    def broadcastable(self, shape: Sequence[Size], *, grow: bool = True) -> tuple[Size, ...]:
        """A shape that broadcasts with `shape`; or, if not `grow`, one that broadcasts to it."""

    def array(self, dtype: DType, shape: Sequence[int]) -> Array:
        """A NumPy array, with elements as in `tensor`, for use as an attribute or in `holding`."""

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
        """An operand, with small elements among which may be NaN, infinities and integers' limits.

        `dtype` may be a family to draw from. Without `shape`, one is drawn from `min_rank`,
        `max_rank` and `min_size`. `within` keeps the elements to a range, ends included. `wide`
        adds floats of any magnitude, which suits an op whose result does not depend on an order of
        summation.
        """

    def holding(self, value: Array) -> Output:
        """An operand with exactly the elements of `value`. Its sizes may be symbolic."""

    def axis(self, x: Output) -> int:
        """An axis of `x`, counted from either end. `x` must have at least one."""

    def axes(self, x: Output) -> tuple[int, ...]:
        """Some distinct axes of `x`, perhaps none, in any order and counted from either end."""

    def region(self, types: Sequence[TensorType], build: Callable[..., Sequence[Output]]) -> Region:
        """A region for an op such as a loop, traced from `build` on parameters of these types."""

    def changed(self, x: Output, *others: Output) -> Output:
        """A tensor of the type of `x`, computed from it and `others` with no rounding.

        Use it inside the `build` function of `region`.
        """
