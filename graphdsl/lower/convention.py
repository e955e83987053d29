"""The calling convention of a module's `main`, which the lowering and its callers share."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

import attrs

from graphdsl.ir.mesh import Sharding
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.shapes import TensorType
from graphdsl.lower.effects import BOOL, State

T = TypeVar("T")


@attrs.frozen
class Convention:
    """What `main` takes and gives, and in which order.

    It takes the arguments, then the weights, then, if it calls the host, the switches, the state of
    a loop that can be left, and a number for the run. It gives the new value of each variable that
    it writes, then the results, then that loop's state, then, if it has checks, the status word.
    """

    arguments: Sequence[TensorType]
    weights: Sequence[TensorType]
    shardings: Sequence[Sharding | None]
    """How each argument, then each weight, is split over the mesh."""
    switches: int
    calls_host: bool
    written: Sequence[int]
    """The positions among the arguments of the variables that it writes."""
    results: Sequence[TensorType]
    has_status: bool
    kept: Sequence[int] = ()
    """Those of `written` whose old buffers it must not take."""
    resumed: Sequence[TensorType] = ()
    """The state with which it enters its loop again. At first that is all zeros."""

    @property
    def donated(self) -> list[int]:
        return [position for position in self.written if position not in self.kept]

    def after_arguments(
        self, weights: Iterable[T], switches: Iterable[T], resumed: Iterable[T], run: T
    ) -> list[T]:
        """The rest of what `main` takes, in order. These may be types, arrays or names."""
        return [*weights, *switches, *resumed, run] if self.calls_host else list(weights)

    def gives(
        self, written: Iterable[T], results: Iterable[T], left: Iterable[T], status: T
    ) -> list[T]:
        """What `main` gives, in order."""
        return [*written, *results, *left, *[status] * self.has_status]

    def parts(self, given: Sequence[T]) -> tuple[Sequence[T], ...]:
        """The inverse of `gives`. The last part has the status word, or is empty."""
        start = len(self.written)
        stop = start + len(self.results)
        end = stop + len(self.resumed)
        return given[:start], given[start:stop], given[stop:end], given[end:]

    @property
    def operand_types(self) -> list[TensorType]:
        run, switches = TensorType(dtypes.int32, ()), [BOOL] * self.switches
        return [*self.arguments, *self.after_arguments(self.weights, switches, self.resumed, run)]

    @property
    def result_types(self) -> list[TensorType]:
        written = (self.arguments[position] for position in self.written)
        return self.gives(written, self.results, self.resumed, State.STATUS.value)
