"""Activation functions."""

import math
from typing import Any, Self

import numpy as np

from graphdsl.array import arithmetic, reductions
from graphdsl.array.calling import build, unary
from graphdsl.array.casting import astype
from graphdsl.array.exponential import erf, exp, log
from graphdsl.array.families import FloatUnary, Unary
from graphdsl.array.logic import where
from graphdsl.array.promotion import wide_call, widened
from graphdsl.array.sources import stop_gradient
from graphdsl.array.trigonometry import tanh
from graphdsl.ir.dtypes import FLOAT, Array
from graphdsl.ir.fields import Input, result
from graphdsl.ir.nodes import Operand, Output
from graphdsl.ir.op import Op
from graphdsl.ir.rules import axis_of, expect
from graphdsl.ir.sampling import Gen
from graphdsl.ir.scope import Scope
from graphdsl.ir.shapes import TensorType


class Relu(Unary):
    """Replaces negative elements by zero."""

    def expand(self, scope: Scope) -> Output:
        return arithmetic.maximum(self.x, 0)

    def reference(self, x: Array) -> Array:
        return np.where(x < 0, np.zeros_like(x), x)

    def vjp(self, scope: Scope, dy: Output) -> Any:
        return where(self.y > 0, dy, 0)


class Sigmoid(FloatUnary):
    """`1 / (1 + exp(-x))`."""

    def expand(self, scope: Scope) -> Output:
        return astype(1 / (1 + exp(-widened(self.x))), self.x.dtype)

    def reference(self, x: Array) -> Array:
        return wide_call(lambda wide: np.exp(-np.logaddexp(0, -wide)), x)

    def slopes(self) -> Any:
        return self.y * sigmoid(-self.x)


class Gelu(FloatUnary):
    """`x` times the normal distribution's CDF at `x`, or its approximation by tanh."""

    approximate: bool = False

    def expand(self, scope: Scope) -> Output:
        x = widened(self.x)
        if self.approximate:
            curve = tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))
        else:
            curve = erf(x * math.sqrt(0.5))
        return astype(0.5 * x * (1 + curve), self.x.dtype)

    def reference(self, x: Array) -> Array:
        import scipy.special  # slow to import

        def cdf(wide: Array) -> Array:
            if not self.approximate:
                return np.asarray(scipy.special.ndtr(wide))
            inner = math.sqrt(8 / math.pi) * (wide + 0.044715 * wide**3)
            return np.asarray(scipy.special.expit(inner))

        return wide_call(lambda wide: wide * cdf(wide), x)

    @classmethod
    def sample(cls, g: Gen) -> Self:
        return cls(g.tensor(FLOAT), g.flag())


class _OverLogits(Op, family=True):
    logits: Input
    axis: int = -1
    y: Output = result()

    def infer(self) -> TensorType:
        axis_of(self.logits, self.axis)
        return expect(self.logits, FLOAT)

    def shifted(self, scope: Scope) -> Output:
        """The logits less their peak, so that `exp` cannot overflow."""
        x = widened(self.logits)
        peak = reductions.Max.create(scope, x, self.axis, keepdims=True, allow_empty=True)
        return x - stop_gradient(peak)

    def log_probabilities(self, logits: Array) -> Array:
        shifted = logits - logits.max((self.axis,), keepdims=True, initial=-np.inf)
        return np.asarray(shifted - np.log(np.exp(shifted).sum(self.axis, keepdims=True)))

    @classmethod
    def sample(cls, g: Gen) -> Self:
        x = g.tensor(FLOAT, min_rank=1)
        return cls(x, g.axis(x))


class Softmax(_OverLogits):
    """Scales `exp(logits)` so that each slice along `axis` sums to one."""

    def expand(self, scope: Scope) -> Output:
        weights = exp(self.shifted(scope))
        total = reductions.sum(weights, axis=self.axis, keepdims=True)
        return astype(weights / total, self.logits.dtype)

    def reference(self, logits: Array) -> Array:
        return wide_call(lambda wide: np.exp(self.log_probabilities(wide)), logits)

    def vjp(self, scope: Scope, dy: Output) -> Any:
        return self.y * (dy - reductions.sum(dy * self.y, axis=self.axis, keepdims=True))


class LogSoftmax(_OverLogits):
    """The logarithm of the softmax, without its underflow."""

    def expand(self, scope: Scope) -> Output:
        shifted = self.shifted(scope)
        total = reductions.sum(exp(shifted), axis=self.axis, keepdims=True)
        return astype(shifted - log(total), self.logits.dtype)

    def reference(self, logits: Array) -> Array:
        return wide_call(self.log_probabilities, logits)

    def vjp(self, scope: Scope, dy: Output) -> Any:
        return dy - exp(self.y) * reductions.sum(dy, axis=self.axis, keepdims=True)


relu = unary(Relu, "relu")
sigmoid = unary(Sigmoid, "sigmoid")


def gelu(x: Operand, approximate: bool = False) -> Output:
    """`x` times the normal distribution's CDF at `x`, or its approximation by tanh."""
    return build(Gelu, x, approximate)


def softmax(x: Operand, axis: int = -1) -> Output:
    """Scales `exp(x)` so that each slice along `axis` sums to one."""
    return build(Softmax, x, axis)


def log_softmax(x: Operand, axis: int = -1) -> Output:
    """The logarithm of the softmax, without its underflow."""
    return build(LogSoftmax, x, axis)
