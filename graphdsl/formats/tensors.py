"""Named arrays in a safetensors file, whose metadata says what they are and in which version."""

import contextlib
import json
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path

import attrs
import numpy as np

from graphdsl.formats import disk
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.conversion import as_parts, from_parts
from graphdsl.ir.types.dtypes import Array

_CODES = {"BOOL", "BF16", "F16", "F32", "F64", *(f"{s}{n}" for s in "IU" for n in (8, 16, 32, 64))}
_COMPLEX = "graphdsl.complex"
"""The key in the metadata that lists the complex arrays, if there are any.

The format has no complex128, so each is stored as floats, with a last axis for its two parts.
"""


@attrs.frozen
class Stored:
    """An open file. `read` raises LookupError, with a message, for a name that it cannot give."""

    path: Path
    names: Collection[str]
    metadata: Mapping[str, str]
    read: Callable[[str], Array]


def write(path: Path, arrays: Mapping[str, Array], metadata: dict[str, str]) -> None:
    import safetensors.numpy

    # The library writes an array's memory as it lies, whatever its strides.
    packed = {name: np.asarray(as_parts(array), order="C") for name, array in arrays.items()}
    if paired := [name for name, array in arrays.items() if array.dtype.kind == "c"]:
        metadata = {**metadata, _COMPLEX: json.dumps(paired)}
    with disk.replacing(path) as draft:
        try:
            safetensors.numpy.save_file(packed, draft, metadata)
        except safetensors.SafetensorError as error:
            raise OSError(str(error)) from None


def _complex_names(path: Path, metadata: Mapping[str, str]) -> set[str]:
    with contextlib.suppress(ValueError, RecursionError):
        names = json.loads(metadata.get(_COMPLEX, "[]"))
        if isinstance(names, list) and all(isinstance(name, str) for name in names):
            return set(names)
    raise disk.unreadable(path, "its list of complex tensors is damaged")


def _joined(name: str, parts: Array) -> Array:
    if parts.dtype not in (np.float32, np.float64) or parts.shape[-1:] != (2,):
        raise LookupError(f"the complex tensor {name!r} is not stored as pairs of floats")
    return from_parts(parts, dtypes.complex_of(dtypes.as_dtype(parts.dtype)))


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Stored]:
    import safetensors

    with disk.reading(path):
        path.open("rb").close()  # for the system's own words on why it cannot be read
        try:
            with safetensors.safe_open(path, "np") as file:
                names, metadata = set(file.keys()), file.metadata() or {}
                paired = _complex_names(path, metadata)

                def read(name: str) -> Array:
                    if name not in names:
                        raise LookupError(f"the file holds no tensor called {name!r}")
                    if (code := file.get_slice(name).get_dtype()) not in _CODES:
                        raise LookupError(f"the tensor {name!r} is {code}, which is not supported")
                    if code == "BF16":
                        _ = dtypes.bfloat16.dtype  # NumPy knows it only once it has been loaded
                    try:
                        array: Array = file.get_tensor(name)
                    except ValueError as error:
                        raise LookupError(f"the tensor {name!r} cannot be read: {error}") from None
                    if name in paired:
                        return _joined(name, array)
                    return array.view(np.uint8) != 0 if code == "BOOL" else array

                yield Stored(path, dict.fromkeys(sorted(names)).keys(), metadata, read)
        except safetensors.SafetensorError as error:
            reason = f"it is cut short or damaged, or is not a safetensors file ({error})"
            raise disk.unreadable(path, reason) from None
