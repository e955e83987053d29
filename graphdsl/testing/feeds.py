"""Other feeds for a case's graph: with special values, at other sizes, or only well scaled."""

from collections.abc import Iterator, Mapping

import attrs
import numpy as np

from graphdsl.control.while_loop import While
from graphdsl.ir.graph import Graph
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.traversal import needed, nested
from graphdsl.ir.types.conversion import from_parts
from graphdsl.ir.types.dtypes import COMPLEX, INEXACT, INTEGER, NUMERIC, Array
from graphdsl.testing.arrays import Style, make_array, widest
from graphdsl.testing.case import Case

_LARGEST, _SMALLEST = 64, 2.0**-10  # magnitudes that count as well scaled, beside zero
_MOST_NAMES = 4  # that are changed one at a time
_MOST_ELEMENTS = 100_000


def with_feeds(
    case: Case, feeds: dict[Output, Array], dims: Mapping[str, int] | None = None
) -> Case:
    """The case with other feeds, at which its expected values are not known."""
    return attrs.evolve(case, feeds=feeds, dims={**case.dims, **(dims or {})}, expected={})


def steering(graph: Graph) -> set[Operation]:
    """The ops behind the integers that decide sizes and turns of loops, which must stay small."""
    steered = (
        op
        for op in graph.operations
        if op.signature.unnamed or any(each.is_a(While) for each in nested([op]))
    )
    return set(needed([x for op in steered for x in op.inputs if x.dtype in INTEGER], ()))


def shape_at(x: Output, value: Array, dims: Mapping[str, int]) -> tuple[int, ...]:
    """The shape of a feed at other sizes. An axis that `dims` does not decide keeps its size."""
    sizes = x.shape.evaluate(dims) if x.rank else value.shape
    pairs = zip(sizes, value.shape, strict=True)
    return tuple(old if new is None else max(new, 0) for new, old in pairs)


def well_scaled(case: Case) -> Case:
    """The case with a small number in place of each fed one that is huge, tiny or not finite."""

    def tamed(x: Output, value: Array) -> Array:
        if x.dtype not in NUMERIC:
            return value
        size = np.abs(widest(value))
        is_fine = (size == 0) | ((size >= _SMALLEST) & (size <= _LARGEST))
        small = make_array(x.dtype, value.shape, "small", 0, None)
        return value if is_fine.all() else np.where(is_fine, value, small)

    feeds = {x: tamed(x, value) for x, value in case.feeds.items()}
    return case if all(feeds[x] is case.feeds[x] for x in feeds) else with_feeds(case, feeds)


def variants(case: Case, approximate: bool) -> Iterator[Case]:
    """The case, and then its graph with other feeds. The graph may refuse some of them."""
    case = well_scaled(case) if approximate else case
    yield case
    if not case.feeds:
        return
    rng, held = np.random.default_rng(len(case.graph)), steering(case.graph)

    def drawn(x: Output, shape: tuple[int, ...], style: Style, scale: float = 1.0) -> Array:
        if x.op in held or (approximate and x.dtype not in INEXACT):  # which may be an index
            return np.resize(case.feeds[x], shape)
        if style == "small" and x.dtype in INEXACT:  # not eighths, on which arithmetic is exact
            parts = (*shape, 2) if x.dtype in COMPLEX else shape
            return from_parts(rng.uniform(-2, 2, parts) * scale, x.dtype)
        return make_array(x.dtype, shape, style, int(rng.integers(2**16)), None)

    def redrawn(style: Style, scale: float = 1.0) -> Case:
        return with_feeds(case, {x: drawn(x, v.shape, style, scale) for x, v in case.feeds.items()})

    yield redrawn("small")
    if approximate:  # a wrong epsilon shows only beside small values
        yield from (redrawn("small", scale) for scale in (2.0**-4, 2.0**-8))
    else:
        yield from (redrawn("special"), redrawn("wide"))
        for special in (-0.0, np.nan):  # which even a scalar then gets
            floats = {
                x: v for x, v in case.feeds.items() if x.dtype in INEXACT and x.op not in held
            }
            if filled := {x: np.full_like(value, special) for x, value in floats.items()}:
                yield with_feeds(case, case.feeds | filled)
    for dims in _other_sizes(case.dims, rng):
        shapes = {x: shape_at(x, value, dims) for x, value in case.feeds.items()}
        if all(np.prod(shape) <= _MOST_ELEMENTS for shape in shapes.values()):
            feeds = {
                x: drawn(x, shape, "small") if x.dtype in INEXACT else _resized(x, case, shape)
                for x, shape in shapes.items()
            }
            yield with_feeds(case, feeds, dims)


def _resized(x: Output, case: Case, shape: tuple[int, ...]) -> Array:
    """Repeats the fed elements, so that indices tend to stay in range."""
    value = case.feeds[x]
    return np.resize(value, shape) if value.size else make_array(x.dtype, shape, "small", 0, (0, 1))


def _other_sizes(dims: dict[str, int], rng: np.random.Generator) -> Iterator[dict[str, int]]:
    """Sizes that all change alike tend to meet the requirements, and one alone to break them."""
    if not dims:
        return
    yield {name: size + 2 for name, size in dims.items()}
    yield dict.fromkeys(dims, 0)
    yield dict.fromkeys(dims, 1)
    for name in map(str, rng.permutation(list(dims))[:_MOST_NAMES]):
        yield dims | {name: max(dims[name] + 1, 2)}
