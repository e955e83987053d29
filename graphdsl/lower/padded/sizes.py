"""VaryingSizes, the names of the sizes that a program decides as it runs, and their values."""

import math
import re
from collections.abc import Callable, Iterable

from graphdsl.ir.types import dtypes
from graphdsl.ir.types.sizes import limits
from graphdsl.ir.types.sizes.dims import Dim, Size
from graphdsl.ir.types.sizes.polynomial import Limits, Poly
from graphdsl.ir.types.sizes.solver import Clause
from graphdsl.lower.bounds import PADDED
from graphdsl.lower.builder import Builder
from graphdsl.lower.padded.storage import NoPaddedFormError
from graphdsl.lower.symbolic.arithmetic import SizeArithmetic
from graphdsl.lower.values import Value


class VaryingSizes:
    """Each name has an int64 scalar, and limits from which the capacity of any size follows."""

    def __init__(self, b: Builder) -> None:
        self._b = b
        self.values: dict[str, Value] = {}
        self._highs: dict[str, int] = {}
        self.labels: dict[str, str] = {}
        """What the graph calls each, for messages."""

    def new(self, value: Value, high: int, low: int) -> Dim:
        """A size that has this value, which is from `low` to `high`."""
        name = f"{PADDED}{len(self.values)}"
        self.values[name], self._highs[name] = value, high
        return Dim(limits.symbol(name, Limits(Poly.of(low), Poly.of(high))))

    def scalar(self, size: Size) -> Value:
        return self._written(lambda arithmetic: arithmetic.scalar(size))

    def holds(self, clause: Clause) -> Value:
        return self._written(lambda arithmetic: arithmetic.holds(clause))

    def _written(self, compute: Callable[[SizeArithmetic], Value]) -> Value:
        """Computes in the current block, since a name has no value outside its own."""
        arithmetic = SizeArithmetic(self._b, self._named, {})
        value = compute(arithmetic)
        self._b.lines += arithmetic.lines
        return value

    def _named(self, name: str) -> Value:
        if name not in self.values:
            raise NoPaddedFormError(f"the size {name} is not known inside the program")
        return self.values[name]

    def in_one_number(self, names: Iterable[str]) -> tuple[Value, Callable[[int], dict[str, int]]]:
        """A scalar whose digits are the values of some names, and the function that reads them.

        The status word has room for one number. Names that do not fit are left out.
        """
        b, bases = self._b, dict[str, int]()
        number, places = b.scalar(0, dtypes.int64), dict[str, int]()
        for name in sorted(self.values.keys() & names):
            place, base = math.prod(bases.values()), self._highs[name] + 1
            if place * base < 2**63:
                bases[name], places[name] = base, place
                number = b.map("add", number, b.map("multiply", self.values[name], place))
        return number, lambda found: {name: found // places[name] % bases[name] for name in bases}

    def labelled(self, text: str) -> str:
        """A message with the graph's names in place of these."""
        return re.sub(rf"{PADDED}\d+", lambda name: self.labels.get(name[0], name[0]), text)
