"""Feeds, fetches, caching and the ends of a session."""

import collections
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from helpers import assert_same, floats, next_line

import graphdsl as gd
from graphdsl.extend import Input, Op, result


def test_results_come_back_in_the_structure_of_the_fetches(graph, backend):
    x = floats(2, name="x")
    y = gd.identity(x + 1, name="y")
    Pair = collections.namedtuple("Pair", "a b")
    fetches = {"list": [y, "y:0", y.op], "pair": Pair("x", (gd.constant(7),)), "none": []}
    got = gd.Session(graph, backend).run(fetches, {"x": [1, 2]})
    np.testing.assert_equal(
        got, {"list": [[2, 3], [2, 3], None], "pair": ([1, 2], (7,)), "none": []}
    )
    assert type(got["pair"]) is Pair and type(got["pair"].b[0]) is np.ndarray


def test_only_what_the_fetches_need_runs(graph, backend):
    x, unused = floats(2), floats(2)
    middle = x + unused
    y = middle * 2
    assert_same(gd.Session(graph, backend).run(y, {middle: [1, 2]}), [2, 4])


def test_a_constant_and_one_of_several_outputs_can_be_fed(graph, backend):
    c = gd.constant([1, 2, 3, 4])
    first, second = gd.split(c, 2)
    session = gd.Session(graph, backend)
    assert_same(session.run(first + second, {first: [10, 20]}), [13, 24])
    assert_same(session.run(second, {c: [5, 6, 7, 8]}), [7, 8])


def test_control_dependencies_and_fetched_operations_run(graph, backend):
    index = gd.placeholder(gd.int32, ())
    checked = gd.take([1, 2], index)
    with graph.scope.with_control_dependencies([checked]):
        one = gd.constant(1)
    session = gd.Session(graph, backend)
    for fetch in (one + 1, checked.op):
        with pytest.raises(gd.InvalidArgumentError, match="index 2 is out of range"):
            session.run(fetch, {index: 2})
    assert session.run([one, checked.op], {index: 1}) == [1, None]


def test_results_share_no_memory_with_the_graph_or_the_feeds(graph, backend):
    weights, fed = np.ones(2000, np.float32), np.ones(2, np.float32)
    c, x = gd.constant(weights), floats(2)
    weights[:] = 5
    session = gd.Session(graph, backend)
    for value in session.run([c, x, gd.identity(x)], {x: fed}):
        value[:] = 9
    assert session.run(c).max() == fed.max() == 1


@pytest.mark.parametrize(
    ("dtype", "value", "expected"),
    [
        ("float32", np.array([0.1]), [np.float32(0.1)]),
        ("float32", [1], [1.0]),
        ("float64", [0.1], [0.1]),
        ("int8", np.array([-128]), [-128]),
        ("uint64", [2**64 - 1, 0], [2**64 - 1, 0]),
        ("int32", [], []),
        ("int64", [1], [1]),
        ("int32", np.arange(4, dtype=">i4")[::-2], [3, 1]),
        ("float32", jax.numpy.arange(2), [0, 1]),
    ],
)
def test_feeds_convert(graph, backend, dtype, value, expected):
    x = gd.placeholder(dtype, [None])
    assert_same(gd.Session(graph, backend).run(+x, {x: value}), expected, dtype)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ([1.0, 2.0], "it is float32, which does not convert to int8"),
        ([True, False], "it is bool"),
        (["a", "b"], "it is string"),
        ([1, 128], "128 does not fit in int8"),
        ([1, 2**80], "does not fit in int8"),
        (None, "NoneType"),
        (gd.ops.Const.create(gd.Graph().scope, 1).output, "no value yet"),
        ([[1], [2, 3]], "rows differ"),
        ([1, 2, 3], r"shape \[3\]: axis 0 is 3, not 2"),
        ([[1, 2]], r"shape \[1, 2\], with another number of axes"),
    ],
)
def test_bad_feeds_name_the_op_its_type_and_its_line(graph, backend, value, message):
    line = next_line()
    x = gd.placeholder(gd.int8, [2], name="x")
    session = gd.Session(graph, backend)
    for call in (lambda v: session.run([-x], {x: v}), session.compile([x], [-x])):
        with pytest.raises(
            gd.InvalidArgumentError, match=rf":{line}: x: the feed for int8\[2\].*{message}"
        ):
            call(value)
        assert_same(np.asarray(call([1, 2])[0]), [-1, -2], np.int8)


