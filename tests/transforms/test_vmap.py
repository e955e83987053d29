"""vmap against loops."""

import numpy as np
import pytest
from helpers import SAMPLED, assert_same, floats, next_line, run
from hypothesis import assume, given, settings, strategies as st

import graphdsl as gd
from graphdsl.testing import graphs
from graphdsl.testing.transforms import check_vmap

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.normal(size=shape)


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "share"), [("numpy", 20), ("jax", 4)])
def test_random_graphs(backend, share):
    @settings(max_examples=share * settings().max_examples)
    @given(graphs(ops=SAMPLED), st.data())
    def holds(case, data):
        assume(case.feeds and case.fetches)
        mapped = data.draw(st.sets(st.sampled_from(range(len(case.feeds))), min_size=1))
        assume(check_vmap(case, {x for i, x in enumerate(case.feeds) if i in mapped}, backend))

    holds()


def test_axes_and_nests(backend):
    a, b, c = normal(3, 4), normal(4, 3), normal(3)

    def function(pair, shared, *, scale):
        return {"dot": pair["a"] @ pair["b"] * scale, "both": (pair["a"] + shared, 2 * shared)}

    mapped = gd.vmap(function, ({"a": 1, "b": 0}, None), {"dot": 0, "both": (-1, None)})
    found = run(backend, lambda a, b, c: mapped({"a": a, "b": b}, c, scale=b[:, 0]), a, b, c)
    np.testing.assert_allclose(found["dot"], np.diag(b @ a) * b[:, 0])
    np.testing.assert_allclose(found["both"][0], a + c[:, None])
    assert_same(found["both"][1], 2 * c)


def test_nested_and_eager(backend):
    a, b = normal(3, 2), normal(4, 2)
    outer = gd.vmap(gd.vmap(lambda x, y: gd.sum(gd.abs(x - y)), (None, 0)), (0, None))
    expected = np.abs(a[:, None] - b).sum(-1)
    np.testing.assert_allclose(run(backend, outer, a, b), expected)
    with gd.Eager():
        np.testing.assert_allclose(outer(a, gd.asarray(b)).as_tensor(), expected)


@pytest.mark.parametrize("count", [0, 1, 5])
def test_per_example_gradients_of_variables(graph, backend, count):
    start, xs = normal(3, 2), gd.placeholder(gd.float64, ["n", 3])
    w = gd.variable(start)
    each = gd.vmap(lambda x: gd.gradients(gd.sum(gd.tanh(x @ w)), [w])[0])(xs)
    assert str(each.shape) == "[n, 3, 2]" and "Scan" not in str(graph)
    x = normal(count, 3)
    expected = x[:, :, None] / np.cosh(x @ start)[:, None, :] ** 2
    np.testing.assert_allclose(gd.Session(graph, backend).run(each, {xs: x}), expected)


@pytest.mark.parametrize("places", [[0, 7, 2, -9], [5, 6], [1], []])
def test_a_branch_that_an_example_does_not_take_cannot_fail(backend, places):
    def looked_up(table, places):
        def one(i):
            return gd.cond((i >= 0) & (i < 3), lambda: gd.log(table[i]), lambda: -table[0])

        y = gd.vmap(one)(places)
        return y, gd.gradients(y, [table])[0]

    table = np.array([1.0, 2.0, 4.0])
    y, slopes = run(backend, looked_up, table, np.int32(places))
    np.testing.assert_allclose(y, [np.log(table[i]) if 0 <= i < 3 else -1 for i in places])
    rows = [np.eye(3)[i] / table[i] if 0 <= i < 3 else [-1, 0, 0] for i in places]
    np.testing.assert_allclose(slopes, np.reshape(rows, (-1, 3)).sum(0))


def test_loops_that_end_apart(backend):
    def root(a):
        return gd.while_loop(
            lambda x: abs(x * x - a) > 1e-12 * a, lambda x: ((x + a / x) / 2,), (a,)
        )[0]

    def both(a):
        y = gd.vmap(root)(a)
        return y, gd.gradients(y, [a])[0], gd.vmap(lambda b: gd.gradients(root(b), [b])[0])(a)

    a = np.array([2.0, 1e6, 0.25])
    for found, expected in zip(run(backend, both, a), [a**0.5, *[0.5 / a**0.5] * 2], strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-6)


