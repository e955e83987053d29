"""Dropout."""

from graphdsl.array.assertions import setting
from graphdsl.array.builders import common
from graphdsl.array.casts import astype
from graphdsl.array.logic import Where, where
from graphdsl.array.promotion import widened
from graphdsl.array.sources import in_steps
from graphdsl.ir.locations import validation_error
from graphdsl.ir.nodes import Operand, Output
from graphdsl.ir.scope import scope_for
from graphdsl.ir.types.dtypes import FLOAT, at_least_32_bits
from graphdsl.random.distributions import drawn_shape, uniform


@in_steps
def dropout(x: Operand, rate: Operand) -> Output:
    """Zeroes each float in `x` with probability `rate`, and divides the others by `1 - rate`.

    Each run makes a new choice. `rate` must be at least 0 and below 1. There is no training flag:
    make `rate` a tensor, and feed 0 to turn dropout off. It does not work in eager mode.

    >>> with gd.Graph() as graph:
    ...     y = gd.nn.dropout(gd.ones(100), 0.75)
    >>> np.unique(gd.Session(graph, "numpy", seed=0).run(y))
    array([0., 4.], dtype=float32)
    """
    with scope_for([x, rate]):
        (x,) = common(Where, x)
        if x.dtype not in FLOAT:
            raise validation_error(
                f"x must be a float, but it is {x.type}", "dropout", also=(TypeError,)
            )
        share = setting(rate, at_least_32_bits(x.dtype), "dropout", "rate", 0, 1)
        kept = uniform(drawn_shape(list(x.shape), share)) >= share
        return astype(where(kept, widened(x) * (1 / (1 - share)), 0), x.dtype)
