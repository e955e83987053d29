"""Finds out that a program's memory is lacking before the program starts.

XLA's CPU device allocates only after it has taken the variables, so its failure would lose them.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from graphdsl.errors import ResourceExhaustedError
from graphdsl.ir.locations import here

_LEAST_CHECKED = 2**20  # bytes; beside a run that writes as many, the check costs nothing


def checked(call: Callable[..., Any], analysis: Any, devices: int) -> Callable[..., Any]:
    """Wraps `call` to check the memory that XLA's `analysis` says it needs on `devices` devices."""
    results = analysis.output_size_in_bytes - analysis.alias_size_in_bytes
    needed = (analysis.temp_size_in_bytes + results) * devices

    def with_check(*arguments: Any) -> Any:
        try:
            np.empty(needed, np.uint8)  # it touches no page
        except MemoryError:
            reason = f"there is not enough memory to run the graph, which needs {needed:,} bytes"
            raise ResourceExhaustedError(here(reason)) from None
        return call(*arguments)

    return with_check if needed >= _LEAST_CHECKED else call
