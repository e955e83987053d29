"""The rewrite rules that come with graphdsl. Each name is a tuple of rules for `gd.rewrite`."""

from graphdsl._util.exports import declare_exports
from graphdsl.passes.algebra import EXACT as EXACT, FAST_MATH as FAST_MATH
from graphdsl.passes.fusions import (
    ATTENTION as ATTENTION,
    FUSIONS as FUSIONS,
    GELU as GELU,
    LAYER_NORM as LAYER_NORM,
    SOFTMAX as SOFTMAX,
)

declare_exports(globals())
