"""Fft, the one op behind every Fourier transform."""

import math
from collections.abc import Sequence
from typing import Any, Literal, Self, TypeAlias, get_args

import attrs
import numpy as np

from graphdsl.array.builders import build
from graphdsl.array.casts import astype
from graphdsl.array.complex_numbers import real
from graphdsl.array.logic import where
from graphdsl.array.padding import pad
from graphdsl.array.ranges import arange
from graphdsl.array.sizes import ensure_shape
from graphdsl.ir.nodes import Output
from graphdsl.ir.opdef.batches import Batch, next_axis
from graphdsl.ir.opdef.constraints import Fault, axes_of, expect, require
from graphdsl.ir.opdef.fields import AxesAttr, Input, ShapeAttr, default, result
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.opdef.samples import Gen
from graphdsl.ir.scope import Scope
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.dtypes import COMPLEX, Array, Family
from graphdsl.ir.types.shapes import TensorType
from graphdsl.ir.types.sizes.dims import Size, max_size, product

Kind: TypeAlias = Literal["fft", "ifft", "rfft", "irfft", "hfft", "ihfft"]
Norm: TypeAlias = Literal["backward", "ortho", "forward"]

_REAL = Family("float32 or float64", dtypes.float32, dtypes.float64)
_REAL_OR_COMPLEX = Family("complex, float32 or float64", *COMPLEX.members, *_REAL.members)
_SWAPPED: dict[Norm, Norm] = {"backward": "forward", "ortho": "ortho", "forward": "backward"}


@attrs.frozen
class Traits:
    """What sets one kind of transform apart.

    Where one side is real, the other is Hermitian, and holds only half of the last axis.
    """

    opposite: Kind
    is_inverse: bool
    """Whether its exponent is positive."""
    takes_real: bool = False
    gives_real: bool = False


_TRAITS: dict[Kind, Traits] = {
    "fft": Traits("ifft", False),
    "ifft": Traits("fft", True),
    "rfft": Traits("irfft", False, takes_real=True),
    "irfft": Traits("rfft", True, gives_real=True),
    "hfft": Traits("ihfft", False, gives_real=True),
    "ihfft": Traits("hfft", True, takes_real=True),
}


