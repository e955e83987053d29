"""Session, which runs a graph."""

import contextlib
import functools
import numbers
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, Self, TypeAlias

from graphdsl._util import trees
from graphdsl.errors import FailedPreconditionError, InvalidArgumentError
from graphdsl.formats import disk
from graphdsl.host.context import Cancellation
from graphdsl.host.resources import HostRun, Resources
from graphdsl.ir.graph import Graph
from graphdsl.ir.locations import here
from graphdsl.ir.lookup import distinct_inputs, fetch_of, outputs_of
from graphdsl.ir.mesh import Mesh, as_mesh
from graphdsl.ir.nodes import Operation, Output, SupportsOutput
from graphdsl.ir.regions import Region
from graphdsl.ir.types.sizes.bindings import Bindings
from graphdsl.passes.freezer import frozen
from graphdsl.random.keys import digest
from graphdsl.runtime import checkpoints
from graphdsl.runtime.backend import Program
from graphdsl.runtime.cache import Cache
from graphdsl.runtime.feeds import Feeder, keys_of
from graphdsl.runtime.forwarding import forwarded
from graphdsl.runtime.hosted import new_publisher
from graphdsl.runtime.machine import SessionMachine
from graphdsl.runtime.optimisations import Optimisations
from graphdsl.runtime.placement import Placement
from graphdsl.runtime.plan import Plan, Programs
from graphdsl.runtime.precision import Precision, resolved
from graphdsl.runtime.variables import State
from graphdsl.runtime.xla import multihost
from graphdsl.taps.probes import Watch, Watches

_MOST_PLANS = 256
_MOST_PROGRAMS = 256


_Prepared: TypeAlias = tuple[Plan, Callable[[Iterable[Any]], list[Any]], Program]
"""A plan, what converts its feeds, and the program of those."""


