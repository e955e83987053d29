"""How the Python values that a user's rule gives as attributes are spelled in MLIR."""

import re
from collections.abc import Mapping

import attrs
import numpy as np

from graphdsl.ir.types import dtypes
from graphdsl.ir.types.shapes import TensorType
from graphdsl.lower import syntax

_STRING = re.compile(r'"(?:[^"\\]|\\.)*"')
_CLOSING = {"(": ")", "[": "]", "{": "}", "<": ">"}


@attrs.frozen
class Verbatim:
    """One attribute in MLIR's own syntax."""

    text: str


def verbatim(text: str) -> Verbatim:
    """`text` on one line. It is refused if it could reach beyond its own attribute."""
    if not isinstance(text, str):
        raise TypeError(f"verbatim takes a str, not {text!r}")
    line = re.sub(r"\s*\n\s*", " ", text.strip())
    if not (line and line.isprintable() and _is_one_item(_STRING.sub("", line))):
        raise ValueError(f"{text!r} is not one attribute with balanced brackets and quotes")
    return Verbatim(line)


def _is_one_item(bare: str) -> bool:
    expected: list[str] = []
    for mark in bare.replace("->", ""):
        if mark in _CLOSING:
            expected.append(_CLOSING[mark])
        elif mark in _CLOSING.values():
            if not expected or expected.pop() != mark:
                return False
        elif mark in '"/' or (mark == "," and not expected):  # a slash would start a comment
            return False
    return not expected


def entries(named: Mapping[str, object]) -> str:
    """The inside of a dictionary of attributes."""
    if not isinstance(named, Mapping) or not all(isinstance(name, str) for name in named):
        raise TypeError(f"attributes are a dict from names to values, not {named!r}")
    return ", ".join(f"{syntax.string(name)} = {_spelled(x)}" for name, x in named.items())


def _spelled(value: object) -> str:
    if isinstance(value, Verbatim):
        return value.text
    if isinstance(value, str | bytes):
        return syntax.string(value)
    if isinstance(value, Mapping):
        return f"{{{entries(value)}}}"
    if isinstance(value, list | tuple):
        return _listed(list(value))
    if isinstance(value, bool | np.bool_):
        return str(value).lower()
    if isinstance(value, int | float | np.generic | np.ndarray):
        return _numbers(value)
    raise TypeError(f"an attribute cannot be {value!r}")


def _listed(items: list[object]) -> str:
    if items and all(isinstance(item, bool | np.bool_) for item in items):
        return f"array<i1: {', '.join(map(_spelled, items))}>"
    if all(isinstance(item, int | np.integer) for item in items):
        return syntax.array(items)
    return f"[{', '.join(map(_spelled, items))}]"


def _numbers(value: object) -> str:
    array = np.asarray(value, np.int64 if isinstance(value, int) else None)
    dtype = dtypes.as_dtype(array.dtype.newbyteorder("="))
    allowed = dtypes.NUMERIC_OR_BOOL if isinstance(value, np.ndarray) else dtypes.NUMBER_OR_BOOL
    if dtype not in allowed:
        form = "an array" if isinstance(value, np.ndarray) else "a scalar"
        raise TypeError(f"an attribute cannot be {form} of {dtype}")
    array = array.astype(dtype.dtype)
    if isinstance(value, np.ndarray):
        return f"{syntax.dense(array, dtype)} : {syntax.tensor(TensorType(dtype, array.shape))}"
    return f"{syntax.element(array.tobytes(), dtype)} : {syntax.element_type(dtype)}"
