"""Changes of dtype."""

from typing import Any, Self

import numpy as np

from graphdsl.array.array_api import Device, dtype_of, scope_on
from graphdsl.ir.eager import copied
from graphdsl.ir.nodes import Operand, Output
from graphdsl.ir.opdef.constraints import Fault, expect, require
from graphdsl.ir.opdef.fields import DTypeAttr, Input, result
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.opdef.samples import Gen
from graphdsl.ir.operands import lift
from graphdsl.ir.scope import Scope, scope_for
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.dtypes import (
    COMPLEX,
    FLOAT,
    INEXACT,
    INTEGER,
    NUMBER,
    NUMERIC_OR_BOOL,
    Array,
    DTypeLike,
)
from graphdsl.ir.types.shapes import TensorType
from graphdsl.ir.types.sizes.dims import equal


class Cast(Op):
    """Converts each number or bool to `dtype`.

    A float becomes an integer by dropping its fraction. A float that is out of range becomes the
    nearest end of the range, and NaN becomes 0. An integer that is out of range wraps around.
    A complex number becomes only another complex number, or a bool.
    """

    BROADCASTS = True

    x: Input
    dtype: DTypeAttr
    y: Output = result()

    def infer(self) -> TensorType:
        if self.dtype not in NUMERIC_OR_BOOL:
            raise Fault(f"a cast gives a number or bool, not {self.dtype}")
        if self.x.dtype in COMPLEX and self.dtype in NUMBER:
            reason = f"a cast from {self.x.dtype} to {self.dtype} would drop the imaginary part"
            raise Fault(reason, hint="take gd.real, gd.imag or gd.abs first", also=(TypeError,))
        return TensorType(self.dtype, expect(self.x, NUMERIC_OR_BOOL).shape)

    def reference(self, x: Array) -> Array:
        if self.x.dtype in COMPLEX and self.dtype in NUMBER:
            raise TypeError("NumPy would drop the imaginary part")
        if self.x.dtype not in FLOAT or self.dtype not in INTEGER:
            return x.astype(self.dtype.dtype)
        low, high = (np.array(end, self.dtype.dtype) for end in dtypes.limits(self.dtype))
        wide = np.nan_to_num(x.astype(np.float64), nan=0.0)
        inside = wide.astype(self.dtype.dtype)
        return np.where(wide <= float(low), low, np.where(wide >= float(high), high, inside))

    def on_sizes(self, x: Array) -> Any:
        return x if self.x.dtype in INTEGER and self.dtype in INTEGER else NotImplemented

    def vjp(self, scope: Scope, dy: Output) -> Any:
        from graphdsl.array.complex_numbers import real  # which is built on this module

        is_made_complex = self.dtype in COMPLEX and self.x.dtype not in COMPLEX
        return astype(real(dy) if is_made_complex else dy, self.x.dtype)

    @classmethod
    def sample(cls, g: Gen) -> Self:
        x, dtype = g.tensor(NUMERIC_OR_BOOL, wide=True), g.dtype(NUMERIC_OR_BOOL)
        return cls(x, g.dtype(COMPLEX) if x.dtype in COMPLEX and dtype in NUMBER else dtype)


class Bitcast(Op):
    """Reads the bytes of a tensor of numbers as another number dtype.

    A narrower `dtype` adds a last axis that holds the pieces of each element. A wider one removes
    the last axis, whose size must be the ratio of the two widths.
    """

    BROADCASTS = True

    x: Input
    dtype: DTypeAttr
    y: Output = result()

    def infer(self) -> TensorType:
        if self.dtype not in NUMBER:
            raise Fault(f"a bitcast gives a real number, not {self.dtype}")
        old, new = self.x.dtype.bits, self.dtype.bits
        shape = expect(self.x, NUMBER, min_rank=int(old < new)).shape
        if old < new:
            reason = f"the last axis must be {new // old} to make {self.dtype}, not {shape[-1]}"
            require(equal(shape[-1], new // old), reason, (self.x, -1))
            return TensorType(self.dtype, shape[:-1])
        return TensorType(self.dtype, shape if old == new else [*shape, old // new])

    def reference(self, x: Array) -> Array:
        parts = x.itemsize / self.dtype.dtype.itemsize
        if parts < 1 and x.shape[-1] * parts != 1:
            raise ValueError("the last axis is not one element")
        shape = x.shape[:-1] if parts < 1 else x.shape if parts == 1 else (*x.shape, int(parts))
        return x.flatten().view(self.dtype.dtype).reshape(shape)

    @classmethod
    def sample(cls, g: Gen) -> Self:
        old, new = g.dtype(NUMBER), g.dtype(NUMBER)
        shape = [*g.shape(max_rank=2), g.size_of(new.bits // old.bits)]
        return cls(g.tensor(old, shape) if old.bits < new.bits else g.tensor(old), new)


def astype(
    x: Operand, dtype: DTypeLike, /, *, copy: bool = True, device: Device | None = None
) -> Output:
    """Converts each number or bool in `x` to `dtype`, keeping the shape.

    A float becomes an integer by dropping its fraction; out of range it becomes the nearest end of
    the range, and NaN becomes 0. An integer that is out of range wraps around. As a bool, anything
    but zero is true. A complex number is refused a real dtype: take `real` or `abs` first. `copy`
    matters only to item assignment in eager mode: without it, the result may be `x` itself.

    >>> with gd.Eager():
    ...     gd.astype([1.9, -1.9, 300.0], gd.int8).as_tensor()
    array([  1,  -1, 127], dtype=int8)
    """
    scope = scope_on(device, x)
    target = dtype_of(dtype, Cast.OP_NAME)
    tensor = lift(scope, x, target if target in INEXACT else None, Cast.OP_NAME, is_typed=True)
    unchanged = tensor.dtype is target and (device is None or device == tensor.device)
    is_needed = not (unchanged and scope.is_plain) or tensor.op.exact is not None
    return Cast.create(scope, tensor, target).y if is_needed else copied(tensor) if copy else tensor


def bitcast(x: Operand, dtype: DTypeLike) -> Output:
    """Reads the bytes of `x` as `dtype`, without converting values. Both are real number dtypes.

    A narrower `dtype` adds a last axis, so float32 `[n]` becomes uint8 `[n, 4]`. A wider one
    removes the last axis, whose size must be the ratio of the two widths. There is no gradient.
    """
    return Bitcast.create(scope_for([x]), x, dtype).y
