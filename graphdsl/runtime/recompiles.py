"""Warns, once, when a session compiles the same ops for shape after shape."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeAlias
from weakref import WeakKeyDictionary

from graphdsl.ir.locations import caller
from graphdsl.ir.nodes import Output, label
from graphdsl.ir.types.shapes import TensorType
from graphdsl.ir.types.sizes.dims import name_of
from graphdsl.runtime.partition import Segment

_MANY = 20

_Types: TypeAlias = Mapping[Output, TensorType]


class Recompiles:
    """Notes the shapes that each segment has been compiled for."""

    def __init__(self) -> None:
        self._seen: WeakKeyDictionary[Segment, list[tuple[object, _Types]]] = WeakKeyDictionary()
        self._has_warned = False

    def note(
        self, segment: Segment, types: _Types, obstacle: Callable[[], str], key: object = None
    ) -> None:
        """`obstacle` says why the segment is not padded. Shapes with one `key` count once."""
        key, seen = types if key is None else key, self._seen.setdefault(segment, [])
        if self._has_warned or any(key == each for each, _ in seen):
            return
        seen.append((key, types))
        if len(seen) >= _MANY:
            self._has_warned, location = True, caller()
            text = (
                f"this session has compiled the same ops for {len(seen)} shapes: "
                f"{'; '.join(dict(_varying([each for _, each in seen])).values())}. "
                f"It is not padded, since {obstacle()}. "
                "Pad the data to a few sizes, or use backend='numpy', which compiles nothing"
            )
            warnings.warn_explicit(text, UserWarning, location.file, location.line)


def _varying(seen: Sequence[_Types]) -> Iterator[tuple[object, str]]:
    """Each size that has had several values, with a description. Later inputs come first."""
    for x in reversed(list(seen[0])):
        shapes = [types[x].shape for types in seen]
        if len(set(map(len, shapes))) > 1:
            yield x, f"the rank of {label(x)!r} varies"
            continue
        for axis, sizes in enumerate(zip(*shapes, strict=True)):
            place, size = f"axis {axis} of {label(x)!r}", x.shape[axis] if x.rank else (x, axis)
            if x.rank and not (name_of(x.shape[axis]) or "").startswith("?"):
                place = f"{size} ({place})"
            if min(sizes) != max(sizes):
                yield size, f"{place} varies from {min(sizes)} to {max(sizes)}"
