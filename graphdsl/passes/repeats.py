"""Finds a block of ops that repeats with other weights, such as the layers of a transformer.

A run that is cut between the blocks compiles one and calls it for each. Nothing depends on the
guess being right: blocks share a program only if they turn out to have the same StableHLO.
"""

import itertools
import math
import operator
from collections import Counter
from collections.abc import Hashable, Sequence

from graphdsl.ir.nodes import Operation
from graphdsl.ir.opdef.builtin import Const
from graphdsl.ir.types.conversion import compact
from graphdsl.variables import ReadVariable

LEAST_WEIGHTS = 2**19
"""The fewest weight elements in a block: reading them hides a call's tens of microseconds."""
_LEAST_BLOCKS = 8
"""XLA compiles equal kernels once, so with fewer blocks there is too little to gain."""
_MOST_PERIODS = 8


def repeated_blocks(operations: Sequence[Operation]) -> list[Sequence[Operation]]:
    """Consecutive blocks of ops that are alike and make up most of `operations`, or []."""
    if any(op.spec.effects == "writes" for op in operations):
        return []
    steps = [op for op in operations if not op.is_a(Const)]
    if _weights(steps) < _LEAST_BLOCKS * LEAST_WEIGHTS:
        return []
    kinds = [(op.spec, op.signature.operands) for op in steps]
    length, start, period = max(
        ((*_longest_run(kinds, period), period) for period in _likely_periods(kinds)),
        key=lambda found: (found[0] // found[2] * found[2], -found[2]),
        default=(0, 0, 1),
    )
    weights = _weights(steps[start : start + period])
    size = period * math.ceil(LEAST_WEIGHTS / max(weights, 1))
    blocks = [steps[at : at + size] for at in range(start, start + length - size + 1, size)]
    is_worth_it = len(blocks) >= _LEAST_BLOCKS and 2 * len(blocks) * size >= len(steps)
    return list(blocks) if is_worth_it else []


def _likely_periods(kinds: Sequence[Hashable]) -> list[int]:
    """The distances from an op to the next few of its kind, by how much of the run they span."""
    places: dict[Hashable, list[int]] = {}
    for position, kind in enumerate(kinds):
        places.setdefault(kind, []).append(position)
    spans: Counter[int] = Counter()
    for each, skipped in itertools.product(places.values(), (1, 2)):
        for first, second in zip(each, each[skipped:], strict=False):
            spans[second - first] += (second - first) // skipped
    return [period for period, _ in spans.most_common(_MOST_PERIODS)]


def _longest_run(kinds: Sequence[Hashable], period: int) -> tuple[int, int]:
    """The length and the start of the longest stretch that repeats with this period."""
    best, position = (0, 0), 0
    for is_alike, group in itertools.groupby(map(operator.eq, kinds, kinds[period:])):
        count = sum(1 for _ in group)
        if is_alike and count + period > best[0]:
            best = count + period, position
        position += count
    return best


def _weights(operations: Sequence[Operation]) -> int:
    """How many elements of constants and variables these ops read."""
    sources = (x.op for operation in operations for x in operation.inputs)
    return sum(map(_elements_held, sources))


def _elements_held(operation: Operation) -> int:
    if operation.is_a(Const):
        return compact(operation.attrs["value"]).size
    is_variable = operation.is_a(ReadVariable) and operation.outputs[0].type.is_static
    return math.prod(map(int, operation.outputs[0].shape)) if is_variable else 0
