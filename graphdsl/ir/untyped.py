"""Tensors that are float32 only by default, because they come from Python numbers alone.

`gd.sqrt(2.0)` is one. Promoting it to float64 would pass a float32's rounding off as a float64
result. So each such tensor carries its `exact` values in float64, and promotion is refused if
float32 does not hold them.
"""

import contextlib
from typing import Any

import numpy as np

from graphdsl.ir import dtypes
from graphdsl.ir.dtypes import Array
from graphdsl.ir.nodes import Operation, Output

_MOST_ELEMENTS = 4096


def mark(x: Output, value: Any) -> Output:
    """Records the numbers that a tensor was made from."""
    if x.type.dtype is dtypes.float32:
        x.op.exact = value if isinstance(value, int | float) else _sample(np.asarray(value, float))
    return x


def is_rounded(x: Output) -> bool:
    return x.op.exact is not None and bool(_lost(np.asarray(x.op.exact, float)).any())


def pass_on(operation: Operation) -> None:
    """Gives an op's results their exact values, from those that all of its float operands have."""
    kinds = [y.dtype for y in operation.signature.results]
    if kinds[:1] != [dtypes.float32] or "dtype" in operation.attrs:  # then the user has chosen it
        return
    floats = [x for x in operation.inputs if x.type.dtype.kind == "float"]
    given = [np.asarray(x.op.exact, float) for x in floats]
    # Where a mask or a size is not known yet, the results are taken to be among the operands.
    found = _sample(np.concatenate([each.ravel() for each in given]))
    if len(floats) == len(operation.inputs) and not _lost(found).any() and _is_cheap(operation):
        with np.errstate(all="ignore"), contextlib.suppress(Exception):
            (result,) = operation.signature.compute(given)
            found = _sample(result.astype(float))
    operation.exact = found


def _is_cheap(operation: Operation) -> bool:
    """Whether its reference is ours, and cannot make a large result from small operands."""
    spec = operation.signature.spec
    if not spec.op_class.is_builtin() or spec.effects != "none" or spec.regions:
        return False
    sizes = (y.size for y in operation.outputs)
    is_small = all(isinstance(size, int) and size <= _MOST_ELEMENTS for size in sizes)
    return is_small or hasattr(spec.op_class, "slopes")


def _lost(values: Array) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray((values.astype(np.float32) != values) & ~np.isnan(values))


def _sample(values: Array) -> Array:
    """The values, or of many only a few, with those first that float32 does not hold."""
    if values.size <= _MOST_ELEMENTS:
        return values
    return np.concatenate([values[_lost(values)][:1], values.ravel()[:1]])
