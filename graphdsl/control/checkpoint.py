"""`checkpoint`, which has a gradient compute a function's inner values again, and not keep them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar, cast

from graphdsl.control import tracing
from graphdsl.control.function import Calling, split_arguments
from graphdsl.ir.eager import Eager
from graphdsl.ir.nodes import Output
from graphdsl.ir.scope import Scope

P = ParamSpec("P")
T = TypeVar("T")


class Checkpoint(Calling):
    """The results of the region `body`, whose inner values a gradient does not keep."""


class Recompute(Calling):
    """The results of the region `body`, which a compiler cannot merge with any work outside it.

    The gradient of a Checkpoint is one.
    """


def checkpoint(body: Callable[P, T]) -> Callable[P, T]:
    """A decorator that saves memory: a gradient keeps only what `body` is given, and runs it again.

    `body` may use outer tensors and variables, and gets the same random numbers the second time.
    It is traced at each call, as one Checkpoint op. In eager mode it is simply called.

    >>> layer = gd.checkpoint(lambda x: gd.sin(gd.sin(x)))
    >>> with gd.Graph() as graph:
    ...     x = gd.constant(0.0)
    ...     (slope,) = gd.gradients(layer(layer(x)), [x])
    >>> gd.Session(graph, "numpy").run(slope)
    array(1., dtype=float32)
    """
    tracing.check_function(body, "the body", Checkpoint.OP_NAME)

    @functools.wraps(body)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        return cast(T, call_as(Checkpoint, *split_arguments(body, args, kwargs)))

    return call


def call_as(
    op_class: type[Calling],
    scope: Scope,
    given: Sequence[Output],
    body: Callable[[Sequence[Output]], Any],
) -> Any:
    """What `body(given)` returns, as the results of one op that has the region to itself."""
    if isinstance(scope.env, Eager):
        with scope.unnamed:
            return tracing.lifted(scope, body(given))
    op = tracing.Named(scope, op_class)
    trace = op.trace("body", [("x", x.type) for x in given])
    trace.whole_call(body)
    outputs = op.add(op_class([*given, *trace.inputs(op.scope)], trace.region))
    return tracing.like(trace.returned, outputs)
