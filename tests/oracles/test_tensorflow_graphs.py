"""Whole graphs that TensorFlow wrote: Keras models, control flow, and the published cases."""

import subprocess
import sys
from collections import Counter

import keras_models
import numpy as np
import pytest
from graphdefs import PUBLISHED, compare, verdicts

import graphdsl as gd

pytestmark = pytest.mark.oracle
RNG = np.random.default_rng(0)


@pytest.fixture(scope="module")
def tf():
    import tensorflow

    return tensorflow


def check_model(model, path, shapes, scale=1, **options):
    theirs = keras_models.tensorflow_session(keras_models.frozen(model, path, **options))
    gd.validate(graph := gd.load(path))
    assert graph.output("Identity").shape == (gd.dim("x_0"), model.output_shape[-1])
    with gd.Session(graph) as ours:
        for shape in shapes:
            x = RNG.normal(size=shape).astype(np.float32) * scale
            x[0, -2:] = 0  # which a mask skips
            expected = theirs.run("Identity:0", {"x:0": x})
            assert np.ptp(expected, axis=0).max() > 1e-3, "the model must depend on its input"
            compare(ours.run("Identity:0", {"x:0": x}), expected)


@pytest.mark.parametrize("name", keras_models.IMAGE_MODELS)
def test_keras_image_models(name, tmp_path):
    shapes = [(2, 64, 64, 3), (3, 64, 64, 3)]
    # ResNet50's logits grow with its input, and at 50 TensorFlow is 6e-4 from the float64 result.
    scale = 1 if name == "ResNet50" else 50
    check_model(keras_models.image_model(name, 64), tmp_path / "m.pb", shapes, scale)


def test_the_command_line_runs_resnet50(tmp_path):
    model, path = keras_models.image_model("ResNet50", 224), tmp_path / "m.pb"
    theirs = keras_models.tensorflow_session(keras_models.frozen(model, path))
    np.save(tmp_path / "x.npy", x := RNG.normal(size=(1, 224, 224, 3)).astype(np.float32))
    command = ["run", path, "--feed", "x=x.npy", "--fetch", "Identity", "--out", "y.npy"]
    subprocess.run([sys.executable, "-m", "graphdsl", *command], cwd=tmp_path, check=True)
    compare(np.load(tmp_path / "y.npy"), theirs.run("Identity:0", {"x:0": x}))


@pytest.mark.parametrize(("masked", "lowered"), [(False, True), (True, True), (True, False)])
def test_keras_recurrent_models(masked, lowered, tmp_path):
    model, shapes = keras_models.recurrent_model(masked), [(2, 7, 5), (3, 4, 5)]
    check_model(model, tmp_path / "m.pb", shapes, lower_control_flow=lowered)


