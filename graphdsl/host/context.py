"""Why a run stops early."""

from __future__ import annotations

import time
from collections.abc import Callable

import attrs

from graphdsl.errors import CancelledError, DeadlineExceededError
from graphdsl.ir.locations import here


@attrs.define
class Cancellation:
    """The reasons for which a run should stop early."""

    is_closed: Callable[[], bool]
    timeout: float | None = None
    deadline: float | None = None
    is_interrupted: Callable[[], object] = bool

    def with_timeout(self, timeout: float) -> Cancellation:
        return Cancellation(self.is_closed, timeout, time.monotonic() + timeout)

    def check_now(self) -> None:
        if self.is_interrupted():
            raise CancelledError(here("the run was interrupted"))
        if self.is_closed():
            raise CancelledError(here("the session was closed during this run"))
        if self.deadline is not None and time.monotonic() > self.deadline:
            raise DeadlineExceededError(here(f"the run took more than {self.timeout} seconds"))

    check = check_now

    def wrote(self) -> None:
        """Notes an effect that cannot be undone."""
