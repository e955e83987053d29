"""Memory and threads over 2,000 sessions, and over 2,000 shapes in one session and in JAX."""

import gc
import warnings
from collections.abc import Callable

import jax
import numpy as np
import psutil

import graphdsl as gd

SETTLED, TOTAL = 500, 2000  # a session's caches are full by the first

with gd.Graph() as graph:
    x = gd.placeholder(gd.float32, ("n",))
    doubled = x * 2
    step = gd.variable(np.zeros(2**16, np.float32)).assign_add(x[0])  # its size would show a leak
    loop = gd.while_loop(lambda total: total < x[0], lambda total: (total + 1,), (0.0,))


def in_use() -> tuple[float, int]:
    gc.collect()
    process = psutil.Process()
    return process.memory_info().rss / 1e6, process.num_threads()


def follow(title: str, work: Callable[[np.ndarray], object]) -> None:
    for size in range(1, TOTAL + 1):
        work(np.ones(size, np.float32))
        if size == SETTLED:
            memory, threads = in_use()
    last = in_use()
    change = f"{memory:.0f} to {last[0]:.0f} MB, {threads} to {last[1]} threads"
    print(f"{f'From {SETTLED} to {TOTAL:,} {title}':64} {last[0] / memory:6.3f}x  {change}")


def in_new_session(value: np.ndarray) -> None:
    """A loop gives a session a thread of its own, but is slow to compile."""
    with gd.Session(graph) as session:
        session.run(step if len(value) % 20 else loop, {x: value[:1]})


follow("sessions, opened and closed", in_new_session)
with gd.Session(graph, buckets=False) as kept, warnings.catch_warnings(action="ignore"):
    follow("shapes in one session", lambda value: kept.run(doubled, {x: value}))
jax.clear_caches()
follow("shapes in jax.jit", lambda value: jax.jit(lambda x: x * 2)(value))
