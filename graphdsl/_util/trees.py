"""Flattens values nested in lists, tuples and dicts, and rebuilds the same structure.

`flatten` and `rebuild` treat None as a leaf, and keep a dict's order. `leaves` and `refilled` are
for the values that branches and loops pass on: they skip None, and sort a dict's keys.
"""

from collections.abc import Iterator
from typing import Any


def flatten(nest: Any) -> list[Any]:
    """The leaves of `nest` in order, None included."""
    if isinstance(nest, list | tuple):
        return [leaf for item in nest for leaf in flatten(item)]
    return flatten(list(nest.values())) if isinstance(nest, dict) else [nest]


def rebuild(nest: Any, leaves: Iterator[Any]) -> Any:
    """The structure of `nest` filled with the next `leaves`. This is the inverse of `flatten`."""
    if isinstance(nest, list | tuple):
        return same_kind(nest, [rebuild(item, leaves) for item in nest])
    if isinstance(nest, dict):
        return {key: rebuild(item, leaves) for key, item in nest.items()}
    return next(leaves)


def _keys(nest: dict[Any, Any]) -> list[Any]:
    return sorted(nest, key=repr)


def leaves(nest: Any) -> list[Any]:
    """The leaves of `nest` other than None, with each dict's in the order of its sorted keys."""
    if isinstance(nest, dict):
        return leaves([nest[key] for key in _keys(nest)])
    if isinstance(nest, list | tuple):
        return [leaf for item in nest for leaf in leaves(item)]
    return [] if nest is None else [nest]


def refilled(nest: Any, new: Iterator[Any]) -> Any:
    """The structure of `nest` filled from `new`. This is the inverse of `leaves`."""
    if isinstance(nest, dict):
        filled = {key: refilled(nest[key], new) for key in _keys(nest)}
        return {key: filled[key] for key in nest}
    if isinstance(nest, list | tuple):
        return same_kind(nest, [refilled(item, new) for item in nest])
    return None if nest is None else next(new)


def outline(nest: Any) -> str:
    """The structure of `nest` as text, without its values. A list is written as a tuple."""
    if isinstance(nest, dict):
        return f"{{{', '.join(f'{key!r}: {outline(nest[key])}' for key in _keys(nest))}}}"
    if isinstance(nest, list | tuple):
        return f"({', '.join(map(outline, nest))}{',' * (len(nest) == 1)})"
    return "None" if nest is None else "tensor"


def same_kind(nest: Any, items: list[Any]) -> Any:
    """`items` as a list, tuple or named tuple of the same class as `nest`."""
    return nest._make(items) if hasattr(nest, "_make") else type(nest)(items)
