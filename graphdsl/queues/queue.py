"""A device's two queues, and the items in them."""

import itertools
import threading
from collections import deque
from collections.abc import Sequence
from typing import Literal, NamedTuple

from graphdsl.host.context import RunContext
from graphdsl.host.undo import RefusedRead
from graphdsl.ir.nodes import Operation
from graphdsl.ir.types.dtypes import Array
from graphdsl.ir.types.shapes import TensorType
from graphdsl.runtime.executor import executor_of


class Item(NamedTuple):
    """One entry of a queue: its arrays, their types, and the op that enqueued them."""

    arrays: Sequence[Array]
    types: tuple[TensorType, ...]
    sender: Operation


class Queue:
    """A bounded, blocking FIFO queue. A take is recorded in the run's undo log."""

    def __init__(self, name: str, capacity: int) -> None:
        self._name, self._capacity = name, capacity
        self._items, self._numbers = deque[tuple[int, Item]](), itertools.count()
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)

    def __len__(self) -> int:
        return len(self._items)

    def put(self, item: Item, run: RunContext) -> None:
        if run.is_dry:
            return
        with self._lock:
            if len(self._items) >= self._capacity:
                run.wait_for_room(self._changed, lambda: self._capacity - len(self._items))
            self._items.append((next(self._numbers), item))
            if len(self._items) == 1:  # a consumer waits only on an empty queue
                self._changed.notify_all()

    def take(self, types: tuple[TensorType, ...], run: RunContext) -> Sequence[Array]:
        """Removes and returns the next item. An item of other `types` stays, and is an error."""
        with self._changed:
            run.wait(self._changed, lambda: self._items)
            _, item = self._items[0]
            if item.types != types:
                sender = f"{item.sender.name!r} at {item.sender.location}"
                raise RefusedRead(
                    f"it reads {_listed(types)}, but the next item in {self._name} is "
                    f"{_listed(item.types)}, from {sender}; the item is still there"
                )
            run.undo_log.take(
                self._items, self._changed, sum(array.nbytes for array in item.arrays)
            )
            self._changed.notify_all()
        return item.arrays


def _listed(types: Sequence[TensorType]) -> str:
    return f"({', '.join(map(str, types))})" if types[1:] else str(types[0])


def queue_of(run: RunContext, kind: Literal["infeed", "outfeed"], ordinal: int) -> Queue:
    """The session's infeed or outfeed for a device, created on first use."""
    resources = run.resources
    found: Queue | None = resources.kept.get((kind, ordinal))
    if found is None:
        if ordinal not in (devices := executor_of(run).placement.devices(resources.graph)):
            listed = ", ".join(f"{number} ({name})" for number, name in devices.items())
            raise RefusedRead(f"there is no device {ordinal}; the devices are {listed}")
        name = f"the {kind} of device {ordinal}"
        found = resources.get(
            (kind, ordinal), lambda: Queue(name, resources.settings.queue_capacity)
        )
    return found


def own_device(run: RunContext, at: Operation) -> int:
    """The device on which an op of a program runs."""
    return run.resources.settings.device if at.scope.device is None else at.scope.device


def named_device(ordinal: int, at: Operation) -> int:
    """The device that a host op addresses: `ordinal`, or its scope's device if that is negative."""
    if ordinal >= 0:
        return ordinal
    if at.device is None:
        raise RefusedRead(
            f"the device ordinal {ordinal} means the device of the op's scope, which has none: "
            "give an ordinal from 0 up, or build the op under Scope.with_device"
        )
    return at.device
