"""Ops that give the same elements another shape or order of axes."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from graphdsl.array.builders import build, build_all, common, unary
from graphdsl.ir import size_tensors
from graphdsl.ir.nodes import Operand, Output
from graphdsl.ir.opdef.batches import Batch
from graphdsl.ir.opdef.constraints import (
    Fault,
    axes_of,
    broadcast,
    broadcasts_to,
    expect,
    not_negative,
    require,
)
from graphdsl.ir.opdef.fields import (
    AxesAttr,
    Input,
    IntsAttr,
    SideInputs,
    SizesAttr,
    default,
    result,
)
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.opdef.samples import Gen
from graphdsl.ir.scope import Scope, scope_for
from graphdsl.ir.types.dtypes import DATA, Array
from graphdsl.ir.types.shapes import Shape, SizeLike, TensorType
from graphdsl.ir.types.sizes.dims import equal, product

Sizes = Sequence[SizeLike] | SizeLike


class Reshape(Op):
    """Gives the elements a new shape, in row-major order. One size may be -1, to be inferred."""

    MOVED_INPUTS = ("x",)

    x: Input
    shape: SizesAttr
    y: Output = result()

    def infer(self) -> TensorType:
        given = [size for size in self.shape if not _is_rest(size)]
        if len(given) < len(self.shape) - 1:
            raise Fault("only one size may be -1")
        not_negative(given)
        total, known = product(*self.x.shape), product(*given)
        axes = [(self.x, axis) for axis in range(len(self.x.shape))]
        source = f"{self.x.shape} has {total} elements"
        if len(given) == len(self.shape):
            require(equal(total, known), f"{source}, but {Shape(given)} has {known}", *axes)
            return TensorType(self.x.dtype, given)
        for size in given:
            require(size >= 1, "-1 could stand for any size, since another size is 0")
        require(equal(total % known, 0), f"{source}, which is not a multiple of {known}", *axes)
        shape = [total // known if _is_rest(size) else size for size in self.shape]
        return TensorType(self.x.dtype, shape)

    def reference(self, x: Array) -> Array:
        if any(size < -1 for size in self.shape):
            raise ValueError("NumPy would read any negative size as -1")
        return x.reshape(self.shape)

    def vjp(self, scope: Scope, dy: Output) -> Any:
        return reshape(dy, list(self.x.shape))

    def vmap(self, batch: Batch) -> Any:
        return batch.again(shape=[batch.size, *self.y.shape])

    @classmethod
    def sample(cls, g: Gen) -> Self:
        x = g.tensor(DATA)
        sizes = [x.shape[axis] for axis in g.permutation(len(x.shape))]
        cut = g.integer(0, len(sizes))
        shape = g.choice([[product(*sizes[:cut]), *sizes[cut:]], [*sizes[:cut], 1, *sizes[cut:]]])
        factor = g.integer(2, 3)
        if g.value_of(shape[0]) % factor == 0 and g.flag():
            shape[:1] = [shape[0] // factor, factor]
        rest = g.integer(0, len(shape) - 1)
        if g.flag() and g.value_of(product(*shape[:rest], *shape[rest + 1 :])):
            shape[rest] = -1
        return cls(x, g.alike(shape) if g.flag() else shape)


def _is_rest(size: object) -> bool:
    return isinstance(size, int) and size == -1


class Transpose(Op):
    """Reorders the axes: axis `i` of the result is axis `axes[i]` of `x`. None reverses them."""

    MOVED_INPUTS = ("x",)

    x: Input
    axes: AxesAttr = default(None)
    y: Output = result()

    @property
    def order(self) -> tuple[int, ...]:
        return axes_of(self.x, self.axes)[:: -1 if self.axes is None else 1]

    def infer(self) -> TensorType:
        if len(self.order) != len(self.x.shape):
            raise Fault(f"{list(self.axes or ())} must name every axis of {self.x.type}")
        return TensorType(self.x.dtype, [self.x.shape[axis] for axis in self.order])

    def reference(self, x: Array) -> Array:
        return np.transpose(x, self.axes)

    def vjp(self, scope: Scope, dy: Output) -> Any:
        return transpose(dy, [self.order.index(axis) for axis in range(len(self.order))])

    def vmap(self, batch: Batch) -> Any:
        return batch.again(axes=[0, *(axis + 1 for axis in self.order)])

    @classmethod
    def sample(cls, g: Gen) -> Self:
        x = g.tensor(DATA)
        order = [axis - g.choice([0, len(x.shape)]) for axis in g.permutation(len(x.shape))]
        return cls(x, g.choice([order, order, None]))


class MatrixTranspose(Op):
    """`x.mT`: swaps the last two axes of `x`, which must have at least two."""

    x: Input
    y: Output = result()

    def check(self) -> None:
        expect(self.x, min_rank=2)

    def expand(self, scope: Scope) -> Output:
        return transpose(self.x, [*range(len(self.x.shape) - 2), -1, -2])

    def reference(self, x: Array) -> Array:
        return np.swapaxes(x, -1, -2)

    @classmethod
    def sample(cls, g: Gen) -> Self:
        return cls(g.tensor(DATA, min_rank=2))


class Moveaxis(Op):
    """Moves the axes `source` to the positions `destination`. The other axes keep their order."""

    x: Input
    source: IntsAttr
    destination: IntsAttr
    y: Output = result()

    def expand(self, scope: Scope) -> Output:
        sources, places = axes_of(self.x, self.source), axes_of(self.x, self.destination)
        if len(sources) != len(places):
            raise Fault("source and destination must name the same number of axes")
        axes, moved = range(len(self.x.shape)), dict(zip(places, sources, strict=True))
        others = (axis for axis in axes if axis not in sources)
        return transpose(self.x, [moved[axis] if axis in moved else next(others) for axis in axes])

    def reference(self, x: Array) -> Array:
        return np.moveaxis(x, self.source, self.destination)

    @classmethod
    def sample(cls, g: Gen) -> Self:
        x = g.tensor(DATA)
        source = g.axes(x)
        return cls(x, source, g.permutation(len(x.shape))[: len(source)])


class BroadcastTo(Op):
    """Repeats `x` along new leading axes and along its axes of size 1, to reach `shape`."""

    MOVED_INPUTS = ("x",)

    x: Input
    shape: SizesAttr
    y: Output = result()

    def infer(self) -> TensorType:
        not_negative(self.shape)
        broadcasts_to(self.x, self.shape)
        return TensorType(self.x.dtype, self.shape)

    def reference(self, x: Array) -> Array:
        return np.broadcast_to(x, self.shape)  # type: ignore[arg-type]

    def vjp(self, scope: Scope, dy: Output) -> Any:
        return dy

    def vmap(self, batch: Batch) -> Any:
        x = batch.aligned(self.x, len(self.y.shape))
        return batch.again(x=x, shape=[batch.size, *self.y.shape])

    @classmethod
    def sample(cls, g: Gen) -> Self:
        x = g.tensor(DATA, max_rank=3)
        grown = [g.size() if g.value_of(size) == 1 else size for size in g.alike(x.shape)]
        return cls(x, [*g.shape(max_rank=1), *grown])


class BroadcastArrays(Op):
    """Broadcasts tensors to their common shape. Each keeps its own dtype."""

    arrays: SideInputs
    results: tuple[Output, ...] = result()

    def infer(self) -> list[TensorType]:
        shape = broadcast(*self.arrays) if self.arrays else ()
        return [TensorType(x.dtype, shape) for x in self.arrays]

    def expand(self, scope: Scope) -> list[Output]:
        return [broadcast_to(x, self.results[0].shape) for x in self.arrays]

    def reference(self, arrays: Sequence[Array]) -> Sequence[Array]:
        return np.broadcast_arrays(*arrays)

    @classmethod
    def sample(cls, g: Gen) -> Self:
        x = g.tensor(DATA)
        return cls([x, g.tensor(DATA, g.broadcastable(x.shape))])


class ExpandDims(Op):
    """Adds axes of size 1, at the positions that they have in the result."""

    x: Input
    axis: IntsAttr
    y: Output = result()

    def expand(self, scope: Scope) -> Output:
        added, sizes = axes_of(self.x, self.axis, added=len(self.axis)), iter(self.x.shape)
        rank = len(self.x.shape) + len(added)
        return reshape(self.x, [1 if axis in added else next(sizes) for axis in range(rank)])

    def rank_of_axes(self) -> int | None:
        return self.op.outputs[0].rank

    def reference(self, x: Array) -> Array:
        return np.expand_dims(x, self.axis)

    @classmethod
    def sample(cls, g: Gen) -> Self:
        x = g.tensor(DATA, max_rank=3)
        count = g.integer(1, 2)
        rank = len(x.shape) + count
        return cls(x, [axis - g.choice([0, rank]) for axis in g.permutation(rank)[:count]])


class Squeeze(Op):
    """Removes the given axes, each of which must have size 1."""

    x: Input
    axis: IntsAttr
    y: Output = result()

    def infer(self) -> TensorType:
        removed, shape = axes_of(self.x, self.axis), self.x.shape
        for axis in removed:
            reason = f"only an axis of size 1 can be removed, but axis {axis} is {shape[axis]}"
            require(equal(shape[axis], 1), reason, (self.x, axis))
        return TensorType(self.x.dtype, [size for i, size in enumerate(shape) if i not in removed])

    def expand(self, scope: Scope) -> Output:
        return reshape(self.x, self.y.shape)

    def reference(self, x: Array) -> Array:
        return np.squeeze(x, self.axis)

    @classmethod
    def sample(cls, g: Gen) -> Self:
        shape = list(g.shape(max_rank=3))
        shape.insert(g.integer(0, len(shape)), g.size_of(1))
        x = g.tensor(DATA, shape)
        return cls(x, [axis for axis in g.axes(x) if g.value_of(x.shape[axis]) == 1])


def reshape(x: Operand, /, shape: Sizes, *, copy: bool | None = None) -> Output:
    """The elements of `x`, in row-major order, in a new shape with the same number of elements.

    Each size is an integer, a name, a Dim or an integer tensor, or the whole shape is a tensor. One
    size may be -1, and is then inferred from the others, none of which may be 0. `copy` has no
    effect, since tensors never change.

    >>> with gd.Graph():
    ...     x = gd.placeholder(gd.float32, ("batch", 4, 6))
    ...     gd.reshape(x, (-1, 6)).shape
    [4*batch, 6]
    """
    tensors = size_tensors.among(shape)
    if any(map(size_tensors.is_decided_by_data, tensors)):
        from graphdsl.array.shape_tensors import without_rest  # which is built on this module

        with scope_for([x, *tensors]).unnamed:
            (x,) = common(Reshape, x)
            shape = without_rest(x, shape)
    return build(Reshape, x, shape)


def transpose(x: Operand, /, axes: Sequence[int] | None = None) -> Output:
    """Reorders the axes: axis `i` of the result is axis `axes[i]` of `x`.

    `axes` must name every axis once, and a negative one counts from the end. None reverses the
    axes.

    >>> with gd.Graph():
    ...     x = gd.placeholder(gd.float32, ("batch", 2, 3))
    ...     gd.transpose(x, (0, 2, 1)).shape, gd.transpose(x).shape
    ([batch, 3, 2], [3, 2, batch])
    """
    return build(Transpose, x, axes)


def permute_dims(x: Operand, /, axes: Sequence[int]) -> Output:
    """Reorders the axes: axis `i` of the result is axis `axes[i]` of `x`.

    `axes` must name every axis once. This is the array API standard's name for `transpose`.
    """
    return build(Transpose, x, axes)


def broadcast_to(x: Operand, /, shape: Sizes) -> Output:
    """Repeats `x` along new leading axes and along its axes of size 1, to reach `shape`.

    Shapes line up at their last axes, and each size of `x` must be 1 or equal the size in `shape`,
    which is an integer, a name or a Dim.

    >>> with gd.Graph():
    ...     gd.broadcast_to([1, 2, 3], ("n", 3)).shape
    [n, 3]
    """
    return build(BroadcastTo, x, shape)


def broadcast_arrays(*arrays: Operand) -> list[Output]:
    """A list of the given tensors, broadcast to their common shape. Each keeps its own dtype."""
    return list(build_all(BroadcastArrays, arrays)) if arrays else []


def moveaxis(
    x: Operand, source: int | Sequence[int], destination: int | Sequence[int], /
) -> Output:
    """Moves the axes `source` of `x` to the positions `destination`; the others keep their order.

    Both are one axis, or lists of the same length. A negative axis counts from the end.
    """
    return build(Moveaxis, x, source, destination)


def expand_dims(x: Operand, /, axis: int | Sequence[int] = 0) -> Output:
    """Inserts an axis of size 1 at `axis`, or at each of several. Positions refer to the result.

    So `axis=-1` appends one.
    """
    return build(ExpandDims, x, axis)


def squeeze(x: Operand, /, axis: int | Sequence[int]) -> Output:
    """Removes `axis`, or each of several axes, from `x`.

    It is an error if a size there is not 1.
    """
    return build(Squeeze, x, axis)


matrix_transpose = unary(MatrixTranspose, "matrix_transpose")
