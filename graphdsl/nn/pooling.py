"""Pooling over 1 to 3 spatial axes. Channels come last."""

import functools
from collections.abc import Sequence
from typing import ClassVar, Self

import numpy as np

from graphdsl.array.calling import build
from graphdsl.array.padding import Widths
from graphdsl.array.promotion import wide_call
from graphdsl.ir import dtypes
from graphdsl.ir.dtypes import FLOAT, NUMBER, Array, Family
from graphdsl.ir.fields import Input, IntsAttr, default, result
from graphdsl.ir.nodes import Operand, Output
from graphdsl.ir.op import Op
from graphdsl.ir.rules import expect
from graphdsl.ir.sampling import Gen
from graphdsl.ir.shapes import TensorType
from graphdsl.ir.sizes.dims import Size, product
from graphdsl.nn.windows import PaddingAttr, Slide, sample_geometry, slides, spatial_rank, taps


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

    def flops(self) -> Size:
        return product(*self.y.shape, *(slide.window for slide in self.axes))

    @classmethod
    def sample(cls, g: Gen) -> Self:
        x = g.tensor(cls.ACCEPTS, min_rank=3, max_rank=5)
        window, strides, _, padding = sample_geometry(g, x.shape[1:-1], most_dilation=1)
        return cls(x, window, strides, padding)


class MaxPool(Pool):
    """The largest element in each window, or NaN if it has one. Padding never wins."""

    ACCEPTS = NUMBER

    def reference(self, x: Array) -> Array:
        def pool(wide: Array) -> Array:
            lowest = np.array(dtypes.limits(self.x.dtype)[0], wide.dtype)
            return functools.reduce(np.maximum, (seen for _, seen in taps(wide, self.axes, lowest)))

        return wide_call(pool, x)


class AvgPool(Pool):
    """The mean of each window. As in TensorFlow, padding does not count."""

    ACCEPTS = FLOAT

    def reference(self, x: Array) -> Array:
        def total(values: Array) -> Array:
            return functools.reduce(np.add, (seen for _, seen in taps(values, self.axes)))

        return wide_call(lambda wide: total(wide) / total(np.ones_like(wide)), x)


Ints = int | Sequence[int]


def max_pool(
    x: Operand, window: Ints, strides: Ints | None = None, padding: Widths = "VALID"
) -> Output:
    """The largest element in each window of `[batch, *spatial, channels]`.

    `strides` defaults to `window`. `padding` is as for `conv`.
    """
    return build(MaxPool, x, window, window if strides is None else strides, padding)


def avg_pool(
    x: Operand, window: Ints, strides: Ints | None = None, padding: Widths = "VALID"
) -> Output:
    """The mean of each window, without the padding. The arguments are those of `max_pool`."""
    return build(AvgPool, x, window, window if strides is None else strides, padding)
