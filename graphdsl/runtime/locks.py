"""Locks on variables and devices. They go to runs in the order of asking, and a wait can end."""

import threading
from collections.abc import Callable, Collection, Sequence
from contextvars import ContextVar
from typing import Any, TypeVar, cast

from graphdsl.errors import FailedPreconditionError
from graphdsl.host.context import RunContext
from graphdsl.ir.locations import here
from graphdsl.variables import Cell

T = TypeVar("T")

_POLL_SECONDS = 0.05
_asking = threading.Lock()


class _Claim:
    """One run's hold on some cells, with the earlier claims that it is waiting for."""

    __slots__ = ("before", "gate", "is_wanted", "running")

    def __init__(self) -> None:
        # Only a `with` block holds `running`, or a run that defers signals, so Ctrl-C cannot leave
        # it held. The gate only wakes those who wait sooner.
        self.running, self.gate = threading.Lock(), threading.Lock()
        self.gate.acquire()
        self.before: Collection[_Claim] = ()
        self.is_wanted = False

    def wait_for(self, cells: Sequence[Cell], run: RunContext) -> None:
        with _asking:
            self.before = {cell.claim for cell in cells if cell.claim}
            for cell in cells:
                cell.claim = self
        if any(other.running.locked() or other.before for other in self.before):
            _wait(self.before, run)
        self.before = ()


_own: ContextVar[tuple[_Claim, ...]] = ContextVar("own", default=())


def exclusively(
    cells: Sequence[Cell], run: RunContext, work: Callable[..., T], *arguments: Any
) -> T:
    """Calls `work(*arguments)` while no other run holds any of the cells.

    It is no context manager, since Ctrl-C could then come between taking a lock and the block.
    """
    if not cells:
        return work(*arguments)
    claim = _Claim()
    try:
        with claim.running:
            claim.wait_for(cells, run)
            token = _own.set((claim, *_own.get()))
            try:
                return work(*arguments)
            finally:
                _own.reset(token)
    finally:
        claim.gate.release()


class Hold:
    """Locks that a run can let go of and take again. It must defer signals meanwhile."""

    def __init__(self, cells: Sequence[Cell]) -> None:
        self._cells, self._claim = cells, cast(_Claim | None, None)

    def acquire(self, run: RunContext) -> None:
        if self._cells:
            self._claim = claim = _Claim()
            claim.running.acquire()
            claim.wait_for(self._cells, run)
            _own.set((claim, *_own.get()))

    def release(self) -> None:
        if claim := self._claim:
            self._claim = None
            _own.set(tuple(each for each in _own.get() if each is not claim))
            claim.running.release()
            claim.gate.release()


def is_awaited() -> bool:
    """Whether another run is waiting for a variable or a device that this one holds."""
    for claim in _own.get():  # noqa: SIM110  (a loop asks this in each turn, and any() is slower)
        if claim.is_wanted:
            return True
    return False


def _wait(claims: Collection[_Claim], run: RunContext) -> None:
    waiting, seen = list(claims), set(claims)
    while waiting:
        other = waiting.pop()
        other.is_wanted = True
        while other.running.locked():
            if other in _own.get():
                reason = (
                    "this run needs a variable or a device that is held by the run which called it"
                )
                raise FailedPreconditionError(here(reason, hint="pass its value to the py_func"))
            run.check()
            if other.gate.acquire(timeout=_POLL_SECONDS):
                other.gate.release()
        waiting += (earlier := set(other.before) - seen)  # there are some if it gave up waiting
        seen |= earlier
