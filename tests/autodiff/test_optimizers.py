"""The optimisers, against their published rules written in NumPy."""

from pathlib import Path

import numpy as np
import pytest
from helpers import assert_same, floats

import graphdsl as gd

SAMPLES = Path(__file__).parents[1] / "samples"


def adam(w, g, state, t):
    state["m"] = 0.9 * state.get("m", 0) + 0.1 * g
    state["v"] = 0.999 * state.get("v", 0) + 0.001 * g * g
    return w - 0.1 * state["m"] / (1 - 0.9**t) / (np.sqrt(state["v"] / (1 - 0.999**t)) + 1e-8)


def adagrad(w, g, state, t):
    state["sum"] = state.get("sum", 0.1) + g * g
    return w - 0.1 * g / (np.sqrt(state["sum"]) + 1e-7)


def momentum(w, g, state, t):
    state["velocity"] = 0.5 * state.get("velocity", 0) + g
    return w - 0.1 * state["velocity"]


RULES = {
    "SGD": (lambda **lazy: gd.optimizers.SGD(0.1, **lazy), lambda w, g, state, t: w - 0.1 * g),
    "momentum": (
        lambda **lazy: gd.optimizers.SGD(gd.constant(0.1, gd.float64), 0.5, **lazy),
        momentum,
    ),
    "Adagrad": (lambda **lazy: gd.optimizers.Adagrad(0.1), adagrad),
    "Adam": (lambda **lazy: gd.optimizers.Adam(0.1, **lazy), adam),
}


@pytest.mark.parametrize(("make", "rule"), RULES.values(), ids=RULES)
def test_on_whole_tensors_and_lazily_on_rows(graph, backend, make, rule):
    start = np.random.default_rng(0).normal(size=(7, 2))
    dense, table, fixed = (
        gd.variable(start),
        gd.variable(start),
        gd.variable(start, trainable=False),
    )
    ids = gd.placeholder(gd.int32, ("n",))
    looked_up = gd.function(lambda: gd.take(table, ids, axis=0))()
    in_loop = gd.scan(lambda _, i: (None, table[i]), None, ids[:1])[1]
    step = make(lazy=True).minimize(
        gd.sum(dense**2 * fixed) + gd.sum(looked_up**2) + gd.sum(in_loop**2)
    )
    assert isinstance(step, gd.Operation) and " = ScatterAdd" not in str(graph)
    session, rows, whole = gd.Session(graph, backend), start.copy(), start
    states = [{} for _ in range(8)]
    for t, batch in enumerate([[1, 3, 1], [-4, 0, 6], [3, 3, 3]], 1):
        session.run(step, {ids: batch})
        whole = rule(whole, 2 * whole * start, states[7], t)
        for row, count in enumerate(np.bincount(np.array(batch + batch[:1]) % 7)):
            if count:
                rows[row] = rule(rows[row], 2 * count * rows[row], states[row], t)
    with pytest.raises(gd.InvalidArgumentError, match="index 7 is out of range"):
        session.run(step, {ids: [1, 2, 7]})
    np.testing.assert_allclose(session.run([dense, table, fixed]), [whole, rows, start], rtol=1e-9)


READS = {
    "rows": lambda w, i: w[i],
    "a slice": lambda w, i: gd.dynamic_slice(w, [i], [1])[0],
    "a mask": lambda w, i: gd.sum(gd.where(gd.arange(2) == i, w, 0)),
    "rows in a branch": lambda w, i: gd.cond(i >= 0, lambda: w[i], lambda: w[0]),
}


@pytest.mark.parametrize("dtype", [gd.float32, gd.bfloat16, gd.float16])
@pytest.mark.parametrize(("make", "rule"), RULES.values(), ids=RULES)
def test_the_rule_depends_on_neither_the_read_nor_the_dtype(graph, backend, make, rule, dtype):
    i, optimizer = gd.placeholder(gd.int32, ()), make()
    ws = [gd.variable([100.0, 1.0], dtype=dtype) for _ in READS]
    steps = [optimizer.minimize(read(w, i)) for w, read in zip(ws, READS.values(), strict=True)]
    session, expected, state = gd.Session(graph, backend), np.array([100.0, 1]), {}
    for t, row in enumerate([0, 1, 1, 0, 0, 0, 0, 1, 0], 1):
        session.run(steps, {i: row})
        expected = rule(expected, np.eye(2)[row], state, t)
    rtol = 1e-5 if dtype == gd.float32 else 0
    for found in session.run(ws):
        np.testing.assert_allclose(*(x.astype(dtype).astype("f8") for x in (found, expected)), rtol)


def test_small_steps_add_up_in_16_bits_and_an_assignment_wins(graph, backend):
    w = gd.variable(1.0, dtype=gd.bfloat16)
    step, session = gd.optimizers.Adam(1e-3).minimize(w * w), gd.Session(graph, backend)
    for _ in range(200):
        session.run(step)
    assert abs(float(session.run(w)) - 0.8085) < 2**-8  # what the rule gives in float64
    session.run(w.assign(8.0))
    session.run(step)
    assert session.run(w) == 8


