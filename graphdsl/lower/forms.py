"""Forms, the statements that depend on sizes, as they are written when sizes are static."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import attrs

from graphdsl.ir.text.printer import MOST_ELEMENTS
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.dtypes import Array
from graphdsl.ir.types.shapes import TensorType
from graphdsl.ir.types.sizes.dims import Dim, Size
from graphdsl.lower import syntax
from graphdsl.lower.spans import Span
from graphdsl.lower.values import Value, function_type

if TYPE_CHECKING:
    from graphdsl.lower.builder import Builder

Window: TypeAlias = tuple[Size, int, tuple[Size, Size]]
"""On one axis: the window's size, its stride, and the padding before and after."""
Combine: TypeAlias = Callable[..., Sequence[Value]]
"""Writes the body of a region whose arguments are scalars."""


@attrs.frozen
class Convolving:
    """The settings of a convolution whose channels come last."""

    window: Mapping[str, Any]
    """StableHLO's `pad`, and any of `stride`, `lhs_dilate` and `rhs_dilate`."""
    groups: int
    is_for_kernel: bool
    """Whether it sums over the batch instead of the channels, and so gives a kernel."""

    def layouts(self, rank: int) -> str:
        spatial = ", ".join(map(str, range(rank - 2)))
        if self.is_for_kernel:
            return f"[f, {spatial}, b]x[i, {spatial}, o]->[{spatial}, b, f]"
        return f"[b, {spatial}, f]x[{spatial}, i, o]->[b, {spatial}, f]"

    def settings(self, precision: str) -> str:
        batch, feature = (self.groups, 1) if self.is_for_kernel else (1, self.groups)
        each = f"#stablehlo<precision {precision.upper()}>"
        return (
            f"batch_group_count = {batch} : i64, feature_group_count = {feature} : i64, "
            f"precision_config = [{each}, {each}]"
        )


