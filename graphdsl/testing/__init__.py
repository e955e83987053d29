"""Hypothesis strategies for shapes, ops and graphs, and the checks for ops and for passes."""

try:
    import hypothesis  # noqa: F401
except ModuleNotFoundError as missing:
    raise ModuleNotFoundError(
        'graphdsl.testing needs Hypothesis: install it with pip install "hypothesis>=6.130"',
        name="hypothesis",
    ) from missing

from graphdsl._util.exports import declare_exports
from graphdsl.testing.case import Case as Case
from graphdsl.testing.finite_differences import check_gradients as check_gradients
from graphdsl.testing.pass_properties import check_pass as check_pass
from graphdsl.testing.properties import check_case as check_case, check_op as check_op
from graphdsl.testing.rule_trials import check_rule as check_rule
from graphdsl.testing.same_results import assert_same_results as assert_same_results
from graphdsl.testing.strategies import graphs as graphs, op_cases as op_cases, shapes as shapes

declare_exports(globals())
