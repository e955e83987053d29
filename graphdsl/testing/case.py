"""A drawn test case."""

from typing import Any

import attrs

from graphdsl.ir.graph import Graph
from graphdsl.ir.nodes import Output, label
from graphdsl.ir.types.dtypes import Array
from graphdsl.testing.scripts import script


@attrs.frozen(eq=False, repr=False)
class Case:
    """A test case: a graph, the `feeds` and `fetches` to run it with, and the expected values.

    The strategies `op_cases` and `graphs` draw cases, and `check_case` and `check_gradients` take
    them. A case prints as Python that defines `graph`, `feeds` and `outputs`, for pasting into a
    test that has imported `gd` and `np`.
    """

    graph: Graph
    feeds: dict[Output, Array]
    fetches: list[Output]
    dims: dict[str, int]
    """The size that the feeds give each name."""
    expected: dict[Output, Array] | None
    """Each tensor's value, from the references alone. None if the case must be refused."""

    def __repr__(self) -> str:
        return script(self.graph, named_feeds(self), output_names(self))

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        # Without this, Hypothesis prints the fields. The line ends keep its own text apart.
        printer.text(f"\n{self!r}\n")


def named_feeds(case: Case) -> dict[str, Array]:
    return {label(x): value for x, value in case.feeds.items()}


def output_names(case: Case) -> list[str]:
    return [label(x) for x in case.fetches]
