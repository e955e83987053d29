"""Variables, checkpoints and random numbers."""

import gc
import operator
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import safetensors.numpy
import scipy.stats
from helpers import assert_same, floats
from hypothesis import example, given, settings, strategies as st

import graphdsl as gd
from graphdsl.random import keys

SAMPLES = Path(__file__).parents[1] / "samples"

which, amount = st.integers(0, 1), st.integers(-3, 3)
programs = st.recursive(
    st.lists(
        st.tuples(
            st.sampled_from(["assign", "add", "scatter", "log", "later", "host"]), which, amount
        ),
        max_size=3,
    ),
    lambda inner: st.lists(
        st.tuples(
            st.sampled_from(["cond", "while", "scan", "function", "driven"]), which, inner, inner
        ),
        min_size=1,
        max_size=2,
    ).flatmap(lambda outer: st.tuples(inner, inner).map(lambda ends: ends[0] + outer + ends[1])),
    max_leaves=6,
)


def in_python(program, state):
    """The model. An index out of range raises, and leaves what was written before it."""
    for kind, k, *rest in program:
        if kind == "assign":
            state[k] = state[1 - k] + rest[0]
        elif kind == "add":
            state[k] = state[k] + rest[0]
        elif kind == "scatter":
            state[k] = state[k] + np.eye(3, dtype=np.int32)[rest[0]] * state[1 - k][0]
        elif kind == "log":
            state[2] = state[2] * 3 + state[k]
        elif kind in ("later", "host"):
            state[2], state[k] = state[2] + state[k].sum(), np.full(3, rest[0])
        elif kind == "cond":
            in_python(rest[0] if state[k][0] % 2 == 0 else rest[1], state)
        else:
            for _ in range(2):
                in_python(rest[0], state)


def in_graph(program, v):
    def twice(kind, body):
        def turn(i):
            in_graph(body, v)
            return i + (gd.sum(gd.unique_values(i)) * 0 if kind == "driven" else 0) + 1

        if kind == "function":
            return gd.function(turn)(gd.constant(0)) + gd.function(turn)(gd.constant(0))
        if kind == "scan":
            return gd.scan(lambda i, _: (turn(i), None), 0, length=2)[0]
        return gd.while_loop(lambda i: i < 2, turn, (0,))[0]

    for kind, k, *rest in program:
        if kind == "assign":
            v[k].assign(v[1 - k] + rest[0])
        elif kind == "add":
            v[k].assign_add(rest[0])
        elif kind == "scatter":
            v[k].scatter_add(rest[0], v[1 - k][0])
        elif kind == "log":
            v[2].assign(v[2] * 3 + v[k])
        elif kind in ("later", "host"):  # a read that is used only after a write
            old = v[k].read()
            if kind == "later":
                total = gd.scan(lambda total, x: (total + x, None), 0, old)[0]
            v[k].assign(gd.full(3, rest[0]))
            if kind == "host":
                total = gd.sum(gd.unique_values(0)) + gd.sum(old)
            v[2].assign_add(total)
        elif kind == "cond":
            gd.cond(
                v[k][0] % 2 == 0, lambda r=rest: in_graph(r[0], v), lambda r=rest: in_graph(r[1], v)
            )
        else:
            twice(kind, rest[0])


@pytest.mark.slow
@settings(max_examples=4 * settings().max_examples)
@given(programs, st.sampled_from([0, 2**18]))
@example([("later", 0, 1)], 0)
@example([("later", 0, 1), ("host", 1, 0)], 2**18)
def test_effects_happen_in_the_order_written(program, large):
    start = np.arange(9, dtype=np.int32).reshape(3, 3)
    with gd.Graph() as graph:
        in_graph(program, [gd.variable(row, name) for row, name in zip(start, "abc", strict=True)])
    expected, fails = list(start), False
    try:
        in_python(program, expected)
    except IndexError:
        fails = True
    for backend, each in [
        ("jax", graph),
        ("numpy", gd.simplify(gd.loads(gd.dumps(graph)), list("abc"))),
    ]:
        session = gd.Session(each, backend)
        try:
            with mock.patch("graphdsl.runtime.xla.compile_options.LARGE_VARIABLE", large):
                session.run(each.operations)
            assert not fails
        except gd.InvalidArgumentError as error:
            assert fails and "index 3 is out of range" in str(error)
        assert_same(np.array(session.run(list("abc"))), expected)