def programs(tf):
    """Each takes a float32[None, 3] and an int32 scalar."""

    def nested_loops(x, n):
        def outer(i, total):
            inner = tf.while_loop(lambda j, t: j < i, lambda j, t: (j + 1, t * 0.5 + x), (0, total))
            return i + 1, tf.cond(i % 2 > 0, lambda: inner[1], lambda: -total)

        return tf.while_loop(lambda i, _: i < n, outer, (0, x))[1]

    def chained_conds(x, n):
        first = tf.cond(n > 1, lambda: x + 1, lambda: x * 2)
        inner = lambda: tf.cond(n > 2, lambda: first, lambda: tf.zeros_like(x))  # noqa: E731
        return tf.cond(
            n > 1,
            inner,
            lambda: tf.while_loop(lambda y: y[0, 0] < 9, lambda y: [y + 2], [first])[0],
        )

    def collected(x, n):
        def turn(i, items):
            return i + 1, items.write(i, x[0] * tf.cast(i, tf.float32))

        start = (0, tf.TensorArray(tf.float32, n + 1))
        return tf.while_loop(lambda i, _: i <= n, turn, start)[1].stack()

    def guarded(x, n):
        with tf.control_dependencies([tf.debugging.assert_less(n, 9)]):
            return tf.identity(x)

    def conds_around_a_loop(x, n):
        p, scaled = n > 1, x
        for _ in range(3):
            scaled = tf.cond(p, lambda a=scaled: a + 1, lambda a=scaled: a * 2)
        total = tf.while_loop(lambda i, _: i < n, lambda i, t: (i + 1, t + scaled), (0, x))[1]
        return tf.cond(p, lambda: total - 1, lambda: -total)

    def conds_in_test_and_body(x, n):
        p = n > 2
        return tf.while_loop(
            lambda i, _: tf.cond(p, lambda: i < 2, lambda: i < 1),
            lambda i, t: (i + 1, tf.cond(p, lambda: t + x[i * 3], lambda: t * 3)),
            (0, x[0]),
        )[1]

    def written_in_branches(x, n):
        def turn(i, items):
            last = items.read(i - 1)
            return i + 1, tf.cond(
                i < n, lambda: items.write(i, last * 2), lambda: items.write(i, -last)
            )

        items = tf.TensorArray(tf.float32, 4, clear_after_read=False).write(0, x[0])
        return tf.while_loop(lambda i, _: i < 4, turn, (1, items))[1].stack()

    return [
        nested_loops,
        chained_conds,
        collected,
        guarded,
        conds_around_a_loop,
        conds_in_test_and_body,
        written_in_branches,
        lambda x, n: tf.function(guarded)(x * 2, n),
        lambda x, n: tf.switch_case(n - 1, [lambda: x, lambda: -x, lambda: x * x]),
        lambda x, n: tf.cond(n > 1, lambda: x[:1], lambda: tf.concat([x, x], 0)),
        lambda x, n: tf.map_fn(lambda row: tf.reduce_sum(row * x), x),
        lambda x, n: tf.scan(lambda total, row: tf.tanh(total + row), x, reverse=True),
        lambda x, n: tf.function(lambda a: tf.nn.top_k(a, 2)[1] + n)(x),
        lambda x, n: tf.while_loop(
            lambda i, t: i < n, lambda i, t: (i + 1, t + x[0, i % 3]), (0, 0.0)
        )[1],
    ]


def written(tf, form, build, request, path):
    """Saves what `build(x, n)` makes. It gives TensorFlow's session and the results' names."""
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    v1, types = tf.compat.v1, [(tf.float32, [None, 3], "x"), (tf.int32, [], "n")]
    request.addfinalizer(v1.enable_control_flow_v2)
    (v1.disable_control_flow_v2 if form == "v1" else v1.enable_control_flow_v2)()
    if form == "frozen":
        specs = [tf.TensorSpec(shape, dtype, name) for dtype, shape, name in types]
        function = tf.function(build, autograph=False).get_concrete_function(*specs)
        frozen = convert_variables_to_constants_v2(function)
        graph, results = frozen.graph, frozen.outputs
    else:
        with tf.Graph().as_default() as graph:
            results = build(*(v1.placeholder(*each) for each in types))
    assert any(op.type == "Merge" for op in graph.get_operations()) == (form != "functional")
    tf.io.write_graph(graph, str(path.parent), path.name, as_text=path.suffix == ".pbtxt")
    return v1.Session(graph=graph), [each.name for each in results]


@pytest.mark.parametrize("form", ["v1", "functional", "frozen"])
def test_control_flow(tf, form, tmp_path, backend, request):
    def build(x, n):
        return [program(x, n) for program in programs(tf)]

    theirs, names = written(tf, form, build, request, path := tmp_path / "g.pbtxt")
    ours = gd.Session(gd.loads(gd.dumps(gd.load(path, outputs=names))), backend)
    for rows, count in [(2, 0), (2, 2), (4, 3), (4, 5)]:
        feeds = {"x:0": RNG.normal(size=(rows, 3)).astype(np.float32), "n:0": count}
        for actual, wanted in zip(ours.run(names, feeds), theirs.run(names, feeds), strict=True):
            compare(actual, np.asarray(wanted))
    for guarded in (names[3], names[7]):
        with pytest.raises(gd.InvalidArgumentError, match="Condition x < y did not hold"):
            ours.run(guarded, {**feeds, "n:0": 9})


