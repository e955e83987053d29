"""The three kinds of event: a graph, the start of a run, and a tensor."""

import hashlib
import itertools
import json
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import attrs

from graphdsl.debug.taps import DebugOp
from graphdsl.debug.tfdbg.layout import VERSION, VERSION_KEY
from graphdsl.debug.urls import Key, key_of
from graphdsl.formats import protos
from graphdsl.formats.protos import Event, GraphDef
from graphdsl.ir.graph import Graph
from graphdsl.ir.traversal import nested
from graphdsl.ir.types.dtypes import Array

_lock, _latest = threading.Lock(), [0]


def now() -> int:
    """The time in microseconds, made strictly increasing since readers sort tensors by it."""
    with _lock:
        _latest[0] = max(_latest[0] + 1, time.time_ns() // 1000)
        return _latest[0]


Outlet: TypeAlias = Callable[[Key, str, Array], None]
"""Publishes a tensor of a device, for one run."""


@attrs.define(eq=False)
class Shown:
    """The graph and taps that one plan publishes to one URL. `device` is the taps' default."""

    graph: Graph
    device: str
    taps: Sequence[DebugOp]

    def graph_def(self, rename: Callable[[str], str] = str) -> Any:
        """Every op's name, type and edges, with a node for any other name that is published."""
        graph, names = GraphDef(), set()
        for op in nested(self.graph.operations):
            inputs = [rename(x.op.name) + f":{x.index}" * bool(x.index) for x in op.inputs]
            inputs += [f"^{rename(each.name)}" for each in op.control_inputs]
            graph.node.add(name=rename(op.name), op=op.type, input=inputs)
            names.add(op.name)
        for name in sorted({tap.key.node for tap in self.taps} - names):
            graph.node.add(name=rename(name), op="Placeholder")
        return graph


def add_taps(graph: Any, taps: Iterable[DebugOp]) -> None:
    """Adds the nodes by which a server finds the gates."""
    by_tensor: dict[str, list[DebugOp]] = {}
    for tap in taps:
        by_tensor.setdefault(tap.key.tensor, []).append(tap)
    for tensor, own in by_tensor.items():
        name = f"__copy_{tensor.replace(':', '_')}"
        copy = graph.node.add(name=name, op="Copy", input=[tensor.removesuffix(":0")])
        copy.attr["tensor_name"].s = tensor.encode()
        for position, tap in enumerate(own):
            node = graph.node.add(
                name=f"__dbg_{tensor}_{position}_{tap.OP_NAME}", op=tap.OP_NAME, input=[name]
            )
            node.attr["tensor_name"].s, node.attr["gated_grpc"].b = tensor.encode(), tap.gated_grpc
            for url in tap.debug_urls:
                node.attr["debug_urls"].list.s.append(url.encode())
                entry = f"{tap.OP_NAME};{url};{tap.gated_grpc:d}"
                copy.attr["debug_ops_spec"].list.s.append(entry.encode())


def hash_of(graph: bytes) -> int:
    return int.from_bytes(hashlib.sha256(graph).digest()[:8])


def gates_in(graph: Any) -> list[Key]:
    gated = (n for n in graph.node if n.name.startswith("__dbg_") and n.attr["gated_grpc"].b)
    parts = (node.name.removeprefix("__dbg_").rsplit("_", 2) for node in gated)
    return [key_of(tensor, debug_op) for tensor, _, debug_op in parts]


def start_of_run(details: dict[str, Any]) -> Any:
    message = json.dumps({"global_step": -1, **details, VERSION_KEY: VERSION})
    return Event(wall_time=now(), log_message={"message": message})


def of_tensor(key: Key, device: str, array: Array, most_bytes: int, run: int = 0) -> Iterator[Any]:
    """The events for one tensor, each with at most `most_bytes`. `run` is the run's start time."""
    content, when = b"" if array.dtype.hasobject else array.tobytes(), now()
    groups = _grouped(list(array.flat), most_bytes) if array.dtype.hasobject else []
    count = max(len(groups), -(-len(content) // most_bytes), 1)
    for index in range(count):
        event = Event(wall_time=when, step=run)
        value = event.summary.value.add(tag=key.node, node_name=str(key))
        place = {"device": device, "outputSlot": key.slot, "numChunks": count, "chunkIndex": index}
        value.metadata.plugin_data.plugin_name = "debugger"
        value.metadata.plugin_data.content = json.dumps(place).encode()
        protos.declare(value.tensor, array)
        value.tensor.tensor_content = content[index * most_bytes : (index + 1) * most_bytes]
        value.tensor.string_val.extend(groups[index] if groups else ())
        yield event


class TooLargeError(Exception):
    """A tensor, or one string in it, is too large for an event and cannot be split."""


def _grouped(strings: Sequence[bytes], most_bytes: int) -> list[Sequence[bytes]]:
    ends, size = [0], 0
    for position, item in enumerate(strings):
        if (length := len(item) + 6) > most_bytes:  # with its tag and length
            raise TooLargeError(f"a string has {len(item):,} bytes, and the most is {most_bytes:,}")
        if (size := size + length) > most_bytes:
            ends.append(position)
            size = length
    return [strings[start:end] for start, end in itertools.pairwise([*ends, len(strings)])]
