"""The text form in full: every constant, and nothing that would not load."""

from collections.abc import Sequence
from typing import Any

from graphdsl.errors import NotFoundError, UnimplementedError
from graphdsl.formats.text.reader import Reader
from graphdsl.ir.check import diagnostics
from graphdsl.ir.graph import Graph, as_graph
from graphdsl.ir.locations import misuse
from graphdsl.ir.nodes import Operation
from graphdsl.ir.opdef.fields import OpField
from graphdsl.ir.opdef.op import registry
from graphdsl.ir.text import literals
from graphdsl.ir.text.printer import Writer
from graphdsl.ir.traversal import declared_symbols
from graphdsl.ir.types.dtypes import Array


class _UnwritableError(Exception):
    pass


class ExactWriter(Writer):
    """Writes text that loads back exactly, and refuses any op that would not."""

    def line(self, operation: Operation, aliases: Sequence[Sequence[str]] = ()) -> str:
        op_class = operation.op_class
        try:
            loaded = registry[op_class.OP_NAME]
            if loaded is not op_class and repr(loaded) != repr(op_class):  # a cell may be run again
                raise _UnwritableError(
                    f"it would load as {loaded.__module__}.{loaded.__qualname__}"
                )
            for name in operation.spec.symbols:
                if name.startswith("?") and not _has_source(name, operation):
                    raise _UnwritableError(f"its size {name} is not that of a tensor in this graph")
            aliases = [operation.env.aliases.of(x) for x in operation.outputs]
            return super().line(operation, aliases if any(aliases) else ())
        except _UnwritableError as error:
            reason = f"this op cannot be saved: {error}"
            found = diagnostics.of_values(operation, operation.signature, reason)
            raise UnimplementedError([found]) from None

    def array(self, array: Array) -> str:
        return literals.array(array)

    def data(self, data: bytes) -> str:
        return literals.encoded(data)

    def other(self, value: Any, field: OpField) -> str:
        kind = "Python code" if callable(value) else f"a {type(value).__name__}"
        raise _UnwritableError(f"its {field.name} is {kind}, which a file cannot hold")


def _has_source(size: str, operation: Operation) -> bool:
    try:
        source = operation.env.source_of(size)
    except NotFoundError:
        return False
    return source is None or (source.op is not operation and size in declared_symbols([source]))


def dumps(graph: Graph) -> str:
    """Returns the graph as text that `loads` reads back.

    Unlike `str(graph)`, the text has every element of every constant. Source locations are not
    kept. An op that text cannot hold, such as one that calls a Python function, is an
    UnimplementedError.

    >>> with gd.Graph() as graph:
    ...     y = gd.exp(gd.placeholder(gd.float32, ("n", 3), name="x"))
    >>> print(gd.dumps(graph))
    graphdsl 1
    x: float32[n, 3] = Placeholder()
    Exp: float32[n, 3] = Exp(x)
    end graph
    """
    return ExactWriter().text(as_graph(graph, "dumps"))


def loads(text: str, *, check_types: bool = True) -> Graph:
    """Returns the graph that `text` describes, in the form that `dumps` writes.

    Malformed text is a LoadError with a line and a column. So is a written result type that differs
    from the inferred one, unless `check_types` is false. A type that can be inferred may be left
    out. An op that is not valid is kept, for `validate` to report.

    >>> graph = gd.loads('''graphdsl 1
    ... x: float32[n, 3] = Placeholder()
    ... total = Sum(x, axis=[1])
    ... end graph''')
    >>> graph.output("total").shape
    [n]
    """
    if not isinstance(text, str):
        raise misuse(
            f"loads() takes a str, not a {type(text).__name__}", hint="for a file, use load"
        )
    return Reader(text.removeprefix("\ufeff"), "<text>", check_types).read()
