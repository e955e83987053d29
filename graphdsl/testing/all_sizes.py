"""The property that one exported module gives a session's values at every size."""

from collections.abc import Mapping, Sequence

import numpy as np
from hypothesis import HealthCheck, given, settings, strategies as st

from graphdsl.errors import InvalidArgumentError, UnimplementedError
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.types.dtypes import Array
from graphdsl.lower.export import Standalone
from graphdsl.lower.registry import is_beyond_stablehlo
from graphdsl.passes.expansion import body_of
from graphdsl.runtime.export import to_stablehlo
from graphdsl.runtime.session import Session
from graphdsl.testing.arrays import disagreement
from graphdsl.testing.case import Case

_OTHER_SIZES = (0, 1, 2, 5)


def hold(cases: st.SearchStrategy[Case], count: int) -> None:
    """Checks the exported module of each case that has a symbolic size."""

    @settings(
        max_examples=count,
        deadline=None,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    @given(cases, st.data())
    def holds(case: Case, data: st.DataObject) -> None:
        if has_open_sizes(case):
            check_all_sizes(case, [data.draw(other_sizes(case))])

    holds()


def has_open_sizes(case: Case) -> bool:
    """Whether the case has a symbolic size, and no known reason why a module cannot have one."""
    if all(x.type.is_static for x in case.feeds):
        return False
    if any(map(_has_only_a_users_rule, case.graph.operations)):
        return False
    try:
        Standalone(list(case.feeds), case.fetches, allows_feeds=False)
    except UnimplementedError:
        return False
    try:
        to_stablehlo(list(case.feeds), case.fetches, status=True)
    except UnimplementedError as error:
        return not is_beyond_stablehlo(error)
    return True


def _has_only_a_users_rule(operation: Operation) -> bool:
    """Whether it is, or expands into, an op whose only lowering is a rule for static sizes."""
    if operation.op_class.is_builtin():
        return False
    body = body_of(operation.signature)
    is_primitive = not operation.op_class.defines("expand")
    return is_primitive or any(map(_has_only_a_users_rule, body.operations if body else ()))


def other_sizes(case: Case) -> st.SearchStrategy[dict[str, int]]:
    """Values for the case's names, of which some differ from those that it was drawn with."""
    return st.fixed_dictionaries(
        {name: st.sampled_from([n, n, n, n, *_OTHER_SIZES]) for name, n in case.dims.items()}
    )


def check_all_sizes(case: Case, choices: Sequence[Mapping[str, int]]) -> None:
    """Asserts that one module, refined for each choice of sizes, does what a session does.

    Where the session raises, the module's status must name a check.
    """
    from graphdsl.runtime.xla import link  # it imports JAX

    text = to_stablehlo(list(case.feeds), case.fetches, status=True)
    for sizes in choices:
        feeds = {x: _resized(value, x.shape.evaluate(sizes)) for x, value in case.feeds.items()}
        *results, status = link.run_refined(text, list(feeds.values()))
        # Resized feeds may be ones on which the backends are free to differ, such as an unsorted
        # vector to search. So the compiled session, which is slower to ask, has the last word.
        for backend in ("numpy", "jax"):
            with Session(case.graph, backend, precision="highest", optimize=False) as session:
                difference = _difference(session, case.fetches, feeds, results, int(status))
            if not difference:
                break
        assert not difference, f"wrong export: at {dict(sizes)}, {difference}"


def _resized(value: Array, shape: Sequence[int | None]) -> Array:
    return np.resize(value, [max(size or 0, 0) for size in shape])


def _difference(
    session: Session,
    fetches: list[Output],
    feeds: dict[Output, Array],
    results: Sequence[Array],
    status: int,
) -> str:
    try:
        expected = session.run(fetches, feeds)
    except InvalidArgumentError as error:
        return "" if status else f"no check fails, but a session says {error}"
    if status:
        return f"check {status} fails, but a session runs"
    found = zip(fetches, map(disagreement, results, expected), strict=True)
    return "; ".join(f"{x.name} has {difference}" for x, difference in found if difference)
