"""The values that `Scope.with_metadata` attaches to ops. They are those that JSON can hold."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from graphdsl.ir.locations import misuse

Metadata: TypeAlias = tuple[tuple[str, Any], ...]


def merged(old: Metadata, new: Mapping[str, Any]) -> Metadata:
    """`old` with the new values in place. Raises MisuseError for one that no file could hold."""
    return tuple((dict(old) | {key: _checked(key, value) for key, value in new.items()}).items())


def _checked(key: str, value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(_scalar(key, item) for item in value)
    return _scalar(key, value)


def _scalar(key: str, value: Any) -> Any:
    value = value.item() if isinstance(value, np.generic) else value
    if value is not None and type(value) not in (str, int, float, bool):
        wanted = "a string, a number, a bool or None, or a list of those"
        raise misuse(f"the metadata {key!r} must be {wanted}, not {value!r:.60}")
    return value