def test_control_flow_that_we_cannot_follow_gives_no_value(tf, tmp_path, request):
    def forked(x, n):
        items = tf.TensorArray(tf.float32, 2, element_shape=[3])
        with tf.control_dependencies([items.write(0, x[0]).flow]):
            return items.write(1, x[1]).stack()

    def written_aside(x, n):
        def turn(i, total):
            with tf.control_dependencies([items.write(i, x[0]).flow]):
                return i + 1, total

        items = tf.TensorArray(tf.float32, 6, element_shape=[3])
        with tf.control_dependencies(tf.while_loop(lambda i, _: i < n, turn, (0, x))[:1]):
            return items.stack()

    def appended(x, n):
        start = (0, tf.TensorArray(tf.float32, 0, dynamic_size=True))
        return tf.while_loop(lambda i, _: i < n, lambda i, t: (i + 1, t.write(i, x)), start)[
            1
        ].stack()

    def drawn_once(x, n):
        def twice():
            drawn = tf.cond(n > 0, lambda: tf.random.uniform([]), lambda: tf.random.normal([]))
            return drawn, tf.cond(n > 1, lambda: drawn, lambda: -drawn)

        return tf.subtract(*tf.cond(n >= 0, twice, lambda: (0.0, 0.0)))

    def doubled(x, n):
        def rows():
            loose = (tf.TensorShape([]), tf.TensorShape([None, 3]))
            turn = lambda i, t: (i + 1, tf.concat([t, t], 0))  # noqa: E731
            return tf.shape(tf.while_loop(lambda i, _: i < n, turn, (0, x), loose)[1])[0]

        return tf.cond(n > 0, rows, lambda: 0)

    reasons = {
        forked: "as it was before a write",
        written_aside: "as it was before a write",
        appended: "a list grows in it",
        drawn_once: "random values are shared",
    }
    path = tmp_path / "g.pb"
    feeds, builders = {"x:0": np.ones((2, 3)), "n:0": 2}, [doubled, *reasons]
    theirs, (rows, *names) = written(
        tf, "v1", lambda x, n: [each(x, n) for each in builders], request, path
    )
    # A state that grows is followed, though its size must not be taken for the first one.
    assert gd.Session(gd.load(path, ["x", "n"], [rows])).run(rows, feeds) == theirs.run(rows, feeds)
    for name, reason in zip(names, reasons.values(), strict=True):
        with pytest.raises((gd.LoadError, gd.InvalidArgumentError), match=reason):
            gd.Session(gd.load(path, ["x", "n"], [name])).run(name, feeds)


def test_what_tensorflow_saves_besides_frozen_graphs(tf, tmp_path):
    v1, module = tf.compat.v1, tf.Module()
    module.w = tf.Variable(2.0)
    module.f = tf.function(lambda x: x * module.w, input_signature=[tf.TensorSpec([])])
    tf.saved_model.save(module, str(tmp_path / "saved"))
    tf.io.write_graph(module.f.get_concrete_function().graph, str(tmp_path), "v2.pb", False)
    with tf.Graph().as_default(), v1.Session() as session:
        session.run(v1.Variable(1.0, use_resource=False).initializer)
        v1.train.Saver().save(session, str(tmp_path / "run" / "model"))
        tf.io.write_graph(session.graph, str(tmp_path), "v1.pbtxt")
    for name, what in {
        "saved": "a TensorFlow SavedModel",
        "saved/saved_model.pb": "a TensorFlow SavedModel",
        "run": "a TensorFlow checkpoint",
        "run/model": "a TensorFlow checkpoint",
        "run/model.index": "a TensorFlow checkpoint",
        "run/model.meta": "a TensorFlow checkpoint",
        "v1.pbtxt": "not frozen",
        "v2.pb": "not frozen",
    }.items():
        with pytest.raises(gd.LoadError, match=f"(?s){what}.*convert_variables_to_constants"):
            gd.load(tmp_path / name)


@pytest.mark.skipif(not PUBLISHED.exists(), reason="the published GraphDefs are not here")
@pytest.mark.parametrize(("cases", "least"), [("models", 13), ("ops.zip", 1124)])
def test_published_graphs(cases, least):
    found = verdicts(PUBLISHED / cases)
    assert {name: why for name, (kind, why) in found.items() if kind == "wrong"} == {}
    assert Counter(kind for kind, _ in found.values())["match"] >= least
