"""jvp, jacobian, custom_gradient, checkpoint and the gradient of a while_loop."""

import numpy as np
import pytest
from helpers import assert_same, floats, run
from hypothesis import assume, given, settings

import graphdsl as gd
from graphdsl.testing import check_gradients, graphs
from graphdsl.testing.transforms import check_jvp

RNG = np.random.default_rng(0)


def differences(function, x):
    """The Jacobian of a NumPy function, by central differences."""
    steps = 1e-6 * np.eye(x.size).reshape(x.size, *x.shape)
    columns = np.stack([(function(x + h) - function(x - h)) / 2e-6 for h in steps], -1)
    return columns.reshape(*columns.shape[:-1], *x.shape)


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "share"), [("numpy", 15), ("jax", 3)])
def test_jvp_gradients_and_differences_agree_on_random_graphs(backend, share):
    @settings(max_examples=share * settings().max_examples)
    @given(graphs(smooth=True))
    def holds(case):
        assume(check_jvp(case, backend))
        check_gradients(case)

    holds()


def looped(x):
    def step(carry, row):
        return gd.cond(row > 0, lambda: gd.sin(carry * row), lambda: carry + row), carry * row

    last, rows = gd.scan(step, x, x)
    _, y = gd.while_loop(lambda i, y: i < 5, lambda i, y: (i + 1, gd.tanh(y) * x), (0, last))
    return gd.checkpoint(lambda a: a * rows)(gd.function(gd.cos)(y))


def looped_in_numpy(x):
    y, rows = x, []
    for row in x:
        rows.append(y * row)
        y = np.sin(y * row) if row > 0 else y + row
    for _ in range(5):
        y = np.tanh(y) * x
    return np.cos(y) * np.array(rows)


X = np.array([0.7, -0.4, 1.3])


def test_both_modes_through_control_flow(graph, backend):
    x = gd.placeholder(gd.float64, [3])
    y = looped(x)
    found = [gd.jacobian(y, x), gd.jacobian(y[0, :2], x), gd.jvp(y, [x], [[1.0, 0.0, 2.0]])[0]]
    forwards, backwards, along = gd.Session(graph, backend).run(found, {x: X})
    expected = differences(looped_in_numpy, X)
    np.testing.assert_allclose(forwards, expected, atol=1e-8)
    np.testing.assert_allclose(backwards, expected[0, :2], atol=1e-8)
    np.testing.assert_allclose(along, expected @ [1, 0, 2], atol=1e-8)


@pytest.mark.slow
def test_a_hessian_through_control_flow(graph):
    x = gd.placeholder(gd.float64, [3])
    (slope,) = gd.gradients(looped(x), [x])
    session = gd.Session(graph, "numpy")
    expected = differences(lambda at: session.run(slope, {x: at}), X)
    found = gd.jacobian(slope, x), gd.vmap(lambda v: gd.jvp(slope, [x], [v])[0])(np.eye(3))
    for hessian in session.run(found, {x: X}):
        np.testing.assert_allclose(hessian, expected, atol=1e-7)


def test_a_jacobian_at_symbolic_sizes(backend):
    x = RNG.normal(size=(2, 3))
    found = run(backend, lambda x: gd.jacobian(gd.cumulative_sum(x * x, axis=1)[1:], x), x)
    np.testing.assert_allclose(found, differences(lambda x: (x * x).cumsum(1)[1:], x), atol=1e-8)


def test_jvp_of_a_variable_an_inner_tensor_and_half_precision(graph, backend):
    w = gd.variable(np.float16([1, 2]))
    inner = w * w
    y = inner * w + gd.stop_gradient(gd.py_func(np.sin, [inner], gd.float16, (2,)))
    tangents = gd.jvp([y, gd.ones(2)], [w, inner], [[1, 1], [10, 10]])
    found = gd.Session(graph, backend).run(tangents)
    assert_same(found[0], [13, 32], np.float16)
    assert_same(found[1], [0, 0], np.float32)
    with pytest.raises(gd.ValidationError, match=r"must be float16\[2\], not float16\[3\]"):
        gd.jvp(y, [w], [[1, 1, 1]])
    with pytest.raises(gd.UnimplementedError, match="PyFunc has no gradient"):
        gd.jvp(gd.py_func(np.sin, [inner], gd.float16, (2,)), [w], [[1, 1]])


@pytest.mark.parametrize("turns", [0, 1, 2, 7, 8, 37])
def test_the_gradient_of_a_while_loop(backend, turns):
    def slopes(x, rate, turns):
        _, y = gd.while_loop(
            lambda i, y: i < turns, lambda i, y: (i + 1, y + rate * gd.sin(y)), (0, x)
        )
        return gd.concat(
            [each[None] if not each.rank else each for each in gd.gradients(y, [x, rate])]
        )

    def total(values):
        y = values[:3]
        for _ in range(turns):
            y = y + values[3] * np.sin(y)
        return y.sum()

    found = run(backend, slopes, X, np.float64(0.1), np.int32(turns))
    np.testing.assert_allclose(found, differences(total, np.append(X, 0.1)), atol=1e-7)


def test_a_while_loops_gradient_sees_the_same_random_numbers(graph, backend):
    x = gd.constant([1.0, 1.0])
    (y,) = gd.while_loop(
        lambda y: gd.sum(y) < 50, lambda y: (y * (1 + gd.random.uniform([2])),), (x,)
    )
    found = gd.Session(graph, backend).run([y, *gd.gradients(y, [x])])
    np.testing.assert_allclose(*found, rtol=1e-5)


