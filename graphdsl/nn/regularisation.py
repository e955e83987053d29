"""Dropout."""

from graphdsl.array.asserting import setting
from graphdsl.array.calling import common
from graphdsl.array.casting import astype
from graphdsl.array.logic import Where, where
from graphdsl.array.promotion import widened
from graphdsl.array.sources import in_steps
from graphdsl.control.randomness import drawn_shape, uniform
from graphdsl.ir.dtypes import FLOAT, at_least_32_bits
from graphdsl.ir.nodes import Operand, Output
from graphdsl.ir.scope import scope_for
from graphdsl.ir.sites import refusal


@in_steps
def dropout(x: Operand, rate: Operand) -> Output:
    """Zeroes each element with probability `rate`, and scales the rest up to keep the mean.

    `rate` may be a tensor, so that feeding 0 turns it off.
    """
    with scope_for([x, rate]):
        (x,) = common(Where, x)
        if x.dtype not in FLOAT:
            raise refusal(f"x must be a float, but it is {x.type}", "dropout")
        share = setting(rate, at_least_32_bits(x.dtype), "dropout", "rate", 0, 1)
        kept = uniform(drawn_shape(list(x.shape), share)) >= share
        return astype(where(kept, widened(x) * (1 / (1 - share)), 0), x.dtype)