def test_a_variable_is_an_operand_that_is_read_where_it_is_used(graph, backend):
    v = gd.variable([1.0, 2.0], name="v")
    before, write, after = v * 10, v.assign([3, 4]), gd.concat([v[:1], gd.exp(v * 0)])
    assert (v.shape, v.dtype, v.name, v.trainable) == ((2,), gd.float32, "v:0", True)
    session = gd.Session(graph, backend)
    assert_same(session.run(after), [1, 1, 1])  # it does not pull the write in
    assert [x.tolist() for x in session.run([before, write, after, v])] == [
        [10, 20],
        [3, 4],
        [3, 1, 1],
        [3, 4],
    ]
    assert_same(gd.Session(graph, backend).run("v"), [1, 2])


def test_no_array_of_the_users_is_the_variables(graph, backend):
    given_ = np.zeros(4096, np.float32)
    v, x = gd.variable(given_), floats(4096)
    session, bump = gd.Session(graph, backend), v.assign_add(1).op
    assign = session.compile([x], [v.assign(x)])
    (kept,) = assign(given_)
    given_ += 5
    session.run(v)[:] = 7
    session.run(bump)
    assert (session.run(v)[0], kept[0], given_[0]) == (1, 0, 5)
    fresh = gd.Session(graph, backend)
    fresh.run(bump)
    assert fresh.run(v)[0] == 1 and not v.op.inputs[0].op.attrs["value"].any()


def test_updates_are_in_place(graph):
    v, rows = gd.variable(np.zeros((1000, 64), np.float32)), gd.placeholder(gd.int32, (2,))
    step = gd.scan(lambda _, row: (None, gd.sum(v.scatter_add(row, 1.0)[0])), None, rows)[1]
    session, places = gd.Session(graph), set()
    for _ in range(3):
        session.run([step, v.scatter_add(rows, 1.0).op], {rows: [0, 5]})
        places.add(session._executor.variables.cells[v.op].value.unsafe_buffer_pointer())
    assert len(places) == 1 and session.run(v)[5, 0] == 6


def test_initial_values_are_computed_once_and_only_when_needed(graph, backend):
    calls = []
    first = gd.variable(gd.py_func(lambda: calls.append(1) or 2.0, [], gd.float32, ()))
    chain = first
    for _ in range(3):
        chain = gd.variable(chain * 3)
    session = gd.Session(graph, backend)
    assert session.run(gd.constant(1)) == 1 and not calls
    assert session.run(chain) == 54 and session.run(first.assign(0)) == 0
    assert session.run(chain) == 54 and len(calls) == 1


REFUSED = {
    "shape": (
        lambda v: v.assign([1, 2, 3]),
        r"a variable of float32\[2\] cannot be assigned float32\[3\]",
    ),
    "dtype": (lambda v: v.assign(gd.ones(2, dtype=gd.int32)), r"cannot be assigned int32\[2\]"),
    "added": (lambda v: v.assign_add(gd.ones((3, 2))), "at most 1 axes"),
    "feed": (lambda v: gd.variable(floats(2, name="x") + 1), "needs a feed for 'x'"),
    "size": (lambda v: gd.variable(gd.ones("n")), "a static shape"),
    "write": (lambda v: gd.variable(v.assign_add(1)), "which writes a variable"),
    "in place": (lambda v: operator.iadd(v, 1), "assign_add"),
    "rate": (lambda v: gd.nn.dropout(v, np.float32(-1)), "from 0 up to"),
    "string": (lambda v: gd.variable("a"), "a number or bool"),
    "handle": (lambda v: v.handle + 1, "handle is not a tensor"),
}


