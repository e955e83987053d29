"""Places and elements as bytes: JSON for their structure, and then the arrays' contents."""

import json
from typing import Any

import numpy as np

from graphdsl.data.elements import Block
from graphdsl.data.recipes import Place
from graphdsl.ir.types import dtypes

_HEADER = 8  # bytes, for the length of the JSON


def packed(nest: Any) -> bytes:
    """The bytes of numbers, strings, arrays, blocks and places in tuples and lists."""
    contents: list[bytes] = []

    def plain(x: Any) -> Any:
        if isinstance(x, np.ndarray):
            parts = list(x.flat) if x.dtype.hasobject else [x.tobytes()]
            contents.extend(parts)
            return {dtypes.as_dtype(x.dtype).name: [x.shape, list(map(len, parts))]}
        if isinstance(x, Place):
            return {"place": [plain(x.own), plain(x.sources)]}
        if isinstance(x, Block):
            return {"block": plain(x.columns)}
        return list(map(plain, x)) if isinstance(x, tuple | list) else x

    outline = json.dumps(plain(nest), separators=(",", ":")).encode()
    return b"".join([len(outline).to_bytes(_HEADER, "little"), outline, *contents])


def unpacked(data: bytes) -> Any:
    """The inverse of `packed`, with tuples for lists. The caller has checked that it is whole."""
    position = _HEADER + int.from_bytes(data[:_HEADER], "little")
    outline, view = json.loads(data[_HEADER:position]), memoryview(data)

    def taken(length: int) -> memoryview:
        nonlocal position
        position += length
        return view[position - length : position]

    def value(x: Any) -> Any:
        if not isinstance(x, dict):
            return tuple(map(value, x)) if isinstance(x, list) else x
        ((kind, parts),) = x.items()
        if kind == "place":
            return Place(*value(parts))
        if kind == "block":
            return Block(value(parts))
        (shape, lengths), dtype = parts, dtypes.as_dtype(kind)
        if dtype is dtypes.string:
            return np.array([bytes(taken(n)) for n in lengths], object).reshape(shape)
        return np.frombuffer(taken(*lengths), dtype.dtype).reshape(shape)

    return value(outline)
