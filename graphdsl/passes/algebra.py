"""The rules of `simplify`: those that never change a value, and those that may change a float."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes

from graphdsl.array import arithmetic, logic
from graphdsl.array.builders import build
from graphdsl.array.casts import Cast
from graphdsl.array.creation import zeros_like
from graphdsl.array.exponential import exp, log
from graphdsl.array.joins import Concat
from graphdsl.array.reshapes import (
    BroadcastTo,
    ExpandDims,
    MatrixTranspose,
    Reshape,
    Squeeze,
    Transpose,
)
from graphdsl.array.slicing import Slice
from graphdsl.array.sources import identity
from graphdsl.ir.nodes import Output
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.dtypes import COMPLEX, FLOAT, INEXACT, DType
from graphdsl.passes.rule import Rule


def _is_float(x: Output) -> bool:
    return x.dtype in FLOAT


def _is_exact(x: Output) -> bool:
    return x.dtype not in INEXACT


def _is_real(x: Output) -> bool:
    return x.dtype not in COMPLEX


def _no_op(name: str, pattern: Callable[..., Output], where: Any = None, **more: bool) -> Rule:
    """The rule that `pattern` does nothing to its one tensor."""
    return Rule(pattern, lambda x, **_: x, where, name=name, **more)


def _order(x: Output, axes: Sequence[int] | None) -> list[int]:
    rank = len(x.shape)
    return list(range(rank))[::-1] if axes is None else [axis % rank for axis in axes]


def _swapped(order: list[int]) -> list[int]:
    return [*order[:-2], order[-1], order[-2]]


def _transposed(x: Output, first: Sequence[int] | None, second: Sequence[int] | None) -> Output:
    inner = _order(x, first)
    return build(Transpose, x, [inner[axis] for axis in _order(x, second)])


def _last_two(x: Output) -> list[int]:
    return _swapped(list(range(len(x.shape))))


def _holds_all(wide: DType, narrow: DType) -> bool:
    """Whether each value of `narrow` is one of `wide`."""
    if narrow is dtypes.bool_ or wide is dtypes.bool_:
        return narrow is dtypes.bool_
    if narrow in INEXACT:
        return dtypes.promote(narrow, wide) is wide
    low, high = dtypes.limits(narrow)
    if wide in INEXACT:
        return bool(max(-low, high) <= 2 ** (ml_dtypes.finfo(wide.dtype).nmant + 1))
    return bool(dtypes.limits(wide)[0] <= low and high <= dtypes.limits(wide)[1])


def _loses_nothing(x: Output, *, between: DType, last: DType) -> bool:
    # Out of range, an integer wraps around and a float stops at the end, so their casts differ.
    is_alike = (x.dtype in INEXACT) == (between in INEXACT) or last in INEXACT or last is x.dtype
    return _holds_all(between, x.dtype) and is_alike


def _is_whole(x: Output, *, key: Any) -> bool:
    """Whether a slice takes every element in order: it keeps the shape, and steps forwards."""
    is_forwards = all(
        each is ... or (isinstance(each, slice) and (each.step is None or (each.step > 0) is True))
        for each in key
    )
    return is_forwards and build(Slice, x, key).shape == x.shape


def _reshape(x: Output, shape: Any) -> Output:
    return build(Reshape, x, shape)


def _expand(x: Output, axis: Any) -> Output:
    return build(ExpandDims, x, axis)


def _squeeze(x: Output, axis: Any) -> Output:
    return build(Squeeze, x, axis)


def _in_a_row(first: Callable[..., Output], second: Callable[..., Output]) -> Rule:
    def pattern(x: Output, *, inner: Any, outer: Any) -> Output:
        return second(first(x, inner), outer)

    def replacement(x: Output, **given: Any) -> Output:
        shape = pattern(x, **given).shape
        is_usable = second is _reshape and _reshape(x, given["outer"]).shape == shape
        return _reshape(x, given["outer"] if is_usable else shape)

    return Rule(pattern, replacement, name=f"{first.__name__[1:]} and {second.__name__[1:]}")


_IDENTITIES = (
    _no_op("identity", lambda x: identity(x)),
    _no_op("+x", lambda x: +x),
    _no_op("x * 1", lambda x: x * 1, _is_real),  # a complex 1 makes NaN of an infinity
    _no_op("x / 1", lambda x: x / 1, _is_float),
    _no_op("x - 0", lambda x: x - 0),
    _no_op("x + 0 on integers", lambda x: x + 0, _is_exact),
    _no_op("x + -0.0", lambda x: x + -0.0, _is_float),
    _no_op("--x", lambda x: operator.neg(-x)),
    _no_op("not not x", lambda x: logic.logical_not(logic.logical_not(x))),
    _no_op("~~x", lambda x: logic.bitwise_invert(logic.bitwise_invert(x))),
    _no_op("concat of one", lambda x, *, axis: build(Concat, [x], axis)),
    _no_op(
        "broadcast to its shape",
        lambda x, *, shape: build(BroadcastTo, x, shape),
        lambda x, *, shape: x.shape == tuple(shape),
    ),
    _no_op("whole slice", lambda x, *, key: build(Slice, x, key), _is_whole),
)
_TRANSPOSES = (
    _no_op(
        "transpose in order",
        lambda x, *, axes: build(Transpose, x, axes),
        lambda x, *, axes: _order(x, axes) == list(range(len(x.shape))),
    ),
    _no_op("x.mT.mT", lambda x: build(MatrixTranspose, build(MatrixTranspose, x))),
    Rule(
        lambda x, *, first, second: build(Transpose, build(Transpose, x, first), second),
        _transposed,
        name="two transposes",
    ),
    Rule(
        lambda x, *, axes: build(MatrixTranspose, build(Transpose, x, axes)),
        lambda x, *, axes: _transposed(x, axes, _last_two(x)),
        name="transpose and mT",
    ),
    Rule(
        lambda x, *, axes: build(Transpose, build(MatrixTranspose, x), axes),
        lambda x, *, axes: _transposed(x, _last_two(x), axes),
        name="mT and transpose",
    ),
)
_CASTS = (
    _no_op(
        "cast to its dtype",
        lambda x, *, dtype: build(Cast, x, dtype),
        lambda x, *, dtype: x.dtype is dtype,
    ),
    Rule(
        lambda x, *, between, last: build(Cast, build(Cast, x, between), last),
        lambda x, *, between, last: build(Cast, x, last),
        _loses_nothing,
        name="two casts",
    ),
)
_RESHAPES = (
    _no_op(
        "reshape to its shape",
        lambda x, *, shape: _reshape(x, shape),
        lambda x, *, shape: _reshape(x, shape).shape == x.shape,
    ),
    *(
        _in_a_row(a, b)
        for a in (_reshape, _expand, _squeeze)
        for b in (_reshape, _expand, _squeeze)
    ),
)

EXACT = (*_IDENTITIES, *_TRANSPOSES, *_CASTS, *_RESHAPES)
"""Rules that change no value, not even the sign of a zero."""

_nearly_no_op = functools.partial(_no_op, approximate=True)

FAST_MATH = (
    _nearly_no_op("x + 0", lambda x: x + 0, _is_float),
    Rule(lambda x: x * 0, lambda x: zeros_like(x), approximate=True, name="x * 0"),
    Rule(lambda x: x - x, lambda x: zeros_like(x), approximate=True, name="x - x"),
    Rule(lambda x: 0 - x, lambda x: arithmetic.negative(x), approximate=True, name="0 - x"),
    _nearly_no_op("log(exp(x))", lambda x: log(exp(x)), _is_real),  # a complex angle wraps around
)
"""Rules that hold for finite floats, but for rounding and the sign of a zero."""
