"""BatchNormLayer, held to NumPy and to finite differences."""

import numpy as np
import pytest
from helpers import assert_same, floats, next_line
from plain_client import on_plain_client

import graphdsl as gd
from graphdsl.nn import BatchNormLayer
from graphdsl.optimizers import SGD

X = np.random.default_rng(0).normal([1, -2, 5], [1, 3, 0.5], (6, 3)).astype(np.float32)
START = np.zeros(3), np.ones(3)


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


def moved(*batches, momentum=0.9):
    """The running statistics after some batches of rows."""
    mean, variance = START
    for rows in (batch.astype(np.float64) for batch in batches):
        mean = momentum * mean + (1 - momentum) * rows.mean(0)
        variance = momentum * variance + (1 - momentum) * rows.var(0, ddof=1)
    return mean, variance


def normalised(x, mean, variance, epsilon=1e-5):
    return (x - mean) / np.sqrt(variance + epsilon)


def statistics(session, norm):
    return session.run([norm.mean, norm.variance])


@pytest.mark.parametrize("axis", [-1, 1, 0])
def test_training_and_evaluation_share_the_variables(graph, backend, axis):
    rows = np.concatenate([X, X * X])
    shaped = np.moveaxis(rows.reshape(2, 6, 3), -1, axis)
    x, norm = floats("a", "b", "c"), BatchNormLayer(3, axis=axis, momentum=0.75, epsilon=0.1)
    trained, evaluated = norm(x, training=True), norm(x, training=False)
    session, scale, offset = gd.Session(graph, backend), [2.0, 3.0, -1.0], [0.0, 1.0, 7.0]
    session.run([norm.scale.assign(scale), norm.offset.assign(offset)])
    after_one = moved(rows, momentum=0.75)
    for y, used in [(trained, (rows.mean(0), rows.var(0))), (evaluated, after_one)]:
        found = np.moveaxis(session.run(y, {x: shaped}), axis, -1).reshape(-1, 3)
        close(found, normalised(rows, *used, 0.1) * scale + offset)
        close(statistics(session, norm), after_one)


def test_a_fed_flag_chooses(graph, backend):
    x, flag, norm = floats("n", 3), gd.placeholder(gd.bool), BatchNormLayer(3)
    y, session = norm(x, training=flag), gd.Session(graph, backend)
    close(session.run(y, {x: X, flag: True}), normalised(X, X.mean(0), X.var(0)))
    before = statistics(session, norm)
    close(before, moved(X))
    close(session.run(y, {x: X, flag: False}), normalised(X, *moved(X)))
    session.run(y, {x: X * np.nan, flag: False})
    assert_same(np.stack(statistics(session, norm)), np.stack(before))


def by_minimize(y, w):
    return SGD(0.1).minimize(gd.sum(y * y * w))


def without_the_output(y, w):
    return SGD(0.1).minimize(gd.sum(y) + w * w, [w])


def behind_stop_gradient(y, w):
    return SGD(0.1).minimize(gd.sum(gd.stop_gradient(y)) + w * w)


def by_apply_gradients(y, w):
    (slope,) = gd.gradients(gd.sum(y) + w * w, [w])
    return SGD(0.1).apply_gradients([(gd.clip(slope, -1, 1), w)])


def by_rows(y, w):
    table = gd.variable(np.ones((4, 2), np.float32))
    return SGD(0.1).minimize(gd.sum(y) + gd.sum(gd.take(table, [1], axis=0)), [table])


STEPS = [by_minimize, without_the_output, behind_stop_gradient, by_apply_gradients, by_rows]


@pytest.mark.parametrize("is_fed", [False, True])
@pytest.mark.parametrize("make_step", STEPS)
def test_a_step_moves_the_statistics_once(graph, backend, make_step, is_fed):
    x, flag, norm = floats("n", 3), gd.placeholder(gd.bool, ()), BatchNormLayer(3)
    y = norm(x, training=flag if is_fed else True)
    step, session = make_step(y, gd.variable(1.0)), gd.Session(graph, backend)
    session.run(step, {x: X, flag: True})
    session.run([y, step], {x: X + 1, flag: True})
    close(statistics(session, norm), moved(X, X + 1))
    if is_fed:
        session.run(step, {x: X, flag: False})
        close(statistics(session, norm), moved(X, X + 1))


@pytest.mark.parametrize("is_fed", [False, True])
@pytest.mark.parametrize("make_step", [by_minimize, without_the_output])
def test_each_turn_of_a_loop_moves_them_once(graph, backend, make_step, is_fed):
    xs, flag = floats(3, "n", 3), gd.placeholder(gd.bool, ())
    norm, w = BatchNormLayer(3), gd.variable(1.0)

    def turn(i):
        make_step(norm(xs[i], training=flag if is_fed else True), w)
        return i + 1

    loop, session = gd.while_loop(lambda i: i < 3, turn, (0,)), gd.Session(graph, backend)
    batches = np.stack([X, X * 2, X - 3])
    session.run(loop, {xs: batches, flag: True})
    close(statistics(session, norm), moved(*batches))
    assert session.run(w) != 1


