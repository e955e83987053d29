"""Runs a plan that uses the session's queues, iterators or debug URLs."""

import contextlib
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from graphdsl.errors import (
    CancelledError,
    DeadlineExceededError,
    FailedPreconditionError,
    ResourceExhaustedError,
    UnavailableError,
)
from graphdsl.ir.cancellation import Cancellation
from graphdsl.ir.graph import Graph
from graphdsl.ir.resources import HostRun, Resources
from graphdsl.runtime.backend import Program
from graphdsl.runtime.plan import Plan

if TYPE_CHECKING:
    from graphdsl.tfdbg.publishing import Publisher

_STOPS = (CancelledError, DeadlineExceededError, KeyboardInterrupt)
_UNPUBLISHED = (FailedPreconditionError, ResourceExhaustedError, UnavailableError)


def lazy_publisher(
    graph: Graph, device: str, limit: int, trusts_files: bool
) -> Callable[[], "Publisher"]:
    """Most sessions never need one, or the packages behind it."""
    made: list[Publisher] = []
    lock = threading.Lock()

    def publisher() -> "Publisher":
        from graphdsl.tfdbg.publishing import Publisher

        with lock:
            made[:] = made or [Publisher(graph, device, limit, trusts_files)]
        return made[0]

    return publisher


def hosted(plan: Plan, program: Program, resources: Resources, is_trial: bool = False) -> Program:
    """A trial puts back the items that it takes, and enqueues and publishes nothing."""
    if not plan.uses_resources:
        return program
    opened: Callable[[HostRun], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    undone: tuple[type[BaseException], ...] = _STOPS
    if plan.debug_ops and not is_trial:
        opened = resources.publisher().publication(plan.debug_ops, plan.feeds, plan.fetches).opened
        undone += _UNPUBLISHED

    def execute(values: Sequence[Any], cancellation: Cancellation) -> Sequence[Any]:
        run = HostRun(cancellation, resources, is_trial)
        try:
            with opened(run):
                return program(values, run)
        except undone:
            run.undo()
            raise
        finally:
            if is_trial:
                run.undo()

    return execute
