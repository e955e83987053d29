"""Dropout."""

import numbers

from graphdsl.array.calling import common
from graphdsl.array.casting import astype
from graphdsl.array.logic import Where, where
from graphdsl.array.sources import in_steps
from graphdsl.control.randomness import uniform
from graphdsl.ir.nodes import Operand, Output
from graphdsl.ir.scope import scope_for
from graphdsl.ir.sites import refusal


@in_steps
def dropout(x: Operand, rate: Operand) -> Output:
    """Zeroes each element with probability `rate`, and scales the rest up to keep the mean.

    `rate` may be a tensor, so that feeding 0 turns it off.
    """
    if isinstance(rate, numbers.Real) and not 0 <= float(rate) < 1:
        raise refusal(f"the rate must be from 0 up to but without 1, not {rate}", "dropout")
    with scope_for([x, rate]):
        (x,) = common(Where, x)
        kept = uniform(list(x.shape)) >= astype(rate, "float32")
        return where(kept, x * (1 / (1 - astype(rate, x.dtype))), 0)
