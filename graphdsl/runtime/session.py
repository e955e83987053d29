"""Session, which runs a graph."""

import contextlib
import functools
import numbers
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, Protocol, Self, runtime_checkable

import attrs
import numpy as np

from graphdsl._util import trees
from graphdsl.errors import FailedPreconditionError, InvalidArgumentError
from graphdsl.formats import disk
from graphdsl.host.context import Deadline, RunContext, Stopwatch
from graphdsl.host.resources import Resources, Settings
from graphdsl.ir.graph import Graph
from graphdsl.ir.locations import here
from graphdsl.ir.lookup import distinct_tensors, fetch_of, outputs_of
from graphdsl.ir.mesh import Mesh, as_mesh
from graphdsl.ir.nodes import Operation, Output, SupportsOutput
from graphdsl.passes.freezer import frozen
from graphdsl.runtime import checkpoints, forks
from graphdsl.runtime.buckets import Buckets, Option
from graphdsl.runtime.cache import Cache
from graphdsl.runtime.compiler import Compiler
from graphdsl.runtime.executor import Executor
from graphdsl.runtime.feeds import Feeder, keys_of
from graphdsl.runtime.initial_values import snapshot
from graphdsl.runtime.pipeline import Pipeline, Step
from graphdsl.runtime.placement import Placement
from graphdsl.runtime.plan import Plan, PlanPass, make_plan, on_variables_of
from graphdsl.runtime.precision import Precision, resolved
from graphdsl.runtime.variables import Variables
from graphdsl.runtime.xla import multihost

_MOST_PLANS = 512  # a plan that is asked for by names takes two places


@attrs.frozen(eq=False)
class _Prepared:
    plan: Plan
    feeder: Feeder


@runtime_checkable
class _Dataset(Protocol):
    def _iterated(self, session: "Session", feeds: Mapping[Any, Any] | None) -> Iterator[Any]: ...


