"""The block around a run that uses the session's resources, and may have to give items back."""

import contextlib
from collections.abc import Iterator

from graphdsl.host.context import RunContext
from graphdsl.host.undo import INTERRUPTIONS, UndoLog
from graphdsl.runtime.plan import Plan


def transaction(plan: Plan, run: RunContext) -> contextlib.AbstractContextManager[RunContext]:
    """Gives the context to run a plan with, which has its own undo log if the plan has host ops."""
    return _with_host_ops(plan, run) if plan.host_ops else contextlib.nullcontext(run)


@contextlib.contextmanager
def _with_host_ops(plan: Plan, outer: RunContext) -> Iterator[RunContext]:
    log = UndoLog(ignores_writes=outer.is_dry)
    run = RunContext(outer.deadline, outer.resources, log, True, outer.is_dry, outer.is_interrupted)
    try:
        with contextlib.ExitStack() as stack:
            for kind in plan.resources:
                stack.enter_context(run.resources[kind].during(plan, run))
            yield run
    except INTERRUPTIONS:
        log.roll_back()
        raise
    finally:
        if run.is_dry:
            log.roll_back()
