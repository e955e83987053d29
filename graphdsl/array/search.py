"""Ops that find positions. Positions are int32."""

from collections.abc import Callable
from typing import Any, ClassVar, Literal, NamedTuple, Self

import numpy as np

from graphdsl.array import reductions
from graphdsl.array.builders import build, build_all, common
from graphdsl.array.floats import isnan
from graphdsl.array.indexing import in_range, take
from graphdsl.array.logic import where
from graphdsl.array.ranges import arange
from graphdsl.array.reshapes import reshape
from graphdsl.array.scatters import segment_sum
from graphdsl.array.sorting import sort_keys
from graphdsl.array.sources import in_steps
from graphdsl.ir.nodes import Operand, Output
from graphdsl.ir.opdef.batches import Batch
from graphdsl.ir.opdef.constraints import Fault, axes_of, expect, require, same_dtype, same_size
from graphdsl.ir.opdef.fields import Input, OptionalSideInput, default, result
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.opdef.samples import Gen
from graphdsl.ir.scope import Scope
from graphdsl.ir.types.dtypes import DATA, INTEGER, NUMBER_OR_BOOL, NUMERIC_OR_BOOL, Array, int32
from graphdsl.ir.types.shapes import TensorType
from graphdsl.ir.types.sizes.dims import min_size, product, unknown_size


class _ArgExtreme(Op, family=True):
    LARGEST: ClassVar[bool]

    x: Input
    axis: int | None = None
    keepdims: bool = False
    y: Output = result()

    def infer(self) -> TensorType:
        shape = expect(self.x, NUMBER_OR_BOOL).shape
        axes = axes_of(self.x, None if self.axis is None else [self.axis])
        for axis in axes:
            require(
                shape[axis] >= 1,
                f"axis {axis} is empty, so it has no position to give",
                (self.x, axis),
            )
        return TensorType(int32, reductions.reduced_shape(shape, axes, self.keepdims))

    def expand(self, scope: Scope) -> Output:
        x = reshape(self.x, -1) if self.axis is None else self.x
        axis = (self.axis or 0) % len(x.shape)
        best = (reductions.max if self.LARGEST else reductions.min)(x, axis=axis, keepdims=True)
        positions = arange(x.shape[axis])[(..., *[None] * (len(x.shape) - 1 - axis))]
        candidates = where((x == best) | isnan(x), positions, x.shape[axis])
        return reshape(reductions.min(candidates, axis=axis), self.y.shape)

    def reference(self, x: Array) -> Array:
        if self.axis is not None and not x.ndim:
            raise ValueError("NumPy would let a scalar have an axis")
        find: Callable[..., Any] = np.argmax if self.LARGEST else np.argmin
        return np.asarray(find(sort_keys(x), self.axis, keepdims=self.keepdims), np.int32)

    @classmethod
    def sample(cls, g: Gen) -> Self:
        x = g.tensor(NUMBER_OR_BOOL, min_size=1)
        return cls(x, g.axis(x) if x.shape and g.choice([True, True, False]) else None, g.flag())


class Argmax(_ArgExtreme):
    """The int32 position of the first largest element or NaN, along `axis` or in the flat `x`."""

    LARGEST = True


class Argmin(_ArgExtreme):
    """The int32 position of the first smallest element or NaN, along `axis` or in the flat `x`."""

    LARGEST = False


class BinarySearch(Op):
    """`Searchsorted` in a vector that is ascending as it stands."""

    x1: Input
    x2: Input
    side: Literal["left", "right"] = "left"
    y: Output = result()

    def infer(self) -> TensorType:
        _check_vector(self.x1)
        same_dtype(NUMBER_OR_BOOL, self.x1, values := self.x2)
        return TensorType(int32, values.shape)

    def reference(self, x1: Array, x2: Array) -> Array:
        return np.asarray(np.searchsorted(sort_keys(x1[:]), sort_keys(x2), self.side), np.int32)

    def vmap(self, batch: Batch) -> Any:
        return (
            NotImplemented if batch.varies(self.x1) else batch.again(x1=batch.aligned(self.x1, 1))
        )

    @classmethod
    def sample(cls, g: Gen) -> Self:
        x2 = g.tensor(NUMBER_OR_BOOL)
        values = g.array(x2.dtype, [g.integer(0, 9)])
        x1 = g.holding(values[np.argsort(sort_keys(values))])
        return cls(x1, x2, "right" if g.flag() else "left")


