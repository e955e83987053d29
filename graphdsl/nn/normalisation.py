"""Normalisation layers."""

import math
from collections.abc import Sequence
from typing import Self

import numpy as np

from graphdsl.array.arithmetic import sqrt
from graphdsl.array.builders import build, common_or_none
from graphdsl.array.casts import astype
from graphdsl.array.logic import where
from graphdsl.array.promotion import widened
from graphdsl.array.ranges import arange
from graphdsl.array.reductions import mean, sum
from graphdsl.array.reshapes import reshape
from graphdsl.array.sources import constant, stop_gradient
from graphdsl.ir.nodes import Operand, Output
from graphdsl.ir.opdef.constraints import axes_of, broadcasts_to, require, same_dtype
from graphdsl.ir.opdef.fields import Input, IntsAttr, OptionalInput, default, result
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.opdef.samples import Gen
from graphdsl.ir.scope import Scope
from graphdsl.ir.types.dtypes import FLOAT, Array
from graphdsl.ir.types.shapes import TensorType


def _type_with(x: Output, *parameters: Output | None) -> TensorType:
    same_dtype(FLOAT, x, *parameters)
    for parameter in parameters:
        if parameter is not None:
            broadcasts_to(parameter, x.shape, like=x)
    return x.type


def _scaled(y: Output, scale: Output | None, offset: Output | None) -> Output:
    y = y if scale is None else y * widened(scale)
    return y if offset is None else y + widened(offset)


def _scaled_array(y: Array, scale: Array | None, offset: Array | None) -> Array:
    y = np.array(y)
    if scale is not None:
        y *= scale.astype(y.dtype)
    if offset is not None:
        y += offset.astype(y.dtype)
    return y


def _normalised(x: Output, axes: tuple[int, ...], epsilon: float) -> Output:
    """`x / sqrt(mean(x * x) + epsilon)` along `axes`, at any magnitude."""
    # A slice whose squares could overflow is first scaled down by a power of two.
    large = 2.0 ** (400 if x.dtype.bits == 64 else 40)
    size = sum(abs(x), axis=axes, keepdims=True)
    factor = where(size > large, constant(large**-2, x.dtype), 1)
    if epsilon < large**-2:  # too small to hide squares that underflow, so those are scaled up
        factor = where(size < 1 / large, large**2, factor)
    scaled = x * factor
    squares = mean(scaled * scaled, axis=axes, keepdims=True)
    return scaled * (1 / sqrt(squares + epsilon * factor * factor))


def _normalised_array(x: Array, axes: tuple[int, ...], epsilon: float) -> Array:
    # In units of the largest element, no square that matters overflows or underflows.
    size = np.abs(x).max(axes, keepdims=True, initial=math.sqrt(abs(epsilon)))
    size = np.where(np.isfinite(size) & (size > 0), size, 1)
    squares = np.square(x / size).sum(axes, keepdims=True) / np.ones_like(x).sum(
        axes, keepdims=True
    )
    return np.asarray(x / size / np.sqrt(squares + epsilon / size / size))


def _sample_parameter(g: Gen, x: Output) -> Output:
    return g.tensor(x.dtype, g.broadcastable(x.shape, grow=False))


class LayerNorm(Op):
    """Gives each slice along `axis` mean 0 and variance 1, then applies `scale` and `offset`."""

    x: Input
    scale: OptionalInput = default(None)
    offset: OptionalInput = default(None)
    axis: IntsAttr = default((-1,))
    epsilon: float = 1e-5
    y: Output = result()

    def infer(self) -> TensorType:
        axes_of(self.x, self.axis)
        return _type_with(self.x, self.scale, self.offset)

    def expand(self, scope: Scope) -> Output:
        x = widened(self.x)
        # Measured from the first element, the mean of equal elements is exact, however large.
        # A sum picks that element out: with a slice, XLA takes twice as long over a transformer.
        first = x
        for axis in axes_of(x, self.axis):
            places = reshape(
                arange(x.shape[axis]), [x.shape[axis], *[1] * (len(x.shape) - axis - 1)]
            )
            first = sum(where(places == 0, first, 0), axis=axis, keepdims=True)
        x = x - stop_gradient(first)
        centred = x - mean(x, axis=self.axis, keepdims=True)
        unit = _normalised(centred, self.axis, self.epsilon)
        return astype(_scaled(unit, self.scale, self.offset), self.x.dtype)

    def reference(self, x: Array, scale: Array | None, offset: Array | None) -> Array:
        wide = x.astype(np.float64)
        count = np.ones_like(wide).sum(self.axis, keepdims=True)
        centred = wide - wide.sum(self.axis, keepdims=True) / count
        unit = _normalised_array(centred, self.axis, self.epsilon)
        return _scaled_array(unit, scale, offset).astype(x.dtype)

    @classmethod
    def sample(cls, g: Gen) -> Self:
        x = g.tensor(FLOAT, min_rank=1)
        scale, offset = (_sample_parameter(g, x) if g.flag() else None for _ in range(2))
        return cls(x, scale, offset, g.axes(x) or -1, g.choice([0.1, 1.0]))