@pytest.mark.parametrize(("build", "message"), REFUSED.values(), ids=REFUSED)
def test_refused(graph, build, message):
    with pytest.raises(gd.ValidationError, match=message):
        build(gd.variable([1.0, 2.0]))


def test_a_refused_feed_changes_nothing(graph, backend):
    v, x = gd.variable([1.0, 2.0], name="v"), floats("n")
    steps = [v.assign_add(gd.random.uniform()), gd.py_func(lambda: 1, [], gd.int8, ()), v.assign(x)]
    session = gd.Session(graph, backend, seed=1)
    for feeds in ({x: [1, 2, 3]}, {x: ["a"]}, {}, {x: [1, 2], v: [0, 0]}):
        with pytest.raises(gd.InvalidArgumentError):
            session.run(steps, feeds)
    assert_same(session.run(steps[0]), gd.Session(graph, backend, seed=1).run(steps[0]))


def test_eight_threads(graph, backend):
    v = gd.variable(0)
    session, step = gd.Session(graph, backend), v.assign_add(1)
    with ThreadPoolExecutor(8) as pool:
        seen = pool.map(lambda _: [int(session.run(step)) for _ in range(1000)], range(8))
        assert sorted(n for each in seen for n in each) == list(range(1, 8001))


def test_waiting_for_a_variable_can_time_out(graph):
    v, started, finish = gd.variable(0), threading.Event(), threading.Event()
    slow = v.assign_add(gd.py_func(lambda: started.set() or int(finish.wait(60)), [], gd.int32, ()))
    session = gd.Session(graph, "numpy")
    with ThreadPoolExecutor(1) as pool:
        pool.submit(session.run, slow)
        started.wait(60)
        for _ in range(2):
            with pytest.raises(gd.DeadlineExceededError):
                session.run(v, timeout=0.05)
        finish.set()
    assert session.run(v) == 1


@pytest.fixture
def interrupt():
    """Sends Ctrl-C after some seconds."""
    gc.disable()  # Python swallows a KeyboardInterrupt that lands in a callback of the collector
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda seconds: threading.Timer(seconds, os.kill, [os.getpid(), signal.SIGINT]).start()
    gc.enable()
    assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler


def test_ctrl_c_loses_no_variable(graph, interrupt):
    a, b = gd.variable(np.zeros(10_000, np.int32)), gd.variable(0)
    session, step = gd.Session(graph), [a.assign_add(1).op, b.assign_add(1).op]
    session.run(step)
    for attempt in range(100):
        with pytest.raises(KeyboardInterrupt):
            interrupt(attempt * 1e-5)
            for _ in range(100_000):
                session.run(step)
        assert session.run(a)[-1] == session.run(b)


def test_ctrl_c_ends_a_loop_and_keeps_its_writes(graph, backend, interrupt):
    v = gd.variable(0, dtype=gd.int64)
    (loop,) = gd.while_loop(lambda _: True, lambda _: v.assign_add(1), (v,))
    session = gd.Session(graph, backend)
    with pytest.raises(gd.DeadlineExceededError):
        session.run(loop, timeout=1)
    with pytest.raises(KeyboardInterrupt):
        interrupt(0.2)
        session.run(loop, timeout=60)
    assert session.run(v) > 0


def small_model():
    with gd.Graph() as graph:
        w = gd.variable(gd.random.normal((3,)), name="w")
        gd.variable(np.ones(2), name="half", dtype=gd.bfloat16)
        loss = gd.sum(gd.nn.dropout(w * w, 0.5))
        return graph, gd.optimizers.Adam(0.1).minimize(loss)


