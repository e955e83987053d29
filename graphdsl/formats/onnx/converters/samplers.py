"""Ops that read an image between its pixels, at places that a tensor gives."""

import math
from collections.abc import Sequence

from graphdsl import _namespace as gd
from graphdsl.formats.importer.common import (
    along,
    count,
    gathered,
    is_float,
    ranked,
    shaped,
    widened,
)
from graphdsl.formats.importer.node import Node
from graphdsl.formats.onnx.converters import convolutions, windows
from graphdsl.formats.onnx.converters.conventions import converter, rank_of
from graphdsl.formats.onnx.converters.resizes import pixel_weights
from graphdsl.ir.nodes import Output
from graphdsl.ir.types.sizes.dims import Size

_GRID_CUBIC = -0.75


def _linear_taps(places: Output) -> tuple[Output, Output]:
    whole = gd.floor(places)
    share = places - whole
    return gd.stack([whole, whole + 1], axis=-1), gd.stack([1 - share, share], axis=-1)


def _taps(places: Output, mode: str) -> tuple[Output, Output | None]:
    """The pixels that count at each place, on a new last axis, and their weights."""
    if mode == "nearest":
        return gd.round(places)[..., None], None
    if mode == "linear":
        return _linear_taps(places)
    pixels = gd.floor(places)[..., None] + gd.arange(-1, 3, dtype=places.dtype)
    return pixels, pixel_weights(gd.abs(pixels - places[..., None]), _GRID_CUBIC)


def _reflected(pixels: Output, size: Size, at_centres: bool) -> Output:
    """Mirrors pixels into the axis, at the centres of its end pixels or at their outer edges."""
    period = gd.max_size(2 * size - 2 * at_centres, 1)
    folded = pixels % period
    return gd.minimum(folded, period - int(not at_centres) - folded)


def _sampled(
    x: Output,
    places: Sequence[Output],
    mode: str = "linear",
    padding: str = "zeros",
    at_centres: bool = False,
) -> Output:
    """`x` at places of the shape `[batch, n]` on each spatial axis, as `[batch, channels, n]`."""
    rank, indices, masks, factors = len(places), [], [], []
    for axis, (each, size) in enumerate(zip(places, x.shape[2:], strict=True)):
        # The pixels around a place get an axis of their own for each spatial axis.
        key = (..., *[None] * axis, slice(None), *[None] * (rank - 1 - axis))
        pixels, weights = _taps(each, mode)
        pixels = (
            _reflected(pixels[key], size, at_centres) if padding == "reflection" else pixels[key]
        )
        indices.append(gd.clip(gd.astype(pixels, gd.int64), 0, size - 1))
        masks += [(pixels >= 0) & (pixels < size)] if padding == "zeros" else []
        factors += [] if weights is None else [gd.astype(weights[key], x.dtype)]
    images = gd.arange(x.shape[0], dtype=gd.int64)[(..., *[None] * (rank + 1))]
    values = gathered(gd.moveaxis(x, 1, -1), [images, *indices])
    for mask in masks:
        values = gd.where(mask[..., None], values, gd.zeros((), dtype=x.dtype))
    around = tuple(range(2, rank + 2))
    if not factors:
        return gd.squeeze(values, axis=around).mT
    return gd.sum(values * math.prod(factors[1:], start=factors[0])[..., None], axis=around).mT


@converter("GridSample")
def grid_sample(node: Node, x: Output, grid: Output) -> Output:
    rank = x.rank or rank_of(node, grid)
    x = ranked(x, rank)
    grid = widened(shaped(grid, [x.shape[0], *[None] * (rank - 2), rank - 2]))
    mode = node.choice("mode", "linear", "nearest", "cubic", "bilinear", "bicubic")
    padding = node.choice("padding_mode", "zeros", "border", "reflection")
    at_centres = bool(node.choice("align_corners", 0, 1))
    if mode != "nearest" and not is_float(x):
        node.refuse(f"ONNX does not say how a blend of {x.dtype} pixels is rounded")
    batch, *sizes, _ = grid.shape
    shares = gd.unstack(gd.reshape(grid + 1, [batch, math.prod(sizes), rank - 2]), axis=-1)
    places = [
        share / 2 * (size - 1) if at_centres else (share * size - 1) / 2
        for share, size in zip(reversed(shares), x.shape[2:], strict=True)
    ]
    y = _sampled(widened(x), places, mode.removeprefix("bi"), padding, at_centres)
    return gd.astype(gd.reshape(y, [batch, x.shape[1], *sizes]), x.dtype)


