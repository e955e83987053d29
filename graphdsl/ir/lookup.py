"""Reads the outputs, operations and names that users pass as fetches and feeds."""

from collections.abc import Iterable, Sequence
from typing import Any

from graphdsl.errors import InvalidArgumentError
from graphdsl.ir.graph import Graph
from graphdsl.ir.locations import here
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.scope import foreign


def fetch_of(graph: Graph, item: Any) -> Output | Operation:
    """The output or operation of `graph` that a user's fetch stands for.

    A name or an Op instance stands for its output, or for the operation if that has no outputs.
    """
    if isinstance(item, str):
        no_outputs = ":" not in item and not graph.operation(item).outputs
        return graph.operation(item) if no_outputs else graph.output(item)
    if isinstance(item, Op):
        item = item.as_output() if item.op.outputs else item.op
    if not isinstance(item, Output | Operation):
        reason = f"expected an output, an operation or a name, not a {type(item).__name__}"
        raise InvalidArgumentError(here(reason))
    operation = item.op if isinstance(item, Output) else item
    if operation.env is not graph:
        raise InvalidArgumentError(here(foreign(operation)))
    return item.as_node() if isinstance(item, Output) else item


def fetches_of(graph: Graph, items: Sequence[Any]) -> list[Output | Operation]:
    return [fetch_of(graph, item) for item in _listed(items)]


def outputs_of(graph: Graph, items: Sequence[Any]) -> list[Output]:
    """The tensors that a user's list stands for. An operation among them is an error."""
    found = []
    for node in fetches_of(graph, items):
        if isinstance(node, Operation):
            reason = "a tensor is needed here, not an operation"
            hint = "use a tensor made under scope.with_control_dependencies([it])"
            raise InvalidArgumentError(
                here(reason, node.name, "use one of its .outputs" if node.outputs else hint)
            )
        found.append(node)
    return found


def distinct_tensors(graph: Graph, items: Sequence[Any]) -> list[Output]:
    """The tensors that a user's list stands for, which must be distinct."""
    inputs: dict[Output, None] = {}
    for x in outputs_of(graph, items):
        if x in inputs:
            raise InvalidArgumentError(here(f"{x.name!r} is fed twice", x.op.name))
        inputs[x] = None
    return list(inputs)


def distinct_inputs(graph: Graph, items: Sequence[Any]) -> list[Output]:
    """The same, for tensors that will take other values than the graph gives them."""
    inputs = distinct_tensors(graph, items)
    refuse_assumed(inputs, ())
    return inputs


def assumed_among(feeds: Sequence[Output], operations: Iterable[Operation]) -> list[Output]:
    """The feeds whose values are built into the graph, or into the sizes of some operations."""
    if not feeds:
        return []
    graph = feeds[0].op.env
    sizes = (
        (x for op in operations for x in graph.size_tensors(op)) if graph.attrs_as_written else ()
    )
    used = graph.knowledge.behind(sizes)
    return [x for x in feeds if x in used or x.op in graph.built_in]


def refuse_assumed(inputs: Sequence[Output], operations: Iterable[Operation]) -> None:
    """Raises if there is such a tensor among inputs whose values nothing will check."""
    if assumed := assumed_among(inputs, operations):
        reason = "it cannot be fed: its value was built into other ops"
        raise InvalidArgumentError(here(reason, assumed[0].op.name, how_to_vary(assumed[0])))


def how_to_vary(x: Output) -> str:
    if x.op in x.op.env.built_in:
        return "make it a placeholder; for an imported model, name it in load(inputs=...)"
    return "make it a placeholder, or cut the graph there with gd.extract"


def graph_of(*lists: Sequence[Any]) -> Graph:
    """The graph of the first tensor or operation in some lists."""
    given = (item for items in lists for item in _listed(items))
    nodes = (item.op if isinstance(item, Output | Op) else item for item in given)
    env = next((node.env.root for node in nodes if isinstance(node, Operation)), None)
    if not isinstance(env, Graph):
        raise InvalidArgumentError(here("the inputs and outputs must be tensors of a Graph"))
    return env


def _listed(items: Sequence[Any]) -> Sequence[Any]:
    if not isinstance(items, list | tuple):
        raise InvalidArgumentError(here(f"inputs and outputs are given as lists, not as {items!r}"))
    return items
