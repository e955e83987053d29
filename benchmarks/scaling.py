"""The cost per op of a million ops against that of ten thousand, and the memory that they take."""

import gc
import resource
import statistics

from benchmarks.chain import to_stablehlo
from benchmarks.timing import report, seconds


def per_op(ops: int) -> float:
    gc.collect()
    return seconds(lambda: to_stablehlo(ops)) / ops


large, small = [], []
for _ in range(3):
    small.append(statistics.median(per_op(10_000) for _ in range(5)))
    large.append(per_op(1_000_000))
report("1,000,000 ops / 10,000 ops, per op", large, small)
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # Linux gives kilobytes
print(f"{'1,000,000 ops, peak memory of the process':64} {peak / 1e9:6.2f} GB")
