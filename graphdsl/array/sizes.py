"""Declares sizes, names them, and requires a tensor to have them."""

import functools
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any, Literal, Self

from graphdsl.array.builders import build
from graphdsl.ir.eager import Eager
from graphdsl.ir.graph import Graph
from graphdsl.ir.nodes import Operand, Output
from graphdsl.ir.opdef.batches import Batch
from graphdsl.ir.opdef.constraints import require
from graphdsl.ir.opdef.fields import Input, ShapeAttr, SizesAttr, result
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.opdef.samples import Gen
from graphdsl.ir.scope import Scope, entered_scope, scope_for
from graphdsl.ir.types.dtypes import DATA, Array
from graphdsl.ir.types.shapes import UNKNOWN_RANK, Shape, ShapeLike, TensorType
from graphdsl.ir.types.sizes import limits
from graphdsl.ir.types.sizes.dims import (
    Condition,
    Dim,
    Size,
    Truth,
    equal,
    name_of,
    named_size,
    symbols_in,
    unequal,
    within_limits,
)


class EnsureShape(Op):
    """Returns `x`, and requires that it has `shape`, in which None allows any size."""

    MOVED_INPUTS = ("x",)

    x: Input
    shape: ShapeAttr
    y: Output = result()

    def infer(self) -> TensorType:
        if self.shape is None:
            return self.x.type
        reason = f"x must have shape {Shape(self.shape)}, but it is {self.x.type}"
        require(len(self.shape) == len(self.x.shape), reason)
        pairs = list(zip(self.x.shape, self.shape, strict=True))
        for axis, (size, wanted) in enumerate(pairs):
            require(wanted is None or equal(size, wanted), reason, (self.x, axis))
        return TensorType(self.x.dtype, [size if n is None else n for size, n in pairs])

    def reference(self, x: Array) -> Array:
        for size, wanted in zip(x.shape, self.shape, strict=True) if self.shape is not None else ():
            if wanted not in (None, size):
                raise ValueError("the shape differs")
        return x

    def vjp(self, scope: Scope, dy: Output) -> Any:
        return dy

    def vmap(self, batch: Batch) -> Any:
        return batch[self.x] if self.shape is None else batch.again(shape=[None, *self.shape])

    @classmethod
    def sample(cls, g: Gen) -> Self:
        x = g.tensor(DATA)
        return cls(x, [None if g.flag() else size for size in g.alike(x.shape)])


class NameSizes(Op):
    """Returns `x`, and gives each of `names` the size of the axis in its place. None skips an axis.

    The sizes must be within the bounds that are declared for the names.
    """

    NAMES_SIZES = IS_IDENTITY = True

    x: Input
    names: ShapeAttr
    y: Output = result()

    def infer(self) -> TensorType:
        names, shape = self.names or (), list(self.x.shape)
        require(len(names) == len(shape), f"there are {len(names)} names for {self.x.type}")
        for axis, (name, size) in enumerate(zip(names, self.x.shape, strict=True)):
            if name is None:
                continue
            symbol = name.poly.lone_symbol if isinstance(name, Dim) else None
            require(symbol is not None and symbol.name.isidentifier(), f"{name} is not a name")
            assert symbol
            for fact, text in within_limits(size, symbol):
                require(
                    fact, f"the size {name} is {size}, but its bounds say {text}", (self.x, axis)
                )
            if isinstance(size, Dim):
                shape[axis] = Dim(limits.named(size.poly, symbol))
                require(equal(size, shape[axis]), f"{name} is another name for {size}")
        return TensorType(self.x.dtype, shape)

    def reference(self, x: Array) -> Array:
        return x

    def vjp(self, scope: Scope, dy: Output) -> Any:
        return dy

    def vmap(self, batch: Batch) -> Any:
        return batch.again(names=[None, *(self.names or ())])


