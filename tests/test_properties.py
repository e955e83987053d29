"""The properties of graphdsl.testing, over every op and over random graphs."""

import pytest
from hypothesis import given, settings

from graphdsl import ops
from graphdsl.testing import check_case, check_op, graphs


@pytest.mark.parametrize("name", ops.__all__)
def test_op(name):
    check_op(getattr(ops, name))


@settings(max_examples=20 * settings().max_examples)
@given(graphs())
def test_random_graphs(case):
    check_case(case)
