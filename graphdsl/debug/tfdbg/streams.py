"""Sends events to a `grpc://` URL, on one stream for each run."""

import contextlib
import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakSet

from graphdsl.debug import urls
from graphdsl.debug.tfdbg import events, service
from graphdsl.debug.tfdbg.service import ANY_LENGTH, CHUNK_BYTES, grpc
from graphdsl.errors import GraphError, UnavailableError
from graphdsl.formats.protos import Event
from graphdsl.host.context import RunContext
from graphdsl.host.waits import POLL_SECONDS
from graphdsl.ir.locations import here, printable
from graphdsl.ir.types.dtypes import Array

PATIENCE = 5  # seconds for a server to answer the start of a run
_MOST_WAITING = 8  # events
_MOST_LISTED = 5000  # gates
_FAILURES = {
    grpc.StatusCode.UNAVAILABLE: "cannot be reached: it is not running, or has stopped",
    grpc.StatusCode.CANCELLED: "has stopped",
    grpc.StatusCode.UNIMPLEMENTED: "is a gRPC server of another kind",
}


class Server:
    """The gRPC channel to one debug server, and a record of the graphs already sent to it."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._address, self._path = urls.server_of(url) or ("", "")
        self._connect()

    def _connect(self) -> None:
        # With a pool of its own, a new channel does not sit out the back-off of one that failed.
        options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
        self._channel = grpc.insecure_channel(f"dns:///{self._address}", [*options, ANY_LENGTH])
        self._sent = WeakSet[events.Shown]()

    @contextlib.contextmanager
    def opened(
        self, run: RunContext, shown: events.Shown, details: dict[str, Any]
    ) -> Iterator[events.Outlet]:
        stream = Stream(self._url, self._channel, run)
        try:
            if shown not in self._sent:
                events.add_taps(graph := shown.graph_def(), shown.taps)
                stream.send_graph(graph.SerializeToString(), shown.device)
                self._sent.add(shown)
            gates = _listed([tap.key for tap in shown.taps if tap.gated_grpc])
            stream.start(details | {"grpc_path": self._path, service.GATES_KEY: gates})
            try:
                yield stream.publish
            except GraphError:  # what led up to a failure is what the user wants to see
                with contextlib.suppress(GraphError):
                    stream.finish()
                raise
            stream.finish()
        except UnavailableError:
            self._connect()
            raise
        finally:
            stream.close()


def _listed(gates: list[urls.Key]) -> list[urls.Key]:
    """The first gates, as many as leave the start of a run within any server's limit."""
    lengths = itertools.accumulate(len(key.node) for key in gates[:_MOST_LISTED])
    return [key for key, length in zip(gates, lengths, strict=False) if length < CHUNK_BYTES // 2]


class Stream:
    """One run's stream of events to a debug server.

    gRPC's calls block, so they are on other threads, and the run waits where it can be cancelled.
    """

    def __init__(self, url: str, channel: grpc.Channel, run: RunContext) -> None:
        self.url, self._run = url, run
        self._changed = threading.Condition()
        self._outbox = deque[bytes | None]()
        self._replies, self._is_over, self._failure = 0, False, ""
        send: Any = channel.stream_stream(
            f"/{service.NAME}/{service.METHOD}", response_deserializer=service.Reply.FromString
        )
        self._call = send(self._requests())
        threading.Thread(target=self._read, name="graphdsl-debug", daemon=True).start()

    def send_graph(self, graph: bytes, device: str) -> None:
        when, starts = events.now(), range(0, len(graph), CHUNK_BYTES)
        label = f"{events.hash_of(graph)},{device},{when}"
        chunks = (
            f"{label}|{i}|{len(starts)}|".encode() + graph[start : start + CHUNK_BYTES]
            for i, start in enumerate(starts)
        )
        self._exchange((Event(wall_time=when, graph_def=c) for c in chunks), PATIENCE * len(starts))

    def start(self, details: dict[str, Any]) -> None:
        """Announces the run, and waits for the reply that sets its gates."""
        self._exchange(iter([events.start_of_run(details)]), PATIENCE)

    def publish(self, key: urls.Key, device: str, array: Array) -> None:
        chunks = events.of_tensor(key, device, array, CHUNK_BYTES)
        if urls.gates.get((self.url, key)):  # a breakpoint
            self._exchange(chunks, None)
        else:
            self._send(chunks, None)

    def finish(self) -> None:
        """Waits until the server has taken everything."""
        with self._changed:
            self._outbox.append(None)
            self._changed.notify_all()
            self._wait(lambda: self._is_over and not self._failure, None)

    def close(self) -> None:
        self._call.cancel()

    def _exchange(self, sent: Iterator[Any], patience: float | None) -> None:
        before = self._replies
        self._send(sent, patience)
        with self._changed:
            self._wait(lambda: self._replies > before, patience)

    def _send(self, sent: Iterator[Any], patience: float | None) -> None:
        for event in sent:
            content = event.SerializeToString()
            with self._changed:
                self._wait(
                    lambda: len(self._outbox) < _MOST_WAITING and not self._is_over, patience
                )
                self._outbox.append(content)
                self._changed.notify_all()

    def _wait(self, is_ready: Callable[[], bool], patience: float | None) -> None:
        start = time.monotonic()
        while not is_ready():
            if self._is_over:
                raise self._unavailable(self._failure or "ended the stream early")
            if patience and time.monotonic() - start > patience:
                raise self._unavailable(f"has not answered in {patience} seconds")
            self._run.check()
            self._changed.wait(POLL_SECONDS)

    def _unavailable(self, what: str) -> UnavailableError:
        return UnavailableError(
            here(f"the debug server at {self.url!r} {what}", hint="`graphdsl listen` starts one")
        )

    def _requests(self) -> Iterator[bytes]:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._outbox or self._is_over)
                content = None if self._is_over else self._outbox.popleft()
                self._changed.notify_all()
            if content is None:
                return
            yield content

    def _read(self) -> None:
        try:
            for reply in self._call:
                for change in reply.changes:
                    gate = self.url, urls.Key(change.node_name, change.output_slot, change.debug_op)
                    if change.state == service.CLOSED:
                        urls.gates.pop(gate, None)
                    elif change.state in (service.OPEN, service.BREAKPOINT):
                        urls.gates[gate] = change.state == service.BREAKPOINT
                with self._changed:
                    self._replies += 1
                    self._changed.notify_all()
        except grpc.RpcError as error:
            cause = printable((error.details() or error.code().name)[:300])
            self._failure = _FAILURES.get(error.code(), f"failed: {cause}")
        finally:
            with self._changed:
                self._is_over = True
                self._changed.notify_all()
