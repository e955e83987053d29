"""Uniform, normal and integer random tensors, computed from random bits."""

import math
from typing import Self

import numpy as np

from graphdsl.array.arithmetic import clip, maximum, minimum, sqrt
from graphdsl.array.array_api import dtype_of
from graphdsl.array.assertions import setting
from graphdsl.array.casts import astype, bitcast
from graphdsl.array.creation import zeros
from graphdsl.array.exponential import log1p
from graphdsl.array.logic import where
from graphdsl.array.reshapes import Sizes, broadcast_to
from graphdsl.array.sources import constant, in_steps
from graphdsl.array.trigonometry import cos
from graphdsl.ir.nodes import Operand, Output
from graphdsl.ir.opdef.constraints import check_dtype, require
from graphdsl.ir.opdef.fields import DTypeAttr, SizeAttr, default
from graphdsl.ir.opdef.samples import Gen
from graphdsl.ir.scope import Scope, scope_for
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.dtypes import FLOAT, INTEGER, Array, DType, DTypeLike
from graphdsl.ir.types.shapes import SizeLike, TensorType
from graphdsl.random.keys import Draw, key_of, new_stream

_PRECISION = {dtypes.bfloat16: 8, dtypes.float16: 11, dtypes.float32: 24, dtypes.float64: 53}


class _FloatDraw(Draw, family=True):
    dtype: DTypeAttr = default(dtypes.float32)

    def infer(self) -> TensorType:
        check_dtype(self.dtype, FLOAT)
        return TensorType(self.dtype, self.shape)

    def unit(self, dtype: DType, part: str = "") -> Output:
        """Uniform floats in [0, 1), from only the bits that `dtype` holds, so none rounds to 1."""
        top = self.bits(part) >> (64 - _PRECISION[dtype])
        whole = astype(top, dtypes.int64 if dtype.bits == 64 else dtypes.int32)
        return astype(whole, dtype) * 2.0 ** -_PRECISION[dtype]

    def numpy_unit(self, key: Array, dtype: DType, part: str = "") -> Array:
        top = self.numpy_bits(key, part) >> (64 - _PRECISION[dtype])
        return np.asarray(top / 2 ** _PRECISION[dtype])

    @classmethod
    def sample(cls, g: Gen) -> Self:
        return cls(g.tensor(dtypes.uint64, ()), g.shape(), "0", g.dtype(FLOAT))


class RandomUniform(_FloatDraw):
    """Uniform random floats from 0 up to but not including 1, decided by `key` and `stream`."""

    def expand(self, scope: Scope) -> Output:
        return self.unit(self.dtype)

    def reference(self, key: Array) -> Array:
        return self.numpy_unit(key, self.dtype).astype(self.dtype.dtype)


class RandomNormal(_FloatDraw):
    """Standard normal floats, by the Box-Muller transform, decided by `key` and `stream`."""

    @property
    def wide(self) -> DType:
        return dtypes.at_least_32_bits(self.dtype)

    def expand(self, scope: Scope) -> Output:
        radius = sqrt(-2 * log1p(-self.unit(self.wide)))
        return astype(radius * cos(2 * math.pi * self.unit(self.wide, ":angle")), self.dtype)

    def reference(self, key: Array) -> Array:
        radius = np.sqrt(-2 * np.log1p(-self.numpy_unit(key, self.wide)))
        angle = 2 * np.pi * self.numpy_unit(key, self.wide, ":angle")
        return np.asarray(radius * np.cos(angle)).astype(self.dtype.dtype)


class RandomIntegers(Draw):
    """Random integers from `low` up to but not including `high`, decided by `key` and `stream`."""

    low: SizeAttr
    high: SizeAttr
    dtype: DTypeAttr = default(dtypes.int32)

    def infer(self) -> TensorType:
        check_dtype(self.dtype, INTEGER)
        lowest, highest = dtypes.limits(self.dtype)
        require(self.high > self.low, f"there is no integer from {self.low} up to {self.high}")
        for end in (self.low, self.high - 1):
            fits = not isinstance(end, int) or lowest <= end <= highest
            require(fits, f"{end} does not fit in {self.dtype}")
        return TensorType(self.dtype, self.shape)

    def expand(self, scope: Scope) -> Output:
        # Unsigned arithmetic wraps to the right bits.
        if isinstance(self.low, int) and isinstance(self.high, int):
            span = self.high - self.low
            offsets = self.bits() if span == 2**64 else self.bits() % span
            return astype(bitcast(offsets + self.low % 2**64, dtypes.int64), self.dtype)
        # As constants of the dtype, the ends are checked to fit in it.
        wide = dtypes.int64 if self.dtype.kind == "int" else dtypes.uint64
        first, last = (
            bitcast(astype(constant(end, self.dtype), wide), dtypes.uint64)
            for end in (self.low, self.high - 1)
        )
        bits, count = self.bits(), last - first + 1
        offsets = where(count == 0, bits, bits % count)
        return astype(bitcast(offsets + first, wide), self.dtype)

    def reference(self, key: Array) -> Array:
        if self.high <= self.low:
            raise ValueError("the range is empty")
        np.array([self.low, self.high - 1], self.dtype.dtype)  # raises if an end does not fit
        offsets = self.numpy_bits(key).astype(object) % int(self.high - self.low)
        return np.array(offsets + self.low, self.dtype.dtype)

    @classmethod
    def sample(cls, g: Gen) -> Self:
        dtype = g.dtype(INTEGER)
        low = 0 if dtype.kind == "uint" else -g.size()
        return cls(g.tensor(dtypes.uint64, ()), g.shape(), "0", low, g.size(1), dtype)


