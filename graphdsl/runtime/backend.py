"""What the planner and the backends agree on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias

from graphdsl.errors import (
    GraphError,
    InternalError,
    InvalidArgumentError,
    ResourceExhaustedError,
)
from graphdsl.ir.cancellation import Cancellation
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.sites import here
from graphdsl.ir.specialise import Specialiser
from graphdsl.taps.tapping import Watches

Program: TypeAlias = Callable[[Sequence[Any], Cancellation], Sequence[Any]]
"""Takes a value for each of a segment's inputs, and gives one for each of its outputs."""


@dataclass(eq=False)
class Segment:
    """Consecutive operations of a run that execute in one place, as one program for each shape.

    `inputs` has the feeds and the earlier results that it reads, if only for their sizes.
    """

    backend: "Backend"
    watches: Watches = ()
    """For its regions. Its own operations have their probes among them."""
    operations: list[Operation] = field(default_factory=list)
    inputs: list[Output] = field(default_factory=list)
    outputs: list[Output] = field(default_factory=list)


class Backend(Protocol):
    """A place where operations run."""

    def compile(self, segment: Segment, specialiser: Specialiser) -> Program: ...


def translated(error: Exception, activity: str) -> GraphError:
    """Our error for one of XLA's."""
    summary = (str(error).splitlines() or [repr(error)])[0]
    if (
        isinstance(error, MemoryError)
        or "RESOURCE_EXHAUSTED" in summary
        or "Out of memory" in summary
    ):
        return ResourceExhaustedError(here(f"there is not enough memory to {activity} the graph"))
    if "deleted" in summary:
        return InvalidArgumentError(here("a device array that was fed has been deleted"))
    return InternalError(here(f"XLA could not {activity} the graph, which is our fault: {summary}"))
