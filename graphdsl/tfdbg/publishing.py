"""Takes what a session's debug ops publish to their URLs."""

import contextlib
import functools
import itertools
import warnings
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, cast

from graphdsl.errors import GraphError, ResourceExhaustedError, UnavailableError
from graphdsl.ir.dtypes import Array
from graphdsl.ir.graph import Graph
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.regions import nested
from graphdsl.ir.resources import HostRun
from graphdsl.ir.sites import here
from graphdsl.taps.probes import DebugOp
from graphdsl.taps.tapping import Detached
from graphdsl.taps.urls import server_of
from graphdsl.tfdbg import events, layout
from graphdsl.tfdbg.folders import Folder

if TYPE_CHECKING:
    from graphdsl.tfdbg.streams import Stream


def _tap(operation: Operation) -> DebugOp:
    return cast(DebugOp, operation.signature.op)


class Publisher:
    """A session's folders and channels. `device` is what the debugger is to call its device."""

    def __init__(self, graph: Graph, device: str, limit: int, trusts_files: bool) -> None:
        self.graph, self.device = graph, device
        self._limit, self._trusts_files = limit, trusts_files
        self.runs = itertools.count()
        self.outlets: dict[int, dict[str, Folder | Stream]] = {}
        """Those that are open, by the id of the run."""
        self._folders: dict[str, Folder] = {}
        self._channels: dict[str, Any] = {}
        self._names: set[str] = set()
        self._whole: tuple[object, bytes] = None, b""

    def allows(self, operation: Operation) -> bool:
        return self._trusts_files or not operation.site.is_loaded or type(operation) is Detached

    def publication(
        self,
        operations: Sequence[Operation],
        feeds: Sequence[Output] = (),
        fetches: Sequence[Output | Operation] = (),
    ) -> "Publication":
        return Publication(self, operations, feeds, fetches)

    def publish(self, run: HostRun, at: Operation, value: Array) -> None:
        if not self.allows(at):
            return
        tap = _tap(at)
        with contextlib.ExitStack() as stack:
            if id(run) not in self.outlets:  # in a dataset's function, which outlives the run
                stack.enter_context(self.publication([at]).opened(run))
            for url in tap.live_urls():
                try:
                    self.outlets[id(run)][url].publish(tap.key, self.device_of(tap), value)
                except events.TooLargeError as error:
                    reason = f"it cannot be published to {url!r}: {error}"
                    raise ResourceExhaustedError(here(reason, tap.key.node)) from None

    def device_of(self, tap: DebugOp) -> str:
        return tap.device_name or self.device

    def folder(self, url: str) -> Folder:
        return self._folders.get(url) or self._folders.setdefault(url, Folder(url, self._limit))

    def whole_graph(self, published: set[str]) -> bytes:
        """Every op, so that the dumps of different runs can share a folder."""
        self._names |= {name for name in published if name not in self.graph}
        if self._whole[0] != (state := (len(self.graph), len(self._names))):
            graph = events.graph_of(nested(self.graph.operations), self._names, layout.escaped)
            self._whole = state, graph.SerializeToString()
        return self._whole[1]

    def stream(self, url: str, run: HostRun) -> tuple["Stream", object]:
        """A new stream, and a mark that changes when the server may be a new one."""
        from graphdsl.tfdbg import streams  # grpc takes a while to import

        channel = self._channels.get(url) or self._channels.setdefault(url, streams.connect(url))
        return streams.Stream(url, channel, run), channel

    def forget(self, url: str) -> None:
        self._channels.pop(url, None)  # it closes once no stream uses it


class Publication:
    """The debug ops of one plan."""

    def __init__(
        self,
        publisher: Publisher,
        operations: Sequence[Operation],
        feeds: Sequence[Output],
        fetches: Sequence[Output | Operation],
    ) -> None:
        self._publisher, self._steps = publisher, itertools.count()
        self._taps: dict[str, list[DebugOp]] = {}
        for operation in operations:
            if publisher.allows(operation):
                for url in dict.fromkeys(_tap(operation).debug_urls):
                    self._taps.setdefault(url, []).append(_tap(operation))
            else:
                _warn_of(operation)
        self._details = {
            "input_names": [x.name for x in feeds],
            "output_names": [x.name for x in fetches if isinstance(x, Output)],
            "target_nodes": [op.name for op in fetches if isinstance(op, Operation)],
        }
        self._has_graph: dict[str, object] = {}

    @functools.cached_property
    def _nodes(self) -> set[str]:
        return {tap.key.node for taps in self._taps.values() for tap in taps}

    @contextlib.contextmanager
    def opened(self, run: HostRun) -> Iterator[None]:
        """Tells every URL that a run starts, before it has changed anything."""
        publisher, streams = self._publisher, list["Stream"]()
        details = self._details | {
            "session_run_index": next(publisher.runs),
            "executor_step_index": next(self._steps),
        }
        outlets = publisher.outlets[id(run)] = {}
        try:
            for url, taps in self._taps.items():
                if server_of(url):
                    outlets[url], server = stream, _ = publisher.stream(url, run)
                    streams.append(stream)
                    if self._has_graph.get(url) is not server:
                        stream.send_graph(self._graph_with(taps), publisher.device)
                        self._has_graph[url] = server
                    stream.start(details)
                else:
                    outlets[url] = folder = publisher.folder(url)
                    devices = set(map(publisher.device_of, taps))
                    folder.start(publisher.whole_graph(self._nodes), devices, details)
            try:
                yield
            except GraphError:  # what led up to a failure is what the user wants to see
                for stream in streams:
                    with contextlib.suppress(GraphError):
                        stream.finish()
                raise
            for stream in streams:
                stream.finish()
        except UnavailableError:
            for stream in streams:
                publisher.forget(stream.url)
            raise
        finally:
            del publisher.outlets[id(run)]
            for stream in streams:
                stream.close()

    def _graph_with(self, taps: Sequence[DebugOp]) -> bytes:
        graph = events.graph_of(nested(self._publisher.graph.operations), self._nodes)
        events.add_taps(graph, taps)
        return bytes(graph.SerializeToString())


def _warn_of(operation: Operation) -> None:
    listed = ", ".join(map(repr, _tap(operation).debug_urls))
    warnings.warn_explicit(
        f"{operation.name} came from a file, so it does not publish to {listed}; "
        "to let it, use Session(allow_debug_urls=True) or graphdsl run --allow-debug-urls",
        UserWarning,
        operation.file,
        operation.line,
    )
