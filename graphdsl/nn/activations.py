"""Activation functions."""

import math
from typing import Any, Self

import numpy as np

from graphdsl.array import arithmetic, reductions
from graphdsl.array.builders import build, unary
from graphdsl.array.casts import astype
from graphdsl.array.exponential import erfc, exp
from graphdsl.array.families import FloatUnary, Unary
from graphdsl.array.gradient_ops import chain
from graphdsl.array.logic import where
from graphdsl.array.promotion import long_sum, wide_call, widened
from graphdsl.array.sources import stop_gradient
from graphdsl.array.statistics import log_of_total
from graphdsl.ir.nodes import Operand, Output
from graphdsl.ir.opdef.batches import Batch, next_axis
from graphdsl.ir.opdef.constraints import axis_of, expect
from graphdsl.ir.opdef.fields import Input, result
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.opdef.samples import Gen
from graphdsl.ir.scope import Scope
from graphdsl.ir.types.dtypes import FLOAT, Array
from graphdsl.ir.types.shapes import TensorType

_GELU_SLOPE, _GELU_CUBIC = math.sqrt(8 / math.pi), 0.044715


class Relu(Unary):
    """`maximum(x, 0)` for each integer or float. NaN stays NaN, and the gradient at 0 is 0.

    >>> with gd.Eager():
    ...     gd.nn.relu([-2.0, 0.0, 3.0]).as_tensor()
    array([0., 0., 3.], dtype=float32)
    """

    def expand(self, scope: Scope) -> Output:
        return arithmetic.maximum(self.x, 0)

    def reference(self, x: Array) -> Array:
        return np.where(x < 0, np.zeros_like(x), x)

    def vjp(self, scope: Scope, dy: Output) -> Any:
        return where(self.y > 0, dy, 0)


class Sigmoid(FloatUnary):
    """`1 / (1 + exp(-x))` for each element of a float tensor, from 0 to 1.

    >>> with gd.Eager():
    ...     gd.nn.sigmoid([-np.inf, 0.0, np.inf]).as_tensor()
    array([0. , 0.5, 1. ], dtype=float32)
    """

    def expand(self, scope: Scope) -> Output:
        return astype(1 / (1 + exp(-widened(self.x))), self.x.dtype)

    def reference(self, x: Array) -> Array:
        return wide_call(lambda wide: np.exp(-np.logaddexp(0, -wide)), x)

    def slopes(self) -> Any:
        return self.y * sigmoid(-self.x)


class Silu(FloatUnary):
    """`x * sigmoid(x)` for each float, which is also called swish. It is 0 at -inf.

    >>> with gd.Eager():
    ...     gd.nn.silu([-1.0, 0.0, 1.0]).as_tensor().round(3)
    array([-0.269,  0.   ,  0.731], dtype=float32)
    """

    def expand(self, scope: Scope) -> Output:
        x = widened(self.x)
        return astype(where(x == -math.inf, 0, x) / (1 + exp(-x)), self.x.dtype)

    def reference(self, x: Array) -> Array:
        return wide_call(
            lambda wide: np.where(wide == -np.inf, 0, wide) * np.exp(-np.logaddexp(0, -wide)), x
        )

    def slopes(self) -> Any:
        gate = sigmoid(self.x)
        return gate + chain(self.x, gate * sigmoid(-self.x))


class Gelu(FloatUnary):
    """Each float times the standard normal CDF at it.

    `approximate` uses the tanh formula for that.
    """

    approximate: bool = False

    def cdf(self, x: Output) -> Output:
        """The normal CDF, by `erfc` or `sigmoid`: `1 + erf` and `1 + tanh` lose the lower tail."""
        if self.approximate:
            return sigmoid(_GELU_SLOPE * (x + _GELU_CUBIC * x * x * x))
        return 0.5 * erfc(x * -math.sqrt(0.5))

    def expand(self, scope: Scope) -> Output:
        x = widened(self.x)
        return astype(where(x == -math.inf, 0, x) * self.cdf(x), self.x.dtype)

    def slopes(self) -> Any:
        x, cdf = self.x, self.cdf(self.x)
        if self.approximate:
            density = chain(cdf * self.cdf(-x), _GELU_SLOPE * (1 + 3 * _GELU_CUBIC * x * x))
        else:
            density = exp(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi))
        return cdf + chain(x, density)

    def reference(self, x: Array) -> Array:
        import scipy.special  # slow to import

        def cdf(wide: Array) -> Array:
            if not self.approximate:
                return np.asarray(scipy.special.ndtr(wide))
            inner = _GELU_SLOPE * (wide + _GELU_CUBIC * wide**3)
            return np.asarray(scipy.special.expit(inner))

        return wide_call(lambda wide: np.where(wide == -np.inf, 0, wide) * cdf(wide), x)

    @classmethod
    def sample(cls, g: Gen) -> Self:
        return cls(g.tensor(FLOAT), g.flag())


