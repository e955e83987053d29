"""An ONNX model from a file, with an error that says what is wrong with any other."""

from pathlib import Path
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError

from graphdsl.formats import disk
from graphdsl.formats.onnx import weights
from graphdsl.formats.onnx.messages import opsets_of
from graphdsl.formats.onnx.package import onnx
from graphdsl.formats.onnx.upgrades import OLDEST_OPSET, upgraded

NEWEST_OPSET = 29
_LARGEST_MESSAGE = 2**31 - 1  # protobuf's own limit
LFS_POINTER = b"version https://git-lfs"
LFS_HINT = "fetch the file itself, with git lfs pull"


class Model(NamedTuple):
    """A ModelProto whose large weights are held apart, and the file that it came from."""

    message: Any
    weights: list[bytes]
    file: Path


def parsed(file: Path) -> Model:
    """The model, with its standard ops at an opset that the converters know."""
    with disk.reading(file):
        if file.stat().st_size > _LARGEST_MESSAGE:
            raise disk.unreadable(file, "an ONNX file is at most 2 GB, so this is not one")
        with file.open("rb") as opened:
            content, taken = weights.split(opened)
    if content.removeprefix(b"\xef\xbb\xbf").startswith(LFS_POINTER):
        raise disk.unreadable(file, "this is a Git LFS pointer, not the model", LFS_HINT)
    try:
        model = onnx.ModelProto.FromString(content)
    except DecodeError:
        raise disk.unreadable(file, "it is cut short or damaged, or is not an ONNX model") from None
    del content
    if not model.HasField("graph") or not model.opset_import:
        lack = "opset" if model.HasField("graph") else "graph"
        raise disk.unreadable(file, f"it has no {lack}, so it is cut short or is not an ONNX model")
    opset = opsets_of(model).get("", OLDEST_OPSET)
    if opset > (newest := min(NEWEST_OPSET, onnx.defs.onnx_opset_version())):
        reason = f"it uses opset {opset}, and the newest that can be read here is {newest}"
        raise disk.unreadable(
            file, reason, "export it at an older opset, or upgrade onnx and graphdsl"
        )
    return Model(upgraded(file, model, opset) if opset < OLDEST_OPSET else model, taken, file)
