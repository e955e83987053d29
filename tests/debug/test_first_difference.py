"""gd.debug.first_difference and compare."""

import numpy as np
import pytest

import graphdsl as gd

X = {"x": np.float32([1, 2, 3])}


def session(body, backend="numpy"):
    with gd.Graph() as graph:
        gd.identity(body(gd.placeholder(gd.float32, ["n"], name="x")), name="y")
    return gd.Session(graph, backend, seed=0)


def test_constants_and_variables_are_passed_over(backend):
    for make in gd.constant, gd.variable:
        a, b = (session(lambda x, w=w, f=make: gd.exp(-x * f(w)), backend) for w in (2.0, 2.01))
        assert gd.debug.first_difference(a, b, "y", X) is a.graph.operation("Multiply")
        assert gd.debug.first_difference(a, b, "y", X, rtol=0.1, atol=0) is None


def test_the_turn_of_a_loop_is_named(backend):
    def looped(limit):
        return session(
            lambda x: gd.while_loop(
                lambda v: v[0] < 9, lambda v: (gd.minimum(v + 1, limit),), (x,)
            )[0],
            backend,
        )

    found = gd.debug.compare(looped(20.0), looped(9.5), "y", X)
    assert found.op.name == "While/body/Minimum" and found.call == 6


def test_arrays_of_another_runtime():
    ours = session(lambda x: gd.cumulative_sum(gd.square(x)))
    assert gd.debug.compare(ours, {"Square:0": [1, 4, 9], "y": [1, 5, 14]}, "y", X) is None
    found = gd.debug.compare(ours, {"Square": [1, 4, 9], "y": [1, 5, np.nan]}, "y", X)
    assert found.op.name == "y" and "at [2] it has 14.0 against nan" in found.reason
    assert "[3] against [2]" in gd.debug.compare(ours, {"y": [1, 5]}, "y", X).reason
    with pytest.raises(gd.InvalidArgumentError, match="no array is named after"):
        gd.debug.compare(ours, {"z": 1}, "y", X)


def test_integers_must_be_equal():
    ours = session(lambda x: gd.astype(x, gd.int64) + 2**60)
    assert "by up to 1" in gd.debug.compare(ours, {"y": np.int64([1, 2, 4]) + 2**60}, "y", X).reason


def test_a_gradient_that_is_all_rounding_is_no_difference():
    def body(x):
        shift = gd.constant(0.5)
        return gd.gradients(gd.sum(gd.nn.softmax(x + shift) * x), [shift])[0]

    feeds = {"x": np.random.default_rng(0).normal(size=999)}
    assert gd.debug.first_difference(session(body, "jax"), session(body), "y", feeds) is None


def test_the_sessions_stay_as_they_were():
    a, b = (session(lambda x: gd.variable(0.0, name="v").assign_add(gd.sum(x))) for _ in "ab")
    assert gd.debug.first_difference(a, b, "y", X) is None and a.run("y", X) == b.run("y", X) == 6
    assert gd.debug.first_difference(a, session(lambda x: gd.sum(x)), "y", X).name == "y"


def test_a_fetched_constant_or_variable_is_compared():
    def held(make, value):
        with gd.Graph() as graph:
            make(value, name="y")
        return gd.Session(graph, "numpy")

    for make in gd.constant, gd.variable:
        assert (
            gd.debug.compare(held(make, 1.0), held(make, 2.0), "y").reason
            == "it is 1.0 against 2.0"
        )
        assert gd.debug.compare(held(make, 1.0), held(make, 1.0), "y") is None
    assert gd.debug.compare(held(gd.constant, 1.0), {"y": 3}, "y").op.name == "y"


def test_an_array_that_is_not_compared_is_named():
    with pytest.warns(UserWarning, match="1 of the arrays: 'square'"):
        assert gd.debug.compare(session(gd.square), {"square": 0, "y": [1, 4, 9]}, "y", X) is None


@pytest.mark.parametrize("factor", [0, 2])
def test_earlier_rounding_does_not_hide_a_fault(factor):
    def centred(scale):
        def body(x):
            x = gd.astype(x, gd.bfloat16)
            return (x - gd.mean(x)) * scale

        return session(body)

    feeds = {"x": np.random.default_rng(0).normal(50, size=99)}
    assert gd.debug.first_difference(centred(1), centred(factor), "y", feeds).name == "Multiply"
