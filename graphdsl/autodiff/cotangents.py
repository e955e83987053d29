"""Cotangents: the gradients that the backward pass carries from outputs to inputs.

A tensor's cotangent is a list of terms that are yet to be added up, and an empty list is zero. A
term is a dense tensor or sparse `Rows`. The terms for a 16-bit tensor are float32, so that their
sum does not saturate.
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
from graphdsl.ir.types.dtypes import DType, at_least_32_bits
from graphdsl.ir.types.shapes import TensorType

Cotangents: TypeAlias = list[Output | Rows]


def is_differentiable(x: Output) -> bool:
    return x.dtype.is_differentiable


def value_dtype(x: Output) -> DType:
    """The dtype of `x`, or of the variable's value if `x` is a variable's handle."""
    return x.dtype.referent or x.dtype


def gradient_type(x: Output) -> TensorType:
    return TensorType(at_least_32_bits(value_dtype(x)), x.shape)


def total(terms: Cotangents, x: Output) -> Output:
    """Adds up the cotangent `terms` of `x` into one dense tensor.

    The sum also replaces the contents of `terms`, so that a second call does not add them again.
    """
    dense = [term for term in terms if isinstance(term, Output)]
    result = sum(dense[1:], dense[0]) if dense else filled(x, 0)
    for term in terms:
        if isinstance(term, Rows):
            result = scatter_add(result, term.indices, term.values, mode=term.mode)
    terms[:] = [result]
    return result


def fitted(gradient: Output, x: Output) -> Output:
    """Undoes broadcasting: sums `gradient` down to the shape of `x`, in at least 32 bits."""
    wide = widened(gradient)
    fits = wide.type is gradient_type(x) and x.rank is not None
    return wide if fits else build(SumLike, wide, x)


def filled(x: Output, value: int) -> Output:
    """A dense cotangent for `x` in which every element is `value`."""
    dtype = gradient_type(x).dtype
    return (
        full(x.shape, value, dtype=dtype) if x.dtype.referent else full_like(x, value, dtype=dtype)
    )


def packed(terms: Cotangents) -> list[Any]:
    """Cotangent terms as tensors in lists and dicts, which can pass in and out of a region."""
    return [{p.mode: (p.indices, p.values)} if isinstance(p, Rows) else p for p in terms]


def unpacked(flat: Sequence[Any]) -> Cotangents:
    """The inverse of `packed`, with the dense terms first."""
    rows = (
        Rows(i, values, mode)
        for p in flat
        if isinstance(p, dict)
        for mode, (i, values) in p.items()
    )
    return [*(p for p in flat if isinstance(p, Output)), *rows]
