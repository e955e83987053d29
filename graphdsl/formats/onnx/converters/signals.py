"""Fourier transforms, as products with a matrix of cosines and sines, and the mel scale.

The last axis of a signal holds the real part, or the real and the imaginary part.
"""

import math

from graphdsl import _namespace as gd
from graphdsl.formats.importer import common
from graphdsl.formats.importer.node import Node
from graphdsl.formats.onnx.converters.conventions import axis_in, converter, dtype_named, rank_of
from graphdsl.ir.nodes import Output
from graphdsl.ir.types.sizes.dims import Size

_LONGEST = 8192  # the matrices then take gigabytes


def _is_real(node: Node, x: Output) -> bool:
    if rank_of(node, x) < 2 or x.shape[-1] not in (1, 2):
        node.refuse(f"the last size of a signal must be 1 or 2, but it is {x.type}")
    return x.shape[-1] == 1


def _transformed(node: Node, x: Output, period: Size, count: Size, sign: int) -> Output:
    """The sums of `x[n] * exp(sign * 2j * pi * k * n / period)` for each `k` below `count`."""
    if isinstance(period, int) and period > _LONGEST:
        node.refuse(f"its length is {period:,}, and at most {_LONGEST:,} is supported")
    # Whole turns are taken off as integers, so that a long signal loses no precision.
    steps = gd.arange(x.shape[-2], dtype=gd.int64)[:, None] * gd.arange(count) % period
    angles = gd.astype(gd.arange(period), gd.float64) * (sign * math.tau) / period
    cosines, sines = (gd.astype(wave(angles), x.dtype)[steps] for wave in (gd.cos, gd.sin))
    parts = [x[..., 0] @ cosines, x[..., 0] @ sines]
    if x.shape[-1] == 2:
        parts = [parts[0] - x[..., 1] @ sines, parts[1] + x[..., 1] @ cosines]
    return gd.stack(parts, axis=-1)


@converter("DFT")
def dft(node: Node, x: Output, length: Output | None = None, at: Output | None = None) -> Output:
    is_inverse, is_half = node.choice("inverse", 0, 1), node.choice("onesided", 0, 1)
    if _is_real(node, x) == bool(is_inverse) and is_half:
        node.refuse("a one-sided transform takes a real signal, and its inverse a complex one")
    axis = node.attr("axis", -2) if at is None else common.integer(node, at)
    if axis_in(node, axis, len(x.shape)) == len(x.shape) - 1:
        node.refuse("its axis cannot be the last, which holds the parts of each number")
    # A long plain sum rounds far more than a fast transform would, so it is made in 64 bits.
    rows, had = gd.astype(gd.moveaxis(x, axis, -2), gd.float64), x.shape[axis]
    usual = 2 * (had - 1) if is_half and is_inverse else had
    period = usual if length is None else common.size(node, length)
    half = period // 2 + 1
    # The zeros that would pad a short signal add nothing to the sums.
    if is_half and is_inverse:
        rows = rows[..., :half, :]
        is_own_mirror = 2 * gd.arange(rows.shape[-2])[:, None] % period == 0
        y = _transformed(node, gd.where(is_own_mirror, rows, 2 * rows), period, period, 1)[..., :1]
    else:
        count = half if is_half else period
        y = _transformed(node, rows[..., :period, :], period, count, 1 if is_inverse else -1)
    return gd.astype(gd.moveaxis(y / period if is_inverse else y, -2, axis), x.dtype)


@converter("STFT")
def stft(
    node: Node, x: Output, step: Output, window: Output | None = None, length: Output | None = None
) -> Output:
    x = x[..., None] if x.rank == 2 else x  # as PyTorch writes a real signal
    x, is_half = common.ranked(x, 3), node.choice("onesided", 1, 0)
    if not _is_real(node, x) and is_half:
        node.refuse("a one-sided transform takes a real signal")
    usual = x.shape[1] if window is None else common.ranked(window, 1).shape[0]
    width = usual if length is None else common.size(node, length)
    if (hop := common.integer(node, step)) < 1:
        node.refuse("its step must be above 0")
    starts = gd.arange(0, x.shape[1] - width + 1, hop)
    signal = common.checked(x, x.shape[1] >= width, "the signal is shorter than one frame")
    frames = gd.take(common.widened(signal), starts[:, None] + gd.arange(width), axis=1)
    if window is not None:
        frames = frames * common.widened(common.shaped(window, [width]))[:, None]
    return gd.astype(
        _transformed(node, frames, width, width // 2 + 1 if is_half else width, -1), x.dtype
    )


@converter("MelWeightMatrix")
def mel_weights(node: Node, bands: Output, length: Output, *frequencies: Output) -> Output:
    """Triangles whose corners are evenly spaced in mels, and rounded down to whole bins.

    ONNX's text does not say where the corners are. These are the ones that onnxruntime has.
    """
    count, period = common.size(node, bands), common.size(node, length)
    rate, *edges = (gd.astype(gd.reshape(each, []), gd.float64) for each in frequencies)
    lowest, highest = (gd.floor((period + 1) * each / rate) for each in edges)
    fits = (lowest >= 0) & (lowest <= highest) & (highest <= period // 2)
    low, high = (2595 * gd.log10(1 + each / 700) for each in edges)
    mels = low + gd.arange(count + 2, dtype=gd.float64) * ((high - low) / (count + 2))
    corners = gd.floor((period + 1) * (700 * (10 ** (mels / 2595) - 1)) / rate)
    corners = common.checked(corners, fits, "the edges must rise from 0 to half the sample rate")
    left, peak, right = corners[:count], corners[1 : count + 1], corners[2:]
    bins = gd.arange(period // 2 + 1, dtype=gd.float64)[:, None]
    widths = gd.maximum(gd.where(bins < peak, peak - left, right - peak), 1)
    weights = gd.maximum(1 - abs(bins - peak) / widths, 0)
    return gd.astype(weights, dtype_named(node, node.attr("output_datatype")))
