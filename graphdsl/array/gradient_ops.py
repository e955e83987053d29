"""Ops that gradients are built from, where an ordinary op would give NaN or need static shapes."""

from typing import Any, Self

import numpy as np

from graphdsl.array.builders import build
from graphdsl.array.complex_numbers import conjugated
from graphdsl.array.creation import FullLike, zeros_like
from graphdsl.array.families import Binary, FloatBinary
from graphdsl.array.joins import concat
from graphdsl.array.logic import where
from graphdsl.array.promotion import long_sum, wide_call, widened
from graphdsl.array.reshapes import reshape
from graphdsl.array.sizes import ensure_shape
from graphdsl.array.slicing import KeyAttr, Slice, along, sliced_shape
from graphdsl.ir.nodes import Output
from graphdsl.ir.opdef.batches import Batch, next_axis
from graphdsl.ir.opdef.constraints import (
    axis_of,
    broadcasts_to,
    expect,
    require,
    same_dtype,
    same_size,
)
from graphdsl.ir.opdef.fields import Input, SideInput, result
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.opdef.samples import Gen
from graphdsl.ir.opdef.signature import map_dims
from graphdsl.ir.scope import Scope
from graphdsl.ir.types.dtypes import DATA, INEXACT, Array, at_64_bits
from graphdsl.ir.types.shapes import Shape, TensorType
from graphdsl.ir.types.sizes.dims import Dim, Size, equal, product

_MOST_ROUNDS = 40  # for an axis of 2**40 elements, which no memory holds


class MultiplyNoNan(FloatBinary):
    """`x1 * x2` for floats, but 0 wherever `x1` is 0, even if `x2` is NaN or infinite."""

    def expand(self, scope: Scope) -> Output:
        return where(self.x1 == 0, 0, self.x1 * self.x2)

    def reference(self, x1: Array, x2: Array) -> Array:
        return np.where(x1 == 0, np.zeros_like(x1), x1 * x2)

    def slopes(self) -> Any:
        return self.x2, self.x1


class ChainProduct(Binary):
    """`x1 * x2`, real or complex, but 0 wherever either is 0, even if the other is NaN or infinite.

    Gradients use it for the chain rule, so that a value with no effect on the result, such as one
    that `where` did not choose or `clip` cut off, has no effect on the gradient.
    """

    ACCEPTS = INEXACT

    def expand(self, scope: Scope) -> Output:
        return where((self.x1 == 0) | (self.x2 == 0), 0, self.x1 * self.x2)

    def reference(self, x1: Array, x2: Array) -> Array:
        return np.where((x1 == 0) | (x2 == 0), np.zeros((), x1.dtype), x1 * x2)

    def slopes(self) -> Any:
        return self.x2, self.x1


def chain(x1: Output, x2: Output) -> Output:
    return build(ChainProduct, x1, x2)


class SumLike(Op):
    """Sums `x` over the axes along which `like` broadcasts to it, giving the shape of `like`.

    It is the gradient of a broadcast.
    """

    SHAPE_INPUTS = ("like",)

    x: Input
    like: SideInput
    y: Output = result()

    def infer(self) -> TensorType:
        broadcasts_to(self.like, self.x.shape, like=self.x)
        return TensorType(expect(self.x, INEXACT).dtype, self.like.shape)

    def reference(self, x: Array, like: Array) -> Array:
        np.broadcast_to(like, x.shape)
        padded = (1,) * (x.ndim - like.ndim) + like.shape
        axes = tuple(axis for axis, size in enumerate(padded) if size == 1)
        return wide_call(long_sum, x, axis=axes).reshape(like.shape)

    def vjp(self, scope: Scope, dy: Output) -> Any:
        return build(FullLike, self.x, dy), None

    def vmap(self, batch: Batch) -> Any:
        like = batch[self.like]
        wide = like[(slice(None), *[None] * (len(self.x.shape) - len(self.like.shape)))]
        return reshape(batch.again(like=wide)[0], like.shape)

    def flops(self) -> Size:
        return product(*self.x.shape)

    @classmethod
    def sample(cls, g: Gen) -> Self:
        x = g.tensor(INEXACT)
        return cls(x, g.tensor(DATA, g.broadcastable(x.shape, grow=False)))


