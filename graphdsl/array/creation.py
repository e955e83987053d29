"""Tensors made from plain values, or filled with one."""

from typing import Any, Self

import numpy as np

from graphdsl.array.casting import astype
from graphdsl.array.joining import stack
from graphdsl.array.shaping import Sizes, broadcast_to
from graphdsl.array.sources import constant, identity
from graphdsl.array.standard import Device, dtype_of, scope_on
from graphdsl.ir import dtypes, values
from graphdsl.ir.dtypes import BITS, DATA, FLOAT, INTEGER, NUMBER, Array, DTypeLike
from graphdsl.ir.fields import Input, SideInput, SizesAttr, result
from graphdsl.ir.nodes import Operand, Output
from graphdsl.ir.op import Op
from graphdsl.ir.rules import broadcasts_to, not_negative
from graphdsl.ir.sampling import Gen
from graphdsl.ir.scope import Scope
from graphdsl.ir.shapes import MAX_RANK
from graphdsl.ir.sizes.dims import Dim


class Full(Op):
    """A tensor of the given shape, filled with `fill_value`."""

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
    """A tensor of the shape of `x`, filled with `fill_value`."""

    x: SideInput
    fill_value: Input
    y: Output = result()

    def check(self) -> None:
        broadcasts_to(self.fill_value, self.x.shape, like=self.x)

    def expand(self, scope: Scope) -> Output:
        return broadcast_to(self.fill_value, self.x.shape)

    def reference(self, x: Array, fill_value: Array) -> Array:
        return np.broadcast_to(fill_value, x.shape)

    @classmethod
    def sample(cls, g: Gen) -> Self:
        return cls(g.tensor(DATA), g.tensor(DATA, ()))


def asarray(
    obj: Any,
    /,
    *,
    dtype: DTypeLike | None = None,
    device: Device | None = None,
    copy: bool | None = None,
) -> Output:
    """`obj` as a tensor. It may be a tensor, a plain value, or a list that holds tensors or Dims.

    Unlike `constant`, it drops fractions to reach an integer `dtype`, as NumPy does.
    """
    leaves = _leaves(obj)
    with scope_on(device, *leaves):
        if isinstance(obj, Output | Op):
            x = obj.as_output()
            x = x if device in (None, x.device) else identity(x)
        elif leaves and isinstance(obj, list | tuple):
            symbolic = [
                asarray(item, dtype=dtype) if isinstance(item, list | tuple) else item
                for item in obj
            ]
            x = stack(symbolic)
        elif dtype is None or isinstance(obj, Dim) or _is_exact(obj, dtype):
            return constant(obj, dtype)
        else:
            x = constant(np.asarray(obj))
        return x if dtype is None else astype(x, dtype_of(dtype, "asarray"))


def _leaves(obj: Any) -> list[Any]:
    """The tensors and Dims in nested lists."""
    found, pending = [], [obj]
    for _ in range(MAX_RANK + 1):
        found += [item for item in pending if isinstance(item, Output | Op | Dim)]
        pending = [item for items in pending if isinstance(items, list | tuple) for item in items]
    return found


def _is_exact(value: Any, dtype: DTypeLike) -> bool:
    """Whether `constant` takes this value, or should be the one to refuse it."""
    own, wanted = values.own_dtype(value), dtype_of(dtype, "asarray")
    if hasattr(value, "dtype") and own in INTEGER and wanted in INTEGER:
        return False  # NumPy wraps an array's integers around, though not Python's
    return not (own in FLOAT and wanted in BITS) and not (own in NUMBER and wanted is dtypes.bool_)


def from_dlpack(x: Any, /, *, device: Device | None = None, copy: bool | None = None) -> Output:
    """Another library's array as a constant."""
    return asarray(x if isinstance(x, Output) else np.from_dlpack(x), device=device)


def full(
    shape: Sizes,
    fill_value: Operand,
    *,
    dtype: DTypeLike | None = None,
    device: Device | None = None,
) -> Output:
    """A tensor filled with one value."""
    scope = scope_on(device, fill_value)
    with scope.unnamed:
        value = asarray(fill_value, dtype=dtype)
    return Full.create(scope, value, shape).y


def full_like(
    x: Operand,
    /,
    fill_value: Operand,
    *,
    dtype: DTypeLike | None = None,
    device: Device | None = None,
) -> Output:
    """A tensor of the shape of `x`, and by default its dtype, filled with one value."""
    scope = scope_on(device, x, fill_value)
    with scope.unnamed:
        like = asarray(x)
        value = asarray(fill_value, dtype=like.dtype if dtype is None else dtype)
    return FullLike.create(scope, like, value).y


def zeros(shape: Sizes, *, dtype: DTypeLike | None = None, device: Device | None = None) -> Output:
    """A tensor of zeros, float32 by default."""
    return full(shape, 0.0, dtype=dtype, device=device)


def ones(shape: Sizes, *, dtype: DTypeLike | None = None, device: Device | None = None) -> Output:
    """A tensor of ones, float32 by default."""
    return full(shape, 1.0, dtype=dtype, device=device)


def empty(shape: Sizes, *, dtype: DTypeLike | None = None, device: Device | None = None) -> Output:
    """A tensor of zeros, since none is left unset."""
    return zeros(shape, dtype=dtype, device=device)


def zeros_like(
    x: Operand, /, *, dtype: DTypeLike | None = None, device: Device | None = None
) -> Output:
    """Zeros in the shape of `x`."""
    return full_like(x, 0, dtype=dtype, device=device)


def ones_like(
    x: Operand, /, *, dtype: DTypeLike | None = None, device: Device | None = None
) -> Output:
    """Ones in the shape of `x`."""
    return full_like(x, 1, dtype=dtype, device=device)


def empty_like(
    x: Operand, /, *, dtype: DTypeLike | None = None, device: Device | None = None
) -> Output:
    """Zeros in the shape of `x`, since no tensor is left unset."""
    return zeros_like(x, dtype=dtype, device=device)


def imag(x: Operand, /) -> Output:
    """The imaginary part, which is zero, since there are no complex dtypes."""
    return zeros_like(x)