def test_a_resumed_run_equals_an_uninterrupted_one(backend, tmp_path):
    graph, step = small_model()
    whole = gd.Session(graph, backend, seed=5)
    for number in range(6):
        whole.run(step)
        if number == 2:
            whole.save(tmp_path / "c.safetensors")
    graph, step = small_model()
    resumed = gd.Session(graph, backend)
    resumed.restore(tmp_path / "c.safetensors")
    for _ in range(3):
        resumed.run(step)
    assert_same(resumed.run("w"), whole.run("w"))


def test_the_frozen_checkpoint_opens():
    graph = gd.load(SAMPLES / "v1-training.gdsl")
    session = gd.Session(graph, "numpy")
    session.restore(SAMPLES / "v1-checkpoint.safetensors")
    assert_same(session.run("w"), [1.5, -2])
    key = keys.digest("7 3 RandomKey")  # the third draw from seed 7
    assert session.run("RandomKey") == key
    assert_same(session.run("y", {"n": 2}), [6, -8])


def test_a_checkpoint_that_does_not_fit_changes_nothing(graph, tmp_path):
    a, b, path = (
        gd.variable(1.0, name="a"),
        gd.variable([2.0], name="bias"),
        tmp_path / "c.safetensors",
    )
    session, one = gd.Session(graph, "numpy"), np.ones((), np.float32) * 9
    files = {
        r"bias: the variable is float32\[1\], but the file holds float32\[\]": (
            {"bias": one},
            None,
        ),
        r"the file holds int8\[1\]": ({"bias": np.ones(1, np.int8)}, None),
        "no tensor called 'bias'; did you mean 'bais'": ({"bais": one}, None),
        "version '3'": ({}, {"format": "graphdsl.checkpoint", "version": "3"}),
        "random state is damaged": ({}, {"format": "graphdsl.checkpoint", "version": "1"}),
    }
    for message, (arrays, metadata) in files.items():
        safetensors.numpy.save_file(
            {name: np.asarray(x) for name, x in {"a": one, **arrays}.items()}, path, metadata
        )
        with pytest.raises(gd.LoadError, match=message):
            session.restore(path)
    session.save(path)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(gd.LoadError, match="cut short"):
        session.restore(path)
    assert session.run([a, b]) == [1, [2]]
    safetensors.numpy.save_file({"a": np.asarray(one)}, path)
    session.restore(path, partial=True)
    assert session.run([a, b]) == [9, [2]]


def test_freeze(graph, backend):
    w, x = gd.variable(gd.ones(2), name="w"), floats("n", 2, name="x")
    y = gd.identity(gd.scan(lambda _, row: (None, row @ w), None, x)[1], name="y")
    session, write = gd.Session(graph, backend), w.assign([2, 3])
    with pytest.raises(gd.UnimplementedError, match=r"w: this op is a variable.*freeze"):
        gd.to_stablehlo([x], [y], {"n": 1})
    session.run(write)
    frozen = gd.loads(gd.dumps(session.freeze([y])))
    assert_same(gd.Session(frozen, backend).run("y", {"x": [[1, 10]]}), [32])
    assert "stablehlo.dot" in gd.to_stablehlo([frozen.output("x")], [frozen.output("y")], {"n": 1})
    with pytest.raises(gd.InvalidArgumentError, match="Assign: it writes a variable"):
        session.freeze([write])


def test_the_generator_is_splitmix64():
    """The first outputs of the authors' C program, seeded with 1234567."""
    states = np.uint64(1234567) + np.full(3, keys._STEP, np.uint64).cumsum()
    assert keys._mixed(states).tolist() == [
        6457827717110365317,
        3203168211198807973,
        9817491932198370423,
    ]


def test_a_seed_fixes_the_sequence_on_both_backends(graph):
    draws = [gd.random.uniform((3,)), gd.random.uniform((3,)), gd.random.integers((3,), 0, 2**30)]

    def sequence(backend, seed):
        session = gd.Session(graph, backend, seed=seed)
        return np.array([session.run(draws) for _ in range(2)])

    first = sequence("jax", 1)
    assert_same(first, sequence("numpy", 1))
    others = [sequence("numpy", seed) for seed in (2, None, None)]
    assert len(np.unique([first, *others])) == 4 * first.size


