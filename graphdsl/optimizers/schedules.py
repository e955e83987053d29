"""Learning rates that change from step to step."""

import math
import numbers
from collections.abc import Callable
from typing import TypeAlias

from graphdsl.array.arithmetic import clip
from graphdsl.array.casts import astype
from graphdsl.array.logic import where
from graphdsl.array.sources import in_steps
from graphdsl.array.trigonometry import sin
from graphdsl.ir.locations import validation_error
from graphdsl.ir.nodes import Operand, Output
from graphdsl.ir.scope import scope_for
from graphdsl.ir.types.dtypes import float32, int64
from graphdsl.optimizers.settings import number

Schedule: TypeAlias = Callable[[Output], Operand]
"""Gives the learning rate from an int64 scalar: the number of steps taken so far."""

_NAME = "warmup_cosine"


def warmup_cosine(
    init_value: float,
    peak_value: float,
    warmup_steps: int,
    decay_steps: int,
    end_value: float = 0.0,
    exponent: float = 1.0,
) -> Callable[[Operand], Output]:
    """A schedule to give as a learning rate, as `optax.warmup_cosine_decay_schedule`.

    The rate goes in a line from `init_value` at step 0 to `peak_value` at `warmup_steps`. It then
    follows half a cosine, raised to `exponent`, to `end_value` at `decay_steps`, and stays there.
    So `decay_steps` includes the warmup. The schedule is a function from steps to float32 rates.

    >>> schedule = gd.optimizers.warmup_cosine(0.0, 1.0, warmup_steps=2, decay_steps=6)
    >>> with gd.Eager():
    ...     schedule(gd.arange(8)).as_tensor().round(2)
    array([0.  , 0.5 , 1.  , 0.85, 0.5 , 0.15, 0.  , 0.  ], dtype=float32)
    """
    start, peak = number(init_value, _NAME, "init_value"), number(peak_value, _NAME, "peak_value")
    end, power = number(end_value, _NAME, "end_value"), number(exponent, _NAME, "exponent")
    warmup, last = _count(warmup_steps, "warmup_steps"), _count(decay_steps, "decay_steps")
    if last <= warmup:
        reason = f"decay_steps includes the warmup, so it must be above {warmup}, not {last}"
        raise validation_error(reason, _NAME)

    @in_steps
    def schedule(step: Operand) -> Output:
        with scope_for([step]):
            count = clip(astype(step, int64), 0, last)
            risen = astype(count, float32) / float(max(warmup, 1))
            # This is (1 + cos) / 2, but that would lose its digits towards the end.
            root = sin(astype(last - count, float32) * (math.pi / 2 / (last - warmup)))
            left = root * root if power == 1 else (root * root) ** power
            rising, falling = start * (1 - risen) + peak * risen, end * (1 - left) + peak * left
            return where(count < warmup, rising, falling)

    return schedule


def _count(value: object, name: str) -> int:
    if not isinstance(value, numbers.Integral) or not 0 <= int(value) < 2**63:
        raise validation_error(f"{name} must be an integer from 0 up, not {value!r:.40}", _NAME)
    return int(value)