class RmsNorm(Op):
    """Divides each slice along `axis` by its root mean square, then multiplies by `scale`."""

    x: Input
    scale: OptionalInput = default(None)
    axis: IntsAttr = default((-1,))
    epsilon: float = 1e-6
    y: Output = result()

    def infer(self) -> TensorType:
        axes_of(self.x, self.axis)
        reason = f"epsilon must be finite and at least 0, not {self.epsilon}"
        require(0 <= self.epsilon < math.inf, reason)
        return _type_with(self.x, self.scale)

    def expand(self, scope: Scope) -> Output:
        unit = _normalised(widened(self.x), self.axis, self.epsilon)
        return astype(_scaled(unit, self.scale, None), self.x.dtype)

    def reference(self, x: Array, scale: Array | None) -> Array:
        unit = _normalised_array(x.astype(np.float64), self.axis, self.epsilon)
        return _scaled_array(unit, scale, None).astype(x.dtype)

    @classmethod
    def sample(cls, g: Gen) -> Self:
        x = g.tensor(FLOAT, min_rank=1)
        scale = _sample_parameter(g, x) if g.flag() else None
        return cls(x, scale, g.axes(x) or -1, g.choice([0.1, 1.0]))


class BatchNorm(Op):
    """`(x - mean) / sqrt(variance + epsilon) * scale + offset`, with statistics that are given."""

    x: Input
    mean: Input
    variance: Input
    scale: OptionalInput = default(None)
    offset: OptionalInput = default(None)
    epsilon: float = 1e-5
    y: Output = result()

    def infer(self) -> TensorType:
        return _type_with(*self.op.inputs)

    def expand(self, scope: Scope) -> Output:
        factor = _scaled(1 / sqrt(widened(self.variance) + self.epsilon), self.scale, None)
        centred = widened(self.x) - widened(self.mean)
        return astype(_scaled(centred, factor, self.offset), self.x.dtype)

    def reference(
        self, x: Array, mean: Array, variance: Array, scale: Array | None, offset: Array | None
    ) -> Array:
        unit = x.astype(np.float64)
        unit -= mean.astype(np.float64)
        unit /= np.sqrt(variance.astype(np.float64) + self.epsilon)
        return _scaled_array(unit, scale, offset).astype(x.dtype)

    @classmethod
    def sample(cls, g: Gen) -> Self:
        x = g.tensor(FLOAT)
        variance = g.tensor(x.dtype, g.broadcastable(x.shape, grow=False), within=(0, 4))
        scale, offset = (_sample_parameter(g, x) if g.flag() else None for _ in range(2))
        return cls(x, _sample_parameter(g, x), variance, scale, offset, g.choice([0.1, 1.0]))


def batch_norm(
    x: Operand,
    mean: Operand,
    variance: Operand,
    scale: Operand | None = None,
    offset: Operand | None = None,
    *,
    epsilon: float = 1e-5,
) -> Output:
    """`(x - mean) / sqrt(variance + epsilon) * scale + offset`, with the statistics you give.

    The operands are floats, and each must broadcast to the shape of `x`. `scale` and `offset` may
    be None. To use the batch's own statistics, pass `gd.mean` and `gd.var` over every axis but the
    channels. It keeps no running averages: `BatchNormLayer` does.

    >>> with gd.Eager():
    ...     x = gd.constant([[1.0, 10.0], [3.0, 50.0]])
    ...     gd.nn.batch_norm(x, gd.mean(x, axis=0), gd.var(x, axis=0)).as_tensor().round(3)
    array([[-1., -1.], [ 1.,  1.]], dtype=float32)
    """
    x, mean, variance, scale, offset = common_or_none(BatchNorm, x, mean, variance, scale, offset)
    return build(BatchNorm, x, mean, variance, scale, offset, epsilon)


def layer_norm(
    x: Operand,
    scale: Operand | None = None,
    offset: Operand | None = None,
    *,
    axis: int | Sequence[int] = -1,
    epsilon: float = 1e-5,
) -> Output:
    """Normalises each slice of the float `x` along `axis`, one or several, to mean 0, variance 1.

    The result is `(x - mean) / sqrt(variance + epsilon) * scale + offset`, where the variance has
    no correction. `scale` and `offset` must broadcast to the shape of `x`, and may be None.

    >>> with gd.Eager():
    ...     gd.nn.layer_norm([[1.0, 3.0], [50.0, 10.0]], scale=2.0).as_tensor().round(3)
    array([[-2.,  2.], [ 2., -2.]], dtype=float32)
    """
    x, scale, offset = common_or_none(LayerNorm, x, scale, offset)
    return build(LayerNorm, x, scale, offset, axis, epsilon)


def rms_norm(
    x: Operand,
    scale: Operand | None = None,
    *,
    axis: int | Sequence[int] = -1,
    epsilon: float = 1e-6,
) -> Output:
    """`x / sqrt(mean(x * x) + epsilon) * scale` for floats, with the mean along `axis`.

    `axis` is one or several. `scale` must broadcast to the shape of `x`, and may be None. The
    squares do not overflow, however large `x` is.

    >>> with gd.Eager():
    ...     gd.nn.rms_norm([[1.0, 7.0], [-1e30, 7e30]]).as_tensor().round(3)
    array([[ 0.2,  1.4], [-0.2,  1.4]], dtype=float32)
    """
    x, scale = common_or_none(RmsNorm, x, scale)
    return build(RmsNorm, x, scale, axis, epsilon)
