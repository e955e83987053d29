"""`profile`, which times each op of a run."""

from __future__ import annotations

import contextlib
import functools
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from graphdsl.array.callback import PyFunc
from graphdsl.ir.locations import misuse
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.traversal import running
from graphdsl.ir.types.sizes.bindings import Bindings
from graphdsl.passes.flops import Counted, flops_of
from graphdsl.profiling.kernels import kernels_of
from graphdsl.profiling.report import Profile, slowest_first
from graphdsl.runtime.session import Rehearsal, Session, rehearsal
from graphdsl.runtime.transfers import wait_for

if TYPE_CHECKING:
    from graphdsl.runtime.xla.executable import Executable

_SECONDS, _MOST_RUNS = 1.0, 21


class _Lap:
    """The stopwatch of one run. It times the host's ops, and lists the programs for XLA to time."""

    def __init__(self) -> None:
        self.seconds = defaultdict[str, float](float)
        self.programs: list[Executable] = []
        self.sizes = Bindings({})
        self._counted = 0.0  # so that an op's time leaves out that of the regions which it calls

    def on_host(self, operation: Operation, work: Callable[[], Sequence[Any]]) -> Sequence[Any]:
        start, before = time.perf_counter(), self._counted
        results = work()
        own = time.perf_counter() - start - (self._counted - before)
        self.seconds[operation.name] += own
        self._counted += own
        if operation.signature.unnamed:
            self.bind(operation.outputs, results)
        return results

    def on_device(self, executable: Executable, work: Callable[[], Sequence[Any]]) -> Sequence[Any]:
        from graphdsl.runtime.xla import profiler  # it imports JAX

        start = time.perf_counter()
        results = profiler.marked(work)
        self.programs.append(executable)
        self._counted += time.perf_counter() - start
        return results

    def bind(self, tensors: Iterable[Output], arrays: Iterable[Any]) -> None:
        for x, array in zip(tensors, arrays, strict=True):
            for size, actual in zip(x.shape, array.shape, strict=False) if x.rank else ():
                self.sizes.bind(size, actual)


def profile(
    session: Session,
    fetches: Any,
    feeds: Mapping[Any, Any] | None = None,
    *,
    runs: int | None = None,
    timeout: float | None = None,
) -> Profile:
    """Times each op of `session.run(fetches, feeds)`, and leaves the session as it was.

    The result has `.ops` and `.scopes`, which map names to seconds, and their `.total`, and prints
    as a table. Compiled ops are timed by XLA's profiler, and the host's by the clock. Each time is
    the median of `runs` runs, by default as many as fit in a second, up to 21. `timeout` is in
    seconds, for the whole profile.

    >>> with gd.Graph() as graph:
    ...     x = gd.placeholder(gd.float32, ["n", "n"])
    ...     y = gd.sum(x @ x)
    >>> gd.profile(gd.Session(graph), y, {x: np.ones((100, 100))}).flops["MatMul"]
    2000000
    """
    if runs is not None and (type(runs) is not int or runs < 1):
        raise misuse(f"runs is a number from 1 up, not {runs!r}")
    with rehearsal(session, fetches, feeds, (), timeout) as dry:
        dry.run(first := _Lap())  # which compiles
        first.bind(dry.plan.feeds, dry.feeds)
        if any(op.is_a(PyFunc) for op in running(dry.plan.operations)):
            runs = runs or 1  # each run calls the user's function
        runs = runs or max(min(int(_SECONDS / _timed(dry)), _MOST_RUNS), 1)
        run_time = statistics.median(_timed(dry) for _ in range(runs))
        laps = [_Lap() for _ in range(runs)]
        _run_all(dry, laps, is_compiled=bool(first.programs))
    operations = {op.name: op for op in running(dry.plan.operations)}
    names = [name for name in operations if any(name in lap.seconds for lap in laps)]
    times = {name: statistics.median(lap.seconds[name] for lap in laps) for name in names}
    known: Counted = {}
    return Profile(
        slowest_first(times),
        {name: _flops(operations[name], first.sizes, known) for name in names},
        run_time,
        sum(build.seconds for build in {each.build for each in first.programs}),
        {name: operations[name] for name in names},
    )


def _timed(dry: Rehearsal) -> float:
    start = time.perf_counter()
    for each in dry.run():
        if hasattr(each, "block_until_ready"):
            wait_for(each)
    return time.perf_counter() - start


def _run_all(dry: Rehearsal, laps: Sequence[_Lap], is_compiled: bool) -> None:
    """Runs once for each lap, and adds to it the times of the kernels that ran."""

    def work() -> None:
        for lap in laps:
            dry.run(lap)

    if not is_compiled:
        return work()
    from graphdsl.profiling.timeline import seconds_by_op  # they import JAX
    from graphdsl.runtime.xla import profiler

    kernels = functools.cache(lambda build: kernels_of(build.compiled.as_text(), build.op_names))
    programs = ((lap, each) for lap in laps for each in lap.programs)
    for spans, (lap, program) in zip(profiler.traced(work), programs, strict=False):
        own = dict(zip(program.build.op_names, program.op_names, strict=False))
        for name, seconds in seconds_by_op(spans, kernels(program.build)).items():
            lap.seconds[own.get(name, name)] += seconds
    return None


def _flops(operation: Operation, sizes: Bindings, known: Counted) -> int | None:
    with contextlib.suppress(ZeroDivisionError):
        if (flops := flops_of(operation.signature, known)) is not None:
            return sizes.resolve(flops)
    return None
