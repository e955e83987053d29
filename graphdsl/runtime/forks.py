"""Refuses to use XLA in a forked process, where its threads are gone and a run would hang."""

import os
from collections.abc import Callable
from weakref import WeakKeyDictionary

from graphdsl.errors import FailedPreconditionError
from graphdsl.host.resources import Resources
from graphdsl.ir.locations import here

_process_of_xla: list[int] = []
_sessions: WeakKeyDictionary[Resources, bool] = WeakKeyDictionary()
"""For the resources of each session, whether it uses XLA."""


def refusal() -> FailedPreconditionError:
    reason = "this process was forked from one whose threads the session needs"
    hint = 'start it with multiprocessing.get_context("spawn")'
    return FailedPreconditionError(here(reason, hint=hint))


def note_use_of_xla() -> None:
    if not _process_of_xla:
        _process_of_xla.append(os.getpid())
    if _process_of_xla != [os.getpid()]:
        raise refusal()


def watch(resources: Resources, uses_xla: bool) -> Callable[[], bool]:
    """Has a session count as closed in a forked process. It returns a test for being in one."""
    _sessions[resources], own = uses_xla, os.getpid()
    return lambda: os.getpid() != own


def _close_sessions() -> None:
    for resources, uses_xla in list(_sessions.items()):
        if uses_xla or resources.threads:
            resources.closed.set()


os.register_at_fork(after_in_child=_close_sessions)
