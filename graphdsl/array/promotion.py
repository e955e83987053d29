"""Bringing operands to the dtype in which an op computes."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from graphdsl.array.casts import Cast, astype
from graphdsl.ir import untyped
from graphdsl.ir.locations import validation_error
from graphdsl.ir.nodes import Operand, Output, label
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
    if common is dtypes.float64 and (rounded := list(filter(untyped.is_rounded, tensors))):
        reason = (
            f"{label(rounded[0])} comes from Python numbers alone, so it was rounded to float32, "
            "and would spoil a float64 result"
        )
        hint = "make it from float64, as in gd.sqrt(np.float64(2)), or accept it with gd.astype"
        raise validation_error(reason, op_name, hint)
    return [
        x if common is None or x.dtype is common else Cast.create(scope.unnamed, x, common).y
        for x in tensors
    ]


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
    wide = np.float64 if dtypes.as_dtype(x.dtype) in dtypes.FLOAT else None
    return np.asarray(np.sum(x, axis, wide, keepdims=keepdims)).astype(x.dtype, copy=False)
