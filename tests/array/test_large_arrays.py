"""XLA hands large arrays to other code than small ones, which the property tests never reach."""

import numpy as np
import pytest
from helpers import run

import graphdsl as gd
from graphdsl import ops
from graphdsl.array.families import Elementwise
from graphdsl.array.reductions import Reduction

ALL = [getattr(ops, name) for name in ops.__all__]
SPECIAL = [np.nan, np.inf, -np.inf, 0.0, -1.5, 0.75]


def rows():
    """Ordinary numbers, with one special value in each row."""
    values = np.random.default_rng(0).uniform(0.25, 0.75, (len(SPECIAL), 4096)).astype(np.float32)
    values[:, 17] = SPECIAL
    return values


REFUSE_NAN = (ops.CheckNumerics, ops.CheckSetting)


def takes_floats(family):
    return [
        op
        for op in ALL
        if issubclass(op, family) and gd.float32 in op.ACCEPTS and op not in REFUSE_NAN
    ]


def assert_backends_agree(function, *arrays):
    for compiled, reference in zip(
        *(run(b, function, *arrays) for b in ("jax", "numpy")), strict=True
    ):
        np.testing.assert_allclose(compiled, reference, rtol=1e-4, strict=True)


@pytest.mark.slow
@pytest.mark.parametrize("op_class", takes_floats(Elementwise), ids=lambda op: op.OP_NAME)
def test_special_values_survive_fusion_into_a_sum(op_class):
    def function(x, y):
        orders = [(x, y), (y, x)] if len(op_class.schema.inputs) == 2 else [(x,)]
        return [gd.sum(op_class.create(gd.current_scope(), *each), axis=1) for each in orders]

    assert_backends_agree(function, rows(), np.full((len(SPECIAL), 4096), 2, np.float32))


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 100])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_nan_that_the_compiler_can_foresee(size, dtype):
    def function(x):
        known = gd.full(size, np.nan, dtype=dtype) - x
        unary = [op for op in takes_floats(Elementwise) if len(op.schema.given) == 1]
        return [op.create(gd.current_scope(), known).as_output() for op in unary] + [known**x]

    assert_backends_agree(function, np.ones(size, dtype))


@pytest.mark.parametrize("op_class", takes_floats(Reduction), ids=lambda op: op.OP_NAME)
def test_special_values_survive_a_reduction(op_class):
    def function(x):
        return [op_class.create(gd.current_scope(), x, axis) for axis in (0, 1, None)]

    assert_backends_agree(function, rows() * 0.01 + 1)


def test_two_logarithms_of_one_tensor_stay_apart_in_a_sum():
    assert_backends_agree(lambda x: [gd.sum(gd.log(x) - gd.log(2 * x), axis=1)], rows())


def test_long_scans_sorts_and_searches():
    def function(x, i):
        ordered, rows = gd.sort(x), gd.abs(i) % 50
        return [
            gd.cumulative_sum(i), gd.cumulative_sum(x), gd.argsort(i), gd.argmax(i),
            gd.searchsorted(ordered, x), gd.scatter(i[:50], rows, i), gd.segment_sum(i, rows, 50),
            gd.nn.max_pool(gd.where(i == 7, np.nan, x)[None, :, None], 3, 2, "SAME"),
        ]  # fmt: skip

    rng = np.random.default_rng(0)
    assert_backends_agree(function, rng.random(50_000, np.float32), rng.integers(-999, 999, 50_000))


@pytest.mark.parametrize("size", [None, 2**27])
def test_a_search_for_a_column_of_integers_is_one_short_loop(graph, size):
    """With its turns written out, XLA ran out of memory on this."""
    ordered, values = gd.placeholder(gd.int32, [size]), gd.placeholder(gd.int32, [7, 1])
    text = gd.to_stablehlo([ordered, values], [gd.searchsorted(ordered, values)])
    assert text.count("gather") == text.count("stablehlo.while") * 2 == 2
