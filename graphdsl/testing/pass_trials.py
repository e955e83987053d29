"""Runs a pass on cases, and reports the smallest on which it goes wrong."""

import copy
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

import attrs
import hypothesis
from hypothesis import HealthCheck, Phase, given, settings, strategies as st

from graphdsl.errors import ValidationError
from graphdsl.ir.graph import Graph, validate
from graphdsl.ir.nodes import Output, label
from graphdsl.ir.opdef.builtin import Placeholder
from graphdsl.ir.text.printer import Writer
from graphdsl.ir.types import conversion
from graphdsl.ir.types.dtypes import Array
from graphdsl.passes.transformation import transform
from graphdsl.testing import feeds, outcomes, rounding, scripts, shrinker
from graphdsl.testing.case import Case, named_feeds, output_names
from graphdsl.testing.outcomes import Failure
from graphdsl.testing.same_results import has

Pass: TypeAlias = Callable[[Graph, list[Output]], Graph]


@attrs.define
class Tally:
    """How many cases were drawn, how many the pass changed, and how many of those gave results."""

    drawn: int = 0
    changed: int = 0
    compared: int = 0


class _FoundError(Exception):
    """Stops Hypothesis at the first failure."""


def hold(
    cases: st.SearchStrategy[Case] | Iterable[Case],
    function: Pass,
    *,
    approximate: bool = False,
    max_examples: int,
    heading: str = "",
    seen: Callable[[Case, Graph], None] | None = None,
    seed: int | None = None,
) -> Tally:
    """Asserts that a pass keeps the meaning of each drawn case.

    The pass gets a copy of the case's graph. `seen` is called with each drawn case and the valid
    graph that the pass made of it, and not while a failure shrinks. Without a `seed`, the current
    Hypothesis profile decides whether the cases are the same each time.
    """
    __tracebackhide__ = True
    tally, found = Tally(), list[tuple[Case, Failure]]()

    def attempt(case: Case) -> tuple[Case, Failure] | None:
        tally.drawn += 1
        after = _applied(function, case)
        if isinstance(after, Failure):
            return case, after
        if seen:
            seen(case, after)
        pruned = transform(case.graph, lambda op, inputs: None, case.fetches)
        if _text(after) in (_text(case.graph), _text(pruned)):
            return None
        tally.changed += 1
        gave_results = False
        for variant in feeds.variants(case, approximate):
            if isinstance(verdict := _compared(variant, after, approximate), Failure):
                return variant, verdict
            gave_results |= verdict
        tally.compared += gave_results
        return None

    def search(case: Case) -> None:
        if not found and (failed := attempt(case)):
            found.append(failed)
        if found:
            raise _FoundError

    try:
        _for_each(cases, search, max_examples, seed)
    except _FoundError:
        pass
    else:
        return tally
    case, failure = found[0]
    tries = 5 if failure.kind == "endless" else shrinker.MOST_TRIES  # each takes a whole timeout
    judge = functools.partial(failure_of, function, approximate=approximate)
    case, failure = shrinker.shrink(case, failure, judge, tries=tries)
    lines = [heading + failure.reason, "", "# The smallest case:", repr(case)]
    if failure.after:
        lines += ["# The graph after the pass:", scripts.graph_text("new", failure.after)]
    raise AssertionError("\n".join(lines)) from failure.cause


def _for_each(
    cases: st.SearchStrategy[Case] | Iterable[Case],
    call: Callable[[Case], None],
    count: int,
    seed: int | None,
) -> None:
    if not isinstance(cases, st.SearchStrategy):
        for case in itertools.islice(cases, count):
            call(case)
        return
    search = settings(
        max_examples=count,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )(given(cases)(call))
    (search if seed is None else hypothesis.seed(seed)(search))()


def failure_of(function: Pass, case: Case, approximate: bool = False) -> Failure | None:
    """How a pass goes wrong on one case, with the case's own feeds."""
    after = _applied(function, case)
    verdict = after if isinstance(after, Failure) else _compared(case, after, approximate)
    return verdict if isinstance(verdict, Failure) else None


class _DigestWriter(Writer):
    def array(self, array: Array) -> str:
        return conversion.fingerprint(array)


def _text(graph: Graph) -> str:
    """Text that any change to a graph changes, even if the graph cannot be saved."""
    return _DigestWriter().text(graph)


def _applied(function: Pass, case: Case) -> Graph | Failure:
    """The graph that the pass gives, unless that is wrong whatever is fed."""
    graph = copy.deepcopy(case.graph)  # so that the case can be shown as it was
    before = _text(graph)
    try:
        after = function(graph, [graph.output(x.name) for x in case.fetches])
    except Exception as error:
        kind = type(error).__name__
        return Failure(f"raises {kind}", f"the pass raised {kind}: {error}", cause=error)
    if not isinstance(after, Graph):
        return Failure("no graph", f"the pass must return a Graph, not {after!r:.60}")
    if _text(graph) != before:
        reason = "the pass changed the graph that it was given\nhint: build in a new graph"
        return Failure("input changed", reason, after)
    try:
        validate(after)
    except ValidationError as error:
        reason = f"the new graph is not valid: {outcomes.headline(error)}"
        return Failure("invalid", reason, after, error)
    reason = _interface_change(case.graph.parameters, case.fetches, after)
    return Failure("interface", reason, after) if reason else after


def _interface_change(inputs: Sequence[Output], outputs: Sequence[Output], after: Graph) -> str:
    for what, tensors in (("output", outputs), ("placeholder", inputs)):
        for x in tensors:
            subject = f"the {what} {label(x)!r}"
            if not has(after, x.name):
                return f"the new graph lacks {subject}"
            new = after.output(x.name)
            if what == "placeholder" and not new.op.is_a(Placeholder):
                return f"{subject} is a {new.op.type} in the new graph"
            if new.dtype is not x.dtype or (what == "placeholder" and new.type != x.type):
                return f"{subject} is {new.type} in the new graph, but {x.type} in the original"
    added = {x.name for x in after.parameters} - {x.name for x in inputs}
    return f"the new graph has a further placeholder, {min(added)!r}" if added else ""


def _compared(case: Case, after: Graph, approximate: bool) -> Failure | bool:
    """How the two graphs differ on the case's feeds, or else whether results were compared."""
    fed, names = named_feeds(case), output_names(case)
    runs = outcomes.runs_for(case.graph, after)
    original = outcomes.observe(case.graph, fed, names, runs)
    arrays = [*fed.values(), *original.values.values()]
    if not original.is_meaningful or (approximate and not all(map(rounding.is_finite, arrays))):
        return False
    new = outcomes.observe(after, fed, names, runs, timeout=outcomes.LONG_PATIENCE)
    failure = outcomes.difference(original, new, approximate)
    if failure and approximate:
        if (noise := rounding.noise_of(case.graph, fed, names, original)) is None:
            return False
        failure = outcomes.difference(original, new, approximate, noise)
    return attrs.evolve(failure, after=after) if failure else not original.errors[0]
