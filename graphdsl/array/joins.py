"""Ops that put tensors together or take them apart."""

import itertools
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from graphdsl.array.builders import build, build_all, common
from graphdsl.array.reshapes import expand_dims, reshape
from graphdsl.array.slicing import along
from graphdsl.array.sources import constant
from graphdsl.ir.locations import validation_error
from graphdsl.ir.nodes import Operand, Output
from graphdsl.ir.opdef.batches import Batch, next_axis
from graphdsl.ir.opdef.constraints import Fault, axis_of, require, same_dtype, same_size
from graphdsl.ir.opdef.fields import Input, Inputs, SideInputs, SizesAttr, result
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.opdef.samples import Gen
from graphdsl.ir.scope import Scope, scope_for
from graphdsl.ir.types.dtypes import DATA, Array, int64
from graphdsl.ir.types.shapes import TensorType
from graphdsl.ir.types.sizes.dims import Size, equal, total

_MOST_PARTS = 100_000


def matching_shape(arrays: Sequence[Output], but_for: int | None = None) -> list[Size]:
    """The shape that `arrays` are required to share, on every axis except `but_for`."""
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


def _several(type_: TensorType, count: int) -> list[TensorType]:
    require(count <= _MOST_PARTS, f"it can give at most {_MOST_PARTS:,} tensors, not {count:,}")
    return [type_] * count


class Concat(Op):
    """Joins tensors of one dtype along an existing axis. Their other sizes must be equal."""

    MOVED_INPUTS = ("arrays",)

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

    def vjp(self, scope: Scope, dy: Output) -> Any:
        return [build_all(Unconcat, dy, self.arrays, self.axis)]

    def vmap(self, batch: Batch) -> Any:
        return batch.again(axis=next_axis(self.axis))

    @classmethod
    def sample(cls, g: Gen) -> Self:
        arrays = [first := g.tensor(DATA, min_rank=1)]
        axis = g.axis(first)
        for _ in range(g.choice([1, 2, 0])):
            shape = list(g.alike(first.shape))
            shape[axis] = g.size()
            arrays.append(g.tensor(first.dtype, shape))
        return cls(arrays, axis)


class Unconcat(Op):
    """Cuts `x` along an axis into pieces with the shapes of `like`: the gradient of Concat."""

    SHAPE_INPUTS = ("like",)

    x: Input
    like: SideInputs
    axis: int = 0
    parts: tuple[Output, ...] = result()

    def infer(self) -> list[TensorType]:
        some(self.like)
        axis = axis_of(self.x, self.axis)
        matching_shape([self.x, *self.like], but_for=axis)
        size, joined = self.x.shape[axis], total(x.shape[axis] for x in self.like)
        require(equal(size, joined), f"the parts must add up to {size}", (self.x, axis))
        return [TensorType(same_dtype(DATA, self.x), x.shape) for x in self.like]

    def expand(self, scope: Scope) -> list[Output]:
        sizes = [x.shape[self.axis] for x in self.like]
        if all(isinstance(size, int) for size in sizes):
            ends = itertools.accumulate(sizes, initial=0)
            return [along(self.x, self.axis, *pair) for pair in itertools.pairwise(ends)]
        from graphdsl.array.dynamic_slices import dynamic_slice  # which is built on this module

        # The starts are tensors: as sums of n symbols, they would have n * n / 2 terms.
        starts, parts = [constant(0, int64)] * len(self.x.shape), []
        for size in sizes:
            shape = list(self.x.shape)
            shape[self.axis] = size
            parts.append(dynamic_slice(self.x, starts, shape, mode="clip"))
            starts[self.axis] += constant(size, int64)
        return parts

    def reference(self, x: Array, like: Sequence[Array]) -> list[Array]:
        parts = np.split(x, np.cumsum([each.shape[self.axis] for each in like])[:-1], self.axis)
        if not like or [part.shape for part in parts] != [each.shape for each in like]:
            raise ValueError("the shapes differ")
        return parts

    def vjp(self, scope: Scope, gradients: Sequence[Output]) -> Any:
        return concat(gradients, axis=self.axis), None

    def vmap(self, batch: Batch) -> Any:
        return batch.again(axis=next_axis(self.axis))

    @classmethod
    def sample(cls, g: Gen) -> Self:
        given = vars(Concat.sample(g))
        like, axis = given["arrays"], given["axis"]
        shape = list(like[0].shape)
        shape[axis] = g.size_of(sum(g.value_of(x.shape[axis]) for x in like))
        return cls(g.tensor(DATA, shape), like, axis)


