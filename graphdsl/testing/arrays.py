"""Test data: arrays to feed, and how closely results must agree."""

import functools
import math
from collections.abc import Sequence
from typing import Literal, TypeAlias

import numpy as np

from graphdsl.ir.types import dtypes
from graphdsl.ir.types.conversion import from_parts
from graphdsl.ir.types.dtypes import COMPLEX, FLOAT, INTEGER, Array, DType

Style: TypeAlias = Literal["counting", "small", "special", "wide"]

TOLERANCES = {
    dtypes.float64: 1e-10,
    dtypes.float32: 2e-5,
    dtypes.float16: 4e-3,
    dtypes.bfloat16: 3e-2,
    dtypes.complex128: 1e-10,
    dtypes.complex64: 2e-5,
}
"""The tolerance for each float or complex dtype, which is both relative and absolute."""

_STRINGS = (b"", b"a", b"b", b'"\\\n', "é".encode(), b"\xff\x00")
_SPECIAL_FLOATS = (np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, -1.0)
_INTEGER_ENDS = (127.5, -128.5, 256.0, 2.0**31, -(2.0**31), 2.0**32, 2.0**63, 2.0**64)


def make_array(
    dtype: DType, shape: Sequence[int], style: Style, seed: int, within: tuple[int, int] | None
) -> Array:
    rng, count = np.random.default_rng(seed), math.prod(shape)
    if dtype is dtypes.string:
        return rng.choice(np.array(_STRINGS, object), count).reshape(shape)
    if dtype in COMPLEX:
        return _complex_array(dtype, shape, style, seed, within)
    lowest, highest = dtypes.limits(dtype)
    low, high = within or (-4, 4)
    low, high = int(max(low, lowest)), int(min(high, highest))
    if style == "counting":
        values = ((np.arange(count) - low) % (high - low + 1) + low).astype(dtype.dtype)
    elif dtype in FLOAT:
        values = (rng.integers(low * 8, high * 8 + 1, count) / 8).astype(dtype.dtype)
    else:
        values = rng.integers(low, high + 1, count).astype(dtype.dtype)
    if style in ("special", "wide") and within is None and dtype is not dtypes.bool_:
        with np.errstate(over="ignore"):
            odd = _odd_values(dtype, rng, count, style == "wide")
        values = np.where(rng.random(count) < (0.7 if style == "wide" else 0.3), odd, values)
    return values.reshape(shape)


def _complex_array(
    dtype: DType, shape: Sequence[int], style: Style, seed: int, within: tuple[int, int] | None
) -> Array:
    """Pairs of floats. Only the wide style has infinities, and none has a product that overflows.

    Whether a sum of complex products with an infinity in it is NaN depends on how it is grouped.
    """
    parts = make_array(dtypes.real_of(dtype), [*shape, 2], style, seed, within)
    if within is None:
        is_kept = ~(np.abs(parts) >= _INTEGER_ENDS[-2]) | (np.isinf(parts) & (style == "wide"))
        parts = np.where(is_kept, parts, np.sign(parts))
    return from_parts(parts, dtype)


def widest(array: Array) -> Array:
    """An array of numbers or bools as float64, or as complex128 if it is complex."""
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def _odd_values(dtype: DType, rng: np.random.Generator, count: int, wide: bool) -> Array:
    if dtype in INTEGER:
        low, high = dtypes.limits(dtype)
        ends = np.array([low, high, low + 1, high - 1, dtype.bits, 13], dtype.dtype)
        pool = np.concatenate([ends, rng.integers(low, high, 3, dtype.dtype)])
    elif wide:
        spread = rng.normal(size=24) * 10.0 ** np.append(
            rng.uniform(-12, 12, 12), rng.uniform(0, 2, 12)
        )
        pool = np.concatenate([_SPECIAL_FLOATS, _INTEGER_ENDS, spread])
    else:
        pool = np.array(_SPECIAL_FLOATS)
    return rng.choice(pool, count).astype(dtype.dtype)


def disagreement(actual: Array, expected: Array) -> str | None:
    """How a result differs from the reference's, if it does. Integers must be exact."""
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return f"{actual.dtype}{list(actual.shape)}, not {expected.dtype}{list(expected.shape)}"
    same = actual == expected
    if tolerance := TOLERANCES.get(dtypes.as_dtype(expected.dtype)):
        close = functools.partial(np.isclose, rtol=tolerance, atol=tolerance, equal_nan=True)
        x, y = widest(actual), widest(expected)
        with np.errstate(all="ignore"):  # where one part is infinite, the other may still round
            same = close(x, y) | (close(x.real, y.real) & close(x.imag, y.imag))
    if np.all(same):
        return None
    at = tuple(np.argwhere(~np.asarray(same))[0].tolist())
    return f"{actual[at]!r} at {list(at)}, not {expected[at]!r}"
