"""A device's two queues, and the items in them."""

import functools
from collections.abc import Sequence
from typing import Any, Literal

from graphdsl.host.context import PATIENCE, RunContext
from graphdsl.host.items import End, Line
from graphdsl.host.op import RefusedRead
from graphdsl.host.waits import Wait
from graphdsl.ir.nodes import Operation
from graphdsl.ir.types.shapes import TensorType
from graphdsl.runtime.executor import executor_of


class Queue:
    """A bounded FIFO queue. Each value in its line is the sender, the types, and then the arrays.

    Items that a step has given back do not count against its capacity, or a step that takes more
    than that many could never get them all.
    """

    def __init__(self, name: str, capacity: int) -> None:
        self._name, self._capacity = name, capacity
        self._line = Line(self)

    def __len__(self) -> int:
        return len(self._line.free)

    def put(
        self,
        arrays: Sequence[Any],
        types: tuple[TensorType, ...],
        sender: Operation,
        run: RunContext,
    ) -> None:
        ledger, value = run.ledger, (sender, types, *arrays)
        if run.is_dry:
            pass
        elif ledger and ledger.remembers_calls:
            ledger.once(sender, functools.partial(self._add, value, run))
        elif not self._line.add(value, self._capacity):  # a loop's usual case, kept short
            self._add(value, run)
        if ledger:
            ledger.sent()

    def _add(self, value: Sequence[Any], run: RunContext) -> None:
        line, capacity = self._line, self._capacity
        while not line.add(value, capacity):
            room = Wait(line.bell, lambda: line.fresh < capacity)
            if not run.ledger or run.ledger.can_undo:
                run.wait(room)
            elif not line.bell.wait(room.is_over, lambda: None, PATIENCE):
                # A step that cannot be undone must not wait half done, so it waits afterwards.
                line.add(value)
                run.ledger.debts.append(Wait(line.bell, lambda: line.fresh <= capacity))
                return

    def take(self, types: tuple[TensorType, ...], run: RunContext) -> Sequence[Any]:
        """The next item. An item of other `types` is an error, which gives it back."""
        value = self._line.take(run)
        assert not isinstance(value, End)
        sender, found, *arrays = value
        if found != types:
            raise RefusedRead(
                f"it reads {_listed(types)}, but the next item in {self._name} is "
                f"{_listed(found)}, from {sender.name!r} at {sender.location}; the item is still "
                "there"
            )
        return arrays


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
