"""`vmap`, which turns a function of one example into a function of a batch."""

import functools
import numbers
from collections.abc import Callable, Sequence
from typing import Any

from graphdsl._util import trees
from graphdsl.array.joins import stack
from graphdsl.array.reshapes import moveaxis
from graphdsl.array.sizes import ensure_shape
from graphdsl.control import tracing
from graphdsl.ir.eager import Eager
from graphdsl.ir.locations import misuse, validation_error
from graphdsl.ir.nodes import Output
from graphdsl.ir.scope import scope_for
from graphdsl.ir.types.sizes.dims import Size, equal
from graphdsl.transforms import regions  # noqa: F401  (importing it registers the region rules)
from graphdsl.transforms.batcher import Batcher
from graphdsl.transforms.operands import Value

_NAME = "vmap"


def vmap(function: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0) -> Callable[..., Any]:
    """A function that does what a loop of `function` over an axis would, with ops on whole batches.

    `in_axes` is the axis of each argument to go along, or None for one that every example shares.
    `out_axes` is where the examples go in each result. Each is one value for all, or is nested as
    the arguments or results are, to any depth. Keyword arguments go along axis 0. The number of
    examples may be symbolic, and each draws its own random numbers.

    An op with an effect, and one whose size an example's own data decides, raise
    UnimplementedError.

    >>> with gd.Graph() as graph:
    ...     w, xs = gd.constant([1.0, 2.0]), gd.placeholder(gd.float32, ("n", 2))
    ...     each = gd.vmap(lambda x: gd.gradients((x @ w) ** 2, [w])[0])(xs)
    >>> gd.Session(graph, "numpy").run(each, {xs: [[1, 0], [1, 1]]})
    array([[2., 0.], [6., 6.]], dtype=float32)
    """
    tracing.check_function(function, "the function", _NAME)

    @functools.wraps(function)
    def mapped(*args: Any, **kwargs: Any) -> Any:
        leaves = trees.leaves([args, kwargs])
        axes = [*_axes(in_axes, args, "in_axes"), *_axes(0, kwargs, "in_axes")]

        def called(rows: Sequence[Output]) -> Any:
            each = iter(rows)
            given = [
                x if axis is None else next(each) for x, axis in zip(leaves, axes, strict=True)
            ]
            positional, named = tracing.like([args, kwargs], given)
            return function(*positional, **named)

        outer = scope_for(leaves)
        with outer.with_sub_scope(_NAME) as scope:
            pairs = [(x, axis) for x, axis in zip(leaves, axes, strict=True) if axis is not None]
            xs = [_in_front(tracing.tensors(scope, [x], _NAME)[0], axis) for x, axis in pairs]
            count = _count(xs)
            xs = [x if x.shape[0] == count else ensure_shape(x, [count, *x.shape[1:]]) for x in xs]
            batcher = Batcher(count)
            if isinstance(scope.env, Eager):
                results = _eagerly(called, xs)
            else:
                results = batcher.function(called, [Value(x, True) for x in xs])
            wanted = zip(trees.leaves(results), _axes(out_axes, results, "out_axes"), strict=True)
            return tracing.like(results, [_placed(batcher, *each) for each in wanted])

    return mapped


def _axes(given: Any, nest: Any, role: str) -> list[int | None]:
    """An axis for each leaf of `nest`, from a `given` that may stop short of the leaves."""
    if given is None or (isinstance(given, numbers.Integral) and not isinstance(given, bool)):
        return [None if given is None else int(given)] * len(trees.leaves(nest))
    if isinstance(given, dict) and isinstance(nest, dict) and given.keys() == nest.keys():
        return [a for key in sorted(nest, key=repr) for a in _axes(given[key], nest[key], role)]
    if (
        isinstance(given, list | tuple)
        and isinstance(nest, list | tuple)
        and len(given) == len(nest)
    ):
        return [a for pair in zip(given, nest, strict=True) for a in _axes(*pair, role)]
    reason = f"{role} has {given!r:.60} where it needs an axis, None, or {trees.outline(nest)}"
    raise misuse(reason, _NAME)


def _in_front(x: Output, axis: int) -> Output:
    if x.rank is None or not -x.rank <= axis < x.rank:
        hint = "give the rank with gd.ensure_shape" if x.rank is None else "to share it, use None"
        raise validation_error(f"it cannot go along axis {axis} of {x.type}", _NAME, hint)
    return moveaxis(x, axis, 0) if axis % x.rank else x


def _count(xs: Sequence[Output]) -> Size:
    if not xs:
        raise misuse("it needs an argument to go along, and in_axes gives none", _NAME)
    count = min((x.shape[0] for x in xs), key=lambda size: not isinstance(size, int))
    if other := [x.shape[0] for x in xs if equal(x.shape[0], count) is False]:
        reason = f"the mapped axes must have one size, but they have {count} and {other[0]}"
        raise validation_error(reason, _NAME)
    return count


def _placed(batcher: Batcher, value: Value, axis: int | None) -> Output:
    if axis is None and value.is_mapped:
        reason = f"out_axes is None for a {value.type} that differs among the examples"
        raise validation_error(reason, _NAME)
    if axis is None:
        return value.tensor
    rank = value.type.shape.rank
    if rank is None or not -rank - 1 <= axis <= rank:
        raise validation_error(f"out_axes cannot add an axis {axis} to {value.type}", _NAME)
    return moveaxis(batcher.stacked(value), 0, axis) if axis else batcher.stacked(value)


def _eagerly(function: Callable[[Sequence[Output]], Any], xs: Sequence[Output]) -> Any:
    if not len(xs[0]):
        raise validation_error("in eager mode, there must be an example", _NAME)
    scope = scope_for(xs)
    each = [tracing.lifted(scope, function([x[i] for x in xs])) for i in range(len(xs[0]))]
    if len(outlines := set(map(trees.outline, each))) > 1:
        reason = f"the examples give different structures: {' and '.join(sorted(outlines))}"
        raise validation_error(reason, _NAME)
    columns = zip(*map(trees.leaves, each), strict=True)
    return tracing.like(each[0], list(map(_joined, columns)))


def _joined(column: Sequence[Output]) -> Value:
    is_shared = len({(x.type, x.as_tensor().tobytes()) for x in column}) == 1
    return Value(column[0], False) if is_shared else Value(stack(column), True)
