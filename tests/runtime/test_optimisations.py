"""Each optimisation against the graph as built, and the cache of compiled programs."""

import os
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
from helpers import floats
from hypothesis import given, settings, strategies as st

import graphdsl as gd
from graphdsl.passes import repeats
from graphdsl.runtime.xla import compile_options, link
from graphdsl.testing import graphs, op_cases
from graphdsl.testing.arrays import disagreement

NAMES = [
    "reuse_blocks",
    "quick_compile",
    "unroll_depthwise",
    "eigen_convolutions",
    "unroll_extrema",
]


def only(name):
    return {each: each == name for each in NAMES}


def compiled_by(graph, optimize, fetches, feeds):
    """The results, and the text of each module that XLA was given."""
    with mock.patch.object(link, "lowered", wraps=link.lowered) as spy:
        results = gd.Session(graph, optimize=optimize).run(fetches, feeds)
    return results, [call.args[0].text for call in spy.call_args_list]


def assert_agrees(graph, optimize, fetches, feeds):
    results, texts = compiled_by(graph, optimize, fetches, feeds)
    as_built = gd.Session(graph, optimize=False).run(fetches, feeds)
    for pair in zip(results, as_built, strict=True):
        assert not disagreement(*(np.array(x, object) if type(x) is bytes else x for x in pair))
    return texts


@pytest.mark.slow
@settings(max_examples=4 * settings().max_examples)
@given(graphs())
def test_all_of_them_on_random_graphs(case):
    assert_agrees(case.graph, True, case.fetches, case.feeds)


@given(st.sampled_from([gd.ops.Conv, gd.ops.ConvTranspose, gd.ops.ConvKernel]).flatmap(op_cases))
def test_eigen_convolutions(case):
    assert_agrees(case.graph, only("eigen_convolutions"), case.fetches, case.feeds)


@pytest.mark.slow
@settings(max_examples=2 * settings().max_examples)
@given(data=st.data())
def test_unroll_depthwise(data):
    rank, name = data.draw(st.integers(1, 3)), "unroll_depthwise"

    def each_axis(low, high):
        return data.draw(st.tuples(*[st.integers(low, high)] * rank))

    dtype = data.draw(st.sampled_from([gd.float32, gd.float16, gd.bfloat16, gd.float64]))
    channels, multiplier = data.draw(st.integers(2, 3)), data.draw(st.integers(1, 2))
    pairs = list(zip(each_axis(0, 2), each_axis(0, 2), strict=True))
    padding = data.draw(st.sampled_from(["SAME", "VALID", pairs]))
    rng = np.random.default_rng(0)
    kernel = rng.integers(-2, 3, (*each_axis(1, 3), 1, channels * multiplier))
    with gd.Graph() as graph:
        x = gd.placeholder(dtype, [*[None] * (rank + 1), channels])
        y = gd.nn.conv(
            x, gd.constant(kernel, dtype), each_axis(1, 3), padding, each_axis(1, 2), channels
        )
    feeds = {x: rng.integers(-3, 4, (2, *each_axis(5, 7), channels))}
    (text,) = assert_agrees(graph, only(name), [y], feeds)
    assert "stablehlo.convolution" not in text
    assert "stablehlo.convolution" in compiled_by(graph, {name: False}, y, feeds)[1][0]


@pytest.mark.slow
@settings(max_examples=2 * settings().max_examples)
@given(
    name=st.sampled_from(["max", "min"]),
    dtype=st.sampled_from([gd.float32, gd.float16, gd.float64, gd.int8, gd.uint32, gd.int64]),
    length=st.integers(33, 130) | st.sampled_from([64, 1023, 1024]),
    keepdims=st.booleans(),
    outlier=st.sampled_from([0, 100, np.nan, np.inf, -np.inf]),
)
def test_unroll_extrema(name, dtype, length, keepdims, outlier):
    rows = np.random.default_rng(0).integers(1, 100, (length, length)).astype(dtype)
    # On the diagonal, so that each place decides one row.
    np.fill_diagonal(rows, outlier if rows.dtype.kind == "f" else {"max": 100, "min": 0}[name])
    with gd.Graph() as graph:
        x = gd.placeholder(dtype, ("n", "m"))
        y = getattr(gd, name)(x, axis=-1, keepdims=keepdims)
    with mock.patch.object(compile_options, "shuns_library_reductions", return_value=True):
        result, (text,) = compiled_by(graph, only("unroll_extrema"), y, {x: rows})
        assert "stablehlo.slice" in text
        _, (text,) = compiled_by(graph, {"unroll_extrema": False}, y, {x: rows})
        assert "stablehlo.slice" not in text
    expected = getattr(np, name)(rows, axis=-1, keepdims=keepdims)
    np.testing.assert_array_equal(result, expected, strict=True)


@pytest.fixture(scope="module")
def small_blocks():
    with mock.patch.object(repeats, "LEAST_WEIGHTS", 16):
        yield


def layers(x, count, step=lambda x, i: gd.tanh(x), weight=gd.constant):
    rng, made = np.random.default_rng(0), []
    for i in range(count):
        x = step(x @ weight(rng.normal(0, 0.5, (4, 4)).astype(np.float32)), i)
        made.append(x)
    return made


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("weight", [gd.constant, gd.variable])
def test_a_repeated_block_is_compiled_once(graph, weight):
    x = floats("n", 4)
    y, feeds = layers(x, 12, weight=weight)[-1], {x: np.ones((2, 4))}
    texts = assert_agrees(graph, only("reuse_blocks"), [y], feeds)
    assert sum(text.count("dot_general") for text in texts) == 1
    assert compiled_by(graph, {"reuse_blocks": False}, y, feeds)[1][0].count("dot_general") == 12


