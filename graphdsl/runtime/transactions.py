"""Transaction, which runs the steps of a run that may wait, and lets others by while it does."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import attrs

from graphdsl.errors import DeadlineExceededError
from graphdsl.host.context import RunContext
from graphdsl.host.ledger import Ledger
from graphdsl.host.waits import NotReady, Wait
from graphdsl.ir.nodes import Operation
from graphdsl.runtime.locks import Hold, is_awaited
from graphdsl.runtime.steps import Step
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
    loop_names: dict[Operation, str] = attrs.field(factory=dict)
    """For each running loop of steps that draws numbers, the name of its key in the draw."""
    _hold: Hold = attrs.field(factory=lambda: Hold(()))
    _written: Sequence[Cell] = ()
    _before: Mapping[Cell, Any] = attrs.field(factory=dict)
    """The values that the written variables had when the current step began."""
    _touched: set[Cell] = attrs.field(factory=set)
    """The variables that the step has read or written so far."""
    _held_since: float = 0.0

    def run(self, work: Callable[[RunContext], T], outer: RunContext) -> T:
        """Calls `work` with a context that has this ledger, and settles it whatever happens."""
        signals, is_interrupted = self.signals, outer.is_interrupted
        self.is_dry = outer.is_dry
        run = RunContext(
            outer.deadline,
            outer.resources,
            self,
            outer.is_dry,
            lambda: signals.raised or is_interrupted(),
            stopwatch=outer.stopwatch,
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
            self.blameless = None  # its traceback leads back here
            raise

    def lock(self, cells: Sequence[Cell], written: Sequence[Cell], run: RunContext) -> None:
        self._hold, self._written = Hold(cells), written
        self._acquire(run)

    def unlock(self, run: RunContext) -> None:
        """Lets go of the variables after the last step, and waits for any overfull queue."""
        if self.draw:
            self.draw.end()
        self._before = {}
        self._hold.release()
        try:
            self._pay(run)
        except DeadlineExceededError:
            self.debts.clear()  # all of the run has been done, so it must not look as if it failed

    def attempt(self, work: Callable[[], T], run: RunContext, step: Step | None = None) -> T:
        """Runs a step, or a turn of a loop inside one. If it has to wait, it starts again."""
        if self.debts:
            self.pause(run)
        is_step = self.is_between_steps
        depth = self.open()
        if step and not step.can_undo:
            self.seal()
        while True:
            if is_step:
                self._touched.clear()
                self.rebase()
            try:
                results = work()
            except NotReady as stop:
                wait: Wait | None = stop.wait
            except _Overtaken:
                if not is_step:
                    raise
                wait, self.was_overtaken = None, True
            else:
                self.close(hands_on=bool(step and step.hands_on))
                self.was_overtaken &= not is_step
                return results
            self.rewind_to(depth)
            if not is_step:
                self.pause(run, wait)
            elif wait:
                self._set_values(self._before)
                self._wait_unlocked(run, wait)

    def rebase(self) -> None:
        """Takes the variables' present values as those with which the current step began."""
        if not self.is_in_inner_turn:
            self._before = {cell: cell.value for cell in self._written}

    def touch(self, inputs: Sequence[Any]) -> None:
        """Notes the variables among a segment's inputs, in a step with a loop that may wait."""
        self._touched.update(x for x in inputs if type(x) is Cell)

    def should_pause(self) -> bool:
        """Whether a loop should let others by at the end of this turn."""
        if self.debts or self.grace_ends:
            return True
        # A step that gave way again and again might never get to its end.
        if not is_awaited() or self.was_overtaken or not self.can_pause:
            return False
        return time.monotonic() > self._held_since + _FAIR_SECONDS

    def between_turns(self, run: RunContext) -> None:
        self.begin_turn()
        run.check()
        if self.should_pause():
            self.pause(run)

    def pause(self, run: RunContext, wait: Wait | None = None) -> None:
        """Lets others by between turns. They see the variables as they were before this step."""
        if not self.can_undo or not self.can_pause:
            self._pay(run)
        elif self.is_between_steps:
            self._wait_unlocked(run, wait)
        else:
            before = self._before
            own = {cell: cell.value for cell in before if cell in self._touched}
            self._set_values(before)
            self._wait_unlocked(run, wait)
            self._before = {cell: cell.value for cell in before}
            if any(cell.value is not before[cell] for cell in own):
                raise _Overtaken
            self._set_values(own)

    def _wait_unlocked(self, run: RunContext, wait: Wait | None) -> None:
        self._before = {}  # so that a stop during the wait writes to no variable
        self.is_finishing = False
        self._hold.release()
        self._pay(run)
        if wait:
            wait.bell.wait(wait.is_over, run.check_now)
        self._acquire(run)

    def _acquire(self, run: RunContext) -> None:
        self._hold.acquire(run)
        self._held_since = time.monotonic()

    def _pay(self, run: RunContext) -> None:
        while self.debts:
            self.debts[-1].bell.wait(self.debts[-1].is_over, run.check_now)
            self.debts.pop()

    def _set_values(self, values: Mapping[Cell, Any]) -> None:
        for cell, value in values.items():
            # A program that took the buffer, and was stopped before its write, gave an equal one.
            if not (hasattr(value, "is_deleted") and value.is_deleted()):
                cell.value = value

    def _stop(self, error: BaseException) -> None:
        try:
            is_undone = self.undoes(error)
            if is_undone and not self.is_between_steps:
                self._set_values(self._before)
            if self.draw:
                self.draw.stop(error, is_undone, self.has_committed)
            self.settle(error)
        finally:
            self._hold.release()


def transaction_of(run: RunContext) -> Transaction:
    assert isinstance(run.ledger, Transaction)
    return run.ledger
