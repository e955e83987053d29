"""Looks inside a session's runs."""

from graphdsl._util.exports import declare_exports
from graphdsl.debug import lowering  # noqa: F401  (it registers the ops' rules)
from graphdsl.debug.comparison import (
    Difference as Difference,
    compare as compare,
    first_difference as first_difference,
)
from graphdsl.debug.dumps import DumpedTensor as DumpedTensor, read_dump as read_dump
from graphdsl.debug.non_finite import first_non_finite as first_non_finite
from graphdsl.debug.tfdbg.values import OpaqueTensor as OpaqueTensor
from graphdsl.debug.watches import watch as watch

declare_exports(globals())