def _check_vector(x: Output) -> None:
    if len(x.shape) != 1:
        raise Fault(f"{x.op.name} must have 1 axis, but it is {x.type}")


class Searchsorted(Op):
    """The int32 position at which to insert each of `x2` to keep the vector `x1` ascending.

    `side` chooses before or after equal elements. If `x1` is not sorted, `sorter` has the indices
    that sort it.
    """

    x1: Input
    x2: Input
    sorter: OptionalSideInput = default(None)
    side: Literal["left", "right"] = "left"
    y: Output = result()

    def infer(self) -> TensorType:
        same_dtype(NUMBER_OR_BOOL, self.x1, self.x2)
        _check_vector(self.x1)
        if self.sorter is not None:
            _check_vector(self.sorter)
            expect(self.sorter, INTEGER)
            same_size((self.x1, 0), (self.sorter, 0), "the lengths of x1 and sorter")
        return TensorType(int32, self.x2.shape)

    def expand(self, scope: Scope) -> Output:
        ordered = self.x1 if self.sorter is None else take(self.x1, self.sorter, axis=0)
        return build(BinarySearch, ordered, self.x2, self.side)

    def reference(self, x1: Array, x2: Array, sorter: Array | None) -> Array:
        order = None if sorter is None else in_range(sorter[:], len(x1), "raise")
        return np.asarray(
            np.searchsorted(sort_keys(x1[:]), sort_keys(x2), self.side, order), np.int32
        )

    @classmethod
    def sample(cls, g: Gen) -> Self:
        x2 = g.tensor(NUMBER_OR_BOOL)
        values = g.array(x2.dtype, [g.integer(0, 9)])
        order = np.argsort(sort_keys(values))
        x1, sorter = (
            (g.holding(values), g.holding(order)) if g.flag() else (g.holding(values[order]), None)
        )
        return cls(x1, x2, sorter, "right" if g.flag() else "left")


class Nonzero(Op):
    """The positions of the elements that are not zero, as int32 `[rank, count]`, on the host."""

    SIZED_BY_DATA = True

    x: Input
    positions: Output = result()

    def infer(self) -> TensorType:
        shape = expect(self.x, NUMERIC_OR_BOOL, min_rank=1).shape
        return TensorType(int32, [len(shape), unknown_size(max=product(*shape))])

    def reference(self, x: Array) -> Array:
        return np.array(np.nonzero(x[:] != 0), np.int32)

    @classmethod
    def sample(cls, g: Gen) -> Self:
        return cls(g.tensor(NUMERIC_OR_BOOL, min_rank=1, max_rank=3))


class Unique(Op):
    """The distinct elements, sorted, with where and how often they occur. It runs on the host.

    Each NaN is distinct. `indices` has the first position of each value in the flattened `x`, and
    `values[inverse_indices]` is `x`.
    """

    SIZED_BY_DATA = True

    x: Input
    values: Output = result()
    indices: Output = result()
    inverse_indices: Output = result()
    counts: Output = result()

    def infer(self) -> list[TensorType]:
        x, size = expect(self.x, DATA), product(*self.x.shape)
        count = [unknown_size(min_size(size, 1), size)]
        types = (x.dtype, count), (int32, count), (int32, x.shape), (int32, count)
        return [TensorType(*each) for each in types]

    def reference(self, x: Array) -> list[Array]:
        _, first, inverse, counts = np.unique(
            sort_keys(x).ravel(), True, True, True, equal_nan=False
        )
        return [
            x.ravel()[first],
            *(a.astype(np.int32) for a in (first, inverse.reshape(x.shape), counts)),
        ]

    def vjp(self, scope: Scope, dy: Output, *_: None) -> Any:
        return reshape(segment_sum(dy, self.indices, product(*self.x.shape)), self.x.shape)

    @classmethod
    def sample(cls, g: Gen) -> Self:
        return cls(g.tensor(DATA))


