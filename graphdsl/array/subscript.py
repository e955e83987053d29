"""`x[key]` in full, with NumPy's integer tensors and boolean masks, to read or to assign to."""

from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np

from graphdsl.array.arithmetic import clip, minimum
from graphdsl.array.builders import build
from graphdsl.array.casts import astype
from graphdsl.array.creation import asarray
from graphdsl.array.indexing import Gather, can_index, in_range, sample_indices
from graphdsl.array.logic import where
from graphdsl.array.promotion import promoted
from graphdsl.array.reshapes import expand_dims, moveaxis
from graphdsl.array.search import Nonzero
from graphdsl.array.shape_tensors import ShapeOf
from graphdsl.array.slicing import Slice, check_position, key_item, sample_key_item, spelled_out
from graphdsl.ir import size_tensors
from graphdsl.ir.eager import EagerOutput
from graphdsl.ir.locations import misuse, validation_error
from graphdsl.ir.nodes import Output
from graphdsl.ir.opdef.builtin import Const
from graphdsl.ir.opdef.constraints import Fault, broadcast, expect, require
from graphdsl.ir.opdef.fields import Field, Input, SideInputs, SizesAttr, result
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.opdef.samples import Gen
from graphdsl.ir.scope import Scope, scope_for
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.dtypes import BOOL, DATA, INTEGER, Array
from graphdsl.ir.types.shapes import Shape
from graphdsl.ir.types.sizes.dims import Dim, equal

TENSOR = "tensor"
"""Stands in a key for the next of the op's index tensors."""
_ASSIGNMENT = "item assignment"


class TensorKeyAttr(Field[Any, tuple[Any, ...]]):
    """An attribute that holds the key of `x[key]`, with "tensor" for each index tensor."""

    HOLDS_SIZES = True

    @staticmethod
    def convert(value: Any) -> tuple[Any, ...]:
        items = value if isinstance(value, tuple) else (value,)
        return tuple(TENSOR if _is_marker(item) else key_item(item) for item in items)


def _is_marker(item: Any) -> bool:
    return isinstance(item, str) and item == TENSOR


def _picks(item: Any) -> bool:
    """Whether a key item is an advanced index: a tensor's marker or, as in NumPy, an integer."""
    return isinstance(item, str | int | Dim)


class Index(Op):
    """`x[key]` by advanced indexing, with integer tensors that broadcast together.

    `key` has the string "tensor" in the place of each of `indices`, among the items that Slice
    takes.
    """

    RAISES = (IndexError,)

    x: Input
    indices: SideInputs
    key: TensorKeyAttr
    y: Output = result()

    def check(self) -> None:
        if not 0 < len(self.indices) == sum(map(_is_marker, self.key)):
            raise Fault(f'the key must say "{TENSOR}" once for each index, and at least once')
        for index in self.indices:
            expect(index, INTEGER)
        shape = broadcast(*self.indices)
        items = (item for item in spelled_out(self.x, self.key) if item is not None)
        for axis, item in enumerate(items):
            if _is_marker(item):
                can_index(self.x.shape[axis], shape, (self.x, axis))
            elif _picks(item):
                check_position(self.x, axis, item)

    def expand(self, scope: Scope) -> Output:
        key, tensors = spelled_out(self.x, self.key), iter(self.indices)
        basic = tuple(slice(None) if _picks(item) else item for item in key)
        x = self.x if all(item == slice(None) for item in basic) else self.x[basic]
        axes = [axis for axis, item in enumerate(key) if _picks(item)]
        indices = [next(tensors) if _is_marker(key[axis]) else key[axis] for axis in axes]
        # The indices' axes stay in place if they are written side by side, and otherwise go first.
        written = [position for position, item in enumerate(self.key) if _picks(item)]
        if written[-1] - written[0] == len(written) - 1:
            return Gather.create(scope, x, indices, axes[0]).y
        return Gather.create(scope, moveaxis(x, axes, range(len(axes))), indices).y

    def reference(self, x: Array, indices: Sequence[Array]) -> Any:
        items = [item for item in spelled_out(self.x, self.key) if item is not None]
        sizes = [size for size, item in zip(x.shape, items, strict=True) if _is_marker(item)]
        pairs = zip(np.broadcast_arrays(*indices), sizes, strict=True)
        checked = iter([in_range(index, size, "raise") for index, size in pairs])
        return x[tuple(next(checked) if _is_marker(item) else item for item in self.key)]

    @classmethod
    def sample(cls, g: Gen) -> Self:
        x, shape = g.tensor(DATA, min_rank=1, min_size=1), g.shape(max_rank=2)
        axes = sorted(axis % len(x.shape) for axis in g.axes(x)) or [0]
        key = [TENSOR if i in axes else sample_key_item(g, size) for i, size in enumerate(x.shape)]
        if g.flag():
            key.insert(g.integer(0, len(key)), g.choice([None, ...]))
        indices = [
            sample_indices(g, x.shape[i], g.broadcastable(shape, grow=False), "raise") for i in axes
        ]
        return cls(x, indices, tuple(key))


