"""Runs a plan that uses the session's queues, iterators or debug URLs."""

import contextlib
from collections.abc import Sequence
from typing import Any

from graphdsl.host.context import Cancellation
from graphdsl.host.resources import INTERRUPTIONS, HostRun, Resources
from graphdsl.ir.graph import Graph
from graphdsl.runtime.backend import Program
from graphdsl.runtime.plan import Plan
from graphdsl.taps.taps import DebugOp


def new_publisher(graph: Graph, device: str, limit: int, trusts_files: bool) -> object:
    from graphdsl.tfdbg.publisher import Publisher  # it needs an extra

    return Publisher(graph, device, limit, trusts_files)


def hosted(plan: Plan, program: Program, resources: Resources, is_trial: bool = False) -> Program:
    """A trial puts back the items that it takes, and enqueues and publishes nothing."""
    if not plan.hosted:
        return program
    opened: Any = contextlib.nullcontext
    debug_ops = [op for op in plan.hosted if op.is_a(DebugOp)]
    if debug_ops and not is_trial:
        opened = resources.publisher().opener(debug_ops, plan.feeds, plan.fetches)

    def execute(values: Sequence[Any], cancellation: Cancellation) -> Sequence[Any]:
        run = HostRun(cancellation, resources, is_trial)
        try:
            with opened(run):
                return program(values, run)
        except INTERRUPTIONS:
            run.undo()
            raise
        finally:
            if is_trial:
                run.undo()

    return execute