def test_each_example_draws_its_own_numbers(graph, backend):
    def noisy(x):
        _, inner = gd.scan(lambda c, _: (c, gd.random.normal()), None, length=2)
        y = gd.nn.dropout(x, 0.5)
        return y, gd.gradients(y, [x])[0], inner

    y, slopes, inner = gd.Session(graph, backend, seed=0).run(gd.vmap(noisy)(gd.ones((500, 40))))
    assert len(np.unique(y, axis=0)) == 500 and abs(y.mean() - 1) < 0.05
    assert_same(slopes, y)
    assert len(np.unique(inner)) > 990 and abs(inner.std() - 1) < 0.1


class Passing(gd.extend.Op):
    """A composite whose gradient is not its expansion's."""

    x: gd.extend.Input
    scale: gd.extend.Input
    y: gd.Output = gd.extend.result()

    def expand(self, scope):
        return gd.round(self.x) * self.scale

    def reference(self, x, scale):
        return np.round(x) * scale

    def vjp(self, scope, dy):
        return dy * self.scale, dy * self.x


def test_a_users_composite_keeps_its_gradient(backend):
    def slopes(x, scale):
        y = gd.vmap(lambda row: Passing.create(gd.current_scope(), row, scale).y)(x)
        return y, *gd.gradients(y, [x, scale])

    x = normal(4, 2)
    y, by_x, by_scale = run(backend, slopes, x, np.float64(3))
    assert_same(y, 3 * np.round(x))
    assert_same(by_x, np.full((4, 2), 3.0))
    np.testing.assert_allclose(by_scale, x.sum())


def test_an_index_is_checked_against_its_own_example(backend):
    def written(x, i):
        return gd.vmap(lambda row, at: gd.scatter(row, at, 9.0))(x, i)

    assert_same(run(backend, written, np.zeros((2, 2)), [1, -2]), [[0, 9], [9, 0]])
    with pytest.raises(gd.InvalidArgumentError, match=r"index 2 is out of range .* size 2"):
        run(backend, written, np.zeros((2, 2)), [2, 0])


def test_what_it_cannot_take_is_refused_at_the_users_line(graph):
    x, total = floats("n", 3), gd.variable(0.0)
    line = next_line()
    refused = {"BooleanMask": lambda r: r[r > 0], "AssignAdd": lambda r: total.assign_add(1.0)}
    for name, function in refused.items():
        with pytest.raises(gd.UnimplementedError, match=f"{name}: vmap cannot take it") as caught:
            gd.vmap(function)(x)
        assert caught.value.diagnostics[0].line == line


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"in_axes": 2}, "cannot go along axis 2"),
        ({"in_axes": (0, 1)}, "one size, but they have 2 and 3"),
        ({"in_axes": (0,)}, "in_axes has"),
        ({"in_axes": None}, "needs an argument"),
        ({"out_axes": None}, "differs among the examples"),
        ({"out_axes": 3}, "cannot add an axis 3"),
    ],
)
def test_wrong_axes(graph, options, reason):
    with pytest.raises(gd.ValidationError, match=reason):
        gd.vmap(gd.add, **options)(floats(2, 3), floats(2, 3))


def test_an_example_outside_a_branch_adds_nothing_to_any_gradient(backend):
    @gd.custom_gradient
    def odd(x, w):
        return x * w, lambda dy: (dy / abs(dy), dy + x)

    def slopes(x, w):
        y = gd.vmap(lambda a: gd.cond(a > 0, lambda: odd(a, w), lambda: 3 * a))(x)
        return gd.gradients(y, [x, w])

    by_x, by_w = run(backend, slopes, [5.0, -2.0, -3.0], 1.0)
    assert_same(by_x, [1, 3, 3])
    assert by_w == 6


class Growth(gd.extend.Op):
    """Only its own vjp, which uses its result, has the right slope."""

    x: gd.extend.Input
    y: gd.Output = gd.extend.result()

    def expand(self, scope):
        return gd.exp(gd.stop_gradient(self.x))

    def reference(self, x):
        return np.exp(x)

    def vjp(self, scope, dy):
        return dy * self.y


def test_a_composites_own_gradient_holds_at_every_order(graph):
    x = gd.constant([0.0, 1.0])
    found = [gd.vmap(lambda a: Growth.create(gd.current_scope(), a).y)(x)]
    for _ in range(4):
        found += gd.gradients(found[-1], [x])
    np.testing.assert_allclose(gd.Session(graph, "numpy").run(found), [[1, np.e]] * 5, rtol=1e-6)


def test_a_wrong_rule_is_named(graph):
    class Dropping(Growth):
        def vmap(self, batch):
            return batch[self.x][0]

    with pytest.raises(gd.InternalError, match=r"Dropping: its vmap rule gives float32\[2\]"):
        gd.vmap(lambda a: Dropping.create(gd.current_scope(), a).y)(floats(3, 2))
