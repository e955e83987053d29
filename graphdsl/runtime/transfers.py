"""Brings arrays from a device to the host, and puts XLA's errors in our own words."""

from typing import Any, cast

import numpy as np

from graphdsl.errors import (
    GraphError,
    InternalError,
    InvalidArgumentError,
    ResourceExhaustedError,
    UnavailableError,
)
from graphdsl.ir.locations import here
from graphdsl.ir.types.dtypes import Array


def on_host(value: Any, copy: bool | None = True) -> Array:
    """A device array as NumPy's. It is a copy, since a view would block updates in place."""
    try:
        if hasattr(value, "block_until_ready"):
            value.block_until_ready()  # reading a result that failed would end the process
            if not (value.is_fully_replicated or value.is_fully_addressable):
                from graphdsl.runtime.xla.devices import gathered

                value = gathered(value)
        return np.array(value, order="C" if copy else "K", copy=copy)
    except (RuntimeError, ValueError, MemoryError) as error:
        if "Disallowed device-to-host" in str(error):  # by the user's jax_transfer_guard
            from graphdsl.runtime.xla.devices import unguarded

            return cast(Array, unguarded(on_host, value, copy))
        raise from_xla_error(error, "run") from error


def wait_for(value: Any) -> None:
    """Waits for the program that makes a device array, and raises if it has failed."""
    try:
        value.block_until_ready()
    except (RuntimeError, ValueError) as error:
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
