"""UndoLog, by which a run that stops early gives back the items that it took."""

import threading
from collections import deque
from collections.abc import Callable
from typing import TypeVar

import attrs

from graphdsl.errors import (
    CancelledError,
    DeadlineExceededError,
    FailedPreconditionError,
    ResourceExhaustedError,
    UnavailableError,
)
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

_MOST_UNDONE = 2**28  # bytes, with a kilobyte for each item


class RefusedRead(ValueFault):
    """A read that left its item where it was. The run puts back the others that it holds."""


@attrs.define(eq=False)
class UndoLog:
    """How to undo each thing that a run has taken since its last write."""

    ignores_writes: bool = False
    """In a dry run, whose writes go nowhere, they do not commit."""
    has_used_items: bool = False
    """Whether some items have been committed, and so can no longer be put back."""
    grace_ends: float | None = None
    _actions: list[Callable[[], None]] = attrs.field(factory=list)
    _bytes: int = 0

    def take(self, line: deque[tuple[int, T]], changed: threading.Condition, size: int) -> T:
        """Takes the first of some numbered items, of `size` bytes, with their lock held."""
        first = line[0]

        def put_back() -> None:
            with changed:  # it is still there if Ctrl-C came before the pop
                place = next((i for i, (n, _) in enumerate(line) if n >= first[0]), len(line))
                if place == len(line) or line[place] is not first:
                    line.insert(place, first)
                changed.notify_all()

        if self._bytes > _MOST_UNDONE:
            self.commit()
        self._bytes += 1024 + size
        self._actions.append(put_back)
        return line.popleft()[1]

    def add(self, action: Callable[[], None]) -> None:
        self._actions.append(action)

    def commit(self) -> None:
        """Called after an effect that cannot be undone. The items taken so far stay taken."""
        if self._actions and (not self.ignores_writes or self._bytes > _MOST_UNDONE):
            self._actions, self._bytes, self.has_used_items = [], 0, True

    def roll_back(self) -> None:
        while self._actions:
            self._actions.pop()()
