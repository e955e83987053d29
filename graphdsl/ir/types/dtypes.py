"""Element types, the families that ops accept, and how two of them promote."""

import functools
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import DTypeLike as NumpyDTypeLike

Kind: TypeAlias = Literal["bool", "int", "uint", "float", "complex", "string", "opaque"]
Array: TypeAlias = np.ndarray[Any, Any]

_by_name: dict[str, "DType"] = {}


class DType:
    """An element type. It equals the NumPy dtype of the same name, and NumPy accepts it as one.

    >>> gd.float32 == np.float32, np.zeros(2, gd.int8).dtype
    (True, dtype('int8'))
    """

    def __init__(
        self, name: str, kind: Kind, bits: int = 64, referent: "DType | None" = None
    ) -> None:
        self.name, self.kind, self.bits = name, kind, bits
        self.referent = referent
        """For a variable's handle, the dtype of the variable."""
        self.is_opaque = kind == "opaque"
        """Whether it is a handle to something, such as a variable or an iterator, and no data."""
        self.fits_device = referent is not None or kind not in ("string", "opaque")
        self.is_differentiable = (referent or self).kind in ("float", "complex")
        """Whether a tensor of it, or the variable behind a handle, can have a gradient."""
        self.needs_x64: bool = (
            referent.needs_x64 if referent else bits == (128 if kind == "complex" else 64)
        )
        """Whether JAX would narrow it, unless its 64-bit types are turned on."""
        _by_name[name] = self

    @functools.cached_property
    def dtype(self) -> np.dtype[Any]:
        """The NumPy dtype, under the name by which NumPy looks for it."""
        if self is bfloat16:
            import ml_dtypes  # it can take longer to import than all the rest

            storage: type[np.generic] = ml_dtypes.bfloat16
            return np.dtype(storage)
        return np.dtype(object if self.kind in ("string", "opaque") else self.name)

    def __eq__(self, other: object) -> bool:
        return self is other or (not isinstance(other, DType) and self is _find(other))

    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self.name,)


def _unpickled(name: str) -> DType:
    return _by_name[name]


DTypeLike: TypeAlias = DType | NumpyDTypeLike

bool_ = DType("bool", "bool", 8)
int8, int16, int32, int64 = (DType(f"int{bits}", "int", bits) for bits in (8, 16, 32, 64))
uint8, uint16, uint32, uint64 = (DType(f"uint{bits}", "uint", bits) for bits in (8, 16, 32, 64))
float16, float32, float64 = (DType(f"float{bits}", "float", bits) for bits in (16, 32, 64))
bfloat16 = DType("bfloat16", "float", 16)
complex64, complex128 = (DType(f"complex{bits}", "complex", bits) for bits in (64, 128))
string = DType("string", "string")
resource, variant = DType("resource", "opaque"), DType("variant", "opaque")

UNKNOWN = DType("?", "opaque")
"""Stands in, during validation only, for the dtype of a faulty op's result."""


class Family:
    """The dtypes that an op accepts, and what its errors call them."""

    def __init__(self, description: str, *members: DType) -> None:
        self.description, self.members = description, members
        self._lookup = frozenset(members)

    def __contains__(self, dtype: DType) -> bool:
        return dtype in self._lookup


BOOL = Family("bool", bool_)
INTEGER = Family("an integer", int32, int64, int8, int16, uint8, uint16, uint32, uint64)
FLOAT = Family("a float", float32, float64, float16, bfloat16)
HALF = Family("a 16-bit float", float16, bfloat16)
COMPLEX = Family("a complex number", complex64, complex128)
INEXACT = Family("a float or complex number", *FLOAT.members, *COMPLEX.members)
NUMBER = Family("a real number", *FLOAT.members, *INTEGER.members)
"""The numbers that have an order. NUMERIC has the complex ones too."""
NUMERIC = Family("a number", *NUMBER.members, *COMPLEX.members)
BITS = Family("an integer or bool", *INTEGER.members, bool_)
NUMBER_OR_BOOL = Family("a real number or bool", *NUMBER.members, bool_)
NUMERIC_OR_BOOL = Family("a number or bool", *NUMBER_OR_BOOL.members, *COMPLEX.members)
"""All that a device can hold."""
DATA = Family("a number, bool or string", *NUMERIC_OR_BOOL.members, string)

REFERENCES = {
    each: DType(f"{each}_ref", "opaque", each.bits, each) for each in NUMERIC_OR_BOOL.members
}

_PYTHON_TYPES = {
    bool: bool_,
    int: int32,
    float: float32,
    complex: complex64,
    str: string,
    bytes: string,
}


def _find(value: Any) -> DType | None:
    if isinstance(value, type) and value in _PYTHON_TYPES:
        return _PYTHON_TYPES[value]
    if isinstance(value, str) and value in _by_name:
        return None if value == UNKNOWN.name else _by_name[value]
    try:
        dtype = None if value is None else np.dtype(value)
    except (TypeError, ValueError, SyntaxError):
        return None
    return None if dtype is None else _of_numpy(dtype)


@functools.lru_cache(maxsize=64)  # NumPy works out a dtype's name each time it is asked
def _of_numpy(dtype: np.dtype[Any]) -> DType | None:
    return string if dtype.kind in "OSUT" else _by_name.get(dtype.name)


def as_dtype(value: DTypeLike) -> DType:
    """Reads a DType, a NumPy dtype, or the name of either."""
    dtype = value if isinstance(value, DType) else _find(value)
    if dtype is None:
        names = ", ".join(each.name for each in DATA.members)
        raise TypeError(f"{value!r} is not a dtype of graphdsl, which has {names}")
    return dtype


def limits(dtype: DType) -> tuple[Any, Any]:
    """The lowest and the highest value of a real number or bool, infinities included."""
    if dtype in INTEGER:
        info = np.iinfo(dtype.dtype)
        return int(info.min), int(info.max)
    return (False, True) if dtype is bool_ else (-np.inf, np.inf)


def at_least_32_bits(dtype: DType) -> DType:
    """The dtype in which floats of this one are summed. Any other stays as it is."""
    return float32 if dtype in HALF else dtype


def real_of(dtype: DType) -> DType:
    """The dtype of the two parts of a complex dtype. Any other stays as it is."""
    return float32 if dtype is complex64 else float64 if dtype is complex128 else dtype


def complex_of(dtype: DType) -> DType:
    """The narrowest complex dtype that holds a float dtype. Any other stays as it is."""
    return complex128 if dtype is float64 else complex64 if dtype in FLOAT else dtype


def at_64_bits(dtype: DType) -> DType:
    """float64 for a float dtype, and complex128 for a complex one. Any other stays as it is."""
    return float64 if dtype in FLOAT else complex128 if dtype in COMPLEX else dtype


def promote(a: DType, b: DType) -> DType | None:
    """The array API standard's common type, or None where it defines none."""
    if a is b:
        return a
    if a.kind == b.kind == "float":
        return float32 if a.bits == b.bits else max(a, b, key=lambda dtype: dtype.bits)
    if a in INEXACT and b in INEXACT:
        return max(complex_of(a), complex_of(b), key=lambda dtype: dtype.bits)
    if a in INTEGER and b in INTEGER:
        common = as_dtype(np.promote_types(a.dtype, b.dtype))
        return common if common in INTEGER else None
    return None
