"""Checks gradients against finite differences, in float64."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from graphdsl.array import reductions
from graphdsl.array.complex_numbers import real
from graphdsl.array.families import Elementwise
from graphdsl.array.logic import where
from graphdsl.array.sources import constant, placeholder
from graphdsl.autodiff.gradients import gradients
from graphdsl.errors import InvalidArgumentError
from graphdsl.ir.nodes import Output
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.dtypes import COMPLEX, INEXACT, Array, DType, Family
from graphdsl.runtime.session import Session
from graphdsl.testing.case import Case
from graphdsl.testing.draws import Drawer

NOT_THE_SLOPE = ("StopGradient", "Bitcast", "PyFunc", "DebugNumericSummary")
"""Our float ops whose gradient is, on purpose, zero or an error."""

_WIDE = dtypes.float64, dtypes.complex128
_STEP = 1e-6
_TOLERANCE = 1e-5
_LARGEST = 1e4  # past this, rounding swamps a difference


class Smooth(Drawer):
    """Draws float64 or complex128 wherever it may, at values with no ties, zeros or infinities."""

    def dtype(self, family: Family) -> DType:
        wide = [each for each in _WIDE if each in family]
        return self.choice(wide) if wide else super().dtype(family)

    def array(
        self,
        dtype: DType,
        shape: Sequence[int],
        within: tuple[int, int] | None = None,
        wide: bool = False,
    ) -> Array:
        if dtype not in INEXACT:
            return super().array(dtype, shape, within, wide)
        low, high = within or self.choice([(-2, 2), (0, 1), (1, 3)])
        rng = np.random.default_rng([self.integer(0, 2**16), len(self.values)])
        return _drawn(functools.partial(rng.uniform, low, high), dtype, shape)


def _drawn(draw: Callable[..., Any], dtype: DType, shape: Sequence[int]) -> Array:
    """An array of `dtype` in which each float, and each part of a complex number, is a draw."""
    real = draw(size=shape)
    return np.asarray(real + 1j * draw(size=shape) if dtype in COMPLEX else real, dtype.dtype)


def check_gradients(case: Case, order: int = 1, backend: Literal["jax", "numpy"] = "numpy") -> bool:
    """Asserts that the gradients for the float64 and complex128 feeds match finite differences.

    Draw the case with `smooth=True`. `order` is how many times to differentiate, and `backend` runs
    the gradients. The check adds ops to the case's graph.

    Returns True if some gradient was compared, and False if none could be, as at a kink or where
    the case has no such feed or fetch.
    """
    feeds, rng = dict(case.feeds), np.random.default_rng(0)
    xs = [x for x in feeds if x.dtype in _WIDE]
    ys = [y for y in case.fetches if y.dtype in _WIDE]
    if not xs or not ys or _mixes_nan(case):
        return False
    with case.graph, Session(case.graph, "numpy") as exact:
        for _ in range(order):
            loss = constant(0.0, dtypes.float64)
            for y, value in zip(ys, exact.run(ys, feeds), strict=True):
                # Elements outside an op's domain get no weight, and so must not spoil the others.
                weights = placeholder(y.dtype, None if y.rank is None else y.shape)
                feeds[weights] = _drawn(rng.normal, y.dtype, value.shape) * (abs(value) < _LARGEST)
                loss += reductions.sum(real(where(weights != 0, y, 0) * weights))
            ys = gradients(loss, xs)
        for x, gradient in zip(xs, ys, strict=True):
            assert gradient.type is x.type or x.rank is None, (
                f"the gradient of {x!r} is {gradient.type}"
            )
        with Session(case.graph, backend) as session:
            found = session.run(ys, feeds)
        verdicts = [_agrees(exact, loss, feeds, x, g, rng) for x, g in zip(xs, found, strict=True)]
    return any(verdicts)


def _mixes_nan(case: Case) -> bool:
    """Whether a NaN or an infinity meets an op that is not elementwise, and spoils gradients."""
    values = case.expected or {}
    spoilt = {
        x for x, value in values.items() if x.dtype in INEXACT and not np.isfinite(value).all()
    }
    mixing = (op for op in case.graph.operations if not op.is_a(Elementwise))
    return any(x in spoilt for op in mixing for x in op.inputs + op.outputs)


def _agrees(
    session: Session,
    loss: Output,
    feeds: dict[Output, Array],
    x: Output,
    gradient: Array,
    rng: np.random.Generator,
) -> bool:
    direction = _drawn(rng.normal, x.dtype, feeds[x].shape)
    try:
        far_back, back, here, ahead, far_ahead = (
            float(session.run(loss, {**feeds, x: feeds[x] + steps * _STEP * direction}))
            for steps in (-4, -1, 0, 1, 4)
        )
    except InvalidArgumentError:  # the step changed a size that data decides
        return False
    slope = (ahead - back) / (2 * _STEP)
    allowed = _TOLERANCE * (1 + abs(slope)) + 1e-9 * abs(here)
    bends = abs(ahead - 2 * here + back) / _STEP, abs((far_ahead - far_back) / (8 * _STEP) - slope)
    if not (bends[0] < 100 * allowed and bends[1] < allowed / 2):
        return False
    claimed = float(np.sum(gradient.conj() * direction).real)
    wrong = f"wrong gradient: along a line in {x.name} the slope is {slope}, not {claimed}"
    assert abs(claimed - slope) <= allowed + bends[0], wrong
    return True
