"""What a session keeps for ops, and how a run waits for it, takes from it and puts back."""

from __future__ import annotations

import contextlib
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, TypeVar

import attrs

from graphdsl.errors import (
    CancelledError,
    DeadlineExceededError,
    FailedPreconditionError,
    ResourceExhaustedError,
    UnavailableError,
)
from graphdsl.host.context import Cancellation
from graphdsl.host.machine import Machine
from graphdsl.ir.opdef.constraints import ValueFault

T = TypeVar("T")

INTERRUPTIONS = (
    CancelledError,
    DeadlineExceededError,
    FailedPreconditionError,
    KeyboardInterrupt,
    ResourceExhaustedError,
    UnavailableError,
)
"""The errors that are no fault of an item's, after which a run puts back those that it took."""

POLL_SECONDS = 0.02
_GRACE_SECONDS, _GRACE_ITEMS = 0.25, 64
_MOST_UNDONE = 2**28  # bytes, with a kilobyte for each item


@attrs.define(eq=False)
class Resources:
    """What a session keeps for ops, each under a key of the op's choosing."""

    device: int
    devices: Callable[[], Mapping[int, str]]
    queue_capacity: int
    new_seed: Callable[[], int]
    seed_for: Callable[[str], int]
    """The same for the same text, and no part of the random sequence."""
    machine: Machine
    is_closed: Callable[[], bool]
    new_publisher: Callable[[], Any]
    kept: dict[Hashable, Any] = attrs.field(factory=dict)
    threads: set[threading.Thread] = attrs.field(factory=set)
    """Those that are running, or about to. Each must end soon after the session is closed."""

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        found: T = self.kept[key] if key in self.kept else self.kept.setdefault(key, make())
        return found

    def publisher(self) -> Any:
        """What takes the debug ops' tensors to their URLs. Most sessions never need one."""
        return self.get("publisher", self.new_publisher)

    def weakly(self) -> Resources:
        """For a thread, which must not keep alive a session that its user has dropped."""
        proxy: Resources = weakref.proxy(self)
        return proxy

    def close(self) -> None:
        for thread in self.threads.copy() - {threading.current_thread()}:
            if thread.is_alive():
                thread.join(1)
        if "publisher" in self.kept:
            self.publisher().close()
        self.kept = {}


class HostRun(Cancellation):
    """A run that uses resources. It sees to it that stopping early loses no item that was taken.

    It puts back the items that it has taken since its last write. Once some can no longer be put
    back, it stops only at its next wait for an item, so that those get where they were going.
    """

    def __init__(self, limits: Cancellation, resources: Resources, is_trial: bool = False) -> None:
        super().__init__(limits.is_closed, limits.timeout, limits.deadline, limits.is_interrupted)
        self.resources, self.is_trial = resources, is_trial
        self.outlets: dict[str, Any] = {}
        """For each debug URL that has been told of this run, what publishes to it."""
        self.notes: dict[Hashable, Any] = {}
        """What one kernel leaves for a later one of the same run."""
        self._undo: list[Callable[[], None]] = []
        self._undo_bytes, self._has_used_items = 0, False
        self._grace_ends: float | None = None

    def check(self) -> None:
        try:
            self.check_now()
        except (CancelledError, DeadlineExceededError):
            self._grace_ends = self._grace_ends or time.monotonic() + _GRACE_SECONDS
            if not self._has_used_items or time.monotonic() > self._grace_ends:
                raise

    def until_closed(self) -> Cancellation:
        """For work that a timeout must not leave half done."""
        return Cancellation(self.is_closed)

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
            if self._grace_ends and room() > -_GRACE_ITEMS:
                return
            condition.wait(POLL_SECONDS)

    def take(self, line: deque[tuple[int, T]], changed: threading.Condition, size: int) -> T:
        """Takes the first of some numbered items, of `size` bytes, with their lock held."""
        first = line[0]

        def put_back() -> None:
            with changed:  # it is still there if Ctrl-C came before the pop
                place = next((i for i, (n, _) in enumerate(line) if n >= first[0]), len(line))
                if place == len(line) or line[place] is not first:
                    line.insert(place, first)
                changed.notify_all()

        if self._undo_bytes > _MOST_UNDONE:
            self.wrote()
        self._undo_bytes += 1024 + size
        self._undo.append(put_back)
        return line.popleft()[1]

    def on_undo(self, action: Callable[[], None]) -> None:
        self._undo.append(action)

    def wrote(self) -> None:
        if self._undo and (not self.is_trial or self._undo_bytes > _MOST_UNDONE):
            self._undo, self._undo_bytes, self._has_used_items = [], 0, True

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()


class RefusedRead(ValueFault):
    """A read that left its item where it was. The run puts back the others that it holds."""


@contextlib.contextmanager
def alone(condition: threading.Condition, users: set[object], run: HostRun) -> Iterator[None]:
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
