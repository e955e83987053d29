"""Fetches nested in lists, tuples and dicts, and results in the same structure."""

from collections.abc import Iterator
from typing import Any


def flatten(nest: Any) -> list[Any]:
    if isinstance(nest, list | tuple):
        return [leaf for item in nest for leaf in flatten(item)]
    return flatten(list(nest.values())) if isinstance(nest, dict) else [nest]


def rebuild(nest: Any, leaves: Iterator[Any]) -> Any:
    if isinstance(nest, list | tuple):
        items = [rebuild(item, leaves) for item in nest]
        return nest._make(items) if hasattr(nest, "_make") else type(nest)(items)
    if isinstance(nest, dict):
        return {key: rebuild(item, leaves) for key, item in nest.items()}
    return next(leaves)
