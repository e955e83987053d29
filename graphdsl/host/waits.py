"""How one thread waits for another, in a way that a timeout, `close()` and Ctrl-C can end."""

import math
import threading
import time
from collections.abc import Callable

import attrs

POLL_SECONDS = 0.02


class Bell:
    """Wakes the threads that wait for some change. Unlike a Condition, it holds no lock."""

    def __init__(self) -> None:
        self._gates: set[threading.Lock] = set()

    def ring(self) -> None:
        while self._gates:
            try:
                self._gates.pop().release()
            except KeyError:  # another thread has rung
                return

    def wait(
        self, is_ready: Callable[[], object], check: Callable[[], None], seconds: float = math.inf
    ) -> bool:
        """Waits until `is_ready()`, and returns whether it is. `check` raises to end the wait."""
        ends = time.monotonic() + seconds
        while not is_ready():
            check()
            if (left := ends - time.monotonic()) <= 0:
                return False
            gate = threading.Lock()
            gate.acquire()
            self._gates.add(gate)
            if not is_ready():
                gate.acquire(timeout=min(left, POLL_SECONDS))
            self._gates.discard(gate)
        return True


@attrs.frozen
class Wait:
    """Something to wait for, such as an item or room in a queue. `bell` rings when it may be so."""

    bell: Bell
    is_over: Callable[[], object]


class NotReady(BaseException):
    """Raised through a step that has to wait. The step is undone, and starts again after the wait.

    It is no Exception, since it must pass through the references of loops and branches.
    """

    def __init__(self, wait: Wait) -> None:
        self.wait = wait