class Stack(Op):
    """Joins tensors of one shape and dtype along a new axis, at position `axis` of the result."""

    arrays: Inputs
    axis: int = 0
    y: Output = result()

    def infer(self) -> TensorType:
        axis, shape = axis_of(some(self.arrays), self.axis, added=1), matching_shape(self.arrays)
        shape.insert(axis, len(self.arrays))
        return TensorType(same_dtype(DATA, *self.arrays), shape)

    def expand(self, scope: Scope) -> Output:
        return concat([expand_dims(x, self.axis) for x in self.arrays], axis=self.axis)

    def rank_of_axes(self) -> int | None:
        return self.op.outputs[0].rank

    def reference(self, arrays: Sequence[Array]) -> Array:
        return np.stack(arrays, self.axis)

    def vjp(self, scope: Scope, dy: Output) -> Any:
        return [build_all(Unstack, dy, len(self.arrays), self.axis)]

    def vmap(self, batch: Batch) -> Any:
        return batch.again(axis=next_axis(self.axis))

    @classmethod
    def sample(cls, g: Gen) -> Self:
        first = g.tensor(DATA, max_rank=3)
        others = [g.tensor(first.dtype, g.alike(first.shape)) for _ in range(g.choice([1, 2, 0]))]
        return cls([first, *others], g.integer(-len(first.shape) - 1, len(first.shape)))


class Unstack(Op):
    """The slices of `x` along an axis, each without that axis. Its size must equal `count`."""

    x: Input
    count: int
    axis: int = 0
    slices: tuple[Output, ...] = result()

    def infer(self) -> list[TensorType]:
        shape = list(self.x.shape)
        size = shape.pop(axis_of(self.x, self.axis))
        reason = f"an axis of size {size} does not give {self.count} slices"
        require(equal(size, self.count), reason, (self.x, self.axis))
        return _several(TensorType(self.x.dtype, shape), self.count)

    def expand(self, scope: Scope) -> list[Output]:
        before = (slice(None),) * axis_of(self.x, self.axis)
        return [self.x[(*before, position)] for position in range(self.count)]

    def reference(self, x: Array) -> list[Array]:
        if x.shape[self.axis] != self.count:
            raise ValueError("the count is wrong")
        return list(np.moveaxis(x, self.axis, 0))

    def vjp(self, scope: Scope, gradients: Sequence[Output]) -> Any:
        return stack(gradients, axis=self.axis)

    def vmap(self, batch: Batch) -> Any:
        return batch.again(axis=next_axis(self.axis))

    @classmethod
    def sample(cls, g: Gen) -> Self:
        x = g.tensor(DATA, [*g.shape(max_rank=1), g.size(), *g.shape(max_rank=1)])
        axis = g.axis(x)
        return cls(x, g.value_of(x.shape[axis]), axis)


class SplitAt(Op):
    """Cuts `x` along an axis before each of `positions`, giving one more piece than positions."""

    x: Input
    positions: SizesAttr
    axis: int = 0
    parts: tuple[Output, ...] = result()

    def expand(self, scope: Scope) -> list[Output]:
        ends = itertools.pairwise([None, *self.positions, None])
        return [along(self.x, axis_of(self.x, self.axis), start, stop) for start, stop in ends]

    def reference(self, x: Array) -> list[Array]:
        return np.split(x, list(map(int, self.positions)), self.axis)

    @classmethod
    def sample(cls, g: Gen) -> Self:
        x = g.tensor(DATA, min_rank=1)
        return cls(x, [g.size() for _ in range(g.integer(0, 2))], g.axis(x))


