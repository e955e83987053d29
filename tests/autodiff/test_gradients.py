"""gradients. test_properties.py holds each op to finite differences."""

import numpy as np
import pytest
from helpers import SAMPLED, assert_same, floats, next_line, run
from hypothesis import given, settings, strategies as st

import graphdsl as gd
from graphdsl.extend import FLOAT, Input, Op, result
from graphdsl.testing import Case, check_gradients, check_op, graphs, op_cases
from graphdsl.testing.finite_differences import NOT_THE_SLOPE

SMOOTH = [op for op in SAMPLED if op.OP_NAME not in NOT_THE_SLOPE]


@pytest.mark.slow
def test_random_graphs_match_finite_differences():
    told = []

    @settings(max_examples=8 * settings().max_examples)
    @given(graphs(smooth=True), st.sampled_from(["numpy", "numpy", "jax"]))
    def check(case, backend):
        told.append(check_gradients(case, backend=backend))
        assert gd.dumps(gd.loads(gd.dumps(case.graph))) == gd.dumps(case.graph)

    check()
    assert np.mean(told) > 0.5


@pytest.mark.parametrize(
    "op_class",
    [op for op in SMOOTH if op.defines("vjp") and not op.defines("expand")],
    ids=lambda each: each.OP_NAME,
)
@settings(max_examples=settings().max_examples // 3)
@given(data=st.data())
def test_second_derivatives(op_class, data):
    check_gradients(data.draw(op_cases(op_class, smooth=True)), order=2)


def case_of(function, *shapes):
    rng = np.random.default_rng(1)
    with gd.Graph() as graph:
        feeds = {
            gd.placeholder(gd.float64, [f"n{size}" for size in shape]): rng.normal(size=shape)
            for shape in shapes
        }
        return Case(graph, feeds, [function(*feeds)], {}, None)


def recurrent(xs, w):
    cell = gd.function(lambda h, x: gd.tanh(h @ w + x))

    def step(state, x):
        h, count, late = state
        h = gd.cond(count % 2 == 0, lambda: cell(h, x), lambda: h * x)
        return (h, count + 1, late + gd.sin(h)), gd.sum(late)

    (h, _, _), ys = gd.scan(step, (gd.ones_like(xs[0]), 0, gd.zeros_like(xs[0])), xs)
    return gd.sum(h) + ys


MODELS = {
    "recurrent": (recurrent, (5, 3), (3, 3)),
    "nested scans": (
        lambda x: gd.scan(
            lambda c, row: gd.scan(lambda d, v: (gd.sin(d * v + c), d), c, row, reverse=True),
            x[0, 0],
            x,
        )[1],
        (3, 2),
    ),
    "rows in a scan": (
        lambda t: gd.scan(lambda c, i: (gd.cos(c * t[i]), None), t[0], gd.constant([2, 0, 2]))[0],
        (3, 2),
    ),
    "no steps": (lambda c, xs: gd.scan(lambda _, x: (x, None), c, xs[:0])[0], (2,), (3, 2)),
    "rows that data picks": (
        lambda t: gd.scan(
            lambda c, k: (c + gd.sum(t[gd.nonzero(t[:, 0] > k)[0]] ** 2), None), t[0, 0], t[:, 1]
        )[0],
        (4, 2),
    ),
    "sizes from data": (lambda x: gd.cond(x[0] > 0, lambda: gd.exp(x[x > 0]), lambda: x), (6,)),
    "a branch that cannot run": (
        lambda x: gd.cond(x.shape[0] >= 3, lambda: gd.sum(gd.top_k(x, 3)[0]), lambda: gd.prod(x)),
        (2,),
    ),
    "convolutions": (
        lambda x, k: gd.nn.avg_pool(
            gd.nn.max_pool(gd.tanh(gd.nn.conv(x, k, 2, "SAME")), 2, 1), 2, 2, "SAME"
        ),
        (2, 7, 6, 3),
        (3, 2, 3, 4),
    ),
    "attention": (
        lambda x: gd.nn.cross_entropy(
            gd.nn.layer_norm(gd.nn.attention(x, x, x, causal=True)), [0, 1, 2]
        ),
        (3, 4),
    ),
    "products": (lambda x: gd.cumulative_prod(x) + gd.prod(x), (5,)),
}


@pytest.mark.parametrize("name", MODELS)
def test_models(name):
    assert check_gradients(case_of(*MODELS[name]), backend="jax")
    assert check_gradients(case_of(*MODELS[name]), order=2)


def test_a_second_derivative_where_the_first_is_zero(backend):
    def curvature(x):
        return gd.gradients(gd.gradients((gd.sqrt(x) - 2) ** 2, [x])[0], [x])[0]

    assert run(backend, curvature, 4.0) == 1 / 8


@pytest.mark.parametrize(
    ("function", "at", "expected"),
    [
        (gd.nn.relu, [0.0], [0]),
        (gd.abs, [0.0], [0]),
        (gd.max, [1.0, 1, 0], [0.5, 0.5, 0]),
        (lambda x: gd.maximum(x, 1), [1.0], [0.5]),
        (lambda x: x**0 + x**2 + 0 ** (x + 1), [0.0], [0]),
        (gd.nn.sigmoid, [-200.0, 200], [0, 0]),
        (lambda x: gd.logaddexp(x, 0), [-200.0, 0, 200], [0, 0.5, 1]),
        (gd.std, [2.0, 2], [0, 0]),
        (lambda x: gd.nn.cross_entropy(x, 0), [0.0, -np.inf], [0, 0]),
        (
            lambda x: gd.stop_gradient(x) * x + gd.astype(gd.astype(x, "int8"), "float32"),
            [3.0],
            [3],
        ),
        (lambda x: gd.nn.max_pool(x[None, :, None], 2), [1.0, 1], [1, 0]),
    ],
)
def test_kinks_and_extremes(backend, function, at, expected):
    assert_same(run(backend, lambda x: gd.gradients(function(x), [x])[0], at), expected)


def test_intermediate_unconnected_and_unranked_tensors(graph, backend):
    x, other = gd.placeholder(gd.float16, None), floats("n")
    h = x * 3
    found = gd.gradients(gd.sum(gd.astype(h * h, gd.float32)), [x, h, other, x])
    values = gd.Session(graph, backend).run(found, {x: [[1]], other: [5, 5]})
    assert [v.tolist() for v in values] == [[[18]], [[6]], [0, 0], [[18]]] and values[
        0
    ].dtype == np.float16
    with pytest.raises(gd.UnimplementedError, match="needs the ranks"):
        gd.gradients(gd.mean(x), [x])


def test_only_the_ops_that_are_needed_are_added(graph):
    x, w = floats("b", 2, name="x"), floats(2, 3, name="w")
    line = next_line()
    y = x @ w
    (found,) = gd.gradients(y, [w])
    assert [op.type for op in graph.operations[3:]] == [
        "Const",
        "FullLike",
        "MatrixTranspose",
        "MatMul",
    ]
    assert (found.op.name, found.op.line) == ("gradients/MatMul/MatMul_1", line)


def test_a_variables_gradient_is_summed_over_its_reads(graph, backend):
    v, counter = gd.variable(2.0), gd.variable(0)

    def branch():
        counter.assign_add(1)
        return v * v * v

    y = (
        v * 3
        + gd.scan(lambda c, _: (c + gd.cond(c >= 0, branch, lambda: 0.0), None), 0.0, length=2)[0]
    )
    write = v.assign(100.0)
    session = gd.Session(graph, backend)
    assert session.run([y, write, gd.gradients(y, [v])[0], counter]) == [22, 100, 27, 2]


def test_the_backward_pass_sees_the_same_random_numbers(graph, backend):
    x = floats(50)
    drop = gd.function(lambda h: gd.nn.dropout(h, 0.1))
    y = gd.scan(lambda h, _: (gd.cond(True, lambda: drop(h), lambda: h), None), x, length=3)[0]
    found = gd.Session(graph, backend).run([y, *gd.gradients(y, [x])], {x: np.ones(50)})
    np.testing.assert_allclose(*found, rtol=1e-6)
    assert len(set(found[0])) == 2


def written_and_read(x):
    v = gd.variable(1.0)
    return gd.scan(lambda c, _: (c * v + 0 * v.assign_add(1), None), x, length=2)[0]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (
            lambda x: gd.while_loop(lambda y: y[0] < 9, lambda y: gd.tile(y, (2,)), (x[None],))[0],
            "While: a loop whose state changes its size has no gradient",
        ),
        (lambda x: gd.py_func(np.sin, [x], gd.float32, ()), "PyFunc has no gradient"),
        (lambda x: gd.variable(1.0).assign(x), "Assign has no gradient"),
        (written_and_read, "Scan/step/ReadVariable: a gradient has to run this op again"),
    ],
)
def test_what_has_no_gradient(graph, build, message):
    y, count = build(x := floats()), len(graph)
    with pytest.raises(gd.UnimplementedError, match=message) as caught:
        gd.gradients(y, [x])
    assert caught.value.diagnostics[0].file == __file__ and len(graph) == count
    other = floats()
    assert gd.gradients(y * other, [other])[0].shape == ()


