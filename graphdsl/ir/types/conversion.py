"""Turns users' numbers, lists and arrays into NumPy arrays without losing anything silently."""

import hashlib
from typing import Any

import numpy as np

from graphdsl.errors import MisuseError
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.dtypes import COMPLEX, FLOAT, INEXACT, INTEGER, Array, DType

_ALIGNMENT, _LEAST_ALIGNED = 64, 2**14  # bytes


class ConversionError(ValueError):
    """Says why a value cannot become a tensor of some dtype."""


class OutOfBoundsError(ConversionError, OverflowError):
    """The value is an integer too large or too small for the dtype."""


def _read(value: Any) -> tuple[Array, DType]:
    """The value with all its precision, and the dtype that it has if nothing asks for another."""
    try:
        array = np.asarray(value)
        if array.dtype.kind in "OSUT":
            if (element := compact(array)) is not array:
                element, own = _read(element)
                return np.broadcast_to(element, array.shape), own
            return _read_objects(np.asarray(value, dtype=object))
        own = dtypes.as_dtype(array.dtype)
    except ConversionError:
        raise
    except MisuseError:
        advice = "; pick one, or use gd.asarray" if isinstance(value, list | tuple) else ""
        raise ConversionError(f"a graph's tensors and sizes have no value yet{advice}") from None
    except (TypeError, ValueError, RuntimeError) as error:
        ragged = "inhomogeneous" in str(error)
        raise ConversionError("its rows differ in length" if ragged else str(error)) from None
    if hasattr(value, "dtype") or own is dtypes.bool_ or _holds_numpy_values(value):
        return array, own
    if own in COMPLEX:
        return array, dtypes.complex64
    if own in FLOAT and np.any(np.abs(array) >= 2.0**63):
        return _read_objects(np.asarray(value, dtype=object))  # NumPy rounds [2**63, 1] to floats
    return array, dtypes.float32 if own in FLOAT else _smallest_integer(array)


def is_untyped(value: Any) -> bool:
    """Whether `value` is made of Python's own numbers, which have no dtype."""
    return isinstance(value, int | float | complex | list | tuple) and not _holds_numpy_values(
        value
    )


def _holds_numpy_values(value: Any) -> bool:
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return hasattr(value, "dtype")


def _read_objects(array: Array) -> tuple[Array, DType]:
    items = array.ravel().tolist()
    if all(isinstance(item, str | bytes) for item in items):
        encoded = [item.encode() if isinstance(item, str) else bytes(item) for item in items]
        return np.array(encoded, dtype=object).reshape(array.shape), dtypes.string
    if all(isinstance(item, int) for item in items):
        return array, _smallest_integer(array)
    if all(isinstance(item, int | float) for item in items):
        return array, dtypes.float32
    if all(isinstance(item, int | float | complex) for item in items):
        return array, dtypes.complex64
    kinds = " and ".join(sorted({type(item).__name__ for item in items}))
    raise ConversionError(f"it holds {kinds}, where a tensor holds numbers, bools or strings")


def _smallest_integer(array: Array) -> DType:
    fitting = (d for d in (dtypes.int32, dtypes.int64, dtypes.uint64) if _misfit(array, d) is None)
    return next(fitting, dtypes.int64)


def _misfit(array: Array, dtype: DType) -> int | None:
    low, high = dtypes.limits(dtype)
    ends = (int(array.min()), int(array.max())) if array.size else ()
    return next((end for end in ends if not low <= end <= high), None)