class Session:
    """Runs parts of a graph, compiling each part when it first runs. It is safe across threads.

    `backend="numpy"` runs each op's reference instead, with no compile, and "auto" does so until
    XLA has compiled on another thread. `platform` and `device`
    choose a JAX device, and `mesh` spreads each run over several. `precision` is that of matrix
    products and convolutions on an accelerator: by default JAX's setting, or else the highest.
    `fast_math` lets XLA rewrite float arithmetic as it does for JAX. `optimize` lists the passes,
    rules and optimisations to apply. True is `gd.DEFAULT_PIPELINE`, and a dict turns off a part.

    Once a size keeps changing, a program that writes nothing is padded to serve a range of sizes.
    `buckets=False` compiles for each shape, and `{"seq": [16, 64]}` pads to those from the start.

    The same `seed` gives the same sequence of random numbers.
    Each queue holds `queue_capacity` items. The dumps in one folder may take `dump_limit`
    bytes, and debug ops that came from a file publish only with `allow_debug_urls`. This host's
    embedding tables may take `embedding_budget` bytes, by default half of its devices' memory.

    >>> with gd.Graph() as graph:
    ...     x = gd.placeholder(gd.float32, ["n"])
    ...     total = gd.sum(x * x)
    >>> with gd.Session(graph) as session:
    ...     session.run({"total": total}, {x: [3, 4]})
    {'total': array(25., dtype=float32)}
    """

    def __init__(
        self,
        graph: Graph,
        backend: Literal["jax", "numpy", "auto"] = "jax",
        platform: str | None = None,
        device: int = 0,
        mesh: Mesh | None = None,
        precision: Precision | None = None,
        seed: int | None = None,
        optimize: bool | Mapping[str, bool] | Sequence[Step] = True,
        *,
        buckets: Option = None,
        fast_math: bool = False,
        queue_capacity: int = 64,
        dump_limit: int = 10 * 2**30,
        allow_debug_urls: bool = False,
        embedding_budget: int | None = None,
    ) -> None:
        if not isinstance(graph, Graph):
            raise InvalidArgumentError(here(f"a session runs a Graph, not {graph!r}"))
        settings = Settings(device, queue_capacity, dump_limit, allow_debug_urls, embedding_budget)
        self.graph, self.mesh = graph, as_mesh(mesh)
        self._pipeline = Pipeline.chosen(optimize)
        chosen = resolved(precision), fast_math, self._pipeline.optimisations
        self._placement = placement = Placement(backend, platform, device, mesh, *chosen)
        compiler = Compiler(placement, Buckets(buckets, graph))
        self._executor = Executor(placement, Variables(placement.seed(seed)), compiler)
        self._resources = Resources(graph, settings, self._executor)
        self._is_closed = self._resources.closed.is_set
        self._plans: Cache[_Prepared] = Cache(_MOST_PLANS)
        self._passes: tuple[PlanPass, ...] = ()
        self._passes_lock = threading.Lock()
        self._is_forked = forks.watch(self._resources, backend != "numpy")
        # Runs without a timeout share this context, to which nothing writes.
        self._untimed = RunContext(Deadline(self._is_closed), self._resources)
        self._spans_processes = placement.shared_grid is not None

    @property
    def platform(self) -> str:
        """Where it computes: "cpu", "gpu" or "tpu"."""
        return self._placement.platform

    @property
    def pipeline(self) -> tuple[Step, ...]:
        """The steps that `optimize` chose. Another session can be given more of them, or fewer."""
        return self._pipeline.steps

    def __repr__(self) -> str:
        return f"<Session on {self._placement}>"

    def run(
        self, fetches: Any, feeds: Mapping[Any, Any] | None = None, timeout: float | None = None
    ) -> Any:
        """Computes `fetches`, and returns NumPy arrays in the same lists, tuples and dicts.

        A fetch is an output, an operation or a name. An operation gives None. `feeds` maps tensors
        or their names to values. Any tensor can be fed, and only the ops between the feeds and the
        fetches run. After `timeout` seconds it raises DeadlineExceededError.
        """
        if self._spans_processes:
            with self._in_step(timeout) as run:
                return self._run(fetches, feeds, run)
        is_plain = timeout is None and not self._is_closed()
        return self._run(fetches, feeds, self._untimed if is_plain else self._context(timeout))

    def _run(self, fetches: Any, feeds: Mapping[Any, Any] | None, run: RunContext) -> Any:
        flat = (fetches,) if type(fetches) is Output else tuple(trees.flatten(fetches))
        prepared = self._prepared(flat, keys_of(feeds), self._passes)
        plan = prepared.plan
        given = prepared.feeder.converted(feeds.values() if feeds else ())
        if not plan.host_ops:
            results = self._delivered(plan, fetches, given, self._executor.run(plan, given, run))
            run.deadline.check()
            return results
        # Nothing may follow, since a timeout or Ctrl-C there would lose the items that were taken.
        return self._executor.run(
            plan, given, run, functools.partial(self._delivered, plan, fetches, given)
        )

    def _delivered(
        self, plan: Plan, fetches: Any, given: Sequence[Any], results: Sequence[Any]
    ) -> Any:
        """The results as the caller's own arrays, in the structure of the fetches."""
        arrays = self._placement.to_host(results)
        for alias in plan.aliases:  # these results are the fed arrays themselves
            is_array = isinstance(arrays[alias.result], np.ndarray)
            is_array &= type(given[alias.feed]) is np.ndarray
            if is_array and all(op.aliases_input() for op in alias.ops):
                arrays[alias.result] = given[alias.feed]
        if type(fetches) is Output:
            return arrays[0]
        each = iter(arrays)
        leaves = (None if isinstance(x, Operation) else next(each) for x in plan.fetches)
        return trees.rebuild(fetches, leaves)

    def iterate(self, dataset: _Dataset, feeds: Mapping[Any, Any] | None = None) -> Iterator[Any]:
        """A Python iterator over a dataset's elements, as NumPy arrays in the dataset's structure.

        `feeds` are those that the dataset needs. The iterator goes on after an error or Ctrl-C, and
        for as long as it is held, its place is in the session's checkpoints.

        >>> with gd.Graph() as graph:
        ...     pairs = gd.data.range(5).batch(2)
        >>> list(gd.Session(graph, "numpy").iterate(pairs))
        [array([0, 1]), array([2, 3]), array([4])]
        """
        if not isinstance(dataset, _Dataset):
            raise InvalidArgumentError(here(f"a session iterates a dataset, not {dataset!r:.60}"))
        return dataset._iterated(self, feeds)

    def compile(
        self, inputs: Sequence[SupportsOutput | str], outputs: Sequence[SupportsOutput | str]
    ) -> Callable[..., tuple[Any, ...]]:
        """A function from an array for each input to a tuple of device arrays: the fast path.

        The function compiles when it first sees some shapes, as `run` does. It may return before
        the device has finished, and its results can be passed to it again without a copy.
        """
        self._context(None)
        fetches = tuple(outputs_of(self.graph, outputs))
        feeds = tuple(distinct_tensors(self.graph, inputs))
        plain, executor = self._prepared(fetches, feeds, ()), self._executor
        run = attrs.evolve(self._untimed, is_asynchronous=True)

        def compiled(*arrays: Any) -> tuple[Any, ...]:
            if len(arrays) != len(feeds):
                names = ", ".join(x.name for x in feeds)
                reason = f"the function takes {len(feeds)} arrays ({names}), not {len(arrays)}"
                raise InvalidArgumentError(here(reason))
            if self._is_closed():
                raise self._closed_error()
            prepared = self._prepared(fetches, feeds, self._passes) if self._passes else plain
            segment = prepared.plan.only_segment
            is_on_device = segment is not None and segment.device is not None
            is_on_device &= not self._placement.is_auto
            deliver = tuple if is_on_device else self._placement.to_device
            given = prepared.feeder.converted(arrays)
            return executor.run(prepared.plan, given, run, deliver)  # type: ignore[no-any-return]

        return multihost.together(run.deadline)(compiled) if self._spans_processes else compiled

    def save(self, path: disk.PathLike) -> None:
        """Writes the variables, tables, random state and iterators' places as a safetensors file.

        The file is written whole or not at all. `restore` reads it.
        """
        with self._call(None) as run:
            checkpoints.save(self._executor, disk.as_path(path), run)

    def restore(
        self, path: disk.PathLike, *, partial: bool = False, ignore: str | Sequence[str] = ()
    ) -> checkpoints.Restored:
        """Reads what `save` wrote. A file that does not fit raises LoadError, and changes nothing.

        The file must hold every variable of the graph, or with `partial` at least one. The result
        has the names that were `restored`, that are `missing` from the file, and that are `unused`.
        Those reach any variable, table or iterator that is made later under the same name.
        `ignore` has patterns of names to leave alone, such as "iterator:*".
        """
        patterns = trees.flatten(ignore)
        if not all(isinstance(each, str) for each in patterns):
            raise InvalidArgumentError(here(f"ignore has patterns of names, not {ignore!r:.60}"))
        with self._call(None) as run:
            return checkpoints.restore(self._executor, disk.as_path(path), partial, patterns, run)

    def freeze(self, outputs: Sequence[SupportsOutput | str]) -> Graph:
        """A new graph of what `outputs` need, with variables and tables as constants."""
        with self._call(None) as run:
            tensors = outputs_of(self.graph, outputs)
            return frozen(
                self.graph, tensors, lambda ops: snapshot(self._executor, ops, run)[0], run
            )

    def close(self) -> None:
        """Frees the programs and variables, and ends runs in progress with CancelledError."""
        self._resources.closed.set()
        self._plans.close()
        self._executor.close()
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _closed_error(self) -> FailedPreconditionError:
        if self._is_forked():
            return forks.refusal()
        return FailedPreconditionError(here("the session is closed"))

    def _context(self, timeout: float | None) -> RunContext:
        if self._is_closed():
            raise self._closed_error()
        if timeout is not None and not (isinstance(timeout, numbers.Real) and timeout >= 0):
            raise InvalidArgumentError(here(f"a timeout is a number of seconds, not {timeout!r}"))
        return RunContext(Deadline(self._is_closed, timeout), self._resources)

    def _call(self, timeout: float | None) -> contextlib.AbstractContextManager[RunContext]:
        """The block around one call of a public method, which gives the call's context."""
        if self._spans_processes:
            return self._in_step(timeout)
        return contextlib.nullcontext(self._context(timeout))

    @contextlib.contextmanager
    def _in_step(self, timeout: float | None) -> Iterator[RunContext]:
        with multihost.together(self._untimed.deadline):
            run = self._context(timeout)
            multihost.deadline.set(run.deadline)
            yield run

    def _prepared(
        self,
        fetches: tuple[Any, ...],
        fed: tuple[Any, ...],
        passes: tuple[PlanPass, ...],
        is_as_built: bool = True,
    ) -> _Prepared:
        """The plan for some fetches and the keys of some feeds, as the user wrote them.

        `is_as_built` says that the passes know the ops as they were built, as a watch does, and so
        must get no edited copy. Each kind of pass always comes with the same answer.
        """
        try:
            return self._plans.entry(fetches, fed, passes)["plan"]
        except (KeyError, TypeError):
            pass
        nodes = tuple(fetch_of(self.graph, item) for item in fetches)
        feeds = tuple(distinct_tensors(self.graph, fed))
        if variable := next((x.op for x in feeds if x.dtype.referent), None):
            hint = "assign to it, or feed one of its reads"
            raise InvalidArgumentError(here("a variable cannot be fed", variable.name, hint))

        def planned() -> _Prepared:
            plan = make_plan(feeds, nodes, self._placement, passes)
            is_edited = bool(self._pipeline.passes and nodes) and not (passes and is_as_built)
            feeder = Feeder(plan, self._placement, is_edited)
            if is_edited:
                edited = self._pipeline.applied(self.graph, feeds, nodes)
                plan = on_variables_of(self.graph, make_plan(*edited, self._placement, passes))
            return _Prepared(plan, feeder)

        # However they are spelled, the same tensors share a plan, and so its programs.
        found = self._plans.make((nodes, feeds, passes), "plan", planned)
        return self._plans.make((fetches, fed, passes), "plan", lambda: found)