class Unslice(Op):
    """Zeros in the shape of `like`, with `x` in the place of `like[key]`: the gradient of Slice."""

    SHAPE_INPUTS = ("like",)

    x: Input
    like: SideInput
    key: KeyAttr
    y: Output = result()

    def infer(self) -> TensorType:
        shape = sliced_shape(self.like, self.key)
        reason = f"x must have the shape of the slice, {Shape(shape)}, but it is {self.x.type}"
        require(len(shape) == len(self.x.shape), reason)
        for axis, size in enumerate(shape):
            require(equal(self.x.shape[axis], size), reason, (self.x, axis))
        return TensorType(expect(self.x, INEXACT).dtype, self.like.shape)

    def reference(self, x: Array, like: Array) -> Array:
        y = np.zeros(like.shape, x.dtype)
        if y[self.key].shape != x.shape:
            raise ValueError("NumPy would broadcast it")
        y[self.key] = x
        return y

    def vjp(self, scope: Scope, dy: Output) -> Any:
        return dy[self.key], None

    def vmap(self, batch: Batch) -> Any:
        return batch.again(key=(slice(None), *self.key))

    @classmethod
    def sample(cls, g: Gen) -> Self:
        given = vars(Slice.sample(g))
        sizes = tuple(map(g.value_of, given["x"].shape))
        key = map_dims(given["key"], g.value_of)
        shape = [g.size_of(size) for size in np.empty(sizes)[key].shape]
        return cls(g.tensor(INEXACT, shape), given["x"], given["key"])


def shifted(x: Output, axis: int, by: int) -> Output:
    """`x` moved along an axis, towards its end if `by` is positive, with zeros coming in."""
    kept, edge = ((None, -by), (-by, None)) if by > 0 else ((-by, None), (None, -by))
    parts = [zeros_like(along(x, axis, *edge)), along(x, axis, *kept)]
    return concat(parts if by > 0 else parts[::-1], axis=axis)


class Recurrence(Op):
    """`y[i] = terms[i] + factors[i] * y[i - 1]` along an axis, or from `y[i + 1]` if `reverse`.

    The operands are floats or complex numbers of one shape. A product with 0 is 0, even if the
    other factor is NaN or infinite. The gradient of `cumulative_prod` uses it.
    """

    terms: Input
    factors: Input
    axis: int
    reverse: bool = False
    y: Output = result()

    def infer(self) -> TensorType:
        terms, factors = self.terms, self.factors
        axis_of(terms, self.axis)
        require(len(terms.shape) == len(factors.shape), "the ranks must be equal")
        shape = [
            same_size((terms, i), (factors, i), f"the sizes of axis {i}")
            for i in range(len(terms.shape))
        ]
        return TensorType(same_dtype(INEXACT, terms, factors), shape)

    def expand(self, scope: Scope) -> Output:
        # Each round doubles the span that `y` covers.
        y, factors, reach = widened(self.terms), widened(self.factors), 1
        size = y.shape[self.axis]
        if isinstance(size, Dim):
            factors = ensure_shape(factors, y.shape)
            return self._at_any_size(y, factors).astype(self.y.dtype)
        while reach < size:
            by = -reach if self.reverse else reach
            y = y + chain(shifted(y, self.axis, by), factors)
            factors, reach = chain(factors, shifted(factors, self.axis, by)), 2 * reach
        return y.astype(self.y.dtype)

    def _at_any_size(self, y: Output, factors: Output) -> Output:
        """Rounds enough for any axis. Each has only the elements that are not yet final.

        So the rounds that a size does not need are empty, and a compiler drops them.
        """
        axis, step = self.axis, -1 if self.reverse else 1
        y, factors = (along(x, axis, None, None, step) for x in (y, factors))
        factors = along(factors, axis, 1, None)
        for reach in (2**power for power in range(_MOST_ROUNDS)):
            added = chain(along(y, axis, None, -reach), factors)
            y = concat(
                [along(y, axis, None, reach), along(y, axis, reach, None) + added], axis=axis
            )
            factors = chain(along(factors, axis, reach, None), along(factors, axis, None, -reach))
        return along(y, axis, None, None, step)

    def reference(self, terms: Array, factors: Array) -> Array:
        if terms.shape != factors.shape:
            raise ValueError("the shapes differ")
        y = terms.astype(at_64_bits(self.terms.dtype).dtype)
        rows, scales = (
            np.moveaxis(a, self.axis, 0)[:: -1 if self.reverse else 1] for a in (y, factors)
        )
        for i in range(1, len(rows)):
            product = scales[i].astype(y.dtype) * rows[i - 1]
            rows[i] += np.where((scales[i] == 0) | (rows[i - 1] == 0), 0, product)
        return y.astype(terms.dtype)

    def vjp(self, scope: Scope, dy: Output) -> Any:
        forward = -1 if self.reverse else 1
        factors = shifted(conjugated(self.factors), self.axis, -forward)
        reached = build(Recurrence, dy, factors, self.axis, not self.reverse)
        return reached, chain(reached, shifted(conjugated(self.y), self.axis, forward))

    def vmap(self, batch: Batch) -> Any:
        return batch.again(axis=next_axis(self.axis))

    @classmethod
    def sample(cls, g: Gen) -> Self:
        terms = g.tensor(INEXACT, min_rank=1, max_rank=3, within=(-2, 2))
        factors = g.tensor(terms.dtype, g.alike(terms.shape), within=(-1, 1))
        return cls(terms, factors, g.axis(terms), g.flag())
