"""Padding with a constant."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from graphdsl.array.builders import build
from graphdsl.array.creation import full, zeros_like
from graphdsl.array.logic import where
from graphdsl.ir.nodes import Operand, Output
from graphdsl.ir.opdef.batches import Batch
from graphdsl.ir.opdef.constraints import Fault, require, same_dtype, scalars
from graphdsl.ir.opdef.fields import Field, Input, OptionalInput, default, result
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.opdef.samples import Gen
from graphdsl.ir.scope import Scope
from graphdsl.ir.types.dtypes import NUMERIC_OR_BOOL, Array
from graphdsl.ir.types.shapes import SizeLike, TensorType
from graphdsl.ir.types.sizes.dims import Size, read_size

Widths = SizeLike | Sequence[SizeLike] | Sequence[Sequence[SizeLike]]


class WidthsAttr(Field[Widths, tuple[tuple[Size, Size], ...]]):
    """Pairs of sizes, before and after. One size, or one pair, serves for every axis."""

    HOLDS_SIZES = True

    @staticmethod
    def convert(value: Any) -> tuple[tuple[Size, Size], ...]:
        rows = np.atleast_2d(np.array(value, dtype=object))
        if rows.size and (rows.ndim > 2 or rows.shape[1] > 2):
            raise ValueError(f"expected a size, a pair, or a pair for each axis, not {value!r}")
        return tuple((read_size(row[0]), read_size(row[-1])) for row in rows if rows.size)


class Pad(Op):
    """Surrounds `x` with the scalar `value`, or with zeros.

    `widths` has a `(before, after)` pair for each axis, or one pair for all. No width may be
    negative.
    """

    MOVED_INPUTS = ("x", "value")

    x: Input
    widths: WidthsAttr
    value: OptionalInput = default(None)
    y: Output = result()

    @property
    def pairs(self) -> tuple[tuple[Size, Size], ...]:
        return self.widths * len(self.x.shape) if len(self.widths) == 1 else self.widths

    def infer(self) -> TensorType:
        dtype = same_dtype(NUMERIC_OR_BOOL, self.x, self.value)
        scalars(self.value)
        if len(self.pairs) != len(self.x.shape):
            raise Fault(f"there are {len(self.pairs)} pairs of widths for {self.x.type}")
        for width in (width for pair in self.pairs for width in pair):
            require(width >= 0, f"a width cannot be negative, but one is {width}")
        sizes = zip(self.x.shape, self.pairs, strict=True)
        return TensorType(dtype, [before + size + after for size, (before, after) in sizes])

    def reference(self, x: Array, value: Array | None) -> Array:
        if value is not None and value.ndim:
            raise ValueError("NumPy would take a value for each edge")
        if x.ndim == 0 and len(self.widths) < 2:
            return x
        fill = np.zeros((), x.dtype) if value is None else value
        return np.pad(x, np.array(self.widths), constant_values=fill)

    def vjp(self, scope: Scope, dy: Output) -> Any:
        ends = zip(self.pairs, self.x.shape, strict=True)
        inner = dy[tuple(slice(before, before + size) for (before, _), size in ends)]
        border = pad(zeros_like(self.x, dtype=bool), self.widths, constant_values=True)
        return inner, where(border, dy, 0)

    def vmap(self, batch: Batch) -> Any:
        widths = [(0, 0), *self.pairs]
        if self.value is None or not batch.varies(self.value):
            value = None if self.value is None else batch.aligned(self.value, 0)
            return batch.again(widths=widths, value=value)
        inside = pad(full(self.x.shape, True), self.pairs)
        (padded,) = batch.again(widths=widths, value=None)
        return where(inside, padded, batch.aligned(self.value, len(self.x.shape)))

    @classmethod
    def sample(cls, g: Gen) -> Self:
        x = g.tensor(NUMERIC_OR_BOOL, max_rank=3)
        widths = [(g.size(0, 2), g.size(0, 2)) for _ in range(g.choice([len(x.shape), 1]))]
        return cls(x, widths, g.tensor(x.dtype, ()) if g.flag() else None)


def pad(x: Operand, widths: Widths, *, constant_values: Operand | None = None) -> Output:
    """Surrounds `x` with zeros, or with the scalar `constant_values` in the dtype of `x`.

    `widths` is one size for every edge, one `(before, after)` pair for every axis, or a list with a
    pair for each axis. A width may be a Dim, and cannot be negative.

    >>> with gd.Eager():
    ...     gd.pad([[1, 2]], [(0, 1), (1, 0)], constant_values=9).as_tensor()
    array([[9, 1, 2], [9, 9, 9]], dtype=int32)
    """
    return build(Pad, x, widths, constant_values)
