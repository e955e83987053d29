"""What the planner and the backends agree on."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

import attrs
import numpy as np

from graphdsl.errors import (
    GraphError,
    InternalError,
    InvalidArgumentError,
    ResourceExhaustedError,
    UnavailableError,
)
from graphdsl.host.context import Cancellation
from graphdsl.ir.check.specialiser import Specialiser
from graphdsl.ir.locations import here
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.types.dtypes import Array
from graphdsl.taps.probes import Watches

Program: TypeAlias = Callable[[Sequence[Any], Cancellation], Sequence[Any]]
"""Takes a value for each of a segment's inputs, and gives one for each of its outputs."""


@attrs.define(eq=False)
class Segment:
    """Consecutive operations of a run that execute in one place, as one program for each shape.

    `inputs` has the feeds and the earlier results that it reads, if only for their sizes.
    """

    backend: "Backend"
    watches: Watches = ()
    """For its regions. Its own operations have their probes among them."""
    operations: list[Operation] = attrs.field(factory=list)
    inputs: list[Output] = attrs.field(factory=list)
    outputs: list[Output] = attrs.field(factory=list)
    is_repeated: bool = False
    """Whether other segments are likely to differ from it only in their weights."""


class Backend(Protocol):
    """A place where operations run."""

    def compile(self, segment: Segment, specialiser: Specialiser) -> Program: ...


def on_host(value: Any, copy: bool | None = True) -> Array:
    """A device array as NumPy's. A view would stop its buffer from being updated in place."""
    try:
        if hasattr(value, "block_until_ready"):
            value.block_until_ready()  # reading a result that failed would end the process
            if not (value.is_fully_addressable or value.is_fully_replicated):
                from graphdsl.runtime.xla.devices import gathered

                value = gathered(value)
        return np.array(value, order="C" if copy else "K", copy=copy)
    except (RuntimeError, ValueError, MemoryError) as error:
        raise from_xla_error(error, "run") from error


def from_xla_error(error: Exception, activity: str) -> GraphError:
    """Our error for one of XLA's."""
    summary = (str(error).splitlines() or [repr(error)])[0]
    if (
        isinstance(error, MemoryError)
        or "RESOURCE_EXHAUSTED" in summary
        or "Out of memory" in summary
    ):
        return ResourceExhaustedError(here(f"there is not enough memory to {activity} the graph"))
    if "gloo" in summary.lower():
        return UnavailableError(here("another process of the mesh has died, or cannot be reached"))
    if "deleted" in summary:
        return InvalidArgumentError(here("a device array that was fed has been deleted"))
    return InternalError(here(f"XLA could not {activity} the graph, which is our fault: {summary}"))
