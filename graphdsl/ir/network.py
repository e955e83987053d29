"""A graph as networkx sees it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from graphdsl.ir.traversal import Block

if TYPE_CHECKING:
    import networkx


def to_networkx(block: Block) -> networkx.MultiDiGraph[str]:
    import networkx

    view: networkx.MultiDiGraph[str] = networkx.MultiDiGraph()
    for operation in block.operations:
        name = operation.name
        view.add_node(name, op=operation, type=operation.type)
        for position, x in enumerate(operation.inputs):
            view.add_edge(
                x.op.name,
                name,
                control=False,
                output=x.index,
                input=position,
                dtype=x.dtype,
                shape=x.shape,
            )
        for earlier in operation.control_inputs:
            view.add_edge(earlier.name, name, control=True)
    return view
