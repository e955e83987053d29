"""The error for the nodes that could not be converted, or for a graph that is not frozen."""

from collections.abc import Sequence

from graphdsl.errors import LoadError
from graphdsl.formats.graphdef import lookalikes
from graphdsl.formats.graphdef.importer import GraphDefImporter
from graphdsl.formats.importer import refusals
from graphdsl.formats.importer.translation import NodeError
from graphdsl.ir.graph import Graph

_VARIABLES = ("Variable", "VariableV2", "VarHandleOp", "ReadVariableOp", "ResourceGather")


def explained(errors: Sequence[NodeError], graph: Graph, importer: GraphDefImporter) -> LoadError:
    unsupported = (node for node in importer.library.all_nodes() if not importer.entry(node))
    groups = refusals.grouped(errors, unsupported, graph)
    if not (variables := [n for each in groups if each.op in _VARIABLES for n in each.nodes]):
        return refusals.explained(importer, groups)
    is_v1 = any(node.op.startswith("Variable") for node in variables)
    how = lookalikes.FREEZE_GRAPH if is_v1 else lookalikes.FREEZE_FUNCTION
    reason = (
        f"the graph is not frozen: it has variables without values ({refusals.count(variables)})"
    )
    others = [
        (each.nodes[0], each.message, each.hint)
        for each in groups
        if "DT_RESOURCE" not in each.reason and (each.reason or each.op not in _VARIABLES)
    ]
    return refusals.report(importer, [(variables[0], reason, f"to freeze it: {how}"), *others])
