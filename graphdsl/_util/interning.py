"""A table in which equal keys give one object, for as long as something else holds that object."""

import threading
from collections.abc import Hashable
from typing import Generic, TypeVar
from weakref import WeakValueDictionary

T = TypeVar("T")


class InternTable(Generic[T]):
    """Objects from one table can be compared by identity, whichever threads made them."""

    def __init__(self) -> None:
        self._objects: WeakValueDictionary[Hashable, T] = WeakValueDictionary()
        self._lock = threading.RLock()
        self.get = self._objects.get

    def add(self, key: Hashable, new: T) -> T:
        """Returns `new`, or the object that another thread has just added under `key`."""
        with self._lock:
            return self._objects.setdefault(key, new)
