"""How a window slides over the spatial axes, for convolution and pooling alike."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np

from graphdsl.array.padding import Widths, WidthsAttr
from graphdsl.array.reshapes import reshape
from graphdsl.ir.nodes import Output
from graphdsl.ir.opdef.batches import Batch
from graphdsl.ir.opdef.constraints import Axis, Fault, require
from graphdsl.ir.opdef.fields import Field
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.opdef.samples import Gen
from graphdsl.ir.types.dtypes import Array
from graphdsl.ir.types.sizes.dims import Size, max_size

Padding: TypeAlias = str | tuple[tuple[Size, Size], ...]


class PaddingAttr(Field[Widths, Padding]):
    """An attribute that holds "SAME", "VALID", or the widths before and after each spatial axis."""

    @staticmethod
    def convert(value: Any) -> Padding:
        if not isinstance(value, str):
            return WidthsAttr.convert(value)
        if value.upper() not in ("SAME", "VALID"):
            raise ValueError(f"expected 'SAME', 'VALID' or pairs of widths, not {value!r}")
        return value.upper()


@attrs.frozen
class Slide:
    """How a window slides along one spatial axis of the given `size`."""

    size: Size
    window: Size
    stride: int
    dilation: int
    padding: str | tuple[Size, Size]

    @property
    def reach(self) -> Size:
        """How many input elements the dilated window spans."""
        return (self.window - 1) * self.dilation + 1

    @property
    def widths(self) -> tuple[Size, Size]:
        """The padding before and after. If SAME padding is odd, the extra element goes after."""
        if self.padding == "SAME":
            total = max_size((self.count - 1) * self.stride + self.reach - self.size, 0)
            return total // 2, total - total // 2
        return (0, 0) if isinstance(self.padding, str) else self.padding

    @property
    def count(self) -> Size:
        """The number of window positions, which is the size of the result on this axis."""
        if self.padding == "SAME":
            return (self.size + self.stride - 1) // self.stride
        return (self.size + self.widths[0] + self.widths[1] - self.reach) // self.stride + 1

    def check(self, *blamed: Axis) -> None:
        require(self.window >= 1, "a window cannot be empty", *blamed[1:])
        if self.padding != "SAME":
            for width in self.widths:
                require(width >= 0, f"padding cannot be negative, but it is {width}")
            room = self.size + self.widths[0] + self.widths[1]
            reason = f"a window that spans {self.reach} does not fit in a size of {room}"
            require(room >= self.reach, reason, *blamed)


def spatial_rank(x: Output) -> int:
    if not 3 <= len(x.shape) <= 5:
        raise Fault(f"{x.op.name} must be [batch, 1 to 3 spatial axes, channels], not {x.type}")
    return len(x.shape) - 2


def slides(
    sizes: Sequence[Size],
    window: Sequence[Size],
    strides: Sequence[int],
    dilations: Sequence[int],
    padding: Padding,
) -> list[Slide]:
    """One Slide for each of `sizes`. A setting with one item serves for all of them."""
    paddings = (padding,) if isinstance(padding, str) else padding
    settings: dict[str, Sequence[Any]] = {
        "window": window, "strides": strides, "dilations": dilations, "padding": paddings
    }  # fmt: skip
    for name, items in settings.items():
        if len(items) not in (1, len(sizes)):
            raise Fault(f"{name} has {len(items)} items, but there are {len(sizes)} spatial axes")
        if bad := [item for item in items if isinstance(item, int) and not 0 < item < 2**31]:
            raise Fault(f"{name} must be from 1 to 2**31 - 1, not {bad[0]}")
    columns = ([*items] * (len(sizes) // len(items)) for items in settings.values())
    return [Slide(*row) for row in zip(sizes, *columns, strict=True)]


def taps(x: Array, axes: Sequence[Slide], fill: Any = 0) -> Iterator[tuple[tuple[int, ...], Array]]:
    """Yields each offset in the window, with the elements of `x` under it at every position."""
    widths = np.array([(0, 0), *(each.widths for each in axes), (0, 0)])
    padded = np.pad(x, widths, constant_values=fill)
    starts = []
    for each, size, room in zip(axes, x.shape[1:], padded.shape[1:], strict=False):
        if each.window < 1 or (each.padding != "SAME" and room < each.reach):
            raise ValueError("the window does not fit")
        end = size if each.padding == "SAME" else room - (each.window - 1) * each.dilation
        starts.append(np.arange(0, end, each.stride))
    for offsets in itertools.product(*(range(each.window) for each in axes)):
        part = padded
        for axis, offset in enumerate(offsets):
            part = np.take(part, starts[axis] + offset * axes[axis].dilation, axis + 1)
        yield offsets, part


def sample_geometry(
    g: Gen, sizes: Sequence[Size], most_dilation: int = 2
) -> tuple[list[int], list[int], list[int], Any]:
    """A window, strides, dilations and padding that fit `sizes`."""
    lengths = [g.value_of(size) for size in sizes]
    kind = g.choice(["SAME", "VALID", "pairs"] if all(lengths) else ["SAME"])
    pairs = [(g.integer(0, 2), g.integer(0, 2)) if kind == "pairs" else (0, 0) for _ in sizes]
    dilations = [g.integer(1, most_dilation) for _ in sizes]
    window = [
        g.integer(1, 3 if kind == "SAME" else min(3, (length + sum(pair) - 1) // dilation + 1))
        for length, pair, dilation in zip(lengths, pairs, dilations, strict=True)
    ]
    return window, [g.integer(1, 3) for _ in sizes], dilations, pairs if kind == "pairs" else kind


def as_more_images(op: Op, batch: Batch) -> Any:
    """The `vmap` rule of an op on images: the examples' images make one longer batch."""
    images, *others = op.op.inputs
    if any(map(batch.varies, others)):
        return NotImplemented
    count, *rest = images.shape
    inputs = [reshape(batch[images], [batch.size * count, *rest])]
    inputs += [batch.aligned(x, 0) for x in others]
    (y,) = batch.again(**dict(zip(op.op.named_inputs, inputs, strict=True)))
    return reshape(y, [batch.size, count, *y.shape[1:]])
