"""Bringing operands to the dtype in which an op computes."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from graphdsl.array.casts import Cast, astype
from graphdsl.ir import untyped
from graphdsl.ir.locations import validation_error
from graphdsl.ir.nodes import Operand, Output, label
from graphdsl.ir.opdef.signature import spec_of
from graphdsl.ir.operands import lift_together
from graphdsl.ir.scope import Scope
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.dtypes import HALF, Array


def promoted(scope: Scope, op_name: str, *operands: Operand) -> list[Output]:
    """The operands as tensors of one dtype, by adding Cast ops where needed.

    If they have no common dtype they are left as they are, for the op's own rule to refuse.
    """
    tensors = lift_together(scope, operands, op_name)
    kinds = [x.dtype for x in tensors]
    common = functools.reduce(
        lambda a, b: a and dtypes.promote(a, b), kinds, kinds[0] if kinds else None
    )
    is_wide = common is dtypes.float64 or common is dtypes.complex128
    if is_wide and (rounded := list(filter(untyped.is_rounded, tensors))):
        reason = (
            f"{label(rounded[0])} comes from Python numbers alone, so it was rounded to "
            f"{rounded[0].dtype}, and would spoil a {common} result"
        )
        hint = "make it from float64, as in gd.sqrt(np.float64(2)), or accept it with gd.astype"
        raise validation_error(reason, op_name, hint)
    return [x if common is None or x.dtype is common else _cast(scope, x, common) for x in tensors]


def _cast(scope: Scope, x: Output, dtype: dtypes.DType) -> Output:
    """A cast that the user did not ask for, so a precision that was only a default stays one."""
    exact = x.op.exact if dtype is dtypes.complex64 else None
    return scope.unnamed.apply(spec_of(Cast, {"dtype": dtype}), (x,), exact=exact).outputs[0]


def widened(x: Output) -> Output:
    """`x` cast to float32 if it is a 16-bit float, so that intermediate results round less."""
    return astype(x, dtypes.float32) if x.dtype in HALF else x


def wide_call(function: Callable[..., Any], *arrays: Array, **options: Any) -> Array:
    """Calls a NumPy function with 16-bit floats as float32. The result has the first's dtype."""
    half = dtypes.as_dtype(arrays[0].dtype) in HALF
    operands = [array.astype(np.float32) for array in arrays] if half else arrays
    return np.asarray(function(*operands, **options)).astype(arrays[0].dtype, copy=False)


def long_sum(x: Array, axis: Any = None, keepdims: bool = False) -> Array:
    """`np.sum` that adds floats in float64 and returns the dtype of `x`.

    Along any axis but the last, NumPy adds one element at a time, and float32 would drift.
    """
    dtype = dtypes.as_dtype(x.dtype)
    wide = dtypes.at_64_bits(dtype).dtype if dtype in dtypes.INEXACT else None
    return np.asarray(np.sum(x, axis, wide, keepdims=keepdims)).astype(x.dtype, copy=False)
