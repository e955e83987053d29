"""A gradient on its way back: terms, some dense and some rows, that are yet to be added up.

The terms for a 16-bit tensor are float32, so that no sum of them saturates.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

from graphdsl.array.builders import build
from graphdsl.array.creation import full, full_like
from graphdsl.array.gradient_ops import SumLike
from graphdsl.array.indexing import Rows
from graphdsl.array.promotion import widened
from graphdsl.array.scatters import scatter_add
from graphdsl.ir.nodes import Output
from graphdsl.ir.types.dtypes import FLOAT, DType, at_least_32_bits
from graphdsl.ir.types.shapes import TensorType

Cotangents: TypeAlias = list[Output | Rows]


def is_float(x: Output) -> bool:
    return value_dtype(x) in FLOAT


def value_dtype(x: Output) -> DType:
    return x.dtype.referent or x.dtype


def gradient_type(x: Output) -> TensorType:
    return TensorType(at_least_32_bits(value_dtype(x)), x.shape)


def total(parts: Cotangents, x: Output) -> Output:
    """The gradient of `x` as one tensor, which also takes the place of the parts."""
    dense = [part for part in parts if isinstance(part, Output)]
    result = sum(dense[1:], dense[0]) if dense else filled(x, 0)
    for part in parts:
        if isinstance(part, Rows):
            result = scatter_add(result, part.indices, part.values, mode=part.mode)
    parts[:] = [result]
    return result


def fitted(gradient: Output, x: Output) -> Output:
    """A gradient in the shape of `x`, from one in a shape that `x` was broadcast to."""
    wide = widened(gradient)
    fits = wide.type is gradient_type(x) and x.rank is not None
    return wide if fits else build(SumLike, wide, x)


def filled(x: Output, value: int) -> Output:
    dtype = gradient_type(x).dtype
    return (
        full(x.shape, value, dtype=dtype) if x.dtype.referent else full_like(x, value, dtype=dtype)
    )


def packed(parts: Cotangents) -> list[Any]:
    """Parts as tensors in lists and dicts, which can pass in and out of a region."""
    return [{p.mode: (p.indices, p.values)} if isinstance(p, Rows) else p for p in parts]


def unpacked(flat: Sequence[Any]) -> Cotangents:
    rows = (
        Rows(i, values, mode)
        for p in flat
        if isinstance(p, dict)
        for mode, (i, values) in p.items()
    )
    return [*(p for p in flat if isinstance(p, Output)), *rows]