def log_probabilities(logits: Array, axis: int) -> Array:
    """The log-softmax of a NumPy array along `axis`."""
    shifted = logits - logits.max((axis,), keepdims=True, initial=-np.inf)
    others = long_sum(np.where(shifted == 0, 0, np.exp(shifted)), axis, keepdims=True)
    peaks = np.sum(shifted == 0, axis, keepdims=True).astype(logits.dtype)
    return np.asarray(shifted - np.log1p(others + (peaks - 1)))


class _OverLogits(Op, family=True):
    logits: Input
    axis: int = -1
    y: Output = result()

    def infer(self) -> TensorType:
        axis_of(self.logits, self.axis)
        return expect(self.logits, FLOAT)

    def shifted(self, scope: Scope) -> Output:
        """The logits minus their maximum, so that `exp` cannot overflow."""
        x = widened(self.logits)
        peak = reductions.Max.create(scope, x, self.axis, keepdims=True, allow_empty=True)
        return x - stop_gradient(peak)

    def vmap(self, batch: Batch) -> Any:
        return batch.again(axis=next_axis(self.axis))

    @classmethod
    def sample(cls, g: Gen) -> Self:
        x = g.tensor(FLOAT, min_rank=1)
        return cls(x, g.axis(x))


class Softmax(_OverLogits):
    """`exp(logits)` for floats, scaled so that each slice along `axis` sums to 1."""

    def expand(self, scope: Scope) -> Output:
        weights = exp(self.shifted(scope))
        total = reductions.sum(weights, axis=self.axis, keepdims=True)
        return astype(weights * (1 / total), self.logits.dtype)

    def reference(self, logits: Array) -> Array:
        return wide_call(lambda wide: np.exp(log_probabilities(wide, self.axis)), logits)

    def vjp(self, scope: Scope, dy: Output) -> Any:
        return softmax_vjp(self.y, dy, self.axis)


def softmax_vjp(y: Output, dy: Output, axis: int) -> Output:
    """The cotangent of the logits, from the softmax `y` and its cotangent `dy`."""
    mean = reductions.sum(chain(dy, y), axis=axis, keepdims=True)
    return balanced(chain(y, dy - mean), y > 0.5, axis)


def balanced(gradient: Output, is_top: Output, axis: int) -> Output:
    """A cotangent of logits, with the entry at `is_top` recomputed as minus the sum of the rest.

    The entries sum to zero, so the value is the same. But computed directly, a class with nearly
    all of the probability would get the difference of two nearly equal numbers.
    """
    others = reductions.sum(where(is_top, 0, gradient), axis=axis, keepdims=True)
    return where(is_top, -others, gradient)


class LogSoftmax(_OverLogits):
    """`log(softmax(logits))` along `axis`, finite even where the softmax underflows to 0."""

    def expand(self, scope: Scope) -> Output:
        shifted = self.shifted(scope)
        return astype(shifted - log_of_total(shifted, self.axis), self.logits.dtype)

    def reference(self, logits: Array) -> Array:
        return wide_call(log_probabilities, logits, axis=self.axis)

    def vjp(self, scope: Scope, dy: Output) -> Any:
        p = softmax(self.logits, self.axis)
        total = reductions.sum(dy, axis=self.axis, keepdims=True)
        return balanced(dy - chain(p, total), p > 0.5, self.axis)


relu = unary(Relu, "relu")
sigmoid = unary(Sigmoid, "sigmoid")
silu = unary(Silu, "silu")


def gelu(x: Operand, approximate: bool = False) -> Output:
    """The Gaussian error linear unit: each float in `x` times the standard normal CDF at it.

    `approximate=True` uses the usual tanh formula in place of the exact CDF.

    >>> with gd.Eager():
    ...     gd.nn.gelu([-1.0, 0.0, 1.0]).as_tensor().round(3)
    array([-0.159,  0.   ,  0.841], dtype=float32)
    """
    return build(Gelu, x, approximate)


def softmax(x: Operand, axis: int = -1) -> Output:
    """Turns float logits into probabilities: `exp(x)`, scaled to sum to 1 along `axis`.

    Large logits do not overflow. A logit of -inf gets probability 0, but a slice of only -inf gives
    NaN.

    >>> with gd.Eager():
    ...     gd.nn.softmax([1000.0, 1000.0, -np.inf]).as_tensor()
    array([0.5, 0.5, 0. ], dtype=float32)
    """
    return build(Softmax, x, axis)


def log_softmax(x: Operand, axis: int = -1) -> Output:
    """`log(softmax(x))` of float logits along `axis`, in the shape of `x`.

    It stays finite and accurate where the softmax itself underflows to 0.

    >>> with gd.Eager():
    ...     gd.nn.log_softmax([1000.0, 0.0]).as_tensor()
    array([    0., -1000.], dtype=float32)
    """
    return build(LogSoftmax, x, axis)
