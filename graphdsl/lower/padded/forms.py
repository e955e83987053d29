"""PaddedForms, in which a symbolic size is a scalar, and its axis has a static length."""

from collections.abc import Callable, Sequence

import attrs

from graphdsl.ir.types import dtypes
from graphdsl.ir.types.dtypes import Array
from graphdsl.ir.types.shapes import Shape, TensorType
from graphdsl.ir.types.sizes.dims import Dim, Size, total
from graphdsl.lower.bounds import may_be_one
from graphdsl.lower.builder import Builder
from graphdsl.lower.forms import Combine, Convolving, Forms, Window
from graphdsl.lower.padded.reshapes import reshaped
from graphdsl.lower.padded.storage import (
    NoPaddedFormError,
    holding,
    is_element,
    lengths,
    masked,
    resized,
    room,
    stored,
    stored_type,
    window,
)
from graphdsl.lower.spans import Span
from graphdsl.lower.values import Value


def _are_static(*types: TensorType) -> bool:
    return all(type_.is_static for type_ in types)


class PaddedForms(Forms):
    """Writes static ops on whole stored tensors, such that padding never reaches an element.

    `value_of` writes the int64 scalar for a size.
    """

    def __init__(self, b: Builder, value_of: Callable[[Dim], Value]) -> None:
        super().__init__(b)
        self._value_of = value_of

    def size(self, size: Dim) -> Value:
        return self._value_of(size)

    def conform(self, x: Value, shape: Sequence[Size]) -> Value:
        return x if x.type is TensorType(x.dtype, shape) else holding(self.b, stored(x), shape)

    def constant(self, array: Array, type_: TensorType) -> Value:
        return attrs.evolve(super().constant(array, stored_type(type_)), type=type_)

    def iota(self, type_: TensorType, axis: int) -> Value:
        return attrs.evolve(super().iota(stored_type(type_), axis), type=type_)

    def reshape(self, x: Value, type_: TensorType) -> Value:
        if _are_static(x.type, type_):
            return super().reshape(x, type_)
        return reshaped(self.b, x, type_)

    def regroup_bits(self, x: Value, type_: TensorType) -> Value:
        if x.dtype.bits < type_.dtype.bits:
            x = self.conform(x, [*type_.shape, type_.dtype.bits // x.dtype.bits])
        else:
            x = self.conform(x, type_.shape[:-1])
        return super().regroup_bits(x, type_)

    def broadcast(self, x: Value, type_: TensorType) -> Value:
        if _are_static(x.type, type_):
            return super().broadcast(x, type_)
        b, wanted = self.b, type_.shape[len(type_.shape) - len(x.shape) :]
        pairs = list(zip(x.shape, wanted, strict=True))
        whole = resized(b, stored(x), [1 if own == 1 else room(size) for own, size in pairs])
        for axis, (own, size) in enumerate(pairs):
            if isinstance(own, Dim) and own != size and may_be_one(own):  # the turn decides
                first = [min(n, 1) if a == axis else n for a, n in enumerate(lengths(whole))]
                copies = b.broadcast(resized(b, whole, first), whole.shape)
                whole = b.select(b.compare("EQ", b.size(own), 1), copies, whole)
        return holding(b, b.broadcast(whole, stored_type(type_).shape), type_.shape)

    def concatenate(self, values: Sequence[Value], axis: int, type_: TensorType) -> Value:
        if _are_static(*(x.type for x in values)):
            return super().concatenate(values, axis, type_)
        b, sizes = self.b, [x.shape[axis] for x in values]

        def shape_with(size: Size) -> list[int]:
            return [room(size if a == axis else n) for a, n in enumerate(type_.shape)]

        parts = [resized(b, stored(x), shape_with(x.shape[axis])) for x in values]
        if Shape(sizes[:-1]).is_static:
            return holding(b, b.concatenate(parts, axis), type_.shape)
        # Each part is written over the padding of the one before it.
        whole, end = resized(b, parts[0], shape_with(sum(map(room, sizes)))), sizes[0]
        for part, size in zip(parts[1:], sizes[1:], strict=True):
            starts = [b.size(end if a == axis else 0, dtypes.int32) for a in range(len(part.shape))]
            whole, end = b.dynamic_update_slice(whole, part, starts), total([end, size])
        return holding(b, whole, type_.shape)

    def slice(self, x: Value, spans: Sequence[Span], type_: TensorType) -> Value:
        if _are_static(x.type, type_) and all(isinstance(span.low, int) for span in spans):
            return super().slice(x, spans, type_)
        b, picks = self.b, [Span(0, room(span.length), span.stride) for span in spans]
        extents = [int(pick.extent) for pick in picks]
        part = window(b, stored(x), [span.low for span in spans], extents)
        return holding(b, b.slice(part, picks), type_.shape)

    def dynamic_slice(self, x: Value, starts: Sequence[Value], type_: TensorType) -> Value:
        if _are_static(x.type, type_):
            return super().dynamic_slice(x, starts, type_)
        part = super().dynamic_slice(self._with_room(x, type_.shape), starts, stored_type(type_))
        return holding(self.b, part, type_.shape)

    def dynamic_update_slice(self, x: Value, update: Value, starts: Sequence[Value]) -> Value:
        if _are_static(x.type, update.type):
            return super().dynamic_update_slice(x, update, starts)
        b, whole, new = self.b, self._with_room(x, update.shape), stored(update)
        partial = [axis for axis, size in enumerate(update.shape) if size != x.shape[axis]]
        if inside := is_element(b, update.shape, partial):
            new = b.select(inside, new, b.dynamic_slice(whole, starts, new.shape))
        return holding(b, b.dynamic_update_slice(whole, new, starts), x.shape)

    def _with_room(self, x: Value, part: Sequence[Size]) -> Value:
        """`x` stored so that a part's padding fits too, or StableHLO would move its start."""
        shape = [
            room(n) + room(p) if isinstance(p, Dim) and p != n else max(room(n), room(p))
            for n, p in zip(x.shape, part, strict=True)
        ]
        return resized(self.b, stored(x), shape)

    def pad(
        self,
        x: Value,
        fill: Value,
        widths: Sequence[tuple[Size, Size]],
        gaps: Sequence[int],
        type_: TensorType,
    ) -> Value:
        if x.type.is_static and all(Shape(pair).is_static for pair in widths):
            return super().pad(x, fill, widths, gaps, type_)
        b, starts = self.b, [-low for low, _ in widths]
        spread = b.pad(masked(b, x, fill), [(0, 0)] * len(gaps), fill, gaps)
        return holding(
            b, window(b, spread, starts, list(map(room, type_.shape)), fill), type_.shape
        )

    def reverse(self, x: Value, axes: Sequence[int]) -> Value:
        if x.type.is_static:
            return super().reverse(x, axes)
        starts = [room(size) - size if axis in axes else 0 for axis, size in enumerate(x.shape)]
        whole = super().reverse(stored(x), axes)
        return holding(self.b, window(self.b, whole, starts, lengths(x)), x.shape)

    def reduce(
        self, op: str, x: Value, start: Value, axes: Sequence[int], type_: TensorType
    ) -> Value:
        return super().reduce(op, masked(self.b, x, start, axes), start, axes, type_)

    def reduce_together(
        self, xs: Sequence[Value], starts: Sequence[Value], combine: Combine
    ) -> list[Value]:
        return super().reduce_together(self._masked_alike(xs, starts), starts, combine)

    def _masked_alike(self, xs: Sequence[Value], fills: Sequence[Value]) -> list[Value]:
        pairs = zip(xs, fills, strict=True)
        return [masked(self.b, self.conform(x, xs[0].shape), fill) for x, fill in pairs]

    def reduce_windows(
        self,
        xs: Sequence[Value],
        starts: Sequence[Value],
        out: Sequence[Size],
        windows: Sequence[Window],
        combine: Combine,
    ) -> list[Value]:
        settings = [n for size, _, widths in windows for n in (size, *widths)]
        if _are_static(*(x.type for x in xs)) and Shape([*out, *settings]).is_static:
            return super().reduce_windows(xs, starts, out, windows, combine)
        if 0 in out:
            return [self.b.zeros(TensorType(x.dtype, out)) for x in xs]
        firsts, extents, static = zip(*map(_static_windows, windows, out), strict=True)
        parts = [
            window(self.b, whole, firsts, extents, start)
            for whole, start in zip(self._masked_alike(xs, starts), starts, strict=True)
        ]
        return super().reduce_windows(parts, starts, out, static, combine)

    def gather(self, x: Value, vectors: Value, first: int, type_: TensorType) -> Value:
        if _are_static(x.type, vectors.type, type_):
            return super().gather(x, vectors, first, type_)
        if x.type.is_empty:
            return self.b.zeros(type_)
        own, (*batch, count) = lengths(x), lengths(vectors)
        made = TensorType(x.dtype, [*own[:first], *batch, *own[first + count :]])
        return holding(self.b, super().gather(stored(x), stored(vectors), first, made), type_.shape)

    def scatter(self, x: Value, rows: Value, updates: Value, combine: Combine) -> Value:
        b, updates = self.b, self.conform(updates, [*rows.shape, *x.shape[1:]])
        if not rows.type.is_static:
            past_end = b.scalar(room(x.shape[0]), dtypes.int64)
            rows = masked(b, b.convert(rows, dtypes.int64), past_end)
        return super().scatter(x, rows, updates, combine)

    def sort(self, xs: Sequence[Value], axis: int, comes_first: Combine) -> list[Value]:
        b, xs = self.b, [self.conform(x, xs[0].shape) for x in xs]
        if (inside := is_element(b, xs[0].shape, [axis])) is None:
            return super().sort(xs, axis, comes_first)

        def padding_last(is_first_in: Value, is_second_in: Value, *pairs: Value) -> list[Value]:
            is_earlier = b.map("or", b.map("not", is_second_in), *comes_first(*pairs))
            return [b.map("and", is_first_in, is_earlier)]

        return super().sort([inside, *xs], axis, padding_last)[1:]

    def dot(
        self, x: Value, y: Value, batch: tuple[list[int], list[int]], type_: TensorType
    ) -> Value:
        if _are_static(x.type, y.type, type_):
            return super().dot(x, y, batch, type_)
        b, last, rows = self.b, len(x.shape) - 1, max(len(y.shape) - 2, 0)
        paired = dict(zip([*batch[1], rows], [*batch[0], last], strict=True))
        y = self.conform(
            y, [x.shape[paired[a]] if a in paired else n for a, n in enumerate(y.shape)]
        )
        # Both sides are masked, since 0 times NaN is NaN.
        x, y = (masked(b, z, b.scalar(0, z.dtype), [axis]) for z, axis in ((x, last), (y, rows)))
        shape = [
            *(x.shape[axis] for axis in batch[0]),
            *(n for axis, n in enumerate(x.shape) if axis not in paired.values()),
            *(n for axis, n in enumerate(y.shape) if axis not in paired),
        ]
        return holding(b, super().dot(x, y, batch, TensorType(type_.dtype, shape)), type_.shape)

    def convolution(self, x: Value, kernel: Value, how: Convolving, type_: TensorType) -> Value:
        b, widths = self.b, how.window["pad"]
        if _are_static(x.type, kernel.type, type_) and all(Shape(p).is_static for p in widths):
            return super().convolution(x, kernel, how, type_)
        if how.is_for_kernel:
            return self._summed_over_batch(x, kernel, how, type_)
        if not (kernel.type.is_static and isinstance(x.shape[-1], int)):
            raise NoPaddedFormError("only the batch and the space of a convolution may vary")
        ones = [1] * len(widths)
        strides, spreads = (how.window.get(name, ones) for name in ("stride", "lhs_dilate"))
        counts = list(map(room, type_.shape[1:-1]))
        axes = zip(counts, strides, lengths(kernel), how.window["rhs_dilate"], strict=False)
        extents = [(count - 1) * stride + (k - 1) * step + 1 for count, stride, k, step in axes]
        # The zeros in the padding serve as the convolution's own padding at the far end.
        whole = masked(b, x, b.scalar(0, x.dtype), range(1, len(x.shape) - 1))
        whole = resized(b, whole, [room(type_.shape[0]), *lengths(whole)[1:]])
        lows = [low for low, _ in widths]
        if not Shape(lows).is_static:
            if spreads != ones:
                raise NoPaddedFormError("the padding of a transposed convolution varies")
            starts = [0, *(-low for low in lows), 0]
            whole = window(b, whole, starts, [lengths(whole)[0], *extents, x.shape[-1]])
            lows = [0] * len(lows)
        pads = []
        for axis, (low, spread) in enumerate(zip(lows, spreads, strict=True)):
            high = extents[axis] - low - (lengths(whole)[axis + 1] - 1) * spread - 1
            more = max(1 - high, 0) * (spread > 1)  # see the rule for ConvTranspose
            pads.append([low, high + more])
            counts[axis] += more
        static = attrs.evolve(how, window={**how.window, "pad": pads})
        made = TensorType(type_.dtype, [lengths(whole)[0], *counts, kernel.shape[-1]])
        return holding(b, super().convolution(whole, kernel, static, made), type_.shape)

    def _summed_over_batch(
        self, x: Value, errors: Value, how: Convolving, type_: TensorType
    ) -> Value:
        """Along an axis of space, a zero in the padding would meet elements, which may be NaN."""
        widths = (n for pair in how.window["pad"] for n in pair)
        if not Shape([*x.shape[1:], *errors.shape[1:], *type_.shape, *widths]).is_static:
            raise NoPaddedFormError("only the batch of a kernel's gradient may vary")
        errors = self.conform(errors, [x.shape[0], *errors.shape[1:]])
        x, errors = (masked(self.b, z, self.b.scalar(0, z.dtype)) for z in (x, errors))
        return super().convolution(x, errors, how, type_)


def _static_windows(windows: Window, count: Size) -> tuple[Size, int, Window]:
    """On one axis, the start and the length of the part to read, and static windows over that."""
    size, stride, (before, _) = windows
    if isinstance(size, Dim):
        # A window that starts at or before the first element, as in a cumulative sum, can grow.
        if ((count - 1) * stride <= before) is not True:
            raise NoPaddedFormError("the size of a window varies")
        size, before = room(size), before + room(size) - size
    own = before if isinstance(before, int) and 0 <= before < size else 0
    return own - before, (room(count) - 1) * stride + size - own, (size, stride, (own, 0))
