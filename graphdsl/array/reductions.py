"""Reductions over any set of axes."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self, TypeAlias

import numpy as np

from graphdsl.array.array_api import dtype_of
from graphdsl.array.builders import build
from graphdsl.array.casts import Cast, astype
from graphdsl.array.complex_numbers import complex, conjugated, imag, real
from graphdsl.array.creation import FullLike
from graphdsl.array.gradient_ops import chain
from graphdsl.array.logic import where
from graphdsl.array.promotion import long_sum, wide_call, widened
from graphdsl.array.reshapes import broadcast_to, moveaxis, reshape
from graphdsl.ir.known_values import elementwise
from graphdsl.ir.nodes import Operand, Output
from graphdsl.ir.opdef.batches import Batch
from graphdsl.ir.opdef.constraints import axes_of, expect, require
from graphdsl.ir.opdef.fields import AxesAttr, Input, default, result
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.opdef.samples import Gen
from graphdsl.ir.operands import lift
from graphdsl.ir.scope import Scope, scope_for
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.dtypes import (
    BOOL,
    COMPLEX,
    INEXACT,
    NUMBER,
    NUMBER_OR_BOOL,
    NUMERIC,
    NUMERIC_OR_BOOL,
    Array,
    DTypeLike,
    Family,
)
from graphdsl.ir.types.shapes import TensorType
from graphdsl.ir.types.sizes.dims import Size, max_size, min_size, product

Axes: TypeAlias = int | Sequence[int] | None


def reduced_shape(shape: Sequence[Size], axes: Sequence[int], keepdims: bool) -> list[Size]:
    return [1 if i in axes else size for i, size in enumerate(shape) if keepdims or i not in axes]


class Reduction(Op, family=True):
    ACCEPTS: ClassVar[Family] = NUMBER
    SIZES: ClassVar[Callable[[Size, Size], Size] | None] = None  # how it joins two sizes

    x: Input
    axis: AxesAttr = default(None)
    keepdims: bool = False
    y: Output = result()

    @property
    def axes(self) -> tuple[int, ...]:
        return axes_of(self.x, self.axis)

    @property
    def count(self) -> Size:
        """How many elements go into each result."""
        return product(*(self.x.shape[axis] for axis in self.axes))

    @property
    def options(self) -> dict[str, Any]:
        return {"axis": self.axis, "keepdims": self.keepdims}

    def infer(self) -> TensorType:
        axes, shape = self.axes, expect(self.x, self.ACCEPTS).shape
        return TensorType(self.x.dtype, reduced_shape(shape, axes, self.keepdims))

    def flops(self) -> Size:
        return product(*self.x.shape)

    def on_sizes(self, x: Array) -> Any:
        if (join := type(self).SIZES) is None or not x.size or self.x.dtype in BOOL:
            return NotImplemented
        for axis in self.axes:
            x = elementwise(join, 2).reduce(x, axis, keepdims=True)
        return x.reshape(self.y.shape)

    def spread(self, y: Output) -> Output:
        """`y`, which has the result's shape, with each reduced axis put back as size 1."""
        return y if self.keepdims else reshape(y, reduced_shape(self.x.shape, self.axes, True))

    def count_in(self, x: Array) -> int:
        """`count` from a NumPy array, so that a reference does not rely on shape inference."""
        return math.prod(x.shape if self.axis is None else (x.shape[i] for i in self.axis))

    def vmap(self, batch: Batch) -> Any:
        return batch.again(axis=[axis + 1 for axis in self.axes])

    @classmethod
    def sample(cls, g: Gen) -> Self:
        x = g.tensor(cls.ACCEPTS)
        return cls(x, g.axes(x) if g.flag() else None, g.flag())


class Sum(Reduction):
    """The sum over `axis`, or over all axes, in the dtype of `x`.

    16-bit floats are added in float32 and rounded once.
    """

    SIZES = operator.add
    ACCEPTS = NUMERIC

    def reference(self, x: Array) -> Array:
        return wide_call(long_sum, x, **self.options)

    def vjp(self, scope: Scope, dy: Output) -> Any:
        if self.axis is None:
            return build(FullLike, self.x, dy)  # works even if the rank is unknown
        return broadcast_to(self.spread(dy), self.x.shape)


def factors(g: Gen, min_rank: int = 0, max_rank: int = 4) -> Output:
    """An operand for a product. Complex ones are small, since their overflow has no one result."""
    dtype = g.dtype(NUMERIC)
    within = (-1, 1) if dtype in COMPLEX else None
    return g.tensor(dtype, min_rank=min_rank, max_rank=max_rank, within=within)


