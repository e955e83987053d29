"""Graphs, summaries, differences and profiles as JSON."""

from typing import Any

import attrs

from graphdsl.analysis.differences import GraphDiff
from graphdsl.analysis.summary import Summary, Totals
from graphdsl.debug.comparison import Difference
from graphdsl.ir.nodes import Operation
from graphdsl.ir.text.printer import Writer
from graphdsl.ir.types.sizes.dims import Size
from graphdsl.profiling.report import Profile


def _size(size: Size | None) -> int | str | None:
    return size if size is None or isinstance(size, int) else str(size)


def operation(op: Operation) -> dict[str, Any]:
    return {
        "name": op.name,
        "type": op.type,
        "inputs": [x.name for x in op.inputs],
        "control_inputs": [each.name for each in op.control_inputs],
        "device": op.device,
        "attrs": Writer().attributes(op.spec),
        "outputs": [
            {"dtype": x.dtype.name, "shape": None if x.rank is None else list(map(_size, x.shape))}
            for x in op.outputs
        ],
        "requires": [str(need.condition) for need in op.signature.requirements],
        "line": op.line,
    }


def summary(found: Summary) -> dict[str, Any]:
    def figures(totals: Totals) -> dict[str, Any]:
        return {name: _size(size) for name, size in attrs.asdict(totals, recurse=False).items()}

    scopes = {name: figures(totals) for name, totals in found.scopes.items()}
    return {"scopes": scopes, "total": figures(found.total)}


def difference(found: GraphDiff) -> dict[str, Any]:
    return {
        "added": list(map(operation, found.added)),
        "removed": list(map(operation, found.removed)),
        "changed": [
            {"name": each.name, "old_name": each.old.name, "differences": each.differences}
            for each in found.changed
        ],
    }


def profile(found: Profile) -> dict[str, Any]:
    fields = ("ops", "scopes", "flops", "total", "run_time", "compile_time")
    return {name: getattr(found, name) for name in fields}


def first_difference(found: Difference | None) -> dict[str, Any]:
    if found is None:
        return {"same": True}
    described = {"op": operation(found.op), "tensor": found.tensor.name, "reason": found.reason}
    return {"same": False, **described, "file": found.op.file}
