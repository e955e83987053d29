"""The ops through which values and sizes enter a graph."""

from typing import Any, Self, cast

import numpy as np

from graphdsl.ir.nodes import Output
from graphdsl.ir.opdef.constraints import Fault, ValueFault, expect, not_negative, scalars
from graphdsl.ir.opdef.fields import (
    DTypeAttr,
    Field,
    OptionalSizeAttr,
    ShapeAttr,
    SideInput,
    SizeAttr,
    default,
    result,
)
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.opdef.samples import Gen
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.conversion import OutOfBoundsError, aligned_copy, compact, to_array
from graphdsl.ir.types.dtypes import DATA, INTEGER, NUMBER, NUMBER_OR_BOOL, Array
from graphdsl.ir.types.shapes import TensorType
from graphdsl.ir.types.sizes.dims import unknown_size


class Source(Op, family=True):
    """A tensor that is known only by its type."""

    dtype: DTypeAttr
    shape: ShapeAttr = default(None)
    output: Output = result()

    def infer(self) -> TensorType:
        not_negative(self.shape or ())
        return TensorType(self.dtype, self.shape)

    def reference(self) -> Array:
        raise ValueFault("it must be fed")


class Parameter(Source):
    """A tensor that a branch, a loop or a function is given."""

    HOLDS_VARIABLES = True


class ImplicitInput(Op, family=True):
    """An op whose result each run is given without a feed, such as a variable's handle.

    Its own inputs do not run.
    """

    EFFECTS, NEEDS_STATE = "reads", True

    def reference(self, *args: Any) -> Array:
        raise ValueFault("only a session can give its value")


class Placeholder(Source):
    """A tensor that is fed when the graph runs."""

    @classmethod
    def sample(cls, g: Gen) -> Self:
        return cls(g.dtype(DATA), g.shape())


class ArrayAttr(Field[Any, Array]):
    """An array. The graph keeps a copy, which later changes to the original do not reach."""

    @staticmethod
    def convert(value: Any) -> Array:
        given = to_array(value)
        is_bytes = isinstance(cast(object, given.base), bytes) and not given.flags.writeable
        if is_bytes and given.flags.c_contiguous and given.flags.aligned:
            return given  # which nothing can change
        array = aligned_copy(compact(given))
        array.flags.writeable = False
        return array if array.shape == given.shape else np.broadcast_to(array, given.shape)


class Const(Op):
    """A fixed tensor."""

    value: ArrayAttr
    output: Output = result()

    def infer(self) -> TensorType:
        return TensorType(dtypes.as_dtype(self.value.dtype), self.value.shape)

    def reference(self) -> Array:
        return self.value

    @classmethod
    def sample(cls, g: Gen) -> Self:
        return cls(g.array(g.dtype(DATA), [g.value_of(size) for size in g.shape()]))


class SizeValue(Op):
    """The value that a size has in a run, as a scalar."""

    value: SizeAttr
    dtype: DTypeAttr
    output: Output = result()

    def infer(self) -> TensorType:
        if self.dtype not in NUMBER_OR_BOOL:
            raise Fault(f"a size is a number, so it cannot be {self.dtype}")
        if isinstance(self.value, int) and self.dtype in NUMBER:
            try:
                fits = bool(np.isfinite(to_array(self.value, self.dtype)))
            except OutOfBoundsError:
                fits = False
            if not fits:
                raise Fault(f"the size {self.value} does not fit in {self.dtype}")
        return TensorType(self.dtype, ())

    def reference(self) -> Array:
        return np.array(self.value, self.dtype.dtype)

    def on_sizes(self) -> Any:
        return self.value if self.dtype in INTEGER else NotImplemented

    @classmethod
    def sample(cls, g: Gen) -> Self:
        return cls(g.size(), g.dtype(NUMBER_OR_BOOL))


class AsSize(Op):
    """An empty tensor whose first size is the value of the integer scalar `x`, on the host.

    A value that is negative, or above `max`, fails the run.
    """

    SIZED_BY_DATA = True

    x: SideInput
    max: OptionalSizeAttr = default(None)
    y: Output = result()

    def infer(self) -> TensorType:
        expect(self.x, INTEGER)
        scalars(self.x)
        not_negative([self.max])
        return TensorType(dtypes.bool_, [unknown_size(max=self.max), 0])

    def checks_values(self) -> bool:
        return True

    def reference(self, x: Array) -> Array:
        if x.ndim or (self.max is not None and self.max < 0):
            raise ValueError("x must be a scalar, and max a size")
        most = 2**63 - 1 if self.max is None else int(self.max)
        if not 0 <= int(x) <= most:
            wanted = "negative" if x < 0 else f"above {most}"
            raise ValueFault(f"a size cannot be {wanted}, but the data make it {x}")
        return np.zeros((int(x), 0), bool)

    @classmethod
    def sample(cls, g: Gen) -> Self:
        return cls(g.tensor(INTEGER, (), within=(0, 4)), g.size(4, 6) if g.flag() else None)
