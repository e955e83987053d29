"""The state of a loop, which keeps its dtypes and ranks. Some of its sizes may change.

A size that changes is None in the parameter's shape, so each turn has its own.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from graphdsl._util import trees
from graphdsl.control import tracing
from graphdsl.errors import ValidationError
from graphdsl.ir.check.refinement import is_size_of
from graphdsl.ir.locations import validation_error
from graphdsl.ir.nodes import Output
from graphdsl.ir.opdef.constraints import Fault, ValueFault, require
from graphdsl.ir.regions import Region
from graphdsl.ir.scope import Scope
from graphdsl.ir.types.dtypes import Array
from graphdsl.ir.types.shapes import TensorType
from graphdsl.ir.types.sizes import algebra, limits, solver
from graphdsl.ir.types.sizes.dims import (
    Size,
    equal,
    evaluate,
    from_poly,
    max_size,
    min_size,
    symbols_in,
    to_poly,
    unknown_size,
)
from graphdsl.ir.types.sizes.polynomial import Poly
from graphdsl.random import keys

T = TypeVar("T")

_LARGE = math.factorial(16)
_KEEP = "to collect values, use scan, or write into a buffer with gd.dynamic_update_slice"


def changing_axes(parameter: Output) -> list[int]:
    """The axes of a loop's parameter whose sizes may differ from turn to turn."""
    return [axis for axis, size in enumerate(parameter.op.attrs["shape"] or ()) if size is None]


def parameter_types(state: Sequence[Output], body: Region) -> list[TensorType]:
    """The types of the state, with an unknown size wherever `body` lets one change."""
    pairs = zip(state, body.parameters, strict=False)
    types = [_opened(x.type, changing_axes(p)) if x.rank == p.rank else x.type for x, p in pairs]
    return types + [x.type for x in state[len(types) :]]


def _opened(type_: TensorType, axes: Sequence[int]) -> TensorType:
    if not axes:
        return type_
    return TensorType(type_.dtype, [None if i in axes else n for i, n in enumerate(type_.shape)])


def _changes(position: int, before: object, after: object) -> str:
    return (
        f"a loop's state keeps its type, but item {position} starts as {before} and becomes {after}"
    )


def _check_kinds(state: Sequence[Output], results: Sequence[Output]) -> None:
    reason = f"the state has {len(state)} tensors, but becomes {len(results)}"
    require(len(state) == len(results), reason)
    for position, (old, new) in enumerate(zip(state, results, strict=True)):
        reason = f"{_changes(position, old.type, new.type)} at {new.op.location}"
        require(old.dtype is new.dtype, reason, hint="cast one with gd.astype")
        require(None in (old.rank, new.rank) or old.rank == new.rank, reason, hint=_KEEP)


def check_state(
    state: Sequence[Output], body: Region, results: Sequence[Output], most: Size | None
) -> None:
    """Checks the `results` of `body` as the next state. `most` bounds each size that changes."""
    _check_kinds(state, results)
    require(most is None or most >= 0, f"max_size cannot be negative, but it is {most}")
    for position, (old, given, new) in enumerate(
        zip(state, body.parameters, results, strict=False)
    ):
        reason = f"{_changes(position, old.type, new.type)} at {new.op.location}"
        changing = changing_axes(given)
        for axis in range(old.rank or 0) if old.rank == given.rank == new.rank else ():
            if axis in changing:
                size = old.shape[axis]
                require(most is None or size <= most, too_large(position, size, most))
            elif not is_size_of(new, axis, given.shape[axis]):
                require(equal(old.shape[axis], new.shape[axis]), f"{reason}, with no max_size")


def too_large(position: int, size: object, most: object) -> str:
    return f"item {position} of the loop's state has a size of {size}, and max_size is {most}"


def final_types(state: Sequence[Output], body: Region, most: Size | None) -> list[TensorType]:
    """The types of the state after any number of turns."""
    types = [x.type for x in state]
    for position, (old, given, new) in enumerate(
        zip(state, body.parameters, body.results, strict=False)
    ):
        if (axes := changing_axes(given)) and old.rank == given.rank:
            shape = list(old.shape)
            for axis in axes:
                after = new.shape[axis] if new.rank == old.rank else unknown_size()
                low, high = _range(shape[axis], given.shape[axis], after, body)
                high = most if high is None else high if most is None else min_size(high, most)
                shape[axis] = low if high is not None and low == high else unknown_size(low, high)
            types[position] = TensorType(old.dtype, shape)
    return types


def _range(start: Size, before: Size, after: Size, body: Region) -> tuple[Size, Size | None]:
    """The least and the greatest that a size can be, if each turn takes `before` to `after`."""
    (name,) = symbols_in(before)

    def ends(low: Poly, high: Poly | None) -> tuple[Poly | None, Poly | None]:
        """Those of the next size, if this one is from `low` to `high`."""
        return limits.ends_without(to_poly(after), body.decides_name, {name: (low, high)})

    # What holds for the start and the first turn is a guess, which stands if any turn keeps it.
    first = to_poly(start)
    least, greatest = ends(first, first)
    low = algebra.extremum("min", [first, least or limits.ZERO])
    high = greatest and algebra.extremum("max", [first, greatest])
    if not _is_in_order(low, ends(low, None)[0]):
        low = limits.ZERO
    if not (high and _is_in_order(ends(low, high)[1], high)):
        high = ends(low, None)[1]
    return max_size(from_poly(low), 0), high and max_size(start, from_poly(high))


