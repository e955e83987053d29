"""A drawn test case."""

import textwrap
from typing import Any

import attrs

from graphdsl.ir.graph import Graph
from graphdsl.ir.nodes import Output
from graphdsl.ir.text.printer import Writer
from graphdsl.ir.types.dtypes import Array


@attrs.frozen(eq=False, repr=False)
class Case:
    """A test case: a graph, the `feeds` and `fetches` to run it with, and the expected values.

    The strategies `op_cases` and `graphs` draw cases, and `check_case` and `check_gradients` take
    them. A case prints as its ops, sizes and feeds.
    """

    graph: Graph
    feeds: dict[Output, Array]
    fetches: list[Output]
    dims: dict[str, int]
    """The size that the feeds give each name."""
    expected: dict[Output, Array] | None
    """Each tensor's value, from the references alone. None if the case must be refused."""

    def __repr__(self) -> str:
        feeds = [f"feed {x.op.name} = {_short(value)}" for x, value in self.feeds.items()]
        sizes = [", ".join(f"{name} = {size}" for name, size in self.dims.items())]
        writer = Writer()
        ops = [*writer.declarations(self.graph), *writer.lines(self.graph.operations)]
        body = "\n".join(filter(None, [*ops, *sizes, *feeds]))
        return f"Case(\n{textwrap.indent(body, '    ')}\n)"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self))  # or Hypothesis prints the fields


def _short(value: Array) -> str:
    return str(value.tolist()) if value.size else f"an empty array of shape {value.shape}"
