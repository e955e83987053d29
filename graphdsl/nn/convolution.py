"""Convolution. Channels come last, and a kernel is `[*window, in, out]`."""

from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np

from graphdsl.array.builders import build, common
from graphdsl.array.padding import Widths
from graphdsl.array.promotion import wide_call
from graphdsl.array.reshapes import reshape, transpose
from graphdsl.ir.nodes import Operand, Output
from graphdsl.ir.opdef.batches import Batch
from graphdsl.ir.opdef.constraints import Fault, not_negative, require, same_dtype, same_size
from graphdsl.ir.opdef.fields import Input, IntsAttr, SizesAttr, default, result
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.opdef.samples import Gen
from graphdsl.ir.scope import Scope
from graphdsl.ir.types.dtypes import FLOAT, Array
from graphdsl.ir.types.shapes import SizeLike, TensorType
from graphdsl.ir.types.sizes.dims import Size, equal, max_size, product
from graphdsl.nn.windows import (
    PaddingAttr,
    Slide,
    as_more_images,
    sample_geometry,
    slides,
    spatial_rank,
    taps,
)


class Convolution(Op, family=True):
    HAS_WIDE_VJP = False

    x: Input
    kernel: Input
    strides: IntsAttr = default((1,))
    padding: PaddingAttr = default("VALID")
    dilations: IntsAttr = default((1,))
    groups: int = 1
    y: Output = result()

    def slides_over(self, sizes: Sequence[Size]) -> list[Slide]:
        return slides(sizes, self.kernel.shape[:-2], self.strides, self.dilations, self.padding)

    def check(self) -> None:
        x, kernel, groups = self.x, self.kernel, self.groups
        same_dtype(FLOAT, x, kernel)
        if len(kernel.shape) != spatial_rank(x) + 2:
            raise Fault(f"kernel must be [*window, in, out], with as many axes as {x.type}")
        require(groups >= 1, f"groups must be at least 1, not {groups}")
        channels, (*_, taken, made) = x.shape[-1], kernel.shape
        each = f" in each of {groups} groups" if groups > 1 else ""
        reason = f"x has {channels} channels, but the kernel takes {taken}{each}"
        require(equal(channels, taken * groups), reason, (x, -1), (kernel, -2))
        reason = f"the kernel's {made} output channels cannot be shared among {groups} groups"
        require(equal(made % groups, 0), reason, (kernel, -1))

    @property
    def settings(self) -> tuple[Any, ...]:
        return self.strides, self.padding, self.dilations, self.groups

    def typed(self, sizes: Iterable[Size]) -> TensorType:
        return TensorType(self.x.dtype, [self.x.shape[0], *sizes, self.kernel.shape[-1]])

    def reference(self, x: Array, kernel: Array) -> Array:
        if not 3 <= x.ndim == kernel.ndim <= 5:
            raise ValueError("the ranks do not fit")

        def convolve(x: Array, kernel: Array) -> Array:
            parts = map(
                self.one_group, np.split(x, self.groups, -1), np.split(kernel, self.groups, -1)
            )
            return np.concatenate(list(parts), -1)

        return wide_call(convolve, x, kernel)

    def one_group(self, x: Array, kernel: Array) -> Array:
        raise NotImplementedError

    @staticmethod
    def sample_kernel(
        g: Gen, x: Output, window: Sequence[int], grouped: bool
    ) -> tuple[Output, int]:
        channels = g.value_of(x.shape[-1])
        groups = g.choice(
            [count for count in (1, 2, 3) if channels % count == 0] if grouped else [1]
        )
        sizes = [*window, channels // groups, groups * g.choice([1, 2, 3, 0])]
        return g.tensor(x.dtype, [g.size_of(size) for size in sizes]), groups

    def vmap(self, batch: Batch) -> Any:
        return as_more_images(self, batch)


class Conv(Convolution):
    """Slides a kernel over 1 to 3 spatial axes, without flipping it.

    `x` is `[batch, *spatial, in]` and `kernel` is `[*window, in // groups, out]`. The channels are
    cut into `groups` equal groups, each convolved by itself.
    """

    @property
    def axes(self) -> list[Slide]:
        return self.slides_over(self.x.shape[1:-1])

    def infer(self) -> TensorType:
        for axis, slide in enumerate(self.axes):
            slide.check((self.x, axis + 1), (self.kernel, axis))
        return self.typed(slide.count for slide in self.axes)

    def one_group(self, x: Array, kernel: Array) -> Array:
        return np.asarray(sum(seen @ kernel[at] for at, seen in taps(x, self.axes)))

    def flops(self) -> Size:
        return product(2, *self.y.shape[:-1], *self.kernel.shape)

    def vjp(self, scope: Scope, dy: Output) -> Any:
        back = _swapped(self.kernel, self.groups)
        dx = conv_transpose(dy, back, *self.settings, output_size=self.x.shape[1:-1])
        return dx, build(ConvKernel, self.x, dy, self.kernel.shape[:-2], *self.settings)

    @classmethod
    def sample(cls, g: Gen) -> Self:
        grouped, x = g.flag(), g.tensor(FLOAT, min_rank=3, max_rank=5)
        window, strides, dilations, padding = sample_geometry(g, x.shape[1:-1])
        kernel, groups = cls.sample_kernel(g, x, window, grouped)
        return cls(x, kernel, strides, padding, dilations, groups)


class ConvTranspose(Convolution):
    """The transpose of a convolution: each element of `x` adds a scaled kernel to its window.

    The settings describe the forward convolution that would take the result to the size of `x`.
    Several result sizes can fit, and `output_size` chooses one. The default is as in
    `gd.nn.conv_transpose`.
    """

    output_size: SizesAttr = default(())

    @property
    def axes(self) -> list[Slide]:
        """How the forward convolution's window slides over each spatial axis of the result."""
        sizes = self.output_size or [_grown(each) for each in self.slides_over(self.x.shape[1:-1])]
        if len(sizes) != len(self.x.shape) - 2:
            raise Fault(f"output_size must have a size for each spatial axis of {self.x.type}")
        return self.slides_over(sizes)

    def infer(self) -> TensorType:
        for axis, slide in enumerate(self.axes):
            not_negative([slide.size])
            slide.check((self.x, axis + 1), (self.kernel, axis))
            size = self.x.shape[axis + 1]
            reason = f"convolving an output size of {slide.size} gives {slide.count}, not {size}"
            require(equal(slide.count, size), reason, (self.x, axis + 1))
        return self.typed(slide.size for slide in self.axes)

    def one_group(self, x: Array, kernel: Array) -> Array:
        sizes = [int(slide.size) for slide in self.axes]
        places = np.arange(len(np.empty(sizes, bool).ravel())).reshape(1, *sizes, 1)
        # An extra last position collects the terms that fall on the padding.
        total = np.zeros((len(x), places.size + 1, kernel.shape[-1]), x.dtype)
        for at, seen in taps(places, self.axes, fill=-1):
            if seen.shape[1:-1] != x.shape[1:-1]:
                raise ValueError("the output size does not fit")
            spread = np.zeros((*total.shape[:-1], x.shape[-1]), x.dtype)
            spread[:, seen[0, ..., 0]] = x
            total += spread @ kernel[at]  # an infinite weight turns the zeros between into NaN
        return total[:, :-1].reshape(len(x), *sizes, kernel.shape[-1])

    def flops(self) -> Size:
        return product(2, *self.x.shape[:-1], *self.kernel.shape)

    def vjp(self, scope: Scope, dy: Output) -> Any:
        back = build(ConvKernel, dy, self.x, self.kernel.shape[:-2], *self.settings)
        dx = conv(dy, _swapped(self.kernel, self.groups), *self.settings)
        return dx, _swapped(back, self.groups)

    @classmethod
    def sample(cls, g: Gen) -> Self:
        sizes = [g.size(1, 6) for _ in range(g.choice([1, 2, 2, 3]))]
        window, strides, dilations, padding = sample_geometry(g, sizes)
        forward = slides(sizes, window, strides, dilations, PaddingAttr.convert(padding))
        counts = [g.size_of(g.value_of(slide.count)) for slide in forward]
        grouped = g.flag()
        x = g.tensor(FLOAT, [g.size(), *counts, g.size()])
        kernel, groups = cls.sample_kernel(g, x, window, grouped)
        chosen = sizes if not isinstance(padding, str) or g.flag() else []
        return cls(x, kernel, strides, padding, dilations, groups, chosen)


class ConvKernel(Op):
    """The gradient of a convolution of `x` for its kernel, whose spatial sizes are `window`.

    `errors` is the cotangent of the convolution's result, and the other settings are those of Conv.
    """

    HAS_WIDE_VJP = False

    x: Input
    errors: Input
    window: SizesAttr
    strides: IntsAttr = default((1,))
    padding: PaddingAttr = default("VALID")
    dilations: IntsAttr = default((1,))
    groups: int = 1
    y: Output = result()

    @property
    def axes(self) -> list[Slide]:
        sizes = self.x.shape[1 : 1 + spatial_rank(self.x)]
        return slides(sizes, self.window, self.strides, self.dilations, self.padding)

    def infer(self) -> TensorType:
        x, errors, groups = self.x, self.errors, self.groups
        require(len(errors.shape) == len(x.shape), f"errors must have as many axes as {x.type}")
        require(groups >= 1, f"groups must be at least 1, not {groups}")
        for axis, slide in enumerate(self.axes, 1):
            slide.check((x, axis))
            reason = f"the convolution gives a size of {slide.count}, not {errors.shape[axis]}"
            require(equal(slide.count, errors.shape[axis]), reason, (errors, axis))
        same_size((x, 0), (errors, 0), "the batch sizes")
        for each in (x, errors):
            reason = f"{each.shape[-1]} channels cannot be shared among {groups} groups"
            require(equal(each.shape[-1] % groups, 0), reason, (each, -1))
        shape = [*(slide.window for slide in self.axes), x.shape[-1] // groups, errors.shape[-1]]
        return TensorType(same_dtype(FLOAT, x, errors), shape)

    def reference(self, x: Array, errors: Array) -> Array:
        def one_group(part: Array, given: Array) -> Array:
            y = np.zeros([*(int(s.window) for s in self.axes), part.shape[-1], given.shape[-1]])
            for at, seen in taps(part, self.axes):
                y[at] = np.tensordot(seen, given, (range(x.ndim - 1), range(x.ndim - 1)))
            return y

        if x.ndim != errors.ndim:
            raise ValueError("the ranks differ")
        pairs = (np.split(each.astype(np.float64), self.groups, -1) for each in (x, errors))
        return np.concatenate(list(map(one_group, *pairs)), -1).astype(x.dtype)

    def vjp(self, scope: Scope, dy: Output) -> Any:
        settings = self.strides, self.padding, self.dilations, self.groups
        back = _swapped(dy, self.groups)
        dx = conv_transpose(self.errors, back, *settings, output_size=self.x.shape[1:-1])
        return dx, conv(self.x, dy, *settings)

    def flops(self) -> Size:
        return product(2, *self.errors.shape[:-1], *self.y.shape)

    @classmethod
    def sample(cls, g: Gen) -> Self:
        groups = g.choice([1, 2, 3])
        sizes = [g.size(1, 5) for _ in range(g.choice([1, 2, 3]))]
        x = g.tensor(FLOAT, [g.size(), *sizes, groups * g.size(0, 2)])
        window, strides, dilations, padding = sample_geometry(g, sizes)
        forward = slides(sizes, window, strides, dilations, PaddingAttr.convert(padding))
        shape = [x.shape[0], *(slide.count for slide in forward), groups * g.size(0, 2)]
        errors = g.tensor(x.dtype, g.alike(shape))
        return cls(x, errors, window, strides, padding, dilations, groups)


def _swapped(kernel: Output, groups: int) -> Output:
    """`kernel` with the input and output channels of each group exchanged, for the transpose."""
    *window, taken, made = kernel.shape
    if groups == 1:
        return kernel.mT
    split = reshape(kernel, [*window, taken, groups, made // groups])
    turned = transpose(split, [*range(len(window)), -1, -2, -3])
    return reshape(turned, [*window, made // groups, groups * taken])


def _grown(slide: Slide) -> Size:
    """The default size of a transposed convolution's result on one axis."""
    if slide.padding == "SAME":
        return slide.size * slide.stride
    if slide.padding == "VALID":
        return slide.size * slide.stride + max_size(slide.reach - slide.stride, 0)
    return (slide.size - 1) * slide.stride + slide.reach - slide.widths[0] - slide.widths[1]


def conv(
    x: Operand,
    kernel: Operand,
    strides: int | Sequence[int] = 1,
    padding: Widths = "VALID",
    dilations: int | Sequence[int] = 1,
    groups: int = 1,
) -> Output:
    """Convolves floats `x`, `[batch, *spatial, in]`, with `kernel`, `[*window, in // groups, out]`.

    The result is `[batch, *new_spatial, out]`, with 1 to 3 spatial axes. The kernel is not flipped.
    `strides`, the window's step, and `dilations`, the spacing of its elements, are one integer or
    one per spatial axis. `padding` is "VALID" for none, in which case the window must fit; "SAME"
    for enough zeros to give `ceil(size / stride)`, with an odd one at the end; or widths for the
    spatial axes as in `pad`. `groups` cuts the channels into equal groups that are convolved
    separately.

    >>> with gd.Graph():
    ...     images = gd.placeholder(gd.float32, ("batch", 28, 28, 3))
    ...     gd.nn.conv(images, gd.ones((5, 5, 3, 8)), strides=2, padding="SAME").shape
    [batch, 14, 14, 8]
    """
    x, kernel = common(Conv, x, kernel)
    return build(Conv, x, kernel, strides, padding, dilations, groups)


def conv_transpose(
    x: Operand,
    kernel: Operand,
    strides: int | Sequence[int] = 1,
    padding: Widths = "VALID",
    dilations: int | Sequence[int] = 1,
    groups: int = 1,
    *,
    output_size: Sequence[SizeLike] | None = None,
) -> Output:
    """The transpose of `conv`, which upsamples: each element adds a scaled kernel to its window.

    `x` is `[batch, *spatial, in]` and `kernel` is `[*window, in // groups, out]`; TensorFlow's
    kernel has the last two axes the other way round. The settings are those of the `conv` that
    would take the result back to the size of `x`. Several spatial sizes can fit, and `output_size`
    chooses them. With `span` for the size of the dilated window, the default is `size * stride` for
    "SAME", that plus `max(span - stride, 0)` for "VALID", and
    `(size - 1) * stride + span - before - after` for widths.

    >>> with gd.Eager():
    ...     kernel = gd.reshape([1.0, 10.0], (2, 1, 1))
    ...     gd.nn.conv_transpose([[[1.0], [2.0]]], kernel, strides=2).as_tensor().ravel()
    array([ 1., 10.,  2., 20.], dtype=float32)
    """
    x, kernel = common(ConvTranspose, x, kernel)
    sizes = () if output_size is None else output_size
    return build(ConvTranspose, x, kernel, strides, padding, dilations, groups, sizes)
