"""Each job's time per op on a deep chain and on a wide op, against that at a tenth of the size.

The full size is timed once, so the quartiles show only the spread at the tenth.
"""

import gc
import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmarks.timing import report, seconds
from tests.support.large_graphs import Model, chain, fan, forget, jobs


def per_op(build: Callable[..., Model], size: int) -> dict[str, float]:
    times = {}
    with tempfile.TemporaryDirectory() as folder:
        for name, job in jobs(build, size, Path(folder)).items():
            forget()
            gc.collect(0)  # what the last job left
            times[name] = seconds(job) / size
    return times


gc.disable()  # only the full size would set off a collection of the whole heap
per_op(chain, 100)  # for the imports
for build, size, unit in (chain, 100_000, "deep"), (fan, 10_000, "wide"):
    small = [per_op(build, size // 10) for _ in range(3)]
    for name, large in per_op(build, size).items():
        title = f"{name}: {size:,} {unit} / {size // 10:,}, per op"
        report(title, [large] * len(small), [each[name] for each in small])
