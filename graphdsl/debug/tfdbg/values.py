"""The value of a published tensor: an array, or a description of one that has no array."""

import math
from typing import Any, TypeAlias

import attrs

from graphdsl.formats.tensorflow_dtypes import BY_NUMBER
from graphdsl.ir.types.dtypes import Array


@attrs.frozen
class OpaqueTensor:
    """Stands for a tensor that TensorFlow published, and that has no elements NumPy can hold.

    It is a variable that has no value yet, and then `is_initialized` is false. Or else its `dtype`
    is one such as "resource", "variant" or "qint8".
    """

    dtype: str
    shape: tuple[int, ...]
    is_initialized: bool = True


Value: TypeAlias = Array | OpaqueTensor


def dtype_name(number: float) -> str | None:
    """The name for one of TensorFlow's DataType numbers, or None if it is no such number."""
    from graphdsl.formats.protos import DataType  # only now, since it needs an extra

    if number in BY_NUMBER:
        return BY_NUMBER[int(number)].name
    is_known = number != 0 and number in DataType.values()
    return DataType.Name(int(number)).removeprefix("DT_").lower() if is_known else None


def value_of(tensor: Any) -> Value:
    """The value in an event's TensorProto. Raises ValueError if it is bad."""
    from graphdsl.formats import protos

    shape = tuple(dim.size for dim in tensor.tensor_shape.dim)
    if not tensor.dtype or min(shape, default=0) < 0:
        raise ValueError("it has no dtype, or no shape")
    # A later TensorFlow may have more dtypes than the installed messages name.
    name = dtype_name(tensor.dtype) or f"dtype{tensor.dtype}"
    if math.prod(shape) and not tensor.tensor_content and not tensor.string_val:
        return OpaqueTensor(name, shape, is_initialized=False)
    return protos.array_of(tensor) if tensor.dtype in BY_NUMBER else OpaqueTensor(name, shape)
