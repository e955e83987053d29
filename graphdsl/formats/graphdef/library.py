"""The functions in a GraphDef."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from graphdsl.formats import protos
from graphdsl.formats.graphdef import frames
from graphdsl.formats.graphdef.definitions import held, of_function
from graphdsl.formats.importer.definitions import MOST_NODES, Block, Definition, MalformedError
from graphdsl.ir.regions import MOST_DEPTH


class Library:
    """A GraphDef's functions. Each is read when first needed, so unused ones may be malformed."""

    def __init__(self, functions: Iterable[Any]) -> None:
        self._functions = {each.signature.name: each for each in functions}
        self._blocks: dict[str, Block] = {}
        self._extents: dict[Block, tuple[int, int]] = {}

    def __getitem__(self, name: str) -> Block:
        if name not in self._blocks:
            function = self._functions[name]
            nodes, parameters, results = of_function(function)
            self.link(nodes)
            after = sorted(function.control_ret.values())
            self._blocks[name] = frames.nested(nodes, parameters, results, after)
        return self._blocks[name]

    def link(self, nodes: Mapping[str, Definition]) -> None:
        """Makes a call of each node that has a function's name for its op."""
        for node in (node for node in nodes.values() if node.op in self._functions):
            node.op, node.attrs = "PartitionedCall", {"f": protos.AttrValue(func={"name": node.op})}

    def _inside(self, node: Definition) -> Iterator[Block]:
        for inner in held(node):
            if isinstance(inner, Block) or inner in self._functions:
                yield inner if isinstance(inner, Block) else self[inner]

    def check(self, block: Block, depth: int = 0) -> tuple[int, int]:
        """Returns a block's node count and depth with calls inlined, or raises past a limit."""
        count, height = len(block.nodes), 0
        for node in block.nodes if block not in self._extents else ():
            for inner in self._inside(node) if self._functions or node.is_made_up else ():
                if depth + self._extents.get(inner, (0, 0))[1] >= MOST_DEPTH:
                    reason = f"functions, branches and loops nest more than {MOST_DEPTH} deep here"
                    raise MalformedError(node.name, reason, "a function cannot call itself")
                inner_count, inner_height = self.check(inner, depth + 1)
                count, height = count + inner_count, max(height, inner_height + 1)
            if count > MOST_NODES:
                reason = f"with its functions written out, the graph passes {MOST_NODES:,} nodes"
                raise MalformedError(node.name, reason)
        return self._extents.setdefault(block, (count, height))

    def all_nodes(self) -> Iterator[Definition]:
        """The nodes of every block that has been checked."""
        return (node for block in self._extents for node in block.nodes)

    def __contains__(self, name: object) -> bool:
        return name in self._functions