class BooleanMask(Nonzero):
    """The positions where the mask `x` is true, as int32 `[rank, count]`. It runs on the host.

    The mask must have the shape `indexed`, that of the axes which it indexes. As in NumPy, an axis
    of size 0 fits any.
    """

    RAISES = (IndexError,)

    indexed: SizesAttr

    def check(self) -> None:
        shape = expect(self.x, BOOL).shape
        reason = f"a mask of shape {shape} cannot index axes of shape {Shape(self.indexed)}"
        require(len(shape) == len(self.indexed), reason)
        for axis, (size, wanted) in enumerate(zip(shape, self.indexed, strict=True)):
            require(equal(size, wanted) | equal(size, 0), reason, (self.x, axis))

    def reference(self, x: Array) -> Array:
        if any(size not in (wanted, 0) for size, wanted in zip(x.shape, self.indexed, strict=True)):
            raise ValueError("the mask does not match")
        return super().reference(x)

    @classmethod
    def sample(cls, g: Gen) -> Self:
        mask = g.tensor(BOOL, min_rank=1, max_rank=3)
        return cls(mask, g.alike(mask.shape))


def subscript(x: Output, key: Any) -> Output:
    """Builds `x[key]`: a Slice for a basic key, and an Index if it has arrays or masks."""
    written = key if isinstance(key, tuple) else (key,)
    if not any(map(_is_array, written)):
        return build(Slice, x, _with_measured_bounds(x, written))
    scope = scope_for([x])
    with scope.unnamed:
        items = tuple(_as_index(item) if _is_array(item) else item for item in written)
        if any(map(_is_mask, items)):
            x, items = _without_masks(x, items, written)
    tensors = [item for item in items if isinstance(item, Output)]
    marked = tuple(TENSOR if isinstance(i, Output) else i for i in items)
    return Index.create(scope, x, tensors, _with_measured_bounds(x, marked)).y


def _with_measured_bounds(x: Output, key: tuple[Any, ...]) -> tuple[Any, ...]:
    """`key` with a size for each bound that data decides, which may count from either end."""
    if not any(map(size_tensors.is_decided_by_data, size_tensors.among(key))):
        return key
    axes = [i for i, item in enumerate(key) if item is not None and item is not ...]
    skipped = len(x.shape) - len(axes)
    items = list(key)
    for axis, position in enumerate(axes if skipped >= 0 else ()):
        if isinstance(item := key[position], slice):
            at = x, axis + skipped * any(each is ... for each in key[:position])
            is_backwards = isinstance(item.step, int | np.integer) and bool(item.step < 0)
            start, stop = (_measured_bound(n, *at, is_backwards) for n in (item.start, item.stop))
            items[position] = slice(start, stop, item.step)
    return tuple(items)


def _measured_bound(bound: Any, x: Output, axis: int, is_backwards: bool) -> Any:
    tensors = size_tensors.among(bound)
    if len(tensors) != 1 or not size_tensors.is_decided_by_data(tensors[0]):
        return bound
    with scope_for(tensors).unnamed as scope:
        given = size_tensors.checked(scope, tensors[0], Slice.OP_NAME)
        if given.rank:
            raise validation_error(f"a bound is a scalar, not {given.type}", Slice.OP_NAME)
        if given.dtype is dtypes.uint64:
            given = minimum(given, 2**62)
        wide, size = astype(given, dtypes.int64), build(ShapeOf, x, dtypes.int64)[axis]
        position = where(wide < 0, wide + size, wide)
        if not is_backwards:
            return size_tensors.measured(scope, clip(position, 0, size), most=size)
        # Going backwards, a bound may lie before the first element: only a negative one says so.
        skipped = size - 1 - clip(position, -1, size - 1)
        return -size_tensors.measured(scope, skipped, most=size) - 1


