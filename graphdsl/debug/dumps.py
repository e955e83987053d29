"""Reads a folder of dumps that graphdsl or TensorFlow wrote."""

import bisect
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs

from graphdsl.debug.tfdbg import layout
from graphdsl.debug.tfdbg.values import Value, value_of
from graphdsl.debug.urls import folder_of
from graphdsl.formats import disk

_METADATA = re.compile(rf"{layout.METADATA}[0-9]+_([0-9]{{1,20}})(-[0-9]+)?")


@attrs.frozen
class DumpedTensor:
    """One record of a dump: what `debug_op` published for the tensor `name`.

    `time` is in Unix microseconds, and `path` is the record's file. `run` and `value` read that
    file each time they are used.
    """

    name: str
    debug_op: str
    time: int
    path: Path
    _starts: Sequence[int] = attrs.field(repr=False, eq=False)

    @property
    def run(self) -> int:
        """The position of this record's run among the folder's runs, counted from 0."""
        start = _event(self.path).step or self.time  # TensorFlow's dumps leave `step` unset
        return max(bisect.bisect_right(self._starts, start) - 1, 0)

    @property
    def value(self) -> Value:
        """The published array, or an OpaqueTensor for one of TensorFlow's that has no array.

        Raises LoadError if the file is missing or damaged.
        """
        try:
            return value_of(_published(self.path).tensor)
        except ValueError as error:
            raise disk.unreadable(self.path, f"its tensor cannot be read: {error}") from None


def read_dump(folder: disk.PathLike) -> list[DumpedTensor]:
    """A DumpedTensor for each record in a dump, in the order in which they were published.

    `folder` is a path or a `file://` URL that a watch or a debug op wrote to. Values are read only
    when asked for. Raises LoadError if the folder holds no dump. `watch` has an example.
    """
    is_url = isinstance(folder, str) and folder.startswith("file://")
    root = disk.as_path(folder_of(str(folder)) if is_url else folder)
    with disk.reading(root):
        names = os.listdir(root)
        devices = [root / name for name in names if name.startswith(layout.DEVICE)]
        runs = sorted((int(m[1]), m[0]) for name in names if (m := _METADATA.fullmatch(name)))
        files = [(device, path) for device in devices for path in device.rglob("*")]
        files = [(device, path) for device, path in files if path.is_file()]
    if not devices and not runs:
        hint = "give the folder that the file:// URL names"
        raise disk.unreadable(root, "it holds no dump of tensors", hint)
    if runs:
        _check_version(root / runs[-1][1])
    starts, found = [start for start, _ in runs], []
    for device, path in files:
        if match := layout.TENSOR.fullmatch(path.relative_to(device).as_posix()):
            node = _published(path).tag if layout.ESCAPE in match[1] else match[1]
            tensor = DumpedTensor(f"{node}:{match[2]}", match[3], int(match[4]), path, starts)
            found.append(((tensor.time, int(match[5] or 0), path), tensor))
    return [tensor for _, tensor in sorted(found)]


def _event(path: Path) -> Any:
    from graphdsl.formats import protos  # only now, since it needs an extra

    with disk.reading(path):
        content = path.read_bytes()
    try:
        return protos.Event.FromString(content)
    except protos.DecodeError:
        raise disk.unreadable(path, "it is cut short, or is not an event of a dump") from None


def _published(path: Path) -> Any:
    if not (values := _event(path).summary.value):
        raise disk.unreadable(path, "it holds no tensor")
    return values[0]


def _check_version(path: Path) -> None:
    try:
        details = dict(json.loads(_event(path).log_message.message))
    except (ValueError, TypeError, RecursionError):
        raise disk.unreadable(path, "it does not describe a run") from None
    if (version := details.get(layout.VERSION_KEY, layout.VERSION)) != layout.VERSION:
        reason = f"the dump is version {version!r:.20}, but this graphdsl reads {layout.VERSION}"
        raise disk.unreadable(path, reason, "upgrade graphdsl")
