"""A GraphDef message from a file, with an error that says what is wrong with any other."""

import io
import mmap
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from google.protobuf import text_format

from graphdsl.errors import LoadError
from graphdsl.formats import disk, protos
from graphdsl.formats.graphdef import lookalikes
from graphdsl.ir.locations import Location

_LARGEST_MESSAGE = 2**31 - 1  # protobuf's own limit
_NODE = re.compile(r'\bnode\s*+:?\s*+[{<]\s*+name\s*+:\s*+"([^"\n]*)"')
_STARTS_AS_TEXT = re.compile(rb"(\xef\xbb\xbf)?(\s|#.*\n)*(node|versions|library)\s*:?\s*[{<]")


def parsed(file: Path) -> tuple[Any, Callable[[str], Location]]:
    """The message, and what gives the place of each node by its name."""
    if error := file.is_dir() and lookalikes.explained(file):
        raise error
    with disk.reading(file), file.open("rb") as opened:
        if (size := file.stat().st_size) > _LARGEST_MESSAGE:
            raise disk.unreadable(file, "a GraphDef is at most 2 GB, so this is not one")
        # Mapping spares a copy of all the weights. An empty file cannot be mapped.
        content = memoryview(
            mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) if size else b""
        )
    whole, lines = Location(str(file)), {}
    try:
        if file.suffix.lower() == ".pb":
            graph = _from_binary(file, content)
        else:
            text = io.StringIO(disk.decoded(bytes(content), file), newline=None).read()
            graph, lines = _from_text(file, text), _lines(text)
        if not graph.node:
            raise disk.unreadable(file, "it has no nodes, so it is empty or is not a GraphDef")
    except LoadError as error:
        raise lookalikes.explained(file, bytes(content)) or error from None
    return graph, lambda name: Location(str(file), lines[name]) if name in lines else whole


def _from_binary(file: Path, content: memoryview) -> Any:
    if _STARTS_AS_TEXT.match(content[:4096]):
        raise disk.unreadable(file, "this is a GraphDef in text", "rename it to end in .pbtxt")
    try:
        return protos.GraphDef.FromString(content)
    except protos.DecodeError:
        reason = "it is cut short or damaged, or is not a binary GraphDef"
        raise disk.unreadable(file, reason) from None


def _from_text(file: Path, text: str) -> Any:
    try:
        return text_format.Parse(text, protos.GraphDef())
    except text_format.ParseError as error:
        location = Location(str(file), error.GetLine() or 0, error.GetColumn() or 0)
        cause = re.sub(r"^\d+(:\d+)? : ('.*': )?", "", str(error).splitlines()[0])
        reason = f"it is cut short, or is not a GraphDef in text: {cause!r:.200}"
        raise LoadError([location.diagnostic("", reason)]) from None
    except (RecursionError, ValueError):
        raise disk.unreadable(file, "it nests too deeply, or has a value out of range") from None


def _lines(text: str) -> dict[str, int]:
    found, line, counted = {}, 1, 0
    for match in _NODE.finditer(text):
        line, counted = line + text.count("\n", counted, match.end()), match.end()
        found[match[1]] = line
    return found