def _is_array(item: Any) -> bool:
    plain = isinstance(item, np.generic) and not isinstance(item, np.bool_)
    return isinstance(item, Op | list | tuple | range | bool) or (
        hasattr(item, "dtype") and not plain
    )


def _is_mask(item: Any) -> bool:
    return isinstance(item, Output) and item.dtype is dtypes.bool_


def _as_index(item: Any) -> Output:
    empty = isinstance(item, list | tuple | range) and not item
    return asarray(item, dtype=dtypes.int32 if empty else None)


def _without_masks(
    x: Output, items: Sequence[Any], written: Sequence[Any]
) -> tuple[Output, tuple[Any, ...]]:
    """Replaces each mask by the positions where it is true, one tensor for each of its axes."""

    def width(item: Any) -> int:
        return len(item.shape) if _is_mask(item) else int(item is not None and item is not ...)

    skipped = len(x.shape) - sum(map(width, items))
    if skipped < 0:
        reason = f"the mask and the other indices have more axes than {x.type}"
        raise validation_error(reason, Index.OP_NAME, also=Index.RAISES)
    axis, result_items = 0, []
    for item, original in zip(items, written, strict=True):
        span = skipped if item is ... else width(item)
        if not _is_mask(item):
            result_items.append(item)
        else:
            mask = item
            if not span:  # a scalar mask indexes a new axis of size 1
                x, mask, span = expand_dims(x, axis), expand_dims(mask, 0), 1
            result_items += _positions(mask, x.shape[axis : axis + span], original)
        axis += span
    return x, tuple(result_items)


def _positions(mask: Output, indexed: Sequence[Any], original: Any) -> Iterator[Output]:
    if isinstance(original, Output | Op) or not mask.op.is_a(Const) or mask.shape != indexed:
        return iter(build(BooleanMask, mask, indexed))
    # A plain mask on static axes needs no trip to the host, and gives a static size.
    return (asarray(each.astype(np.int32)) for each in np.nonzero(mask.op.attrs["value"]))


def assign(x: Output, key: Any, value: Any) -> None:
    """Gives `x` a changed copy of its value, since other tensors and arrays may share the old."""
    if not isinstance(x, EagerOutput):
        hint = "make a new one with gd.scatter, gd.dynamic_update_slice or gd.where"
        raise misuse("a tensor cannot be changed in place", x.op.name, hint)
    with x.op.env.scope.with_device(x.device.ordinal) as scope:
        place = subscript(x, key)  # which refuses a bad key in the same words as reading does
        like, given = promoted(scope, _ASSIGNMENT, x, value)
        if like is not x or given.dtype is not x.dtype:
            reason = f"{x.type} cannot hold a value of {given.dtype}"
            raise misuse(reason, _ASSIGNMENT, f"cast it with gd.astype(..., gd.{x.dtype})")
        update = _spread(scope.own(given, _ASSIGNMENT), place)
        changed = x.as_tensor().copy()
        changed[_plain(key)] = update
        x.become(Const.create(scope, changed).output)


def _spread(value: Output, place: Output) -> Array:
    """The elements to write, in the shape of `place`."""
    array, shape = value.as_tensor(), place.as_tensor().shape
    extra = tuple(range(array.ndim - len(shape)))  # as in NumPy, these may have a size of 1
    try:
        return np.broadcast_to(array.squeeze(extra), shape)[()]
    except ValueError:
        reason = f"a value of shape {value.shape} does not broadcast to {place.shape}"
        raise validation_error(reason, _ASSIGNMENT) from None


def _plain(key: Any) -> Any:
    """A valid key, as NumPy takes it."""
    if isinstance(key, tuple | list):
        return (tuple if isinstance(key, tuple) else list)(map(_plain, key))
    if isinstance(key, slice):
        return slice(*map(_plain, (key.start, key.stop, key.step)))
    return key.as_tensor() if isinstance(key, Output | Op) else key
