"""The properties that every op and every graph must have."""

from typing import Literal

import numpy as np
from hypothesis import HealthCheck, given, settings, strategies as st

from graphdsl.errors import InternalError, InvalidArgumentError, ValidationError
from graphdsl.ir.graph import validate
from graphdsl.ir.opdef.op import Op
from graphdsl.lower.registry import RULES
from graphdsl.runtime.session import Session
from graphdsl.testing import all_sizes, large_sizes, strategies
from graphdsl.testing.arrays import disagreement
from graphdsl.testing.case import Case
from graphdsl.testing.finite_differences import NOT_THE_SLOPE, check_gradients
from graphdsl.testing.transforms import check_jvp, check_vmap
from graphdsl.testing.type_checks import check_accepted

_Backend = Literal["jax", "numpy"]


def check_op(op_class: type[Op], max_examples: int | None = None) -> None:
    """Tests an op class's type rules, reference, lowering and gradient against each other.

    The cases come from the class's `sample` method. A failure is raised with the smallest case that
    Hypothesis finds for it. `max_examples` cases are compiled with JAX, by default as many as the
    current Hypothesis profile says, and several times as many run on NumPy alone. An op that lowers
    is also exported for all sizes, and compared with a session at some. The type rules are also
    held to the reference at sizes in the thousands, as far as the reference is cheap there.
    Under `vmap` it must equal a loop, and its `jvp` must agree with its gradient.
    """
    count = max_examples or settings().max_examples
    _hold(strategies.small_cases(op_class), ["numpy"], 3 * count)
    large_sizes.hold(op_class, max(round(0.4 * count), 1))  # a round tries about a dozen uses
    _hold(strategies.op_cases(op_class), ["jax"], count)
    if not op_class.schema.regions:  # a region is made for its operands, so those cannot vary
        _hold(strategies.near_cases(op_class), ["numpy"], 4 * count)
        _hold(strategies.retyped_cases(op_class), ["numpy", "jax"], count // 4 + 1)
    if op_class in RULES or op_class.defines("expand"):
        all_sizes.hold(strategies.small_cases(op_class), count)
    has_gradient = op_class.defines("vjp") or op_class.defines("expand") or op_class.schema.regions
    if has_gradient and op_class.OP_NAME not in NOT_THE_SLOPE:
        _hold(strategies.op_cases(op_class, smooth=True), None, count)
    _hold_under_vmap(strategies.small_cases(op_class), count)


def _hold(cases: st.SearchStrategy[Case], backends: list[_Backend] | None, count: int) -> None:
    """Checks the cases on the backends, or, with none, their gradients."""

    @_settings(count)
    @given(cases)
    def holds(case: Case) -> None:
        if backends is None:
            check_gradients(case)
            check_jvp(case)
        else:
            _check(case, backends)

    holds()


def _hold_under_vmap(cases: st.SearchStrategy[Case], count: int) -> None:
    @_settings(count)
    @given(cases, st.data())
    def holds(case: Case, data: st.DataObject) -> None:
        if case.feeds and case.fetches:
            mapped = data.draw(st.sets(st.sampled_from(range(len(case.feeds))), min_size=1))
            check_vmap(case, {x for i, x in enumerate(case.feeds) if i in mapped})

    holds()


def _settings(count: int) -> settings:
    checks = list(HealthCheck)
    return settings(
        max_examples=count, deadline=None, report_multiple_bugs=False, suppress_health_check=checks
    )


def check_case(case: Case) -> None:
    """Asserts that a case's inferred types and its results match its expected values.

    The case runs on both the NumPy and the JAX backend. Floats are compared with a tolerance for
    their dtype, and all else exactly. A case with no expected values must instead be refused, with
    a ValidationError or an InvalidArgumentError.
    """
    _check(case, ["numpy", "jax"])


def _check(case: Case, backends: list[_Backend]) -> None:
    if case.expected is None:
        _check_refused(case, "numpy")
        _check_refused(case, "jax")
        return
    check_accepted(case)
    for backend in backends:
        with Session(case.graph, backend, precision="highest", optimize=False) as session:
            results = session.run(case.fetches, case.feeds)
        for x, result in zip(case.fetches, results, strict=True):
            actual = np.array(result, object) if isinstance(result, bytes) else result
            difference = disagreement(actual, case.expected[x])
            assert not difference, f"wrong result: on {backend}, {x.name} has {difference}"


def _check_refused(case: Case, backend: _Backend) -> None:
    try:
        validate(case.graph)
        with Session(case.graph, backend, optimize=False) as session:
            session.run(case.graph.operations, case.feeds)  # an op may have no output to fetch
    except (ValidationError, InvalidArgumentError) as error:
        assert "in its expansion" not in str(error), f"check() misses a fault: {error}"
    except InternalError as error:
        raise AssertionError("not complete: NumPy refuses this, but the rules accept it") from error
    else:
        raise AssertionError(f"not complete: NumPy refuses this, but it ran on {backend}")