STEPS = {
    "its own literal": lambda x, i, first: gd.tanh(x) * (1 + i % 3),
    "the input": lambda x, i, first: gd.tanh(x) + first,
    "a size": lambda x, i, first: gd.tanh(x) / first.shape[0],
    "an odd one out": lambda x, i, first: gd.sin(x) if i == 9 else gd.tanh(x),
    "an index": lambda x, i, first: gd.take(gd.tanh(x), gd.argsort(first[0]), axis=1),
    "a branch": lambda x, i, first: gd.cond(gd.sum(x) > 0, lambda: gd.tanh(x), lambda: gd.cos(x)),
}


@pytest.mark.slow
@pytest.mark.usefixtures("small_blocks")
@given(st.sampled_from(list(STEPS)), st.integers(8, 12), st.sets(st.integers(0, 7), max_size=2))
def test_blocks_that_only_look_alike(step, count, also_fetched):
    with gd.Graph() as graph:
        x = floats("n", 4)
        made = layers(x, count, lambda y, i: STEPS[step](y, i, x))
    fetches = [made[-1], *(made[i] for i in also_fetched)]
    assert_agrees(graph, True, fetches, {x: np.random.default_rng(1).normal(size=(3, 4))})


@pytest.mark.usefixtures("small_blocks")
def test_a_failure_in_a_shared_program_names_its_own_block(graph):
    x, index = floats(1, 4), gd.placeholder(gd.int32, (12, 4))
    rows = gd.unstack(index)

    def step(x, i):
        with gd.name_scope(f"layer{i}"):
            return gd.take(x, rows[i], axis=1)

    y, picks = layers(x, 12, step)[-1], np.zeros((12, 4), np.int32)
    assert len(compiled_by(graph, True, y, {x: np.ones((1, 4)), index: picks})[1]) == 2
    picks[7] = 9
    with pytest.raises(gd.InvalidArgumentError, match="layer7/"):
        gd.Session(graph).run(y, {x: np.ones((1, 4)), index: picks})


@pytest.mark.parametrize("optimize", [1, None, {"fold": True}, {"reuse_blocks": "no"}])
def test_a_wrong_choice_lists_the_names(graph, optimize):
    with pytest.raises(gd.InvalidArgumentError, match=", ".join(map(repr, NAMES))):
        gd.Session(graph, optimize=optimize)


@pytest.mark.slow
def test_a_second_process_takes_its_program_from_the_cache(tmp_path):
    code = """
import sys, jax, graphdsl as gd
with gd.Graph() as graph:
    x = gd.placeholder(gd.float32, ("n",))
session, hits = gd.Session(graph), []
session.run(-x, {x: [1]})  # the cache may be turned on late
gd.use_compile_cache(sys.argv[1])
jax.monitoring.register_event_listener(lambda event, **_: hits.append(event.endswith("cache_hits")))
print(session.run(x * float(sys.argv[2]), {x: [1, 2]}), sum(hits))
"""

    def run(factor):
        command = [sys.executable, "-c", code, tmp_path / "new" / "cache", factor]
        return subprocess.check_output(command, env=os.environ, text=True).strip()

    assert [run("2"), run("2"), run("3")] == ["[2. 4.] 0", "[2. 4.] 1", "[3. 6.] 0"]


@pytest.mark.slow
def test_a_loop_comes_from_the_cache_and_can_still_be_stopped(tmp_path):
    code = """
import sys, jax, graphdsl as gd
gd.use_compile_cache(sys.argv[1])
with gd.Graph() as graph:
    x = gd.placeholder(gd.float32, ())
    (y,) = gd.while_loop(lambda v: v < 100, lambda v: (v * 2,), (x,))
    z, _ = gd.scan(lambda v, _: (gd.sin(v), ()), gd.full(10_000, x), length=100_000)
session, hits = gd.Session(graph), []
jax.monitoring.register_event_listener(lambda event, **_: hits.append(event.endswith("cache_hits")))
print(session.run(y, {x: 1}), sum(hits))
for fetch, start in (y, 0), (z, 1):
    try:
        session.run(fetch, {x: start}, timeout=1.5)
    except gd.DeadlineExceededError:
        print("stopped", sum(hits))
"""
    command = [sys.executable, "-c", code, tmp_path]
    runs = [subprocess.check_output(command, env=os.environ, text=True).split() for _ in range(2)]
    assert [" ".join(each) for each in runs] == [
        "128.0 0 stopped 0 stopped 0",
        "128.0 1 stopped 1 stopped 2",
    ]


def test_a_cache_cannot_be_a_file(tmp_path):
    (path := tmp_path / "file").write_text("kept")
    with pytest.raises(gd.GraphError, match="file"):
        gd.use_compile_cache(path)
    assert path.read_text() == "kept"


@pytest.mark.parametrize("is_transposed", [False, True])
def test_weights_on_left(graph, modules, is_transposed):
    rng = np.random.default_rng(0)
    weight, x = rng.standard_normal((256, 300), np.float32), floats(2, "n", 256)
    y = x @ (gd.constant(weight.T.copy()).mT if is_transposed else gd.constant(weight))
    session = gd.Session(graph)
    for rows in (4, 40, 5):  # the last is padded
        values = rng.standard_normal((2, rows, 256), np.float32)
        wanted = values.astype(np.float64) @ weight
        np.testing.assert_allclose(session.run(y, {x: values}), wanted, atol=1e-4)
    many = (300, 256) if is_transposed else (256, 300)
    assert [[w.shape for w in m.weights] for m in modules] == [[(300, 256)], [many], [(300, 256)]]
    assert len(session._placement.device(0)._weights) == 2 - is_transposed
