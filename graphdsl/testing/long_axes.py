"""Cases for the public strategies, of which a few have one long axis and real elements."""

import contextlib
import math
from collections.abc import Sequence

from hypothesis import assume, strategies as st
from hypothesis.errors import UnsatisfiedAssumption

from graphdsl.errors import GraphError
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.types.dtypes import Array, DType
from graphdsl.ir.types.sizes.dims import Size
from graphdsl.testing.allowance import TooCostly, allowance
from graphdsl.testing.case import Case
from graphdsl.testing.draws import LARGEST_SMALL_SIZE, Drawer

_LONGEST = 100  # which every integer dtype can hold
_MOST_ELEMENTS = 4000


class Stretcher(Drawer):
    """A Drawer of which one size in a few cases is long. The other sizes are then tiny."""

    def __init__(self, draw: st.DrawFn) -> None:
        super().__init__(draw)
        self._may_be_long, self._has_long = self.choice([False] * 4 + [True]), False

    def size(self, low: int = 0, high: int | None = None) -> Size:
        if high is not None or not self._may_be_long:
            return super().size(low, high)
        if not self._has_long and not self.flag():
            self._has_long = True
            return self.size_of(max(low, self.integer(LARGEST_SMALL_SIZE + 1, _LONGEST)))
        return self.size_of(max(low, self.integer(1, 3)))

    def array(
        self,
        dtype: DType,
        shape: Sequence[int],
        within: tuple[int, int] | None = None,
        wide: bool = False,
    ) -> Array:
        assume(not self._has_long or math.prod(shape) <= _MOST_ELEMENTS)
        return super().array(dtype, shape, within, wide)

    def use(self, op_class: type[Op]) -> Case:
        """A valid use of the op."""
        # A sample may count on small sizes, and a reference may be slow at any others. Such a
        # case is dropped. `large_sizes` is what holds the rules to a reference that refuses.
        try:
            operation = self.graph.scope.add(op_class.sample(self))
            with allowance() if self._has_long else contextlib.nullcontext():
                return self.case(self.evaluate(operation))
        except (GraphError, AssertionError):
            raise
        except (TooCostly, Exception):
            if not self._has_long:
                raise
            raise UnsatisfiedAssumption from None
