"""The text form in full: every constant, and nothing that would not load."""

from typing import Any

from graphdsl.errors import UnimplementedError
from graphdsl.formats.reader import Reader
from graphdsl.ir import diagnostics, literals
from graphdsl.ir.dtypes import Array
from graphdsl.ir.dump import Writer
from graphdsl.ir.fields import Declared
from graphdsl.ir.graph import Graph, as_graph
from graphdsl.ir.nodes import Operation
from graphdsl.ir.op import registry
from graphdsl.ir.sites import misuse


class _UnwritableError(Exception):
    pass


class ExactWriter(Writer):
    def line(self, operation: Operation) -> str:
        op_class = operation.signature.spec.op_class
        try:
            if registry[op_class.OP_NAME].is_builtin() and not op_class.is_builtin():
                raise _UnwritableError(f"it would load as graphdsl's own {op_class.OP_NAME}")
            return super().line(operation)
        except _UnwritableError as error:
            reason = f"this op cannot be saved: {error}"
            found = diagnostics.of_values(operation, operation.signature, reason)
            raise UnimplementedError([found]) from None

    def array(self, array: Array) -> str:
        return literals.array(array)

    def data(self, data: bytes) -> str:
        return literals.encoded(data)

    def other(self, value: Any, field: Declared) -> str:
        kind = "Python code" if callable(value) else f"a {type(value).__name__}"
        raise _UnwritableError(f"its {field.name} is {kind}, which a file cannot hold")


def dumps(graph: Graph) -> str:
    """The graph as text that `loads` reads back. It has every constant, and no source lines."""
    return ExactWriter().text(as_graph(graph, "dumps").operations)


def loads(text: str, *, check_types: bool = True) -> Graph:
    """The graph that `text` describes. An op that is not valid is kept, for `validate` to report.

    Without `check_types`, the types that are written beside results are not held to those inferred.
    """
    if not isinstance(text, str):
        raise misuse(
            f"loads() takes a str, not a {type(text).__name__}", hint="for a file, use load"
        )
    return Reader(text.removeprefix("\ufeff"), "<text>", check_types).read()
