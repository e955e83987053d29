"""Slices of a fixed size, whose start is a tensor."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from graphdsl.array.builders import build, build_all, common
from graphdsl.array.creation import zeros_like
from graphdsl.array.indexing import MODES, Mode, in_range
from graphdsl.array.joins import Unstack
from graphdsl.array.reshapes import Sizes
from graphdsl.array.sources import in_steps
from graphdsl.ir.nodes import Operand, Output
from graphdsl.ir.opdef.batches import Batch
from graphdsl.ir.opdef.constraints import Fault, expect, not_negative, require, same_dtype, scalars
from graphdsl.ir.opdef.fields import Input, SideInputs, SizesAttr, result
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.opdef.samples import Gen
from graphdsl.ir.scope import Scope, scope_for
from graphdsl.ir.types.dtypes import DATA, INTEGER, Array
from graphdsl.ir.types.shapes import TensorType
from graphdsl.ir.types.sizes.dims import Size


def _check(x: Output, starts: Sequence[Output], window: Sequence[Size]) -> None:
    if not len(starts) == len(window) == len(x.shape):
        raise Fault(f"there are {len(starts)} starts and {len(window)} sizes for {x.type}")
    scalars(*starts)
    for axis, (start, span, size) in enumerate(zip(starts, window, x.shape, strict=True)):
        expect(start, INTEGER)
        require(size >= span, f"a slice of {span} does not fit in a size of {size}", (x, axis))


def _key(x: Array, starts: Sequence[Array], window: Sequence[Size], mode: Mode) -> Any:
    if any(start.ndim for start in starts) or any(span < 0 for span in window):
        raise ValueError("the starts must be scalars, and the sizes not negative")
    each = zip(starts, x.shape, map(int, window), strict=True)
    spans = [(int(in_range(start, size, mode, span)), span) for start, size, span in each]
    return (*(slice(at, at + span) for at, span in spans), ...)


def _sample(g: Gen, x: Output) -> tuple[list[Output], list[Size], Mode]:
    mode, sizes = g.choice(MODES), [g.value_of(size) for size in x.shape]
    window, starts = [g.size(0, size) for size in sizes], []
    for size, span in zip(sizes, map(g.value_of, window), strict=True):
        dtype = g.dtype(INTEGER)
        backwards = mode == "raise" and dtype.kind == "int" and 0 < span <= size < 128 and g.flag()
        within = (-size, -span) if backwards else (0, min(size - span, 127))
        starts.append(g.tensor(dtype, (), within=None if mode == "clip" else within))
    return starts, window, mode


class DynamicSlice(Op):
    """The block of `x` with shape `window` that begins at `starts`, one integer scalar per axis.

    `mode` treats a start that is negative or too large as in `gd.dynamic_slice`.
    """

    RAISES = (IndexError,)

    x: Input
    starts: SideInputs
    window: SizesAttr
    mode: Mode = "raise"
    y: Output = result()

    def infer(self) -> TensorType:
        not_negative(self.window)
        _check(self.x, self.starts, self.window)
        return TensorType(self.x.dtype, self.window)

    def checks_values(self) -> bool:
        return self.mode != "clip"

    def reference(self, x: Array, starts: Sequence[Array]) -> Array:
        return np.asarray(x[_key(x, starts, self.window, self.mode)])

    def vjp(self, scope: Scope, dy: Output) -> Any:
        return build(DynamicUpdateSlice, zeros_like(self.x), dy, self.starts, self.mode), None

    def vmap(self, batch: Batch) -> Any:
        if any(map(batch.varies, self.starts)):
            return NotImplemented
        starts = [0, *(batch.aligned(start, 0) for start in self.starts)]
        return batch.again(starts=starts, window=[batch.size, *self.window])

    @classmethod
    def sample(cls, g: Gen) -> Self:
        x = g.tensor(DATA, max_rank=3)
        return cls(x, *_sample(g, x))


class DynamicUpdateSlice(Op):
    """`x` with `update` written into the block that begins at `starts`, one scalar per axis.

    `mode` treats a start that is negative or too large as in `gd.dynamic_slice`.
    """

    RAISES = (IndexError,)

    x: Input
    update: Input
    starts: SideInputs
    mode: Mode = "raise"
    y: Output = result()

    @property
    def window(self) -> Sequence[Size]:
        return self.update.shape

    def infer(self) -> TensorType:
        same_dtype(DATA, self.x, self.update)
        _check(self.x, self.starts, self.window)
        return self.x.type

    def checks_values(self) -> bool:
        return self.mode != "clip"

    def reference(self, x: Array, update: Array, starts: Sequence[Array]) -> Array:
        y = x.copy()
        y[_key(x, starts, update.shape, self.mode)] = update
        return y

    def vjp(self, scope: Scope, dy: Output) -> Any:
        rest = build(DynamicUpdateSlice, dy, zeros_like(self.update), self.starts, self.mode)
        return rest, build(DynamicSlice, dy, self.starts, self.window, self.mode), None

    def vmap(self, batch: Batch) -> Any:
        if any(map(batch.varies, self.starts)):
            return NotImplemented
        starts = [0, *(batch.aligned(start, 0) for start in self.starts)]
        return batch.again(starts=starts)

    @classmethod
    def sample(cls, g: Gen) -> Self:
        x = g.tensor(DATA, max_rank=3)
        starts, window, mode = _sample(g, x)
        return cls(x, g.tensor(x.dtype, window), starts, mode)


Starts = Sequence[Operand] | Operand


def _scope(starts: Starts, *operands: Operand) -> Scope:
    return scope_for([*operands, *(starts if isinstance(starts, list | tuple) else [starts])])


def _as_list(starts: Starts, count: int | None, op_class: type[Op]) -> Sequence[Operand]:
    """`starts` as a list of scalars. A vector of symbolic length is required to have `count`."""
    if isinstance(starts, list | tuple):
        return starts
    (tensor,) = common(op_class, starts)
    if tensor.rank != 1:
        return [tensor]
    length = tensor.shape[0] if isinstance(tensor.shape[0], int) else count or 0
    return build_all(Unstack, tensor, length)


@in_steps
def dynamic_slice(x: Operand, starts: Starts, sizes: Sizes, *, mode: Mode = "raise") -> Output:
    """The block of `x` with shape `sizes` that begins at `starts`, which may be tensors.

    `starts` has an integer for each axis, as a list of scalars or as a vector. By default a
    negative start counts from the end, and a block that does not fit raises InvalidArgumentError in
    the run. `mode="strict"` refuses negative starts too, and `mode="clip"` moves the block to the
    nearest place inside `x`, taking a negative start as 0.

    >>> with gd.Eager():
    ...     gd.dynamic_slice([10, 20, 30, 40], [gd.constant(1)], [2]).as_tensor()
    array([20, 30], dtype=int32)
    """
    with _scope(starts, x):
        (x,) = common(DynamicSlice, x)
        return build(DynamicSlice, x, _as_list(starts, x.rank, DynamicSlice), sizes, mode)


@in_steps
def dynamic_update_slice(
    x: Operand, update: Operand, starts: Starts, *, mode: Mode = "raise"
) -> Output:
    """A copy of `x` with `update`, of the same rank, written into the block at `starts`.

    `starts` has an integer for each axis, as a list of scalars or as a vector. By default a
    negative start counts from the end, and a block that does not fit raises InvalidArgumentError in
    the run. `mode` changes that as in `dynamic_slice`.

    >>> with gd.Eager():
    ...     gd.dynamic_update_slice([0, 0, 0, 0], [7, 8], [1]).as_tensor()
    array([0, 7, 8, 0], dtype=int32)
    """
    with _scope(starts, x, update):
        x, update = common(DynamicUpdateSlice, x, update)
        return build(
            DynamicUpdateSlice, x, update, _as_list(starts, x.rank, DynamicUpdateSlice), mode
        )
