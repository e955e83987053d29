"""What ops that use a session's queues and iterators are written with."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar

import numpy as np

from graphdsl.errors import CancelledError, DeadlineExceededError
from graphdsl.ir.dtypes import Array, DType
from graphdsl.ir.nodes import Operation
from graphdsl.ir.op import Effects, Op
from graphdsl.ir.rules import ValueFault
from graphdsl.ir.sites import here

T = TypeVar("T")

POLL_SECONDS = 0.02
_GRACE_SECONDS, _GRACE_ITEMS = 0.25, 64
_MOST_UNDONE = 2**28  # bytes, with a kilobyte for each item


@dataclass
class Cancellation:
    """The reasons for which a run should stop early."""

    is_closed: Callable[[], bool]
    timeout: float | None = None
    deadline: float | None = None

    def with_timeout(self, timeout: float) -> Cancellation:
        return Cancellation(self.is_closed, timeout, time.monotonic() + timeout)

    def check_now(self) -> None:
        if self.is_closed():
            raise CancelledError(here("the session was closed during this run"))
        if self.deadline is not None and time.monotonic() > self.deadline:
            raise DeadlineExceededError(here(f"the run took more than {self.timeout} seconds"))

    check = check_now


@dataclass(eq=False)
class Resources:
    """What a session keeps for ops, each under a key of the op's choosing."""

    device: int
    devices: Callable[[], Mapping[int, str]]
    queue_capacity: int
    new_seed: Callable[[], int]
    is_closed: Callable[[], bool]
    kept: dict[Hashable, Any] = field(default_factory=dict)
    threads: set[threading.Thread] = field(default_factory=set)
    """Those that are running. Each must end soon after the session is closed."""

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        found: T = self.kept[key] if key in self.kept else self.kept.setdefault(key, make())
        return found

    def close(self) -> None:
        for thread in self.threads.copy() - {threading.current_thread()}:
            thread.join(1)
        self.kept = {}


class HostRun(Cancellation):
    """A run that uses resources. It sees to it that stopping early loses no item that was taken.

    If the run has no other effects, it puts the items back. Otherwise it goes on for a moment, up
    to its next wait for an item, so that the one in hand gets where it was going.
    """

    def __init__(self, limits: Cancellation, resources: Resources, can_undo: bool = False) -> None:
        super().__init__(limits.is_closed, limits.timeout, limits.deadline)
        self.resources = resources
        self.is_interrupted: Callable[[], object] = bool
        self._undo: list[Callable[[], None]] | None = [] if can_undo else None
        self._undo_bytes = self._spare_items = 0
        self._grace_ends: float | None = None

    def check_now(self) -> None:
        if self.is_interrupted():
            raise CancelledError(here("the run was interrupted"))
        super().check_now()

    def check(self) -> None:
        try:
            self.check_now()
        except (CancelledError, DeadlineExceededError):
            self._grace_ends = self._grace_ends or time.monotonic() + _GRACE_SECONDS
            if not self._spare_items or time.monotonic() > self._grace_ends:
                raise

    def wait(self, condition: threading.Condition, is_ready: Callable[[], object]) -> None:
        """Waits for an item, with the condition's lock held."""
        self.check_now()
        while not is_ready():
            condition.wait(POLL_SECONDS)
            self.check_now()

    def wait_for_room(self, condition: threading.Condition, has_room: Callable[[], bool]) -> None:
        """Waits to put an item, unless the run must stop, and has one that it should hand on."""
        while not has_room():
            self.check()
            if self._grace_ends:
                self._spare_items -= 1
                return
            condition.wait(POLL_SECONDS)

    def taking(self, arrays: Sequence[Array], put_back: Callable[[], None]) -> None:
        if self._undo is not None:
            self._undo_bytes += 1024 + sum(array.nbytes for array in arrays)
            self._undo.append(put_back)
            if self._undo_bytes > _MOST_UNDONE:
                self._undo = None
        self._spare_items = _GRACE_ITEMS if self._undo is None else 0

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()


class HostOp(Op, family=True):
    """An op whose meaning is a `kernel`, which is given the run and the operation first."""

    EFFECTS: ClassVar[Effects] = "reads"
    ONLY_TAKES: ClassVar[bool] = False
    """Whether its one effect is to take an item, which a run that stops early can put back."""

    def reference(self, *args: Any) -> Any:
        raise ValueFault("it runs only in a session")

    def kernel(self, run: HostRun, at: Operation, /, *args: Any, **kwargs: Any) -> Sequence[Array]:
        raise NotImplementedError


class Opaque:
    """The value of a `resource` or `variant` scalar. It can be fetched, and fed back."""

    DTYPE: ClassVar[DType]

    def boxed(self) -> Array:
        box = np.empty((), object)
        box[()] = self
        return box


def unboxed(box: Array, kind: type[T], wanted: str) -> T:
    if box.ndim or not isinstance(value := box[()], kind):
        raise ValueFault(f"it needs {wanted}, but was given {box!s:.60}")
    return value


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
