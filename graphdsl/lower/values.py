"""The values and blocks of StableHLO text, and how a list of values is spelled."""

from collections.abc import Sequence

import attrs

from graphdsl.ir.types.dtypes import Array, DType
from graphdsl.ir.types.shapes import TensorType
from graphdsl.ir.types.sizes.dims import Size
from graphdsl.lower import syntax


@attrs.define(eq=False)
class Value:
    """An SSA value in the StableHLO text. `literal` holds its elements if they are known.

    `origins` names the arithmetic ops that XLA may find behind a float, or is None if they are
    unknown. `varies` is true if the value is certainly not a constant. `lower/rules/arithmetic.py`
    explains both.
    """

    name: str
    type: TensorType
    literal: Array | None = None
    origins: frozenset[str] | None = None
    varies: bool = False

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> tuple[Size, ...]:
        return self.type.shape


OPAQUE = frozenset[str]()
"""The origins of a value through which XLA cannot see."""
COMPUTED = frozenset(["other"])
"""The origins of a result that XLA merges with nothing, but for a cast from 16 bits."""


@attrs.define(eq=False)
class TextBlock:
    """The statements of a function, or of a region of one of StableHLO's own ops."""

    arguments: list[Value]
    lines: list[str]
    results: list[Value]

    def as_function(self, symbol: str) -> list[str]:
        types = ", ".join(syntax.tensor(x.type) for x in self.results)
        heading = f"  func.func {symbol}({parameters(self.arguments)}) -> ({types}) {{"
        return [heading, *self.lines, f"    {returning(self.results)}", "  }"]


def function_type(operands: Sequence[Value], results: Sequence[TensorType]) -> str:
    given = ", ".join([syntax.tensor(x.type) for x in operands])
    returned = ", ".join(map(syntax.tensor, results))
    return f"({given}) -> {returned if len(results) == 1 else f'({returned})'}"


def parameters(values: Sequence[Value]) -> str:
    return ", ".join(f"{x.name}: {syntax.tensor(x.type)}" for x in values)


def returning(values: Sequence[Value]) -> str:
    names, types = (
        ", ".join(x.name for x in values),
        ", ".join(syntax.tensor(x.type) for x in values),
    )
    return f"return {names} : {types}" if values else "return"
