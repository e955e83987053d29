"""Calls to the user's own Python during a run."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from graphdsl.array.builders import build
from graphdsl.ir.nodes import Operand, Output
from graphdsl.ir.opdef.constraints import ValueFault, not_negative, require
from graphdsl.ir.opdef.fields import DTypeAttr, ShapeAttr, SideInputs, result
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.opdef.samples import Gen
from graphdsl.ir.types import conversion
from graphdsl.ir.types.dtypes import DATA, Array, DTypeLike
from graphdsl.ir.types.shapes import Shape, ShapeLike, TensorType


class PyFunc(Op):
    """Calls `fn` on the host, with a copy of each input as a NumPy array.

    The result is converted to `dtype` as a feed is, and must have `shape`, in which None allows any
    size.
    """

    SIZED_BY_DATA = True
    EFFECTS = "writes"

    inputs: SideInputs
    fn: Callable[..., Any]
    dtype: DTypeAttr
    shape: ShapeAttr
    y: Output = result()

    def infer(self) -> TensorType:
        require(callable(self.fn), f"fn must be a function, not {self.fn!r}")
        require(self.dtype in DATA, f"the result must be {DATA.description}, not {self.dtype}")
        not_negative(self.shape or ())
        return TensorType(self.dtype, self.shape)

    def reference(self, inputs: Sequence[Array]) -> Array:
        try:
            returned = self.fn(*map(np.array, inputs))
        except MemoryError:
            raise
        except Exception as error:
            raise ValueFault(f"its function raised {error!r}") from error
        try:
            array = np.array(conversion.to_array(returned, self.dtype))
        except conversion.ConversionError as error:
            raise ValueFault(f"its function gave {conversion.summary(returned)}: {error}") from None
        if not Shape(self.shape).is_compatible_with(array.shape):
            raise ValueFault(
                f"its function gave shape {list(array.shape)}, not {Shape(self.shape)}"
            )
        return array

    @classmethod
    def sample(cls, g: Gen) -> Self:
        x = g.tensor(DATA)
        return cls([x], np.flip, x.dtype, [None if g.flag() else size for size in g.alike(x.shape)])


def py_func(
    fn: Callable[..., Any], inputs: Sequence[Operand], dtype: DTypeLike, shape: ShapeLike
) -> Output:
    """A tensor that is computed by calling the Python function `fn`, in each run that needs it.

    `fn` runs on the host and gets a NumPy copy of each of `inputs` as a positional argument. It
    returns one value, which is converted to `dtype` as a feed is and must have `shape`; a size of
    None allows any size. If `fn` raises or returns something else, the run raises
    InvalidArgumentError. There is no gradient.

    >>> with gd.Graph() as graph:
    ...     x = gd.placeholder(gd.float32, ("n",))
    ...     middle = gd.py_func(np.median, [x], gd.float32, ())
    >>> gd.Session(graph, "numpy").run(middle, {x: [9, 1, 4]})
    array(4., dtype=float32)
    """
    return build(PyFunc, inputs, fn, dtype, shape)