class Prod(Reduction):
    """The product over `axis`, or over all axes, in the dtype of `x`. An empty product is 1."""

    SIZES = operator.mul
    ACCEPTS = NUMERIC

    def reference(self, x: Array) -> Array:
        return wide_call(np.prod, x, **self.options)

    def vjp(self, scope: Scope, dy: Output) -> Any:
        from graphdsl.array.cumulative import products_before  # which is built on this module

        # Each derivative is the product before the element times that after it: no division by 0.
        last = range(-len(self.axes), 0)
        moved = moveaxis(self.x, self.axes, last)
        flat = reshape(moved, [*moved.shape[: len(moved.shape) - len(last)], self.count])
        before, after = (products_before(flat[..., ::step], -1)[..., ::step] for step in (1, -1))
        others = moveaxis(reshape(chain(before, after), moved.shape), last, self.axes)
        return chain(self.spread(dy), conjugated(others))

    @classmethod
    def sample(cls, g: Gen) -> Self:
        x = factors(g, max_rank=2)  # whether a longer product overflows depends on its order
        return cls(x, g.axes(x) if g.flag() else None, g.flag())


class Mean(Reduction):
    """The mean of floats or complex numbers over `axis`, or over all axes. That of none is NaN."""

    ACCEPTS = INEXACT

    def expand(self, scope: Scope) -> Output:
        if self.x.dtype in COMPLEX:  # part by part, so that a NaN in one stays out of the other
            return complex(*(mean(part(self.x), **self.options) for part in (real, imag)))
        return astype(sum(widened(self.x), **self.options) / self.count, self.x.dtype)

    def reference(self, x: Array) -> Array:
        # np.mean gives the same, but warns of an empty axis in a way that np.errstate misses.
        count = self.count_in(x)
        if self.x.dtype in COMPLEX:
            y = np.array(long_sum(x, **self.options))
            y.real, y.imag = y.real / count, y.imag / count
            return y
        return wide_call(lambda wide: long_sum(wide, **self.options) / count, x)


class Extreme(Reduction, family=True):
    ACCEPTS = NUMBER_OR_BOOL

    allow_empty: bool = False

    def check(self) -> None:
        for axis in () if self.allow_empty else self.axes:
            reason = f"an empty axis has no {self.OP_NAME.lower()}imum, and axis {axis} is empty"
            require(self.x.shape[axis] >= 1, reason, (self.x, axis))

    def reduce(self, function: Any, x: Array, initial: Any) -> Array:
        start = {"initial": initial} if self.allow_empty else {}
        return wide_call(function, x, **self.options, **start)

    def vjp(self, scope: Scope, dy: Output) -> Any:
        chosen = (self.x == self.spread(self.y)) | (self.x != self.x)
        ties = sum(chosen, axis=self.axis, keepdims=True)
        return where(chosen, self.spread(dy) / astype(ties, dy.dtype), 0)

    @classmethod
    def sample(cls, g: Gen) -> Self:
        allow_empty = g.flag()
        x = g.tensor(cls.ACCEPTS, min_size=0 if allow_empty else 1)
        return cls(x, g.axes(x) if g.flag() else None, g.flag(), allow_empty)


class Max(Extreme):
    """The largest element over `axis`, or over all axes. It is NaN if any element is NaN.

    An empty axis is an error, unless `allow_empty` makes it give the dtype's lowest value.
    """

    SIZES = max_size

    def reference(self, x: Array) -> Array:
        return self.reduce(np.max, x, dtypes.limits(self.x.dtype)[0])


class Min(Extreme):
    """The smallest element over `axis`, or over all axes. It is NaN if any element is NaN.

    An empty axis is an error, unless `allow_empty` makes it give the dtype's highest value.
    """

    SIZES = min_size

    def reference(self, x: Array) -> Array:
        return self.reduce(np.min, x, dtypes.limits(self.x.dtype)[1])


class AnyTrue(Reduction):
    """Whether any bool over `axis`, or over all axes, is true. With no elements it is false."""

    OP_NAME = "Any"
    ACCEPTS = BOOL

    def expand(self, scope: Scope) -> Output:
        return Max.create(scope, self.x, self.axis, self.keepdims, allow_empty=True).y

    def reference(self, x: Array) -> Array:
        return np.asarray(np.any(x, **self.options))


