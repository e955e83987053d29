"""Batch, through which an op's `vmap` rule reaches the operands of all examples at once."""

from collections.abc import Sequence
from typing import Any, Protocol

from graphdsl.ir.nodes import Output
from graphdsl.ir.types.sizes.dims import Size


class Batch(Protocol):
    """The examples lie along a new first axis. Each `x` below is an input of the op for one."""

    @property
    def size(self) -> Size:
        """The number of examples."""

    def varies(self, x: Output | None) -> bool:
        """Whether each example has its own `x`."""

    def __getitem__(self, x: Output) -> Output:
        """Every example's `x`, which is repeated if they share it."""

    def aligned(self, x: Output, rank: int) -> Output:
        """The same, but only so that it broadcasts against examples that have `rank` axes."""

    def again(self, **changes: Any) -> Sequence[Output]:
        """The op's results on the whole batch, with some other inputs or attributes."""


def next_axis(axis: int) -> int:
    """Where an example's axis is in a batch."""
    return axis + 1 if axis >= 0 else axis
