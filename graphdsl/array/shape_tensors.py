"""From a shape to an integer tensor, and from such a tensor back to a size."""

import operator
from typing import Any, Self

import numpy as np

from graphdsl.array.builders import build, common
from graphdsl.array.creation import asarray
from graphdsl.array.logic import where
from graphdsl.array.reductions import prod
from graphdsl.array.sizes import ensure_shape
from graphdsl.array.statistics import count_nonzero
from graphdsl.ir import size_tensors
from graphdsl.ir.eager import EagerOutput
from graphdsl.ir.graph import Graph
from graphdsl.ir.locations import validation_error
from graphdsl.ir.nodes import Operand, Output, label
from graphdsl.ir.opdef.builtin import AsSize
from graphdsl.ir.opdef.constraints import check_dtype, require
from graphdsl.ir.opdef.fields import DTypeAttr, SideInput, default, result
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.opdef.samples import Gen
from graphdsl.ir.scope import Scope, scope_for
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.dtypes import DATA, INTEGER, Array, DTypeLike
from graphdsl.ir.types.shapes import TensorType
from graphdsl.ir.types.sizes.dims import (
    Dim,
    Size,
    read_size,
    to_poly,
    within_limits,
)


class ShapeOf(Op):
    """The sizes of the axes of `x`, as a vector of integers."""

    READS_ONLY_SHAPES = True

    x: SideInput
    dtype: DTypeAttr = default(dtypes.int32)
    y: Output = result()

    def infer(self) -> TensorType:
        check_dtype(self.dtype, INTEGER)
        for axis, size in enumerate(self.x.shape):
            fits = not isinstance(size, int) or size <= dtypes.limits(self.dtype)[1]
            require(fits, f"the size {size} does not fit in {self.dtype}", (self.x, axis))
        return TensorType(self.dtype, [len(self.x.shape)])

    def expand(self, scope: Scope) -> Output:
        return asarray(list(self.x.shape), dtype=self.dtype)

    def reference(self, x: Array) -> Array:
        return np.array(x.shape, self.dtype.dtype)

    def on_sizes(self) -> Any:
        return NotImplemented if self.x.rank is None else np.array(list(self.x.shape), object)

    @classmethod
    def sample(cls, g: Gen) -> Self:
        return cls(g.tensor(DATA), g.choice([dtypes.int32, dtypes.int64]))


def shape(x: Operand, /, *, dtype: DTypeLike = dtypes.int32) -> Output:
    """The sizes of the axes of `x`, as a vector of integers.

    What is computed from it by indexing, joining and arithmetic can be given as a shape or a size.
    The sizes are then exact, and a run does not compute them.

    >>> with gd.Graph():
    ...     x = gd.placeholder(gd.float32, ("batch", "seq", 8))
    ...     s = gd.shape(x)
    ...     gd.reshape(x, gd.stack([s[0] * s[1], s[2]])).shape
    [batch*seq, 8]
    """
    return build(ShapeOf, x, dtype)


def as_size(t: Operand, name: str | Dim | None = None) -> Size:
    """Returns the size whose value is that of the integer scalar `t`.

    If `t` follows from shapes and constants, the size is exact: an integer or an expression. `t`
    is then built into whatever uses the size, so it can be fed only with that value.

    Otherwise the result is a new size that a run reads on the host, and that must not be negative.
    `name` gives either kind a name that is new to the graph, and may be a Dim with bounds. Any
    other `t` is a ValidationError.

    >>> with gd.Graph():
    ...     x = gd.placeholder(gd.float32, ("n",))
    ...     gd.as_size(2 * gd.shape(x)[0]), gd.as_size(gd.count_nonzero(x), "count")
    (2*n, count)
    """
    if isinstance(t, Dim):
        return t
    with scope_for([t]).unnamed as scope:
        x = size_tensors.checked(scope, common(AsSize, t)[0], "as_size")
        if x.rank:
            reason = f"{label(x)}, {x.type}, cannot be one size"
            raise validation_error(reason, "as_size", "index it, or give it whole as a shape")
        is_eager = isinstance(x, EagerOutput)
        size = operator.index(x) if is_eager else size_tensors.built_into(scope, x)[0]
        if size is not None and (size < 0) is True:
            raise validation_error(f"{label(x)} is {size}, and no size is negative", "as_size")
        if size is not None and (name is None or _is_named(scope, size, read_size(name))):
            return size
        graph = scope.env
        if name is not None and isinstance(graph, Graph) and not graph.is_new_size(str(name)):
            reason = f"the graph has a size called {name} already"
            raise validation_error(reason, "as_size", "give a new name, or none")
        holder = build(AsSize, x)
        return (holder if name is None else ensure_shape(holder, [name, None])).shape[0]


def _is_named(scope: Scope, size: Size, name: Size) -> bool:
    """Has a new name mean an exact size. Returns False if a run must check that it may."""
    graph, symbol = scope.env, to_poly(name).lone_symbol
    if symbol is None:
        raise validation_error(f"{name} is not the name of a size", "as_size")
    if isinstance(graph, Graph) and not graph.is_new_size(symbol.name):
        return size == graph.named_sizes.get(symbol.name, name)
    facts = list(
        within_limits(
            size, graph.size_names.declare(symbol) if isinstance(graph, Graph) else symbol
        )
    )
    for text in (text for fact, text in facts if fact is False):
        raise validation_error(f"the size {name} is {size}, but its bounds say {text}", "as_size")
    if (fits := all(fact is True for fact, _ in facts)) and isinstance(graph, Graph):
        graph.named_sizes = {**graph.named_sizes, symbol.name: size}
    return fits


def without_rest(x: Output, shape: Any) -> Any:
    """A shape for a reshape of `x`, in which data cannot make a size -1."""
    items = shape if isinstance(shape, list | tuple) else [shape]
    if any(isinstance(item, int) and item == -1 for item in items):
        return shape
    scope = scope_for([x])
    for tensor in size_tensors.among(shape):
        size_tensors.checked(scope, tensor, "Reshape")
    given = asarray(_as_operands(shape), dtype=dtypes.int64)
    if given.rank == 0 or given.rank == 1:
        sizes = given if given.rank else given[None]
        exact = size_tensors.known(sizes)
        if not any(isinstance(size, int) and size == -1 for size in exact):
            is_rest = sizes == -1
            count = prod(build(ShapeOf, x, dtypes.int64))
            is_only = is_rest & (count_nonzero(is_rest) == 1)
            found = where(is_only, count // prod(where(is_rest, 1, sizes)), sizes)
            return [found[i] if size is None else sizes[i] for i, size in enumerate(exact)]
    return shape


def _as_operands(shape: Any) -> Any:
    is_list = isinstance(shape, list | tuple)
    return [read_size(n) if isinstance(n, str) else n for n in shape] if is_list else shape
