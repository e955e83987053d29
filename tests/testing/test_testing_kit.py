"""The public strategies reach what they promise, and the checks can fail."""

import numpy as np
import pytest
from hypothesis import find, given, settings

import graphdsl as gd
from graphdsl import ops
from graphdsl.extend import DATA, FLOAT, Input, Op, TensorType, axis_of, expect, require, result
from graphdsl.testing import check_case, check_op, graphs, op_cases, shapes

SEARCH = settings(max_examples=3000, derandomize=True)
UNSHRUNK = settings(SEARCH, phases=["generate"])


@pytest.mark.slow
@pytest.mark.parametrize("strategy", [op_cases(ops.Where), graphs()], ids=["op_cases", "graphs"])
def test_cases_reach_the_corners(strategy):
    missing = {dtype.name for dtype in DATA.members}
    missing |= {"size 0", "size 1", "rank 0", "symbol", "nan", "lowest", "highest"}

    def all_seen(case):
        for x, value in case.feeds.items():
            integer = value.dtype.kind == "i"
            seen = {
                x.dtype.name: True,
                "size 0": 0 in value.shape,
                "size 1": 1 in value.shape,
                "rank 0": value.ndim == 0,
                "symbol": not x.shape.is_static,
                "nan": value.dtype.kind == "f" and np.isnan(value).any(),
                "lowest": integer and (value == np.iinfo(value.dtype).min).any(),
                "highest": integer and (value == np.iinfo(value.dtype).max).any(),
            }
            missing.difference_update(name for name, found in seen.items() if found)
        return not missing

    find(strategy, all_seen, settings=UNSHRUNK)
    assert not missing


def test_shapes_can_be_symbolic_or_not():
    assert str(find(shapes(), lambda shape: not shape.is_static, settings=SEARCH)) == "[n]"
    empty = find(shapes(min_rank=2, symbolic=False), lambda shape: 0 in shape, settings=SEARCH)
    assert sorted(empty) == [0, 1]


@pytest.mark.slow
def test_graphs_are_deep_and_shrink_to_a_few_ops():
    def depth(case):
        depths = {}
        for op in case.graph.operations:
            depths[op] = 1 + max((depths[x.op] for x in op.inputs), default=-1)
        return max(depths.values())

    assert depth(find(graphs(), lambda case: depth(case) >= 5, settings=UNSHRUNK)) >= 5
    few = graphs(ops=[ops.Exp, ops.Add, ops.MatMul, ops.Concat, ops.Slice])
    smallest = find(
        few, lambda case: "MatMul" in str(case.graph) and depth(case) > 1, settings=SEARCH
    )
    assert len(smallest.graph) <= 5


@pytest.mark.parametrize("op_class", [ops.MatMul, ops.Exp, ops.Reshape, ops.Take])
def test_invalid_cases_are_refused(op_class):
    @given(op_cases(op_class, valid=False))
    def refused(case):
        assert case.expected is None
        check_case(case)

    refused()


class Differences(Op):
    """A correct op, of which each subclass below breaks one thing."""

    x: Input
    axis: int = -1
    y: gd.Output = result()

    def check(self):
        expect(self.x, FLOAT)
        axis_of(self.x, self.axis)

    def length(self, size):
        return gd.max_size(size - 1, 0)

    def infer(self):
        shape = list(self.x.shape)
        shape[self.axis] = self.length(shape[self.axis])
        return TensorType(self.x.dtype, shape)

    def halves(self):
        before = (slice(None),) * axis_of(self.x, self.axis)
        return self.x[(*before, slice(1, None))], self.x[(*before, slice(-1))]

    def expand(self, scope):
        return gd.subtract(*self.halves())

    def reference(self, x):
        return np.diff(x, axis=self.axis)

    @classmethod
    def sample(cls, g):
        x = g.tensor(FLOAT, min_rank=1)
        return cls(x, g.axis(x))


class Unsound(Differences):
    def length(self, size):
        return size - 1


class Imprecise(Differences):
    def length(self, size):
        return None


class TooStrict(Differences):
    def check(self):
        super().check()
        require(self.x.shape[self.axis] >= 2, "it needs two elements")


class TooLenient(Differences):
    def check(self):
        expect(self.x, FLOAT, min_rank=1)

    def infer(self):
        self.axis %= len(self.x.shape)
        return super().infer()

    def reference(self, x):
        return np.diff(x, axis=self.op.attrs["axis"])


class WrongValues(Differences):
    def expand(self, scope):
        return gd.add(*self.halves())


def test_a_correct_op_passes():
    check_op(Differences)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("op_class", "verdict"),
    [
        (Unsound, "not sound"),
        (Imprecise, "not precise"),
        (TooStrict, "not complete: NumPy accepts"),
        (TooLenient, "not complete: NumPy refuses"),
        (WrongValues, "wrong result: on jax"),
    ],
)
def test_each_property_can_fail(op_class, verdict):
    with pytest.raises(AssertionError, match=verdict):
        check_op(op_class, max_examples=50)
