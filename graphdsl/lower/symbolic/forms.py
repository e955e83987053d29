"""DynamicForms, in which a symbolic size is a `?` in a type and an operand of a dynamic op."""

from collections.abc import Callable, Iterable, Sequence

import attrs

from graphdsl.ir.types import dtypes
from graphdsl.ir.types.dtypes import Array
from graphdsl.ir.types.shapes import TensorType
from graphdsl.ir.types.sizes.dims import Dim, Size, max_size, min_size, product
from graphdsl.lower import syntax
from graphdsl.lower.bounds import lowest
from graphdsl.lower.control_flow import ControlFlow
from graphdsl.lower.forms import Combine, Convolving, Forms, Window, gather_numbers, last_axes
from graphdsl.lower.spans import Span
from graphdsl.lower.symbolic.arithmetic import SizeArithmetic
from graphdsl.lower.values import Value

_WINDOW_NAMES = {
    "stride": "window_strides", "lhs_dilate": "lhs_dilation", "rhs_dilate": "rhs_dilation"
}  # fmt: skip


def _are_static(sizes: Iterable[Size]) -> bool:
    return all(isinstance(size, int) for size in sizes)


class DynamicForms(Forms):
    """Writes ops that refinement turns into the static ones, and that are valid at size 0 too.

    `arithmetic` gives the `SizeArithmetic` of the block that is being written.
    """

    b: ControlFlow

    def __init__(self, b: ControlFlow, arithmetic: Callable[[], SizeArithmetic]) -> None:
        super().__init__(b)
        self._arithmetic = arithmetic

    def size(self, size: Dim) -> Value:
        return self._arithmetic().scalar(size)

    def _vector(self, sizes: Iterable[Size]) -> Value:
        return self._arithmetic().vector(list(sizes))

    def conform(self, x: Value, shape: Sequence[Size]) -> Value:
        type_ = TensorType(x.dtype, shape)
        if x.type is type_:
            return x
        is_spelled_alike = syntax.tensor(x.type) == syntax.tensor(type_)
        name = x.name if is_spelled_alike else self.b.call("convert", [x], type_).name
        return attrs.evolve(x, name=name, type=type_)

    def constant(self, array: Array, type_: TensorType) -> Value:
        if type_.is_static:
            return super().constant(array, type_)
        return self.broadcast(self.b.scalar(array.item() if array.size else 0, type_.dtype), type_)

    def iota(self, type_: TensorType, axis: int) -> Value:
        if type_.is_static:
            return super().iota(type_, axis)
        return self.b.call("dynamic_iota", [self._vector(type_.shape)], type_, f"dim = {axis}")

    def reshape(self, x: Value, type_: TensorType) -> Value:
        if x.type.is_static and type_.is_static:
            return super().reshape(x, type_)
        return self.b.call("dynamic_reshape", [x, self._vector(type_.shape)], type_)

    def regroup_bits(self, x: Value, type_: TensorType) -> Value:
        """Shifts the bits, since refinement cannot type a bitcast that changes the rank."""
        if x.type.is_static and type_.is_static:
            return super().regroup_bits(x, type_)
        b, narrow = self.b, min(x.dtype.bits, type_.dtype.bits)
        old, new = (dtypes.as_dtype(f"uint{each.bits}") for each in (x.dtype, type_.dtype))
        count, bits = max(old.bits, new.bits) // narrow, b.bitcast(x, old)
        steps = [narrow * i for i in range(count)]
        if old.bits > narrow:
            shifts = b.broadcast(b.sizes(steps, old), type_.shape)
            copies = b.broadcast(b.reshape(bits, [*x.shape, 1]), type_.shape)
            parts = b.map("and", b.map("shift_right_logical", copies, shifts), 2**narrow - 1)
            return b.bitcast(b.convert(parts, new), type_.dtype)
        bits = b.convert(b.conform(bits, (*type_.shape, count)), new)
        parts = b.map("shift_left", bits, b.broadcast(b.sizes(steps, new), bits.shape))
        return b.bitcast(b.reduce("or", parts, 0, [len(type_.shape)]), type_.dtype)

    def broadcast(self, x: Value, type_: TensorType) -> Value:
        if x.type.is_static and type_.is_static:
            return super().broadcast(x, type_)
        operands, axes = [x, self._vector(type_.shape)], last_axes(len(x.shape), len(type_.shape))
        return self.b.call("dynamic_broadcast_in_dim", operands, type_, axes)

    def slice(self, x: Value, spans: Sequence[Span], type_: TensorType) -> Value:
        lows, limits = [s.low for s in spans], [s.low + s.extent for s in spans]
        if _are_static([*lows, *limits]):
            return super().slice(x, spans, type_)
        bounds = map(self._vector, (lows, limits, (s.stride for s in spans)))
        return self.b.call("real_dynamic_slice", [x, *bounds], type_)

    def dynamic_slice(self, x: Value, starts: Sequence[Value], type_: TensorType) -> Value:
        if type_.is_static:
            return super().dynamic_slice(x, starts, type_)
        b = self.b
        lows = b.concatenate([b.reshape(b.convert(s, dtypes.int64), [1]) for s in starts], 0)
        limits = b.map("add", lows, self._vector(type_.shape))  # the sum that refinement looks for
        strides = self._vector([1] * len(starts))
        return b.call("real_dynamic_slice", [x, lows, limits, strides], type_)

    def pad(
        self,
        x: Value,
        fill: Value,
        widths: Sequence[tuple[Size, Size]],
        gaps: Sequence[int],
        type_: TensorType,
    ) -> Value:
        low, high = zip(*widths, strict=True)
        if _are_static([*low, *high]):
            return super().pad(x, fill, widths, gaps, type_)
        return self.b.call("dynamic_pad", [x, fill, *map(self._vector, (low, high, gaps))], type_)

    def reduce_windows(
        self,
        xs: Sequence[Value],
        starts: Sequence[Value],
        out: Sequence[Size],
        windows: Sequence[Window],
        combine: Combine,
    ) -> list[Value]:
        sizes, strides, widths = zip(*windows, strict=True)
        if not _are_static(sizes):
            return self._reduce_dynamic_windows(xs, starts, out, windows, combine)
        if not all(map(_are_static, widths)):
            xs = [self.b.pad(x, widths, start) for x, start in zip(xs, starts, strict=True)]
            windows = [(size, stride, (0, 0)) for size, stride in zip(sizes, strides, strict=True)]
        return super().reduce_windows(xs, starts, out, windows, combine)

    def _reduce_dynamic_windows(
        self,
        xs: Sequence[Value],
        starts: Sequence[Value],
        out: Sequence[Size],
        windows: Sequence[Window],
        combine: Combine,
    ) -> list[Value]:
        """StableHLO has no op for this, so it is the custom call that refinement replaces."""
        b, (sizes, strides, widths) = self.b, zip(*windows, strict=True)
        symbol = f"@combine.{len(b.functions)}"
        body = b.block([x.type for x in starts] * 2, combine)
        b.functions += body.as_function(f"private {symbol}")
        ones = [1] * len(windows)
        settings = [*map(self._vector, (sizes, strides, ones, ones)), self._pairs(widths)]
        properties = (
            'call_target_name = "stablehlo.dynamic_reduce_window", api_version = 2 : i32, '
            f"called_computations = [{symbol}]"
        )
        types = [TensorType(x.dtype, out) for x in xs]
        return b.generic("custom_call", [*xs, *starts, *settings], types, properties)

    def _pairs(self, widths: Sequence[Sequence[Size]]) -> Value:
        return self.b.reshape(self._vector(n for pair in widths for n in pair), [len(widths), 2])

    def gather(self, x: Value, vectors: Value, first: int, type_: TensorType) -> Value:
        indexed = range(first, first + int(vectors.shape[-1]))
        # An axis of size 0 may be indexed by no indices, but even so has no slice of 1.
        sizes = [min_size(n, 1) if axis in indexed else n for axis, n in enumerate(x.shape)]
        if x.type.is_static and not x.type.is_empty:
            return super().gather(x, vectors, first, type_)
        operands, numbers = (
            [x, vectors, self._vector(sizes)],
            gather_numbers(vectors, indexed, type_),
        )
        return self.b.generic("dynamic_gather", operands, [type_], numbers)[0]

    def convolution(self, x: Value, kernel: Value, how: Convolving, type_: TensorType) -> Value:
        spatial, shifted = range(len(x.shape) - 2), range(1, len(x.shape) - 1)
        in_kernel, in_result = (shifted, spatial) if how.is_for_kernel else (spatial, shifted)
        is_spread = max(how.window.get("lhs_dilate", [1])) > 1
        needed = [*(kernel.shape[axis] for axis in in_kernel), *x.shape[1:-1] * is_spread]
        doubtful = [min_size(size, 1) for size in needed if lowest(size) <= 0]
        if not doubtful:
            return self._convolve(x, kernel, how, type_)
        # A window cannot be empty, and the padding was worked out for axes that have elements. So
        # where one has none, this is some valid convolution that is then given the right shape.
        widths = [[product(width, *doubtful) for width in pair] for pair in how.window["pad"]]
        how = attrs.evolve(how, window={**how.window, "pad": widths})
        filled = [max_size(n, 1) if a in in_kernel else n for a, n in enumerate(kernel.shape)]
        counts = dict(zip(in_result, _counts(x, [filled[a] for a in in_kernel], how), strict=True))
        made = TensorType(type_.dtype, [counts.get(a, n) for a, n in enumerate(type_.shape)])
        y = self._convolve(x, self.b.resize(kernel, filled), how, made)
        return self.b.resize(y, type_.shape)

    def _convolve(self, x: Value, kernel: Value, how: Convolving, type_: TensorType) -> Value:
        if all(map(_are_static, how.window["pad"])):
            return super().convolution(x, kernel, how, type_)
        operands = [x, kernel, self._pairs(how.window["pad"])]
        settings = [
            f"dimension_numbers = #stablehlo.conv<{how.layouts(len(x.shape))}>",
            how.settings(self.b.target.precision),
            *(
                f"{name} = {syntax.array(how.window[key])}"
                for key, name in _WINDOW_NAMES.items()
                if key in how.window
            ),
        ]
        return self.b.generic("dynamic_conv", operands, [type_], ", ".join(settings))[0]


def _counts(x: Value, window: Sequence[Size], how: Convolving) -> list[Size]:
    """The spatial sizes that StableHLO gives a convolution."""
    ones = [1] * len(window)
    settings = (how.window.get(key, ones) for key in _WINDOW_NAMES)
    return [
        max_size((max_size((n - 1) * gap + 1, 0) + sum(pair) - (k - 1) * step - 1) // stride + 1, 0)
        for n, k, pair, stride, gap, step in zip(
            x.shape[1:-1], window, how.window["pad"], *settings, strict=True
        )
    ]
