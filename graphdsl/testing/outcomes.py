"""All that can be seen of a graph's runs, and the first way in which two graphs differ in that."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, TypeAlias

import attrs
import numpy as np

from graphdsl.errors import (
    DeadlineExceededError,
    GraphError,
    InvalidArgumentError,
    OutOfRangeError,
)
from graphdsl.ir.graph import Graph
from graphdsl.ir.nodes import Output
from graphdsl.ir.traversal import needed
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.conversion import as_parts
from graphdsl.ir.types.dtypes import INEXACT, Array
from graphdsl.runtime.session import Session
from graphdsl.testing.arrays import TOLERANCES, widest
from graphdsl.variables import VariableOp

Backend: TypeAlias = Literal["jax", "numpy"]
Place: TypeAlias = tuple[int, Literal["output", "variable"], str]
"""A value that can be seen: the number of the run, what has the value, and its name."""

SEED = 0
PATIENCE = 2.0  # seconds for a run of a small graph, after which its case is passed over
LONG_PATIENCE = 10.0  # after which a new graph is blamed, since the original finished


@attrs.frozen(eq=False)
class Failure:
    """How a case fails. A shrinker keeps the `kind`."""

    kind: str
    reason: str
    after: Graph | None = None
    """The graph that a pass gave, if it gave one."""
    cause: BaseException | None = None


@attrs.frozen(eq=False)
class Outcome:
    """What some runs of a graph gave, in one session."""

    errors: list[GraphError | None]
    """What each run raised."""
    values: dict[Place, Array]
    initial: dict[str, Array]
    """The variables before the first run."""

    @property
    def is_meaningful(self) -> bool:
        """Whether each run gave results or failed a check, so that another graph must do so too."""
        return all(error is None or _is_refusal(error) for error in self.errors)


def _is_refusal(error: GraphError) -> bool:
    return isinstance(error, InvalidArgumentError | OutOfRangeError)


def session_of(graph: Graph, backend: Backend = "numpy") -> Session:
    return Session(graph, backend, precision="highest", seed=SEED, optimize=False)


def as_array(result: Any) -> Array:
    return np.array(result, object if isinstance(result, bytes) else None)


def runs_for(*graphs: Graph) -> int:
    """Two runs if the second can differ from the first, as it does with state or random draws."""
    return 1 + any(op.spec.effects != "none" for graph in graphs for op in graph.operations)


def observe(
    graph: Graph,
    feeds: Mapping[str, Array],
    outputs: Sequence[str],
    runs: int,
    backend: Backend = "numpy",
    timeout: float | None = PATIENCE,
) -> Outcome:
    names = [op.name for op in graph.operations if op.is_a(VariableOp)]
    with session_of(graph, backend) as session:
        outcome = Outcome([], {}, dict(_variables(session, names)))
        for run in range(runs):
            try:
                results = session.run(list(outputs), feeds, timeout)
            except GraphError as error:
                outcome.errors.append(error)
                if not _is_refusal(error):
                    break
            else:
                outcome.errors.append(None)
                for name, result in zip(outputs, results, strict=True):
                    if result is not None:
                        outcome.values[run, "output", name] = as_array(result)
            for name, value in _variables(session, names):
                outcome.values[run, "variable", name] = value
    return outcome


def _variables(session: Session, names: Sequence[str]) -> Iterator[tuple[str, Array]]:
    for name in names:
        with contextlib.suppress(InvalidArgumentError):  # its initial value fails a check
            yield name, as_array(session.run(name))


def tensor_values(
    graph: Graph, feeds: Mapping[str, Array], outputs: Sequence[Output]
) -> dict[Output, Array]:
    """The value of each tensor behind the outputs, as far as a first run on NumPy gets."""
    operations = needed(outputs, list(map(graph.output, feeds)), initial_values=False)
    tensors = [x for op in operations for x in op.outputs if not x.dtype.is_opaque]
    values = {graph.output(name): value for name, value in feeds.items()}
    # The longest run that succeeds is found by halving, after one try with every tensor.
    good, bad, count = 0, len(tensors) + 1, len(tensors)
    while good < count:
        try:
            with session_of(graph) as session:
                results = session.run(tensors[:count], feeds, PATIENCE)
        except GraphError:
            bad = count
        else:
            values.update(zip(tensors, map(as_array, results), strict=False))
            good = count
        count = (good + bad) // 2
    return values


def difference(
    first: Outcome,
    second: Outcome,
    approximate: bool,
    noise: Mapping[Place, Array] | None = None,
) -> Failure | None:
    """The first way in which the second graph does not do what the first does.

    `noise` is how far rounding alone moves the first graph's floats.
    """
    for run, (ours, theirs) in enumerate(zip(first.errors, second.errors, strict=False)):
        when = "in a second run, " * run
        if isinstance(theirs, DeadlineExceededError):
            return Failure("endless", f"{when}the new graph does not finish, but the original does")
        if theirs and not (ours and _is_refusal(theirs)):
            did = "fails only a check" if ours else "runs"
            reason = f"{when}the original {did}, but the new graph fails: {headline(theirs)}"
            return Failure("new failure", reason, cause=theirs)
        if ours and not theirs:
            reason = f"{when}the new graph runs, but the original fails: {headline(ours)}"
            return Failure("lost failure", reason)
        for place, wanted in first.values.items():
            if place[0] != run:
                continue
            _, what, name = place
            subject = f"{when}the {what} {name!r}"
            if (given := second.values.get(place)) is None:
                if what == "output" or mismatch(first.initial[name], wanted):
                    return Failure("missing", f"{subject} gets a value in the original alone")
            elif found := mismatch(given, wanted, approximate, (noise or {}).get(place, 0.0)):
                ending = "after the run " * (what == "variable")
                return Failure(f"{what} {found.kind}", f"{subject} {ending}{found.reason}")
    return None


def headline(error: GraphError) -> str:
    return error.diagnostics[0].headline if error.diagnostics else str(error)


def mismatch(
    given: Array, wanted: Array, approximate: bool = False, noise: Array | float = 0.0
) -> Failure | None:
    """How an array differs from the original's, in words that follow its name."""
    if (given.dtype, given.shape) != (wanted.dtype, wanted.shape):
        new, old = (f"{dtypes.as_dtype(x.dtype)}{list(x.shape)}" for x in (given, wanted))
        return Failure("type", f"is {new} in the new graph, but {old} in the original")
    dtype, note = dtypes.as_dtype(wanted.dtype), ""
    if dtype not in INEXACT:
        same = np.asarray(given == wanted)
    else:
        with np.errstate(all="ignore"):
            x, y = widest(given), widest(wanted)
            if approximate:
                limit = TOLERANCES[dtype] * (1 + np.abs(y)) + noise
                same = (x == y) | (np.isfinite(y) & (np.abs(x - y) <= limit))
                note = f", where the tolerance is {TOLERANCES[dtype]:g}"
            else:
                x, y = as_parts(x), as_parts(y)
                same = (x == y) & (np.signbit(x) == np.signbit(y))
        same = np.asarray(same | (np.isnan(x) & np.isnan(y)))
        same = same if same.ndim == wanted.ndim else np.asarray(same.all(axis=-1))
    if same.all():
        return None
    at = tuple(np.argwhere(~same)[0].tolist())
    reason = f"is {given[at]!s}{f' at {list(at)}' * bool(at)} in the new graph, "
    reason += f"but {wanted[at]!s} in the original{note}"
    if same.size > 1:
        reason += f" ({np.count_nonzero(~same)} of {same.size} elements differ)"
    return Failure("value", reason)
