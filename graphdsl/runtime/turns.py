"""Runs that share a variable take turns, in the order in which they ask."""

import threading
from collections.abc import Callable, Collection, Sequence
from typing import TypeVar

from graphdsl.control.variables import Cell
from graphdsl.runtime.backend import Cancellation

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


def in_turn(cells: Sequence[Cell], cancellation: Cancellation, work: Callable[[], T]) -> T:
    """Does `work` while no other run has any of the variables."""
    turn = _Turn()
    try:
        with turn.running:
            with _asking:
                turn.before = {cell.turn for cell in cells if cell.turn}
                for cell in cells:
                    cell.turn = turn
            waiting = list(turn.before)
            while waiting:
                other = waiting.pop()
                while other.running.locked():
                    cancellation.check()
                    if other.gate.acquire(timeout=_POLL_SECONDS):
                        other.gate.release()
                waiting += other.before  # not empty if it gave up waiting
            turn.before = ()
            return work()
    finally:
        turn.gate.release()
