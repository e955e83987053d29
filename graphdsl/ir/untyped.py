"""Tensors that are float32 or complex64 only by default, being made of Python numbers alone.

`gd.sqrt(2.0)` is one. Promoting it to float64 would pass a float32's rounding off as a float64
result. So the op that makes such a tensor carries its `exact` values in float64, and promotion is
refused if float32 does not hold them. Where a mask or a size is not known yet, `exact` has the
values that an element could take.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from graphdsl.errors import GraphError
from graphdsl.ir.check.inference import expansion
from graphdsl.ir.nodes import Output
from graphdsl.ir.opdef.constraints import Fault, ValueFault
from graphdsl.ir.opdef.signature import Signature
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.conversion import as_parts
from graphdsl.ir.types.dtypes import INEXACT, Array, DType

_DEFAULTS = (dtypes.float32, dtypes.complex64)
_MOST_ELEMENTS = 4096
UNKNOWN = np.array([np.pi])
"""For values that cannot be worked out. They count as rounded."""


def exact_literal(value: Any, dtype: DType) -> Array | float | None:
    """The `exact` values of a constant of `dtype` that was made from Python numbers."""
    if dtype is dtypes.complex64:
        return np.asarray(value, complex)
    if dtype is not dtypes.float32:
        return None
    return value if isinstance(value, int | float) else np.asarray(value, float)


def _exact(x: Output) -> Array:
    """The `exact` values of the op that makes `x`, as real or as complex as `x` is."""
    values = np.asarray(x.op.exact)
    if values is UNKNOWN:
        return values
    if values.dtype.kind == "c" and x.dtype not in dtypes.COMPLEX:
        values = as_parts(values)  # the op has complex results too
    return values.astype(dtypes.at_64_bits(x.dtype).dtype if x.dtype in INEXACT else float)


def is_rounded(x: Output) -> bool:
    return x.op.exact is not None and _has_rounded(_exact(x))


def exact_values(signature: Signature, inputs: Sequence[Output]) -> Array | None:
    """The `exact` values of a new op, all of whose float operands have theirs."""
    spec, results = signature.spec, signature.results
    if (
        not results
        or not any(results[0].dtype is each for each in _DEFAULTS)
        or "dtype" in spec.attrs
    ):
        return None
    floats = [x for x in inputs if x.type.dtype in INEXACT]
    floats += [y for region in spec.regions for y in region.results if y.op.exact is not None]
    if not floats or spec.effects != "none" or signature.fault:
        return None
    given = list(map(_exact, floats))
    if any(x.rank is None for x in inputs) or any(each is UNKNOWN for each in given):
        return UNKNOWN
    sizes = [type_.shape.size for type_ in (*signature.operands, *results)]
    is_small = all(isinstance(size, int) and size <= _MOST_ELEMENTS for size in sizes)
    if is_small and not spec.symbols and [x.shape for x in given] == [x.shape for x in inputs]:
        return _computed(signature, given)
    choices = [np.unique(each) for each in given]
    if signature.op.IS_ELEMENTWISE and np.prod(list(map(len, choices))) <= _MOST_ELEMENTS:
        return _computed(signature, np.ix_(*choices))
    return UNKNOWN if _does_arithmetic(signature) else np.concatenate(choices)


def _computed(signature: Signature, given: Sequence[Array]) -> Array:
    if len(signature.results) > 1 or signature.spec.regions or not signature.op.is_builtin():
        return UNKNOWN if _does_arithmetic(signature) else np.concatenate(given, axis=None)
    try:
        with np.errstate(all="ignore"):
            wide = dtypes.at_64_bits(signature.results[0].dtype)
            return signature.compute(given)[0].astype(wide.dtype)
    except ValueFault:  # the run will raise it
        return UNKNOWN


def _does_arithmetic(signature: Signature) -> bool:
    """Whether it makes new floats, and does not only move or select them."""
    op = signature.op
    if signature.spec.regions:
        inner = [each for region in signature.spec.regions for each in region.operations]
    elif op.defines("expand"):
        try:
            inner = list(expansion(signature).operations)
        except (Fault, GraphError):  # it expands at static sizes only
            return True
    else:
        return op.flops() != 0 or not op.is_builtin()
    with_floats = (each for each in inner if any(y.dtype in INEXACT for y in each.outputs))
    return any(_does_arithmetic(each.signature) for each in with_floats)


def _has_rounded(values: Array) -> bool:
    with np.errstate(all="ignore"):
        parts = as_parts(values)
        return bool(np.any((parts.astype(np.float32) != parts) & ~np.isnan(parts)))
