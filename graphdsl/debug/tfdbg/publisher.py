"""Delivers the results of a session's debug ops to their URLs."""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, TypeAlias, cast
from weakref import WeakKeyDictionary

from graphdsl.debug.probes import Probe
from graphdsl.debug.urls import server_of
from graphdsl.errors import ResourceExhaustedError
from graphdsl.host.context import RunContext
from graphdsl.host.op import resources_of
from graphdsl.host.resources import Request, Resource, Resources
from graphdsl.ir.locations import here
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.types.dtypes import Array

if TYPE_CHECKING:
    from graphdsl.debug.taps import DebugOp
    from graphdsl.debug.tfdbg import events
    from graphdsl.debug.tfdbg.folders import Folder
    from graphdsl.debug.tfdbg.streams import Server

_Opener: TypeAlias = Callable[[RunContext], contextlib.AbstractContextManager[None]]


def _tap(operation: Operation) -> DebugOp:
    return cast("DebugOp", operation.signature.op)


class Publisher(Resource):
    """The resource that holds a session's dump folders and debug servers, and announces runs."""

    def __init__(self, resources: Resources) -> None:
        settings, platform = resources.settings, resources.executor.placement.platform
        self._graph, self._limit = resources.graph, settings.dump_limit
        self._trusts_files = settings.allow_debug_urls
        self._device = (
            f"/job:localhost/replica:0/task:0/device:{platform.upper()}:{settings.device}"
        )
        self._runs, self._lock = itertools.count(), threading.Lock()
        self._places: dict[str, Folder | Server] = {}
        self._openers: WeakKeyDictionary[Request, _Opener] = WeakKeyDictionary()
        self._alone = functools.cache(lambda operation: self._opener([operation]))

    def during(self, request: Request, run: RunContext) -> contextlib.AbstractContextManager[None]:
        if run.is_dry:
            return contextlib.nullcontext()
        if request not in self._openers:
            own = [op for op in request.host_ops if Publisher in resources_of([op])]
            self._openers.setdefault(request, self._opener(own, request.feeds, request.fetches))
        return self._openers[request](run)

    def _opener(
        self,
        operations: Sequence[Operation],
        feeds: Sequence[Output] = (),
        fetches: Sequence[Output | Operation] = (),
    ) -> _Opener:
        """A function that opens the URLs of these debug ops for one run of their plan."""
        from graphdsl.debug.tfdbg import events  # it needs an extra

        taps: dict[str, list[DebugOp]] = {}
        for operation in operations:
            if self._allows(operation):
                for url in dict.fromkeys(_tap(operation).debug_urls):
                    taps.setdefault(url, []).append(_tap(operation))
            else:
                _warn_of(operation)
        details = {
            "input_names": [x.name for x in feeds],
            "output_names": [x.name for x in fetches if isinstance(x, Output)],
            "target_nodes": [op.name for op in fetches if isinstance(op, Operation)],
        }
        shown = {url: events.Shown(self._graph, self._device, own) for url, own in taps.items()}
        return functools.partial(self._opened, shown, details, itertools.count())

    @contextlib.contextmanager
    def _opened(
        self,
        shown: dict[str, events.Shown],
        details: dict[str, list[str]],
        steps: Iterator[int],
        run: RunContext,
    ) -> Iterator[None]:
        """Tells every URL that a run starts, before the run has changed anything."""
        counts = {"session_run_index": next(self._runs), "executor_step_index": next(steps)}
        before = run.notes.get(Publisher, {})
        with contextlib.ExitStack() as stack:
            run.notes[Publisher] = before | {
                url: stack.enter_context(self._place(url).opened(run, own, details | counts))
                for url, own in shown.items()
                if url not in before
            }
            try:
                yield
            finally:
                run.notes[Publisher] = before

    def publish(self, run: RunContext, at: Operation, value: Array) -> None:
        """Sends a debug op's result to each of its URLs whose gate is open."""
        from graphdsl.debug.tfdbg import events

        if not self._allows(at):
            return
        tap, urls = _tap(at), _tap(at).live_urls()
        # A dataset's function is called in later runs, which need not have its URLs.
        is_open = run.notes.get(Publisher, {}).keys() >= set(urls)
        with contextlib.nullcontext() if is_open else self._alone(at)(run):
            for url in urls:
                try:
                    run.notes[Publisher][url](tap.key, tap.device_name or self._device, value)
                except events.TooLargeError as error:
                    reason = f"it cannot be published to {url!r}: {error}"
                    raise ResourceExhaustedError(here(reason, tap.key.node)) from None

    def close(self) -> None:
        with self._lock:
            self._places = {}  # a channel closes once no stream uses it

    def _allows(self, operation: Operation) -> bool:
        return self._trusts_files or not operation.location.is_loaded or type(operation) is Probe

    def _place(self, url: str) -> Folder | Server:
        with self._lock:
            if url not in self._places:
                if server_of(url):
                    from graphdsl.debug.tfdbg.streams import Server  # grpc takes a while to import

                    self._places[url] = Server(url)
                else:
                    from graphdsl.debug.tfdbg.folders import Folder

                    self._places[url] = Folder(url, self._limit)
            return self._places[url]


def _warn_of(operation: Operation) -> None:
    listed = ", ".join(map(repr, _tap(operation).debug_urls))
    warnings.warn_explicit(
        f"{operation.name} came from a file, so it does not publish to {listed}; "
        "to let it, use Session(allow_debug_urls=True) or graphdsl run --allow-debug-urls",
        UserWarning,
        operation.file,
        operation.line,
    )