@contextlib.contextmanager
def with_pass(session: Session, plan_pass: PlanPass) -> Iterator[None]:
    """Every run that starts in this block, on any thread, is planned with the pass."""
    with session._passes_lock:
        session._passes += (plan_pass,)
    try:
        yield
    finally:
        with session._passes_lock:
            left = list(session._passes)
            left.remove(plan_pass)
            session._passes = tuple(left)


def context_of(session: Session) -> RunContext:
    """The context of a call with no timeout, for a feature that has calls of its own."""
    return session._context(None)


@attrs.frozen
class Rehearsal:
    """Runs a plan on copies of the variables. It takes no items, and sends none."""

    plan: Plan
    feeds: Sequence[Any]
    _executor: Executor
    _context: RunContext

    def run(self, stopwatch: Stopwatch | None = None) -> Sequence[Any]:
        """Returns an array for each of the plan's results, which may not be ready yet."""
        context = attrs.evolve(self._context, stopwatch=stopwatch)
        return self._executor.run(self.plan, self.feeds, context)  # type: ignore[no-any-return]


@contextlib.contextmanager
def rehearsal(
    session: Session,
    fetches: Any,
    feeds: Any,
    passes: tuple[PlanPass, ...],
    timeout: float | None,
    is_as_built: bool = False,
) -> Iterator[Rehearsal]:
    """Gives dry runs, with only these passes, which leave the session as it was.

    The first has the random numbers of the next real run. `is_as_built` leaves out the passes of
    the session's pipeline.
    """
    if not isinstance(session, Session):
        raise InvalidArgumentError(here(f"a Session is needed here, not {session!r:.60}"))
    with session._call(timeout) as run:
        flat = tuple(trees.flatten(fetches))
        prepared = session._prepared(flat, keys_of(feeds), passes, is_as_built)
        given = prepared.feeder.converted(feeds.values() if feeds else ())
        executor = session._executor
        values, draws = snapshot(executor, prepared.plan.variables, run)
        copies = Variables(executor.variables.seed, draws)
        for variable, value in values.items():
            copies.cells[variable].value = value
        with contextlib.closing(copies):  # a program that is compiled now may outlive the run
            own, dry = attrs.evolve(executor, variables=copies), attrs.evolve(run, is_dry=True)
            yield Rehearsal(prepared.plan, given, own, dry)