@converter("DeformConv")
def deformable_conv(
    node: Node,
    x: Output,
    kernel: Output,
    offsets: Output,
    bias: Output | None = None,
    mask: Output | None = None,
) -> Output:
    x, kernel = convolutions.operands(node, x, kernel)
    (batch, channels, *sizes), (made, taken, *window) = x.shape, kernel.shape
    axes, rank = windows.slides_of(node, sizes, window), len(sizes)
    groups, parts = node.attr("group"), node.attr("offset_group")
    counts = [each.count for each in axes]
    taps, area = math.prod(window), math.prod(counts)
    offsets = widened(shaped(offsets, [batch, parts * taps * rank, *counts]))
    moves = gd.unstack(gd.reshape(offsets, [batch * parts, taps, rank, area]), axis=2)
    places = []
    for move, regular, slide in zip(moves, windows.tap_grids(axes), axes, strict=True):
        pixels = gd.reshape(gd.broadcast_to(regular, [*window, *counts]), [taps, area])
        moved = gd.astype(pixels - slide.widths[0], move.dtype) + move
        places.append(gd.reshape(moved, [batch * parts, taps * area]))
    seen = _sampled(gd.reshape(widened(x), [batch * parts, channels // parts, *sizes]), places)
    if mask is not None:
        mask = widened(shaped(mask, [batch, parts * taps, *counts]))
        seen *= gd.reshape(mask, [batch * parts, 1, taps * area])
    weights = gd.reshape(widened(kernel), [groups, made // groups, taken * taps])
    y = weights @ gd.reshape(seen, [batch, groups, taken * taps, area])
    y = convolutions.biased(gd.reshape(y, [batch, made, *counts]), bias)
    return gd.astype(y, x.dtype)


@converter("RoiAlign")
def roi_align(node: Node, x: Output, boxes: Output, images: Output) -> Output:
    is_max, ratio = node.choice("mode", "avg", "max") == "max", node.attr("sampling_ratio")
    transform = node.choice("coordinate_transformation_mode", "output_half_pixel", "half_pixel")
    bins = node.attr("output_height"), node.attr("output_width")
    pixels = gd.moveaxis(widened(ranked(x, 4)), 1, -1)
    boxes = widened(shaped(boxes, [None, 4])) * node.attr("spatial_scale")
    images = shaped(images, [boxes.shape[0]])[:, None, None, None, None]
    corners = gd.flip(boxes - 0.5 * (transform == "half_pixel"), axis=1)  # so that y comes first
    starts, lengths = corners[:, 2:], corners[:, :2] - corners[:, 2:]
    lengths = lengths if transform == "half_pixel" else gd.maximum(lengths, 1)
    steps = lengths / gd.constant(bins, boxes.dtype)
    # How many samples a bin has on each axis, which may differ from box to box.
    samples = gd.full_like(steps, ratio) if ratio > 0 else gd.ceil(steps)
    samples = gd.maximum(gd.stop_gradient(samples), 0)
    most = gd.astype(gd.max(gd.pad(samples, [(0, 1), (0, 0)]), axis=0), gd.int64)

    def around(axis: int, index: Output) -> tuple[Output, Output]:
        """The pixels and weights of one sample in each bin, as `[boxes, bins, 2]`."""
        start, step, parts = (each[:, axis, None] for each in (starts, steps, samples))
        inside = (gd.astype(index, step.dtype) + 0.5) * step / gd.maximum(parts, 1)
        places = start + gd.arange(bins[axis], dtype=step.dtype) * step + inside
        size = pixels.shape[axis + 1]
        taps, weights = _linear_taps(gd.clip(places, 0, size - 1))
        weights = gd.where(((places >= -1) & (places <= size))[..., None], weights, 0)
        return gd.clip(gd.astype(taps, gd.int64), 0, size - 1), weights

    def add_sample(turn: Output, pooled: Output) -> Output:
        index = gd.stack([turn // most[1], turn % most[1]])
        (rows, down), (columns, across) = around(0, index[0]), around(1, index[1])
        values = gathered(pixels, [images, rows[:, :, None, :, None], columns[:, None, :, None]])
        values *= (down[:, :, None, :, None] * across[:, None, :, None])[..., None]
        if is_max:
            best = gd.max(values, axis=(3, 4))
            new = gd.where(turn == 0, best, gd.maximum(pooled, best))
        else:
            new = pooled + gd.sum(values, axis=(3, 4))
        has_sample = gd.all(gd.astype(index, samples.dtype) < samples, axis=1)
        return gd.where(has_sample[:, None, None, None], new, pooled)

    y = gd.zeros([boxes.shape[0], *bins, pixels.shape[-1]], dtype=pixels.dtype)
    if ratio > 0:  # only a loop with a known count has a gradient
        turns = gd.arange(count(node, ratio**2), dtype=gd.int64)
        y, _ = gd.scan(lambda y, turn: (add_sample(turn, y), ()), y, turns)
    else:
        _, y = gd.while_loop(
            lambda turn, _: turn < most[0] * most[1],
            lambda turn, y: (turn + 1, add_sample(turn, y)),
            [gd.constant(0, gd.int64), y],
        )
    if not is_max:
        y /= gd.maximum(gd.prod(samples, axis=1), 1)[:, None, None, None]
    return gd.astype(gd.moveaxis(y, -1, 1), x.dtype)


@converter("AffineGrid")
def affine_grid(node: Node, theta: Output, size: Output) -> Output:
    """ONNX's own function for this op fails on a batch or an axis of 1."""
    batch, _, *spatial = node.sizes(size)
    aligns_corners, rank = node.choice("align_corners", 0, 1), len(spatial)
    wide = widened(shaped(theta, [batch, rank, rank + 1]))
    columns = gd.unstack(gd.reshape(wide, [batch, *[1] * rank, rank, rank + 1]), axis=-1)
    grid = columns[-1]
    for axis, n in enumerate(spatial):
        doubled = 2 * gd.arange(n, dtype=wide.dtype)
        places = doubled / gd.max_size(n - 1, 1) if aligns_corners else (doubled + 1) / n
        grid = grid + columns[rank - 1 - axis] * along(places - 1, axis, rank + 1)
    return gd.astype(grid, theta.dtype)
