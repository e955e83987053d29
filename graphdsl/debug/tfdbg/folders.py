"""Writes dumps to a `file://` URL."""

import contextlib
import functools
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from graphdsl.debug.tfdbg import events, layout
from graphdsl.debug.urls import Key, folder_of
from graphdsl.errors import ResourceExhaustedError
from graphdsl.formats import disk
from graphdsl.formats.protos import DecodeError, Event, GraphDef
from graphdsl.ir.locations import here
from graphdsl.ir.types.dtypes import Array

_LARGEST_TENSOR = 2**31 - 2**20  # bytes; protobuf reads no message of 2 GiB


class Folder:
    """A session's writer for one dump folder, whose files may take `limit` bytes in all."""

    def __init__(self, url: str, limit: int) -> None:
        self.url, self.limit = url, limit
        self._root = folder_of(url)
        self._lock = threading.RLock()
        self._used: int | None = None
        self._graphs = WeakKeyDictionary[events.Shown, list[Path]]()

    @contextlib.contextmanager
    def opened(
        self, run: object, shown: events.Shown, details: dict[str, Any]
    ) -> Iterator[events.Outlet]:
        with self._lock, disk.writing(self.url):
            if not all(map(Path.exists, known := self._graphs.get(shown, []))) or not known:
                devices = {tap.device_name or shown.device for tap in shown.taps}
                self._graphs[shown] = [self._merged_graph(shown, device) for device in devices]
        event = events.start_of_run(details)
        start = int(event.wall_time)
        self._write(f"{layout.METADATA}{details['session_run_index']:014}_{start}", event)
        yield functools.partial(self._publish, start)

    def _merged_graph(self, shown: events.Shown, device: str) -> Path:
        """Merges the graph with the device's earlier ones into one file, and returns its path.

        TensorFlow's reader takes any one graph, and needs every dumped node to be in it.
        """
        graph, folder = shown.graph_def(layout.escaped), layout.device_folder(device)
        names, earlier = {node.name for node in graph.node}, {}
        for path in sorted((self._root / folder).glob(f"{layout.GRAPH}*")):
            with contextlib.suppress(DecodeError):
                earlier[path] = GraphDef.FromString(Event.FromString(path.read_bytes()).graph_def)
                graph.node.extend(node for node in earlier[path].node if node.name not in names)
                names.update(node.name for node in earlier[path].node)
        if [_by_name(each) for each in earlier.values()] == [_by_name(graph)]:
            return next(iter(earlier))
        content, when = graph.SerializeToString(), events.now()
        name = f"{folder}/{layout.GRAPH}{events.hash_of(content)}_{when}"
        self._write(name, Event(wall_time=when, graph_def=content))
        for path in earlier:
            path.unlink(missing_ok=True)
        return self._root / name

    def _publish(self, start: int, key: Key, device: str, array: Array) -> None:
        event, *more = events.of_tensor(key, device, array, _LARGEST_TENSOR, start)
        if more:
            raise events.TooLargeError("a file holds a tensor of under 2 GiB")
        name = f"{layout.escaped(key.node)}_{key.slot}_{key.debug_op}_{int(event.wall_time)}"
        self._write(f"{layout.device_folder(device)}/{name}", event)

    def _write(self, name: str, event: Any) -> None:
        """Writes an event to a file atomically, so that a reader never sees part of one."""
        content, path = event.SerializeToString(), self._root / name
        draft = self._root / f".draft-{os.getpid()}-{int(event.wall_time)}"
        with disk.writing(self.url):
            self._reserve(len(content))
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                draft.write_bytes(content)
                draft.replace(path)
            except BaseException:
                with contextlib.suppress(OSError):
                    draft.unlink()
                raise

    def _reserve(self, size: int) -> None:
        with self._lock:
            if self._used is None or self._used + size > self.limit:  # some may have been deleted
                files = (*self._root.glob("_tfdbg_*"), *self._root.glob(f"{layout.DEVICE}*/**/*"))
                self._used = sum(file.stat().st_size for file in files if file.is_file())
            if self._used + size > self.limit:
                reason = (
                    f"{self.url!r} holds {self._used:,} bytes of dumps, and {size:,} more would "
                    f"pass its limit of {self.limit:,}"
                )
                hint = "watch fewer tensors, delete old dumps, or raise Session(dump_limit=)"
                raise ResourceExhaustedError(here(reason, hint=hint))
            self._used += size


def _by_name(graph: Any) -> dict[str, Any]:
    return {node.name: node for node in graph.node}