IN_REGIONS = {
    "function": lambda norm, x: gd.function(lambda x: norm(x, training=True))(x),
    "scan": lambda norm, x: gd.scan(lambda _, x: (None, norm(x, training=True)), None, x[None])[1],
    "cond": lambda norm, x: gd.cond(
        x[0, 0] < 99, lambda: norm(x, training=True), lambda: norm(x, training=False)
    ),
}


@pytest.mark.parametrize("make_step", [by_minimize, without_the_output])
@pytest.mark.parametrize("region", IN_REGIONS)
def test_a_gradient_that_runs_a_region_again_does_not_move_them_again(
    graph, backend, region, make_step
):
    x, norm = floats("n", 3), BatchNormLayer(3)
    step = make_step(IN_REGIONS[region](norm, x), gd.variable(1.0))
    session = gd.Session(graph, backend)
    session.run(step, {x: X})
    close(statistics(session, norm), moved(X))


def test_a_gradient_cannot_enter_a_region_that_has_a_fed_flag(graph):
    norm, flag = BatchNormLayer(3), gd.placeholder(gd.bool, ())
    y = gd.function(lambda x: norm(x, training=flag))(floats("n", 3))
    with pytest.raises(gd.UnimplementedError, match="has to run this op again"):
        SGD().minimize(gd.sum(y))


def test_each_application_moves_them_and_a_loaded_graph_still_does(graph, backend):
    x, norm = floats("n", 3, name="x"), BatchNormLayer(3)
    gd.identity(gd.sum(norm(x, training=True) + norm(x * 2, training=True)), name="total")
    gd.variable(1.0, name="w")
    with gd.loads(gd.dumps(graph)) as loaded:
        step = without_the_output(loaded.output("total"), gd.Variable(loaded.output("w")))
    session = gd.Session(loaded, backend)
    session.run(step, {"x": X})
    close(session.run(["batch_norm/mean", "batch_norm/variance"]), moved(X, X * 2))


def test_an_embedding_step_moves_them(graph, backend):
    layer = gd.embedding.Layer({"a": gd.embedding.Table("t", 6, 3, gd.embedding.SGD(0.1))})
    norm, session = BatchNormLayer(3), gd.Session(graph, backend)
    rows = layer.lookup({"a": np.arange(6)})["a"]
    step = layer.minimize(gd.sum(rows) + gd.sum(norm(gd.stop_gradient(rows), training=True)))
    session.run(layer.assign("t", X))
    session.run(step)
    close(statistics(session, norm), moved(X))


@pytest.mark.parametrize("training", [True, False])
def test_gradients_match_finite_differences(graph, backend, training):
    x, flag = gd.placeholder(gd.float64, ("n", 3)), gd.placeholder(gd.bool, ())
    norm, mix = BatchNormLayer(3, dtype=gd.float64), np.random.default_rng(1).normal(size=X.shape)
    losses = [gd.sum(gd.sin(norm(x, training=each)) * mix) for each in (training, flag)]
    point = [X.astype(np.float64), np.ones(3), np.zeros(3)]

    def loss(rows, scale, offset):
        used = (rows.mean(0), rows.var(0)) if training else START
        return np.sum(np.sin(normalised(rows, *used) * scale + offset) * mix)

    def slope(which, index):
        ends = []
        for change in (1e-6, -1e-6):
            nudged = [each.copy() for each in point]
            nudged[which][index] += change
            ends.append(loss(*nudged))
        return (ends[0] - ends[1]) / 2e-6

    slopes = [gd.gradients(each, [x, norm.scale, norm.offset]) for each in losses]
    for found in gd.Session(graph, backend).run(slopes, {x: point[0], flag: training}):
        for which, gradient in enumerate(found):
            expected = [slope(which, index) for index in np.ndindex(point[which].shape)]
            np.testing.assert_allclose(gradient.ravel(), expected, atol=1e-7)


@pytest.mark.parametrize("is_static", [False, True])
@pytest.mark.parametrize("rows", [0, 1])
def test_a_small_batch_moves_only_what_it_can_estimate(graph, backend, rows, is_static):
    x, norm = floats(rows if is_static else "n", 3), BatchNormLayer(3)
    y = norm(x, training=True)
    step, session = SGD(1.0).minimize(gd.sum(y)), gd.Session(graph, backend)
    assert_same(session.run([y, step], {x: X[:rows]})[0], np.zeros((rows, 3)))
    close(statistics(session, norm), [0.1 * X[0] * rows, np.ones(3)])
    close(session.run([norm.scale, norm.offset]), [np.ones(3), np.full(3, -rows)])


