"""No job recurses over a graph's depth, and none does more for each input as an op gets wider."""

import cProfile
import gc

import numpy as np
import pytest
from helpers import assert_same, floats
from large_graphs import chain, fan, forget, jobs

import graphdsl as gd

GRAPHS = "load .gdsl", "load .safetensors", "extract", "simplify", "expand", "freeze"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "size", "ops", "expected"),
    [(chain, 2000, 2002, [501, 501]), (fan, 300, 303, [1] * 600)],
)
def test_every_job(build, size, ops, expected, tmp_path):
    made = {name: job() for name, job in jobs(build, size, tmp_path).items()}
    feeds = {x.name: [1, 1] for x in made["build"].inputs}
    assert_same(made["run with NumPy"], expected)
    for name in (*GRAPHS, "replace", "inline"):
        found = gd.Session(made[name], "numpy").run("y", feeds if name in GRAPHS else {})
        assert_same(found, expected)
    assert (
        made["print"].count(" = ") - made["print"].count("size $")
        == len(made["to_networkx"])
        == ops
    )
    assert made["summarize"].total.ops == made["draw"].dot.count("fillcolor") == ops
    assert not made["diff, equal"] and len(made["diff, changed"].changed) == 1
    for text in made["to_stablehlo"], made["plan and lower for JAX"]:
        assert f"-> (tensor<{len(expected)}xf32>)" in text
    gradients = made["gradients"]
    found = gd.Session(gradients[0].op.env, "numpy").run(gradients, feeds)
    assert_same(np.concatenate(found), [1] * len(expected))


@pytest.fixture(autouse=True)
def few_objects():
    """Hides what other tests left from the collections that `calls` makes."""
    gc.freeze()
    yield
    gc.unfreeze()


def calls(job):
    """A measure of work that, unlike a time, is the same in every run."""
    forget()
    with cProfile.Profile() as profile:
        job()
    return sum(entry.callcount for entry in profile.getstats())


def test_every_job_is_linear_in_width(tmp_path):
    narrow, wide = (jobs(fan, width, tmp_path) for width in (25, 100))
    for job in jobs(fan, 2, tmp_path).values():
        job()  # for the imports
    counts = [{name: calls(job) for name, job in each.items()} for each in (narrow, wide)]
    assert [name for name in narrow if counts[1][name] > 4.4 * counts[0][name]] == []


def inline_with_sizes_to_solve(width):
    xs = [floats(gd.dim(f"n{i}") + 1) for i in range(width)]
    gd.concat(xs)
    return lambda: gd.inline(xs[0].op.env, dict.fromkeys(xs, np.ones(3, np.float32)))


def replace_with_the_outputs_of_one_op(width):
    xs = [floats(2) for _ in range(width)]
    gd.concat(xs)
    news = dict(zip(xs, gd.unstack(gd.stack(xs)), strict=True))
    return lambda: gd.replace(xs[0].op.env, news)


def differentiate_a_shift_register(width):
    xs = [floats() for _ in range(width)]
    last, _ = gd.scan(lambda carry, row: ([carry[0] * row, *carry[:-1]], ()), xs, floats(3))
    return lambda: gd.gradients(last[0], xs[:1])


def summarize_many_calls_of_a_long_function(count):
    long = gd.function(lambda x: sum([x] * count))
    y = floats(2)
    for _ in range(count):
        y = long(y)
    return lambda: gd.summarize(y.op.env)


def build_with_a_requirement_on_each_input(width):
    xs = [floats(f"n{i}", *[1] * 7) for i in range(width)]
    return lambda: gd.stack(xs)


@pytest.mark.parametrize(
    "prepare",
    [
        inline_with_sizes_to_solve,
        replace_with_the_outputs_of_one_op,
        differentiate_a_shift_register,
        summarize_many_calls_of_a_long_function,
        build_with_a_requirement_on_each_input,
    ],
)
def test_work_is_linear(prepare):
    counts = []
    for size in (25, 100):
        with gd.Graph():
            counts.append(calls(prepare(size)))
    assert counts[1] < 4.4 * counts[0]


def test_a_gradient_goes_round_the_carries_of_a_scan(graph):
    xs = [floats() for _ in range(3)]
    last, _ = gd.scan(lambda c, row: ([c[1], c[2], c[0] * row], ()), xs, np.float32([2, 3, 5, 7]))
    slopes = [gd.gradients(last[2], [x])[0] for x in xs]  # last[2] is xs[0] * 2 * 7
    assert gd.Session(graph, "numpy").run(slopes, dict.fromkeys(xs, 1)) == [14, 0, 0]
