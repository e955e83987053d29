"""Ops that put tensors together, take them apart, or add to their edges."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from graphdsl.array.calling import build, build_all, common
from graphdsl.array.shaping import Sizes, broadcast_to, reshape
from graphdsl.array.slicing import along
from graphdsl.ir.dtypes import DATA, NUMBER_OR_BOOL, Array
from graphdsl.ir.fields import Field, Input, Inputs, OptionalInput, SizesAttr, default, result
from graphdsl.ir.nodes import Operand, Output
from graphdsl.ir.op import Op
from graphdsl.ir.rules import Fault, axis_of, require, same_dtype, same_size
from graphdsl.ir.sampling import Gen
from graphdsl.ir.scope import Scope
from graphdsl.ir.shapes import SizeLike, TensorType
from graphdsl.ir.sizes.dims import Size, as_size, equal, total


def matching_shape(arrays: Sequence[Output], but_for: int | None = None) -> list[Size]:
    """The shape that the arrays must share, on every axis but one."""
    shape, sources = list(arrays[0].shape), [arrays[0]] * len(arrays[0].shape)
    for other in arrays[1:]:
        if len(other.shape) != len(shape):
            raise Fault(f"the ranks must be equal, but there are {arrays[0].type} and {other.type}")
        for i, source in enumerate(sources):
            if i != but_for:
                shape[i] = same_size((source, i), (other, i), f"the sizes of axis {i}")
                if isinstance(other.shape[i], int) and not isinstance(source.shape[i], int):
                    sources[i] = other
    return shape


def some(arrays: Sequence[Output]) -> Output:
    if not arrays:
        raise Fault("it needs at least one tensor")
    return arrays[0]


class Concat(Op):
    """Joins tensors along an existing axis."""

    arrays: Inputs
    axis: int = 0
    y: Output = result()

    def infer(self) -> TensorType:
        axis = axis_of(some(self.arrays), self.axis)
        dtype = same_dtype(DATA, *self.arrays)
        shape = matching_shape(self.arrays, but_for=axis)
        shape[axis] = total(x.shape[axis] for x in self.arrays)
        return TensorType(dtype, shape)

    def reference(self, arrays: Sequence[Array]) -> Array:
        return np.concatenate(arrays, self.axis)

    @classmethod
    def sample(cls, g: Gen) -> Self:
        arrays = [first := g.tensor(DATA, min_rank=1)]
        axis = g.axis(first)
        for _ in range(g.choice([1, 2, 0])):
            shape = list(g.alike(first.shape))
            shape[axis] = g.size()
            arrays.append(g.tensor(first.dtype, shape))
        return cls(arrays, axis)


class Split(Op):
    """Cuts `x` into `count` equal parts along an axis."""

    x: Input
    count: int
    axis: int = 0
    parts: tuple[Output, ...] = result()

    def check(self) -> None:
        size = self.x.shape[axis_of(self.x, self.axis)]
        require(self.count >= 1, f"the number of parts must be at least 1, not {self.count}")
        reason = f"a size of {size} cannot be cut into {self.count} equal parts"
        require(equal(size % self.count, 0), reason, (self.x, self.axis))

    def infer(self) -> list[TensorType]:
        shape = list(self.x.shape)
        shape[self.axis] //= self.count
        return [TensorType(self.x.dtype, shape)] * self.count

    def expand(self, scope: Scope) -> list[Output]:
        step = self.parts[0].shape[self.axis]
        return [along(self.x, self.axis, i * step, (i + 1) * step) for i in range(self.count)]

    def reference(self, x: Array) -> list[Array]:
        return np.split(x, self.count, self.axis)

    @classmethod
    def sample(cls, g: Gen) -> Self:
        x = g.tensor(DATA, min_rank=1)
        axis = g.axis(x)
        size = g.value_of(x.shape[axis])
        return cls(x, g.choice([count for count in (2, 3, 4, 5, 1) if size % count == 0]), axis)


class Tile(Op):
    """Repeats `x` whole along each axis. The shorter of the two shapes gets leading ones."""

    x: Input
    repetitions: SizesAttr
    y: Output = result()

    def check(self) -> None:
        for count in self.repetitions:
            require(count >= 0, f"a tensor cannot be repeated {count} times")

    def expand(self, scope: Scope) -> Output:
        extra = len(self.repetitions) - len(self.x.shape)
        pairs = list(
            zip((1,) * -extra + self.repetitions, (1,) * extra + self.x.shape, strict=True)
        )
        spaced = reshape(self.x, [n for _, size in pairs for n in (1, size)])
        repeated = broadcast_to(spaced, [n for pair in pairs for n in pair])
        return reshape(repeated, [count * size for count, size in pairs])

    def reference(self, x: Array) -> Array:
        if any(count < 0 for count in self.repetitions):
            raise ValueError("NumPy misses a negative count beside an empty axis")
        return np.tile(x, self.repetitions)  # type: ignore[arg-type]

    @classmethod
    def sample(cls, g: Gen) -> Self:
        return cls(g.tensor(DATA, max_rank=3), [g.size(0, 3) for _ in range(g.integer(0, 3))])


Widths = SizeLike | Sequence[SizeLike] | Sequence[Sequence[SizeLike]]


class WidthsAttr(Field[Widths, tuple[tuple[Size, Size], ...]]):
    """Pairs of sizes, before and after. One size, or one pair, serves for every axis."""

    @staticmethod
    def convert(value: Any) -> tuple[tuple[Size, Size], ...]:
        rows = np.atleast_2d(np.array(value, dtype=object))
        if rows.size and (rows.ndim > 2 or rows.shape[1] > 2):
            raise ValueError(f"expected a size, a pair, or a pair for each axis, not {value!r}")
        return tuple((as_size(row[0]), as_size(row[-1])) for row in rows if rows.size)


class Pad(Op):
    """Surrounds `x` with the scalar `value`, or with zeros."""

    x: Input
    widths: WidthsAttr
    value: OptionalInput = default(None)
    y: Output = result()

    @property
    def pairs(self) -> tuple[tuple[Size, Size], ...]:
        return self.widths * len(self.x.shape) if len(self.widths) == 1 else self.widths

    def infer(self) -> TensorType:
        dtype = same_dtype(NUMBER_OR_BOOL, self.x, self.value)
        if self.value is not None and self.value.shape:
            raise Fault(f"value must be a scalar, not {self.value.type}")
        if len(self.pairs) != len(self.x.shape):
            raise Fault(f"there are {len(self.pairs)} pairs of widths for {self.x.type}")
        for width in (width for pair in self.pairs for width in pair):
            require(width >= 0, f"a width cannot be negative, but one is {width}")
        sizes = zip(self.x.shape, self.pairs, strict=True)
        return TensorType(dtype, [before + size + after for size, (before, after) in sizes])

    def reference(self, x: Array, value: Array | None) -> Array:
        if value is not None and value.ndim:
            raise ValueError("NumPy would take a value for each edge")
        if x.ndim == 0 and len(self.widths) < 2:
            return x
        fill = np.zeros((), x.dtype) if value is None else value
        return np.pad(x, np.array(self.widths), constant_values=fill)

    @classmethod
    def sample(cls, g: Gen) -> Self:
        x = g.tensor(NUMBER_OR_BOOL, max_rank=3)
        widths = [(g.size(0, 2), g.size(0, 2)) for _ in range(g.choice([len(x.shape), 1]))]
        return cls(x, widths, g.tensor(x.dtype, ()) if g.flag() else None)


def as_list(arrays: Any, op_class: type[Op]) -> Any:
    """A function's list of operands, promoted. Anything else is left for `create` to refuse."""
    return common(op_class, *arrays) if isinstance(arrays, list | tuple) and arrays else arrays


def concat(arrays: Sequence[Operand], /, *, axis: int | None = 0) -> Output:
    """Joins tensors along an existing axis. With `axis=None` they are flattened first."""
    tensors = as_list(arrays, Concat)
    if axis is None:
        return build(Concat, [reshape(x, -1) for x in tensors])
    return build(Concat, tensors, axis)


def split(x: Operand, n: int | Sequence[Size], /, axis: int = 0) -> list[Output]:
    """Cuts `x` into `n` equal parts, or, as NumPy does, at each position in a list."""
    if isinstance(n, list | tuple):
        return [along(x, axis, *ends) for ends in zip([None, *n], [*n, None], strict=True)]
    return list(build_all(Split, x, n, axis))  # type: ignore[arg-type]


def tile(x: Operand, repetitions: Sizes, /) -> Output:
    """Repeats `x` whole along each axis."""
    return build(Tile, x, repetitions)


def pad(x: Operand, widths: Widths, *, value: Operand | None = None) -> Output:
    """Surrounds `x` with `value`, or zeros. `widths` is as in NumPy, and may hold Dims."""
    return build(Pad, x, widths, value)
