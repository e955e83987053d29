"""Hypothesis strategies for shapes, ops and graphs, and the checks that every op must pass."""

try:
    import hypothesis  # noqa: F401
except ModuleNotFoundError as missing:
    raise ModuleNotFoundError(
        'graphdsl.testing needs Hypothesis: install it with pip install "hypothesis>=6.130"',
        name="hypothesis",
    ) from missing

from graphdsl.testing.case import Case
from graphdsl.testing.finite_differences import check_gradients
from graphdsl.testing.properties import check_case, check_op
from graphdsl.testing.strategies import graphs, op_cases, shapes

__all__ = ["Case", "check_case", "check_gradients", "check_op", "graphs", "op_cases", "shapes"]
