"""Runs that share a variable take turns, in the order in which they ask."""

import threading
from collections.abc import Callable, Collection, Sequence
from contextvars import ContextVar
from typing import TypeVar

from graphdsl.errors import FailedPreconditionError
from graphdsl.host.context import Cancellation
from graphdsl.ir.locations import here
from graphdsl.variables import Cell

T = TypeVar("T")

_POLL_SECONDS = 0.05
_asking = threading.Lock()


class _Turn:
    __slots__ = ("before", "gate", "running")

    def __init__(self) -> None:
        # Only a `with` block ever holds `running`, so Ctrl-C cannot leave it held. The gate only
        # wakes those who wait sooner.
        self.running, self.gate = threading.Lock(), threading.Lock()
        self.gate.acquire()
        self.before: Collection[_Turn] = ()


_own: ContextVar[tuple[_Turn, ...]] = ContextVar("own", default=())


def in_turn(cells: Sequence[Cell], cancellation: Cancellation, work: Callable[[], T]) -> T:
    """Does `work` while no other run has any of the variables."""
    turn = _Turn()
    try:
        with turn.running:
            with _asking:
                turn.before = {cell.turn for cell in cells if cell.turn}
                for cell in cells:
                    cell.turn = turn
            if any(other.running.locked() or other.before for other in turn.before):
                _wait(turn.before, cancellation)
            turn.before = ()
            token = _own.set((turn, *_own.get()))
            try:
                return work()
            finally:
                _own.reset(token)
    finally:
        turn.gate.release()


def _wait(turns: Collection[_Turn], cancellation: Cancellation) -> None:
    waiting, seen = list(turns), set(turns)
    while waiting:
        other = waiting.pop()
        while other.running.locked():
            if other in _own.get():
                reason = (
                    "this run needs a variable or a device that is held by the run which called it"
                )
                raise FailedPreconditionError(here(reason, hint="pass its value to the py_func"))
            cancellation.check()
            if other.gate.acquire(timeout=_POLL_SECONDS):
                other.gate.release()
        waiting += (earlier := set(other.before) - seen)  # there are some if it gave up waiting
        seen |= earlier
