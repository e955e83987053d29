"""Divides a stretch of time among the kernels that ran in it."""

import operator
from collections import defaultdict
from collections.abc import Iterable, Mapping

from graphdsl.profiling.kernels import Kernel
from graphdsl.runtime.xla.profiler import Span


def seconds_by_op(spans: Iterable[Span], kernels: Mapping[str, Kernel]) -> dict[str, float]:
    """Kernels that run at once share that time. A loop gets what its kernels leave."""
    events = [
        (time, change, span.name)
        for span in spans
        if span.name in kernels
        for time, change in ((span.start, 1), (span.end, -1))
    ]
    active: list[str] = []
    by_kernel, before = defaultdict[str, float](float), 0.0
    for time, change, name in sorted(events, key=operator.itemgetter(0)):
        working = [each for each in active if not kernels[each].is_container] or active[-1:]
        # A product takes every thread, so a small kernel beside it is only waiting for one.
        working = [each for each in working if kernels[each].has_product] or working
        for each in working:
            by_kernel[each] += (time - before) / len(working)
        active.append(name) if change > 0 else active.remove(name)
        before = time
    by_op = defaultdict[str, float](float)
    for name, seconds in by_kernel.items():
        for op, share in kernels[name].shares.items():
            by_op[op] += seconds * share
    return by_op
