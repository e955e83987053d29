"""A graph as a JAX function, against the same function written in JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import floats

import graphdsl as gd

RNG = np.random.default_rng(0)
X, W = (RNG.normal(size=shape).astype(np.float32) for shape in [(5, 3), (3, 4)])


def close(actual, expected):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-4, 1e-5), actual, expected)


@pytest.fixture
def pair(graph):
    x, w = floats("n", 3, name="x"), floats(3, 4, name="w")
    y = gd.tanh(x @ w)
    ours = gd.to_jax([x, w], [gd.sum(y * y), y, gd.argmax(y, axis=1)])
    return ours, lambda x, w: (jnp.sum((y := jnp.tanh(x @ w)) * y), y, y.argmax(1))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_values_at_several_sizes(pair, wrap):
    for rows in (5, 2):
        close(*(wrap(f)(X[:rows], W) for f in pair))


def test_gradients_of_first_and_second_order_leave_the_graph_alone(pair, graph):
    def loss(f):
        return lambda x, w: (r := f(x, w))[0] + jnp.sum(r[1][0] * r[2][0])

    def curvature(f):
        return jax.grad(lambda w: jnp.sum(jax.grad(loss(f))(X, w) ** 2))(W)

    before = len(graph)
    close(*(jax.jit(jax.grad(loss(f), (0, 1)))(X, W) for f in pair))
    close(*map(curvature, pair))
    assert len(graph) == before


def test_the_gradient_is_ours_and_only_where_it_is_wanted(graph):
    x, n = floats(), floats()
    (grown,) = gd.while_loop(lambda a: a < 10, lambda a: a * 2, (n,))
    halves = gd.bitcast(gd.bitcast(n, gd.float16), gd.float32)
    function = gd.to_jax([x, n], [gd.stop_gradient(x) * x * grown])
    assert jax.grad(lambda n: function(3.0, n)[0])(1.0) == 9 * 16
    function = gd.to_jax([x, n], [gd.stop_gradient(x) * x * grown * halves])
    assert jax.grad(lambda x: function(x, 1.0)[0])(3.0) == 3 * 16
    with pytest.raises(gd.UnimplementedError, match="Bitcast"):
        jax.grad(lambda n: function(3.0, n)[0])(1.0)


def test_vmap_and_export(pair):
    batches = np.stack([X, -X])
    close(*(jax.vmap(f, (0, None))(batches, W) for f in pair))
    exported = jax.export.export(jax.jit(pair[0]), platforms=("cpu", "tpu"))(X, W)
    close(exported.call(X, W), pair[1](X, W))


def exported(function, *shapes, order=0):
    """The function exported for symbolic float32 shapes, and read back from its bytes."""
    scope = jax.export.SymbolicScope()
    types = [
        jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape, scope=scope), np.float32)
        for shape in shapes
    ]
    return jax.export.deserialize(jax.export.export(jax.jit(function))(*types).serialize(order))


@pytest.mark.slow
@pytest.mark.parametrize("shapes", [("n, 3", "3, 4"), ("n, k", "k, 4")])
def test_values_and_gradients_under_export_with_symbolic_shapes(pair, shapes):
    def slopes(f):
        return jax.grad(lambda x, w: (r := f(x, w))[0] + r[1].sum(), (0, 1))

    whole, gradient = exported(pair[0], *shapes, order=1), exported(slopes(pair[0]), *shapes)
    assert [str(each.shape) for each in whole.out_avals] == ["()", "(n, 4)", "(n,)"]
    for rows in (5, 2, 1):
        close(whole.call(X[:rows], W), pair[1](X[:rows], W))
        for ours in (gradient.call, slopes(whole.call)):
            close(ours(X[:rows], W), slopes(pair[1])(X[:rows], W))


@pytest.mark.parametrize("declared", [(None, None), None, (2 * gd.dim("k") + 1, 3)], ids=str)
def test_symbolic_shapes_of_any_declaration(graph, declared):
    x = gd.placeholder(gd.float32, declared)
    ours = gd.to_jax([x], [gd.sin(x)[1::2]])

    def slope(f):
        return jax.grad(lambda a: jnp.sum(f(a)[0] ** 2))

    values, slopes = exported(ours, "2*b + 1, c"), exported(slope(ours), "2*b + 1, c")
    assert str(values.out_avals[0].shape[0]) == "b"
    for rows in (5, 3):
        close(values.call(X[:rows])[0], np.sin(X[:rows])[1::2])
        close(slopes.call(X[:rows]), slope(lambda a: [jnp.sin(a)[1::2]])(X[:rows]))


def test_sizes_that_break_a_requirement_under_export(graph):
    x, y = floats("n"), floats("m")
    ours = gd.to_jax([x, y], [x + y], status=True)
    slopes = jax.grad(lambda a, b: ours(a, b)[0].sum(), (0, 1))
    values, slopes = exported(ours, "a", "b"), exported(slopes, "a", "b")
    close(values.call(X[0], X[0, :1]), (X[0] + X[0, 0], 0))
    close(slopes.call(X[0, :1], X[0]), (np.float32([3]), np.ones(3)))
    for function in (values, slopes):
        with pytest.raises(ValueError, match="refining") as caught:
            function.call(X[0], X[0, :2])
        assert "Add: it requires n == m" in str(caught.value.__cause__)


def test_an_unknown_rank_and_a_clipped_index(graph):
    x, i = gd.placeholder(gd.float32), gd.placeholder(gd.int32, ())
    function = gd.to_jax([x, i], [gd.sum(gd.take(x, i, axis=0, mode="clip"))])
    close(function(X, 99), (X[-1].sum(),))
    close(jax.grad(lambda x: function(x, 1)[0])(X), np.eye(5)[1][:, None] * np.ones(3))


def test_bad_arguments(pair):
    for arguments, reason in [
        ((X,), r"takes 2 arrays \(x:0, w:0\), not 1"),
        ((X, X), "axis 0 is 5, not 3"),
        ((X, "w"), "cannot be a str"),
    ]:
        with pytest.raises(gd.InvalidArgumentError, match=reason):
            pair[0](*arguments)
    i = gd.placeholder(gd.int32, ())
    with pytest.raises(gd.InvalidArgumentError, match="cannot be an array of float32"):
        gd.to_jax([i], [-i])(jnp.float32(1.5))


def test_64_bits_are_never_narrowed(graph):
    x = gd.placeholder(gd.float64, (), name="x")
    function = gd.to_jax([x], [x + 1e-12])
    with pytest.raises(gd.InvalidArgumentError, match="x: it is float64"):
        function(1.0)
    with jax.enable_x64(True):
        assert function(1.0)[0] == 1 + 1e-12


def test_what_needs_a_session_is_refused_by_name(graph):
    x = floats(2)
    noise = gd.random.normal((2,))
    parts = gd.variable([1.0, 2.0], "w") + noise + gd.py_func(abs, [x], gd.float32, (2,))
    item = gd.ops.InfeedDequeue.create(graph.scope, dtype=gd.float32, shape=(2,)).as_output()
    with pytest.raises(gd.UnimplementedError) as caught:
        gd.to_jax([x], [parts + item])
    names = {each.op_name for each in caught.value.diagnostics}
    assert names == {"w", "RandomKey", "PyFunc", "InfeedDequeue"}
