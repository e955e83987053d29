"""A gradient on its way back: terms, some dense and some rows, that are yet to be added up."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from graphdsl.array.calling import build
from graphdsl.array.creation import full, full_like
from graphdsl.array.differentials import SumLike
from graphdsl.array.indexing import Rows
from graphdsl.array.scattering import scatter_add
from graphdsl.ir.dtypes import FLOAT
from graphdsl.ir.nodes import Output
from graphdsl.ir.shapes import TensorType

Parts: TypeAlias = list[Output | Rows]


def is_float(x: Output) -> bool:
    return (x.dtype.referent or x.dtype) in FLOAT


def value_type(x: Output) -> TensorType:
    return TensorType(x.dtype.referent, x.shape) if x.dtype.referent else x.type


def total(parts: Parts, x: Output) -> Output:
    """The gradient of `x` as one tensor, which also takes the place of the parts."""
    dense = [part for part in parts if isinstance(part, Output)]
    result = sum(dense[1:], dense[0]) if dense else filled(x, 0)
    for part in parts:
        if isinstance(part, Rows):
            result = scatter_add(result, part.indices, part.values, mode=part.mode)
    parts[:] = [result]
    return result


def fitted(gradient: Output, x: Output) -> Output:
    """A gradient in the type of `x`, from one in a shape that `x` was broadcast to."""
    return (
        gradient
        if gradient.type is value_type(x) and x.rank is not None
        else build(SumLike, gradient, x)
    )


def filled(x: Output, value: int) -> Output:
    return full(x.shape, value, dtype=x.dtype.referent) if x.dtype.referent else full_like(x, value)


def packed(parts: Parts) -> list[Any]:
    """Parts as tensors in lists and dicts, which can pass in and out of a region."""
    return [{p.mode: (p.indices, p.values)} if isinstance(p, Rows) else p for p in parts]


def unpacked(flat: Sequence[Any]) -> Parts:
    rows = (
        Rows(i, values, mode)
        for p in flat
        if isinstance(p, dict)
        for mode, (i, values) in p.items()
    )
    return [*(p for p in flat if isinstance(p, Output)), *rows]