def test_wrong_arguments(graph):
    x = floats()
    for y, xs, message in [
        (x, x, "a list"),
        (x > 0, [x], "y must be a float"),
        (x, [1.0], "a tensor"),
    ]:
        with pytest.raises(gd.ValidationError, match=message):
            gd.gradients(y, xs)


def test_a_long_chain(graph):
    x = y = floats()
    for _ in range(1500):
        y = -y
    assert gd.Session(graph, "numpy").run(gd.gradients(y, [x]), {x: 1}) == [1]


class Cube(Op):
    x: Input
    y: gd.Output = result()
    POWER = 3

    def infer(self):
        return gd.extend.expect(self.x, FLOAT)

    def reference(self, x):
        return x * x * x

    def vjp(self, scope, dy):
        return dy * self.POWER * self.x * self.x

    @classmethod
    def sample(cls, g):
        return cls(g.tensor(FLOAT))


def test_a_users_gradient_is_used_and_checked(backend):
    assert (
        run(backend, lambda x: gd.gradients(Cube.create(gd.current_scope(), x), [x])[0], 2.0) == 12
    )
    if backend == "numpy":
        with pytest.raises(AssertionError, match="wrong gradient"):
            check_op(type("WrongCube", (Cube,), {"POWER": 3.001}))


def test_functions_stay_shared_in_a_gradient(graph):
    function = gd.sin
    for _ in range(10):
        function = gd.function(lambda a, f=function: gd.cond(a > 0, lambda: f(a * 2), lambda: f(a)))
    (found,) = gd.gradients(function(x := floats()), [x])
    assert len(str(graph).splitlines()) < 1000
    np.testing.assert_allclose(
        gd.Session(graph, "numpy").run(found, {x: 1}), 1024 * np.cos(1024), 1e-6
    )


def test_a_scan_adds_up_half_precision_gradients_in_full(graph):
    x = gd.placeholder(gd.bfloat16, ())
    y = gd.scan(lambda total, _: (total + gd.astype(x, gd.float32), None), 0.0, length=1000)[0]
    assert gd.Session(graph).run(gd.gradients(y, [x]), {x: 1}) == [1000]
