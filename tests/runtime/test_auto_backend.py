"""`backend="auto"` answers with NumPy while XLA compiles, and then switches."""

import gc
import subprocess
import sys
import threading
import weakref

import jax
import numpy as np
import pytest
from helpers import assert_same, floats

import graphdsl as gd
from graphdsl.runtime.interpreter import HostProgram
from graphdsl.runtime.xla.backend import XlaBackend


class Spy:
    """Holds XLA's compiles back until `settle`, and counts the runs in NumPy."""

    def __init__(self, monkeypatch):
        self.may_compile, self.host_runs = threading.Event(), 0
        compile_, run = XlaBackend.compile, HostProgram.run

        def held(*arguments):
            assert self.may_compile.wait(60)
            return compile_(*arguments)

        def counted(*arguments):
            self.host_runs += 1
            return run(*arguments)

        monkeypatch.setattr(XlaBackend, "compile", held)
        monkeypatch.setattr(HostProgram, "run", counted)

    def settle(self):
        self.may_compile.set()
        for thread in threading.enumerate():
            if thread.name == "graphdsl compiler":
                thread.join()
        self.host_runs = 0


@pytest.fixture
def spy(monkeypatch):
    yield (own := Spy(monkeypatch))
    own.settle()


def test_it_answers_before_the_compile_and_switches_after(graph, spy):
    x, total = floats(2), gd.variable(0.0)
    step = total.assign_add(gd.cond(x[0] > 0, lambda: gd.sum(x), lambda: 0.0))
    session = gd.Session(graph, "auto")
    assert [session.run(step, {x: [1, 2]}) for _ in range(2)] == [3, 6] and spy.host_runs
    spy.settle()
    assert session.run(step, {x: [1, 2]}) == 9 and not spy.host_runs
    assert session.run(total + 1) == 10 and spy.host_runs  # NumPy reads what XLA wrote


def test_a_new_size_within_a_capacity_needs_no_numpy(graph, spy):
    x = floats("n")
    function = gd.Session(graph, "auto", buckets={"n": [8]}).compile([x], [gd.sum(x)])
    (first,) = function(np.ones(3, np.float32))
    spy.settle()
    (second,) = function(np.ones(5, np.float32))
    assert isinstance(first, jax.Array) and (first, second, spy.host_runs) == (3, 5, 0)


def test_draws_do_not_change_at_the_switch(graph, spy):
    y = gd.random.uniform([3])
    auto, plain = (gd.Session(graph, backend, seed=1) for backend in ("auto", "numpy"))
    for _ in range(2):
        assert_same(auto.run(y), plain.run(y))
        spy.settle()


def test_a_loop_waits_for_its_compile(graph, spy):
    spy.settle()
    (count,) = gd.while_loop(lambda n: n < 1000, lambda n: [n + 1], [gd.constant(0)])
    assert gd.Session(graph, "auto").run(count) == 1000 and not spy.host_runs


def test_a_compile_that_fails_is_raised_by_the_next_run(graph, spy, monkeypatch):
    def fail(*arguments):
        raise gd.ResourceExhaustedError("no room")

    monkeypatch.setattr(XlaBackend, "compile", fail)
    y, session = gd.constant(1.0) + 1, gd.Session(graph, "auto")
    assert session.run(y) == 2
    spy.settle()
    with pytest.raises(gd.ResourceExhaustedError, match="no room"):
        session.run(y)


def test_a_dropped_session_is_freed_with_no_collection(graph, spy):
    x = floats("n")
    session = gd.Session(graph, "auto", buckets={"n": [4]})
    session.run(-x, {x: [1]})
    spy.settle()
    gc.disable()
    try:
        compiler = weakref.ref(session._executor.compiler)
        del session
        assert compiler() is None
    finally:
        gc.enable()


@pytest.mark.slow
def test_a_process_may_end_while_it_compiles():
    code = """
import graphdsl as gd
with gd.Graph() as graph:
    y = x = gd.placeholder(gd.float32, ["n"])
    for _ in range(50):
        y = gd.nn.softmax(y)
session = gd.Session(graph, "auto", buckets=False)
print([len(session.run(y, {x: [1] * n})) for n in range(1, 10)][-1])
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert (done.stdout, done.stderr) == ("9\n", "")
