"""Graphs, feeds and arrays as Python text, which needs only `gd` and `np` to run."""

import json
import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from graphdsl.errors import UnimplementedError
from graphdsl.formats.text.writer import dumps
from graphdsl.ir.graph import Graph
from graphdsl.ir.types import conversion, dtypes
from graphdsl.ir.types.dtypes import FLOAT, Array

_MOST_REPEATED = 8  # equal elements; more are written as one
_MOST_ELEMENTS = 10_000
_LONGEST_GRAPH = 1_000_000  # characters
_WIDTH = 100


def script(graph: Graph, feeds: Mapping[str, Array], outputs: Sequence[str]) -> str:
    """Statements that define `graph`, `feeds` and `outputs`."""
    items = [f"{json.dumps(name)}: {array_text(value)}" for name, value in feeds.items()]
    fed = f"feeds = {{{', '.join(items)}}}"
    if len(fed) > _WIDTH:
        fed = "\n".join(["feeds = {", *(f"    {item}," for item in items), "}"])
    return f"{graph_text('graph', graph)}\n{fed}\noutputs = {json.dumps(list(outputs))}"


def graph_text(name: str, graph: Graph) -> str:
    """A statement that defines `name`. A graph that has no exact text is shown in comments."""
    try:
        text, obstacle = dumps(graph).rstrip("\n"), "it is too large to print in full"
    except UnimplementedError as error:
        text, obstacle = "", error.diagnostics[0].headline
    if not 0 < len(text) <= _LONGEST_GRAPH:
        return f"{name} = ...  # build it yourself: {obstacle}\n{textwrap.indent(str(graph), '# ')}"
    escaped = text.replace("\\", "\\\\").replace("'''", r"\'\'\'")
    return f"{name} = gd.loads('''{escaped}''')"


def array_text(array: Array) -> str:
    """An expression for an array with the same dtype, shape and bits."""
    dtype = dtypes.as_dtype(array.dtype)
    names = {dtypes.string: "object", dtypes.bool_: "bool", dtypes.bfloat16: "gd.bfloat16"}
    name = names.get(dtype, f"np.{dtype}")
    if not array.size:
        return f"np.empty({array.shape}, {name})"
    held = array[(*(slice(None if stride else 1) for stride in array.strides), ...)]
    if held.size < array.size:
        return f"np.broadcast_to({array_text(held.copy())}, {array.shape})"
    if array.size > _MOST_REPEATED and not (one := conversion.uniform(array.copy())).ndim:
        return f"np.full({array.shape}, {array_text(one)})"
    if array.size > _MOST_ELEMENTS:
        return json.dumps(f"{dtype}{list(array.shape)}, which is too large to print")
    if dtype in dtypes.COMPLEX:  # Python's own literals lose the sign of a zero
        return f"{array_text(conversion.as_parts(array))}.view({name})[..., 0]"
    if dtype not in FLOAT:
        return f"np.array({array.tolist()!r}, {name})"
    with np.errstate(all="ignore"):
        short = np.array([_shortest(item) for item in array.flat]).reshape(array.shape)
        if short.astype(array.dtype).tobytes() == array.tobytes():
            return f"np.array({_floats(short.tolist())}, {name})"
    return f"{array_text(array.view(f'u{array.itemsize}'))}.view({name})"  # a NaN has a payload


def _shortest(item: Any) -> float:
    return math.copysign(math.nan, item) if math.isnan(item) else float(str(item))


def _floats(item: Any) -> str:
    if isinstance(item, list):
        return f"[{', '.join(map(_floats, item))}]"
    if math.isfinite(item):
        return repr(item)
    return f"{'-' * (math.copysign(1, item) < 0)}np.{abs(item)}"
