"""The frequencies that a transform's elements stand for, and the order in which they lie."""

from collections.abc import Sequence
from typing import Self

import numpy as np

from graphdsl.array.array_api import Device, dtype_of, scope_on
from graphdsl.array.builders import build
from graphdsl.array.casts import Cast, astype
from graphdsl.array.creation import asarray
from graphdsl.array.logic import where
from graphdsl.array.permutations import roll
from graphdsl.array.promotion import widened
from graphdsl.array.ranges import arange
from graphdsl.ir.locations import validation_error
from graphdsl.ir.nodes import Operand, Output
from graphdsl.ir.opdef.constraints import axes_of, expect, require, scalars
from graphdsl.ir.opdef.fields import AxesAttr, Input, SizeAttr, default, result
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.opdef.samples import Gen
from graphdsl.ir.scope import Scope
from graphdsl.ir.types.dtypes import DATA, FLOAT, Array, DTypeLike, at_least_32_bits
from graphdsl.ir.types.shapes import SizeLike, TensorType


class FftFrequencies(Op):
    """The frequency of each element of the transform of `n` samples that are `d` apart.

    With `halved`, it gives only those from 0 up, as `rfft` does.
    """

    d: Input
    n: SizeAttr
    halved: bool = False
    y: Output = result()

    def infer(self) -> TensorType:
        scalars(self.d)
        require(self.n >= 1, f"n must be 1 or more, not {self.n}")
        return TensorType(expect(self.d, FLOAT).dtype, [self.n // 2 + 1 if self.halved else self.n])

    def expand(self, scope: Scope) -> Output:
        cycles, d = arange(self.y.shape[0]), widened(self.d)
        if not self.halved:
            cycles = where(cycles < (self.n + 1) // 2, cycles, cycles - self.n)
        return astype(astype(cycles, d.dtype) / self.n / d, self.y.dtype)

    def reference(self, d: Array) -> Array:
        if d.ndim or self.n < 1:
            raise ValueError("it needs one spacing and some samples")
        frequencies = np.fft.rfftfreq if self.halved else np.fft.fftfreq
        return (frequencies(int(self.n)) / float(d)).astype(d.dtype)

    @classmethod
    def sample(cls, g: Gen) -> Self:
        return cls(g.tensor(FLOAT, ()), g.size(1), g.flag())


class FftShift(Op):
    """Rotates some axes, or all, so that the first element is in the middle; or `inverse`, back."""

    x: Input
    axes: AxesAttr = default(None)
    inverse: bool = False
    y: Output = result()

    def infer(self) -> TensorType:
        axes_of(self.x, self.axes)
        return self.x.type

    def expand(self, scope: Scope) -> Output:
        axes, sign = axes_of(self.x, self.axes), -1 if self.inverse else 1
        shifts = [sign * (self.x.shape[axis] // 2) for axis in axes]
        return roll(self.x, shifts, axis=axes) if axes else self.x

    def reference(self, x: Array) -> Array:
        axes = axes_of(self.x, self.axes)
        return (np.fft.ifftshift if self.inverse else np.fft.fftshift)(x, axes) if axes else x

    @classmethod
    def sample(cls, g: Gen) -> Self:
        x = g.tensor(DATA)
        return cls(x, g.axes(x) if g.flag() else None, g.flag())


def _frequencies(
    n: SizeLike, d: Operand, dtype: DTypeLike | None, device: Device | None, halved: bool
) -> Output:
    name, scope = FftFrequencies.OP_NAME, scope_on(device, d, n)
    wanted = None if dtype is None else dtype_of(dtype, name)
    if wanted and wanted not in FLOAT:
        raise validation_error(
            f"the dtype must be a float, not {wanted}", name, also=(TypeError, ValueError)
        )
    with scope.unnamed:
        # A spacing such as 1 / 44100 would lose most of its digits in 16 bits.
        wide = wanted and at_least_32_bits(wanted)
        spacing = asarray(float(d) if isinstance(d, int | np.integer) else d, dtype=wide)
    if wanted is None or wanted is wide:
        return FftFrequencies.create(scope, spacing, n, halved).y
    return Cast.create(scope, FftFrequencies.create(scope.unnamed, spacing, n, halved), wanted).y


def fftfreq(
    n: SizeLike,
    /,
    *,
    d: Operand = 1.0,
    dtype: DTypeLike | None = None,
    device: Device | None = None,
) -> Output:
    """The frequency of each element of `fft` of `n` samples that are `d` apart.

    They are in cycles for each unit of `d`, and a Python number gives float32 by default.

    >>> with gd.Eager():
    ...     gd.fft.fftfreq(4, d=0.5).as_tensor()
    array([ 0. ,  0.5, -1. , -0.5], dtype=float32)
    """
    return _frequencies(n, d, dtype, device, halved=False)


def rfftfreq(
    n: SizeLike,
    /,
    *,
    d: Operand = 1.0,
    dtype: DTypeLike | None = None,
    device: Device | None = None,
) -> Output:
    """The `n // 2 + 1` frequencies of `rfft` of `n` samples that are `d` apart, from 0 up."""
    return _frequencies(n, d, dtype, device, halved=True)


def fftshift(x: Operand, /, *, axes: int | Sequence[int] | None = None) -> Output:
    """Puts a spectrum in order of frequency along `axes`, or along all, with 0 in the middle."""
    return build(FftShift, x, axes)


def ifftshift(x: Operand, /, *, axes: int | Sequence[int] | None = None) -> Output:
    """The inverse of `fftshift`, from which it differs on an axis of odd size."""
    return build(FftShift, x, axes, inverse=True)
