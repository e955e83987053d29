"""Times two things in alternating rounds, so that a drift in the machine's speed cancels."""

import gc
import statistics
import time
from collections.abc import Callable, Sequence


def seconds(work: Callable[[], object], calls: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        work()
    return (time.perf_counter() - start) / calls


def compare(
    title: str,
    ours: Callable[[], object],
    peer: Callable[[], object],
    *,
    rounds: int,
    calls: int = 1,
    units: int = 1,
) -> None:
    """Prints the ratio of our time to the peer's. Times are divided by `units`, such as ops."""
    times = paired(ours, peer, rounds, calls)
    report(title, *([each / units for each in side] for side in times))


def paired(
    ours: Callable[[], object], peer: Callable[[], object], rounds: int, calls: int = 1
) -> list[list[float]]:
    times: dict[Callable[[], object], list[float]] = {ours: [], peer: []}
    for work in times:
        work()
    for round_ in range(rounds):
        for work in (ours, peer) if round_ % 2 else (peer, ours):
            gc.collect()
            times[work].append(seconds(work, calls))
    return list(times.values())


def report(title: str, ours: Sequence[float], peer: Sequence[float]) -> None:
    ratios = [a / b for a, b in zip(ours, peer, strict=True)]
    low, middle, high = statistics.quantiles(ratios, method="inclusive")
    times = " vs ".join(_duration(statistics.median(each)) for each in (ours, peer))
    print(f"{title:64} {middle:6.3f}x  ({low:.3f} to {high:.3f})  {times}", flush=True)


def _duration(value: float) -> str:
    return f"{value * 1e6:.1f} us" if value < 1e-3 else f"{value * 1e3:.1f} ms"