class Fft(Op):
    """The discrete Fourier transform of one `kind` over some axes, or over all of them.

    `lengths` has the length of the whole signal on each of `axes`, or None to take it from `x`,
    which is cut or filled up with zeros to fit. Without `axes`, they are for the last axes.
    """

    x: Input
    kind: Kind = "fft"
    lengths: ShapeAttr = default(None)
    axes: AxesAttr = default(None)
    norm: Norm = "backward"
    y: Output = result()

    @property
    def traits(self) -> Traits:
        """What its kind does."""
        return _TRAITS[self.kind]

    @property
    def signal(self) -> dict[int, Size]:
        """The whole signal's length on each transformed axis. A halved axis is the last here."""
        given = self.lengths
        last = None if given is None else range(-len(given), 0)
        axes = axes_of(self.x, last if self.axes is None else self.axes)
        if given is not None and len(given) != len(axes):
            raise Fault(f"there are {len(given)} lengths for {len(axes)} axes")
        if not axes and (self.traits.takes_real or self.traits.gives_real):
            raise Fault(f"{self.kind} needs an axis to transform", also=(IndexError, ValueError))
        own = [self.x.shape[axis] for axis in axes]
        if self.traits.gives_real:
            own[-1] = 2 * (own[-1] - 1)
        rows = zip(axes, given or own, own, strict=True)
        return {axis: size if length is None else length for axis, length, size in rows}

    def _shape(self, is_halved: bool) -> list[Size]:
        signal = self.signal
        if is_halved:
            signal[[*signal][-1]] = [*signal.values()][-1] // 2 + 1
        return [signal.get(axis, size) for axis, size in enumerate(self.x.shape)]

    @property
    def fitted_shape(self) -> list[Size]:
        """What `x` is cut or filled up to."""
        return self._shape(self.traits.gives_real)

    @property
    def power(self) -> float:
        """The sum is divided by this power of the number of its terms."""
        norm = self.norm if self.traits.is_inverse else _SWAPPED[self.norm]
        return {"backward": 1, "ortho": 0.5, "forward": 0}[norm]

    def infer(self) -> TensorType:
        traits = self.traits
        dtype = expect(self.x, _REAL if traits.takes_real else _REAL_OR_COMPLEX).dtype
        for axis, length in self.signal.items():
            reason = f"{self.kind} needs a length of 1 or more on axis {axis}, not {length}"
            require(length >= 1, reason, (self.x, axis))
        gives = dtypes.real_of if traits.gives_real else dtypes.complex_of
        return TensorType(gives(dtype), self._shape(traits.takes_real))

    def reference(self, x: Array) -> Array:
        traits, axes = self.traits, list(self.signal)
        lengths, shape = list(map(int, self.signal.values())), list(map(int, self.fitted_shape))
        if min(lengths, default=1) < 1:
            raise ValueError("a signal is empty")
        fitted = np.zeros(shape, np.result_type(x, np.float64))
        shared = tuple(map(slice, map(min, x.shape, shape)))
        fitted[shared] = x[shared]
        y: Array
        if self.kind == "hfft":
            y = np.fft.irfftn(fitted.conj(), lengths, axes, _SWAPPED[self.norm])
        elif self.kind == "ihfft":
            y = np.fft.rfftn(fitted, lengths, axes, _SWAPPED[self.norm]).conj()
        else:
            y = getattr(np.fft, f"{self.kind}n")(fitted, lengths, axes, self.norm)
        return y.astype(x.real.dtype if traits.gives_real else np.result_type(x, np.complex64))

    def vjp(self, scope: Scope, dy: Output) -> Any:
        traits, signal = self.traits, self.signal
        if traits.takes_real:
            dy = dy * self._for_pairs(0.5)
        dx = build(Fft, dy, traits.opposite, [*signal.values()], [*signal], _SWAPPED[self.norm])
        if traits.gives_real:
            dx = dx * self._for_pairs(2)
        if dx.dtype is not self.x.dtype:
            dx = real(dx)
        return _resized(dx, self.x.shape)

    def _for_pairs(self, factor: float) -> Output:
        """Along the halved axis, `factor` where an element also stands for its conjugate, or 1."""
        *_, (axis, length) = self.signal.items()
        k = arange(length // 2 + 1)[(slice(None), *[None] * (len(self.x.shape) - 1 - axis))]
        factors = where((k > 0) & (k < (length + 1) // 2), factor, 1.0)
        return astype(factors, dtypes.real_of(self.x.dtype))

    def vmap(self, batch: Batch) -> Any:
        return batch.again(axes=list(map(next_axis, self.signal)))

    def flops(self) -> Size:
        # A length that is not known counts as a few thousand.
        lengths = self.signal.values()
        passes = sum(math.ceil(math.log2(n)) if isinstance(n, int) else 12 for n in lengths)
        return 5 * passes * product(*self._shape(self.traits.takes_real or self.traits.gives_real))

    @classmethod
    def sample(cls, g: Gen) -> Self:
        kind: Kind = g.choice(get_args(Kind))
        traits = _TRAITS[kind]
        # What an infinity does to the other elements depends on the algorithm.
        x = g.tensor(_REAL if traits.takes_real else _REAL_OR_COMPLEX, min_rank=1, within=(-1, 1))
        axes = g.axes(x) or (-1,)
        has_own = [g.value_of(x.shape[axis]) > traits.gives_real for axis in axes]
        lengths = [None if each and g.flag() else g.size(1, 6) for each in has_own]
        if g.flag():  # only fixed lengths can be exported for all sizes, or padded
            lengths = [g.choice(range(1, 7)) for _ in axes]
        return cls(x, kind, lengths, axes, g.choice(get_args(Norm)))


def _resized(x: Output, shape: Sequence[Size]) -> Output:
    """`x` with the end of each axis cut off, or filled up with zeros."""
    if x.shape == tuple(shape):
        return x
    widths = [(0, max_size(new - old, 0)) for old, new in zip(x.shape, shape, strict=True)]
    return ensure_shape(pad(x, widths)[tuple(map(slice, shape))], shape)
