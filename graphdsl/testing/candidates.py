"""The cases near a case that a shrinker tries, the boldest first."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.opdef.builtin import Const, Placeholder
from graphdsl.ir.traversal import declared_symbols, nested
from graphdsl.ir.types.conversion import as_parts
from graphdsl.ir.types.dtypes import INEXACT, NUMERIC_OR_BOOL, Array
from graphdsl.ir.types.sizes.dims import Size
from graphdsl.testing.case import Case
from graphdsl.testing.cuts import Cut, Source, spare
from graphdsl.testing.feeds import shape_at, steering, with_feeds

_MOST_SINGLY = 16  # elements; in a larger array, they are simplified only in blocks


def graph_cuts(case: Case, values: Mapping[Output, Array]) -> Iterator[Cut]:
    """Cuts that leave fewer ops, outputs or control inputs."""
    operations, unused = case.graph.operations, spare(case)
    inner = [op for op in operations if not op.is_a(Placeholder, Const)]
    if unused:
        yield Cut(dropped=unused)
    for x in (x for op in inner for x in op.outputs if not x.dtype.is_opaque):
        yield Cut(fetches=[x], dropped=unused)
    for x in case.fetches if len(case.fetches) > 1 else ():
        others = [y for y in case.fetches if y is not x]
        yield Cut(fetches=others)
        for y in x.op.inputs:  # a write behind it may be all that matters
            if not y.dtype.is_opaque:
                yield Cut(fetches=[*others, y])
    yield from (Cut(dropped=[op]) for op in unused)
    for op in reversed(inner):
        if op.outputs and all(x in values for x in op.outputs):
            for shape_of in (_own_shape, _static_shape, _no_shape):
                held = {x: Source(values[x], shape_of(x, values[x], case)) for x in op.outputs}
                yield Cut(sources=held)
    for op in inner:
        for field in op.op_class.schema.regions:
            if len(op.attrs[field].results) == len(op.outputs):
                yield Cut(hoisted=(op, field))
            if op.attrs[field].results and op.outputs:
                yield Cut(hoisted=(op, field), fetches=op.outputs, dropped=unused)
    for op in _bypassable(case):
        given = [x for x in dict.fromkeys(op.inputs) if not x.dtype.is_opaque]
        yield from (Cut(bypassed={op: x}) for x in given)
    awaited = dict.fromkeys(each for op in nested(operations) for each in op.control_inputs)
    for op in awaited:
        yield Cut(released=[op])
        if op.env is case.graph and op.outputs:  # it may still have to run
            yield Cut(released=[op], fetches=[*case.fetches, op.outputs[0]])


def _own_shape(x: Output, value: Array, case: Case) -> tuple[Size, ...]:
    is_named = x.rank and declared_symbols([x]) <= case.dims.keys()
    return tuple(x.shape) if is_named else value.shape


def _static_shape(x: Output, value: Array, case: Case) -> tuple[Size, ...]:
    return tuple(value.shape)


def _no_shape(x: Output, value: Array, case: Case) -> None:
    return None


def _bypassable(case: Case) -> list[Operation]:
    """The ops but for those without which a loop might not end, or a size be huge."""
    held = steering(case.graph)

    def may_count(op: Operation) -> bool:
        is_inside = op.env is not case.graph
        return is_inside and any(not x.rank and x.dtype not in INEXACT for x in op.outputs)

    return [op for op in nested(case.graph.operations) if op not in held and not may_count(op)]


def _sources(case: Case) -> dict[Output, Source]:
    """The placeholders and the constants as they are."""
    constants = (op for op in case.graph.operations if op.is_a(Const))
    found = {op.outputs[0]: Source(op.attrs["value"], None) for op in constants}
    fed = {x: value for x, value in case.feeds.items() if x.op.is_a(Placeholder)}
    return found | {x: Source(value, _own_shape(x, value, case)) for x, value in fed.items()}


def _lower(size: int) -> list[int]:
    """Sizes to try instead. An empty axis would show less than one with an element."""
    return sorted({n for n in (1, 2, size // 2, size - 1) if 0 < n < size})


def _corner(value: Array, shape: Sequence[int], from_end: bool) -> Array:
    """The first elements along each axis, or the last."""
    index: list[Any] = [slice(-size, None) if from_end and size else slice(size) for size in shape]
    return np.array(value[*index, ...])


def named_sizes(case: Case) -> Iterator[Case]:
    """The same graph at lower values of its named sizes: all equal ones, or one alone."""
    dims = case.dims
    groups = [tuple(name for name in dims if dims[name] == size) for size in dims.values()]
    for names in dict.fromkeys([*groups, *((name,) for name in dims)]):
        for size in _lower(dims[names[0]]):
            lower = dims | dict.fromkeys(names, size)
            for from_end in (False, True):
                feeds = {
                    x: _corner(value, shape_at(x, value, lower), from_end)
                    for x, value in case.feeds.items()
                }
                yield with_feeds(case, feeds, lower)


def shape_cuts(case: Case) -> Iterator[Cut]:
    """Cuts that leave fewer named sizes, attributes, axes or elements."""
    if case.dims:
        yield Cut(sizes=case.dims)
        yield from (Cut(sizes={name: size}) for name, size in case.dims.items())
    for op in case.graph.operations:
        for field in op.op_class.schema.attrs if op.inputs else ():
            if field.has_default and field.default is None and op.attrs[field.name] is not None:
                yield Cut(attributes={op: {field.name: None}})  # as for axes, so a rank can change
    sources = _sources(case)
    for group in [sources, *({x: source} for x, source in sources.items())]:
        for from_end in (False, True):
            for axis in range(-max((s.value.ndim for s in group.values()), default=0), 0):
                yield Cut(sources={x: _without(s, axis, from_end) for x, s in group.items()})
            for old in sorted({n for source in group.values() for n in source.value.shape}):
                for new in _lower(old):
                    shorter = {x: _shorter(s, old, new, from_end) for x, s in group.items()}
                    yield Cut(sources=shorter)


def _without(source: Source, axis: int, from_end: bool) -> Source:
    value, shape = source.value, source.shape and list(source.shape)
    if value.ndim < -axis:
        return source
    rows = np.moveaxis(value, axis, 0)
    filler = np.full(rows.shape[1:], b"" if value.dtype.hasobject else 0, value.dtype)
    if isinstance(shape, list):
        del shape[axis]
    return Source(rows[-from_end, ...].copy() if len(rows) else filler, shape)


def _shorter(source: Source, old: int, new: int, from_end: bool) -> Source:
    sizes = source.shape or source.value.shape
    shape = [new if isinstance(size, int) and size == old else size for size in sizes]
    pairs = zip(shape, source.value.shape, strict=True)
    lengths = [size if isinstance(size, int) else length for size, length in pairs]
    return Source(_corner(source.value, lengths, from_end), None if source.shape is None else shape)


def plainer_feeds(case: Case) -> Iterator[Case]:
    for x, value in case.feeds.items():
        if x.dtype in NUMERIC_OR_BOOL:
            yield from (with_feeds(case, case.feeds | {x: each}) for each in _plainer(value))


def plainer_constants(case: Case) -> Iterator[Cut]:
    for x, source in _sources(case).items():
        if source.shape is None and x.dtype in NUMERIC_OR_BOOL:
            yield from (Cut(sources={x: Source(each, None)}) for each in _plainer(source.value))


def _plainer(value: Array) -> Iterator[Array]:
    """The array with all of its elements, or some, made zero, one or whole."""
    changes: list[Callable[[Array], Array]] = [np.zeros_like, np.ones_like]
    if value.dtype.kind not in "biu":
        changes.append(np.rint)
    step = value.size
    while step and value.size // step <= _MOST_SINGLY:
        for start in range(0, value.size, step):
            for change in changes:
                flat = value.flatten()
                flat[start : start + step] = change(flat[start : start + step])
                if oddness(flat) < oddness(value):
                    yield flat.reshape(value.shape)
        step = step > 1 and (step + 1) // 2


def oddness(value: Array) -> int:
    """How hard the elements are to read: nothing for a zero, and most for a fraction or a NaN."""
    if value.dtype.hasobject:
        return 0
    with np.errstate(invalid="ignore"):
        wide = as_parts(value).astype(np.float64)
        is_zero = (wide == 0) & ~np.signbit(wide)
        levels = (~is_zero, ~is_zero & (wide != 1), wide != np.rint(wide))
    return sum(int(np.count_nonzero(level)) for level in levels)