@gd.custom_gradient
def softplus(x):
    e = gd.exp(x)
    return gd.log1p(e), lambda dy: dy * (1 - 1 / (1 + e))


def test_a_custom_gradient_under_every_transform_and_from_a_file(graph, backend, tmp_path):
    x = gd.placeholder(gd.float64, ["n"], name="x")
    gd.identity(gd.vmap(gd.checkpoint(softplus))(x), name="y")
    gd.save(graph, tmp_path / "saved.gdsl")
    with gd.load(tmp_path / "saved.gdsl") as loaded:
        x, y = loaded.output("x"), loaded.output("y")
        (slope,) = gd.gradients(y, [x])
        found = [slope, gd.jvp(y, [x], [gd.ones_like(x)])[0], gd.gradients(slope, [x])[0]]
    slope, tangent, bend = gd.Session(loaded, backend).run(found, {x: [0, 1000]})
    assert_same(slope, [0.5, 1])
    assert_same(tangent, [0.5, 1])
    assert bend[0] == 0.25 and {"Checkpoint"} <= {op.type for op in loaded.operations}


def test_what_a_custom_gradient_closes_over_keeps_its_gradient(graph, backend):
    w, outer, x = gd.variable(2.0), gd.constant(3.0), gd.constant(5.0)

    @gd.custom_gradient
    def plain(x, power):
        return x**power * w * outer, lambda dy: (-dy, None)

    @gd.custom_gradient
    def with_variables(x):
        return x * w, lambda dy, variables: ([None], [3.5 * dy * v for v in variables])

    found = gd.gradients(plain(x, 2), [x, w, outer]) + gd.gradients(with_variables(x), [x, w])
    assert_same(np.array(gd.Session(graph, backend).run(found)), [-1, 75, 50, 0, 7])


def test_a_custom_gradient_gives_python_a_gradient(graph, backend):
    calls = []

    @gd.custom_gradient
    def sine(x):
        def by(function):
            return gd.py_func(
                lambda a: calls.append(function) or function(a), [x], x.dtype, x.shape
            )

        return by(np.sin), lambda dy: dy * by(np.cos)

    x = gd.constant(X)
    (slope,) = gd.gradients(sine(x) ** 2, [x])
    np.testing.assert_allclose(gd.Session(graph, backend).run(slope), np.sin(2 * X))
    assert calls == [np.sin, np.cos]


def test_wrong_custom_gradients(graph):
    x = floats(3)
    with pytest.raises(gd.ValidationError, match="must return a pair"):
        gd.custom_gradient(lambda x: x)(x)
    with pytest.raises(gd.ValidationError, match="grad must give 1 gradients, not 2"):
        gd.custom_gradient(lambda x: (x, lambda dy: (dy, dy)))(x)
    with pytest.raises(gd.ValidationError, match=r"float32\[3\], but its gradient is float32\[2\]"):
        gd.custom_gradient(lambda x: (x, lambda dy: dy[1:]))(x)
    with pytest.raises(gd.UnimplementedError, match="data decides inside"):
        gd.custom_gradient(lambda x: (x[x > 0], lambda dy: x))(x)


@pytest.mark.parametrize(
    "rule",
    [
        lambda d: gd.clip(d, -2, 2),
        gd.sign,
        gd.round,
        gd.stop_gradient,
        lambda d: d * d,
        lambda d: d + gd.round(d) - d,
    ],
)
def test_a_rule_that_is_not_linear_has_a_jacobian_and_no_jvp(graph, rule):
    x = gd.constant([1.0, 2.0])
    y = gd.custom_gradient(lambda x: (x, rule))(x)
    with pytest.raises(gd.UnimplementedError, match="not linear"):
        gd.jvp(y, [x], [x])
    assert_same(gd.Session(graph, "numpy").run(gd.jacobian(gd.concat([y, y]), x)), [*np.eye(2)] * 2)


def test_a_checkpoint_changes_no_gradient(graph, backend):
    w, table, x = gd.variable(RNG.normal(size=(3, 3))), gd.variable(np.eye(3)), gd.constant(X)

    def layer(x):
        return gd.tanh(x @ w) * table[gd.argmax(x)] + x

    def slopes(each):
        return gd.gradients(each(each(x)), [x, w, table])

    dropped = gd.checkpoint(lambda x: gd.nn.dropout(x, 0.5))(ones := gd.ones(50))
    fetches = slopes(layer), slopes(gd.checkpoint(layer)), dropped, gd.gradients(dropped, [ones])[0]
    plain, saved, y, slope = gd.Session(graph, backend).run(fetches)
    for a, b in zip(plain, saved, strict=True):
        np.testing.assert_allclose(a, b)
    assert_same(y, slope)


@pytest.mark.slow
def test_a_checkpoint_shrinks_the_programs_memory(modules):
    from graphdsl.runtime.xla import link

    def temporary_bytes(wrap):
        with gd.Graph() as graph:
            y = x = floats(256, 64)
            w = floats(64, 1024)
            for _ in range(12):
                y = wrap(lambda y: gd.tanh(gd.tanh(y @ w) @ w.T))(y)
            slopes = gd.gradients(y, [x, w])
        session = gd.Session(graph, optimize={"reuse_blocks": False})
        session.run(slopes, {x: np.ones(x.shape), w: np.ones(w.shape)})
        compiled = link.lowered(modules[-1], session._placement.device(0).devices).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporary_bytes(gd.checkpoint) < temporary_bytes(lambda f: f) / 2
