"""Turns variables into constants."""

from collections.abc import Callable, Mapping, Sequence

from graphdsl.array.sharding import Shard
from graphdsl.array.sources import Identity
from graphdsl.errors import InvalidArgumentError
from graphdsl.ir.graph import Graph
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.opdef.builtin import ArrayAttr, Const
from graphdsl.ir.opdef.signature import Spec, spec_of
from graphdsl.ir.traversal import needed, nested
from graphdsl.ir.types.dtypes import Array
from graphdsl.passes import copies
from graphdsl.passes.extraction import size_givers
from graphdsl.variables import ReadVariable, VariableOp


class _Freezer(copies.Copier):
    """A copier that replaces each variable by a constant, and each read of it by an Identity."""

    def __init__(self, held: Mapping[Operation, Array]) -> None:
        super().__init__(Graph(defer_errors=True).scope)
        self._held = held

    def spec(self, old: Operation) -> Spec:
        return spec_of(Identity, {}) if old.is_a(ReadVariable) else super().spec(old)

    def visit(self, old: Operation) -> None:
        if old not in self._held:
            self.copy(old)
            return
        spec = spec_of(Const, {"value": ArrayAttr.convert(self._held[old])})
        if (sharding := old.attrs["sharding"]) is None:
            self.merge(old, self.add(old, spec, ()))
        else:
            whole = self.add(old, spec, (), f"{old.path}/frozen")
            self.merge(old, self.add(old, spec_of(Shard, {"sharding": sharding}), whole.outputs))


def frozen(
    graph: Graph,
    outputs: Sequence[Output],
    values_of: Callable[[Sequence[Operation]], Mapping[Operation, Array]],
) -> Graph:
    """A new graph of what `outputs` need, with each variable as the constant from `values_of`."""
    operations = needed(outputs, (), initial_values=False)
    operations = needed(
        [*outputs, *size_givers(graph, set(operations), [])], (), initial_values=False
    )
    writes = [op for op in nested(operations) if op.writes_variable and not op.spec.regions]
    if writes:
        reason = "it writes a variable, which a frozen graph cannot do"
        raise InvalidArgumentError(op.location.diagnostic(op.name, reason) for op in writes)
    for op in nested(operations):
        if fault := op.signature.op.obstacle_to("freeze"):
            notes = [f"hint: {fault.hint}"]
            raise InvalidArgumentError([op.location.diagnostic(op.name, fault.reason, notes)])
    copier = _Freezer(values_of([op for op in operations if op.is_a(VariableOp)]))
    copier.copy_all(operations)
    return copies.finish(copier, graph)
