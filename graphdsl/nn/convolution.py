"""Convolution. Channels come last, and a kernel is `[*window, in, out]`."""

from collections.abc import Sequence
from typing import Self

import numpy as np

from graphdsl.array.calling import build, common
from graphdsl.array.casting import wide_call
from graphdsl.array.joining import Widths
from graphdsl.ir.dtypes import FLOAT, Array
from graphdsl.ir.fields import Input, IntsAttr, default, result
from graphdsl.ir.nodes import Operand, Output
from graphdsl.ir.op import Op
from graphdsl.ir.rules import Fault, require, same_dtype
from graphdsl.ir.sampling import Gen
from graphdsl.ir.shapes import TensorType
from graphdsl.ir.sizes.dims import equal
from graphdsl.nn.windows import PaddingAttr, Slide, sample_geometry, slides, spatial_rank, taps


class Conv(Op):
    """Slides a kernel over 1 to 3 spatial axes, without flipping it.

    With `groups`, the channels are cut into that many parts, each convolved by itself, and the
    kernel's `in` is the size of one part.
    """

    x: Input
    kernel: Input
    strides: IntsAttr = default((1,))
    padding: PaddingAttr = default("VALID")
    dilations: IntsAttr = default((1,))
    groups: int = 1
    y: Output = result()

    @property
    def axes(self) -> list[Slide]:
        sizes, window = self.x.shape[1:-1], self.kernel.shape[:-2]
        return slides(sizes, window, self.strides, self.dilations, self.padding)

    def infer(self) -> TensorType:
        x, kernel, groups = self.x, self.kernel, self.groups
        dtype = same_dtype(FLOAT, x, kernel)
        if len(kernel.shape) != spatial_rank(x) + 2:
            raise Fault(f"kernel must be [*window, in, out], with as many axes as {x.type}")
        require(groups >= 1, f"groups must be at least 1, not {groups}")
        channels, (*_, taken, made) = x.shape[-1], kernel.shape
        each = f" in each of {groups} groups" if groups > 1 else ""
        reason = f"x has {channels} channels, but the kernel takes {taken}{each}"
        require(equal(channels, taken * groups), reason, (x, -1), (kernel, -2))
        reason = f"the kernel's {made} output channels cannot be shared among {groups} groups"
        require(equal(made % groups, 0), reason, (kernel, -1))
        for axis, slide in enumerate(self.axes):
            slide.check((x, axis + 1), (kernel, axis))
        return TensorType(dtype, [x.shape[0], *(slide.count for slide in self.axes), made])

    def reference(self, x: Array, kernel: Array) -> Array:
        if not 3 <= x.ndim == kernel.ndim <= 5:
            raise ValueError("the ranks do not fit")

        def convolve(x: Array, kernel: Array) -> Array:
            pairs = zip(
                np.split(x, self.groups, -1), np.split(kernel, self.groups, -1), strict=True
            )
            parts = [sum(seen @ k[at] for at, seen in taps(part, self.axes)) for part, k in pairs]
            return np.concatenate(parts, -1)

        return wide_call(convolve, x, kernel)

    @classmethod
    def sample(cls, g: Gen) -> Self:
        x = g.tensor(FLOAT, min_rank=3, max_rank=5)
        window, strides, dilations, padding = sample_geometry(g, x.shape[1:-1])
        channels = g.value_of(x.shape[-1])
        groups = g.choice([count for count in (1, 2, 3) if channels % count == 0])
        sizes = [*window, channels // groups, groups * g.choice([1, 2, 3, 0])]
        # XLA skips padding, where NumPy would multiply its zeros by an infinite weight.
        kernel = g.tensor(x.dtype, [g.size_of(size) for size in sizes], within=(-2, 2))
        return cls(x, kernel, strides, padding, dilations, groups)


def conv(
    x: Operand,
    kernel: Operand,
    strides: int | Sequence[int] = 1,
    padding: Widths = "VALID",
    dilations: int | Sequence[int] = 1,
    groups: int = 1,
) -> Output:
    """Convolves `x`, `[batch, *spatial, in]`, with `kernel`, `[*window, in // groups, out]`.

    `padding` is "SAME" or "VALID", as in TensorFlow, or the widths before and after each axis.
    """
    x, kernel = common(Conv, x, kernel)
    return build(Conv, x, kernel, strides, padding, dilations, groups)
