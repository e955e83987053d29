"""The check on numbers that optimisers and schedules are given."""

import numbers

from graphdsl.ir.locations import validation_error

LARGEST = 3e38  # in float32


def number(value: object, owner: str, name: str, below: float = LARGEST) -> float:
    """`value` as a float, if `0 <= value < below`. The error names `owner` and `name`."""
    if not isinstance(value, numbers.Real) or value < 0 or not value < below:
        reason = f"{name} must be from 0 up to but without {below:g}, not {value!r:.40}"
        kind = ValueError if isinstance(value, numbers.Real) else TypeError
        raise validation_error(reason, owner, also=(kind,))
    return float(value)
