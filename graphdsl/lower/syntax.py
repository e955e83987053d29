"""How MLIR spells types, constants and strings."""

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np

from graphdsl.ir.locations import Location
from graphdsl.ir.mesh import Mesh, Sharding, axes_in
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.dtypes import Array, DType
from graphdsl.ir.types.shapes import TensorType
from graphdsl.lower.bounds import capacity

_PREFIXES = {"int": "i", "uint": "ui", "float": "f"}
_SPECIAL = {dtypes.bool_: "i1", dtypes.bfloat16: "bf16"}

OMITTED = "dense_resource<__elided__>"
"""How MLIR writes a constant whose elements are left out."""

TOKEN = TensorType(dtypes.variant, [1])
"""Stands for StableHLO's token. No tensor in a module is a variant."""


@functools.lru_cache(maxsize=4096)
def tensor(type_: TensorType) -> str:
    if type_ is TOKEN:
        return "!stablehlo.token"
    sizes = "".join("?x" if n is None else f"{n}x" for n in map(capacity, type_.shape))
    return f"tensor<{sizes}{element_type(type_.dtype)}>"


def element_type(dtype: DType) -> str:
    if dtype in dtypes.COMPLEX:
        return f"complex<{element_type(dtypes.real_of(dtype))}>"
    return _SPECIAL.get(dtype) or f"{_PREFIXES[dtype.kind]}{dtype.bits}"


def integers(values: Iterable[object]) -> str:
    return f"[{', '.join(map(str, values))}]"


def array(values: Iterable[object]) -> str:
    items = ", ".join(map(str, values))
    return f"array<i64: {items}>" if items else "array<i64>"


def dense(value: Array, dtype: DType) -> str:
    """The exact `dense<...>` attribute for a constant. A single element is written as a splat."""
    if value.size == 0:
        return "dense<>"
    if value.size == 1:
        return f"dense<{element(value.tobytes(), dtype)}>"
    if dtype is dtypes.bool_:  # releases of MLIR differ on how these are packed in hexadecimal
        return f"dense<{str(value.tolist()).lower()}>"
    return f'dense<"0x{value.tobytes().hex().upper()}">'


@functools.lru_cache(maxsize=4096)
def element(content: bytes, dtype: DType) -> str:
    if dtype in dtypes.COMPLEX:
        half, part = len(content) // 2, dtypes.real_of(dtype)
        return f"({element(content[:half], part)},{element(content[half:], part)})"
    value = np.frombuffer(content, dtype.dtype).reshape(())
    if dtype.kind != "float":
        return str(value.item()).lower()
    if not np.isfinite(value):
        return f"0x{int(value.view(f'u{dtype.bits // 8}')):0{dtype.bits // 4}X}"
    wide: Any = value.astype(np.float64 if dtype.bits == 64 else np.float32)[()]
    return np.format_float_scientific(wide, unique=True, trim="0")


def string(text: str | bytes) -> str:
    """A quoted string. Anything that could end it, or is not ASCII, goes in as bytes."""
    content = text.encode(errors="backslashreplace") if isinstance(text, str) else text
    plain = (chr(c) if 32 <= c < 127 and c not in b'"\\' else f"\\{c:02X}" for c in content)
    return f'"{"".join(plain)}"'


def sharding(mesh: Mesh, splits: Sharding, rank: int) -> str:
    axes = ", ".join(f'"{name}"={size}' for name, size in mesh.axes.items())
    padded = (*splits, *[None] * (rank - len(splits)))
    entries = ("{" + ", ".join(f'"{name}"' for name in axes_in(split)) + "}" for split in padded)
    return f"<mesh<[{axes}]>, [{', '.join(entries)}]>"


def location(location: Location) -> str:
    return f"loc({string(location.file)}:{location.line}:{location.column})"