def _draw(op_class: type[_FloatDraw], scope: Scope, shape: Sizes, dtype: DTypeLike) -> Output:
    return scope.add(op_class(key_of(scope), shape, new_stream(scope), dtype)).outputs[0]


def drawn_shape(shape: Sizes, *parameters: Output) -> Sizes:
    """`shape` broadcast with the parameters' shapes, so that each element gets its own draw."""
    if all(x.rank == 0 for x in parameters):
        return shape
    like = zeros(shape, dtype=parameters[0].dtype)
    for x in parameters:
        # A parameter of unknown rank cannot enlarge the shape, so it must broadcast to it.
        like = like + (broadcast_to(x, like.shape) if x.rank is None else x)
    return list(like.shape)


def _dtypes(op_class: type[Draw], dtype: DTypeLike, *parameters: Operand) -> tuple[DType, DType]:
    """The dtype of the result, which a wider parameter promotes, and the dtype to compute in."""
    own = dtype_of(dtype, op_class.OP_NAME)
    for x in parameters:
        own = (isinstance(x, Output) and dtypes.promote(own, x.dtype)) or own
    return own, dtypes.at_least_32_bits(own) if own in FLOAT else dtypes.float32


def _is(value: Operand, number: int) -> bool:
    return isinstance(value, int | float) and value == number


@in_steps
def uniform(
    shape: Sizes = (), low: Operand = 0.0, high: Operand = 1.0, *, dtype: DTypeLike = dtypes.float32
) -> Output:
    """Random floats spread evenly from `low` to `high`, new in each run.

    The bounds are finite numbers or tensors, and the result has `shape` broadcast with their
    shapes. The default range excludes 1, but with other bounds rounding can give `high` itself.
    `Session(seed=)` makes the sequence repeatable. It does not work in eager mode.

    >>> with gd.Graph() as graph:
    ...     x = gd.random.uniform((1000,), low=2.0, high=4.0)
    >>> values = gd.Session(graph, "numpy", seed=0).run(x)
    >>> print(values.min().round(1), values.max().round(1))
    2.0 4.0
    """
    with scope_for([low, high]) as scope:
        if _is(low, 0) and _is(high, 1):
            return _draw(RandomUniform, scope, shape, dtype)
        own, wide = _dtypes(RandomUniform, dtype, low, high)
        start, end = setting(low, wide, "uniform", "low"), setting(high, wide, "uniform", "high")
        unit = astype(_draw(RandomUniform, scope, drawn_shape(shape, start, end), dtype), wide)
        # `end - start` could overflow, and the clip keeps rounding from passing the bounds.
        mixed = unit * end + (1 - unit) * start
        return astype(clip(mixed, minimum(start, end), maximum(start, end)), own)


@in_steps
def normal(
    shape: Sizes = (),
    mean: Operand = 0.0,
    stddev: Operand = 1.0,
    *,
    dtype: DTypeLike = dtypes.float32,
) -> Output:
    """Normally distributed random floats, new in each run.

    `mean` and `stddev` are finite numbers or tensors, and `stddev` cannot be negative. The result
    has `shape` broadcast with their shapes. `Session(seed=)` makes the sequence repeatable. It does
    not work in eager mode.

    >>> with gd.Graph() as graph:
    ...     x = gd.random.normal((10_000,), mean=5.0, stddev=0.5)
    >>> values = gd.Session(graph, "numpy", seed=0).run(x)
    >>> print(values.mean().round(1), values.std().round(1))
    5.0 0.5
    """
    with scope_for([mean, stddev]) as scope:
        if _is(mean, 0) and _is(stddev, 1):
            return _draw(RandomNormal, scope, shape, dtype)
        own, wide = _dtypes(RandomNormal, dtype, mean, stddev)
        centre = setting(mean, wide, "normal", "mean")
        spread = setting(stddev, wide, "normal", "stddev", 0)
        x = astype(_draw(RandomNormal, scope, drawn_shape(shape, centre, spread), dtype), wide)
        return astype(x * spread + centre, own)


def integers(
    shape: Sizes, low: SizeLike, high: SizeLike, *, dtype: DTypeLike = dtypes.int32
) -> Output:
    """Random integers spread evenly from `low` up to but not including `high`, new in each run.

    The bounds are integers or Dims, not tensors. The range cannot be empty, and must fit in
    `dtype`. `Session(seed=)` makes the sequence repeatable. It does not work in eager mode.

    >>> with gd.Graph() as graph:
    ...     dice = gd.random.integers((200,), 1, 7)
    >>> np.unique(gd.Session(graph, "numpy", seed=0).run(dice))
    array([1, 2, 3, 4, 5, 6], dtype=int32)
    """
    scope = scope_for(())
    return RandomIntegers.create(scope, key_of(scope), shape, new_stream(scope), low, high, dtype).y
