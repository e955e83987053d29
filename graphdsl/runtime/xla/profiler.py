"""Runs XLA's profiler, and reads when each kernel ran."""

import bisect
import operator
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax

from graphdsl.errors import FailedPreconditionError
from graphdsl.ir.locations import here
from graphdsl.runtime.transfers import wait_for

_MARK, _END, _MODULE = "graphdsl program", "end: ", "jit_graphdsl_program"


class Span(NamedTuple):
    """When a kernel ran, in seconds."""

    name: str
    start: float
    end: float


def marked(work: Callable[[], Sequence[Any]]) -> Sequence[Any]:
    """Runs one program to its end, between marks that `traced` finds."""
    with jax.profiler.TraceAnnotation(_MARK):
        results = work()
        for each in results:
            wait_for(each)
    return results


def traced(work: Callable[[], object]) -> list[list[Span]]:
    """Does `work`, and returns the kernels of each program that it has `marked`, in order."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level, options.enable_hlo_proto = 0, False
    with tempfile.TemporaryDirectory() as folder:
        try:
            jax.profiler.start_trace(folder, profiler_options=options)
        except RuntimeError:
            reason = "JAX's profiler is in use, and a process can make one profile at a time"
            raise FailedPreconditionError(here(reason)) from None
        try:
            work()
        finally:
            jax.profiler.stop_trace()
        (file,) = Path(folder).rglob("*.xplane.pb")
        marks, kernels = _spans(jax.profiler.ProfileData.from_file(str(file)))
    found: list[list[Span]] = [[] for _ in marks]
    for kernel in kernels:
        at = bisect.bisect_right(marks, kernel.start, key=operator.attrgetter("start")) - 1
        if at >= 0 and kernel.start <= marks[at].end:
            found[at].append(kernel)
    return found


def _spans(data: Any) -> tuple[list[Span], list[Span]]:
    """The marks and the kernels. A kernel that uses several threads ends at an event of its own."""
    marks, kernels, ends = [], [], {}
    for event in (event for plane in data.planes for line in plane.lines for event in line.events):
        span = Span(event.name, event.start_ns / 1e9, event.end_ns / 1e9)
        if span.name == _MARK:
            marks.append(span)
        elif span.name.startswith(_END):
            ends[dict(event.stats).get("_c")] = span.start
        elif (stats := dict(event.stats)).get("hlo_module") == _MODULE and "hlo_op" in stats:
            kernels.append((span._replace(name=stats["hlo_op"]), stats.get("_p", -1)))
    whole = [span._replace(end=max(span.end, ends.get(link, 0))) for span, link in kernels]
    return sorted(marks), whole