class UniqueAllResult(NamedTuple):
    """What `unique_all` returns."""

    values: Output
    indices: Output
    inverse_indices: Output
    counts: Output


class UniqueCountsResult(NamedTuple):
    """What `unique_counts` returns."""

    values: Output
    counts: Output


class UniqueInverseResult(NamedTuple):
    """What `unique_inverse` returns."""

    values: Output
    inverse_indices: Output


def argmax(x: Operand, /, *, axis: int | None = None, keepdims: bool = False) -> Output:
    """The int32 position of the largest element along `axis`, or in the flattened `x` if None.

    At a tie the first position wins, and NaN wins over any number. `keepdims` keeps the reduced
    axes with size 1. An empty axis is an error.

    >>> with gd.Eager():
    ...     gd.argmax([[1, 7, 7], [9, 2, 3]], axis=1).as_tensor()
    array([1, 0], dtype=int32)
    """
    return build(Argmax, x, axis, keepdims)


def argmin(x: Operand, /, *, axis: int | None = None, keepdims: bool = False) -> Output:
    """The int32 position of the smallest element along `axis`, or in the flattened `x` if None.

    At a tie the first position wins, and NaN wins over any number. `keepdims` keeps the reduced
    axes with size 1. An empty axis is an error.
    """
    return build(Argmin, x, axis, keepdims)


def searchsorted(
    x1: Operand,
    x2: Operand,
    /,
    *,
    side: Literal["left", "right"] = "left",
    sorter: Operand | None = None,
) -> Output:
    """The int32 position at which to insert each element of `x2` to keep `x1` ascending.

    The result has the shape of `x2`. `x1` is a vector that is sorted, which is not checked, or else
    `sorter` has the indices that sort it. `side="left"` inserts before equal elements, and "right"
    after them. NaN counts as above every number.
    """
    x1, x2 = common(Searchsorted, x1, x2)
    return build(Searchsorted, x1, x2, sorter, side)


@in_steps
def nonzero(x: Operand, /) -> tuple[Output, ...]:
    """The positions of the elements that are not zero, as a tuple of one int32 vector per axis.

    They come in row-major order. `x` must have at least one axis. The op runs on the host, and the
    length of the vectors is known only in the run.
    """
    return tuple(build(Nonzero, x))


def unique_all(x: Operand, /) -> UniqueAllResult:
    """The distinct elements of `x`, as a named tuple `(values, indices, inverse_indices, counts)`.

    `values` is a sorted vector, in which each NaN is distinct. `indices` has the first position of
    each value in the flattened `x`, `values[inverse_indices]` is `x`, and `counts` says how often
    each occurs; these three are int32. The op runs on the host, and the number of values is known
    only in the run.
    """
    return UniqueAllResult(*build_all(Unique, x))


def unique_counts(x: Operand, /) -> UniqueCountsResult:
    """The named tuple `(values, counts)`: the sorted distinct elements and their int32 counts.

    Each NaN is distinct. The op runs on the host, and the number of values is known only in the
    run.
    """
    found = unique_all(x)
    return UniqueCountsResult(found.values, found.counts)


def unique_inverse(x: Operand, /) -> UniqueInverseResult:
    """The named tuple `(values, inverse_indices)`, such that `values[inverse_indices]` is `x`.

    `values` has the sorted distinct elements, and each NaN is distinct. The op runs on the host,
    and the number of values is known only in the run.
    """
    found = unique_all(x)
    return UniqueInverseResult(found.values, found.inverse_indices)


def unique_values(x: Operand, /) -> Output:
    """The distinct elements of `x` as a sorted vector, in which each NaN is distinct.

    Complex numbers are sorted by their real parts, and then by their imaginary parts.
    The op runs on the host, and the length of the result is known only in the run.
    """
    return unique_all(x).values
