"""Runs graphs at capacities whose padding holds NaNs and wild integers.

    python tests/support/padding.py COUNT [SEED]

holds that many random graphs to their exact runs.
"""

import collections
import math
import sys
from unittest import mock

import attrs
import hypothesis
import numpy as np
from helpers import SAMPLED
from hypothesis import strategies as st

import graphdsl as gd
from graphdsl.ir.types import dtypes
from graphdsl.lower.padded import storage
from graphdsl.lower.padded.capacities import CapacityLowering
from graphdsl.testing import graphs
from graphdsl.testing.arrays import disagreement

MAY_FALL_BACK = {"Conv", "MaxPool", "MaxPoolArgmax", "AvgPool", "ConvKernel", "ConvTranspose"}
"""The ops that have no padded form when their window or their channels vary."""
STATED_LIMITS = ("the size of a matrix varies", "a program transforms one fixed length")


class Poison:
    """Fills the padding of each op's results with NaN, true, or an integer that is no index."""

    outcomes: list[Exception | None]

    def main(self, block, arguments):
        try:
            self.outcomes.append(None)
            return super().main(block, arguments)
        except storage.NoPaddedFormError as error:
            self.outcomes[-1] = error
            raise

    def _given(self, block, arguments):
        return list(map(self._spoilt, super()._given(block, arguments)))

    def _declared(self, x, value):
        return self._spoilt(super()._declared(x, value))

    def _spoilt(self, value):
        if value.type.is_static:
            return value
        low, high = dtypes.limits(value.dtype)
        wild = math.nan if value.dtype in dtypes.FLOAT else (low or high, high)[self._count % 2]
        spoilt = storage.masked(self, value, self.scalar(wild, value.dtype))
        return attrs.evolve(value, name=spoilt.name)


class Poisoning(Poison, CapacityLowering):
    pass


def difference(found, expected):
    if isinstance(found, Exception) or isinstance(expected, Exception):
        return "" if type(found) is type(expected) else f"{found}, not {expected}"
    arrays = (
        [np.array(x, object) if type(x) is bytes else x for x in r] for r in (found, expected)
    )
    return "; ".join(filter(None, map(disagreement, *arrays)))


def outcome(session, case, sizes):
    feeds = {
        x: value if x.rank is None else np.resize(value, [max(n, 0) for n in shape])
        for x, value in case.feeds.items()
        for shape in [x.rank is None or evaluated(x, value, sizes)]
    }
    try:
        return session.run(case.fetches, feeds)
    except gd.InvalidArgumentError as error:
        return error


def evaluated(x, value, sizes):
    pairs = zip(x.shape.evaluate(sizes), value.shape, strict=True)
    return [own if n is None else n for n, own in pairs]


def check_at_capacities(case, data):
    """Returns what stood in the way of each padded program, or None for one that was compiled."""
    hypothesis.assume(case.dims and case.fetches)
    names = sorted(case.dims.keys() & case.graph.size_names.declared.keys())
    hypothesis.assume(names)
    steps = {}
    for name in names:
        size = case.dims[name]
        below = data.draw(st.sampled_from([0, 0, size - 1, size // 2]))
        steps[name] = [*[below] * (below > 0), max(size + data.draw(st.integers(0, 3)), 2)]
    name = data.draw(st.sampled_from(names))
    lowest = steps[name][0] + 1 if steps[name][1:] else 0
    ends = {lowest, max(lowest, 1), steps[name][-1]}
    options = {"optimize": False, "precision": "highest"}
    padded, Poisoning.outcomes = gd.Session(case.graph, buckets=steps, seed=0, **options), []
    reference = gd.Session(case.graph, "numpy", seed=0)
    for sizes in [case.dims, *(case.dims | {name: size} for size in sorted(ends))]:
        with (
            mock.patch("graphdsl.runtime.xla.backend.CapacityLowering", Poisoning),
            # Or an exact run would hide a check that the padding has tripped.
            mock.patch("graphdsl.runtime.compiler._is_repeatable", lambda segment: False),
        ):
            found = outcome(padded, case, sizes)
        if difference(found, outcome(reference, case, sizes)):
            # Other sizes may make feeds on which backends are free to differ, such as an unsorted
            # vector to search. So the exact program has the last word.
            expected = outcome(gd.Session(case.graph, buckets=False, **options), case, sizes)
            assert not difference(found, expected), f"at {sizes} within {steps}"
    for obstacle in filter(None, Poisoning.outcomes):
        assert_documented(obstacle, case)
    return Poisoning.outcomes


def assert_documented(obstacle, case):
    kinds = {op.type for op in case.graph.operations}
    assert kinds & MAY_FALL_BACK or any(x in str(obstacle) for x in STATED_LIMITS), obstacle


def main(count, seed=0):
    tally = collections.Counter()

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=count,
        deadline=None,
        database=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(graphs(ops=SAMPLED), st.data())
    def holds(case, data):
        outcomes = check_at_capacities(case, data)
        tally.update(graphs=1, padded=outcomes.count(None), exact=sum(map(bool, outcomes)))

    holds()
    print(
        "{graphs:,} graphs, {padded:,} padded programs, {exact:,} with no padded form".format_map(
            tally
        )
    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
