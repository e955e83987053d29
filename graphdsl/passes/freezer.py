"""Turns variables into constants."""

from collections.abc import Callable, Mapping, Sequence

from graphdsl.array.sharding import Shard
from graphdsl.array.sources import Identity
from graphdsl.errors import InvalidArgumentError
from graphdsl.host.op import runs_programs
from graphdsl.ir.graph import Graph
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.opdef.builtin import ArrayAttr, Const
from graphdsl.ir.opdef.signature import Spec, spec_of
from graphdsl.ir.regions import nested
from graphdsl.ir.traversal import needed
from graphdsl.ir.types.dtypes import Array
from graphdsl.passes import copies
from graphdsl.passes.extraction import size_givers
from graphdsl.variables import ReadVariable, VariableOp


class _Freezer(copies.Copier):
    def spec(self, old: Operation) -> Spec:
        return spec_of(Identity, {}) if old.type == ReadVariable.OP_NAME else super().spec(old)


def frozen(
    graph: Graph,
    outputs: Sequence[Output],
    values_of: Callable[[Sequence[Operation]], Mapping[Operation, Array]],
) -> Graph:
    operations = needed(outputs, (), initial_values=False)
    operations = needed(
        [*outputs, *size_givers(graph, set(operations), [])], (), initial_values=False
    )
    writes = [
        op
        for op in nested(operations)
        if op.signature.spec.op_class.EFFECTS == "writes"
        and any(x.dtype.referent for x in op.inputs)
    ]
    if writes:
        reason = "it writes a variable, which a frozen graph cannot do"
        raise InvalidArgumentError(op.site.diagnostic(op.name, reason) for op in writes)
    if tables := next(filter(runs_programs, nested(operations)), None):
        reason = "it uses embedding tables, which a frozen graph cannot hold"
        hint = "hint: fetch a table with Layer.read, and take its rows from a constant"
        raise InvalidArgumentError([tables.site.diagnostic(tables.name, reason, [hint])])
    values = values_of([op for op in operations if op.type == VariableOp.OP_NAME])
    copier = _Freezer(Graph(defer_errors=True).scope)
    for op in operations:
        if op in values:
            spec, sharding = (
                spec_of(Const, {"value": ArrayAttr.convert(values[op])}),
                op.attrs["sharding"],
            )
            new = copier.add(op, spec, (), None if sharding is None else f"{op.path}/frozen")
            if sharding is not None:
                new = copier.add(op, spec_of(Shard, {"sharding": sharding}), new.outputs)
            copier.merge(op, new)
        else:
            copier.copy(op)
    return copies.finished(copier, graph)
