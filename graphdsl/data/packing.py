"""Places and elements as bytes: JSON for their structure, and then the arrays' contents."""

import io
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
    outline = json.dumps(_plain(nest, contents), separators=(",", ":")).encode()
    return b"".join([len(outline).to_bytes(_HEADER, "little"), outline, *contents])


def _plain(x: Any, contents: list[bytes]) -> Any:
    if isinstance(x, np.ndarray):
        parts = list(x.flat) if x.dtype.hasobject else [x.tobytes()]
        contents.extend(parts)
        return {dtypes.as_dtype(x.dtype).name: [x.shape, list(map(len, parts))]}
    if isinstance(x, Place):
        return {"place": _plain([x.own, x.sources], contents)}
    if isinstance(x, Block):
        return {"block": _plain(x.columns, contents)}
    return [_plain(each, contents) for each in x] if isinstance(x, tuple | list) else x


def unpacked(data: bytes) -> Any:
    """The inverse of `packed`, with tuples for lists. The caller has checked that it is whole."""
    stream = io.BytesIO(data)
    outline = stream.read(int.from_bytes(stream.read(_HEADER), "little"))
    return _value(json.loads(outline), stream)


def _value(x: Any, contents: io.BytesIO) -> Any:
    if not isinstance(x, dict):
        return tuple(_value(each, contents) for each in x) if isinstance(x, list) else x
    ((kind, parts),) = x.items()
    if kind == "place":
        return Place(*_value(parts, contents))
    if kind == "block":
        return Block(_value(parts, contents), copies_rows=True)
    (shape, lengths), dtype = parts, dtypes.as_dtype(kind)
    if dtype is dtypes.string:
        return np.array(list(map(contents.read, lengths)), object).reshape(shape)
    return np.frombuffer(contents.read(*lengths), dtype.dtype).reshape(shape)
