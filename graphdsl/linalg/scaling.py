"""Scaling rows and columns by powers of two, which rounds nothing.

Elimination chooses pivots by size, so a row in large units would win against better ones, and the
ratio of two rows could underflow. Each function for a graph has a twin for NumPy.
"""

from typing import Generic, NamedTuple, TypeVar

import numpy as np

from graphdsl.array import reductions
from graphdsl.array.arithmetic import clip, maximum
from graphdsl.array.builders import build
from graphdsl.array.casts import astype, bitcast
from graphdsl.array.complex_numbers import imag, real
from graphdsl.array.logic import where
from graphdsl.array.sources import stop_gradient
from graphdsl.ir.nodes import Output
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.dtypes import COMPLEX, Array, DType, real_of

_OF_ZERO = -(2**20)  # an exponent that no scaling brings near a true one
_T = TypeVar("_T", Output, Array)


class Scaled(NamedTuple, Generic[_T]):
    """Square matrices as `2 ** rows[i] * matrices[i, j] * 2 ** columns[j]`.

    The largest element in each row and column of `matrices` is from 1 to 2, unless all are 0.
    """

    matrices: _T
    rows: _T
    columns: _T


def scaled(x: Output) -> Scaled[Output]:
    def greatest(exponents: Output, axis: int) -> Output:
        found = build(reductions.Max, exponents, axis, allow_empty=True)
        return where(found < _OF_ZERO // 2, 0, found)

    exponents = _exponents(stop_gradient(x))
    rows = greatest(exponents, -1)
    columns = greatest(exponents - rows[..., None], -2)
    # Rows and columns share the range, so that a right side or a solution stays within the dtype's.
    shift = build(reductions.Min, columns, -1, True, allow_empty=True) // 2
    return Scaled(
        shifted(x, -rows[..., None] - columns[..., None, :]), rows + shift, columns - shift
    )


def scaled_array(x: Array) -> Scaled[Array]:
    def greatest(exponents: Array, axis: int) -> Array:
        found = exponents.max(axis, initial=_OF_ZERO)
        return np.where(found < _OF_ZERO // 2, 0, found)

    sizes = np.maximum(abs(x.real), abs(x.imag))
    exponents = np.maximum(np.frexp(sizes)[1], np.finfo(x.dtype).minexp) - 1
    exponents = np.where(sizes == 0, _OF_ZERO, exponents)
    rows = greatest(exponents, -1)
    columns = greatest(exponents - rows[..., None], -2)
    shift = columns.min(-1, keepdims=True, initial=0) // 2
    matrices = shifted_array(x, -rows[..., None] - columns[..., None, :])
    return Scaled(matrices, rows + shift, columns - shift)


def _layout(dtype: DType) -> tuple[DType, int, int]:
    """An integer dtype as wide as a float, the bits of its fraction, and its exponent's bias."""
    info = np.finfo(dtype.dtype)
    return dtypes.int32 if info.bits == 32 else dtypes.int64, info.nmant, info.maxexp - 1


def _exponents(x: Output) -> Output:
    """They are read from the bits, since the backends could round a logarithm differently."""
    sizes = maximum(abs(real(x)), abs(imag(x))) if x.dtype in COMPLEX else abs(x)
    integers, fraction, bias = _layout(sizes.dtype)
    found = astype(bitcast(sizes, integers) >> fraction, dtypes.int32) - bias
    return where(sizes == 0, _OF_ZERO, found)


def shifted(x: Output, exponents: Output) -> Output:
    """`x * 2 ** exponents`, in two steps, since that power alone may be out of range."""
    integers, fraction, bias = _layout(floats := real_of(x.dtype))
    for part in (exponents // 2, exponents - exponents // 2):
        field = astype(clip(part, 1 - bias, bias) + bias, integers)
        x = x * stop_gradient(bitcast(field << fraction, floats))
    return x


def shifted_array(x: Array, exponents: Array) -> Array:
    if x.dtype.kind != "c":
        return np.asarray(np.ldexp(x, exponents))
    return np.asarray(np.ldexp(x.real, exponents) + 1j * np.ldexp(x.imag, exponents), x.dtype)
