"""TensorFlow's messages, as tensorboard declares them, and arrays in and out of a TensorProto."""

import math
from typing import Any

import numpy as np

from graphdsl import extras
from graphdsl.formats.tensorflow_dtypes import BY_NUMBER, NUMBERS
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.dtypes import Array, DType

with extras.importing("tf", "a format of TensorFlow's"):
    from google.protobuf.message import DecodeError
    from tensorboard.compat.proto.attr_value_pb2 import AttrValue
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.compat.proto.graph_pb2 import GraphDef
    from tensorboard.compat.proto.types_pb2 import DataType

__all__ = ["AttrValue", "DataType", "DecodeError", "Event", "GraphDef"]

_REFERENCE = 100  # added to the number of a dtype, for a variable of it
_MOST_REPEATED = 2**24
_LISTS: dict[DType, tuple[str, Any]] = {
    dtypes.float32: ("float_val", np.float32),
    dtypes.float64: ("double_val", np.float64),
    dtypes.float16: ("half_val", np.int64),
    dtypes.bfloat16: ("half_val", np.int64),
    dtypes.int64: ("int64_val", np.int64),
    dtypes.uint32: ("uint32_val", np.uint32),
    dtypes.uint64: ("uint64_val", np.uint64),
    dtypes.bool_: ("bool_val", np.bool_),
    dtypes.string: ("string_val", object),
}


def declare(tensor: Any, array: Array) -> None:
    """Gives a TensorProto the array's dtype and shape."""
    tensor.dtype = NUMBERS[dtypes.as_dtype(array.dtype).name]
    tensor.tensor_shape.SetInParent()
    for size in array.shape:
        tensor.tensor_shape.dim.add(size=size)


def dtype_of(number: int) -> DType:
    """The dtype for a DataType number in a graph. Raises ValueError if it cannot be imported."""
    # The converters leave out the conjugates that some of TensorFlow's ops take.
    if (dtype := _any_dtype_of(number)) in dtypes.COMPLEX:
        raise ValueError(f"the importer has no dtype for TensorFlow's {DataType.Name(number)}")
    return dtype


def _any_dtype_of(number: int) -> DType:
    if (dtype := BY_NUMBER.get(number % _REFERENCE)) is None:
        name = DataType.Name(number) if number in DataType.values() else number
        raise ValueError(f"graphdsl has no dtype for TensorFlow's {name}")
    return dtype


def shape_of(shape: Any) -> tuple[int | None, ...] | None:
    return None if shape.unknown_rank else tuple(d.size if d.size >= 0 else None for d in shape.dim)


def array_of(tensor: Any) -> Array:
    """The array in a TensorProto that spells out every element. Raises ValueError if it is bad."""
    return _whole(tensor, _any_dtype_of(tensor.dtype), tensor.tensor_content).copy()


def constant_of(tensor: Any) -> Array:
    """The array in a graph's TensorProto. Raises ValueError if it is bad.

    In a graph, the elements may also be a list whose last item stands for all that follow.
    """
    dtype, shape = dtype_of(tensor.dtype), [dim.size for dim in tensor.tensor_shape.dim]
    if content := tensor.tensor_content:
        return _whole(tensor, dtype, content)
    field, stored_as = _LISTS.get(dtype, ("int_val", np.int64))
    listed, size = np.array(list(getattr(tensor, field)), stored_as), math.prod(shape)
    if len(listed) > size or min(shape, default=0) < 0:
        raise _misfit(dtype, shape)
    listed = listed.astype(np.uint16).view(dtype.dtype) if dtype in dtypes.HALF else listed
    listed = (
        listed.astype(dtype.dtype)
        if len(listed)
        else np.array([b"" if dtype.dtype.hasobject else 0], dtype.dtype)
    )
    if len(listed) == 1:
        return np.broadcast_to(listed[0, ...], shape)
    if size - len(listed) > _MOST_REPEATED:
        raise ValueError(f"it repeats its last element more than {_MOST_REPEATED:,} times")
    return np.pad(listed, (0, size - len(listed)), "edge").reshape(shape)


def _whole(tensor: Any, dtype: DType, content: bytes) -> Array:
    shape = [dim.size for dim in tensor.tensor_shape.dim]
    held = tensor.string_val if dtype is dtypes.string else content
    size = math.prod(shape) * (1 if dtype is dtypes.string else dtype.bits // 8)
    if len(held) != size or min(shape, default=0) < 0:
        raise _misfit(dtype, shape)
    if dtype is dtypes.string:
        return np.array(list(held), object).reshape(shape)
    if dtype is dtypes.bool_:
        return np.asarray(np.frombuffer(held, np.uint8).reshape(shape) != 0)
    return np.ndarray(shape, dtype.dtype, held)


def _misfit(dtype: DType, shape: list[int]) -> ValueError:
    return ValueError(f"it does not hold the elements of a {dtype}{shape}")
