"""`check_rule` finds a wrong rule, shrinks the case, and reaches all that a right rule takes."""

import numpy as np
import pytest

import graphdsl as gd
from graphdsl.ir.types.dtypes import NUMERIC
from graphdsl.testing import assert_same_results, check_rule

WRONG = {
    "x - x": gd.Rule(lambda x: x - x, lambda x: gd.zeros_like(x)),
    "x * y / y": gd.Rule(lambda x, y: (x * y) / y, lambda x, y: x),
    "a transpose": gd.Rule(lambda x: gd.shape(x.T), lambda x: gd.shape(x)),
    "a transpose's type": gd.Rule(lambda x: gd.zeros_like(x.mT), lambda x: gd.zeros_like(x)),
    "x + 0": gd.Rule(lambda x: x + 0, lambda x: x),
    "an integer's limit": gd.Rule(lambda x: abs(x) >= 0, lambda x: x == x),
    "an empty axis": gd.Rule(
        lambda x: gd.mean(gd.ones_like(x)),
        lambda x: gd.constant(1, x.dtype),
        lambda x: x.dtype is gd.float32,
    ),
    "one dtype": gd.Rule(
        lambda x: -x,
        lambda x: x if x.dtype is gd.uint16 else 0 - x,
        lambda x: x.dtype.kind != "float",
    ),
    "one rank": gd.Rule(lambda x: gd.flip(gd.flip(x)), lambda x: gd.flip(x) if x.rank == 4 else x),
    "a large size": gd.Rule(
        lambda x: gd.flip(gd.flip(x)), lambda x: x * ((x.size <= 200) is not False)
    ),
    "a constant": gd.Rule(lambda x: gd.exp(x) / 3, lambda x: gd.exp(x) * 0.333, approximate=True),
    "its own number": gd.Rule(
        lambda x: gd.where(x == -100, 0, x), lambda x: x, lambda x: x.dtype is gd.int32
    ),
    "a model's size": gd.Rule(
        lambda x: gd.reshape(-x, [-1, 12, 64]), lambda x: gd.reshape(x, [-1, 12, 64])
    ),
    "an axis": gd.Rule(lambda x, *, axis: -gd.flip(x, axis=axis), lambda x, *, axis: gd.flip(-x)),
}


def failure(rule, seed):
    with pytest.raises(AssertionError, match="is wrong") as caught:
        check_rule(rule, seed=seed)
    return caught.value


@pytest.mark.parametrize(
    ("name", "seed"),
    [
        pytest.param(name, seed, marks=[pytest.mark.slow] * (seed > 0 or position > 2))
        for position, name in enumerate(WRONG)
        for seed in range(2)
    ],
)
def test_a_wrong_rule_is_caught_and_its_case_can_be_pasted(name, seed):
    pasted = {"gd": gd, "np": np}
    exec(str(failure(WRONG[name], seed)).partition("# The smallest case:")[2], pasted)
    graph, outputs = pasted["graph"], pasted["outputs"]
    assert sum(op.type not in ("Const", "Placeholder") for op in graph.operations) <= 4
    with pytest.raises((AssertionError, gd.ValidationError)):
        new = gd.rewrite(graph, [WRONG[name]], outputs)
        assert_same_results(
            graph, new, pasted["feeds"], outputs=outputs, approximate=WRONG[name].approximate
        )


def test_it_reaches_every_dtype_and_rank_that_a_rule_takes():
    tried = set()

    def replacement(x):
        tried.add((x.dtype, x.rank))
        return abs(x)

    check_rule(gd.Rule(lambda x: abs(abs(x)), replacement, lambda x: x.rank != 1), 80, seed=0)
    assert {kind for kind in tried if kind[1] <= 5} == {
        (dtype, rank) for dtype in NUMERIC.members for rank in (0, 2, 3, 4, 5)
    }


def test_an_exception_in_a_rule_shows_the_case():
    error = failure(gd.Rule(lambda x: gd.exp(x), lambda x: x, lambda x: x.shape[1] is None), 0)
    assert isinstance(error.__cause__, IndexError) and "= Exp(x)" in str(error)


@pytest.mark.slow
def test_a_rule_that_never_fires():
    with pytest.raises(AssertionError, match=r"never fired: .*`where` gives False"):
        check_rule(gd.Rule(lambda x: gd.exp(x), lambda x: x, lambda x: False))
