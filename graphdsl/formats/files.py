"""Saves and loads graphs, in the format that the file's suffix names."""

import functools
import importlib
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np

from graphdsl.errors import InvalidArgumentError
from graphdsl.formats import disk, tensors
from graphdsl.formats.graphdef import lookalikes
from graphdsl.formats.text.reader import Reader
from graphdsl.formats.text.writer import ExactWriter, dumps
from graphdsl.ir.graph import Graph, as_graph
from graphdsl.ir.locations import here
from graphdsl.ir.nodes import Operation
from graphdsl.ir.text import printer
from graphdsl.ir.types import conversion
from graphdsl.ir.types.dtypes import Array
from graphdsl.passes.extraction import part_of

_TEXT_KEY = "graphdsl:text"  # a tensor, since the metadata has a limit; no op can have this name
IMPORTERS = {".pb": "graphdef", ".pbtxt": "graphdef", ".onnx": "onnx"}
"""For each suffix of another format, the package that reads it."""
_MOST_INLINE = 8  # elements


def save(graph: Graph, path: disk.PathLike) -> None:
    """Writes `graph` to a file, in the format that the suffix of `path` names.

    A `.gdsl` file holds the text of `dumps`. A `.safetensors` file holds the text too, but stores
    large constants as binary tensors. Neither holds the values that variables have in a session. A
    save that fails leaves the old file as it was.

    Any other suffix is an InvalidArgumentError. An op that a file cannot hold, such as one that
    calls a Python function, is an UnimplementedError.

    >>> with gd.Graph() as graph:
    ...     y = gd.exp(gd.placeholder(gd.float32, ("n", 3), name="x"))
    >>> gd.save(graph, "model.safetensors")
    >>> gd.diff_graphs(graph, gd.load("model.safetensors"))
    no differences
    """
    file = disk.as_path(path)
    if (write := _WRITERS.get(file.suffix.lower())) is None:
        reason = f"{str(file)!r} must end in {' or '.join(_WRITERS)}, which chooses the format"
        raise InvalidArgumentError(here(reason))
    write(as_graph(graph, "save"), file)


def load(
    path: disk.PathLike,
    inputs: Sequence[str] | Mapping[str, Any] | None = None,
    outputs: Sequence[str] | None = None,
    *,
    check_types: bool = True,
) -> Graph:
    """Returns the graph in a file that `save` wrote, an ONNX model or a TensorFlow GraphDef.

    The suffix names the format: `.gdsl`, `.safetensors`, `.onnx`, `.pb` or `.pbtxt`. `outputs`
    names the tensors to keep, with all that they need. `inputs` names the tensors to turn into
    placeholders; as a dict, it gives each a new `(dtype, shape)` or, in another tool's file, a
    value that makes it a constant. `check_types` is as in `loads`, and is only for our own files.

    A file that is missing, is malformed or needs an unsupported op is a LoadError. A name that is
    not in the graph is a NotFoundError. Ops with shape errors are kept, for `validate` to report.

    >>> with gd.Graph() as graph:
    ...     y = gd.sum(gd.exp(gd.placeholder(gd.float32, ("n", 3), name="x")), axis=1)
    >>> gd.save(graph, "model.gdsl")
    >>> print(gd.load("model.gdsl", inputs={"x": (gd.float32, (5, 3))}, outputs=["Exp"]))
    graphdsl 1
    x: float32[5, 3] = Placeholder()
    Exp: float32[5, 3] = Exp(x)
    end graph
    """
    file = disk.as_path(path)
    if package := IMPORTERS.get(file.suffix.lower()):
        reader = importlib.import_module(f"graphdsl.formats.{package}.reader")  # it needs an extra
        return cast(Graph, reader.read(file, inputs or [], outputs))
    if (read := _READERS.get(file.suffix.lower())) is None:
        endings = ", ".join([*_READERS, *IMPORTERS])
        raise lookalikes.explained(file) or disk.unreadable(
            file, f"a graph's file ends in one of {endings}"
        )
    graph = read(file, check_types)
    return graph if inputs is None and outputs is None else part_of(graph, inputs or [], outputs)


def _read_text(file: Path, check_types: bool) -> Graph:
    with disk.reading(file):
        text = disk.decoded(file.read_bytes(), file)
    return Reader(text, str(file), check_types).read()


class _WeightWriter(ExactWriter):
    """Sets large constants aside, each under the name of its op."""

    def __init__(self) -> None:
        super().__init__()
        self.weights: dict[str, Array] = {}
        self._keys: dict[int, str] = {}
        self._op_name = ""

    def line(self, operation: Operation, aliases: Sequence[Sequence[str]] = ()) -> str:
        self._op_name = operation.name
        return super().line(operation)

    def array(self, array: Array) -> str:
        if array.dtype.hasobject or conversion.compact(array).size <= _MOST_INLINE:
            return super().array(array)
        key = self._keys.get(id(array))
        if key is None:
            key = self._op_name
            if key in self.weights or key == "__metadata__":  # the format's own key
                key = f"{key}:{len(self.weights)}"
            self.weights[key], self._keys[id(array)] = array, key
        return f"stored {json.dumps(key)}"


def _write_tensors(graph: Graph, file: Path) -> None:
    writer = _WeightWriter()
    text = np.frombuffer(writer.text(graph).encode(), np.uint8)
    metadata = {"format": printer.MAGIC, "version": str(writer.version)}
    tensors.write(file, {**writer.weights, _TEXT_KEY: text}, metadata)


def _read_tensors(file: Path, check_types: bool) -> Graph:
    with tensors.opened(file) as stored:
        try:
            text = disk.decoded(stored.read(_TEXT_KEY).tobytes(), file)
        except LookupError:
            reason = "it holds tensors, but no graph that gd.save wrote"
            raise disk.unreadable(file, reason) from None
        return Reader(text, str(file), check_types, functools.cache(stored.read)).read()


_WRITERS: dict[str, Callable[[Graph, Path], None]] = {
    ".gdsl": lambda graph, file: disk.write_text(file, dumps(graph)),
    ".safetensors": _write_tensors,
}
_READERS = {".gdsl": _read_text, ".safetensors": _read_tensors}
