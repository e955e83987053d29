"""The properties that every op and every graph must have."""

from typing import Literal

import numpy as np
from hypothesis import HealthCheck, given, settings, strategies as st

from graphdsl.errors import InternalError, InvalidArgumentError, ValidationError
from graphdsl.ir.graph import validate
from graphdsl.ir.nodes import Output
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.opdef.signature import Signature
from graphdsl.ir.traversal import declared_symbols
from graphdsl.ir.types.dtypes import Array
from graphdsl.ir.types.sizes import solver
from graphdsl.ir.types.sizes.bindings import Bindings
from graphdsl.ir.types.sizes.dims import symbols_in, to_poly
from graphdsl.ir.types.sizes.notation import clause_text
from graphdsl.lower.registry import RULES
from graphdsl.runtime.session import Session
from graphdsl.testing import all_sizes, strategies
from graphdsl.testing.arrays import disagreement
from graphdsl.testing.case import Case
from graphdsl.testing.finite_differences import NOT_THE_SLOPE, check_gradients

_Backend = Literal["jax", "numpy"]


def check_op(op_class: type[Op], max_examples: int | None = None) -> None:
    """Tests an op class's type rules, reference, lowering and gradient against each other.

    The cases come from the class's `sample` method. A failure is raised with the smallest case that
    Hypothesis finds for it. `max_examples` cases are compiled with JAX, by default as many as the
    current Hypothesis profile says, and several times as many run on NumPy alone. An op that lowers
    is also exported for all sizes, and compared with a session at some.
    """
    count = max_examples or settings().max_examples
    _hold(strategies.op_cases(op_class), ["numpy"], 3 * count)
    _hold(strategies.op_cases(op_class), ["jax"], count)
    if not op_class.schema.regions:  # a region is made for its operands, so those cannot vary
        _hold(strategies.near_cases(op_class), ["numpy"], 4 * count)
        _hold(strategies.retyped_cases(op_class), ["numpy", "jax"], count // 4 + 1)
    if op_class in RULES or op_class.defines("expand"):
        all_sizes.hold(strategies.op_cases(op_class), count)
    has_gradient = op_class.defines("vjp") or op_class.defines("expand") or op_class.schema.regions
    if has_gradient and op_class.OP_NAME not in NOT_THE_SLOPE:
        _hold(strategies.op_cases(op_class, smooth=True), None, count)


def _hold(cases: st.SearchStrategy[Case], backends: list[_Backend] | None, count: int) -> None:
    """Checks the cases on the backends, or, with none, their gradients."""

    @settings(
        max_examples=count,
        deadline=None,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    @given(cases)
    def holds(case: Case) -> None:
        check_gradients(case) if backends is None else _check(case, backends)

    holds()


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
    try:
        validate(case.graph)
    except ValidationError as error:
        raise AssertionError(
            f"not complete: NumPy accepts this, but the rules say {error}"
        ) from None
    _check_types(case, case.expected)
    _check_requirements(case)
    for backend in backends:
        with Session(case.graph, backend, precision="highest", optimize=False) as session:
            results = session.run(case.fetches, case.feeds)
        for x, result in zip(case.fetches, results, strict=True):
            actual = np.array(result, object) if isinstance(result, bytes) else result
            difference = disagreement(actual, case.expected[x])
            assert not difference, f"wrong result: on {backend}, {x.name} has {difference}"


def _check_types(case: Case, expected: dict[Output, Array]) -> None:
    sizes = dict(case.dims)
    for x, value in expected.items():
        actual = f"{value.dtype}{list(value.shape)}"
        unsound = f"not sound: the rule gives {x.name} the type {x.type}, but NumPy gives {actual}"
        assert value.dtype == x.dtype.dtype and x.rank in (None, value.ndim), unsound
        undeclared = any(each.rank is None for each in x.op.inputs or [x])
        if undeclared or _is_sized_by_data(x.op.signature):
            for size, length in zip(x.shape if x.rank else (), value.shape, strict=False):
                for name in symbols_in(size):
                    sizes.setdefault(name, length)
        else:
            known = x.rank is not None and declared_symbols([x]) <= sizes.keys()
            assert known, f"not precise: {x.name} is {x.type}, though data decides nothing"
        assert x.rank is None or x.shape.evaluate(sizes) == value.shape, unsound
        for symbol in solver.limited_symbols(map(to_poly, x.shape if x.rank else ())):
            for clause in solver.limit_clauses(symbol):
                is_decided = solver.symbols_of((clause,)) <= sizes.keys()
                holds = not is_decided or solver.satisfies(sizes, (clause,))
                assert holds, f"{unsound}, though its bounds say {clause_text(clause)}"


def _check_requirements(case: Case) -> None:
    sizes = Bindings(case.dims)
    for operation in case.graph.operations:
        for need in operation.signature.requirements:
            strict = (
                f"not complete: NumPy accepts this, but {operation.name} requires {need.condition}"
            )
            assert not sizes.rules_out(need.condition), strict


def _is_sized_by_data(signature: Signature) -> bool:
    inner = signature.body.operations if signature.body else ()
    own = signature.spec.op_class.SIZED_BY_DATA
    return own or any(_is_sized_by_data(operation.signature) for operation in inner)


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
