"""Freezable, by which an op that reads a session's state says what it becomes in a frozen graph."""

from collections.abc import Callable, Sequence
from typing import Any

import attrs

from graphdsl.host.context import RunContext
from graphdsl.ir.nodes import Output
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.types.dtypes import Array


@attrs.frozen
class Freezing:
    """What an op is given while it freezes itself."""

    run: RunContext
    constant: Callable[[str, Callable[[], Array]], Output]
    """Gives the constant with some key. The function that reads its value is called only once."""


class Freezable(Op, family=True):
    """An op that `Session.freeze` replaces with ordinary ops, which hold its state as constants."""

    def frozen(self, freezing: Freezing, /, *args: Any, **kwargs: Any) -> Sequence[Output | None]:
        """Builds the outputs in the current scope, from the frozen tensors for each input.

        None stands for an output that a frozen graph cannot give. It may raise ValueFault.
        """
        raise NotImplementedError