def test_every_missing_feed_is_listed(graph, backend):
    total = floats(2, name="a") + floats(2, name="b")
    with pytest.raises(gd.InvalidArgumentError) as caught:
        gd.Session(graph, backend).run(total)
    assert [each.op_name for each in caught.value.diagnostics] == ["a", "b"]


def test_two_feeds_that_disagree_are_both_named(graph, backend):
    x, y = floats("n", name="x"), floats(2, "n", name="y")
    message = r"(?s)y: .*axis 1 is 4, which n cannot be.*n is 3 in the feed \[3\] for 'x'"
    with pytest.raises(gd.InvalidArgumentError, match=message):
        gd.Session(graph, backend).run(x + y, {x: np.ones(3), y: np.ones((2, 4))})


def test_the_first_index_error_is_reported_with_its_op(graph, backend):
    i = gd.placeholder(gd.uint64, [None])
    line = next_line()
    short = gd.take(np.arange(3), i)
    long = gd.take(np.arange(5), i)
    session = gd.Session(graph, backend)
    with pytest.raises(
        gd.InvalidArgumentError, match=f":{line}: Take: index {2**64 - 1} is out of range"
    ):
        session.run([long, short], {i: [0, 2**64 - 1]})
    with pytest.raises(gd.InvalidArgumentError, match=r"Take_1: index 5 .* size 5"):
        session.compile([i], [long])(np.uint64([5]))
    assert_same(session.run(short, {i: [2, 0]}), [2, 0])


def test_wrong_uses_of_a_session(graph):
    x = floats(name="x")
    with gd.Graph():
        foreign = floats()
    session = gd.Session(graph)
    for call, message in [
        (lambda: session.run(foreign), "another graph"),
        (lambda: session.run(x, {foreign: 1}), "another graph"),
        (lambda: session.run(np.ones(2)), "not a ndarray"),
        (lambda: session.run(x, [1]), "feeds are a dict"),
        (lambda: session.run(x, {x: 1, "x": 2}), "fed twice"),
        (lambda: session.run(x, {x.op: 1}), "not an operation"),
        (lambda: session.run(x, {x: 1}, timeout=-1), "number of seconds"),
        (lambda: session.compile(x, [x]), "given as lists"),
        (lambda: session.compile([x], [x])(), "takes 1 arrays"),
        (lambda: gd.Session(graph, platform=3), "a platform is a name"),
        (lambda: gd.to_stablehlo([x], [x], [2]), "sizes are a dict"),
        (lambda: gd.Session(graph, backend="torch"), "backend must be"),
    ]:
        with pytest.raises(gd.InvalidArgumentError, match=message):
            call()
    with pytest.raises(gd.NotFoundError, match="the devices are 0"):
        gd.Session(graph, device=99)
    with pytest.raises(gd.UnavailableError, match="'abacus'"):
        gd.Session(graph, platform="abacus")


def test_a_session_validates_only_what_it_runs(backend):
    with gd.Graph(defer_errors=True) as graph:
        good, bad = gd.constant([1, 2]) + 1, gd.constant([1, 2]) + np.arange(3)
    session = gd.Session(graph, backend)
    with pytest.raises(gd.ValidationError, match="broadcast"):
        session.run(-bad)
    assert_same(session.run(good), [2, 3])


