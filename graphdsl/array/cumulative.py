"""Running totals along an axis, and their inverse."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import numpy as np

from graphdsl.array.builders import build, common_or_none
from graphdsl.array.complex_numbers import conjugated
from graphdsl.array.gradient_ops import Recurrence, chain, shifted
from graphdsl.array.joins import concat, matching_shape
from graphdsl.array.logic import where
from graphdsl.array.promotion import wide_call
from graphdsl.array.reductions import accumulating, factors
from graphdsl.array.reshapes import broadcast_to
from graphdsl.array.slicing import along
from graphdsl.ir.nodes import Operand, Output
from graphdsl.ir.opdef.batches import Batch, next_axis
from graphdsl.ir.opdef.constraints import Fault, axis_of, expect, require, same_dtype
from graphdsl.ir.opdef.fields import Input, OptionalInput, default, result
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.opdef.samples import Gen
from graphdsl.ir.scope import Scope
from graphdsl.ir.types.dtypes import (
    NUMERIC,
    NUMERIC_OR_BOOL,
    Array,
    DTypeLike,
    bool_,
)
from graphdsl.ir.types.shapes import TensorType
from graphdsl.ir.types.sizes.dims import Size, max_size, product, total

_HIGHEST_ORDER = 1000  # each order of a difference adds ops


class Cumulative(Op, family=True):
    NUMPY: ClassVar[Callable[..., Any]]

    x: Input
    axis: int | None = None
    include_initial: bool = False
    y: Output = result()

    def infer(self) -> TensorType:
        shape = list(expect(self.x, NUMERIC, min_rank=1).shape)
        if self.axis is None and len(shape) > 1:
            raise Fault(f"an axis must be given, since {self.x.type} has more than one")
        shape[axis_of(self.x, self.axis or 0)] += self.include_initial
        return TensorType(self.x.dtype, shape)

    def reference(self, x: Array) -> Array:
        options = {"axis": self.axis, "include_initial": self.include_initial}
        return wide_call(type(self).NUMPY, x[:], **options)  # the slice refuses a scalar

    def flops(self) -> Size:
        return product(*self.x.shape)

    def vmap(self, batch: Batch) -> Any:
        return batch.again(axis=next_axis(self.axis or 0))

    @classmethod
    def sample_operand(cls, g: Gen) -> Output:
        return g.tensor(NUMERIC, min_rank=1)

    @classmethod
    def sample(cls, g: Gen) -> Self:
        x = cls.sample_operand(g)
        return cls(x, None if len(x.shape) == 1 and g.flag() else g.axis(x), g.flag())


class CumulativeSum(Cumulative):
    """The running sum along `axis`, which only a vector may omit. `include_initial` prepends 0."""

    NUMPY = np.cumulative_sum

    def vjp(self, scope: Scope, dy: Output) -> Any:
        axis = self.axis or 0
        backwards = along(dy, axis, None, 0 if self.include_initial else None, -1)
        return along(cumulative_sum(backwards, axis=axis), axis, None, None, -1)


class CumulativeProd(Cumulative):
    """The running product along `axis`, which only a vector may omit.

    `include_initial` prepends 1.
    """

    NUMPY = np.cumulative_prod

    def vjp(self, scope: Scope, dy: Output) -> Any:
        axis = self.axis or 0
        terms = along(dy, axis, 1, None) if self.include_initial else dy
        x = conjugated(self.x)
        after = build(Recurrence, terms, shifted(x, axis, -1), axis, reverse=True)
        return chain(products_before(x, axis), after)

    @classmethod
    def sample_operand(cls, g: Gen) -> Output:
        return factors(g, min_rank=1)


def products_before(x: Output, axis: int) -> Output:
    """The exclusive running product along `axis`, for gradients: 0 times inf or NaN is 0."""
    products = along(cumulative_prod(x, axis=axis, include_initial=True), axis, None, -1)
    zeros = along(cumulative_sum(x == 0, axis=axis, include_initial=True), axis, None, -1)
    return where((zeros > 0) & (products != products), 0, products)


class Diff(Op):
    """The differences between neighbours along an axis, taken `n` times.

    `prepend` and `append` are joined on first. Each is a scalar, or matches `x` on the other axes.
    """

    x: Input
    prepend: OptionalInput = default(None)
    append: OptionalInput = default(None)
    axis: int = -1
    n: int = 1
    y: Output = result()

    def infer(self) -> TensorType:
        axis, parts = axis_of(self.x, self.axis), self.op.inputs
        require(
            0 <= self.n <= _HIGHEST_ORDER, f"n must be from 0 to {_HIGHEST_ORDER}, not {self.n}"
        )
        shape = matching_shape([part for part in parts if part.shape], but_for=axis)
        shape[axis] = max_size(total(p.shape[axis] if p.shape else 1 for p in parts) - self.n, 0)
        return TensorType(same_dtype(NUMERIC_OR_BOOL, *parts), shape)

    def expand(self, scope: Scope) -> Output:
        edge = list(self.x.shape)
        edge[self.axis] = 1
        parts = (part for part in (self.prepend, self.x, self.append) if part is not None)
        x = concat([p if p.shape else broadcast_to(p, edge) for p in parts], axis=self.axis)
        for _ in range(self.n):
            later, earlier = along(x, self.axis, 1, None), along(x, self.axis, None, -1)
            x = later != earlier if x.dtype is bool_ else later - earlier
        return x

    def reference(self, x: Array, prepend: Array | None, append: Array | None) -> Array:
        edge = np.zeros_like(x, bool).any((self.axis,), keepdims=True).shape
        parts = [
            p if p.ndim else np.broadcast_to(p, edge) for p in (prepend, x, append) if p is not None
        ]
        return np.diff(np.concatenate(parts, self.axis), self.n, self.axis)

    @classmethod
    def sample(cls, g: Gen) -> Self:
        x = g.tensor(NUMERIC_OR_BOOL, min_rank=1)
        axis, shape = g.axis(x), list(g.alike(x.shape))
        shape[axis] = g.size()
        ends = [g.tensor(x.dtype, g.choice([shape, []])) if g.flag() else None for _ in range(2)]
        return cls(x, ends[0], ends[1], axis, g.choice([1, 2, 0]))


def cumulative_sum(
    x: Operand,
    /,
    *,
    axis: int | None = None,
    dtype: DTypeLike | None = None,
    include_initial: bool = False,
) -> Output:
    """The running sum along `axis`, which may be omitted only if `x` is a vector.

    `include_initial` prepends 0, which makes the axis one longer. `x` is first cast to `dtype`; by
    default, bools and integers of under 32 bits widen to 32 bits, as in `sum`.

    >>> with gd.Eager():
    ...     gd.cumulative_sum([1, 2, 3], include_initial=True).as_tensor()
    array([0, 1, 3, 6], dtype=int32)
    """
    return build(CumulativeSum, accumulating(x, dtype, CumulativeSum), axis, include_initial)


def cumulative_prod(
    x: Operand,
    /,
    *,
    axis: int | None = None,
    dtype: DTypeLike | None = None,
    include_initial: bool = False,
) -> Output:
    """The running product along `axis`, which may be omitted only if `x` is a vector.

    `include_initial` prepends 1, which makes the axis one longer. `x` is first cast to `dtype`; by
    default, bools and integers of under 32 bits widen to 32 bits, as in `prod`.
    """
    return build(CumulativeProd, accumulating(x, dtype, CumulativeProd), axis, include_initial)


def diff(
    x: Operand,
    /,
    *,
    axis: int = -1,
    n: int = 1,
    prepend: Operand | None = None,
    append: Operand | None = None,
) -> Output:
    """The differences `x[i + 1] - x[i]` along `axis`, taken `n` times, each shortening it by one.

    `prepend` and `append` are joined to `x` first; each is a scalar, or matches `x` on the other
    axes. For bools, the result says whether neighbours differ. `n` is from 0 to 1000.
    """
    x, prepend, append = common_or_none(Diff, x, prepend, append)
    return build(Diff, x, prepend, append, axis, n)
