"""The parts of the array API standard that build no op: constants, devices, dtype queries."""

import functools
import math
from typing import Any, cast

import attrs
import numpy as np

from graphdsl.ir.locations import misuse, validation_error
from graphdsl.ir.nodes import Output
from graphdsl.ir.opdef.fields import Wildcard
from graphdsl.ir.scope import Environment, Scope, scope_for
from graphdsl.ir.types import conversion, dtypes
from graphdsl.ir.types.dtypes import (
    FLOAT,
    INEXACT,
    INTEGER,
    NUMERIC,
    NUMERIC_OR_BOOL,
    DType,
    DTypeLike,
)
from graphdsl.ir.types.shapes import MAX_RANK

e, inf, nan, pi, newaxis = math.e, math.inf, math.nan, math.pi, None

_SCALARS = (bool, int, float, complex)


@attrs.frozen
class Device:
    """Where a tensor is made: a device's ordinal, or None for the session's own.

    It remembers the tensor's graph, so `zeros(shape, device=x.device)` needs no current scope.
    """

    ordinal: int | None = None
    env: Environment | None = attrs.field(default=None, eq=False, repr=False)


def scope_on(device: Device | None, *operands: Any) -> Scope:
    """The scope that a function adds its ops to, given its `device` argument and operands."""
    if device is None:
        return scope_for(operands)
    if not isinstance(device, Device):
        raise misuse(f"{device!r} is not a device", hint="pass x.device, or use Scope.with_device")
    scope = scope_for(operands, fallback=device.env)
    return scope if scope.device == device.ordinal else scope.with_device(device.ordinal)


def dtype_of(value: Any, function: str) -> DType:
    if isinstance(value, Wildcard):
        return cast(DType, value)
    try:
        has_one = isinstance(value, Output | np.ndarray | np.generic)
        return dtypes.as_dtype(value.dtype if has_one else value)
    except TypeError as error:
        raise misuse(str(error), function) from None


@attrs.frozen
class IntegerInfo:
    """What `iinfo` returns: an integer dtype's width in bits, and its lowest and highest value."""

    bits: int
    min: int
    max: int
    dtype: DType


@attrs.frozen
class FloatInfo:
    """What `finfo` returns: a float dtype's width in bits, precision and finite range."""

    bits: int
    eps: float
    min: float
    max: float
    smallest_normal: float
    dtype: DType


def iinfo(type: DTypeLike | Output, /) -> IntegerInfo:
    """The `bits`, `min` and `max` of an integer dtype, or of a tensor's dtype, as Python ints.

    Any other dtype raises ValidationError.
    """
    if (dtype := dtype_of(type, "iinfo")) not in INTEGER:
        raise validation_error(f"{dtype} is not an integer dtype", "iinfo")
    return IntegerInfo(dtype.bits, *dtypes.limits(dtype), dtype)


def finfo(type: DTypeLike | Output, /) -> FloatInfo:
    """The `bits`, `eps`, `min`, `max` and `smallest_normal` of a float dtype, or of a tensor's.

    `eps` is the gap between 1 and the next float, and `min` is the most negative finite value. A
    complex dtype gives those of its parts. Any other raises ValidationError.
    """
    import ml_dtypes  # slow to import

    if (dtype := dtypes.real_of(dtype_of(type, "finfo"))) not in FLOAT:
        raise validation_error(f"{dtype} is not a float dtype", "finfo")
    info = ml_dtypes.finfo(dtype.dtype)
    eps, low, high, smallest = map(float, (info.eps, info.min, info.max, info.smallest_normal))
    return FloatInfo(dtype.bits, eps, low, high, smallest, dtype)


def can_cast(from_: DTypeLike | Output, to: DTypeLike, /) -> bool:
    """Whether type promotion takes `from_`, a dtype or a tensor, to the dtype `to`.

    Promotion never crosses between bools, integers and floats, so int32 to float32 is False,
    although `astype` can make that cast.
    """
    target = dtype_of(to, "can_cast")
    return dtypes.promote(dtype_of(from_, "can_cast"), target) is target


def result_type(*arrays_and_dtypes: DTypeLike | Output | complex) -> DType:
    """The dtype that the given tensors, dtypes and Python scalars promote to.

    At least one must be a tensor or a dtype. A Python scalar does not widen the result, though a
    complex one makes a float complex. Arguments with no common dtype, such as an integer dtype and
    a float, raise MisuseError.
    """
    scalars = [x for x in arrays_and_dtypes if type(x) in _SCALARS]
    found = [dtype_of(x, "result_type") for x in arrays_and_dtypes if type(x) not in _SCALARS]
    if not found:
        raise validation_error("it needs at least one tensor or dtype", "result_type")

    def promote(a: DType, b: DType) -> DType:
        if (common := dtypes.promote(a, b)) is None:
            raise misuse(f"{a} and {b} have no common dtype", "result_type", "use gd.astype")
        return common

    common = functools.reduce(promote, found)
    for own in map(conversion.own_dtype, scalars):
        if (own in INEXACT and common not in INEXACT) or (own in INTEGER and common not in NUMERIC):
            promote(common, own)
        if own in dtypes.COMPLEX:
            common = dtypes.complex_of(common)
    return common


_KINDS = {
    "bool": ("bool",),
    "signed integer": ("int",),
    "unsigned integer": ("uint",),
    "integral": ("int", "uint"),
    "real floating": ("float",),
    "complex floating": ("complex",),
    "numeric": ("int", "uint", "float", "complex"),
}


def isdtype(dtype: DTypeLike, kind: DType | str | tuple[DType | str, ...]) -> bool:
    """Whether `dtype` matches `kind`: a dtype, the name of a kind, or any in a tuple of these.

    The names are "bool", "signed integer", "unsigned integer", "integral", "real floating",
    "complex floating" and "numeric".
    """
    if isinstance(kind, tuple):
        return any(isdtype(dtype, each) for each in kind)
    if not isinstance(kind, str):
        return dtype_of(dtype, "isdtype") is dtype_of(kind, "isdtype")
    if kind not in _KINDS:
        raise validation_error(f"{kind!r} is not one of the kinds {list(_KINDS)}", "isdtype")
    return dtype_of(dtype, "isdtype").kind in _KINDS[kind]


class NamespaceInfo:
    """The array API standard's inspection object, which `__array_namespace_info__` returns."""

    def capabilities(self) -> dict[str, Any]:
        """Which optional features of the standard are supported, and the highest rank."""
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": MAX_RANK}

    def default_device(self) -> Device:
        """The device that stands for whichever one the session runs on."""
        return Device()

    def devices(self) -> list[Device]:
        """A list of only the default device, since real devices belong to a session."""
        return [Device()]

    def default_dtypes(self, *, device: Device | None = None) -> dict[str, DType]:
        """The default dtypes for each kind of number and for indices, the same on every device."""
        return {
            "real floating": dtypes.float32,
            "complex floating": dtypes.complex64,
            "integral": dtypes.int32,
            "indexing": dtypes.int32,
        }

    def dtypes(
        self, *, device: Device | None = None, kind: str | tuple[str, ...] | None = None
    ) -> dict[str, DType]:
        """The standard's dtypes by name, or only those that match `kind` as in `isdtype`."""
        standard = (dtype for dtype in NUMERIC_OR_BOOL.members if dtype not in dtypes.HALF)
        return {dtype.name: dtype for dtype in standard if kind is None or isdtype(dtype, kind)}


def __array_namespace_info__() -> NamespaceInfo:
    """An object whose methods report this namespace's capabilities, devices and dtypes."""
    return NamespaceInfo()