class Session:
    """Runs parts of a graph, compiling each part once for each shape. It is safe across threads.

    `backend="numpy"` runs each op's reference instead, with no compile. `platform` and `device`
    choose a JAX device, and `mesh` spreads each run over several. `precision` is that of matrix
    products and convolutions on an accelerator: by default JAX's setting, or else the highest.
    `fast_math` lets XLA rewrite float arithmetic as it does for JAX.

    The same `seed` gives the same sequence of random numbers.
    Each queue holds `queue_capacity` items. The dumps in one folder may take `dump_limit`
    bytes, and debug ops that came from a file publish only with `allow_debug_urls`. This host's
    embedding tables may take `embedding_budget` bytes, by default half of its devices' memory.
    """

    def __init__(
        self,
        graph: Graph,
        backend: Literal["jax", "numpy"] = "jax",
        platform: str | None = None,
        device: int = 0,
        mesh: Mesh | None = None,
        precision: Precision | None = None,
        seed: int | None = None,
        optimize: bool | Mapping[str, bool] = True,
        *,
        fast_math: bool = False,
        queue_capacity: int = 64,
        dump_limit: int = 10 * 2**30,
        allow_debug_urls: bool = False,
        embedding_budget: int | None = None,
    ) -> None:
        if not isinstance(graph, Graph):
            raise InvalidArgumentError(here(f"a session runs a Graph, not {graph!r}"))
        _check_options(queue_capacity, dump_limit, embedding_budget)
        _check_flags(fast_math=fast_math, allow_debug_urls=allow_debug_urls)
        self.graph, self.mesh = graph, as_mesh(mesh)
        self._plans: Cache[_Prepared] = Cache(_MOST_PLANS)
        self._programs: Programs = Cache(_MOST_PROGRAMS)
        programs = self._programs

        def driven(
            placement: Placement, region: Region, sizes: Bindings, watches: Watches
        ) -> Program:
            """A region that the host drives. It is planned when first called, if it ever is.

            It does not refer to the session, which a dataset's thread must not keep alive.
            """
            planned = functools.cache(
                lambda: Plan(region.parameters, region.ends, placement, programs, watches, sizes)
            )
            return lambda values, cancellation: planned().execute(values, cancellation)

        self._placement = placement = Placement(
            backend,
            platform,
            device,
            mesh,
            resolved(precision),
            fast_math,
            Optimisations.chosen(optimize),
            driven,
        )
        self._closed = threading.Event()
        self._watches: Watches = ()
        self._watches_lock: threading.Lock = threading.Lock()
        name = f"/job:localhost/replica:0/task:0/device:{placement.platform.upper()}:{device}"
        self._resources = resources = Resources(
            device,
            functools.partial(self._placement.devices, graph, device),
            queue_capacity,
            lambda: self._state.new_seed(),
            lambda purpose: digest(f"{self._state.seed} {purpose}"),
            SessionMachine(placement, programs, lambda: self._state, embedding_budget),
            self._closed.is_set,
            functools.partial(new_publisher, graph, name, dump_limit, allow_debug_urls),
        )
        self._state: State = State(
            placement.seed(seed),
            lambda outputs: Plan((), outputs, self._placement, self._programs),
            resources,
        )
        self._until_closed: Cancellation = Cancellation(self._closed.is_set)
        self._is_shared: bool = placement.shared_grid is not None
        for method in ("run", "save", "restore", "freeze") if self._is_shared else ():
            setattr(self, method, multihost.together(getattr(self, method)))

    @property
    def platform(self) -> str:
        """Where it computes: "cpu", "gpu" or "tpu"."""
        return self._placement.platform

    def __repr__(self) -> str:
        return f"<Session on {self._placement}>"

    def run(
        self, fetches: Any, feeds: Mapping[Any, Any] | None = None, timeout: float | None = None
    ) -> Any:
        """Computes `fetches`, and gives NumPy arrays in the same lists, tuples and dicts.

        A fetch is an output, an operation or a name. Any tensor can be fed, and only the ops
        between the feeds and the fetches run.
        """
        cancellation = self._start(timeout)
        single, watches = type(fetches) is Output, self._watches
        flat = (fetches,) if single else tuple(trees.flatten(fetches))
        try:
            fed = () if feeds is None else tuple(feeds.keys())
            found = self._plans.get((flat, fed, watches))
        except (AttributeError, TypeError):
            found, fed = None, keys_of(feeds)
        plan, converted, execute = found or self._plan(flat, fed, watches)
        given = converted(feeds.values() if feeds else ())
        computed = execute(given, cancellation)
        arrays = self._placement.to_host(
            forwarded(plan.copies, given, computed) if plan.copies else computed
        )
        if not plan.hosted:  # or it would throw away an item that has been taken
            cancellation.check()
        if single:
            return arrays[0]
        each = iter(arrays)
        results = (None if isinstance(x, Operation) else next(each) for x in plan.fetches)
        return trees.rebuild(fetches, results)

    def compile(
        self, inputs: Sequence[SupportsOutput | str], outputs: Sequence[SupportsOutput | str]
    ) -> Callable[..., tuple[Any, ...]]:
        """A function from an array for each input to a tuple of device arrays: the fast path."""
        self._start(None)
        fetches = tuple(outputs_of(self.graph, outputs))
        feeds = tuple(distinct_inputs(self.graph, inputs))
        unwatched, host = self._plan(fetches, feeds, ()), self._placement.host

        def compiled(*arrays: Any) -> tuple[Any, ...]:
            if len(arrays) != len(feeds):
                names = ", ".join(x.name for x in feeds)
                reason = f"the function takes {len(feeds)} arrays ({names}), not {len(arrays)}"
                raise InvalidArgumentError(here(reason))
            cancellation, watches = self._start(None), self._watches
            plan, converted, execute = self._plan(fetches, feeds, watches) if watches else unwatched
            results = execute(converted(arrays), cancellation)
            on_device = plan.backend is not None and plan.backend is not host
            return tuple(results) if on_device else self._placement.to_device(results)

        return multihost.together(compiled) if self._is_shared else compiled

    def save(self, path: disk.PathLike) -> None:
        """Writes the variables, the embedding tables and the random state as a safetensors file."""
        checkpoints.save(self._state, self.graph, disk.as_path(path), self._host_run())

    def restore(self, path: disk.PathLike, *, partial: bool = False) -> None:
        """Reads what `save` wrote. If the file does not fit, nothing changes.

        It must hold every variable of the graph, unless `partial`, and may hold others.
        """
        file = disk.as_path(path)
        checkpoints.restore(self._state, self.graph, file, partial, self._host_run())

    def freeze(self, outputs: Sequence[SupportsOutput | str]) -> Graph:
        """A new graph of what `outputs` need, with the variables' present values as constants."""
        cancellation = self._start(None)
        return frozen(
            self.graph,
            outputs_of(self.graph, outputs),
            lambda variables: self._state.values(variables, cancellation)[0],
        )

    def close(self) -> None:
        """Frees the programs and variables, and ends runs in progress with CancelledError."""
        self._closed.set()
        self._plans.close()
        self._programs.close()
        self._state.close()
        self._placement.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _start(self, timeout: float | None) -> Cancellation:
        if self._closed.is_set():
            raise FailedPreconditionError(here("the session is closed"))
        limits = self._until_closed
        if timeout is not None:
            if not isinstance(timeout, numbers.Real) or not timeout >= 0:
                raise InvalidArgumentError(
                    here(f"a timeout is a number of seconds, not {timeout!r}")
                )
            limits = limits.with_timeout(timeout)
        if self._is_shared:
            multihost.limits.set(limits)
        return limits

    def _host_run(self) -> HostRun:
        return HostRun(self._start(None), self._resources)

    def _plan(
        self,
        fetches: tuple[Any, ...],
        fed: tuple[Any, ...],
        watches: Watches,
        is_trial: bool = False,
    ) -> _Prepared:
        nodes = tuple(fetch_of(self.graph, item) for item in fetches)
        feeds = tuple(distinct_inputs(self.graph, fed))
        if variable := next((x.op for x in feeds if x.dtype.referent), None):
            hint = "assign to it, or feed one of its reads"
            raise InvalidArgumentError(here("a variable cannot be fed", variable.name, hint))

        def planned() -> _Prepared:
            plan = Plan(feeds, nodes, self._placement, self._programs, watches)
            program = self._state.trying(plan) if is_trial else self._state.supplying(plan)
            return plan, Feeder(plan, self._placement).converted, program

        # However they are spelled, the same tensors share a plan, and so its programs.
        found = self._plans.make((nodes, feeds, watches), planned)
        return self._plans.make((fetches, fed, watches), lambda: found)


