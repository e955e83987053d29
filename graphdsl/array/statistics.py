"""Reductions that expand into sums and maxima: variance, log-sum-exp and counts."""

from typing import Any, Self

import numpy as np

from graphdsl.array import reductions
from graphdsl.array.arithmetic import maximum, sqrt
from graphdsl.array.builders import build
from graphdsl.array.casts import astype
from graphdsl.array.exponential import exp, log1p
from graphdsl.array.floats import isfinite
from graphdsl.array.gradient_ops import chain
from graphdsl.array.logic import where
from graphdsl.array.promotion import long_sum, wide_call, widened
from graphdsl.array.reductions import Axes, Max, Reduction
from graphdsl.array.reshapes import reshape
from graphdsl.array.sources import constant, stop_gradient
from graphdsl.ir.nodes import Operand, Output
from graphdsl.ir.opdef.samples import Gen
from graphdsl.ir.scope import Scope
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.dtypes import FLOAT, NUMERIC_OR_BOOL, Array
from graphdsl.ir.types.shapes import TensorType


class Var(Reduction):
    """The variance of floats over `axis`: summed squared deviations over `count - correction`."""

    ACCEPTS = FLOAT

    correction: float = 0.0

    def deviations(self, x: Output) -> tuple[Output, Output]:
        """`x` less its mean, and the degrees of freedom."""
        centred = x - reductions.mean(x, axis=self.axis, keepdims=True)
        return centred, maximum(constant(self.count, x.dtype) - self.correction, 0)

    def variance(self) -> Output:
        centred, freedom = self.deviations(widened(self.x))
        return reductions.sum(centred * centred, **self.options) / freedom

    def expand(self, scope: Scope) -> Output:
        return astype(self.variance(), self.x.dtype)

    def numpy_variance(self, x: Array) -> Array:
        # np.var gives the same, but warns of too few elements in a way that np.errstate misses.
        count = self.count_in(x)
        centred = x - long_sum(x, self.axis, keepdims=True) / count
        return np.asarray(
            long_sum(np.square(centred), **self.options) / max(count - self.correction, 0)
        )

    def reference(self, x: Array) -> Array:
        return wide_call(self.numpy_variance, x)

    @classmethod
    def sample(cls, g: Gen) -> Self:
        x = g.tensor(FLOAT)
        return cls(x, g.axes(x) if g.flag() else None, g.flag(), g.choice([0.0, 1.0, 0.5]))


class Std(Var):
    """The standard deviation of floats over `axis`: the square root of what Var gives."""

    def expand(self, scope: Scope) -> Output:
        return astype(sqrt(self.variance()), self.x.dtype)

    def reference(self, x: Array) -> Array:
        return wide_call(lambda wide: np.sqrt(self.numpy_variance(wide)), x)

    def vjp(self, scope: Scope, dy: Output) -> Any:
        # The slope does not depend on the scale, so take one at which no square overflows or
        # underflows. Where all are equal the root has no slope, and as for abs it is taken as zero.
        centred, freedom = self.deviations(self.x)
        centred, _ = self.deviations(centred)  # the rounding of the mean may be all that is left
        scale = Max.create(scope, abs(centred), self.axis, keepdims=True, allow_empty=True).y
        unit = centred / stop_gradient(where(scale == 0, 1, scale))
        squares = reductions.sum(unit * unit, axis=self.axis, keepdims=True)
        return chain(self.spread(dy), chain(unit, 1 / sqrt(squares * freedom)))


def log_of_total(shifted: Output, axis: Axes) -> Output:
    """`log(sum(exp(shifted)))` where the maximum is 0, accurate even if the rest adds little."""
    is_peak = shifted == 0
    peaks = astype(reductions.sum(is_peak, axis=axis, keepdims=True), shifted.dtype)
    others = reductions.sum(where(is_peak, 0, exp(shifted)), axis=axis, keepdims=True)
    return log1p(others + (peaks - 1))


class Logsumexp(Reduction):
    """`log(sum(exp(x)))` of floats over `axis`, without overflow. No elements give -inf."""

    ACCEPTS = FLOAT

    def expand(self, scope: Scope) -> Output:
        x = widened(self.x)
        peak = Max.create(scope, x, self.axis, keepdims=True, allow_empty=True).y
        shift = stop_gradient(where(isfinite(peak), peak, 0))
        logs = log_of_total(x - shift, self.axis) + shift
        return astype(reshape(logs, self.y.shape), self.x.dtype)

    def reference(self, x: Array) -> Array:
        return np.asarray(np.logaddexp.reduce(x.astype(np.float64), **self.options)).astype(x.dtype)

    def vjp(self, scope: Scope, dy: Output) -> Any:
        # As in logaddexp, the elements that equal an infinite peak share the gradient.
        peak = stop_gradient(Max.create(scope, self.x, self.axis, True, allow_empty=True).y)
        weights = exp(where((self.x == peak) & ~isfinite(peak), 0, self.x - peak))
        total = reductions.sum(weights, axis=self.axis, keepdims=True)
        return chain(self.spread(dy), weights / total)


class CountNonzero(Reduction):
    """How many elements over `axis`, or over all axes, are not zero, as int32."""

    ACCEPTS = NUMERIC_OR_BOOL

    def infer(self) -> TensorType:
        return TensorType(dtypes.int32, super().infer().shape)

    def expand(self, scope: Scope) -> Output:
        return reductions.sum(astype(self.x, dtypes.bool_), **self.options)

    def reference(self, x: Array) -> Array:
        return np.asarray(np.sum(x != 0, dtype=np.int32, **self.options))


def var(
    x: Operand, /, *, axis: Axes = None, correction: float = 0.0, keepdims: bool = False
) -> Output:
    """The variance of the floats in `x` over `axis`: one axis, several, or all if None.

    The sum of squared deviations is divided by `count - correction`, so `correction=1` gives the
    unbiased estimate. If that divisor is not positive, the result is NaN or inf. `keepdims` keeps
    the reduced axes with size 1.

    >>> with gd.Eager():
    ...     gd.var([1.0, 3.0, 5.0], correction=1).as_tensor()
    array(4., dtype=float32)
    """
    return build(Var, x, axis, keepdims, correction)


def std(
    x: Operand, /, *, axis: Axes = None, correction: float = 0.0, keepdims: bool = False
) -> Output:
    """The standard deviation of the floats in `x` over `axis`: one axis, several, or all if None.

    It is the square root of `var`, whose divisor is `count - correction`. `keepdims` keeps the
    reduced axes with size 1. Where all elements are equal, the gradient is zero.
    """
    return build(Std, x, axis, keepdims, correction)


def logsumexp(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Output:
    """`log(sum(exp(x)))` of floats over `axis`: one axis, several, or all if None.

    Large elements do not overflow, and no elements give -inf. `keepdims` keeps the reduced axes
    with size 1.
    """
    return build(Logsumexp, x, axis, keepdims)


def count_nonzero(x: Operand, /, *, axis: Axes = None, keepdims: bool = False) -> Output:
    """How many elements are true or not zero, over `axis`: one axis, several, or all if None.

    The result is int32, and NaN counts as not zero. `keepdims` keeps the reduced axes with size 1.
    """
    return build(CountNonzero, x, axis, keepdims)
