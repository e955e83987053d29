"""A bounded cache for plans and programs, which drops what has been used least recently."""

import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, TypeVar
from weakref import ref

V = TypeVar("V")


class Entry(dict[Hashable, V]):
    """The values that are cached under one key, each by its name. They are dropped together."""

    def __init__(self, *key: Hashable) -> None:
        self.lock = threading.Lock()


class Cache(Generic[V]):
    """`entry(*key)` gives the entry for a key, perhaps empty, and marks it as used."""

    def __init__(self, capacity: int) -> None:
        self.entry = functools.lru_cache(capacity)(Entry[V])
        self._is_closed = False

    def make(self, key: Sequence[Hashable], name: Hashable, factory: Callable[[], V]) -> V:
        """A value of an entry, which is made once however many threads ask for it."""
        self.entry(*key)  # of two threads that add it at once, only one gets the entry that stays
        entry = self.entry(*key)
        if self._is_closed:
            self.entry.cache_clear()
        if name not in entry:
            with entry.lock:
                if name not in entry:
                    entry[name] = factory()
        return entry[name]

    def close(self) -> None:
        """Drops every entry, and any that is still being made."""
        self._is_closed = True
        self.entry.cache_clear()


class ProgramCache(Cache[V]):
    """A cache of compiled programs, whose code counts against a limit of the whole process."""

    def __init__(self, capacity: int) -> None:
        super().__init__(capacity)
        _program_caches.add(ref(self, _program_caches.discard))


_program_caches: set[ref[ProgramCache[Any]]] = set()


def drop_all_programs() -> None:
    """Empties every session's cache. A run in progress keeps the program that it is using."""
    for each in _program_caches.copy():
        if cache := each():
            cache.entry.cache_clear()
