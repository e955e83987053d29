"""Many shapes, many sessions, and too little memory."""

import gc
import os
import subprocess
import sys
import threading
import warnings
import weakref

import numpy as np
import pytest
from helpers import floats, next_line

import graphdsl as gd
from graphdsl.runtime import executor, recompiles
from graphdsl.runtime.xla import code_space
from graphdsl.runtime.xla.executable import Executable


def programs():
    gc.collect()
    return sum(type(each) is Executable for each in gc.get_objects())


@pytest.mark.slow
def test_old_programs_are_dropped(graph, monkeypatch):
    monkeypatch.setattr(executor, "_MOST_PROGRAMS", 3)
    x = floats("n")
    y, session, before = x + 1, gd.Session(graph, buckets=False), programs()
    for size in range(1, 8):
        session.run(y, {x: np.ones(size)})
    assert programs() == before + 3
    session.close()
    assert programs() == before


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits a process's memory maps")
def test_programs_are_dropped_before_their_code_reaches_the_limit_on_maps(
    graph, tmp_path, monkeypatch
):
    def maps():
        return code_space._MAPS.read_bytes().count(b"\n")

    x = floats("n")
    y, session = x + 1, gd.Session(graph, buckets=False)
    for size in range(1, 6):
        session.run(y, {x: np.ones(size)})
    monkeypatch.setattr(code_space, "_LIMIT", limit := tmp_path / "limit")
    before = programs()
    limit.write_text(str(round(maps() / 0.85)))
    assert session.run(y, {x: np.ones(6)}).tolist() == [2] * 6
    assert programs() <= before - 4
    limit.write_text("10")
    with pytest.raises(gd.ResourceExhaustedError, match="max_map_count"):
        session.run(y, {x: np.ones(7)})


def test_a_program_in_constant_use_is_never_dropped(graph, modules, monkeypatch):
    monkeypatch.setattr(executor, "_MOST_PROGRAMS", 3)
    monkeypatch.setattr(gd.runtime.session, "_MOST_PLANS", 6)
    x = floats("n")
    y, session = x + 1, gd.Session(graph, buckets=False)
    for size in range(2, 10):
        assert session.run(y, {x: [1]}) == 2
        session.run(x * size, {x: np.ones(size)})
    assert len(modules) == 1 + 8


def test_a_run_of_many_parts_does_not_push_out_its_own_programs(graph, modules, monkeypatch):
    monkeypatch.setattr(executor, "_MOST_PROGRAMS", 2)
    x = y = floats(2)
    for _ in range(4):
        y = gd.py_func(np.negative, [y + 1], gd.float32, (2,))
    session = gd.Session(graph)
    for _ in range(2):
        assert session.run(y, {x: [1, 2]}).tolist() == [1, 2]
    assert len(modules) == 4


def test_nothing_keeps_a_graph_once_its_session_is_closed():
    with gd.Graph() as graph:
        x, weights = floats(2000), gd.constant(np.arange(2000.0, dtype=np.float32))
        total = gd.while_loop(lambda y: y[0] < 9, lambda y: (y + y,), (x + weights,))
        total = gd.cond(
            x[0] > 0,
            lambda y=total: gd.py_func(np.negative, y, gd.float32, [2000]),
            lambda y=total: y[0],
        )
    with gd.Session(graph) as session:
        session.run(total, {x: np.ones(2000)})
    held = [weakref.ref(graph), weakref.ref(weights.op.attrs["value"])]
    del graph, x, weights, total, session
    gc.collect()
    assert [each() for each in held] == [None, None]


def test_closing_ends_a_sessions_thread(graph):
    count = gd.while_loop(lambda i: i < 3, lambda i: (i + 1,), (0,))
    before = set(threading.enumerate())
    with gd.Session(graph) as session:
        session.run(count)
        (started,) = set(threading.enumerate()) - before
    started.join(60)
    assert not started.is_alive()


@pytest.mark.parametrize(
    ("declared", "named"),
    [
        (("batch", "length"), r"length \(axis 1 of 'x'\)"),
        ((2, None), "axis 1 of 'x'"),
        (None, "axis 1 of 'x'"),
    ],
)
def test_recompiling_warns_once_and_names_the_size(graph, monkeypatch, declared, named):
    monkeypatch.setattr(recompiles, "_MANY", 3)
    x = gd.placeholder(gd.float32, declared, name="x")
    y, session = -x, gd.Session(graph, buckets=False)
    with pytest.warns(UserWarning, match=f"3 shapes: {named} varies from 1 to 3\\. It") as caught:
        for length in (1, 2, 1, 2, 3, 4, 5):
            line = next_line()
            session.run(y, {x: np.ones((2, length))})
    assert [(each.filename, each.lineno) for each in caught] == [(__file__, line)]


def test_numpy_runs_and_new_fetches_do_not_warn(graph, monkeypatch):
    monkeypatch.setattr(recompiles, "_MANY", 2)
    x = floats("n")
    y, on_host, compiling = -x, gd.Session(graph, "numpy"), gd.Session(graph)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for size in (1, 2, 3):
            on_host.run(y, {x: np.ones(size)})
            compiling.run(x + size, {x: np.ones(size)})
    assert caught == []


UNDER_A_CAP = """
import resource, sys, numpy as np, graphdsl as gd
from graphdsl.runtime.xla import memory
with gd.Graph() as graph:
    x = gd.placeholder(gd.float32, ("n",))
    square = x[:, None] * x
    total, count = gd.sum(gd.sort(square)), gd.variable(0.0)
    step = count.assign_add(total)
session, large = gd.Session(graph, sys.argv[1]), np.ones(40_000, np.float32)
session.run([square, step], {x: [1]})
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**31,) * 2)

def unforeseen():
    memory._LEAST_CHECKED = 2**60
    session.run(square, {x: large[1:]})

for attempt in [
    lambda: session.run(square, {x: large}),
    lambda: session.run(step, {x: large}),
    lambda: session.compile([x], [total])(large),
    lambda: session.run(total, {x: np.broadcast_to(1.0, 10**9)}),
    unforeseen,
]:
    try:
        attempt()
    except gd.ResourceExhaustedError as error:
        print("not enough memory" in str(error), session.run(step, {x: [1]}))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it caps memory as Linux does")
def test_a_run_that_needs_too_much_memory_loses_nothing(backend):
    command = [sys.executable, "-c", UNDER_A_CAP, backend]
    output = subprocess.check_output(command, env=os.environ, text=True)
    assert output.splitlines() == [f"True {count}.0" for count in range(2, 7)]
