"""Weights, the constants that are too large for a module's text, and so become its arguments."""

import math
import re
from collections.abc import Iterable

from graphdsl.ir.types import dtypes
from graphdsl.ir.types.dtypes import Array
from graphdsl.ir.types.shapes import TensorType
from graphdsl.lower import syntax
from graphdsl.lower.builder import Builder
from graphdsl.lower.values import OPAQUE, Value

_MOST_ROWS = 64
_FEWEST_ELEMENTS = 2**16


class Weights:
    def __init__(self) -> None:
        self._values: dict[tuple[int, bool], Value] = {}
        self.arrays: dict[Value, Array] = {}
        self.transposes: dict[Value, Value] = {}
        """The weight that each of some values is the transpose of."""

    def value(self, array: Array, type_: TensorType, is_transposed: bool = False) -> Value:
        """The argument that holds `array`, or its transpose."""
        new = Value(f"%weight{len(self._values)}", type_, origins=OPAQUE)
        value = self._values.setdefault((id(array), is_transposed), new)
        self.arrays.setdefault(value, array.T if is_transposed else array)
        return value

    def transposed(self, y: Value) -> Value | None:
        """The argument that holds the transpose of the matrix `y`, if that is a constant."""
        if y not in self.arrays:
            return self.transposes.get(y)
        return self.value(self.arrays[y], TensorType(y.dtype, y.shape[::-1]), True)

    def read_by(self, lines: Iterable[str]) -> list[Value]:
        """The arguments that are needed. A weight may be read only in its transposed form."""
        if not any(is_transposed for _, is_transposed in self._values):
            return list(self.arrays)
        names = set(re.findall(r"%weight\d+", "\n".join(lines)))
        return [x for x in self.arrays if x.name in names]


def is_better_on_the_left(x: Value, y: Value) -> bool:
    """XLA's CPU product repacks its right operand in every run, which few rows do not repay."""
    if y.dtype is not dtypes.float32 or len(y.shape) != 2:
        return False
    rows, elements = (math.prod(map(int, shape)) for shape in (x.shape[:-1], y.shape))
    return 1 < rows <= _MOST_ROWS and elements >= _FEWEST_ELEMENTS


def product_on_the_left(b: Builder, x: Value, transposed: Value, type_: TensorType) -> Value:
    """`x @ y` as `(y.T @ x.T).T`. Without the barriers, XLA would undo that."""

    def fixed(z: Value) -> Value:
        return b.emit(f"optimization_barrier {z.name} : {syntax.tensor(z.type)}", z.type)

    rows = math.prod(x.shape[:-1])
    columns = fixed(b.transpose(b.reshape(x, [rows, x.shape[-1]]), [1, 0]))
    product = b.dot(transposed, columns, ([], []), TensorType(x.dtype, [type_.shape[-1], rows]))
    return b.reshape(b.transpose(fixed(product), [1, 0]), type_.shape)
