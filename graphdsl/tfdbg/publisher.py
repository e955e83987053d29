"""Takes what a session's debug ops publish to their URLs."""

import contextlib
import functools
import itertools
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, cast

from graphdsl.errors import ResourceExhaustedError
from graphdsl.host.resources import HostRun
from graphdsl.ir.graph import Graph
from graphdsl.ir.locations import here
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.types.dtypes import Array
from graphdsl.taps.probes import Detached
from graphdsl.taps.taps import DebugOp
from graphdsl.taps.urls import server_of
from graphdsl.tfdbg import events
from graphdsl.tfdbg.folders import Folder

if TYPE_CHECKING:
    from graphdsl.tfdbg.streams import Server


def _tap(operation: Operation) -> DebugOp:
    return cast(DebugOp, operation.signature.op)


class Publisher:
    """A session's folders and servers. `device` is what the debugger is to call its device."""

    def __init__(self, graph: Graph, device: str, limit: int, trusts_files: bool) -> None:
        self._graph, self._device = graph, device
        self._limit, self._trusts_files = limit, trusts_files
        self._runs, self._lock = itertools.count(), threading.Lock()
        self._places: dict[str, Folder | Server] = {}
        self._alone = functools.cache(lambda operation: self.opener([operation]))

    def opener(
        self,
        operations: Sequence[Operation],
        feeds: Sequence[Output] = (),
        fetches: Sequence[Output | Operation] = (),
    ) -> Callable[[HostRun], contextlib.AbstractContextManager[None]]:
        """For a plan with these debug ops, what gives each of its runs their outlets."""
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
        run: HostRun,
    ) -> Iterator[None]:
        """Tells every URL that a run starts, before it has changed anything."""
        counts = {"session_run_index": next(self._runs), "executor_step_index": next(steps)}
        before = run.outlets
        with contextlib.ExitStack() as stack:
            run.outlets = before | {
                url: stack.enter_context(self._place(url).opened(run, own, details | counts))
                for url, own in shown.items()
                if url not in before
            }
            try:
                yield
            finally:
                run.outlets = before

    def publish(self, run: HostRun, at: Operation, value: Array) -> None:
        if not self._allows(at):
            return
        tap, urls = _tap(at), _tap(at).live_urls()
        # A dataset's function is called in later runs, which need not have its URLs.
        is_open = run.outlets.keys() >= set(urls)
        with contextlib.nullcontext() if is_open else self._alone(at)(run):
            for url in urls:
                try:
                    run.outlets[url](tap.key, tap.device_name or self._device, value)
                except events.TooLargeError as error:
                    reason = f"it cannot be published to {url!r}: {error}"
                    raise ResourceExhaustedError(here(reason, tap.key.node)) from None

    def close(self) -> None:
        with self._lock:
            self._places = {}  # a channel closes once no stream uses it

    def _allows(self, operation: Operation) -> bool:
        return self._trusts_files or not operation.location.is_loaded or type(operation) is Detached

    def _place(self, url: str) -> "Folder | Server":
        with self._lock:
            if url not in self._places:
                if server_of(url):
                    from graphdsl.tfdbg.streams import Server  # grpc takes a while to import

                    self._places[url] = Server(url)
                else:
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
