"""Pooling over 1 to 3 spatial axes. Channels come last."""

import functools
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np

from graphdsl.array.arithmetic import maximum
from graphdsl.array.builders import build
from graphdsl.array.creation import ones, zeros
from graphdsl.array.logic import where
from graphdsl.array.padding import Widths, pad
from graphdsl.array.promotion import wide_call
from graphdsl.array.ranges import arange
from graphdsl.array.reshapes import moveaxis, reshape
from graphdsl.array.scatters import scatter_add
from graphdsl.ir.nodes import Operand, Output
from graphdsl.ir.opdef.batches import Batch
from graphdsl.ir.opdef.constraints import expect
from graphdsl.ir.opdef.fields import Input, IntsAttr, default, result
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.opdef.samples import Gen
from graphdsl.ir.scope import Scope
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.dtypes import FLOAT, NUMBER, Array, Family
from graphdsl.ir.types.shapes import TensorType
from graphdsl.ir.types.sizes.dims import Size, product
from graphdsl.nn.convolution import conv, conv_transpose
from graphdsl.nn.windows import (
    PaddingAttr,
    Slide,
    as_more_images,
    sample_geometry,
    slides,
    spatial_rank,
    taps,
)


class Pool(Op, family=True):
    ACCEPTS: ClassVar[Family]

    x: Input
    window: IntsAttr
    strides: IntsAttr
    padding: PaddingAttr = default("VALID")
    y: Output = result()

    @property
    def axes(self) -> list[Slide]:
        sizes = self.x.shape[1 : 1 + spatial_rank(self.x)]
        return slides(sizes, self.window, self.strides, [1], self.padding)

    def infer(self) -> TensorType:
        shape = expect(self.x, self.ACCEPTS).shape
        for axis, slide in enumerate(self.axes, 1):
            slide.check((self.x, axis))
        return TensorType(
            self.x.dtype, [shape[0], *(slide.count for slide in self.axes), shape[-1]]
        )

    @property
    def settings(self) -> tuple[Any, ...]:
        return self.window, self.strides, self.padding

    def flops(self) -> Size:
        return product(*self.y.shape, *(slide.window for slide in self.axes))

    def vmap(self, batch: Batch) -> Any:
        return as_more_images(self, batch)

    @classmethod
    def sample(cls, g: Gen) -> Self:
        x = g.tensor(cls.ACCEPTS, min_rank=3, max_rank=5)
        window, strides, _, padding = sample_geometry(g, x.shape[1:-1], most_dilation=1)
        return cls(x, window, strides, padding)


class MaxPool(Pool):
    """The largest element in each window of `[batch, *spatial, channels]`, ignoring the padding.

    A window that holds a NaN gives NaN.
    """

    ACCEPTS = NUMBER

    def reference(self, x: Array) -> Array:
        def pool(wide: Array) -> Array:
            lowest = np.array(dtypes.limits(self.x.dtype)[0], wide.dtype)
            return functools.reduce(np.maximum, (seen for _, seen in taps(wide, self.axes, lowest)))

        return wide_call(pool, x)

    def vjp(self, scope: Scope, dy: Output) -> Any:
        batch, *sizes, channels = self.x.shape
        places, area = build(MaxPoolArgmax, self.x, *self.settings), product(*sizes)
        images = arange(batch)[(..., *[None] * (len(sizes) + 1))]
        flat = (images * area + maximum(places, 0)) * channels + arange(channels)
        empty = zeros([batch * area * channels], dtype=dy.dtype)
        # An image with no elements has nowhere to put a gradient, so there is one spare place.
        summed = scatter_add(pad(empty, (0, 1)), flat, where(places < 0, 0, dy), mode="clip")
        return reshape(summed[:-1], self.x.shape)


class MaxPoolArgmax(Pool):
    """The int32 position of each window's first maximum or NaN, in the flattened spatial axes.

    It is -1 for a window that has only padding.
    """

    ACCEPTS = FLOAT

    def infer(self) -> TensorType:
        return TensorType(dtypes.int32, super().infer().shape)

    def reference(self, x: Array) -> Array:
        numbers = np.arange(np.prod(x.shape[1:-1]), dtype=np.int32).reshape(1, *x.shape[1:-1], 1)
        places = np.stack(
            [seen for _, seen in taps(np.broadcast_to(numbers, x.shape), self.axes, -1)]
        )
        values = np.stack([seen for _, seen in taps(x.astype(np.float64), self.axes, -np.inf)])
        best = (places >= 0) & ((values == values.max(0)) | np.isnan(values))
        return np.asarray(np.take_along_axis(places, best.argmax(0)[None], 0)[0])


class AvgPool(Pool):
    """The mean of each window of floats `[batch, *spatial, channels]`, not counting the padding."""

    ACCEPTS = FLOAT

    def reference(self, x: Array) -> Array:
        def total(values: Array) -> Array:
            return functools.reduce(np.add, (seen for _, seen in taps(values, self.axes)))

        return wide_call(lambda wide: total(wide) / total(np.ones_like(wide)), x)

    def vjp(self, scope: Scope, dy: Output) -> Any:
        batch, *sizes, channels = self.x.shape
        kernel = ones([*(slide.window for slide in self.axes), 1, 1], dtype=dy.dtype)
        counts = conv(ones([1, *sizes, 1], dtype=dy.dtype), kernel, self.strides, self.padding)
        shares = moveaxis(dy / maximum(counts, 1), -1, 1)
        images = reshape(shares, [batch * channels, *dy.shape[1:-1], 1])
        spread = conv_transpose(images, kernel, self.strides, self.padding, output_size=sizes)
        return moveaxis(reshape(spread, [batch, channels, *sizes]), 1, -1)


Ints = int | Sequence[int]


def max_pool(
    x: Operand, window: Ints, strides: Ints | None = None, padding: Widths = "VALID"
) -> Output:
    """The largest number in each window of `x`, `[batch, *spatial, channels]`, for each channel.

    There are 1 to 3 spatial axes. `window` and `strides` are one integer or one per spatial axis,
    and `strides` defaults to `window`. `padding` is "VALID", "SAME" or widths, as in `conv`, but
    padding is never the maximum. A window that holds a NaN gives NaN. At a tie, the first element
    gets the gradient.

    >>> with gd.Eager():
    ...     x = gd.reshape([1.0, 5.0, 4.0, 2.0], (1, 4, 1))
    ...     gd.nn.max_pool(x, 2).as_tensor().ravel()
    array([5., 4.], dtype=float32)
    """
    return build(MaxPool, x, window, window if strides is None else strides, padding)


def avg_pool(
    x: Operand, window: Ints, strides: Ints | None = None, padding: Widths = "VALID"
) -> Output:
    """The mean of each window of the floats `x`, `[batch, *spatial, channels]`, for each channel.

    There are 1 to 3 spatial axes. `window` and `strides` are one integer or one per spatial axis,
    and `strides` defaults to `window`. `padding` is "VALID", "SAME" or widths, as in `conv`, but
    padding does not count towards the mean.

    >>> with gd.Eager():
    ...     x = gd.reshape([1.0, 5.0, 4.0], (1, 3, 1))
    ...     gd.nn.avg_pool(x, 2, padding="SAME").as_tensor().ravel()
    array([3., 4.], dtype=float32)
    """
    return build(AvgPool, x, window, window if strides is None else strides, padding)