class All(Reduction):
    """Whether every bool over `axis`, or over all axes, is true. With no elements it is true."""

    ACCEPTS = BOOL

    def expand(self, scope: Scope) -> Output:
        return Min.create(scope, self.x, self.axis, self.keepdims, allow_empty=True).y

    def reference(self, x: Array) -> Array:
        return np.asarray(np.all(x, **self.options))


def accumulating(x: Operand, dtype: DTypeLike | None, op_class: type[Op]) -> Output:
    """`x` cast to `dtype`. If that is None, bools and narrow integers are cast to 32 bits."""
    scope = scope_for([x]).unnamed
    target = None if dtype is None else dtype_of(dtype, op_class.OP_NAME)
    tensor = lift(scope, x, target if target and target in INEXACT else None, op_class.OP_NAME)
    if target is None and tensor.dtype in dtypes.BITS and tensor.dtype.bits < 32:
        target = dtypes.uint32 if tensor.dtype.kind == "uint" else dtypes.int32
    if target is None or tensor.dtype is target or tensor.dtype not in NUMERIC_OR_BOOL:
        return tensor  # a string is for the op itself to refuse
    return Cast.create(scope, tensor, target).y


def sum(
    x: Operand, /, *, axis: Axes = None, dtype: DTypeLike | None = None, keepdims: bool = False
) -> Output:
    """The sum of `x` over `axis`: one axis, several, or all if None. An empty sum is 0.

    `keepdims` keeps the reduced axes with size 1. `x` is first cast to `dtype`. By default it keeps
    its own, except that bools and integers of under 32 bits become int32, or uint32 if unsigned.
    16-bit floats are added in float32 and rounded once.

    >>> with gd.Eager():
    ...     gd.sum([[1, 2], [3, 4]], axis=0).as_tensor()
    array([4, 6], dtype=int32)
    """
    return build(Sum, accumulating(x, dtype, Sum), axis, keepdims)


def prod(
    x: Operand, /, *, axis: Axes = None, dtype: DTypeLike | None = None, keepdims: bool = False
) -> Output:
    """The product of `x` over `axis`: one axis, several, or all if None. An empty product is 1.

    `keepdims` keeps the reduced axes with size 1. `x` is first cast to `dtype`. By default it keeps
    its own, except that bools and integers of under 32 bits become int32, or uint32 if unsigned.
    """
    return build(Prod, accumulating(x, dtype, Prod), axis, keepdims)


def mean(x: Operand, /, *, axis: Axes = None, keepdims: bool = False) -> Output:
    """The mean of floats or complex numbers over `axis`: one axis, several, or all if None.

    `keepdims` keeps the reduced axes with size 1. The mean of no elements is NaN. Integers and
    bools are refused, so cast them first.

    >>> with gd.Eager():
    ...     gd.mean([[1.0, 2.0], [3.0, 5.0]], axis=1, keepdims=True).as_tensor()
    array([[1.5], [4. ]], dtype=float32)
    """
    return build(Mean, x, axis, keepdims)


def max(x: Operand, /, *, axis: Axes = None, keepdims: bool = False) -> Output:
    """The largest element of `x` over `axis`: one axis, several, or all if None.

    `keepdims` keeps the reduced axes with size 1. The result is NaN if any element is, and reducing
    an empty axis is an error. Tied elements share the gradient equally.

    >>> with gd.Eager():
    ...     gd.max([[1, 5], [3, 2]], axis=1).as_tensor()
    array([5, 3], dtype=int32)
    """
    return build(Max, x, axis, keepdims)


def min(x: Operand, /, *, axis: Axes = None, keepdims: bool = False) -> Output:
    """The smallest element of `x` over `axis`: one axis, several, or all if None.

    `keepdims` keeps the reduced axes with size 1. The result is NaN if any element is, and reducing
    an empty axis is an error. Tied elements share the gradient equally.
    """
    return build(Min, x, axis, keepdims)


def any(x: Operand, /, *, axis: Axes = None, keepdims: bool = False) -> Output:
    """Whether any element is true or not zero, over `axis`: one axis, several, or all if None.

    The result is bool, and false for no elements. `keepdims` keeps the reduced axes with size 1.
    """
    return build(AnyTrue, accumulating(x, dtypes.bool_, AnyTrue), axis, keepdims)


def all(x: Operand, /, *, axis: Axes = None, keepdims: bool = False) -> Output:
    """Whether every element is true or not zero, over `axis`: one axis, several, or all if None.

    The result is bool, and true for no elements. `keepdims` keeps the reduced axes with size 1.
    """
    return build(All, accumulating(x, dtypes.bool_, All), axis, keepdims)