def test_each_variable_counts_its_own_steps(graph, backend):
    a, b, optimizer = gd.variable(0.0), gd.variable(0.0), gd.optimizers.Adam(1.0)
    steps, session = [optimizer.minimize(v * 1) for v in (a, b)], gd.Session(graph, backend)
    for _ in range(1000):
        session.run(steps[0])
    session.run(steps[1])
    np.testing.assert_allclose(session.run(b), -1, rtol=1e-5)


def test_no_gradient_and_no_epsilon_is_no_step(graph, backend):
    w = gd.variable([1.0, 1.0])
    optimizers = gd.optimizers.Adam(0.5, epsilon=0), gd.optimizers.Adagrad(0.25, 0, 0)
    session = gd.Session(graph, backend)
    session.run([each.minimize(w * [1, 0]) for each in optimizers])
    np.testing.assert_allclose(session.run(w), [0.25, 1], rtol=1e-5)


def test_training_goes_on_from_a_checkpoint_with_one_count_and_no_float32_copy(graph, backend):
    """The sample is from three such steps at 3f8f93f."""
    w = gd.variable([1.0, 2.0], "w")
    half = gd.variable([1.0, 2.0], "half", dtype=gd.bfloat16)
    step = gd.optimizers.Adam(0.1).minimize(gd.sum(w * w) + gd.sum(half))
    session = gd.Session(graph, backend)
    session.restore(SAMPLES / "v1-adam.safetensors")
    before = session.run(half).astype(np.float32)
    session.run(step)
    expected, state = np.array([1.0, 2]), {}
    for t in range(1, 5):
        expected = adam(expected, 2 * expected, state, t)
    np.testing.assert_allclose(session.run(w), expected, rtol=1e-5)
    assert_same(session.run(half), before - 0.1)
    assert session.run(["Adam.state/w/steps", "Adam.state/half/steps"]) == [4, 4]


def test_training_inside_a_loop(graph, backend):
    w, optimizer = gd.variable(0.0), gd.optimizers.Adam(0.1)
    doubled = w * 2  # read before the loop, so the same in every turn

    def turn(i):
        optimizer.minimize((w - 3) ** 2)
        return i + 1 + 0 * gd.astype(gd.gradients(doubled * 1, [w])[0], gd.int32)

    session = gd.Session(graph, backend)
    session.run(gd.while_loop(lambda i: i < 20, turn, (0,)))
    expected, state = 0.0, {}
    for t in range(1, 21):
        expected = adam(expected, 2 * (expected - 3), state, t)
    np.testing.assert_allclose(session.run(w), expected, rtol=1e-5)


def test_given_gradients_and_half_precision(graph):
    w = gd.variable([1.0], dtype=gd.float16)
    step = gd.optimizers.Adam(0.25).apply_gradients([(gd.constant([1e-4], gd.float16), w)])
    session = gd.Session(graph, "numpy")
    session.run(step)
    assert_same(session.run(w), [0.75], np.float16)
    with pytest.raises(gd.ValidationError, match="no trainable variable"):
        gd.optimizers.SGD().minimize(floats())
    with pytest.raises(gd.ValidationError, match="no gradient for any"):
        gd.optimizers.SGD().minimize(gd.floor(w))


@pytest.mark.parametrize(
    "value", [-1, float("nan"), float("inf"), pytest.param(10**400, id="huge")]
)
@pytest.mark.parametrize(
    ("optimizer", "setting"),
    [
        (gd.optimizers.SGD, "learning_rate"),
        (gd.optimizers.SGD, "momentum"),
        (gd.optimizers.Adagrad, "initial_accumulator"),
        (gd.optimizers.Adagrad, "epsilon"),
        (gd.optimizers.Adam, "epsilon"),
        (gd.embedding.SGD, "learning_rate"),
        (gd.embedding.Adam, "epsilon"),
    ],
    ids=lambda each: getattr(each, "__name__", each),
)
def test_an_optimiser_refuses_a_setting_that_would_spoil_the_weights(optimizer, setting, value):
    with pytest.raises(gd.ValidationError, match=f"{optimizer.__name__}: {setting} must be"):
        optimizer(**{setting: value})


def test_a_float32_copy_renumbers_no_state_and_a_restore_drops_it(graph, tmp_path):
    w, u = gd.variable(1.0, "w", dtype=gd.bfloat16), gd.variable(1.0, "u")
    gd.Session(graph, "numpy").save(path := tmp_path / "weights.safetensors")
    step, session = gd.optimizers.SGD(1e-3).minimize(w * 1), gd.Session(graph, "numpy")
    for _ in range(2):
        session.restore(path)
        session.run(step)
        assert session.run(["w", "w/master"]) == [1, np.float32(0.999)]
    gd.optimizers.SGD(0.1, 0.9).minimize(u * 1)
    assert "SGD.state/u/velocity" in graph


@pytest.mark.parametrize("scale", [1, 1e-8])
def test_a_gradient_through_a_float16_product_neither_overflows_nor_vanishes(graph, backend, scale):
    w, x = gd.variable([1.0], dtype=gd.float16), gd.ones((70_000, 1), dtype=gd.float16)
    step = gd.optimizers.Adam(0.25).minimize(gd.sum(x @ w, dtype=gd.float32) * scale)
    session = gd.Session(graph, backend)
    session.run(step)
    assert session.run(w) == 0.75