def test_every_turn_call_and_copy_draws_afresh(graph, backend):
    with gd.Graph() as block:
        gd.random.uniform()
    noise = gd.function(lambda: gd.inline(block, {})[0])

    def turn(i, filled):
        return i + 1, gd.dynamic_update_slice(filled, gd.cond(i >= 0, noise, noise)[None], [i])

    parts = [
        gd.while_loop(lambda i, _: i + gd.random.integers((), 0, 1) < 3, turn, (0, gd.zeros(3)))[1],
        gd.scan(lambda c, _: (c, noise()), 0, length=3)[1],
        gd.stack([noise(), noise(), *gd.inline(block, {}), *gd.inline(block, {})]),
    ]
    session = gd.Session(graph, backend, seed=0)
    assert len(np.unique([np.concatenate(session.run(parts)) for _ in range(2)])) == 20


def test_the_distributions(graph):
    count = 50_000
    uniform, normal, halves, whole, dropped = gd.Session(graph, seed=0).run(
        [
            gd.random.uniform((count,), -1, 3),
            gd.random.normal((count,), 2, 3, dtype=gd.float64),
            gd.random.uniform((count,), dtype=gd.bfloat16),
            gd.random.integers((count,), -3, 4, dtype=gd.int8),
            gd.nn.dropout(gd.ones(count), 0.2),
        ]
    )
    assert scipy.stats.kstest(uniform, scipy.stats.uniform(-1, 4).cdf).pvalue > 0.001
    assert scipy.stats.kstest(normal, scipy.stats.norm(2, 3).cdf).pvalue > 0.001
    assert scipy.stats.chisquare(np.bincount(whole + 3)).pvalue > 0.001 and np.ptp(whole) == 6
    assert (
        set(dropped) == {0, 1.25}
        and scipy.stats.binomtest(int(sum(dropped == 0)), count, 0.2).pvalue > 0.001
    )
    assert abs(np.corrcoef(uniform, normal)[0, 1]) < 0.02 and float(halves.max()) == 255 / 256


def test_a_run_that_fails_midway_moves_the_sequence_on(graph, backend):
    v, i = gd.variable(0.0), gd.placeholder(gd.int32, ())
    steps, seen = [v.assign(gd.random.uniform()), gd.ones(2)[i]], set()
    session = gd.Session(graph, backend)
    for _ in range(2):
        with pytest.raises(gd.InvalidArgumentError):
            session.run(steps, {i: 5})
        seen.add(float(session.run(v)))
    assert len(seen) == 2


def test_a_py_func_cannot_wait_for_its_own_run(graph, backend):
    v, session = gd.variable(0), gd.Session(graph, backend)
    inside = gd.function(lambda: v.assign(gd.py_func(lambda: session.run(v), [], gd.int32, ())))
    with pytest.raises(gd.InvalidArgumentError, match="held by the run which called it"):
        session.run(inside())


def test_replace_keeps_the_order_of_effects(graph):
    v, p = gd.variable(0.0), floats(name="p")
    y, write, read = p * 1, v.assign(7), v.read()
    assert gd.Session(gd.replace(graph, {p: read}), "numpy").run([y.name, write.name]) == [7, 7]


def test_a_table_is_not_handed_from_segment_to_segment(graph, modules):
    table, ids = gd.variable(np.ones((100, 2), np.float32)), gd.placeholder(gd.int32, (3,))
    total = gd.function(lambda: gd.sum(table[gd.unique_values(ids)]))()
    assert gd.Session(graph).run(total, {ids: [1, 1, 2]}) == 4
    assert [100, 2] not in [
        list(type_.shape) for module in modules for type_ in module.convention.result_types
    ]