def test_one_compile_per_shape(graph, modules):
    x = floats("n", name="x")
    y = gd.identity(x * 2, name="y")
    session = gd.Session(graph)
    for size in (2, 3, 2, 3):
        session.run(y, {x: np.ones(size)})
        session.run(["y"], {"x": [1] * size})
        session.compile([x], [y])(jax.numpy.ones(size))
        gd.exp(y)  # a new op invalidates nothing
    assert len(modules) == 2


def test_threads_share_a_session_and_its_compiles(graph, modules):
    x = floats("n")
    y, session = gd.sum(x), gd.Session(graph)
    sizes = [1, 2, 3] * 40
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda size: session.run(y, {x: np.ones(size)}), sizes)) == sizes
    assert len(modules) == 3


def test_weights_go_to_the_device_once_and_stay_out_of_the_text(graph, modules, monkeypatch):
    x = floats("n", 100)
    y, session = x @ np.full((100, 100), 2, np.float32), gd.Session(graph)
    sent, put = [], jax.device_put
    monkeypatch.setattr(
        jax, "device_put", lambda value, *args: sent.append(value) or put(value, *args)
    )
    for size in (1, 2, 1):
        assert session.run(y, {x: np.ones((size, 100))}).max() == 200
    assert len(sent) == 1 and all(len(module.text) < 2000 for module in modules)


def test_compile_gives_device_arrays_with_all_their_bits(graph):
    x = gd.placeholder(gd.int64, ["n"])
    step = gd.Session(graph).compile([x], [x + 1, x])
    once, same = step([2**40])
    assert isinstance(once, jax.Array) and isinstance(same, jax.Array)
    assert_same(np.asarray(step(once)[0]), [2**40 + 2], np.int64)
    assert not jax.config.jax_enable_x64


def test_work_goes_to_the_chosen_device(graph):
    x = floats(2)
    here = x + 1
    with graph.scope.with_device(1):
        there = here * 2
    first, second = jax.devices()[:2]
    results = gd.Session(graph).compile([x], [here, there, there - 1])(
        jax.device_put(np.float32([1, 2]), second)
    )
    assert [each.device for each in results] == [first, second, first]
    assert results[2].tolist() == [3, 5]
    assert gd.Session(graph, device=1).compile([x], [here])([1, 2])[0].device == second


started, resume = threading.Event(), threading.Event()


class Pause(Op):
    x: Input
    y: gd.Output = result()

    def infer(self):
        return self.x.type

    def reference(self, x):
        started.set()
        assert resume.wait(30)
        return x


def test_closing_cancels_a_run_and_refuses_the_next(graph, backend):
    y = Pause.create(graph.scope, 1).y + 1
    session = gd.Session(graph, backend)
    started.clear(), resume.clear()
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(session.run, y)
        assert started.wait(30)
        session.close()
        resume.set()
        assert isinstance(running.exception(30), gd.CancelledError)
    with pytest.raises(gd.FailedPreconditionError, match="closed"):
        session.run(y)


def test_a_timeout_ends_a_run_and_the_session_goes_on(graph, backend):
    y, session = gd.constant(1) + 1, gd.Session(graph, backend)
    with pytest.raises(gd.DeadlineExceededError):
        session.run(y, timeout=0)
    assert session.run(y, timeout=60) == 2


def test_importing_building_and_numpy_runs_load_nothing_heavy():
    code = """
import sys, graphdsl as gd
with gd.Graph() as g:
    x = gd.placeholder("float32", [2])
gd.to_stablehlo([x], [x + 1]), gd.Session(g, "numpy").run(x + 1, {x: [1, 2]})
print(*{"jax", "hypothesis", "scipy", "ml_dtypes"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", code], env=os.environ, text=True) == "\n"


@pytest.mark.parametrize(
    "option", ["queue_capacity", "dump_limit", "embedding_budget", "fast_math", "device"]
)
def test_a_bad_option_points_to_the_users_line(graph, option):
    with pytest.raises(gd.InvalidArgumentError) as caught:
        gd.Session(graph, "numpy", **{option: -1})
    assert caught.value.diagnostics[0].file == __file__
