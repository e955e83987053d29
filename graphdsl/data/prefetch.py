"""Reading ahead on threads."""

from __future__ import annotations

import atexit
import threading
import weakref
from collections.abc import Callable

import attrs

from graphdsl.data.elements import Element, Elements
from graphdsl.data.recipes import (
    DatasetOp,
    Place,
    Read,
    Reads,
    Recipe,
    Stage,
    check_integers,
    outcome,
)
from graphdsl.errors import CancelledError
from graphdsl.host.context import Deadline, RunContext
from graphdsl.host.items import END, Halt, blames_value
from graphdsl.host.resources import Resources
from graphdsl.host.waits import Bell, Wait
from graphdsl.ir.nodes import Operation
from graphdsl.ir.opdef.constraints import ValueFault
from graphdsl.ir.opdef.fields import SideInput
from graphdsl.ir.types.dtypes import Array

_AUTOMATIC = 2  # elements


@attrs.define(eq=False)
class _Link:
    """One read of the source, from `place`. It stays for as long as some place leads to it."""

    index: int
    place: Place
    following: _Link | None = None
    found: tuple[Elements, Halt] | None = None
    unmapped: Element | None = None
    """An element whose function was stopped, such as by a lack of memory, and is to run again."""


class _Ticket:
    """What places hold of a stream. Its threads end when no place does."""

    def __init__(self, stream: _Stream) -> None:
        self.stream = stream

    def __del__(self) -> None:
        self.stream.stop()


class _Stream:
    """The threads that add links to a chain, up to the index `wanted`."""

    def __init__(self, recipe: Ahead, first: _Link, resources: Resources) -> None:
        self._recipe, self._last = recipe, first
        self.wanted = self.needed = 0
        self.asked, self.answered = Bell(), Bell()
        self._reading = threading.Lock()
        self._has_ended, self._peers = False, resources.threads
        self._unwanted = unwanted = threading.Event()
        is_closed = resources.closed.is_set
        deadline = Deadline(lambda: unwanted.is_set() or is_closed())
        self._run = RunContext(deadline, resources.weakly())

    def start(self) -> None:
        for _ in range(self._recipe.workers):
            self._peers.add(worker := _Worker(self))
            worker.start()

    def ask(self, wanted: int) -> None:
        if wanted > self.wanted:
            self.wanted = wanted
            self.asked.ring()

    def stop(self) -> None:
        self._unwanted.set()
        self.asked.ring()

    def work(self) -> None:
        try:
            while self._add_link():
                pass
        except CancelledError:
            pass
        finally:
            self._peers.discard(threading.current_thread())

    def _add_link(self) -> bool:
        with self._reading:
            if self._has_ended:
                return False
            self.asked.wait(lambda: self._last.index < self.wanted, self._run.check_now)
            link = self._last
            elements, halt, place = self._read(link.place)
            link.following = self._last = _Link(link.index + 1, place)
            self._has_ended = halt is END
        if elements and self._recipe.function:
            link.unmapped = elements[0]
            elements, halt = self._recipe.mapped(link, self._run)
        link.found = elements, halt
        if halt or link.index + 1 >= self.needed or self._recipe.function:
            self.answered.ring()
        return True

    def _read(self, place: Place) -> Read:
        while True:
            self._run.check_now()
            try:
                elements, halt, place = self._recipe.source.read(place, 1, self._run)
            except BaseException as error:
                return (), error, place
            if isinstance(halt, Wait):
                halt.bell.wait(halt.is_over, self._run.check_now)
            elif elements or halt:
                return elements, halt, place


class _Worker(threading.Thread):
    def __init__(self, stream: _Stream) -> None:
        super().__init__(target=stream.work, name="graphdsl prefetch", daemon=True)
        self.stream = weakref.ref(stream)


@atexit.register
def _stop_all() -> None:
    """Stops the workers at exit, since a thread that is still inside XLA would crash Python."""
    workers = [thread for thread in threading.enumerate() if isinstance(thread, _Worker)]
    for stream in filter(None, (worker.stream() for worker in workers)):
        stream.stop()
    for worker in workers:
        worker.join(1)


class Ahead(Stage):
    """Has threads read its source, `size` elements past those asked for, and apply any `function`.

    Its place is the source's as of the last element that it gave, whatever the threads have read.
    """

    KIND = "ahead"

    size: int
    function: Callable[[Element, RunContext], Element] | None = None
    workers: int = 1

    def read(self, place: Place, count: int, run: RunContext) -> Read:
        if place.live is None:
            # Nothing is asked for until the caller has kept this place, or it might be lost.
            first = _Link(0, place.sources[0])
            ticket = _Ticket(_Stream(self, first, run.resources))
            ticket.stream.start()
            return (), None, place._replace(live=(ticket, first))
        (ticket, link), elements = place.live, list[Element]()
        halt: Halt = None
        stream, source = ticket.stream, place.sources[0]
        stream.needed = link.index + count
        stream.ask(stream.needed)
        while len(elements) < count and not halt:
            if link.found is None:
                halt = None if elements else Wait(stream.answered, lambda link=link: link.found)  # type: ignore[misc]
                break
            found, halt = link.found
            if link.unmapped:  # its error has been reported once, and then it is tried again
                found, halt = self.mapped(link, run) if halt is None else (found, halt)
                if link.unmapped:
                    link.found = (), None
                    break
                link.found = found, halt
            elements += found
            source = link.following.place
            link = link if halt is END else link.following
        stream.ask(link.index + self.size)
        return elements, halt, Place(None, (source,), (ticket, link))

    def mapped(self, link: _Link, run: RunContext) -> tuple[Elements, Halt]:
        assert self.function
        found = outcome(self.function, run, link.unmapped, run.apart())
        if not isinstance(found, BaseException):
            link.unmapped = None
            return [found], None
        link.unmapped = None if blames_value(found) else link.unmapped
        return (), found


class _Through(Stage):
    KIND = Ahead.KIND

    def read(self, place: Place, count: int, run: RunContext) -> Read:
        elements, halt, source = self.source.read(place.sources[0], count, run)
        return elements, halt, Place(None, (source,))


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
        return Ahead(at=at, source=source, size=size) if size else _Through(at=at, source=source)
