"""Small corruptions of a valid use of an op. NumPy says whether the result is still valid."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from graphdsl.ir.check.inference import infer
from graphdsl.ir.opdef.signature import Spec, spec_of
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.dtypes import Array
from graphdsl.testing.arrays import make_array, widest
from graphdsl.testing.blame import blamed
from graphdsl.testing.case import Case
from graphdsl.testing.draws import Drawer, by_reference, types_of

Use: TypeAlias = tuple[Spec, Sequence[Array]]


def mutants(spec: Spec, operands: Sequence[Array]) -> list[Use]:
    """Uses with one size, rank or integer attribute changed."""
    found: list[Use] = []
    for position, x in enumerate(operands):
        for shape in _other_shapes(x.shape):
            filler = x if x.size else make_array(dtypes.as_dtype(x.dtype), [1], "counting", 0, None)
            changed = np.resize(filler, shape)
            found.append((spec, [*operands[:position], changed, *operands[position + 1 :]]))
    for name, value in spec.attrs.items():
        for other in _other_values(value):
            try:
                attrs = {**spec.attrs, name: spec.op_class.schema.converters[name](other)}
            except (TypeError, ValueError):
                continue
            found.append((spec_of(spec.op_class, attrs, spec.arity), operands))
    return found


def retyped(spec: Spec, operands: Sequence[Array]) -> list[Use]:
    """Uses with another dtype for one operand, or for all that share its dtype."""

    def cast(x: Array, dtype: dtypes.DType) -> Array:
        # Zeros and ones are fit for any role, and keeping their order keeps a sorted operand so.
        keys = np.unique(widest(x) if x.dtype != object else x, return_inverse=True)[1]
        pair = make_array(dtype, [2], "counting", 0, (0, 1))
        return np.asarray(
            np.sort(pair)[(2 * keys > keys.max(initial=0)).astype(int)], dtype.dtype
        ).reshape(x.shape)

    found: list[Use] = []
    for dtype in dtypes.DATA.members:
        for position, old in enumerate(operands):
            if old.dtype != dtype.dtype:
                found.append(
                    (spec, [cast(x, dtype) if x.dtype == old.dtype else x for x in operands])
                )
                found.append(
                    (spec, [cast(x, dtype) if i == position else x for i, x in enumerate(operands)])
                )
    return found


def _other_shapes(shape: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    for axis, size in enumerate(shape):
        for other in dict.fromkeys([size + 1, size - 1, 0, 1]):
            if 0 <= other != size:
                yield (*shape[:axis], other, *shape[axis + 1 :])
        yield (*shape[:axis], *shape[axis + 1 :])
    yield from [(2, *shape), (*shape, 1), ()]


def _other_values(value: Any) -> Iterator[Any]:
    if type(value) is int:
        yield from dict.fromkeys([value + 1, value - 1, 0, -1, value + 4, value - 4])
    elif isinstance(value, tuple):
        for position, item in enumerate(value):
            yield from ((*value[:position], x, *value[position + 1 :]) for x in _other_values(item))
        yield from [value[1:], value + value[-1:]]


def integers(use: Use) -> list[int]:
    """The size of each operand's each axis, and then the integers in the attributes."""
    spec, operands = use
    found = [size for x in operands for size in x.shape]
    _map_integers(tuple(spec.attrs.values()), found.append)
    return found


def with_integer(use: Use, place: int, value: int, with_equals: bool) -> Use | None:
    """The use with another value for one of its `integers`, or None if it cannot have that.

    If the place is an axis, `with_equals` changes every axis of that size.
    """
    spec, operands = use
    old, places = integers(use), itertools.count()
    if place >= len(old):
        return None
    axes = sum(x.ndim for x in operands)

    def changed(integer: int) -> int:
        here = next(places)
        follows = with_equals and max(here, place) < axes and integer == old[place]
        return value if here == place or follows else integer

    resized = [_resized(x, tuple(map(changed, x.shape))) for x in operands]
    if place < axes:
        return spec, resized
    converters = spec.op_class.schema.converters
    try:
        attrs = {k: converters[k](_map_integers(v, changed)) for k, v in spec.attrs.items()}
    except (TypeError, ValueError):
        return None
    return spec_of(spec.op_class, attrs, spec.arity), operands


def _map_integers(value: Any, change: Callable[[int], Any]) -> Any:
    if isinstance(value, tuple):
        return tuple(_map_integers(item, change) for item in value)
    if isinstance(value, slice):
        return slice(*_map_integers((value.start, value.stop, value.step), change))
    return change(value) if type(value) is int else value


def _resized(x: Array, shape: tuple[int, ...]) -> Array:
    """`x` if it has this shape, and otherwise its first element everywhere, in no memory."""
    if shape == x.shape:
        return x
    filler = x if x.size else make_array(dtypes.as_dtype(x.dtype), [1], "counting", 0, None)
    return np.broadcast_to(filler[(slice(1),) * filler.ndim].reshape(()), shape)


def numpy_result(use: Use) -> Sequence[Array] | None:
    try:
        return by_reference(*use)
    except Exception:  # NumPy refuses with errors of many kinds
        return None


def rules_refuse(use: Use) -> bool:
    spec, operands = use
    with blamed({}):
        return infer(spec, types_of(operands)).fault is not None


def declare(g: Drawer, use: Use, results: Sequence[Array] | None, incomplete: bool = False) -> Case:
    """A case for the use, whose operands have named sizes or, if `incomplete`, unknown ranks."""
    spec, operands = use
    inputs = tuple(
        g.placeholder(x, None if incomplete and g.flag() else [g.size_of(size) for size in x.shape])
        for x in operands
    )
    with blamed(g.dims):
        operation = g.graph.scope.apply(spec, inputs)
        if results is not None:
            g.record(operation, results)
    return g.case(operation.outputs, valid=results is not None)
