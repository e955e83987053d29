"""Each op gives its exact results and errors at a capacity, whatever the padding holds."""

import pytest
from helpers import LOWERED, SAMPLED
from hypothesis import given, settings, strategies as st
from padding import check_at_capacities

from graphdsl import ops
from graphdsl.testing import graphs, op_cases


@pytest.mark.slow
@pytest.mark.parametrize(
    "op_class", [op for op in LOWERED if op is not ops.Const], ids=lambda op: op.OP_NAME
)
@settings(max_examples=settings().max_examples // 3)
@given(data=st.data())
def test_every_op(op_class, data):
    check_at_capacities(data.draw(op_cases(op_class)), data)


@pytest.mark.slow
@settings(max_examples=3 * settings().max_examples)
@given(graphs(ops=SAMPLED), st.data())
def test_random_graphs(case, data):
    check_at_capacities(case, data)
