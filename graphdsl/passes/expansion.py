"""Writes composites out as primitives, for people to read. Lowering does so without a copy."""

from graphdsl.errors import GraphError
from graphdsl.ir.check.inference import expansion, infer
from graphdsl.ir.check.unknown_rank import is_incomplete
from graphdsl.ir.graph import Graph
from graphdsl.ir.nodes import Operation
from graphdsl.ir.opdef.constraints import Fault
from graphdsl.ir.opdef.signature import Body, Signature
from graphdsl.passes import copies


def body_of(signature: Signature) -> Body | None:
    """The op's expansion, or None if it has none at these types."""
    if (
        signature.fault
        or not signature.op.defines("expand")
        or any(map(is_incomplete, signature.operands))
    ):
        return None
    try:
        return expansion(signature)
    except (Fault, GraphError):  # some expand at static sizes only
        return None


class Expander(copies.Copier):
    """A copier that replaces each composite by its expansion, under the composite's name."""

    def visit(self, old: Operation) -> None:
        self.expand(old, old.path, old)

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
    """A copy of the graph with each composite expanded, wherever its types allow that."""
    copier = Expander(Graph(defer_errors=True).scope)
    copier.copy_all(graph.operations)
    return copier.graph