class Split(Op):
    """Cuts `x` into `count` equal pieces along an axis, whose size `count` must divide."""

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
        return _several(TensorType(self.x.dtype, shape), self.count)

    def expand(self, scope: Scope) -> list[Output]:
        step = self.parts[0].shape[self.axis]
        return [along(self.x, self.axis, i * step, (i + 1) * step) for i in range(self.count)]

    def reference(self, x: Array) -> list[Array]:
        return np.split(x, self.count, self.axis)

    def vjp(self, scope: Scope, gradients: Sequence[Output]) -> Any:
        return concat(gradients, axis=self.axis)

    def vmap(self, batch: Batch) -> Any:
        return batch.again(axis=next_axis(self.axis))

    @classmethod
    def sample(cls, g: Gen) -> Self:
        x = g.tensor(DATA, min_rank=1)
        axis = g.axis(x)
        size = g.value_of(x.shape[axis])
        return cls(x, g.choice([count for count in (2, 3, 4, 5, 1) if size % count == 0]), axis)


def as_list(arrays: Any, op_class: type[Op]) -> Any:
    """A list of operands promoted to one dtype. Any other value is left for the op to refuse."""
    return common(op_class, *arrays) if isinstance(arrays, list | tuple) and arrays else arrays


def concat(arrays: Sequence[Operand], /, *, axis: int | None = 0) -> Output:
    """Joins a list of tensors along an existing axis. With `axis=None` each is flattened first.

    There must be at least one, and their sizes on the other axes must be equal. They are promoted
    to one dtype.

    >>> with gd.Graph():
    ...     x = gd.placeholder(gd.float32, ("n", 3))
    ...     gd.concat([x, gd.zeros((2, 3))]).shape
    [n + 2, 3]
    """
    tensors = as_list(arrays, Concat)
    if axis is None and isinstance(tensors, list):
        with scope_for(tensors).unnamed:
            tensors = [reshape(x, -1) for x in tensors]
    return build(Concat, tensors, 0 if axis is None else axis)


def split(x: Operand, n: int | Sequence[Size], axis: int = 0) -> list[Output]:
    """Cuts `x` along `axis` into a list of tensors, each with the rank of `x`.

    An integer `n` gives that many equal pieces, and must divide the size of the axis. A list gives
    the positions to cut at, not the lengths: `[1, 3]` gives the slices `:1`, `1:3` and `3:`.

    >>> with gd.Eager():
    ...     [piece.as_tensor().tolist() for piece in gd.split([0, 1, 2, 3], [1, 3])]
    [[0], [1, 2], [3]]
    """
    if isinstance(n, Sequence | np.ndarray):
        return list(build_all(SplitAt, x, n, axis))
    return list(build_all(Split, x, n, axis))


def stack(arrays: Sequence[Operand], /, *, axis: int = 0) -> Output:
    """Joins a list of tensors of one shape along a new axis, at position `axis` of the result.

    There must be at least one. They are promoted to one dtype.

    >>> with gd.Eager():
    ...     gd.stack([[1, 2], [3, 4]], axis=1).as_tensor()
    array([[1, 3], [2, 4]], dtype=int32)
    """
    return build(Stack, as_list(arrays, Stack), axis)


def unstack(x: Operand, /, *, axis: int = 0) -> tuple[Output, ...]:
    """A tuple of the slices of `x` along `axis`, each without that axis.

    The size of the axis must be static, or it raises ValidationError.
    """
    (tensor,) = common(Unstack, x)
    known = isinstance(axis, int | np.integer) and -len(tensor.shape) <= axis < len(tensor.shape)
    count = tensor.shape[axis] if known else 0
    if not isinstance(count, int):
        hint = "if you know the size, give it as the count in ops.Unstack.create"
        raise validation_error(
            f"the number of slices must be static, not {count}", Unstack.OP_NAME, hint
        )
    return build_all(Unstack, tensor, count, axis)
