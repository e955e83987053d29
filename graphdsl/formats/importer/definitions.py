"""A file's nodes and blocks, as an importer holds them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import attrs

MOST_NODES = 2_000_000
"""The most nodes that a graph may have once every call is inlined."""
LONGEST_NAME = 4096


class Ref(NamedTuple):
    """One output of a node."""

    node: str
    output: int = 0

    def __str__(self) -> str:
        return f"{self.node}:{self.output}"


@attrs.define(eq=False)
class Definition:
    """A node. An attribute is as the file has it, or a plain value if the importer made it."""

    name: str
    op: str
    inputs: Sequence[Ref] = ()
    after: Sequence[str] = ()
    attrs: Mapping[str, Any] = attrs.field(factory=dict)
    is_made_up: bool = False
    """Its name is not in the file. A colon in it keeps it apart from those that are."""
    is_repeated: bool = False
    """It runs once in its own runtime, but is in several of our blocks."""
    has_unnamed_outputs: bool = False
    """A function names its outputs, and its converter does not say which those are."""
    outputs: Sequence[str] | None = None
    """The names of its tensors, in a format that names those apart. One that is unused is ""."""
    source: Any = None
    """What else its importer needs of it."""

    @property
    def needs(self) -> list[str]:
        return [ref.node for ref in self.inputs] + [*self.after]


@attrs.define(eq=False)
class Block:
    """A graph, a function, a branch or a part of a loop, with its nodes in an order to run in."""

    parameters: Sequence[str]
    nodes: Sequence[Definition]
    results: Sequence[Ref]
    after: Sequence[str] = ()
    """The nodes that must run, whether or not the results need them."""
    prefix: str = ""
    """What its nodes' names need not repeat."""
    outer: Sequence[str] = ()
    """The nodes of the block around it that it names."""


class MalformedError(Exception):
    """The nodes do not form a valid graph. `node` names the one at which that shows."""

    def __init__(self, node: str, reason: str, hint: str = "") -> None:
        super().__init__(reason)
        self.node, self.reason, self.hint = node, reason, hint
