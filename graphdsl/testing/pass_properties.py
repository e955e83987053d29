"""The property that every pass must have: the new graph does what the original does."""

from collections.abc import Sequence

from hypothesis import settings

from graphdsl.ir.locations import misuse
from graphdsl.ir.opdef.op import Op
from graphdsl.testing.pass_graphs import pass_cases
from graphdsl.testing.pass_trials import Pass, hold
from graphdsl.testing.strategies import graphs

_LEAST_EXAMPLES = 400  # by default; with fewer, a pattern of two ops is now and then never drawn


def check_pass(
    function: Pass,
    *,
    approximate: bool = False,
    ops: Sequence[type[Op]] | None = None,
    max_examples: int | None = None,
    seed: int | None = None,
) -> None:
    """Asserts that a pass, `function(graph, outputs)`, keeps the meaning of random graphs.

    The pass must leave its graph unchanged, and return a valid one with the same placeholders and
    with the outputs under their names. That graph is held to the original as by
    `assert_same_results`, on NumPy, with several feeds. A failure is raised with the smallest case
    found, as Python to paste into a test. A pass that changes no graph fails too.

    With `approximate`, floats have the tolerance of their dtype, and only finite, well-scaled
    values are fed. A run is passed over if the original's results are not finite, or if rounding
    alone moves them past the tolerance. `ops` lists the op classes to build graphs from.
    `max_examples` is the number of graphs: by default 400, or more if the current Hypothesis
    profile says so. Without a `seed`, that also says whether they are the same each time.

    >>> gd.testing.check_pass(gd.simplify, max_examples=20)
    >>> gd.testing.check_pass(lambda graph, outputs: graph, max_examples=20)
    Traceback (most recent call last):
    AssertionError: the pass changed none of 20 graphs, so nothing was tested
    ...
    """
    __tracebackhide__ = True
    if not callable(function):
        raise misuse(f"a pass is a function(graph, outputs), not {function!r:.60}")
    if ops is not None and not (isinstance(ops, list | tuple) and ops):
        raise misuse(f"ops is a list of one or more op classes, not {ops!r:.60}")
    if max_examples is not None and (type(max_examples) is not int or max_examples < 1):
        raise misuse(f"max_examples is an integer from 1 up, not {max_examples!r:.60}")
    count = max_examples or max(_LEAST_EXAMPLES, settings().max_examples)
    cases, sampled = pass_cases(ops), [op for op in ops or () if op.defines("sample")]
    general = count // 8 if sampled or not ops else 0  # these are slower, and seldom changed
    tallies = [
        hold(strategy, function, approximate=approximate, max_examples=share, seed=seed)
        for strategy, share in ((cases, count - general), (graphs(ops=sampled), general))
        if share
    ]
    if not (changed := sum(tally.changed for tally in tallies)):
        raise AssertionError(
            f"the pass changed none of {sum(tally.drawn for tally in tallies)} graphs, so nothing "
            "was tested\nhint: list the ops that it looks for in ops=, or build a graph that it "
            "changes and use assert_same_results"
        )
    if not any(tally.compared for tally in tallies):
        raise AssertionError(
            f"none of the {changed} graphs that the pass changed gave results that could be "
            "compared\nhint: raise max_examples, or build a graph and use assert_same_results"
        )
