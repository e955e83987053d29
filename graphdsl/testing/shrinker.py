"""Makes a failing case as small as it can be while it still fails."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeAlias

from graphdsl.ir.graph import Graph
from graphdsl.ir.opdef.builtin import Const, ImplicitInput, Source
from graphdsl.ir.traversal import nested
from graphdsl.testing import candidates, cuts
from graphdsl.testing.case import Case, named_feeds
from graphdsl.testing.outcomes import Failure, tensor_values

Judge: TypeAlias = Callable[[Case], Failure | None]
"""Says how a case fails, or gives None if it does not."""
Stage: TypeAlias = Callable[[Case], Iterable[Case | None]]

FEW_OPS = 4
MOST_TRIES = 1500


def op_count(graph: Graph) -> int:
    """The number of ops, with those in regions, and without constants and inputs."""
    return sum(not op.is_a(Source, Const, ImplicitInput) for op in nested(graph.operations))


def _weight(case: Case) -> tuple[int, ...]:
    """Each step of the shrinker lowers this, so it ends."""
    operations = list(nested(case.graph.operations))
    arrays = [*case.feeds.values(), *(op.attrs["value"] for op in operations if op.is_a(Const))]
    return (
        op_count(case.graph),
        sum(len(op.control_inputs) for op in operations),
        len(operations),
        len(case.fetches),
        sum(array.ndim for array in arrays),
        sum(sum(array.shape) for array in arrays),
        len(case.dims),
        sum(value is not None for op in operations for value in op.attrs.values()),
        sum(map(candidates.oddness, arrays)),
    )


def _fewer_ops(case: Case) -> Iterator[Case | None]:
    values = tensor_values(case.graph, named_feeds(case), case.fetches)
    return (cuts.apply(case, cut, values) for cut in candidates.graph_cuts(case, values))


def _lower_shapes(case: Case) -> Iterator[Case | None]:
    return (cuts.apply(case, cut, {}) for cut in candidates.shape_cuts(case))


def _plainer_constants(case: Case) -> Iterator[Case | None]:
    return (cuts.apply(case, cut, {}) for cut in candidates.plainer_constants(case))


FEEDS_ONLY: Sequence[Stage] = (candidates.named_sizes, candidates.plainer_feeds)
_ALL: Sequence[Stage] = (
    _fewer_ops,
    candidates.named_sizes,
    _lower_shapes,
    candidates.plainer_feeds,
    _plainer_constants,
)


def shrink(
    case: Case,
    failure: Failure,
    judge: Judge,
    stages: Sequence[Stage] = _ALL,
    tries: int = MOST_TRIES,
) -> tuple[Case, Failure]:
    """The smallest case found that fails in the same way, and its failure.

    A case that stays large is given up for one with fewer ops that fails in any way. `judge` is
    called at most `tries` times. A case that was changed has an empty `expected`.
    """
    asked = itertools.count(1)

    def improve(stage: Stage, any_kind: bool = False) -> bool:
        nonlocal case, failure
        weight = _weight(case)
        for near in stage(case):
            if near is None or _weight(near) >= weight:
                continue
            if next(asked) > tries:
                break
            if (found := judge(near)) and (any_kind or found.kind == failure.kind):
                case, failure = near, found
                return True
        return False

    while True:
        before = case
        for stage in stages:
            while improve(stage):
                pass
        is_large = _fewer_ops in stages and op_count(case.graph) > FEW_OPS
        if case is before and not (is_large and improve(_fewer_ops, any_kind=True)):
            return case, failure
