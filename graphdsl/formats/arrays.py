"""Makes an array from the elements and the type that a file gives for it."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphdsl.ir.types import conversion, dtypes
from graphdsl.ir.types.dtypes import Array, DType
from graphdsl.ir.types.sizes.dims import Size


def typed(value: Any, dtype: DType | None, shape: Sequence[Size | None] | None) -> Array:
    """Returns `value` as an array of this dtype and shape, or raises ValueError.

    A single element is broadcast to the whole shape, and takes no memory for it.
    """
    if value is ...:
        raise ValueError("str(graph) leaves out large constants; gd.dumps and gd.save keep them")
    if dtype is not None and dtype not in dtypes.DATA:
        raise ValueError(f"a constant is {dtypes.DATA.description}, not {dtype}")
    known = [size for size in shape or () if isinstance(size, int) and size >= 0]
    is_static = shape is not None and len(known) == len(shape)
    if shape is not None and len(known) + shape.count(None) < len(shape):
        raise ValueError("a constant's sizes are integers from 0 up; to fill a shape, use Full")
    if isinstance(value, bytes) and dtype is not None and dtype is not dtypes.string:
        array = _from_bytes(value, dtype, known if is_static else None)
    else:
        array = value if isinstance(value, np.ndarray) else _from_nested(value, dtype)
    if dtype is not None and array.dtype != dtype.dtype:
        raise ValueError(f"it is {array.dtype}, not {dtype}")
    if is_static and array.shape != shape:
        if array.ndim and (array.size or math.prod(known)):
            raise ValueError(f"its shape is {list(array.shape)}, not {known}")
        try:
            return array.reshape(known) if array.ndim else np.broadcast_to(array, known)
        except ValueError:
            raise ValueError(f"{dtype}{known} is too large to address") from None
    return array


def _from_bytes(data: bytes, dtype: DType, shape: Sequence[int] | None) -> Array:
    width = dtype.bits // 8
    if shape is None or len(data) not in (width, width * math.prod(shape)):
        raise ValueError(f"{len(data)} bytes are not one element, nor all those of its type")
    if dtype is dtypes.bool_ and data.strip(b"\0\1"):
        raise ValueError("the byte of a bool is 0 or 1")
    return np.frombuffer(data, dtype.dtype).reshape(() if len(data) == width else shape)


def _from_nested(value: Any, dtype: DType | None) -> Array:
    shape, items = [], [value]
    while items and isinstance(items[0], tuple):
        shape.append(len(items[0]))
        if any(not isinstance(row, tuple) or len(row) != shape[-1] for row in items):
            raise ValueError("its rows differ in length")
        items = [item for row in items for item in row]
    kinds = set(map(type, items))
    if not (kinds <= {str, bytes} or kinds <= {bool, int, float, complex}):
        raise ValueError("its elements must be all numbers, all bools or all strings")
    flat = np.array(items, object) if kinds & {str, bytes} else items
    return conversion.to_array(flat, dtype, exact_across_kinds=True).reshape(shape)
