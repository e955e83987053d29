"""Resize. Places are worked out in integers, so that no rounding moves a pixel."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from graphdsl import _namespace as gd
from graphdsl.formats.importer.common import along, checked, is_float, shaped, widened
from graphdsl.formats.importer.node import GIVE_SHAPES, Node
from graphdsl.formats.onnx.converters.conventions import axis_in, converter, rank_of
from graphdsl.formats.onnx.upgrades import UPGRADED
from graphdsl.ir.nodes import Output
from graphdsl.ir.types.sizes.dims import Size

_CROP = "tf_crop_and_resize"
_TRANSFORMS = ("half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners", _CROP)
_ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
_LARGEST_TERM = 4096  # of the fraction that a scale such as 0.6 is taken to mean


class _Stretch(NamedTuple):
    """An axis that goes from the size `old` to the size `new`, at a scale of `top / bottom`."""

    axis: int
    old: Size
    new: Size
    top: Size
    bottom: Size


class _Places(NamedTuple):
    """Where each new pixel lies among the old: at `whole + rest / unit`."""

    whole: Output
    rest: Output
    unit: Size


@converter("Resize")
def resize(
    node: Node,
    x: Output,
    roi: Output | None = None,
    scales: Output | None = None,
    sizes: Output | None = None,
) -> Output:
    transform = node.choice(
        "coordinate_transformation_mode",
        *_TRANSFORMS,
        *["tf_half_pixel_for_nn"] * (node.opset < 13),
        *["half_pixel_symmetric"] * (node.opset >= 19),
    )
    mode = node.choice("mode", "nearest", "linear", "cubic")
    rounding, a = node.choice("nearest_mode", *_ROUNDINGS), node.attr("cubic_coeff_a")
    switches = [bool(node.choice(name, 0, 1)) for name in ("antialias", "exclude_outside")]
    fill = node.attr("extrapolation_value")
    if transform == _CROP and (roi is None or sizes is None):
        node.refuse(f"{_CROP} is supported only with a roi and sizes")
    x, stretches = _stretches(node, x, scales, sizes)
    is_old = node.attr(UPGRADED, False)
    if is_old and mode == "nearest" and any(each.top < each.bottom for each in stretches):
        node.refuse("before opset 11, ONNX does not say which pixels are nearest in a smaller size")
    y, outside = x if mode == "nearest" else _as_floats(node, x), []
    for index, each in enumerate(stretches):
        if transform == _CROP and roi is not None:
            ends = widened(shaped(roi, [2 * len(stretches)]))
            places, is_outside = _cropped(each, ends[index], ends[index + len(stretches)])
            outside.append(along(is_outside, each.axis, len(x.shape)))
        elif each.top == each.bottom:
            continue
        else:
            places = _places(each, transform)
        if mode == "nearest":
            y = _nearest(y, each, places, rounding)
        else:
            y = _blended(y, each, places, a if mode == "cubic" else None, *switches)
    for is_outside in outside:
        y = gd.where(is_outside, gd.astype(gd.constant(fill), y.dtype), y)
    return y if y.dtype == x.dtype else gd.astype(y, x.dtype)


def _stretches(
    node: Node, x: Output, scales: Output | None, sizes: Output | None
) -> tuple[Output, list[_Stretch]]:
    rank = rank_of(node, x)
    axes = [axis_in(node, axis, rank) for axis in node.attr("axes", None) or range(rank)]
    if len(set(axes)) < len(axes):
        node.refuse(f"its axes {axes} repeat")
    policy = node.choice("keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
    scales, sizes = (None if each is None or each.size == 0 else each for each in (scales, sizes))
    if scales is not None and sizes is None:
        return _by_scales(node, x, axes, node.constant(scales).tolist())
    if sizes is None or scales is not None:
        node.refuse("it must have either scales or sizes")
    olds, news = [x.shape[axis] for axis in axes], node.sizes(shaped(sizes, [len(axes)]))
    rows = list(zip(axes, olds, news, strict=True))
    if policy == "stretch":
        return x, [_Stretch(axis, old, new, new, old) for axis, old, new in rows]
    # The scales are compared over one denominator.
    tops = [new * math.prod(olds[:at] + olds[at + 1 :]) for at, new in enumerate(news)]
    top = (gd.min_size if policy == "not_larger" else gd.max_size)(tops[0], *tops)
    bottom = gd.max_size(math.prod(olds), 1)
    return x, [
        _Stretch(axis, old, (2 * top * old + bottom) // (2 * bottom), top, bottom)
        for axis, old, _ in rows
    ]


def _by_scales(
    node: Node, x: Output, axes: Sequence[int], scales: Sequence[float]
) -> tuple[Output, list[_Stretch]]:
    """Runtimes multiply a size by its scale in 32 or in 64 bits, and the two have to agree."""
    if len(scales) != len(axes) or not all(2**-16 <= scale <= 2**16 for scale in scales):
        node.refuse(f"it needs {len(axes)} scales from 2**-16 to 2**16, not {scales!s:.60}")
    stretches = []
    for axis, scale in zip(axes, scales, strict=True):
        old, exact = x.shape[axis], Fraction(scale)
        meant = exact.limit_denominator(_LARGEST_TERM)
        is_simple = np.float32(meant) == np.float32(scale)
        top, bottom = (meant if is_simple else exact).as_integer_ratio()
        new = old * top // bottom
        if meant == exact:
            is_sure = True
        elif isinstance(old, int):
            new = math.floor(old * exact)
            is_sure = new == int(np.float32(old) * np.float32(scale))
        else:
            # A scale just above its fraction gives the same sizes, until the excess adds up.
            is_sure = is_simple and exact > meant
            message = f"at this size, rounding decides what the scale {scale:.9g} gives"
            x = checked(x, old * top < 2**23, message)
        if not is_sure:
            hint = "give it sizes in place of scales" if isinstance(old, int) else GIVE_SHAPES
            node.refuse(f"rounding decides what size {old} * {scale:.9g} is", hint)
        stretches.append(_Stretch(axis, old, new, top, bottom))
    return x, stretches


def _places(stretch: _Stretch, transform: str) -> _Places:
    _, old, new, top, bottom = stretch
    # Pixel i lies at (i * step + start) / unit.
    step, start, unit = 2 * bottom, bottom - top, 2 * top
    if transform == "asymmetric":
        start = 0
    elif transform == "align_corners":
        step, start, unit = old - 1, 0, new - 1
    elif transform == "pytorch_half_pixel":
        start *= gd.min_size(new - 1, 1)
    elif transform == "half_pixel_symmetric":
        start += old * top - new * bottom
    elif transform == "tf_half_pixel_for_nn":  # an axis that keeps its size does not move
        start = bottom * gd.min_size(abs(top - bottom), 1)
    counts, unit = gd.arange(new, dtype=gd.int64) * step + start, gd.max_size(unit, 1)
    whole = counts // unit
    return _Places(whole, counts - whole * unit, unit)


def _cropped(stretch: _Stretch, start: Output, end: Output) -> tuple[_Places, Output]:
    """The places from one share of the axis to another, and whether each lies outside it."""
    last, gaps = stretch.old - 1, stretch.new - 1
    steps = gd.arange(stretch.new, dtype=start.dtype) * (end - start) * last
    spread = start * last + steps / gd.max_size(gaps, 1)
    places = gd.where(gaps > 0, spread, (start + end) * 0.5 * last)
    whole = gd.floor(places)
    return _Places(gd.astype(whole, gd.int64), places - whole, 1), (places < 0) | (places > last)


def _nearest(x: Output, stretch: _Stretch, places: _Places, rounding: str) -> Output:
    whole, rest, unit = places
    if rounding != "floor":
        limit = 0 if rounding == "ceil" else unit
        is_next = 2 * rest >= limit if rounding == "round_prefer_ceil" else 2 * rest > limit
        whole = gd.where(is_next, whole + 1, whole)
    return gd.take(x, whole, axis=stretch.axis, mode="clip")


def _as_floats(node: Node, x: Output) -> Output:
    if not is_float(x):
        node.refuse(f"ONNX does not say how a blend of {x.dtype} pixels is rounded")
    return widened(x)


def _blended(
    x: Output,
    stretch: _Stretch,
    places: _Places,
    a: float | None = None,
    antialias: bool = False,
    exclude_outside: bool = False,
) -> Output:
    """Weighs the pixels around each place: linearly, or by the cubic with the coefficient `a`."""
    axis, top = stretch.axis, gd.max_size(stretch.top, 1)
    # Against aliasing, the filter grows by as much as the axis shrinks.
    grown = gd.max_size(stretch.bottom, top) if antialias else top
    radius: Size = 1 if a is None else 2
    radius = radius if grown == top else (radius * grown + top - 1) // top
    offsets = gd.arange(2 * radius, dtype=gd.int64) + (1 - radius)
    taps, shares = places.whole[:, None] + offsets, gd.astype(places.rest, x.dtype) / places.unit
    distances = gd.abs(gd.astype(offsets, x.dtype) - shares[:, None])
    weights = pixel_weights(distances if grown == top else distances * top / grown, a)
    if exclude_outside:
        weights = gd.where((taps >= 0) & (taps < stretch.old), weights, 0)
    if exclude_outside or antialias:
        total = gd.sum(weights, axis=1, keepdims=True)
        weights /= gd.where(total == 0, 1, total)
    weights = gd.reshape(weights, [*weights.shape, *[1] * (len(x.shape) - axis - 1)])
    return gd.sum(gd.take(x, taps, axis=axis, mode="clip") * weights, axis=axis + 1)


def pixel_weights(distances: Output, a: float | None) -> Output:
    """How much pixels at these distances count: linearly, or by Keys's cubic for `a`."""
    if a is None:
        return gd.where(distances <= 1, 1 - distances, 0)
    near = ((a + 2) * distances - (a + 3)) * distances * distances + 1
    far = a * (distances - 1) * gd.square(distances - 2)
    return gd.where(distances < 1, near, gd.where(distances < 2, far, 0))