class Forms:
    """Writes each statement that names a size, or that moves or combines elements along an axis.

    A subclass is a representation of symbolic sizes, and overrides what that changes. Rules reach
    these methods only through the `Builder`'s, which describe them and work out `type_`.
    """

    def __init__(self, b: Builder) -> None:
        self.b = b

    def size(self, size: Dim) -> Value:
        """The value of a size, as an int64 scalar."""
        raise NotImplementedError(f"the size {size} is not static")

    def conform(self, x: Value, shape: Sequence[Size]) -> Value:
        return x

    def constant(self, array: Array, type_: TensorType) -> Value:
        is_omitted = self.b.target.omits_constants and array.size > MOST_ELEMENTS
        elements = syntax.OMITTED if is_omitted else syntax.dense(array, type_.dtype)
        return self.b.emit(f"constant {elements} : {syntax.tensor(type_)}", type_)

    def iota(self, type_: TensorType, axis: int) -> Value:
        return self.b.emit(f"iota dim = {axis} : {syntax.tensor(type_)}", type_)

    def reshape(self, x: Value, type_: TensorType) -> Value:
        return self.b.call("reshape", [x], type_)

    def regroup_bits(self, x: Value, type_: TensorType) -> Value:
        return self.b.call("bitcast_convert", [x], type_)

    def broadcast(self, x: Value, type_: TensorType) -> Value:
        return self.b.call(
            "broadcast_in_dim", [x], type_, last_axes(len(x.shape), len(type_.shape))
        )

    def concatenate(self, values: Sequence[Value], axis: int, type_: TensorType) -> Value:
        return self.b.call("concatenate", values, type_, f"dim = {axis}")

    def slice(self, x: Value, spans: Sequence[Span], type_: TensorType) -> Value:
        """Takes the positions in rising order, whatever the signs of the steps."""
        ranges = syntax.integers(f"{s.low}:{s.low + s.extent}:{s.stride}" for s in spans)
        return self.b.emit(f"slice {x.name} {ranges} : {function_type([x], [type_])}", type_)

    def dynamic_slice(self, x: Value, starts: Sequence[Value], type_: TensorType) -> Value:
        sizes = f"slice_sizes = {syntax.array(type_.shape)}"
        return self.b.generic("dynamic_slice", [x, *starts], [type_], sizes)[0]

    def dynamic_update_slice(self, x: Value, update: Value, starts: Sequence[Value]) -> Value:
        return self.b.call("dynamic_update_slice", [x, update, *starts], x.type)

    def pad(
        self,
        x: Value,
        fill: Value,
        widths: Sequence[tuple[Size, Size]],
        gaps: Sequence[int],
        type_: TensorType,
    ) -> Value:
        low, high = map(syntax.integers, zip(*widths, strict=True))
        options = f"low = {low}, high = {high}, interior = {syntax.integers(gaps)}"
        return self.b.call("pad", [x, fill], type_, options)

    def reverse(self, x: Value, axes: Sequence[int]) -> Value:
        statement = f"reverse {x.name}, dims = {syntax.integers(axes)} : {syntax.tensor(x.type)}"
        return self.b.emit(statement, x.type)

    def reduce(
        self, op: str, x: Value, start: Value, axes: Sequence[int], type_: TensorType
    ) -> Value:
        return self.b.emit(
            f"reduce({x.name} init: {start.name}) applies stablehlo.{op} across dimensions = "
            f"{syntax.integers(sorted(axes))} : {function_type([x, start], [type_])}",
            type_,
        )

    def reduce_together(
        self, xs: Sequence[Value], starts: Sequence[Value], combine: Combine
    ) -> list[Value]:
        types, region = [x.type for x in starts], ([x.dtype for x in xs] * 2, combine)
        return self.b.generic("reduce", [*xs, *starts], types, "dimensions = array<i64: 0>", region)

    def reduce_windows(
        self,
        xs: Sequence[Value],
        starts: Sequence[Value],
        out: Sequence[Size],
        windows: Sequence[Window],
        combine: Combine,
    ) -> list[Value]:
        sizes, strides, widths = zip(*windows, strict=True)
        padding = f"dense<{[list(pair) for pair in widths]}> : tensor<{len(widths)}x2xi64>"
        properties = (
            f"window_dimensions = {syntax.array(sizes)}, "
            f"window_strides = {syntax.array(strides)}, padding = {padding}"
        )
        types, region = [TensorType(x.dtype, out) for x in xs], ([x.dtype for x in xs] * 2, combine)
        return self.b.generic("reduce_window", [*xs, *starts], types, properties, region)

    def gather(self, x: Value, vectors: Value, first: int, type_: TensorType) -> Value:
        indexed = range(first, first + int(vectors.shape[-1]))
        sizes = syntax.array(1 if axis in indexed else size for axis, size in enumerate(x.shape))
        properties = f"{gather_numbers(vectors, indexed, type_)}, slice_sizes = {sizes}"
        return self.b.generic("gather", [x, vectors], [type_], properties)[0]

    def scatter(self, x: Value, rows: Value, updates: Value, combine: Combine) -> Value:
        numbers = (
            f"update_window_dims = {list(range(1, len(x.shape)))}, inserted_window_dims = [0], "
            "scatter_dims_to_operand_dims = [0], index_vector_dim = 1"
        )
        properties = f"scatter_dimension_numbers = #stablehlo.scatter<{numbers}>"
        region = [x.dtype] * 2, combine
        return self.b.generic("scatter", [x, rows, updates], [x.type], properties, region)[0]

    def sort(self, xs: Sequence[Value], axis: int, comes_first: Combine) -> list[Value]:
        region = [x.dtype for x in xs for _ in range(2)], comes_first
        properties = f"dimension = {axis} : i64, is_stable = true"
        return self.b.generic("sort", xs, [x.type for x in xs], properties, region)

    def dot(
        self, x: Value, y: Value, batch: tuple[list[int], list[int]], type_: TensorType
    ) -> Value:
        if product := self.b.product_with_weight(x, y, type_):
            return product
        options = [f"batching_dims = {batch[0]} x {batch[1]}"] if batch[0] else []
        options.append(f"contracting_dims = [{len(x.shape) - 1}] x [{max(len(y.shape) - 2, 0)}]")
        if x.dtype in dtypes.INEXACT:
            options.append("precision = [{0}, {0}]".format(self.b.target.precision.upper()))
        return self.b.call("dot_general", [x, y], type_, ", ".join(options))

    def convolution(self, x: Value, kernel: Value, how: Convolving, type_: TensorType) -> Value:
        return self.b.emit(
            f"convolution({x.name}, {kernel.name}) dim_numbers = {how.layouts(len(x.shape))}, "
            f"window = {{{', '.join(f'{name} = {value}' for name, value in how.window.items())}}} "
            f"{{{how.settings(self.b.target.precision)}}} : {function_type([x, kernel], [type_])}",
            type_,
        )


@functools.cache
def last_axes(count: int, rank: int) -> str:
    """The option by which a broadcast lines its operand up with the last axes of its result."""
    return f"dims = {syntax.integers(range(rank - count, rank))}"


def gather_numbers(vectors: Value, indexed: range, type_: TensorType) -> str:
    rank = len(vectors.shape) - 1
    kept = [*range(indexed.start), *range(indexed.start + rank, len(type_.shape))]
    return (
        f"dimension_numbers = #stablehlo.gather<offset_dims = {kept}, "
        f"collapsed_slice_dims = {list(indexed)}, start_index_map = {list(indexed)}, "
        f"index_vector_dim = {rank}>"
    )
