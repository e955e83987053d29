"""Tensors made from plain values, or filled with one."""

import contextlib
from typing import Any, Self

import numpy as np

from graphdsl.array.array_api import Device, dtype_of, scope_on
from graphdsl.array.casts import astype
from graphdsl.array.joins import stack
from graphdsl.array.reshapes import Sizes, broadcast_to
from graphdsl.array.sources import constant, identity, in_steps
from graphdsl.errors import MisuseError
from graphdsl.ir.eager import copied
from graphdsl.ir.locations import misuse
from graphdsl.ir.nodes import Operand, Output
from graphdsl.ir.opdef.batches import Batch
from graphdsl.ir.opdef.constraints import broadcasts_to, not_negative
from graphdsl.ir.opdef.fields import Input, SideInput, SizesAttr, result
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.opdef.samples import Gen
from graphdsl.ir.operands import lift
from graphdsl.ir.scope import Scope
from graphdsl.ir.types import conversion, dtypes
from graphdsl.ir.types.dtypes import DATA, FLOAT, INTEGER, NUMERIC, Array, DTypeLike
from graphdsl.ir.types.shapes import MAX_RANK
from graphdsl.ir.types.sizes.dims import Dim


class Full(Op):
    """A tensor of the given shape with the dtype of `fill_value`, which is broadcast to fill it."""

    fill_value: Input
    shape: SizesAttr
    y: Output = result()

    def check(self) -> None:
        not_negative(self.shape)
        broadcasts_to(self.fill_value, self.shape)

    def expand(self, scope: Scope) -> Output:
        return broadcast_to(self.fill_value, self.shape)

    def reference(self, fill_value: Array) -> Array:
        return np.broadcast_to(fill_value, tuple(map(int, self.shape)))

    @classmethod
    def sample(cls, g: Gen) -> Self:
        return cls(g.tensor(DATA, ()), g.shape())


class FullLike(Op):
    """`fill_value` broadcast to the shape of `x`. The result has the dtype of `fill_value`."""

    SHAPE_INPUTS = ("x",)

    x: SideInput
    fill_value: Input
    y: Output = result()

    def check(self) -> None:
        broadcasts_to(self.fill_value, self.x.shape, like=self.x)

    def expand(self, scope: Scope) -> Output:
        return broadcast_to(self.fill_value, self.x.shape)

    def reference(self, x: Array, fill_value: Array) -> Array:
        return np.broadcast_to(fill_value, x.shape)

    def vjp(self, scope: Scope, dy: Output) -> Any:
        return None, dy

    def vmap(self, batch: Batch) -> Any:
        return batch.again(fill_value=batch.aligned(self.fill_value, len(self.x.shape)))

    @classmethod
    def sample(cls, g: Gen) -> Self:
        return cls(g.tensor(DATA), g.tensor(DATA, ()))


@in_steps
def asarray(
    obj: Any,
    /,
    *,
    dtype: DTypeLike | None = None,
    device: Device | None = None,
    copy: bool | None = None,
) -> Output:
    """Converts `obj` to a tensor: a tensor, a plain value, or nested lists with tensors or Dims.

    Without `dtype`, a tensor or an array keeps its own, Python floats are float32, complex numbers
    complex64, and ints int32 if they fit. Unlike `constant`, it drops fractions to reach an integer
    `dtype`. An array is always copied, and an eager tensor if `copy` is true.

    >>> with gd.Eager():
    ...     gd.asarray([1.5, gd.constant(2.5)], dtype=gd.int32).as_tensor()
    array([1, 2], dtype=int32)
    """
    leaves = _leaves(obj)
    with scope_on(device, *leaves):
        if isinstance(obj, Output | Op):
            x = copied(obj.as_output()) if copy else obj.as_output()
            x = x if device in (None, x.device) else identity(x)
        elif leaves and isinstance(obj, list | tuple):
            plain = [dtype is None and not isinstance(item, list | tuple) for item in obj]
            x = stack(
                [i if p else asarray(i, dtype=dtype) for i, p in zip(obj, plain, strict=True)]
            )
        else:
            return constant(obj if dtype is None or leaves else _truncated(obj, dtype), dtype)
        is_done = dtype is None or (x.dtype == dtype and x.op.exact is None)
        return x if is_done else astype(x, dtype_of(dtype, "asarray"))


def _leaves(obj: Any) -> list[Any]:
    """The tensors and Dims in nested lists."""
    found, pending = [], [obj]
    for _ in range(MAX_RANK + 1):
        found += [item for item in pending if isinstance(item, Output | Op | Dim)]
        pending = [item for items in pending if isinstance(items, list | tuple) for item in items]
    return found


