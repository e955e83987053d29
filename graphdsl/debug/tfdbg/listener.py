"""A small debug server."""

import contextlib
import fnmatch
import json
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from graphdsl.debug.tfdbg import events, service
from graphdsl.debug.tfdbg.service import grpc
from graphdsl.debug.tfdbg.values import Value, value_of
from graphdsl.debug.urls import Key, key_of
from graphdsl.errors import UnavailableError
from graphdsl.formats import protos
from graphdsl.ir.locations import here
from graphdsl.ir.opdef.constraints import Fault

_MOST_STREAMS = 16


class Listener:
    """A debug server that opens only the gates matching `patterns`, and reports what arrives."""

    def __init__(
        self,
        patterns: Sequence[str],
        on_note: Callable[[str], None],
        on_tensor: Callable[[Key, Value], None],
    ) -> None:
        self._patterns, self._on_note, self._on_tensor = patterns, on_note, on_tensor
        self._gates: dict[Key, bool] = {}
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def serving(self, port: int) -> Iterator[str]:
        """Serves on localhost within the block, and yields the URL. Port 0 picks a free port."""
        method: Any = grpc.stream_stream_rpc_method_handler(self._stream)
        handler = grpc.method_handlers_generic_handler(service.NAME, {service.METHOD: method})
        # If the port could be reused, two servers would share its streams.
        options = [("grpc.so_reuseport", 0), service.ANY_LENGTH]
        server = grpc.server(ThreadPoolExecutor(_MOST_STREAMS), [handler], options=options)
        try:
            port = server.add_insecure_port(f"127.0.0.1:{port}")
        except RuntimeError:
            raise UnavailableError(here(f"port {port} is in use, or is not allowed")) from None
        server.start()
        try:
            yield f"grpc://127.0.0.1:{port}"
        finally:
            server.stop(0).wait()

    def _stream(self, requests: Iterator[bytes], context: Any) -> Iterator[bytes]:
        parts: dict[object, list[Any]] = {}
        for content in requests:
            try:
                with self._lock:
                    reply = self._take(protos.Event.FromString(content), parts)
            except (ValueError, LookupError, TypeError, Fault, protos.DecodeError) as error:
                context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"a malformed event: {error}")
            if reply is not None:
                yield reply.SerializeToString()

    def _take(self, event: Any, parts: dict[object, list[Any]]) -> Any:
        if event.graph_def:
            label, _, count, piece = event.graph_def.split(b"|", 3)
            if pieces := _gathered(parts, label, piece, int(count)):
                self._learn(events.gates_in(protos.GraphDef.FromString(b"".join(pieces))))
                return service.Reply()
        elif event.summary.value:
            value = event.summary.value[0]
            count = json.loads(value.metadata.plugin_data.content)["numChunks"]
            if pieces := _gathered(parts, (value.node_name, event.wall_time), value.tensor, count):
                whole = pieces[0]
                whole.tensor_content = b"".join(piece.tensor_content for piece in pieces)
                whole.string_val.extend(item for piece in pieces[1:] for item in piece.string_val)
                tensor, _, debug_op = value.node_name.rpartition(":")
                self._on_tensor(key_of(tensor, debug_op), value_of(whole))
        elif event.log_message.message:
            run = json.loads(event.log_message.message)
            self._learn([Key(*each) for each in run.get(service.GATES_KEY, ())])
            fetches = ", ".join([*run["output_names"], *run["target_nodes"]])
            self._on_note(f"run {run['session_run_index']}: {fetches}")
            reply = service.Reply()
            for (node, slot, debug_op), is_open in self._gates.items():
                state = service.OPEN if is_open else service.CLOSED
                reply.changes.add(state=state, node_name=node, output_slot=slot, debug_op=debug_op)
            return reply
        return None

    def _learn(self, gates: Sequence[Key]) -> None:
        if new := [key for key in dict.fromkeys(gates) if key not in self._gates]:
            for key in new:
                names = key.node, key.tensor, str(key)
                self._gates[key] = any(fnmatch.filter(names, pattern) for pattern in self._patterns)
            self._on_note(
                f"{len(new)} new gates, of which {sum(map(self._gates.__getitem__, new))} open"
            )


def _gathered(parts: dict[object, list[Any]], label: object, part: Any, count: int) -> list[Any]:
    """Stores `part` under `label`. Returns all `count` parts once they have arrived, or else []."""
    parts.setdefault(label, []).append(part)
    return parts.pop(label) if len(parts[label]) >= count else []
