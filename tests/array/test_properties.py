"""The properties of graphdsl.testing, over every op and over random graphs."""

import pytest
from helpers import SAMPLED
from hypothesis import given, settings, strategies as st

from graphdsl import ops
from graphdsl.testing import check_case, check_op, graphs, op_cases


def test_only_ops_on_a_sessions_state_have_no_sample():
    """Those are held to models in the tests of variables, feeds, datasets and embeddings.

    NameSizes has none either, since a graph takes each name only once.
    """
    rest = set(ops.__all__) - {each.OP_NAME for each in SAMPLED}
    own = {
        n
        for n in rest
        if getattr(ops, n).__module__.split(".")[1] not in ("queues", "data", "embedding")
    }
    assert own == {
        "Assign", "AssignAdd", "AssignScatter", "AssignScatterAdd", "NoOp", "NameSizes",
        "Parameter", "RandomKey", "ReadVariable", "Variable"
    }  # fmt: skip


@pytest.mark.slow
@pytest.mark.parametrize("op_class", SAMPLED, ids=lambda each: each.OP_NAME)
def test_op(op_class):
    check_op(op_class)


@pytest.mark.parametrize("op_class", SAMPLED, ids=lambda each: each.OP_NAME)
@settings(max_examples=settings().max_examples // 5)
@given(data=st.data())
def test_an_op_gives_its_reference(op_class, data):
    """The first of the properties that `check_op` holds it to."""
    check_case(data.draw(op_cases(op_class)))


@pytest.mark.slow
@settings(max_examples=20 * settings().max_examples)
@given(graphs())
def test_random_graphs(case):
    check_case(case)