@pytest.mark.parametrize("dtype", [gd.float16, gd.bfloat16])
def test_sixteen_bit_batches_have_32_bit_statistics(graph, backend, dtype):
    # In float16, the count, the sum and the squares would all overflow.
    rows = np.tile([[100.0], [700.0]], (35_000, 3)).astype(dtype.dtype)
    x, norm = gd.placeholder(dtype, ("n", 3)), BatchNormLayer(3, dtype=dtype)
    assert (norm.scale.dtype, norm.mean.dtype) == (dtype, gd.float32)
    session = gd.Session(graph, backend)
    assert_same(session.run(norm(x, training=True), {x: rows})[:2, 0], [-1, 1], dtype.dtype)
    np.testing.assert_allclose(statistics(session, norm), moved(rows), rtol=1e-4)


def test_a_batch_that_is_split_over_a_mesh_counts_as_one(graph):
    x, norm = floats("n", 3), BatchNormLayer(3)
    step = by_minimize(norm(gd.shard(x, ("data",)), training=True), gd.variable(1.0))
    session = gd.Session(graph, mesh=gd.Mesh(data=2))
    session.run(step, {x: X})
    close(statistics(session, norm), moved(X))


def test_evaluation_freezes_and_exports(graph, backend):
    x, norm, session = floats("n", 3, name="x"), BatchNormLayer(3), gd.Session(graph, backend)
    trained, evaluated = norm(x, training=True), norm(x, training=False)
    session.run(trained, {x: X})
    frozen = session.freeze([evaluated])
    text = gd.to_stablehlo([frozen.output("x")], [frozen.output(evaluated.name)], {"n": 6})
    close(on_plain_client(text, X)[0], normalised(X, *moved(X)))
    with pytest.raises(gd.InvalidArgumentError, match=r"(?s)writes a variable.*training=False"):
        session.freeze([trained])


def test_names_do_not_depend_on_calls(graph):
    first = BatchNormLayer(3)
    for training in (True, False):
        with graph.scope.with_name(f"y_{training}"):
            assert first(X, training=training).op.name == f"y_{training}"
    BatchNormLayer(3, scale=False)
    with gd.name_scope("block"):
        assert BatchNormLayer(3, offset=False, name="norm").offset is None
    found = {op.name: op.attrs["trainable"] for op in graph.operations if op.type == "Variable"}
    trainable = ["batch_norm/scale", "batch_norm/offset", "batch_norm_1/offset", "block/norm/scale"]
    homes = ["batch_norm", "batch_norm_1", "block/norm"]
    kept = [f"{home}/{part}" for home in homes for part in ("mean", "variance")]
    assert found == dict.fromkeys(trainable, True) | dict.fromkeys(kept, False)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"channels": 0}, "channels must be at least 1"),
        ({"channels": "c"}, "channels is an integer"),
        ({"axis": 1.0}, "axis is an integer"),
        ({"momentum": 1}, "momentum must be from 0"),
        ({"momentum": -0.1}, "momentum must be from 0"),
        ({"momentum": np.nan}, "momentum must be from 0"),
        ({"epsilon": 0}, "epsilon must be positive"),
        ({"epsilon": 1e-60}, "epsilon must be positive"),
        ({"epsilon": None}, "epsilon must be positive"),
        ({"scale": np.ones(3)}, "scale is a bool"),
        ({"dtype": gd.int32}, "dtype must be a float"),
        ({"dtype": "wide"}, "wide"),
    ],
)
def test_settings_are_checked(graph, settings, message):
    with pytest.raises(gd.GraphError, match=f"BatchNormLayer: .*{message}"):
        BatchNormLayer(**{"channels": 3} | settings)
    assert len(graph) == 0


def test_calls_are_checked(graph):
    norm = BatchNormLayer(3)
    for x, training, message in [
        (floats("n", 4), True, r"it has 3 channels, but axis -1 of float32\[n, 4\] has 4"),
        (floats(3), True, "x needs a batch axis"),
        (gd.placeholder(gd.float32), False, "the rank of x must be known"),
        ([[1, 2, 3]], True, "x must be a float"),
        (X, 1, "training is a bool or a bool tensor"),
        (X, floats(), "training must be a bool scalar"),
        (X, gd.placeholder(gd.bool, (3,)), "training must be a bool scalar"),
    ]:
        with pytest.raises(gd.GraphError, match=f"BatchNormLayer: {message}") as caught:
            line = next_line()
            norm(x, training=training)
        assert caught.value.diagnostics[0].line == line
