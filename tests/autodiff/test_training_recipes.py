"""AdamW, clipping and schedules, against optax's formulas written in NumPy."""

import numpy as np
import pytest
from helpers import assert_same, floats, run

import graphdsl as gd
from graphdsl.optimizers import SGD, Adagrad, AdamW, clip_by_global_norm, global_norm, warmup_cosine


def scheduled(t, start, peak, warmup, last, end=0.0, exponent=1.0):
    if t < warmup:
        return start + (peak - start) * t / warmup
    cosine = (1 + np.cos(np.pi * (min(t, last) - warmup) / (last - warmup))) / 2
    return peak * ((1 - end / peak) * cosine**exponent + end / peak)


def adamw(w, g, state, t, rate, decay):
    state["m"] = 0.9 * state.get("m", 0) + 0.1 * g
    state["v"] = 0.999 * state.get("v", 0) + 0.001 * abs(g) ** 2
    m, v = state["m"] / (1 - 0.9 ** (t + 1)), state["v"] / (1 - 0.999 ** (t + 1))
    return w - rate * (m / (np.sqrt(v) + 1e-8) + decay * w)


def adagrad(w, g, state, t, rate, decay):
    state["sum"] = state.get("sum", 0.1) + abs(g) ** 2
    return w - rate * g / (np.sqrt(state["sum"]) + 1e-7)


RULES = {
    "AdamW": (lambda r: AdamW(r, weight_decay=0.5, mask=lambda v: v.rank > 1, lazy=True), adamw),
    "Adagrad": (Adagrad, adagrad),
    "SGD": (SGD, lambda w, g, state, t, rate, decay: w - rate * g),
}


@pytest.mark.parametrize("backend", ["numpy", pytest.param("jax", marks=pytest.mark.slow)])
@pytest.mark.parametrize("unit", [1, 0.6 + 0.8j], ids=["real", "complex"])
@pytest.mark.parametrize(("make", "rule"), RULES.values(), ids=RULES)
def test_clipped_and_scheduled_steps_resume(graph, backend, make, rule, unit, tmp_path):
    rows, bias = np.random.default_rng(0).normal(size=(5, 2)) * unit, np.array([0.1, -0.2]) * unit
    table, dense = gd.variable(rows), gd.variable(bias)
    ids = gd.placeholder(gd.int32, (3,))
    loss = gd.sum(abs(table[ids]) ** 2) + gd.sum(abs(dense) ** 2)
    step = make(warmup_cosine(0.05, 0.2, 2, 4, 0.01)).minimize(loss, max_norm=2.5)
    assert " = ScatterAdd" not in str(graph)
    session, states, norms = gd.Session(graph, backend), [{} for _ in range(6)], []
    for t, batch in enumerate([[1, 3, 1], [-2, 0, 3], [3, 3, 3], [0, 1, 2], [4, 4, 0]]):
        if t == 3:
            session.save(tmp_path / "state")
            (session := gd.Session(graph, backend)).restore(tmp_path / "state")
        session.run(step, {ids: batch})
        counts = np.bincount(np.array(batch) % 5, minlength=5)
        by_row, by_bias = 2 * counts[:, None] * rows, 2 * bias
        norms.append(np.linalg.norm([*by_row, by_bias]))
        factor, rate = min(1, 2.5 / norms[-1]), scheduled(t, 0.05, 0.2, 2, 4, 0.01)
        for i in np.flatnonzero(counts):
            rows[i] = rule(rows[i], by_row[i] * factor, states[i], t, rate, 0.5)
        bias = rule(bias, by_bias * factor, states[5], t, rate, 0)
    assert min(norms) < 2.5 < max(norms)
    np.testing.assert_allclose(session.run(table), rows, atol=1e-7)
    np.testing.assert_allclose(session.run(dense), bias, atol=1e-7)


def test_rows_that_are_not_read_decay_in_the_float32_copy(graph):
    w = gd.variable([1.0, 1.0], "w", dtype=gd.bfloat16)
    step = AdamW(0.01, weight_decay=0.1).minimize(w[gd.constant([0])])
    session = gd.Session(graph, "numpy")
    for _ in range(20):
        session.run(step)
    np.testing.assert_allclose(session.run("w/master")[1], 0.999**20, rtol=1e-6)
    assert session.run(w)[1] == np.array(0.999**20, gd.bfloat16.dtype)


