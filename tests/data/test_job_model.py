"""A job under faults, held to a model in plain Python.

The model is the list of what a pipeline gives, with None for each element that fails, and a count
of how much of that has been used. Whatever stops a run, the job must stand at the end of a step.
"""

import functools
import itertools
import re
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import settings, strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)
from interrupts import interrupt_at

import graphdsl as gd
from graphdsl import ops
from graphdsl.data.shuffle import philox_word
from graphdsl.host import ledger

MODULUS = 1_000_003
small = st.integers(1, 4)
sources = st.tuples(
    st.sampled_from(["range", "slices", "sequence", "generator"]), st.integers(0, 24)
)
NAMES = [
    *("map", "parallel", "bad", "filter", "skip", "take", "shard", "shuffle"),
    *("batch", "padded", "repeat", "cache", "file", "prefetch", "zip"),
]
stages = st.lists(st.tuples(st.sampled_from(NAMES), small), max_size=5)
faults = st.one_of(
    st.none(),
    st.tuples(st.just("interrupt"), st.integers(1, 400) | st.integers(1, 4000)),
    st.tuples(st.just("timeout"), st.sampled_from([0, 1e-4, 1e-3, 4e-3])),
)


def unless_bad(x, n):
    if x % 7 == n:
        raise OSError("a damaged file")
    return x


def pipeline(source, steps, folder):
    """A dataset of int64 scalars."""
    kind, size = source
    data = {
        "range": lambda: gd.data.range(size),
        "slices": lambda: gd.data.from_tensor_slices(np.arange(size)),
        "sequence": lambda: gd.data.from_sequence(range(size), gd.int64, ()),
        "generator": lambda: gd.data.from_generator(lambda: range(size), gd.int64, ()),
    }[kind]()
    for position, (name, n) in enumerate(steps):
        data = staged(data, name, n, folder / str(position))
    return data


