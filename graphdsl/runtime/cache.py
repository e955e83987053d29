"""A bounded cache for plans and programs."""

import threading
from collections.abc import Callable, Hashable
from typing import TypeVar

V = TypeVar("V")


class Cache(dict[Hashable, V]):
    """Read it as a dict, which takes no lock. When full, it drops its oldest entry."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._lock = threading.Lock()
        self._making: dict[Hashable, threading.Lock] = {}

    def make(self, key: Hashable, factory: Callable[[], V]) -> V:
        """The entry for `key`, made once however many threads ask for it."""
        if (value := self.get(key)) is not None:
            return value
        try:
            with self._making.setdefault(key, threading.Lock()):
                value = self.get(key)
                if value is None:
                    value = factory()
                    with self._lock:
                        self[key] = value
                        if len(self) > self._capacity:
                            del self[next(iter(self))]
                return value
        finally:
            self._making.pop(key, None)

    def close(self) -> None:
        """Drops every entry, and any that is still being made."""
        with self._lock:
            self._capacity = 0
            self.clear()
