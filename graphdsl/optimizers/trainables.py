"""The variables that can be trained. Importing this gives Graph its `trainable_variables`."""

from collections.abc import Iterable

from graphdsl.autodiff.cotangents import is_differentiable
from graphdsl.ir.graph import Graph
from graphdsl.ir.nodes import Operation
from graphdsl.variables import Variable, VariableOp


def trainable_among(operations: Iterable[Operation]) -> list[Variable]:
    variables = (Variable(op.outputs[0]) for op in operations if op.is_a(VariableOp))
    return [v for v in variables if v.trainable and is_differentiable(v)]


def _trainable_variables(graph: Graph) -> list[Variable]:
    """The variables that are `trainable` and can have a gradient, in the order they were made."""
    return trainable_among(graph.operations)


setattr(Graph, "trainable_variables", property(_trainable_variables))  # noqa: B010