def staged(data, name, n, path):
    def weighed(rows):
        return gd.sum(rows * gd.arange(1, rows.shape[0] + 1, dtype=gd.int64))

    return {
        "map": lambda: data.map(lambda x: x * 3 + n),
        "parallel": lambda: data.map(lambda x: x * 3 + n, num_parallel_calls=n),
        "bad": lambda: data.map(lambda x: gd.py_func(unless_bad, [x, n], gd.int64, ())),
        "filter": lambda: data.filter(lambda x: x % (n + 1) != 0),
        "skip": lambda: data.skip(n),
        "take": lambda: data.take(n * 4),
        "shard": lambda: data.shard(n, n // 2),
        "shuffle": lambda: data.shuffle(n * 2, seed=n),
        "batch": lambda: data.batch(gd.constant(n)).map(weighed),
        "padded": lambda: data.padded_batch(n, drop_remainder=True).map(weighed),
        "repeat": lambda: data.repeat(min(n, 3)),
        "cache": lambda: data.cache(),
        "file": lambda: data.cache(path),
        "prefetch": lambda: data.prefetch(n),
        "zip": lambda: gd.data.zip(data, gd.data.range(n, 40)).map(lambda x, y: x + 5 * y),
    }[name]()


def modelled(make, name, n):
    """The same stage on `make`, a function that gives a Python iterator for each pass."""
    passes, cached = itertools.count(), []

    def each(function):
        return lambda: (None if x is None else function(x) for x in make())

    def taken():
        left, values = n * 4, make()
        while left and (x := next(values, "end")) != "end":
            left -= x is not None
            yield x

    def shuffled(values, number):
        seeds = [philox_word(87654321, n, 2 * number + i) for i in range(2)]
        buffer, drawn = [], itertools.count()

        def draw():
            chosen = philox_word(*seeds, next(drawn)) % len(buffer)
            buffer[0], buffer[chosen] = buffer[chosen], buffer[0]
            return buffer.pop(0)

        for x in values:
            if x is None:
                yield None
            elif buffer.append(x) or len(buffer) == n * 2:
                yield draw()
        while buffer:
            yield draw()

    def batched(keeps_rest):
        rows = []
        for x in make():
            if x is None:
                yield None
            elif rows.append(x) or len(rows) == n:
                yield sum(row * i for i, row in enumerate(rows, 1))
                rows = []
        if rows and keeps_rest:
            yield sum(row * i for i, row in enumerate(rows, 1))

    def recorded():
        found = []
        for x in make():
            found.append(x)
            yield x
        if None not in found and not cached:
            cached.append(found)

    return {
        "map": each(lambda x: x * 3 + n),
        "parallel": each(lambda x: x * 3 + n),
        "bad": each(lambda x: None if x % 7 == n else x),
        "filter": lambda: (x for x in make() if x is None or x % (n + 1)),
        "skip": lambda: itertools.islice(make(), n, None),
        "take": taken,
        "shard": lambda: itertools.islice(make(), n // 2, None, n),
        "shuffle": lambda: shuffled(make(), next(passes)),
        "batch": lambda: batched(True),
        "padded": lambda: batched(False),
        "repeat": lambda: (x for _ in range(min(n, 3)) for x in make()),
        "cache": lambda: iter(cached[0]) if cached else recorded(),
        "file": lambda: iter(cached[0]) if cached else recorded(),
        "prefetch": make,
        "zip": lambda: (None if x is None else x + 5 * y for x, y in zip(make(), range(n, 40))),  # noqa: B905
    }[name]


def has_one_meaning(steps):
    """Leaves out a shuffle under a cache that is read in part.

    Whether such a cache fills depends on how far threads have read ahead, as it does in tf.data.
    """
    names = " ".join(name for name, _ in steps).replace("file", "cache")
    return not re.search("shuffle.*cache.*(take|zip)|shuffle.*(take|zip).*repeat.*repeat", names)


def mixed(total, x):
    return (total * 31 + x % MODULUS) % MODULUS


class Job(RuleBasedStateMachine):
    BACKEND = "numpy"

    def __init__(self):
        super().__init__()
        self.folder, self.session, self.saved = Path(tempfile.mkdtemp()), None, None
        # So that a loop's earlier items rewind or spill, as large ones would.
        self.limit = mock.patch.object(ledger, "MOST_HELD", 2000)
        self.limit.start()

    def teardown(self):
        self.limit.stop()
        if self.session:
            self.session.close()
        shutil.rmtree(self.folder, ignore_errors=True)

    @initialize(source=sources, steps=stages.filter(has_one_meaning), width=st.integers(1, 2))
    def build(self, source, steps, width):
        self.recipe, self.width = (source, steps), width
        make = functools.partial(iter, range(source[1]))
        for name, n in steps:
            make = modelled(make, name, n)
        self.left, self.state, self.queued = list(make()), (0, 0), []
        self.start()
        self.session.run(self.iterator.initializer)

    def start(self):
        """A new graph and session, as in a new process."""
        if self.session:
            self.session.close()
        with gd.Graph() as graph:
            self.iterator = iterator = pipeline(*self.recipe, self.folder).make_iterator()
            self.variables = count, total = [gd.variable(np.int64(0)) for _ in range(2)]
            self.turns, self.item = gd.placeholder(gd.int32, ()), gd.placeholder(gd.int64, ())

            def step(take):
                count.assign_add(1)  # before the takes, so that it has to be undone
                for _ in range(self.width):
                    last = total.assign(mixed(total, take()))
                return last

            def dequeued():
                return ops.InfeedDequeue.create(gd.current_scope(), gd.int64, ()).output

            def loop(turn):
                start = 0, np.int64(0)
                return gd.while_loop(
                    lambda i, _: i < self.turns, lambda i, x: (i + 1, turn(x)), start
                )[1]

            self.fetches = {
                "take": iterator.get_next(),
                "step": gd.function(lambda: step(iterator.get_next))(),
                "train": loop(lambda _: step(iterator.get_next)),
                "evaluate": loop(lambda x: mixed(x, iterator.get_next())),
                "stream": loop(lambda _: step(dequeued)),
                "sum": loop(lambda x: mixed(x, dequeued())),
            }
            self.put = ops.InfeedEnqueue.create(graph.scope, self.item, device_ordinal=0)
        self.session = gd.Session(graph, self.BACKEND, queue_capacity=1000)

    def outcome(self, name, turns, fault, must_wait=False):
        """What the run returns, or the class of what it raises."""
        kind, amount = fault or (None, None)
        timeout = amount if kind == "timeout" else 0.05 if must_wait else 60
        run = functools.partial(self.session.run, self.fetches[name], {self.turns: turns}, timeout)
        try:
            if kind != "interrupt":
                return int(run())
            with interrupt_at(amount):
                return int(run())
        except (KeyboardInterrupt, gd.DeadlineExceededError):
            assert fault or must_wait
            return "stopped"
        except gd.OutOfRangeError:
            return "end"
        except gd.InvalidArgumentError as error:
            assert "a damaged file" in str(error)
            return "failed"

    def read_state(self):
        return tuple(map(int, self.session.run(self.variables)))

    def whole_steps(self, items, turns):
        """The state and the items after each step that can be done whole, starting with none."""
        state, found = self.state, [(self.state, items)]
        while len(found) <= turns and len(own := items[: self.width]) == self.width:
            if None in own:
                break
            state = state[0] + 1, functools.reduce(mixed, own, state[1])
            found.append((state, items := items[self.width :]))
        return found

    @rule(name=st.sampled_from(["step", "train"]), turns=st.integers(1, 6), fault=faults)
    def train(self, name, turns, fault):
        turns = turns if name == "train" else 1
        possible = self.whole_steps(self.left, turns)
        found, state = self.outcome(name, turns, fault), self.read_state()
        if found == "stopped":
            assert state in dict(possible)
            self.state, self.left = state, dict(possible)[state]
            self.allow_for_a_lost_report(self.width)
            return
        self.state, self.left = possible[-1]
        assert state == self.state
        if len(possible) > turns:
            assert found == state[1]
        else:
            self.expect_no_element(found, self.width)

    @rule(name=st.sampled_from(["take", "evaluate"]), turns=st.integers(1, 12), fault=faults)
    def evaluate(self, name, turns, fault):
        turns = turns if name == "evaluate" else 1
        found, items = self.outcome(name, turns, fault), self.left[:turns]
        if found == "stopped":
            self.allow_for_a_lost_report(turns)
        elif len(items) == turns and None not in items:
            assert found == (items[0] if name == "take" else functools.reduce(mixed, items, 0))
            self.left = self.left[turns:]
        else:
            self.expect_no_element(found, turns)
        assert self.read_state() == self.state

    def expect_no_element(self, found, reach):
        """Only the element that failed is gone. Those that the step took before it are back."""
        assert found == ("failed" if None in self.left[:reach] else "end")
        if found == "failed":
            self.left = self.left.copy()
            self.left.remove(None)

    def allow_for_a_lost_report(self, reach):
        """Ctrl-C may come in place of the error for a bad element, so this finds out if it did."""
        if None in self.left[:reach]:
            first = self.left.index(None)
            self.session.save(self.folder / "look")
            failures = 0
            while (found := self.outcome("take", 1, None)) != "end":
                failures += found == "failed"
            self.session.restore(self.folder / "look")
            if failures == self.left.count(None) - 1:
                self.left = self.left[:first] + self.left[first + 1 :]

    @rule(items=st.lists(st.integers(0, 99), max_size=5))
    def enqueue(self, items):
        for item in items:
            self.session.run(self.put, {self.item: item})
        self.queued += items

    @rule(turns=small, fault=faults)
    def stream(self, turns, fault):
        possible = self.whole_steps(self.queued, turns)
        found = self.outcome("stream", turns, fault, must_wait=len(possible) <= turns)
        state = self.read_state()
        assert state in dict(possible)
        assert found == "stopped" or (found, len(possible)) == (possible[-1][0][1], turns + 1)
        self.state, self.queued = state, dict(possible)[state]

    @rule(turns=st.integers(1, 8), fault=faults)
    def sum_the_queue(self, turns, fault):
        found = self.outcome("sum", turns, fault, must_wait=len(self.queued) < turns)
        if found != "stopped":
            assert len(self.queued) >= turns
            assert found == functools.reduce(mixed, self.queued[:turns], 0)
            self.queued = self.queued[turns:]

    @rule()
    def save(self):
        self.session.save(self.folder / "job")
        self.saved = self.state, self.left

    @precondition(lambda self: self.saved)
    @rule(how=st.sampled_from(["in place", "after starting", "without starting"]))
    def restore(self, how):
        if how != "in place":
            self.start()
            self.queued = []
        if how == "after starting":
            self.session.run(self.iterator.initializer)
        report = self.session.restore(self.folder / "job")
        assert (len(report.restored), report.missing, report.unused) == (3, [], [])
        self.state, self.left = self.saved
        assert self.read_state() == self.state


class CompiledJob(Job):
    BACKEND = "jax"


def run_machine(machine, examples):
    count = examples * settings().max_examples // 10
    run_state_machine_as_test(
        machine, settings=settings(max_examples=count, stateful_step_count=25)
    )


def test_a_job_on_numpy_follows_the_model():
    run_machine(Job, 15)


@pytest.mark.slow
@pytest.mark.parametrize(("machine", "examples"), [(Job, 200), (CompiledJob, 30)])
def test_many_jobs_follow_the_model(machine, examples):
    run_machine(machine, examples)