def _truncated(value: Any, dtype: DTypeLike) -> Any:
    """`value` after the lossy conversions to `dtype` that NumPy makes and `constant` refuses."""
    own, wanted = conversion.own_dtype(value), dtype_of(dtype, "asarray")
    if own in FLOAT and wanted in INTEGER:
        return np.trunc(value)
    wraps = hasattr(value, "dtype") and own in INTEGER and wanted in INTEGER
    if wraps or (own in NUMERIC and wanted is dtypes.bool_):
        with contextlib.suppress(TypeError, ValueError):  # left for `constant` to explain
            return np.asarray(value).astype(wanted.dtype)
    return value


def from_dlpack(x: Any, /, *, device: Device | None = None, copy: bool | None = None) -> Output:
    """A constant with the values and dtype of `x`, another library's array that supports DLPack.

    The values are always copied, whatever `copy` says. An object with no `__dlpack__` raises
    MisuseError.
    """
    if not hasattr(x, "__dlpack__"):
        raise misuse(
            f"{conversion.summary(x)} does not support DLPack", "from_dlpack", "use gd.asarray"
        )
    try:
        given = x if isinstance(x, Output) else np.from_dlpack(x)
    except (BufferError, RuntimeError) as error:
        reason = f"NumPy cannot take {conversion.summary(x)} by DLPack: {error}"
        raise misuse(reason, "from_dlpack", also=(BufferError,)) from None
    return asarray(given, device=device, copy=True)


def full(
    shape: Sizes,
    fill_value: Operand,
    *,
    dtype: DTypeLike | None = None,
    device: Device | None = None,
) -> Output:
    """A tensor of the given shape, filled with `fill_value`, which may be a tensor that broadcasts.

    Each size is an integer, a name or a Dim. Without `dtype`, the result has the dtype that
    `asarray` gives to `fill_value`.

    >>> with gd.Eager():
    ...     gd.full((2,), 7).as_tensor()
    array([7, 7], dtype=int32)
    """
    scope = scope_on(device, fill_value)
    return Full.create(scope, _fill(scope, fill_value, dtype, Full), shape).y


def _fill(scope: Scope, value: Operand, dtype: DTypeLike | None, op_class: type[Op]) -> Output:
    try:
        with scope.unnamed:
            return asarray(value, dtype=dtype)
    except MisuseError:
        reason = (
            f"{conversion.summary(value)} cannot fill a tensor{f' of {dtype}' if dtype else ''}"
        )
        raise misuse(reason, op_class.OP_NAME) from None


def full_like(
    x: Operand,
    /,
    fill_value: Operand,
    *,
    dtype: DTypeLike | None = None,
    device: Device | None = None,
) -> Output:
    """A tensor with the shape of `x`, filled with `fill_value`. `dtype` defaults to that of `x`."""
    scope = scope_on(device, x, fill_value)
    like = lift(scope, x, None, FullLike.OP_NAME)
    value = _fill(scope, fill_value, like.dtype if dtype is None else dtype, FullLike)
    return FullLike.create(scope, like, value).y


def zeros(shape: Sizes, *, dtype: DTypeLike | None = None, device: Device | None = None) -> Output:
    """A tensor of zeros, float32 by default.

    Each size in `shape` is an integer, a name or a Dim.
    """
    return full(shape, 0.0, dtype=dtype, device=device)


def ones(shape: Sizes, *, dtype: DTypeLike | None = None, device: Device | None = None) -> Output:
    """A tensor of ones, float32 by default. Each size in `shape` is an integer, a name or a Dim."""
    return full(shape, 1.0, dtype=dtype, device=device)


def empty(shape: Sizes, *, dtype: DTypeLike | None = None, device: Device | None = None) -> Output:
    """The same as `zeros`, since a graph has no uninitialised tensors."""
    return zeros(shape, dtype=dtype, device=device)


def zeros_like(
    x: Operand, /, *, dtype: DTypeLike | None = None, device: Device | None = None
) -> Output:
    """A tensor of zeros with the shape of `x`. `dtype` defaults to that of `x`."""
    return full_like(x, 0, dtype=dtype, device=device)


def ones_like(
    x: Operand, /, *, dtype: DTypeLike | None = None, device: Device | None = None
) -> Output:
    """A tensor of ones with the shape of `x`. `dtype` defaults to that of `x`."""
    return full_like(x, 1, dtype=dtype, device=device)


def empty_like(
    x: Operand, /, *, dtype: DTypeLike | None = None, device: Device | None = None
) -> Output:
    """The same as `zeros_like`, since a graph has no uninitialised tensors."""
    return zeros_like(x, dtype=dtype, device=device)