def to_array(value: Any, dtype: DType | None = None, *, exact_across_kinds: bool = False) -> Array:
    """`value` as an array of `dtype`, converted within its kind or to a wider kind of number.

    Floats are rounded; an integer that does not fit is an error. `exact_across_kinds` also allows
    any conversion of real numbers and bools that changes no value.
    """
    if dtype is not None and dtype.kind == "opaque":
        if getattr(value, "DTYPE", None) is not dtype:
            raise ConversionError(f"a {dtype} is a value that an earlier run gave for one")
        boxed: Array = value.boxed()
        return boxed
    array, own = _read(value)
    dtype = dtype or own
    if dtype in INTEGER and own in INTEGER:
        if array.dtype != dtype.dtype and (misfit := _misfit(array, dtype)) is not None:
            raise OutOfBoundsError(f"{misfit} does not fit in {dtype}")
        return array.astype(dtype.dtype, copy=False)
    typeless = array.size == 0 and not hasattr(value, "dtype")
    sources = dtypes.NUMERIC if dtype in COMPLEX else dtypes.NUMBER
    allowed = own is dtype or typeless or (dtype in INEXACT and own in sources)
    numeric = own in dtypes.NUMBER_OR_BOOL and dtype in dtypes.NUMERIC_OR_BOOL
    if allowed or (exact_across_kinds and numeric):
        try:
            with np.errstate(all="ignore"):
                wide = array.astype(float) if array.dtype == object and dtype in FLOAT else array
                converted = wide.astype(dtype.dtype, copy=False)
        except OverflowError:
            raise OutOfBoundsError(f"it does not fit in {dtype}") from None
        if allowed or np.array_equal(converted, array):
            return converted
    raise ConversionError(f"it is {own}, which does not convert to {dtype}")


def summary(value: Any) -> str:
    """Names a user's value in an error, without printing much of it."""
    if hasattr(value, "dtype") and hasattr(value, "shape"):
        return f"an array of {value.dtype}{list(value.shape)}"
    return (
        repr(value)
        if isinstance(value, int | float | complex | None)
        else f"a {type(value).__name__}"
    )


def own_dtype(value: Any) -> DType:
    """The dtype that a plain value has by itself, or int32 if it cannot be a tensor."""
    try:
        return _read(value)[1]
    except ConversionError:
        return dtypes.int32


def to_operand(value: Any, beside: DType | None) -> Array:
    """`value` as an array of the dtype `beside` if it fits, and otherwise of its own dtype.

    Beside a float, a complex value takes the complex dtype of that precision.
    """
    own = own_dtype(value)
    if beside and own in COMPLEX:
        beside = dtypes.complex_of(beside)
    try:
        array = to_array(value, beside, exact_across_kinds=own is dtypes.bool_)
        narrowed = getattr(value, "itemsize", 0) > array.real.itemsize and beside in INEXACT.members
        if not narrowed or np.array_equal(np.isinf(array), np.isinf(value)):
            return array
    except OutOfBoundsError:
        # Widening would make a result's dtype depend on the size of a number in the source.
        if not hasattr(value, "dtype"):
            raise
    except ConversionError:
        pass
    return to_array(value)


def compact(array: Array) -> Array:
    """The single element of an array that is a broadcast scalar, or else the array itself."""
    repeats = array.size > 1 and not any(array.strides)
    return array[(slice(1),) * array.ndim].reshape(()) if repeats else array


def as_parts(array: Array) -> Array:
    """A complex array as floats, with a last axis for the two parts. Any other stays as it is."""
    return np.stack([array.real, array.imag], axis=-1) if array.dtype.kind == "c" else array


def from_parts(parts: Array, dtype: DType) -> Array:
    """The array of `dtype` whose `as_parts` are these."""
    rounded = np.asarray(parts, dtypes.real_of(dtype).dtype, order="C")
    return rounded.view(dtype.dtype)[..., 0] if dtype in COMPLEX else rounded


def aligned_copy(array: Array) -> Array:
    """A copy in row-major order. A large one starts where XLA's CPU device can use it in place."""
    if array.nbytes < _LEAST_ALIGNED or array.dtype.hasobject:
        return array.copy()
    memory = np.empty(array.nbytes + _ALIGNMENT, np.uint8)
    copy = np.ndarray(array.shape, array.dtype, memory, -memory.ctypes.data % _ALIGNMENT)
    copy[...] = array
    return copy


def uniform(array: Array) -> Array:
    """The one element that every element equals bit for bit, or else the array."""
    flat = compact(array).reshape(-1)
    code = "u" if flat.itemsize <= 8 else "V"  # no integer is as wide as a complex128
    bits = flat if flat.dtype.hasobject else flat.view(f"{code}{flat.itemsize}")
    same = bits.size and bits[0] == bits[-1] and (bits == bits[:1]).all()
    return flat[0, ...] if same else array


def fingerprint(array: Array) -> str:
    """A digest that two arrays share only if their dtypes, shapes and bits are the same."""
    held = uniform(array)
    content = repr(held.tolist()).encode() if held.dtype.hasobject else held.tobytes()
    return f"{array.dtype}{list(array.shape)} {hashlib.sha256(content).hexdigest()}"
