"""How the text form spells numbers, strings and arrays, so that every bit comes back."""

import base64
import json
import math
import re
from typing import Any

import numpy as np

from graphdsl.ir.types import conversion
from graphdsl.ir.types.dtypes import INEXACT, Array, as_dtype

FRACTION = (
    r"-?(?:(?:[0-9]++\.[0-9]*+|\.[0-9]++)(?:[eE][+-]?[0-9]++)?|[0-9]++[eE][+-]?[0-9]++|nan|inf)"
)
NUMBER = re.compile(rf"{FRACTION}|-?[0-9]++")
COMPLEX = rf"(?P<real>{NUMBER.pattern})(?P<imag>[+-](?!-)(?:{NUMBER.pattern}))j"
"""A complex number has both its parts and no spaces, as in `0.0-2.5j`."""

_MOST_SPELLED_OUT = 256  # elements; more are written as bytes
_MOST_REPEATED = 8  # equal elements; more are written as one


def scalar(value: Any) -> str:
    """A number, bool or string as text. Bytes that are not UTF-8 are written in base64."""
    if isinstance(value, bytes):
        try:
            value = value.decode()
        except UnicodeDecodeError:
            return encoded(value)
    if isinstance(value, str):
        return json.dumps(value, ensure_ascii=not value.isprintable())
    if isinstance(value, bool | np.bool_):
        return str(bool(value))
    if isinstance(value, int | np.integer):
        return str(int(value))
    if isinstance(value, complex | np.complexfloating):
        imag = scalar(value.imag)
        return f"{scalar(value.real)}{'' if imag.startswith('-') else '+'}{imag}j"
    return "-nan" if value != value and math.copysign(1, value) < 0 else repr(float(value))


def encoded(data: bytes) -> str:
    return f'base64"{base64.b64encode(data).decode()}"'


def array(elements: Array) -> str:
    """An array's elements as text, for a reader that knows their dtype and shape."""
    if elements.size == 0:
        return "[]"
    held = conversion.uniform(elements) if elements.size > _MOST_REPEATED else elements
    if held.dtype.hasobject:
        return _nested(held.tolist())
    if held.size <= _MOST_SPELLED_OUT:
        if as_dtype(held.dtype) not in INEXACT:
            return _nested(held.tolist())
        # The fewest digits that name each float. A NaN's payload is among what they can miss.
        short = np.array([_shortest(item) for item in held.flat]).reshape(held.shape)
        with np.errstate(all="ignore"):
            if short.astype(held.dtype).tobytes() == held.tobytes():
                return _nested(short.tolist())
    return encoded(held.tobytes())


def _shortest(item: Any) -> Any:
    if isinstance(item, np.complexfloating):
        return complex(_shortest(item.real), _shortest(item.imag))
    return math.copysign(math.nan, item) if item != item else float(str(item))


def _nested(item: Any) -> str:
    return f"[{', '.join(map(_nested, item))}]" if isinstance(item, list) else scalar(item)