class Require(Op):
    """Returns `x`, and requires that at least one of `sizes` stands in its relation to zero.

    A rewrite adds it to keep a requirement of the ops that it replaces.
    """

    BROADCASTS = True
    IS_IDENTITY = True

    x: Input
    sizes: SizesAttr
    relations: Sequence[Literal[">=", "==", "!="]]
    y: Output = result()

    def infer(self) -> TensorType:
        require(len(self.sizes) == len(self.relations), "each size needs one relation")
        pairs = list(zip(self.sizes, self.relations, strict=True))
        facts = (_RELATIONS[relation](size, 0) for size, relation in pairs)
        wanted = " or ".join(f"{size} {relation} 0" for size, relation in pairs)
        fact: Truth = functools.reduce(operator.or_, facts, False)
        plain = Condition(fact.clause) if isinstance(fact, Condition) else fact
        require(plain, f"the ops that it stands for require {wanted}")
        return self.x.type

    def reference(self, x: Array) -> Array:
        pairs = list(zip(map(int, self.sizes), self.relations, strict=True))
        if not any({">=": n >= 0, "==": n == 0, "!=": n != 0}[relation] for n, relation in pairs):
            raise ValueError("no relation holds")
        return x

    def vjp(self, scope: Scope, dy: Output) -> Any:
        return dy

    @classmethod
    def sample(cls, g: Gen) -> Self:
        size, other = g.size(1), g.size()
        return cls(g.tensor(DATA), [size - 1, other], [">=", g.choice(["==", "!="])])


_RELATIONS: dict[str, Callable[[Size, Size], Truth]] = {
    ">=": operator.ge,
    "==": equal,
    "!=": unequal,
}


def dim(name: str, min: int = 0, max: int | None = None, multiple_of: int = 1) -> Dim:
    """Returns the symbolic size called `name`. One name is one size throughout a graph.

    A run takes its value from the shapes of the feeds, and checks that it is a multiple of
    `multiple_of` from `min` to `max`. Types are simplified by those bounds. A name gets its bounds
    once, before the graph uses it; after that the bare name means the same size.

    Bounds that leave no value, or that differ from those which the name has, are a ValidationError.
    So is a name that is not a Python identifier, or is one of None, True, False, nan and inf.

    >>> with gd.Graph():
    ...     seq = gd.dim("seq", max=512)
    ...     gd.placeholder(gd.float32, ("seq", 2 * seq + 1))[:512].shape
    [seq, 2*seq + 1]
    """
    size, scope = named_size(name, min, max, multiple_of), entered_scope()
    graph = scope and scope.env
    if not isinstance(graph, Graph):
        return size
    is_known = name in graph.size_names.declared or size.poly.depth
    found = graph.size_names.meaning(size, graph.named_sizes) if is_known else size
    return found if isinstance(found, Dim) else size


def ensure_shape(x: Operand, shape: ShapeLike) -> Output:
    """Returns `x`, required to have `shape`. Each size is an integer, a name, a Dim or None.

    None allows any size. The result carries the rank and sizes given, even if those of `x` are
    unknown. A mismatch raises ValidationError if it shows as the graph is built, and otherwise
    InvalidArgumentError in the run. A name that is new to the graph, and has bounds or stands in
    the place of a size with no name, becomes the name of that size.

    >>> with gd.Graph():
    ...     x = gd.placeholder(gd.float32, ("batch", None))
    ...     gd.ensure_shape(x, (None, 3)).shape, gd.ensure_shape(x[x > 0], ["kept"]).shape
    ([batch, 3], [kept])
    """
    scope = scope_for([x])
    names = _new_names(scope, x, shape)
    if names is None:
        return build(EnsureShape, x, shape)
    assert isinstance(shape, Sequence)
    if all(name is not None or wanted is None for name, wanted in zip(names, shape, strict=True)):
        return NameSizes.create(scope, x, names).y
    return EnsureShape.create(scope, NameSizes.create(scope.unnamed, x, names), shape).y


def _new_names(scope: Scope, x: Operand, shape: ShapeLike) -> list[Size | None] | None:
    """For each axis the name that `shape` gives it, or None. It is None if there is no new name."""
    graph = scope.env
    if not (isinstance(graph, Graph | Eager) and isinstance(x, Output | Op)):
        return None
    if not isinstance(shape, list | tuple) or shape is UNKNOWN_RANK:
        return None
    if x.rank not in (None, len(shape)):
        return None
    names: dict[str, Size] = {}
    found: list[Size | None] = [None] * len(shape)
    for axis, given in enumerate(shape):
        name = given if isinstance(given, str) else isinstance(given, Dim) and name_of(given)
        if name and name.isidentifier() and name not in names:
            size = dim(name) if isinstance(given, str) else given
            if _may_name(graph, size, {"?"} if x.rank is None else symbols_in(x.shape[axis])):
                found[axis] = names[name] = size
    return found if names else None


def _may_name(env: Graph | Eager, name: Dim, had: Collection[str]) -> bool:
    """Whether `name` is to name a size in the symbols `had`, and not to wait for a feed."""
    if isinstance(env, Eager):
        return bool(name.poly.depth)
    has_none = any(each[0] == "?" or each in env.named_sizes for each in had)
    return env.is_new_size(str(name)) and (has_none or bool(name.poly.depth))
