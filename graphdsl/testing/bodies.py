"""Random contents for branches, loops and functions."""

from collections.abc import Callable

from graphdsl.array import arithmetic, reductions
from graphdsl.array.logic import where
from graphdsl.array.permutations import flip, roll
from graphdsl.array.sizes import ensure_shape
from graphdsl.control.cond import cond
from graphdsl.control.function import function
from graphdsl.control.scan import scan
from graphdsl.ir.nodes import Output
from graphdsl.ir.opdef.samples import Gen
from graphdsl.ir.scope import current_scope
from graphdsl.ir.types.dtypes import FLOAT

_MOST_DEPTH = 3


def changed(g: Gen, x: Output, *others: Output) -> Output:
    """A tensor like `x`. No step rounds, so that a loop cannot magnify a backend's error."""
    other = g.choice([*others, x])

    def again(y: Output) -> Output:
        return changed(g, y, x, *others)

    steps: list[Callable[[], Output]] = [
        lambda: -x,
        lambda: flip(x),
        lambda: ensure_shape(roll(x, 1), x.shape),
        lambda: arithmetic.maximum(x, flip(other)),
        lambda: where(other > 0, x, -other),
        lambda: x * 0.5 if x.dtype in FLOAT else x * other + 1,
    ]
    if current_scope().env.depth < _MOST_DEPTH:
        steps += [
            lambda: cond(reductions.any(other > 1), lambda: again(x), lambda: again(other)),
            lambda: scan(lambda carry, _: (again(carry), None), x, length=g.integer(0, 2))[0],
            lambda: function(again)(x),
        ]
    return g.choice(steps)()
