"""Holds back what Ctrl-C raises, for as long as that would lose a variable or an item.

A program that updates a variable in place takes its old buffer. An exception between the call and
the storing of its results would leave neither the old value nor the new.
"""

import _signal as signal  # type: ignore[import-not-found]  # `signal` spends 10 µs a call on enums
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, Self, TypeVar

from graphdsl.errors import InvalidArgumentError

T = TypeVar("T")

_SIGNALS = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGALRM") if hasattr(signal, name)
]


class DeferredSignals:
    """Inside this block, signal handlers still run, but what they raise waits until it ends."""

    def __init__(self) -> None:
        self.raised: BaseException | None = None
        self._let_through: BaseException | None = None
        self._handlers: dict[int, Callable[[int, FrameType | None], Any]] = {}
        self._is_on = self._is_lifted = False

    def __enter__(self) -> Self:
        if is_main_thread():  # no other runs handlers
            for number in _SIGNALS:
                if callable(handler := signal.getsignal(number)):
                    self._handlers[number] = handler
                    signal.signal(number, self._handle)
        self._is_on = True
        return self

    def lifted(self, function: Callable[..., T], *arguments: Any) -> T:
        """Calls a function that may be cut short, such as the user's, with nothing held back."""
        if not self._handlers or not is_main_thread():
            return function(*arguments)
        try:
            self._let_through, self._is_lifted = None, True
            result = function(*arguments)
            self._is_lifted = False
        except BaseException:
            self._is_lifted = False
            # The function may have wrapped it in an error, which would blame the run's items.
            self.raised = self.raised or self._let_through
            raise
        return result

    def _handle(self, number: int, frame: FrameType | None) -> None:
        try:
            self._handlers[number](number, frame)
        except BaseException as error:
            if not self._is_on:
                self._restore()
                raise
            if self._is_lifted:
                self._let_through, self._is_lifted = error, False
                raise
            self.raised = self.raised or error

    def _restore(self) -> None:
        for number, handler in self._handlers.items():
            if signal.getsignal(number) == self._handle:  # or a py_func has set one of its own
                signal.signal(number, handler)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._is_on = False
        self._restore()
        if self.raised:  # a bad item's error is raised only once, so it must still be seen
            raise self.raised from (error if isinstance(error, InvalidArgumentError) else None)


def is_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident
