"""Ops that reverse or rotate the elements along axes."""

from collections.abc import Sequence
from typing import Self

import numpy as np

from graphdsl.array.builders import build
from graphdsl.array.joins import concat
from graphdsl.array.reshapes import Sizes, reshape
from graphdsl.array.slicing import along
from graphdsl.ir.nodes import Operand, Output
from graphdsl.ir.opdef.constraints import Fault, axes_of, axis_of
from graphdsl.ir.opdef.fields import AxesAttr, Input, SizesAttr, default, result
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.opdef.samples import Gen
from graphdsl.ir.scope import Scope
from graphdsl.ir.types.dtypes import DATA, Array
from graphdsl.ir.types.shapes import TensorType
from graphdsl.ir.types.sizes.dims import Size, max_size


class Flip(Op):
    """Reverses the order of the elements along the given axes, or along all of them."""

    x: Input
    axis: AxesAttr = default(None)
    y: Output = result()

    def expand(self, scope: Scope) -> Output:
        axes = axes_of(self.x, self.axis)
        return self.x[
            tuple(slice(None, None, -1 if i in axes else 1) for i in range(len(self.x.shape)))
        ]

    def reference(self, x: Array) -> Array:
        return np.flip(x, self.axis)

    @classmethod
    def sample(cls, g: Gen) -> Self:
        x = g.tensor(DATA)
        return cls(x, g.axes(x) if g.flag() else None)


class Roll(Op):
    """Rotates `x` by `shift` places towards the end of each `axis`, or of the flattened `x`."""

    x: Input
    shift: SizesAttr
    axis: AxesAttr = default(None)
    y: Output = result()

    @property
    def moves(self) -> list[tuple[Size, int]]:
        axes = [0] if self.axis is None else [axis_of(self.x, axis) for axis in self.axis]
        if len(self.shift) != len(axes) and 1 not in (len(self.shift), len(axes)):
            raise Fault(f"there are {len(self.shift)} shifts for {len(axes)} axes")
        count = len(axes) if len(self.shift) == 1 else len(self.shift)
        return [(self.shift[i % len(self.shift)], axes[i % len(axes)]) for i in range(count)]

    def infer(self) -> TensorType:
        _ = self.moves
        return self.x.type

    def expand(self, scope: Scope) -> Output:
        x = reshape(self.x, -1) if self.axis is None else self.x
        for shift, axis in self.moves:
            cut = -shift % max_size(x.shape[axis], 1)
            x = concat([along(x, axis, cut, None), along(x, axis, None, cut)], axis=axis)
        return reshape(x, self.x.shape)

    def reference(self, x: Array) -> Array:
        shifts = np.array([int(shift) % max(x.size, 1) for shift in self.shift], np.int64)
        if x.ndim == 0 and self.axis == ():  # NumPy cannot roll a scalar over no axes
            return np.roll(x[None], shifts, ()).reshape(())
        return np.roll(x, shifts, self.axis)

    @classmethod
    def sample(cls, g: Gen) -> Self:
        x = g.tensor(DATA)
        axes = g.axes(x) or None
        shifts = [g.size() - g.integer(0, 4) for _ in range(g.choice([1, len(axes or [0])]))]
        return cls(x, shifts, axes)


def flip(x: Operand, /, *, axis: int | Sequence[int] | None = None) -> Output:
    """Reverses the order of the elements along `axis`: one axis, several, or all if None."""
    return build(Flip, x, axis)


def roll(x: Operand, /, shift: Sizes, *, axis: int | Sequence[int] | None = None) -> Output:
    """Moves elements `shift` places towards the end of `axis`, wrapping around to the start.

    A negative shift moves them towards the start. Several axes take one shift each, or one for all.
    With `axis=None`, the flattened `x` is rolled and then given its shape back.
    """
    return build(Roll, x, shift, axis)
