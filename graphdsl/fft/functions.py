"""The standard's Fourier transforms, each of which adds one Fft."""

from collections.abc import Sequence

import numpy as np

from graphdsl.array.builders import build
from graphdsl.fft.transform import Fft, Kind, Norm
from graphdsl.ir.nodes import Operand, Output
from graphdsl.ir.types.shapes import SizeLike

Lengths = Sequence[SizeLike] | None
Axes = Sequence[int] | None


def _on_axis(kind: Kind, x: Operand, n: SizeLike | None, axis: int, norm: Norm) -> Output:
    return build(Fft, x, kind, None if n is None else [n], [axis], norm)


def _on_axes(kind: Kind, x: Operand, s: Lengths, axes: Axes, norm: Norm) -> Output:
    if isinstance(s, list | tuple | np.ndarray):
        own = [None if isinstance(n, int | np.integer) and n == -1 else n for n in s]
        return build(Fft, x, kind, own, axes, norm)
    return build(Fft, x, kind, s, axes, norm)


def fft(
    x: Operand, /, *, n: SizeLike | None = None, axis: int = -1, norm: Norm = "backward"
) -> Output:
    """The discrete Fourier transform along `axis`, as complex numbers of the precision of `x`.

    With `n`, that axis is first cut or filled up with zeros to this length. `norm` says which
    direction divides by the length; with "ortho", each divides by its square root.

    >>> with gd.Eager():
    ...     gd.fft.fft([1.0, 2.0]).as_tensor()
    array([ 3.+0.j, -1.+0.j], dtype=complex64)
    """
    return _on_axis("fft", x, n, axis, norm)


def ifft(
    x: Operand, /, *, n: SizeLike | None = None, axis: int = -1, norm: Norm = "backward"
) -> Output:
    """The inverse of `fft` with the same `norm`. `n` is the length of the result along `axis`."""
    return _on_axis("ifft", x, n, axis, norm)


def rfft(
    x: Operand, /, *, n: SizeLike | None = None, axis: int = -1, norm: Norm = "backward"
) -> Output:
    """`fft` of a real `x`, with only the `n // 2 + 1` frequencies from 0 up.

    The others are their conjugates. `n` defaults to the size of `axis`.
    """
    return _on_axis("rfft", x, n, axis, norm)


def irfft(
    x: Operand, /, *, n: SizeLike | None = None, axis: int = -1, norm: Norm = "backward"
) -> Output:
    """The inverse of `rfft`: a real signal of length `n`, from its frequencies from 0 up.

    For `m` frequencies, `n` defaults to `2 * (m - 1)`, so give it for an odd length. The imaginary
    parts at the frequencies 0 and `n / 2` are ignored, since a real signal has none.
    """
    return _on_axis("irfft", x, n, axis, norm)


def hfft(
    x: Operand, /, *, n: SizeLike | None = None, axis: int = -1, norm: Norm = "backward"
) -> Output:
    """`fft` of a Hermitian signal of length `n`, from its first half. The result is real.

    `n` has the same default as in `irfft`, and the same imaginary parts are ignored.
    """
    return _on_axis("hfft", x, n, axis, norm)


def ihfft(
    x: Operand, /, *, n: SizeLike | None = None, axis: int = -1, norm: Norm = "backward"
) -> Output:
    """The inverse of `hfft`: the first `n // 2 + 1` elements of `ifft` of a real `x`."""
    return _on_axis("ihfft", x, n, axis, norm)


def fftn(x: Operand, /, *, s: Lengths = None, axes: Axes = None, norm: Norm = "backward") -> Output:
    """`fft` along each of `axes`, or along all of them.

    `s` has the length for each, or -1 for the axis's own. Without `axes`, it is for the last ones.
    """
    return _on_axes("fft", x, s, axes, norm)


def ifftn(
    x: Operand, /, *, s: Lengths = None, axes: Axes = None, norm: Norm = "backward"
) -> Output:
    """The inverse of `fftn`, with the same arguments."""
    return _on_axes("ifft", x, s, axes, norm)


def rfftn(
    x: Operand, /, *, s: Lengths = None, axes: Axes = None, norm: Norm = "backward"
) -> Output:
    """`fftn` of a real `x`, with only the frequencies from 0 up along the last of `axes`."""
    return _on_axes("rfft", x, s, axes, norm)


def irfftn(
    x: Operand, /, *, s: Lengths = None, axes: Axes = None, norm: Norm = "backward"
) -> Output:
    """The inverse of `rfftn`. `s` has the sizes of the real result along `axes`.

    It is `ifftn` along all but the last of `axes`, and then `irfft` along that one.
    """
    return _on_axes("irfft", x, s, axes, norm)
