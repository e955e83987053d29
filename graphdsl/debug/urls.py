"""Where tensors are published, under which keys, and which gates are open."""

import re
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from graphdsl.ir import names
from graphdsl.ir.opdef.constraints import Fault

_SERVER = re.compile(r"grpc://([\w.-]+|\[[0-9A-Fa-f:.]+\]):([0-9]{1,5})(/[^\0]*)?", re.ASCII)
_FOLDER = re.compile(r"file://[^\0\ud800-\udfff]+")
_TENSOR = re.compile(rf"({names.PATH})(?::([0-9]{{1,9}}))?")


class Key(NamedTuple):
    """Identifies what is published: a node, one of its outputs, and a debug op."""

    node: str
    slot: int
    debug_op: str

    @property
    def tensor(self) -> str:
        return f"{self.node}:{self.slot}"

    def __str__(self) -> str:
        return f"{self.tensor}:{self.debug_op}"


def key_of(tensor_name: str, debug_op: str) -> Key:
    if not (match := _TENSOR.fullmatch(tensor_name)):
        raise Fault(f"tensor_name must be like 'dense/y' or 'dense/y:0', not {tensor_name!r}")
    return Key(match[1], int(match[2] or 0), debug_op)


def server_of(url: str) -> tuple[str, str] | None:
    """The address and the path in a gRPC URL."""
    match = _SERVER.fullmatch(url)
    is_valid = match and 0 < int(match[2]) < 2**16
    return (f"{match[1]}:{match[2]}", match[3] or "") if match and is_valid else None


def folder_of(url: str) -> Path:
    return Path(unquote(url.removeprefix("file://")))


def check_url(url: str) -> None:
    if not server_of(url) and not (url.startswith("file://") and _FOLDER.fullmatch(unquote(url))):
        raise Fault(f"a debug URL is file://FOLDER or grpc://HOST:PORT, not {url!r}")


gates: dict[tuple[str, Key], bool] = {}
"""The open gates of this process, each with whether it is a breakpoint."""


def is_live(url: str, key: Key | None, gated: bool) -> bool:
    """Whether `key` is published to `url` now. Only a gated gRPC URL can be closed."""
    return not gated or not url.startswith("grpc://") or (url, key) in gates
