"""TensorFlow's messages, as tensorboard declares them, and arrays in and out of a TensorProto."""

import math
from typing import Any

import numpy as np

from graphdsl import extras
from graphdsl.ir import dtypes
from graphdsl.ir.dtypes import DATA, Array

with extras.importing("tf", "a format of TensorFlow's"):
    from google.protobuf.message import DecodeError
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.compat.proto.graph_pb2 import GraphDef

__all__ = ["DecodeError", "Event", "GraphDef"]

_DTYPES = {dtype.number: dtype for dtype in DATA.members}


def declare(tensor: Any, array: Array) -> None:
    """Gives a TensorProto the array's dtype and shape."""
    tensor.dtype = dtypes.as_dtype(array.dtype).number
    tensor.tensor_shape.SetInParent()
    for size in array.shape:
        tensor.tensor_shape.dim.add(size=size)


def array_of(tensor: Any) -> Array:
    """Raises ValueError, with the cause, for a message that holds no array."""
    shape = [dim.size for dim in tensor.tensor_shape.dim]
    if (dtype := _DTYPES.get(tensor.dtype)) is None:
        raise ValueError(f"graphdsl has no dtype for TensorFlow's number {tensor.dtype}")
    held = tensor.string_val if dtype is dtypes.string else tensor.tensor_content
    size = math.prod(shape) * (1 if dtype is dtypes.string else dtype.bits // 8)
    if len(held) != size or min(shape, default=0) < 0:
        raise ValueError(f"it does not hold the elements of a {dtype}{shape}")
    if dtype is dtypes.string:
        return np.array(list(held), object).reshape(shape)
    return np.frombuffer(held, dtype.dtype).reshape(shape).copy()
