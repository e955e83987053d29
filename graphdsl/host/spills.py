"""Takes the items that a long run has borrowed out of memory, until it uses or returns them."""

import os
import pickle
import tempfile
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from graphdsl.errors import ResourceExhaustedError
from graphdsl.host.items import Entry, Halt, Item, Line, Span
from graphdsl.ir.locations import here

if TYPE_CHECKING:
    from graphdsl.host.context import RunContext

_HEADER = 8  # bytes, for the length of a record


class SpillFile:
    """A Reader of values in a file that has no name, and that goes when nothing refers to it.

    Only what has `nbytes` is written. Any other part, such as its sender, stays in memory.
    """

    can_rewind = True

    def __init__(self) -> None:
        self.end, self._descriptor = 0, -1
        self._kept: dict[int, object] = {}
        self._numbers: dict[object, int] = {}

    def append(self, value: Sequence[Any]) -> None:
        parts = [x if hasattr(x, "nbytes") else self._number(x) for x in value]
        record = pickle.dumps(parts, pickle.HIGHEST_PROTOCOL)
        try:
            if self._descriptor < 0:
                with tempfile.TemporaryFile() as file:
                    self._descriptor = os.dup(file.fileno())
                weakref.finalize(self, os.close, self._descriptor)
            with open(self._descriptor, "wb", closefd=False) as file:
                file.seek(self.end)
                file.writelines([len(record).to_bytes(_HEADER), record])
        except OSError as error:
            reason = f"what the run holds cannot go to {tempfile.gettempdir()}: {error.strerror}"
            raise ResourceExhaustedError(here(reason, hint="set TMPDIR")) from None
        self.end += _HEADER + len(record)

    def _number(self, part: object) -> int:
        number = self._numbers.setdefault(part, len(self._numbers))
        self._kept[number] = part
        return number

    def value_at(self, place: int) -> tuple[list[Any], int]:
        """The value that was appended when `end` was `place`, and the place of the next."""
        start = place + _HEADER
        stop = start + int.from_bytes(os.pread(self._descriptor, _HEADER, place))
        record = bytearray()
        while left := stop - start - len(record):  # one read gives at most 2 GB
            record += os.pread(self._descriptor, left, stop - left)
        return [self._kept[x] if isinstance(x, int) else x for x in pickle.loads(record)], stop

    def read(self, place: int, count: int, run: "RunContext") -> tuple[Sequence[Any], Halt, int]:
        value, place = self.value_at(place)
        return [value], None, place

    def detached(self, place: int) -> int:
        return place


def spill(entries: list[Entry], may_rewind: bool) -> None:
    """Replaces each series of items by a Span: of their own reader if it rewinds, or of a file."""
    before, latest = entries[::-1], dict[Line, Span]()
    entries.clear()
    try:
        while before:
            entry = before[-1]
            last = latest.get(entry.line)
            span = entry if isinstance(entry, Span) else _moved(entry, last, may_rewind)
            if span is not last:
                entries.append(span)
                latest[entry.line] = span
            before.pop()
    finally:
        entries += before[::-1]  # what a full disk had no room for


def _moved(item: Item, latest: Span | None, may_rewind: bool) -> Span:
    """Moves an item into a span, and returns that. It is `latest` if the item can follow on."""
    line, reader = item.line, item.line.reader if may_rewind else None
    if latest and latest.stop == item.number and latest.reader is reader:
        span = latest
    elif reader and reader.can_rewind and item.place is not None:
        span = Span(line, item.number, item.number, reader, reader.detached(item.place))
    else:
        file = latest.reader if latest and isinstance(latest.reader, SpillFile) else SpillFile()
        follows = latest and latest.stop == item.number and latest.reader is file
        span = latest if latest and follows else Span(line, item.number, 0, file, file.end)
        file.append(item.value)
    with line.lock:
        span.stop = item.number + 1
        line.lent.discard(item)
        line.lent.add(span)
    return span


def size_of(value: Sequence[Any]) -> int:
    """About how much memory a value takes, with its Python objects."""
    arrays = [x for x in value if isinstance(x, np.ndarray)]
    strings = sum(len(text) for x in arrays if x.dtype.hasobject for text in x.flat)
    return 1024 + sum(getattr(x, "nbytes", 0) for x in value) + strings
