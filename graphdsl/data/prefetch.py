"""Reading ahead on a thread."""

import atexit
import threading
import weakref
from collections import deque

from graphdsl.data.recipes import Cursor, DatasetOp, Element, Reads, Recipe, check_integers
from graphdsl.host.context import Deadline, RunContext
from graphdsl.host.resources import Resources
from graphdsl.ir.nodes import Operation
from graphdsl.ir.opdef.constraints import ValueFault
from graphdsl.ir.opdef.fields import SideInput
from graphdsl.ir.types.dtypes import Array

_AUTOMATIC = 2  # elements


class _Reader(threading.Thread):
    """The thread that fills `ready` with elements and errors, in order, and then with None."""

    def __init__(self, source: Cursor, size: int, resources: Resources) -> None:
        super().__init__(name="graphdsl prefetch", daemon=True)
        self._source, self._size, self._resources = source, size, resources.weakly()
        self._is_closed, self._peers = resources.closed.is_set, resources.threads
        self.ready: deque[Element | Exception | None] = deque()
        self.changed = threading.Condition()
        self.is_unwanted = False

    def stop(self) -> None:
        self.is_unwanted = True

    def run(self) -> None:
        deadline = Deadline(lambda: self.is_unwanted or self._is_closed())
        run = RunContext(deadline, self._resources, is_transaction=True)
        try:
            while not deadline.is_closed() and self._has_more():
                self._read_one(run)
        finally:
            self._source.close()
            self._peers.discard(self)

    def _has_more(self) -> bool:
        with self.changed:
            return not self.ready or self.ready[-1] is not None

    def _read_one(self, run: RunContext) -> None:
        found: Element | Exception | None
        try:
            with self.changed:
                run.wait(self.changed, lambda: len(self.ready) < self._size)
            found = self._source.next(run)
        except Exception as error:
            found = error
        with self.changed:
            self.ready.append(found)
            self.changed.notify_all()


@atexit.register
def _stop_all() -> None:
    """Stops the readers at exit, since a thread that is still inside XLA would crash Python."""
    readers = [thread for thread in threading.enumerate() if isinstance(thread, _Reader)]
    for reader in readers:
        reader.stop()
    for reader in readers:
        reader.join(1)


class _Prefetching(Cursor):
    def __init__(self, source: Cursor, size: int) -> None:
        self._source, self._size = source, size
        self._reader: _Reader | None = None

    def next(self, run: RunContext) -> Element | None:
        if (reader := self._reader) is None:
            reader = self._reader = _Reader(self._source, self._size, run.resources)
            weakref.finalize(self, reader.stop)
            run.resources.threads.add(reader)
            reader.start()
        with reader.changed:
            run.wait(reader.changed, lambda: reader.ready)
            if reader.ready[0] is None:
                return None
            found = reader.ready.popleft()
            reader.changed.notify_all()
        if isinstance(found, Exception):
            raise found
        return found

    def close(self) -> None:
        self._reader.stop() if self._reader else self._source.close()


class _PrefetchInputs(Reads, family=True):
    buffer_size: SideInput


class PrefetchDataset(DatasetOp, _PrefetchInputs):
    """Reads a dataset ahead on a thread, keeping `buffer_size` elements ready, or two for -1."""

    def check(self) -> None:
        super().check()
        check_integers(self.buffer_size)

    def recipe(self, run: RunContext, at: Operation, source: Recipe, buffer_size: Array) -> Recipe:
        size = _AUTOMATIC if buffer_size == -1 else int(buffer_size)
        if size < 0:
            raise ValueFault(f"the buffer's size is from 0 up, or -1, not {size}")
        return Recipe(
            source.components,
            source.count,
            lambda: _Prefetching(source.start(), size) if size else source.start(),
        )
