"""Transaction, which runs the steps of a run that may wait, and lets others by while it does."""

import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import attrs

from graphdsl.errors import DeadlineExceededError
from graphdsl.host.context import RunContext
from graphdsl.host.ledger import Ledger
from graphdsl.host.waits import NotReady, Wait
from graphdsl.runtime.locks import Hold, is_awaited
from graphdsl.runtime.variables import Draw
from graphdsl.variables import Cell

T = TypeVar("T")

_FAIR_SECONDS = 0.02  # how long a loop keeps what another run is waiting for


class _Overtaken(BaseException):
    """While an inner loop waited, another run wrote a variable of its step, which starts again."""


@attrs.define(eq=False)
class Transaction(Ledger):
    """A ledger that also holds the run's variables, and can put their values back."""

    draw: Draw | None = None
    _hold: Hold = attrs.field(factory=lambda: Hold(()))
    _written: Sequence[Cell] = ()
    _before: Sequence[Any] = ()
    """The values that the written variables had when the current step began."""
    _held_since: float = 0.0
    _was_overtaken: bool = False

    def run(self, work: Callable[[RunContext], T], outer: RunContext) -> T:
        """Calls `work` with a context that has this ledger, and settles it whatever happens."""
        signals = self.signals
        self.is_dry = outer.is_dry
        run = RunContext(
            outer.deadline,
            outer.resources,
            self,
            outer.is_dry,
            lambda: signals.raised or outer.is_interrupted(),
        )
        try:
            with signals:
                try:
                    results = work(run)
                    self.release()
                except BaseException as error:
                    self._stop(error)
                    raise
            return results
        except BaseException as error:
            self.settle(error)  # for a Ctrl-C that came as the run was returning
            raise
        finally:
            self.blameless = None  # its traceback leads back here

    def lock(self, cells: Sequence[Cell], written: Sequence[Cell], run: RunContext) -> None:
        self._hold, self._written = Hold(cells), written
        self._acquire(run)

    def unlock(self, run: RunContext) -> None:
        """Lets go of the variables after the last step, and waits for any overfull queue."""
        if self.draw:
            self.draw.end()
        self._hold.release()
        try:
            self._pay(run)
        except DeadlineExceededError:
            self.debts.clear()  # all of the run has been done, so it must not look as if it failed

    def attempt(self, work: Callable[[], T], run: RunContext, can_undo: bool = True) -> T:
        """Runs a step, or a turn of a loop inside one. If it has to wait, it starts again."""
        is_step = self.is_between_steps
        if self.debts:
            self.pause(None, run)
        self.open()
        if not can_undo:
            self.seal()
        depth = len(self.accounts)
        while True:
            if is_step:
                self.rebase()
            try:
                results = work()
            except NotReady as stop:
                wait: Wait | None = stop.wait
            except _Overtaken:
                if not is_step:
                    raise
                wait, self._was_overtaken = None, True
            else:
                self.close()
                return results
            while len(self.accounts) > depth:
                self.rewind()
                self.accounts.pop()
            self.rewind()
            if is_step:
                self._set_values(self._before)
            if wait:
                self.pause(wait, run)

    def rebase(self) -> None:
        """Takes the variables' present values as those with which the current step began."""
        if len(self.accounts) == 2:
            self._before = [cell.value for cell in self._written]

    def should_pause(self) -> bool:
        """Whether a loop should let others by at the end of this turn."""
        if self.debts or self.grace_ends:
            return True
        # A step that gave way again and again might never get to its end.
        is_polite = self.can_pause and not self._was_overtaken
        return is_polite and is_awaited() and time.monotonic() > self._held_since + _FAIR_SECONDS

    def between_turns(self, run: RunContext) -> None:
        self.begin_turn()
        run.check()
        if self.should_pause():
            self.pause(None, run)

    def pause(self, wait: Wait | None, run: RunContext) -> None:
        """Waits with no lock held. Other runs see the variables as they were before this step."""
        if not self.can_undo or not self.can_pause:
            return self._pay(run)
        self.is_finishing, in_step = False, len(self.accounts) > 1
        own, before = [cell.value for cell in self._written], self._before
        if in_step:
            self._set_values(before)
        self._before = ()  # so that a stop during the wait writes to no variable
        self._hold.release()
        self._pay(run)
        if wait:
            wait.bell.wait(wait.is_over, run.check_now)
        self._acquire(run)
        now = [cell.value for cell in self._written]
        self._before = now if in_step else ()
        if not wait or len(self.accounts) > 2:  # an inner loop goes on from where it was
            if in_step and any(a is not b for a, b in zip(now, before, strict=True)):
                raise _Overtaken
            if in_step:
                self._set_values(own)
        return None

    def _acquire(self, run: RunContext) -> None:
        self._hold.acquire(run)
        self._held_since = time.monotonic()

    def _pay(self, run: RunContext) -> None:
        while self.debts:
            self.debts[-1].bell.wait(self.debts[-1].is_over, run.check_now)
            self.debts.pop()

    def _set_values(self, values: Sequence[Any]) -> None:
        for cell, value in zip(self._written, values, strict=False):
            # A program that took the buffer, and was stopped before its write, gave an equal one.
            if not (hasattr(value, "is_deleted") and value.is_deleted()):
                cell.value = value

    def _stop(self, error: BaseException) -> None:
        try:
            is_undone = self.undoes(error)
            if is_undone and len(self.accounts) > 1:
                self._set_values(self._before)
            if self.draw:
                self.draw.stop(error, is_undone, self.has_committed)
            self.settle(error)
        finally:
            self._hold.release()


def transaction_of(run: RunContext) -> Transaction:
    assert isinstance(run.ledger, Transaction)
    return run.ledger
