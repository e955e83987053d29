"""Matches what the user gives for each tensor of an element to the structure of the elements."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from graphdsl._util import trees
from graphdsl.data.elements import Component
from graphdsl.ir.types import dtypes


def leaves_like(structure: Any, value: Any) -> list[Any]:
    """The part of `value` at each leaf of `structure`, in the order of the elements' tensors.

    A dict may have further keys. It raises ValueError, with the end of a sentence, on a mismatch.
    """
    if isinstance(structure, dict):
        keys = sorted(structure, key=repr)
        if not isinstance(value, Mapping):
            raise ValueError(f"has a {type(value).__name__}, where a dict with {keys} is needed")
        if absent := [key for key in keys if key not in value]:
            raise ValueError(f"has no key {absent[0]!r}")
        return [leaf for key in keys for leaf in leaves_like(structure[key], value[key])]
    if isinstance(structure, tuple | list):
        if not isinstance(value, tuple | list) or len(value) != len(structure):
            found = len(value) if isinstance(value, tuple | list) else f"a {type(value).__name__}"
            raise ValueError(f"has {found}, where a tuple of {len(structure)} is needed")
        return [leaf for pair in zip(structure, value, strict=True) for leaf in leaves_like(*pair)]
    return [] if structure is None else [value]


def matched(structure: Any, value: Any, name: str) -> list[Any]:
    """The same, with an error that names the argument."""
    try:
        return leaves_like(structure, value)
    except ValueError as error:
        raise ValueError(f"{name} {error}, to nest as {trees.outline(structure)}") from None


def padded_shapes(
    structure: Any, components: Sequence[Component], given: Any
) -> list[tuple[int | None, ...]]:
    if given is None:
        if any(shape is None for _, shape in components):
            raise ValueError("padded_shapes is needed, since the rank of an element is unknown")
        return [(None,) * len(shape or ()) for _, shape in components]
    found = []
    for each in matched(structure, given, "padded_shapes"):
        sizes = list(each) if isinstance(each, tuple | list) else [each]
        if not all(n is None or (isinstance(n, int | np.integer) and n >= -1) for n in sizes):
            raise ValueError(f"a padded shape has integers, and None or -1, not {each!r}")
        found.append(tuple(None if n is None or n < 0 else int(n) for n in sizes))
    return found


def padding_values(structure: Any, components: Sequence[Component], given: Any) -> list[Any]:
    is_nest = isinstance(given, tuple | list | dict)
    values = matched(structure, given, "padding_values") if is_nest else [given] * len(components)
    return [
        ("" if dtype is dtypes.string else np.zeros((), dtype.dtype)) if value is None else value
        for value, (dtype, _) in zip(values, components, strict=True)
    ]
