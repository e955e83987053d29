"""Writes dumps to a `file://` URL."""

import contextlib
import hashlib
import os
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from graphdsl.errors import ResourceExhaustedError
from graphdsl.formats import disk
from graphdsl.formats.protos import Event
from graphdsl.ir.dtypes import Array
from graphdsl.ir.sites import here
from graphdsl.taps.urls import Key
from graphdsl.tfdbg import events, layout

_LARGEST_TENSOR = 2**31 - 2**20  # bytes; protobuf reads no message of 2 GiB


class Folder:
    """One session's writing to a folder, whose dump files may take `limit` bytes in all."""

    def __init__(self, url: str, limit: int) -> None:
        self.url, self.limit = url, limit
        self._root = Path(unquote(url.removeprefix("file://")))
        self._lock = threading.Lock()
        self._used: int | None = None
        self._graphs: dict[str, tuple[bytes, Path]] = {}

    def start(self, graph: bytes, devices: Iterable[str], details: dict[str, Any]) -> None:
        """Each device keeps one graph, since TensorFlow's reader takes any that it finds."""
        for device in devices:
            written, old = self._graphs.get(device, (None, None))
            if written != graph or not old or not old.exists():
                when, number = events.now(), int.from_bytes(hashlib.sha256(graph).digest()[:8])
                name = f"{layout.device_folder(device)}/{layout.GRAPH}{number}_{when}"
                self._write(name, Event(wall_time=when, graph_def=graph))
                self._graphs[device] = graph, self._root / name
                if old:
                    with disk.writing(self.url):
                        old.unlink(missing_ok=True)
        event = events.start_of_run(details)
        number = details["session_run_index"]
        self._write(f"{layout.METADATA}{number:014}_{int(event.wall_time)}", event)

    def publish(self, key: Key, device: str, array: Array) -> None:
        event, *more = events.of_tensor(key, device, array, _LARGEST_TENSOR)
        if more:
            raise events.TooLargeError("a file holds a tensor of under 2 GiB")
        name = f"{layout.escaped(key.node)}_{key.slot}_{key.debug_op}_{int(event.wall_time)}"
        self._write(f"{layout.device_folder(device)}/{name}", event)

    def _write(self, name: str, event: Any) -> None:
        """A reader never sees a part of a file."""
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
