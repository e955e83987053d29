"""RunContext, which is passed to everything that takes part in one run, and its Deadline."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

import attrs

from graphdsl.errors import CancelledError, DeadlineExceededError
from graphdsl.host.ledger import Ledger
from graphdsl.host.resources import Resources
from graphdsl.host.signals import DeferredSignals
from graphdsl.host.waits import POLL_SECONDS, NotReady, Wait
from graphdsl.ir.locations import here
from graphdsl.ir.nodes import Operation

T = TypeVar("T")

PATIENCE = 0.002
"""The seconds that a step waits where it is, since undoing it and starting again has a cost."""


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


class Stopwatch(Protocol):
    """Does and times the work of a run that is being profiled."""

    def on_host(self, operation: Operation, work: Callable[[], Sequence[Any]]) -> Sequence[Any]: ...
    def on_device(self, executable: Any, work: Callable[[], Sequence[Any]]) -> Sequence[Any]: ...


@attrs.frozen(eq=False)
class RunContext:
    """One run's deadline, the session's resources, and the ledger of a run that may wait."""

    deadline: Deadline
    resources: Resources
    ledger: Ledger | None = None
    is_dry: bool = False
    """Whether the run must leave no trace: it enqueues and publishes nothing, and is undone."""
    is_interrupted: Callable[[], object] = lambda: False
    """Whether a Ctrl-C is being held back."""
    notes: dict[Hashable, Any] = attrs.field(factory=dict)
    """What one kernel leaves for a later one of the same run."""
    is_asynchronous: bool = False
    """Whether the run may return before its programs have ended."""
    stopwatch: Stopwatch | None = None

    def check_now(self) -> None:
        """Raises if the run should stop."""
        if self.is_interrupted():
            raise CancelledError(here("the run was interrupted"))
        self.deadline.check()

    def check(self, site: Hashable = None) -> None:
        """Raises if the run should stop, unless it has to finish a step. `site` is where it is."""
        deadline = self.deadline
        if not self.is_interrupted() and deadline.timeout is None and not deadline.is_closed():
            return  # the usual case, which a loop meets in each turn
        try:
            self.check_now()
        except (CancelledError, DeadlineExceededError):
            if not (self.ledger and self.ledger.goes_on(site)):
                raise

    def apart(self) -> RunContext:
        """A context for work that this run waits for, but that is no part of its step."""
        return RunContext(
            self.deadline, self.resources, None, False, self.is_interrupted, self.notes
        )

    def without_timeout(self) -> RunContext:
        """A context for work that neither a timeout nor Ctrl-C may leave half done."""
        return RunContext(Deadline(self.deadline.is_closed), self.resources)

    def interruptibly(self, function: Callable[..., T], *arguments: Any) -> T:
        """Calls a function that Ctrl-C may cut short with no harm, such as the user's own."""
        if self.ledger is None or self.ledger.is_finishing:
            return function(*arguments)
        return self.ledger.signals.lifted(function, *arguments)

    def once(self, site: Hashable, call: Callable[[], T]) -> T:
        """Makes a call that is not made again if the step has to start again."""
        return self.ledger.once(site, call) if self.ledger else call()

    def blameless(self, error: BaseException) -> BaseException:
        """Returns an error to raise, having noted that the run's items did not cause it."""
        if self.ledger:
            self.ledger.blameless = error
        return error

    def wait(self, wait: Wait, once_undone: Wait | None = None) -> None:
        """Waits a moment, and then raises NotReady, so that the step waits holding nothing."""
        can_pause = self.ledger and self.ledger.can_pause and self.ledger.can_undo
        if not can_pause:
            wait.bell.wait(wait.is_over, self.check_now)
        elif not wait.bell.wait(wait.is_over, self.check_now, PATIENCE):
            raise NotReady(once_undone or wait)

    @contextlib.contextmanager
    def holding(self, key: Hashable) -> Iterator[None]:
        """The session's lock of this name. Ctrl-C waits for the block, so it cannot stay held."""
        lock = self.resources.get(key, threading.Lock)
        with DeferredSignals() as signals:
            while not lock.acquire(timeout=POLL_SECONDS):
                if signals.raised:
                    raise signals.raised
                self.check()
            try:
                yield
            finally:
                lock.release()
