"""Totals for each scope: ops, parameters, bytes and arithmetic."""

import textwrap
from collections.abc import Sequence

import attrs

from graphdsl.ir.graph import Graph, as_graph
from graphdsl.ir.locations import misuse
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.opdef.builtin import Const
from graphdsl.ir.traversal import nested
from graphdsl.ir.types.sizes.dims import Size, total
from graphdsl.ir.types.sizes.notation import ShortNames
from graphdsl.passes.flops import Counted, flops_of
from graphdsl.variables import VariableOp

_WIDEST = 80  # a longer figure pushes its row out instead of padding all the others
_MOST_SCOPES = 32
_HEADINGS = ("Scope", "Ops", "Parameters", "Parameter bytes", "Result bytes", "FLOPs")


@attrs.frozen
class Totals:
    """The size and the cost of some ops.

    `parameters` counts the elements of trainable variables and of constants other than scalars. A
    figure is None where a fault, an unknown rank or a host op's data hides a part of it.
    """

    ops: int
    parameters: Size | None
    parameter_bytes: Size | None
    result_bytes: Size | None
    flops: Size | None


@attrs.frozen
class Summary:
    """The totals of a graph, which print as a table.

    `scopes` maps each scope's path to the totals of all ops under it. `total` covers the graph.
    """

    scopes: dict[str, Totals]
    total: Totals

    def __repr__(self) -> str:
        named = [*self.scopes.items(), ("(total)", self.total)]
        short = ShortNames()
        rows = [
            _HEADINGS,
            *(
                (name, *(_figure(n, short) for n in attrs.astuple(t, recurse=False)))
                for name, t in named
            ),
        ]
        widths = [min(max(map(len, column)), _WIDEST) for column in zip(*rows, strict=True)]
        cells = (zip("<>>><<", row, widths, strict=True) for row in rows)
        lines = ["  ".join(f"{c:{side}{n}}" for side, c, n in row).rstrip() for row in cells]
        return "\n".join([*lines, *map(_wrapped, short.definitions())])


def _wrapped(definition: str) -> str:
    """A total has a term for each size in its scope, so it may need several lines."""
    return textwrap.fill(definition, 100, subsequent_indent="    ", break_long_words=False)


def _figure(size: Size | None, short: ShortNames) -> str:
    return "?" if size is None else f"{size:,}" if isinstance(size, int) else short(size.poly)


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * scale:.{2 if seconds * scale < 10 else 1}f} {unit}"


def check_depth(depth: int | None) -> None:
    if depth is not None and (type(depth) is not int or depth < 0):
        raise misuse(f"a depth is a number of scopes from 0 up, or None for all, not {depth!r}")


def summarize(graph: Graph, depth: int | None = 1) -> Summary:
    """Returns the ops, parameters, bytes and FLOPs of the graph and of each of its scopes.

    `depth` is how many levels of scopes to list, or None for all. The result has `.total`, and
    `.scopes` by path. A figure is a Dim where it depends on named sizes, and None where the types
    do not determine it. Nothing is run.

    >>> with gd.Graph() as graph:
    ...     x = gd.placeholder(gd.float32, ("n", 3))
    ...     with gd.name_scope("dense"):
    ...         y = x @ np.ones((3, 2), np.float32)
    >>> gd.summarize(graph).scopes["dense"]
    Totals(ops=2, parameters=6, parameter_bytes=24, result_bytes=8*n, flops=12*n)
    """
    check_depth(depth)
    flops: Counted = {}
    everything: list[Totals] = []
    scopes: dict[str, list[Totals]] = {}
    operations = as_graph(graph, "summarize").operations
    initial = {op.inputs[0].op for op in operations if op.is_a(VariableOp)}
    for operation in nested(operations):
        own = Totals(1, 0, 0, 0, 0) if operation in initial else _of(operation, flops)
        if operation.env is not graph:  # the op that holds a region accounts for its work
            own = Totals(1, own.parameters, own.parameter_bytes, 0, 0)
        everything.append(own)
        path = scopes_of(operation)[:depth]
        for end in range(1, len(path) + 1):
            scopes.setdefault("/".join(path[:end]), []).append(own)
    return Summary({name: _added(parts) for name, parts in scopes.items()}, _added(everything))


def scopes_of(operation: Operation) -> list[str]:
    """The scopes that an op is in, outermost first. Any past the limit stay in the op's name."""
    return operation.name.split("/", _MOST_SCOPES)[:-1]


def _of(operation: Operation, flops: Counted) -> Totals:
    signature, outputs = operation.signature, operation.outputs
    if signature.fault:
        return Totals(1, 0, 0, None, None)
    if signature.spec.is_a(Const, VariableOp):
        counted = operation.attrs.get("trainable", outputs[0].rank)  # a scalar is a mere literal
        return Totals(
            1, outputs[0].size if counted else 0, _bytes(outputs[0]) if counted else 0, 0, 0
        )
    in_place = any(x.dtype.referent for x in operation.inputs) and not signature.spec.regions
    return Totals(
        1, 0, 0, 0 if in_place else _sum([_bytes(x) for x in outputs]), flops_of(signature, flops)
    )


def _bytes(x: Output) -> Size | None:
    if x.dtype.kind in ("string", "opaque") and not x.dtype.referent:
        return 0
    return None if x.size is None else x.size * (x.dtype.bits // 8)


def _sum(sizes: Sequence[Size | None]) -> Size | None:
    present = [size for size in sizes if size is not None]
    return total(present) if len(present) == len(sizes) else None


def _added(parts: Sequence[Totals]) -> Totals:
    names = ("parameters", "parameter_bytes", "result_bytes", "flops")
    return Totals(len(parts), *(_sum([getattr(part, name) for part in parts]) for name in names))
