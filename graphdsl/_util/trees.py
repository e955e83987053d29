"""Values nested in lists, tuples and dicts, and others in the same structure."""

from collections.abc import Iterator
from typing import Any


def flatten(nest: Any) -> list[Any]:
    if isinstance(nest, list | tuple):
        return [leaf for item in nest for leaf in flatten(item)]
    return flatten(list(nest.values())) if isinstance(nest, dict) else [nest]


def rebuild(nest: Any, leaves: Iterator[Any]) -> Any:
    if isinstance(nest, list | tuple):
        return same_kind(nest, [rebuild(item, leaves) for item in nest])
    if isinstance(nest, dict):
        return {key: rebuild(item, leaves) for key, item in nest.items()}
    return next(leaves)


# For what a branch or a loop passes on: None holds nothing, and a dict's order does not matter.
def _keys(nest: dict[Any, Any]) -> list[Any]:
    return sorted(nest, key=repr)


def leaves(nest: Any) -> list[Any]:
    if isinstance(nest, dict):
        return leaves([nest[key] for key in _keys(nest)])
    if isinstance(nest, list | tuple):
        return [leaf for item in nest for leaf in leaves(item)]
    return [] if nest is None else [nest]


def refilled(nest: Any, new: Iterator[Any]) -> Any:
    if isinstance(nest, dict):
        filled = {key: refilled(nest[key], new) for key in _keys(nest)}
        return {key: filled[key] for key in nest}
    if isinstance(nest, list | tuple):
        return same_kind(nest, [refilled(item, new) for item in nest])
    return None if nest is None else next(new)


def outline(nest: Any) -> str:
    """The structure alone, in which a list counts as a tuple."""
    if isinstance(nest, dict):
        return f"{{{', '.join(f'{key!r}: {outline(nest[key])}' for key in _keys(nest))}}}"
    if isinstance(nest, list | tuple):
        return f"({', '.join(map(outline, nest))}{',' * (len(nest) == 1)})"
    return "None" if nest is None else "tensor"


def same_kind(nest: Any, items: list[Any]) -> Any:
    return nest._make(items) if hasattr(nest, "_make") else type(nest)(items)