def _check_options(queue_capacity: int, dump_limit: int, embedding_budget: int | None) -> None:
    if type(queue_capacity) is not int or queue_capacity < 1:
        raise InvalidArgumentError(here(f"a queue holds 1 item or more, not {queue_capacity!r}"))
    for option, size in (
        ("dump_limit", dump_limit),
        ("embedding_budget", embedding_budget or 0),
    ):
        if not isinstance(size, numbers.Real) or not size >= 0:
            raise InvalidArgumentError(here(f"{option} is a number of bytes, not {size!r}"))


def _check_flags(**flags: bool) -> None:
    for option, flag in flags.items():
        if not isinstance(flag, bool):
            raise InvalidArgumentError(here(f"{option} is a bool, not {flag!r}"))


@contextlib.contextmanager
def watching(session: Session, watch: Watch) -> Iterator[None]:
    """Every run that starts in this block, on any thread, has the watch's probes."""
    with session._watches_lock:
        session._watches += (watch,)
    try:
        yield
    finally:
        with session._watches_lock:
            left = list(session._watches)
            left.remove(watch)
            session._watches = tuple(left)


def trial(
    session: Session, fetches: Any, feeds: Any, watch: Watch, timeout: float | None
) -> Sequence[Output]:
    """A run with only this watch, which leaves the session as it was. It gives what it fetched."""
    cancellation = session._start(timeout)
    flat = tuple(trees.flatten(fetches))
    plan, converted, execute = session._plan(flat, keys_of(feeds), (watch,), is_trial=True)

    def attempt() -> None:
        execute(converted(feeds.values() if feeds else ()), cancellation)

    (multihost.together(attempt) if session._is_shared else attempt)()
    return plan.outputs
