"""Compares two graphs on given feeds."""

import contextlib
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from graphdsl.errors import GraphError, NotFoundError
from graphdsl.ir.check.validation import prune
from graphdsl.ir.graph import Graph, as_graph
from graphdsl.ir.locations import misuse
from graphdsl.ir.lookup import distinct_tensors, fetch_of, fetches_of
from graphdsl.ir.nodes import Operation, Output, label
from graphdsl.ir.opdef.builtin import Const, Placeholder
from graphdsl.ir.traversal import sinks
from graphdsl.ir.types import conversion
from graphdsl.ir.types.dtypes import Array
from graphdsl.ir.types.sizes.bindings import Bindings
from graphdsl.passes.extraction import part_of
from graphdsl.runtime.feeds import keys_of
from graphdsl.testing import outcomes, scripts, shrinker
from graphdsl.testing.case import Case, named_feeds
from graphdsl.testing.outcomes import Backend, Failure

_TRIES = {"numpy": 200, "jax": 20}  # for each way of shrinking; on JAX, each try compiles


def assert_same_results(
    a: Graph,
    b: Graph,
    feeds: Mapping[Any, Any] | None = None,
    *,
    outputs: Sequence[Any] | None = None,
    approximate: bool = False,
    backend: Backend = "numpy",
    may_fail: bool = False,
) -> None:
    """Asserts that the new graph `b` does what the original `a` does on `feeds`.

    Feeds and `outputs` are tensors of `a` or names, and `b` has them under the same names. The
    outputs are by default the results and the writes of `a`. They must have the same dtypes, shapes
    and values, where all NaNs are equal and 0.0 is not -0.0. With `approximate`, floats have the
    tolerance of their dtype. The variables are compared too, and so is a second run. Both graphs
    get one seed.

    If one graph fails a check or a requirement, the other must too. That compares no results, so it
    is an AssertionError unless `may_fail`. The error for a difference shows the smallest part of
    the graphs, and the simplest feeds, that were found to differ.

    >>> with gd.Graph() as a:
    ...     y = gd.identity(gd.placeholder(gd.float32, ["n"], name="x") + 0.0, name="y")
    >>> with gd.Graph() as b:
    ...     y = gd.identity(gd.placeholder(gd.float32, ["n"], name="x"), name="y")
    >>> gd.testing.assert_same_results(a, b, {"x": [1.0, 2.0]})
    >>> gd.testing.assert_same_results(a, b, {"x": [1.0, -0.0]})
    Traceback (most recent call last):
    AssertionError: the output 'y' is -0.0 at [1] in the new graph, but 0.0 in the original
    ...
    """
    __tracebackhide__ = True
    for graph in (a, b):
        as_graph(graph, "assert_same_results")
    if backend not in _TRIES:
        raise misuse(f'a backend is "numpy" or "jax", not {backend!r}')
    fed = zip(distinct_tensors(a, keys_of(feeds)), (feeds or {}).values(), strict=True)
    arrays = {label(x): _array_for(x, value) for x, value in fed}
    nodes = _ends(a) if outputs is None else fetches_of(a, outputs)
    if not nodes:
        raise misuse("there are no outputs to compare", hint="list some in outputs=")
    names = [x.name if isinstance(x, Operation) else label(x) for x in nodes]
    pair = _Pair(a, b, arrays, list(dict.fromkeys(names)), approximate, backend)
    prune(nodes, list(map(a.output, arrays)))  # a missing feed is not a failure to compare
    if lacking := pair.lacking():
        raise AssertionError(f"the new graph has no {lacking!r}")
    original = pair.observe(a, None)
    errors = [error for error in original.errors if error]
    if not original.is_meaningful:
        raise errors[-1]
    if failure := outcomes.difference(original, pair.observe(b, None), approximate):
        pair, least = _smallest(pair, failure)
        lines = [failure.reason, "", "# The smallest case:", textwrap.indent(least.reason, "# ")]
        lines += [
            scripts.script(pair.a, pair.feeds, pair.outputs),
            scripts.graph_text("new", pair.b),
        ]
        raise AssertionError("\n".join(lines)) from failure.cause
    if original.errors[0] and not may_fail:
        reason = f"both graphs fail, so no results were compared: {outcomes.headline(errors[0])}"
        raise AssertionError(f"{reason}\nhint: if they should, pass may_fail=True") from errors[0]


def _array_for(x: Output, value: Any) -> Array:
    try:
        return conversion.to_array(value, x.dtype)
    except conversion.ConversionError as error:
        reason = f"the feed for {x.type} cannot be {conversion.summary(value)}: {error}"
        raise misuse(reason, x.op.name) from None


