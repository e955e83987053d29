"""One error for all the nodes that could not be converted."""

from collections.abc import Sequence

from graphdsl.errors import GraphError, LoadError, ValidationError
from graphdsl.formats.graphdef import lookalikes, table
from graphdsl.formats.graphdef.definitions import Definition
from graphdsl.formats.graphdef.translation import Importer, NodeError, has_wrong_dtypes
from graphdsl.ir.check import validation
from graphdsl.ir.graph import Graph

_VARIABLES = ("Variable", "VariableV2", "VarHandleOp", "ReadVariableOp", "ResourceGather")
_WAYS_OUT = (
    "hint: cut these out with load(inputs=..., outputs=...), "
    "or write converters for them with gd.extend.converter"
)


def explained(errors: Sequence[NodeError], graph: Graph, importer: Importer) -> GraphError:
    """Nodes that fail alike are counted, and one of them is named."""
    groups: dict[tuple[str, str, str], list[Definition]] = {}
    for node in importer.library.all_nodes():
        if node.op not in table.entries:
            groups.setdefault((node.op, "", ""), []).append(node)
    of_any_dtype = (op for op in graph.operations if not has_wrong_dtypes(op))
    if not groups and (faults := validation.faults(of_any_dtype)):
        return ValidationError(faults)  # what a converter refused may only follow from these
    for error in (error for error in errors if error.reason):
        groups.setdefault((error.node.op, error.reason, error.hint), []).append(error.node)
    variables = [node for key, nodes in groups.items() if key[0] in _VARIABLES for node in nodes]
    found = []
    if variables:
        is_v1 = any(node.op.startswith("Variable") for node in variables)
        how = lookalikes.FREEZE_GRAPH if is_v1 else lookalikes.FREEZE_FUNCTION
        reason = f"the graph is not frozen: it has variables without values ({_count(variables)})"
        found.append((variables[0], reason, [f"hint: to freeze it: {how}"]))
    for (op, reason, hint), nodes in sorted(groups.items(), key=lambda each: -len(each[1])):
        if variables and "DT_RESOURCE" in reason:
            continue
        if reason:
            notes = [f"hint: {hint}"] if hint else []
            found.append((nodes[0], f"{op} ({_count(nodes)}) cannot be converted: {reason}", notes))
        elif op not in _VARIABLES:
            found.append((nodes[0], f"the op {op!r} is not supported ({_count(nodes)})", []))
    if not variables and not found[-1][2]:
        found[-1][2].append(_WAYS_OUT)
    return LoadError(
        importer.location_of(n.name).diagnostic(n.name, why, notes) for n, why, notes in found
    )


def _count(nodes: Sequence[Definition]) -> str:
    return f"{len(nodes):,} nodes" if nodes[1:] else "1 node"
