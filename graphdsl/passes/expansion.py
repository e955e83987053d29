"""Writes composites out as primitives, for people to read. Lowering does so without a copy."""

from collections.abc import Sequence

from graphdsl.errors import GraphError
from graphdsl.ir.check.inference import expansion, infer
from graphdsl.ir.check.unknown_rank import is_vague
from graphdsl.ir.graph import Graph
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.opdef.constraints import Fault
from graphdsl.ir.opdef.signature import Body, Signature
from graphdsl.ir.regions import Region
from graphdsl.passes import copies


def body_of(signature: Signature) -> Body | None:
    """The op's expansion, if it has one at these types."""
    if (
        signature.fault
        or not signature.op.defines("expand")
        or any(map(is_vague, signature.operands))
    ):
        return None
    try:
        return expansion(signature)
    except (Fault, GraphError):  # some expand at static sizes only
        return None


class Expander(copies.Copier):
    def fill(self, region: Region) -> Sequence[Output]:
        for operation in region.operations[len(region.parameters) :]:
            self.expand(operation, operation.path, operation)
        return [self.values[x] for x in region.results]

    def expand(self, old: Operation, path: str, like: Operation) -> None:
        inputs = [self.values[x] for x in old.inputs]
        spec = self.spec(old)
        body = body_of(infer(spec, tuple(x.type for x in inputs)))
        if body is None:
            self.merge(old, self.add(like, spec, inputs, path))
            return
        inner = Expander(self.scope)
        inner.operations = self.operations
        inner.values.update(zip(body.parameters, inputs, strict=True))
        for operation in body.operations:
            inner.expand(operation, f"{path}/{operation.name}", like)
        for x, result in zip(old.outputs, body.results, strict=True):
            if x not in self.values:
                self.bind(x, inner.values[result])
        self.operations[old] = [inner.values[result].op for result in body.results]


def expanded(graph: Graph) -> Graph:
    copier = Expander(Graph(defer_errors=True).scope)
    for operation in graph.operations:
        copier.expand(operation, operation.path, operation)
    return copier.graph