def _ends(graph: Graph) -> list[Output | Operation]:
    """The results and the writes. An op that gives no data is there to be run."""
    last = {op for op in sinks(graph) if not op.is_a(Placeholder)}
    ends: list[Output | Operation] = []
    for op in graph.operations:
        if op in last or op.spec.effects == "writes":
            ends += [x for x in op.outputs if x.dtype.referent or not x.dtype.is_opaque]
            ends += [op] * (not op.outputs)
    return ends


def has(graph: Graph, name: str) -> bool:
    try:
        fetch_of(graph, name)
    except NotFoundError:
        return False
    return True


@attrs.frozen(eq=False)
class _Pair:
    a: Graph
    b: Graph
    feeds: dict[str, Array]
    outputs: list[str]
    approximate: bool
    backend: Backend

    def lacking(self) -> str | None:
        """A name that `b` must have and does not. It may have dropped a placeholder."""
        inner = [name for name in self.feeds if not self.a.output(name).op.is_a(Placeholder)]
        return next((name for name in [*self.outputs, *inner] if not has(self.b, name)), None)

    def feeds_of(self, graph: Graph) -> dict[str, Array]:
        return {name: value for name, value in self.feeds.items() if has(graph, name)}

    def observe(self, graph: Graph, timeout: float | None) -> outcomes.Outcome:
        runs, feeds = outcomes.runs_for(self.a, self.b), self.feeds_of(graph)
        return outcomes.observe(graph, feeds, self.outputs, runs, self.backend, timeout)

    def failure(self) -> Failure | None:
        """The same comparison, for feeds on which a loop may not end."""
        timeout = outcomes.LONG_PATIENCE
        original = self.observe(self.a, timeout)
        if not original.is_meaningful:
            return None
        return outcomes.difference(original, self.observe(self.b, timeout), self.approximate)

    def cut_at(self, inputs: Mapping[str, Array]) -> "_Pair":
        """What the outputs need of both graphs, with some more tensors as placeholders."""
        feeds = self.feeds | dict(inputs)
        inner = [name for name in feeds if not self.a.output(name).op.is_a(Placeholder)]
        a, b = (part_of(graph, inner, self.outputs) for graph in (self.a, self.b))
        feeds = {name: value for name, value in feeds.items() if has(a, name) or has(b, name)}
        return attrs.evolve(self, a=a, b=b, feeds=feeds)


def _smallest(pair: _Pair, failure: Failure) -> tuple[_Pair, Failure]:
    """Shrinks both graphs alike. No op is bypassed, since that would itself make them differ."""
    tries = _TRIES[pair.backend]
    for name in pair.outputs[:tries] if len(pair.outputs) > 1 else ():
        one = attrs.evolve(pair, outputs=[name])
        if (found := one.failure()) and found.reason == failure.reason:
            pair = one
            break

    def judge(case: Case) -> Failure | None:
        return attrs.evolve(pair, feeds=named_feeds(case)).failure()

    feeds = {pair.a.output(name): value for name, value in pair.feeds.items()}
    start = Case(pair.a, feeds, [], _dims(feeds), {})
    case, failure = shrinker.shrink(start, failure, judge, shrinker.FEEDS_ONLY, tries)
    pair = attrs.evolve(pair, feeds=named_feeds(case))
    # The values are now left alone, so that each cut tensor holds one that it really takes.
    for inputs in [{}, *({name: value} for name, value in _agreed(pair)[:tries])]:
        with contextlib.suppress(GraphError):
            if all(has(pair.a, name) and has(pair.b, name) for name in inputs):
                part = pair.cut_at(inputs)
                is_whole = all(has(part.a, name) for name in part.feeds)
                if is_whole and (found := part.failure()) and found.reason == failure.reason:
                    pair = part
    return pair, failure


def _dims(feeds: Mapping[Output, Array]) -> dict[str, int]:
    """The values of the named sizes. Feeds that do not fit have none, and keep their shapes."""
    sizes = Bindings({})
    for x, value in feeds.items():
        if x.rank and (x.rank != value.ndim or not all(map(sizes.bind, x.shape, value.shape))):
            return {}
    return sizes.values


def _agreed(pair: _Pair) -> list[tuple[str, Array]]:
    """The inner tensors that have the same name and value in both graphs, the last first."""

    def values(graph: Graph) -> dict[str, Array]:
        ends = [x for x in fetches_of(graph, pair.outputs) if isinstance(x, Output)]
        found = outcomes.tensor_values(graph, pair.feeds_of(graph), ends)
        return {label(x): v for x, v in found.items() if not x.op.is_a(Placeholder, Const)}

    ours, theirs = values(pair.a), values(pair.b)
    shared = [name for name in reversed(ours) if name in theirs and name not in pair.outputs]
    return [
        (name, ours[name]) for name in shared if not outcomes.mismatch(theirs[name], ours[name])
    ]
