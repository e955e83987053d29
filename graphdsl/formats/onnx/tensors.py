"""ONNX's dtypes and stored tensors, those in files of their own included."""

import math
import os
from pathlib import Path
from typing import Any

import numpy as np

from graphdsl.formats.importer.definitions import MalformedError
from graphdsl.formats.onnx.package import onnx
from graphdsl.formats.onnx.parser import LFS_HINT, LFS_POINTER, Model
from graphdsl.formats.onnx.weights import TAKEN
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.dtypes import Array, DType

_RENAMED = {"FLOAT": "float32", "DOUBLE": "float64"}
_BY_NAME = {str(dtype): dtype for dtype in dtypes.DATA.members if dtype not in dtypes.COMPLEX}
_NAMES = {number: name for name, number in onnx.TensorProto.DataType.items()}
_DTYPES = {
    number: _BY_NAME[own]
    for number, name in _NAMES.items()
    if (own := _RENAMED.get(name, name.lower())) in _BY_NAME
}
NUMBERS = {dtype: number for number, dtype in _DTYPES.items()}


def dtype_of(number: int) -> DType:
    """Raises ValueError if graphdsl has no such dtype."""
    if number not in _DTYPES:
        raise ValueError(f"the dtype {_NAMES.get(number, number)} is not supported")
    return _DTYPES[number]


def array_of(tensor: Any, model: Model) -> Array:
    """The elements of a TensorProto. Raises ValueError, with the cause, if they cannot be had."""
    dtype, shape = dtype_of(tensor.data_type), tuple(tensor.dims)
    if min(shape, default=0) < 0:
        raise ValueError(f"its shape {list(shape)} has a negative size")
    count = math.prod(shape)
    if dtype is dtypes.string:
        return _checked(np.array(list(tensor.string_data), object), shape)
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        try:
            data = _external(tensor, model.file, count * dtype.dtype.itemsize)
        except ValueError as error:
            hint = "put the whole data file in the model's folder"
            raise MalformedError(tensor.name, str(error), hint) from None
    elif places := [int(each.value) for each in tensor.external_data if each.key == TAKEN]:
        data = model.weights[places[-1]]
    elif tensor.HasField("raw_data"):
        data = tensor.raw_data
    else:
        try:
            return np.asarray(onnx.numpy_helper.to_array(tensor))
        except ValueError:
            raise ValueError(f"its elements do not make {dtype}{list(shape)}") from None
    if len(data) != count * dtype.dtype.itemsize:
        raise ValueError(f"it has {len(data):,} bytes, which do not make {dtype}{list(shape)}")
    if dtype is dtypes.bool_:
        return np.asarray(np.frombuffer(data, np.uint8).reshape(shape) != 0)
    return np.ndarray(shape, dtype.dtype, data)  # a constant takes it with no copy


def _checked(flat: Array, shape: tuple[int, ...]) -> Array:
    if flat.size != math.prod(shape):
        raise ValueError(
            f"it has {flat.size:,} elements, which do not make the shape {list(shape)}"
        )
    return flat.reshape(shape)


def _external(tensor: Any, model_file: Path, length: int) -> bytes:
    entries = {each.key: each.value for each in tensor.external_data}
    name, offset = entries.get("location", ""), entries.get("offset", "0")
    subject = f"its external data {name!r}"
    # In a cache of downloads, the model and its data are links into one other folder.
    folders = [Path(os.path.realpath(model_file.parent)), Path(os.path.realpath(model_file)).parent]
    file = Path(os.path.realpath(model_file.parent / name))
    is_beside = not Path(name).is_absolute() and ".." not in Path(name).parts
    if not is_beside or not any(map(file.is_relative_to, folders)):
        raise ValueError(f"{subject} is outside the model's folder")
    try:
        if not file.is_file():
            raise ValueError(f"{subject} is missing from the model's folder")
        if entries.get("length", str(length)) != str(length) or not offset.isdecimal():
            raise ValueError(f"{subject} has a length or an offset that does not fit its shape")
        with file.open("rb") as opened:
            if opened.read(len(LFS_POINTER)) == LFS_POINTER:
                raise ValueError(f"{subject} is a Git LFS pointer: {LFS_HINT}")
            if int(offset) + length > file.stat().st_size:
                raise ValueError(f"{subject} is cut short")
            opened.seek(int(offset))
            return opened.read(length)
    except OSError as error:
        raise ValueError(f"{subject} cannot be read: {error.strerror}") from None