@pytest.mark.parametrize("read", [lambda w: w, lambda w: w[gd.arange(2)]], ids=["dense", "rows"])
def test_minimize_clips_a_gradient_that_float16_cannot_hold(graph, read):
    w = gd.variable([1.0, 1.0], dtype=gd.float16)
    step = SGD(1.0).minimize(gd.astype(read(w), gd.float32) * [3e6, 4e6], max_norm=1.25)
    session = gd.Session(graph, "numpy")
    session.run(step)
    np.testing.assert_allclose(session.run(w), [0.25, 0], atol=1e-7)


@pytest.mark.parametrize("given", [(0, 3e-4, 1000, 100_000), (1, 0.5, 0, 7, 0.1, 1.5)])
def test_warmup_cosine(backend, given):
    steps = np.array([0, 1, 3, 7, 999, 1000, 1001, 50_000, 99_990, 100_000, 2**40])
    expected = [scheduled(t, *given) for t in steps]
    np.testing.assert_allclose(run(backend, warmup_cosine(*given), steps), expected, rtol=1e-6)


def test_clipping_at_any_magnitude(graph, backend):
    xs, limit = [floats(2), floats(), floats(0)], floats()
    fetches = [global_norm(xs), *clip_by_global_norm(xs, limit)]
    session = gd.Session(graph, backend)
    for size, most, kept in [(1, 10, 1), (1e30, 1, 0.2), (8e37, 1, 0.2), (1e-30, 1e-30, 2e-31)]:
        feeds = dict(zip([*xs, limit], [[3 * size, 0], -4 * size, [], most], strict=True))
        expected = [5 * size if size < 1e37 else np.inf, 3 * kept, 0, -4 * kept]
        np.testing.assert_allclose(np.hstack(session.run(fetches, feeds)), expected, rtol=1e-6)
    zeros = {xs[0]: [0, 0], xs[1]: 0, xs[2]: [], limit: 0}
    assert not np.hstack(session.run(fetches, zeros)).any()
    assert np.isnan(np.hstack(session.run(fetches, zeros | {xs[1]: np.nan, limit: 1}))).all()
    with pytest.raises(gd.InvalidArgumentError, match="max_norm must be finite and at least 0"):
        session.run(fetches, zeros | {limit: -1})


def test_clipping_keeps_each_dtype(backend):
    given = np.float16([6e4]), np.float64([8e4])
    half, double = run(backend, lambda *xs: clip_by_global_norm(xs, 5), *given)
    assert_same(half, [3], np.float16)
    np.testing.assert_allclose(double, [4.0], rtol=1e-15, strict=True)


def test_trainable_variables(graph):
    w = gd.variable(1.0, "w")
    gd.variable(0, "count"), gd.variable(1.0, "fixed", trainable=False)
    AdamW().minimize(w * gd.variable(1.0, "half", dtype=gd.float16))
    for each in (graph, gd.loads(gd.dumps(graph))):
        assert [v.op.name for v in each.trainable_variables] == ["w", "half"]
    assert gd.Session(graph, "numpy").run(gd.gradients(w * 3, graph.trainable_variables)) == [3, 0]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: AdamW(weight_decay=-1), "AdamW: weight_decay must be"),
        (lambda: AdamW(mask=[True]), "mask is a function"),
        (lambda: SGD("fast"), "a number, a tensor or a schedule"),
        (lambda: SGD(lambda step: None).minimize(gd.variable(1.0) * 2), "a schedule gives"),
        (lambda: SGD().minimize(gd.variable(1.0) * 2, max_norm=-1), "SGD: max_norm must be"),
        (lambda: warmup_cosine(0, 1, 10, 10), "decay_steps includes the warmup"),
        (lambda: warmup_cosine(0, 1, 0.5, 10), "warmup_steps must be an integer"),
        (lambda: warmup_cosine(0, np.nan, 1, 10), "peak_value must be"),
        (lambda: clip_by_global_norm(floats(2), 1), "a list of tensors"),
        (lambda: clip_by_global_norm([floats(2)], [1, 2]), "must be a scalar"),
        (lambda: global_norm([gd.constant(1)]), "a gradient has floats"),
    ],
)
def test_refusals(graph, build, message):
    with pytest.raises(gd.GraphError, match=message):
        build()
