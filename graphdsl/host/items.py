"""Line, the ordered items of a queue or an iterator, which a run borrows until it uses them."""

from __future__ import annotations

import bisect
import math
import operator
import threading
import weakref
from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

import attrs

from graphdsl.errors import InternalError, InvalidArgumentError
from graphdsl.host.waits import Bell, Wait

if TYPE_CHECKING:
    from graphdsl.host.context import RunContext


class End:
    """The type of `END`, which a reader gives after its last value."""


END = End()

Halt: TypeAlias = End | Wait | BaseException | None
"""Why a reader gave no more values. None means that it can simply be asked again."""


def blames_value(halt: Halt) -> bool:
    """Whether this is an error that some value caused, and would cause again."""
    return isinstance(halt, InvalidArgumentError | InternalError)


class Reader(Protocol):
    """Values in order. A place among them is never changed, so an old one can be read again."""

    @property
    def can_rewind(self) -> bool:
        """Whether it is cheaper to read values again than to keep them on disk."""

    def read(self, place: Any, count: int, run: RunContext) -> tuple[Sequence[Any], Halt, Any]:
        """Up to `count` values from `place` on, what halted it after those, and the new place."""

    def detached(self, place: Any) -> Any:
        """The same place, without whatever has been read ahead of it."""


@attrs.define(eq=False, weakref_slot=False)
class Item:
    """One value of a line."""

    line: Line
    number: int
    value: Sequence[Any]
    place: Any = None
    """The place from which the line's reader would give it again, if that is known."""


@attrs.define(eq=False)
class Span:
    """The values of a line from `number` up to `stop`, which `reader` gives from `place` on."""

    line: Line
    number: int
    stop: float
    reader: Reader
    place: Any
    is_being_read: bool = False


Entry: TypeAlias = Item | Span

_number = operator.attrgetter("number")


class Line:
    """Numbered values. A queue adds them one by one, and an iterator has one endless Span of them.

    A value that is taken is only lent, to the run's Ledger, which uses it up or gives it back.
    """

    def __init__(self, owner: object, reader: Reader | None = None) -> None:
        self.reader = reader
        self.lock, self.bell = threading.Lock(), Bell()
        self.free: deque[Entry] = deque()
        # Entries refer back to it, and their memory and threads must not wait for the collector.
        weakref.finalize(owner, _empty, weakref.ref(self)).atexit = False
        self.lent: set[Entry] = set()
        self._added = self._reached = 0

    @property
    def fresh(self) -> int:
        """How many of the values that were added have never been taken."""
        return self._added - self._reached

    def add(self, value: Sequence[Any], capacity: float = math.inf) -> bool:
        """Adds a value and returns true, unless `capacity` are fresh."""
        with self.lock:
            if self._added - self._reached >= capacity:
                return False
            self.free.append(Item(self, self._added, value))
            self._added += 1
        self.bell.ring()
        return True

    def take(self, run: RunContext) -> Sequence[Any] | End:
        """The next value. It raises a reader's error, and may raise NotReady."""
        while True:
            with self.lock:
                first = self.free[0] if self.free else None
                if isinstance(first, Item):
                    self.free.popleft()
                    self._lend(first, run)
                    break
                if is_mine := first is not None and not first.is_being_read:
                    first.is_being_read = True
            if first is None:
                # The step will give back what it has, so it needs one more than that.
                held = run.ledger.count_taken(self) if run.ledger else 0
                more = Wait(self.bell, lambda held=held: len(self.free) > held)  # type: ignore[misc]
                run.wait(Wait(self.bell, lambda: self.free), more)
            elif not is_mine:
                run.wait(Wait(self.bell, lambda span=first: not span.is_being_read))  # type: ignore[misc]
            elif (found := self._read(first, run)) is not None:
                return found
        self.bell.ring()
        return first.value

    def _read(self, span: Span, run: RunContext) -> Sequence[Any] | End | None:
        """Reads a span's next value, and lends it. It returns None if there is none yet."""
        try:
            values, halt, place = span.reader.read(span.place, 1, run)
            with self.lock:
                if values:
                    known = span.place if span.reader is self.reader else None
                    self._lend(Item(self, span.number, values[0], known), run)
                span.place = place
                span.number += bool(values) or blames_value(halt)
                if span.stop <= span.number or (halt is END and span.stop < math.inf):
                    self.free.remove(span)
                    halt = None if halt is END else halt
        finally:
            span.is_being_read = False
            self.bell.ring()
        if values:
            return values[0]  # type: ignore[no-any-return]
        if isinstance(halt, BaseException):
            raise run.blameless(halt)
        if isinstance(halt, Wait):
            run.wait(halt)
        run.check()
        return END if halt is END else None

    def _lend(self, item: Item, run: RunContext) -> None:
        self._reached = max(self._reached, item.number + 1)
        if run.ledger:
            self.lent.add(item)
            run.ledger.borrow(item)

    def use_up(self, entry: Entry) -> None:
        with self.lock:
            self.lent.discard(entry)

    def give_back(self, entry: Entry) -> None:
        with self.lock:
            self.lent.discard(entry)
            # Entries come back last first, so most go to the front.
            is_first = not self.free or entry.number < self.free[0].number
            position = 0 if is_first else bisect.bisect(self.free, entry.number, key=_number)
            self.free.insert(position, entry)
        self.bell.ring()

    def unused(self) -> list[Entry]:
        """Copies of the entries that no run has used up, in order."""
        with self.lock:
            return sorted(map(attrs.evolve, [*self.lent, *self.free]), key=_number)


def _empty(reference: weakref.ref[Line]) -> None:
    if line := reference():
        line.free.clear()