def _is_in_order(a: Poly | None, b: Poly | None) -> bool:
    return a is not None and b is not None and solver.is_not_negative(b - a)


def kept(
    state: Sequence[Array], results: Sequence[Array], body: Region, most: Size | None
) -> Sequence[Array]:
    """The next state, from the start of `results`. Raises ValueFault if a size may not be so."""
    for position, (old, new, given) in enumerate(
        zip(state, results, body.parameters, strict=False)
    ):
        if old.shape != new.shape:
            changing = changing_axes(given)
            pairs = enumerate(zip(old.shape, new.shape, strict=False))
            if old.ndim != new.ndim or any(a != b and i not in changing for i, (a, b) in pairs):
                raise ValueFault(_changes(position, list(old.shape), list(new.shape)))
            if most is not None and (size := max(new.shape[i] for i in changing)) > most:
                raise ValueFault(too_large(position, size, most))
    return results[: len(state)]


def settled(
    op: tracing.Named,
    start: Sequence[Output],
    trace: Callable[[Sequence[TensorType]], tuple[list[Output], T]],
    is_bounded: bool = False,
) -> tuple[list[Output], T]:
    """Traces a loop, and again for as long as that shows further sizes to change.

    `trace` is given the state's types. It traces the regions of `op`, the body last, and returns
    the next state and anything else. Python code has built the first sizes into the first trace, so
    that one cannot be kept.
    """
    types, names = [x.type for x in start], tracing.used_size_names(op.scope)
    while True:
        used = set(names)
        try:
            results, rest = trace(types)
        except ValidationError:
            # A state that starts empty is there to grow, and the body may fit only a longer one.
            changes = [
                [i for i, n in enumerate(t.shape) if n == 0] if t.is_empty else [] for t in types
            ]
            if not any(changes):
                raise
        else:
            pairs = zip(op.traces[-1].parameters[: len(start)], results, strict=False)
            changes = [_newly_changing(given, new, is_bounded) for given, new in pairs]
            if not any(changes):
                return results, rest
        types = list(map(_opened, types, changes))
        names.intersection_update(used)
        while op.traces:
            op.traces.pop().discard()


def _newly_changing(given: Output, new: Output, is_bounded: bool) -> list[int]:
    if given.rank != new.rank or not given.rank or given.type is new.type or new.op.signature.fault:
        return []
    known, body = changing_axes(given), given.op.env
    assert isinstance(body, Region)
    return [
        axis
        for axis, (before, after) in enumerate(zip(given.shape, new.shape, strict=True))
        if axis not in known and not is_size_of(new, axis, before)
        if is_bounded or body.decides(after) or not _is_likely_the_same(before, after)
    ]


def _is_likely_the_same(before: Size, after: Size) -> bool:
    """Whether two sizes are equal if all names are one large size, as `n` and `max(m, 1)` are.

    A loop then requires them to be equal, which keeps its types exact and gives a scan a gradient.
    """
    if isinstance(before, int) and before < 2:
        return False
    value = before if isinstance(before, int) else _LARGE
    sizes = dict.fromkeys(symbols_in(before) | symbols_in(after), value)
    try:
        return evaluate(before, sizes) == evaluate(after, sizes)
    except ZeroDivisionError:
        return False


def _check_structure(state: Any, returned: Any, op_name: str) -> None:
    if (old := trees.outline(state)) != (new := trees.outline(returned)):
        raise validation_error(
            f"a loop's state keeps its structure, but {old} becomes {new}", op_name
        )


def next_state(
    trace: tracing.Trace, state: Any, returned: Any, start: Sequence[Output]
) -> list[Output]:
    _check_structure(state, returned, trace.region.name)
    return trace.tensors(returned, [x.dtype for x in start])


def next_eager_state(scope: Scope, state: Any, returned: Any, op_name: str, most: Any) -> Any:
    """The state after an eager iteration, which must obey the same rules as a graph's loop."""
    _check_structure(state, returned, op_name)
    start = trees.leaves(state)
    results = tracing.tensors(scope, returned, op_name, [x.dtype for x in start])
    try:
        _check_kinds(start, results)
        for position, (old, new) in enumerate(zip(start, results, strict=True)):
            for size in (max(a, b) for a, b in zip(old.shape, new.shape, strict=True) if a != b):
                require(most is None or size <= most, too_large(position, size, most))
    except Fault as fault:
        raise validation_error(fault.reason, op_name, fault.hint) from None
    return tracing.like(state, results)


def carried_key(
    scope: Scope, traces: Sequence[tracing.Trace], results: list[Output]
) -> list[Output]:
    """The initial random key to add to a loop's state, if any of its regions draws numbers.

    The key for the next iteration is split off in the last region, and appended to `results`.
    """
    if all(trace.region.random_key is None for trace in traces):
        return []
    for trace in traces:
        keys.key_of(trace.scope)
    results.append(keys.split(traces[-1].scope))
    return [keys.split(scope)]
