"""RunContext, which is passed to everything that takes part in one run, and its Deadline."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import attrs

from graphdsl.errors import CancelledError, DeadlineExceededError
from graphdsl.host.resources import Resources
from graphdsl.host.undo import UndoLog
from graphdsl.ir.locations import here

POLL_SECONDS = 0.02
_GRACE_SECONDS, _GRACE_ITEMS = 0.25, 64


@attrs.frozen
class Deadline:
    """When a run must stop: once its session is closed, or its timeout has passed."""

    is_closed: Callable[[], bool]
    timeout: float | None = None
    started: float = attrs.field(factory=time.monotonic)

    def check(self) -> None:
        if self.is_closed():
            raise CancelledError(here("the session was closed during this run"))
        if self.timeout is not None and time.monotonic() > self.started + self.timeout:
            raise DeadlineExceededError(here(f"the run took more than {self.timeout} seconds"))


@attrs.frozen(eq=False)
class RunContext:
    """One run's deadline, the session's resources, and the log of the items that it has taken.

    A run that stops early puts back the items that it has taken since its last write. Items that it
    took before that write stay taken. So that their results are not lost, a run that has such items
    goes on for a short grace period, or until it next waits for an item.
    """

    deadline: Deadline
    resources: Resources
    undo_log: UndoLog = attrs.field(factory=UndoLog)
    is_transaction: bool = False
    """Whether the run may take items, and so must not end before its programs have."""
    is_dry: bool = False
    """Whether the run must leave no trace: it enqueues and publishes nothing, and is undone."""
    is_interrupted: Callable[[], object] = lambda: False
    """Whether a Ctrl-C is being held back."""
    notes: dict[Hashable, Any] = attrs.field(factory=dict)
    """What one kernel leaves for a later one of the same run."""

    def check_now(self) -> None:
        """Raises if the run should stop."""
        if self.is_interrupted():
            raise CancelledError(here("the run was interrupted"))
        self.deadline.check()

    def check(self) -> None:
        """Raises if the run should stop. One that has used up items is given a little longer."""
        try:
            self.check_now()
        except (CancelledError, DeadlineExceededError):
            log = self.undo_log
            if not log.has_used_items:
                raise
            log.grace_ends = log.grace_ends or time.monotonic() + _GRACE_SECONDS
            if time.monotonic() > log.grace_ends:
                raise

    def without_timeout(self) -> RunContext:
        """A context for work that neither a timeout nor Ctrl-C may leave half done."""
        return RunContext(Deadline(self.deadline.is_closed), self.resources)

    def holding(self, key: Hashable) -> contextlib.AbstractContextManager[None]:
        """The session's lock of this name."""
        return alone(*self.resources.get(key, lambda: (threading.Condition(), set[object]())), self)

    def wait(self, condition: threading.Condition, is_ready: Callable[[], object]) -> None:
        """Waits for an item, with the condition's lock held."""
        self.check_now()
        while not is_ready():
            condition.wait(POLL_SECONDS)
            self.check_now()

    def wait_for_room(self, condition: threading.Condition, room: Callable[[], int]) -> None:
        """Waits to put an item. A run that is stopping may overfill the queue a little."""
        while room() < 1:
            self.check()
            if self.undo_log.grace_ends and room() > -_GRACE_ITEMS:
                return
            condition.wait(POLL_SECONDS)


@contextlib.contextmanager
def alone(condition: threading.Condition, users: set[object], run: RunContext) -> Iterator[None]:
    """A lock whose wait can be cancelled."""
    me = object()
    try:
        with condition:
            run.wait(condition, lambda: not users)
            users.add(me)
        yield
    finally:
        users.discard(me)
        with condition:
            condition.notify()
