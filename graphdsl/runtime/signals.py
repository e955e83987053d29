"""Holds back what Ctrl-C raises, for as long as that would lose a variable.

A program that updates a variable in place takes its old buffer. An exception between the call and
the storing of its results would leave neither the old value nor the new.
"""

import _signal as signal  # type: ignore[import-not-found]  # `signal` spends 10 µs a call on enums
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, Self

_SIGNALS = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGALRM") if hasattr(signal, name)
]


class DeferredSignals:
    """Inside this block, signal handlers still run, but what they raise waits until it ends."""

    def __init__(self) -> None:
        self.raised: BaseException | None = None
        self._handlers: dict[int, Callable[[int, FrameType | None], Any]] = {}
        self._is_on = False

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # no other runs handlers
            for number in _SIGNALS:
                if callable(handler := signal.getsignal(number)):
                    self._handlers[number] = handler
                    signal.signal(number, self._handle)
        self._is_on = True
        return self

    def _handle(self, number: int, frame: FrameType | None) -> None:
        try:
            self._handlers[number](number, frame)
        except BaseException as error:
            if not self._is_on:
                self._restore()
                raise
            self.raised = self.raised or error

    def _restore(self) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def __exit__(self, *exception: object) -> None:
        self._is_on = False
        self._restore()
        if self.raised:
            raise self.raised from None
