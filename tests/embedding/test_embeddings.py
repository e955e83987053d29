"""Lookups and updates. tests/oracles holds the optimisers and combiners to TensorFlow's."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from embedding_model import BATCH, OPTIMIZERS, SIZE, WIDTH, train
from helpers import assert_same, floats
from safetensors.numpy import load_file

import graphdsl as gd
from graphdsl import embedding, ops
from graphdsl.embedding import Bags, Config, Feature, Layer, Table

ROWS = np.float32([[i, 10 * i] for i in range(5)])
LOAD = ops.LoadTPUEmbeddingStochasticGradientDescentParameters
RETRIEVE = ops.RetrieveTPUEmbeddingStochasticGradientDescentParameters
MESH = gd.Mesh(a=2, b=2)


def started(graph, backend, config, **options):
    session = gd.Session(graph, backend, **options)
    session.run(ops.ConfigureTPUEmbedding.create(graph.scope, config))
    for index in range(len(config.tables)):
        session.run(LOAD.create(graph.scope, ROWS * (index + 1), 1, 0, index))
    return session


def one_table(batch=4, optimizer=OPTIMIZERS[0], **options):
    return Config([Table("t", 5, 2, optimizer, 1)], batch_size_per_tensor_core=batch, **options)


def enqueue(graph, *lists, mode="unspecified", **attrs):
    op_class = ops.EnqueueTPUEmbeddingArbitraryTensorBatch
    return op_class.create(graph.scope, *lists, mode, device_ordinal=0, **attrs)


@pytest.mark.parametrize(
    ("combiner", "first"),
    [("sum", [9, 0, 2, 0]), ("mean", [1.8, 0, 4, 0]), ("sqrtn", [3, 0, 4, 0])],
)
def test_a_worked_example_in_each_form(graph, backend, combiner, first):
    config, ids, weights = one_table(), [[1, 3, 1, 4]], [[1, 2, 2, 0.5]]
    session, (found,) = (
        started(graph, backend, config),
        ops.RecvTPUEmbeddingActivations.create(graph.scope, 1, config).outputs,
    )
    forms = [[0, 3, 3, 4, 4], [3, 3, 4, 4], [[0, 0], [0, 1], [0, 2], [2, 0]]]
    enqueues = [enqueue(graph, [places], ids, weights, combiners=[combiner]) for places in forms]
    enqueues.append(
        ops.EnqueueTPUEmbeddingSparseBatch.create(
            graph.scope, [[0, 0, 0, 2]], ids, weights, "train", 0, [combiner]
        )
    )
    session.run(enqueues)
    for _ in enqueues:
        np.testing.assert_allclose(session.run(found), np.outer(first, [1, 10]), rtol=1e-6)
    session.run(
        [
            enqueue(graph, [[2] * 4], [[1, 2]], [[1.0, -1.0]], combiners=["mean"]),
            enqueue(graph, [[]], [[]], [[]]),
        ]
    )
    assert not session.run(found).any() and not session.run(found).any()


def test_shared_tables_dynamic_rates_and_clipping(graph, backend):
    clipped = embedding.SGD(embedding.Dynamic(1), limits=(0.5, None), gradient_limits=(None, 2.5))
    a, b = Table("a", 5, 2, embedding.SGD(embedding.Dynamic(0))), Table("b", 5, 2, clipped)
    config = Config([a, b], [Feature("x", b, [2, 1]), Feature("y", a, [1]), Feature("z", b, [3])])
    session = started(graph, backend, config)
    found = ops.RecvTPUEmbeddingActivations.create(graph.scope, 3, config).outputs
    send = ops.SendTPUEmbeddingGradients.create(
        graph.scope, [gd.ones(x.shape) for x in found], [3.0, 2.0], config
    )
    by_table = ops.EnqueueTPUEmbeddingIntegerBatch.create(
        graph.scope, [[2], [4, 1, 4, 4, 3]], "training", 0
    )
    for each in (enqueue(graph, [[]] * 3, [[4, 1], [2], [4, 4, 3]], [[]] * 3), by_table):
        session.run(each)
        assert [x.tolist() for x in session.run(found)] == [
            [[[8, 80]], [[2, 20]]],
            [[2, 20]],
            [[8, 80], [8, 80], [6, 60]],
        ]
    session.run(send)
    tables = session.run([RETRIEVE.create(graph.scope, 1, 0, table_name=name) for name in "ab"])
    assert_same(tables[0], [[0, 0], [1, 10], [-1, 17], [3, 30], [4, 40]])
    assert_same(tables[1], [[0, 0], [0.5, 18], [4, 40], [4, 58], [3, 75]])


def test_adam_with_its_epsilon_inside_the_root(graph, backend):
    layer = Layer({"x": Table("t", 5, 2, embedding.Adam(2.0, 0.5, 0.75, 4.0))})
    step, session = layer.minimize(6 * layer.lookup({"x": [1]})["x"]), gd.Session(graph, backend)
    session.run(layer.assign("t", ROWS))
    session.run(step)  # m = 3 and v = 9, so the root is 5
    np.testing.assert_allclose(
        session.run(layer.read("t")) - ROWS, [[0, 0], [-1.2] * 2, *[[0, 0]] * 3], 1e-6
    )


@pytest.mark.parametrize(
    ("strategy", "shards"),
    [
        ("div", [[0, 1, 2], [3, 4, 5], [6, 7], [8, 9]]),
        ("mod", [[0, 4, 8], [1, 5, 9], [2, 6], [3, 7]]),
    ],
)
def test_shards_are_loaded_and_retrieved_by_the_strategy(graph, backend, strategy, shards):
    config = Config(
        [Table("t", 10, 1, num_features=2)],
        batch_size_per_tensor_core=5,
        num_hosts=4,
        sharding_strategy=strategy,
    )
    session = gd.Session(graph, backend)
    session.run(ops.ConfigureTPUEmbedding.create(graph.scope, config))
    session.run(
        [
            LOAD.create(graph.scope, np.float32(ids)[:, None], 4, n, 0)
            for n, ids in enumerate(shards)
        ]
    )
    enqueued = ops.EnqueueTPUEmbeddingIntegerBatch.create(
        graph.scope, [np.arange(10)], "inference", 0
    )
    _, found = session.run(
        [enqueued, ops.RecvTPUEmbeddingActivations.create(graph.scope, 1, config)]
    )
    assert found.ravel().tolist() == list(range(10))
    assert [
        session.run(RETRIEVE.create(graph.scope, 4, n, 0)).ravel().tolist() for n in range(4)
    ] == shards
    with pytest.raises(
        gd.InvalidArgumentError, match=r"shard 3 of the table 't' is \[2, 1\], not \[3, 1\]"
    ):
        session.run(LOAD.create(graph.scope, np.ones((3, 1), np.float32), 4, 3, 0))
    with pytest.raises(gd.InvalidArgumentError, match="needs RetrieveTPUEmbeddingStochastic"):
        session.run(
            ops.RetrieveTPUEmbeddingAdagradParameters.create(graph.scope, 1, 0, 0).parameters
        )


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", OPTIMIZERS[1:4], ids=lambda each: each.OP_NAME)
def test_numpy_one_device_and_four_give_the_same_tables(optimizer):
    table = Table("t", SIZE, WIDTH, optimizer, 1)
    config = Config([table], batch_size_per_tensor_core=BATCH, num_hosts=2, sharding_strategy="mod")
    expected = train(optimizer, "sqrtn", backend="numpy")
    for options in ({}, {"mesh": MESH, "config": config}):
        for ours, theirs in zip(train(optimizer, "sqrtn", **options), expected, strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)


def test_a_table_on_a_mesh_is_never_gathered(graph, tmp_path, monkeypatch):
    monkeypatch.setenv("GRAPHDSL_DUMP", str(tmp_path))
    layer = Layer({"x": Table("t", 9001, 7, embedding.Adagrad())})
    gd.Session(graph, mesh=MESH).run(layer.minimize(layer.lookup({"x": [1, 9000]})["x"]))
    texts = [path.read_text() for path in tmp_path.glob("*/5-*")]
    updates = [text for text in texts if "sqrt" in text]
    assert (
        updates
        and not re.search(r"f32\[9004,7\]", "".join(updates))
        and "f32[2251,7]" in updates[0]
    )


def test_batches_of_any_size_share_a_few_programs(graph, modules):
    layer, ids = Layer({"x": Table("t", 50, 2)}), gd.placeholder(gd.int32, ["n"])
    splits = gd.placeholder(gd.int32, [3])
    found = layer.lookup({"x": Bags(ids, splits, combiner="sum")})["x"]
    step, session = layer.minimize(found), gd.Session(graph)
    session.run(layer.read("t"))
    modules.clear()
    for count in range(1, 257, 3):
        session.run(step, {ids: np.arange(count) % 50, splits: [0, 1, count]})
    assert len(modules) == 2 * 3 + 1  # for 64, 128 and 256 ids, and the gradient


@pytest.mark.parametrize(
    ("lists", "reason"),
    [
        (([[]], [[0, 1, 5, 2]], [[]]), "feature 't' of the table 't', the id 5 is outside"),
        (([[]], [[0, 1, -1, 2]], [[]]), "the id -1 is outside"),
        (([[]], [np.int64([0, 1, 2**32, 2])], [[]]), "the id 4294967296 is outside"),
        (([[]], [[0]], [[]]), "one id for each of 4 samples, not 1"),
        (([[0, 2, 1, 2, 2]], [[0, 1]], [[]]), "row splits must rise"),
        (([[[4, 0]]], [[0]], [[]]), r"outside the shape \[4\]"),
        (([[[0, 0]]], [[0]], [[1.0, 2.0]]), "1 ids but 2 weights"),
        (([[], []], [[0], [0]], [[], []]), "each of the 1 features, not 2"),
    ],
)
def test_a_bad_batch_changes_nothing(graph, lists, reason):
    session = started(graph, "numpy", config := one_table())
    with pytest.raises(gd.InvalidArgumentError, match=reason):
        session.run(enqueue(graph, *lists))
    with pytest.raises(gd.DeadlineExceededError):
        session.run(ops.RecvTPUEmbeddingActivations.create(graph.scope, 1, config), timeout=0.02)
    assert_same(session.run(RETRIEVE.create(graph.scope, 1, 0, 0)), ROWS)


def test_the_modes(graph):
    session = started(graph, "numpy", config := one_table(1, embedding.SGD(1.0)))
    receive = ops.RecvTPUEmbeddingActivations.create(graph.scope, 1, config)
    send = ops.SendTPUEmbeddingGradients.create(graph.scope, [gd.ones((1, 2))], [], config)
    session.run([enqueue(graph, [[]], [[1]], [[]], mode="inference")])
    for fetches in ([receive, send], send):
        with pytest.raises(gd.FailedPreconditionError, match="enqueued for training"):
            session.run(fetches)
    session.run(enqueue(graph, [[]], [[2]], [[]], mode="backward_pass_only"))
    session.run(send)
    assert_same(session.run(RETRIEVE.create(graph.scope, 1, 0, 0))[1:3], [[1, 10], [1, 19]])
    with pytest.raises(gd.InvalidArgumentError, match="not 'eval'"):
        session.run(enqueue(graph, [[]], [[1]], [[]], mode="eval"))


@pytest.mark.parametrize("mesh", [None, MESH])
def test_a_loop_trains_while_a_thread_enqueues(graph, mesh):
    session = started(graph, "jax", config := one_table(1, embedding.SGD(0.5)), mesh=mesh)

    def turn(i):
        found = ops.RecvTPUEmbeddingActivations.create(gd.current_scope(), 1, config).outputs
        ops.SendTPUEmbeddingGradients.create(gd.current_scope(), [found[0] * 1], [], config)
        return i + 1

    loop, put = gd.while_loop(lambda i: i < 3, turn, (0,)), enqueue(graph, [[]], [[4]], [[]])
    with ThreadPoolExecutor() as pool:
        running = pool.submit(session.run, loop, timeout=60)
        for _ in range(3):
            session.run(put)
        running.result()
    assert_same(session.run(RETRIEVE.create(graph.scope, 1, 0, 0))[4], [0.5, 5])


def model():
    items = Table("items", 9, 2, embedding.Adagrad(embedding.Dynamic(0)))
    layer = Layer({"item": items, "history": items, "user": Table("users", 5, 2, embedding.Adam())})
    ids, w = gd.placeholder(gd.int32, ["batch", 3], name="ids"), gd.variable(1.0, name="w")
    found = layer.lookup({"item": ids[:, 0], "history": Bags(ids), "user": ids % 5})
    assert [str(x.shape) for x in found.values()] == ["[batch, 2]", "[batch, 2]", "[batch, 3, 2]"]
    loss = gd.identity(
        gd.sum(gd.square(w * found["item"] * found["history"] - found["user"][:, 0])), "loss"
    )
    with gd.current_scope().with_name("step"):
        sparse = layer.minimize(loss, [0.1])
    return (
        layer,
        [loss, sparse, gd.optimizers.SGD().minimize(loss)],
        {"ids": [[1, 8, 8], [2, 0, 1]]},
    )


@pytest.mark.slow
def test_a_layer_resumes_from_a_checkpoint_on_another_mesh_and_from_a_saved_graph(graph, tmp_path):
    _, step, feeds = model()
    session, path = gd.Session(graph, seed=1), tmp_path / "state.safetensors"
    first = session.run(step, feeds)[0]
    session.save(path)
    expected = [session.run(step, feeds)[0] for _ in range(3)]
    assert expected[-1] < first
    resumed = gd.Session(gd.loads(gd.dumps(graph)), mesh=MESH)
    resumed.restore(path)
    names = ["loss", "step", step[2].name]
    np.testing.assert_allclose([resumed.run(names, feeds)[0] for _ in range(3)], expected, 1e-5)


def test_the_frozen_checkpoint_and_one_that_does_not_fit(graph, tmp_path):
    sample = Path(__file__).parents[1] / "samples" / "v1-embedding.safetensors"
    layer, session = Layer({"x": Table("t", 5, 2, embedding.Adagrad())}), gd.Session(graph, "numpy")
    table = layer.read("t")
    session.restore(sample)
    assert_same(session.run(table), ROWS)
    with (
        gd.Graph() as other,
        pytest.raises(gd.LoadError, match=r"embedding:t/parameters.*float32\[6, 2\]"),
    ):
        Layer({"x": Table("t", 6, 2)}).read("t")
        gd.Session(other, "numpy").restore(sample)
    with gd.Graph() as late:
        session = gd.Session(late, "numpy")
        assert "embedding:t/parameters" in session.restore(sample).unused
        assert_same(
            session.run(Layer({"x": Table("t", 5, 2, embedding.Adagrad())}).read("t")), ROWS
        )
    with gd.Graph() as late, pytest.raises(gd.LoadError, match=r"after the restore as float32\[6"):
        session = gd.Session(late, "numpy")
        session.restore(sample)
        session.run(Layer({"x": Table("t", 6, 2)}).read("t"))


def test_a_bad_id_or_a_hunt_leaves_a_layer_as_it_was(graph, backend):
    layer, step, feeds = model()
    session, state = gd.Session(graph, backend), [layer.read("items"), layer.read("users"), "w"]
    before = session.run(state)
    with pytest.raises(gd.InvalidArgumentError, match="'history' of the table 'items', the id 9"):
        session.run(step, {"ids": [[1, 9, 0]]})
    assert gd.debug.first_non_finite(session, step, feeds) is None
    np.testing.assert_equal(session.run(state), before)
    with pytest.raises(gd.NotFoundError, match="did you mean 'item'"):
        layer.lookup({"itme": [1]})
    with pytest.raises(gd.ValidationError, match="not computed from a lookup"):
        layer.minimize(floats())


def test_threads_each_update_the_rows_that_they_looked_up(graph, backend):
    layer, ids = Layer({"x": Table("t", 5, 2, embedding.SGD(1.0))}), gd.placeholder(gd.int32, ())
    step = layer.minimize(layer.lookup({"x": ids})["x"] * gd.astype(ids, gd.float32))
    session = gd.Session(graph, backend)
    session.run(layer.assign("t", ROWS))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda i: session.run(step, {ids: i % 5}), range(50)))
    assert_same(session.run(layer.read("t")), ROWS - 10 * ROWS[:, :1])


def test_a_large_update_goes_in_parts_that_keep_an_id_together(graph, backend, monkeypatch):
    monkeypatch.setattr(embedding.tables, "_MOST_UPDATED", 1)
    counts = np.array([30, 200, 0, 34, 64])
    layer, session = (
        Layer({"x": Table("t", 5, 2, embedding.Adagrad(1.0))}),
        gd.Session(graph, backend),
    )
    ids = np.random.default_rng(0).permutation(np.repeat(np.arange(5), counts))
    session.run([layer.assign("t", ROWS), layer.minimize(layer.lookup({"x": ids})["x"])])
    expected = ROWS - (counts / np.sqrt(0.1 + counts**2))[:, None]
    np.testing.assert_allclose(session.run(layer.read("t")), expected, atol=1e-6)


def test_minimize_leaves_the_rows_that_no_gradient_reaches(graph):
    table = Table("t", 5, 2, embedding.FTRL(1.0))
    layer, session = Layer({"a": table, "b": table}), gd.Session(graph, "numpy")
    found, loaded = layer.lookup({"b": [3], "a": [1]}), layer.assign("t", ROWS)
    session.run(loaded)
    session.run(layer.minimize(found["a"] * gd.stop_gradient(found["b"])))
    assert (session.run(layer.read("t")) != ROWS).any(axis=1).tolist() == [0, 1, 0, 0, 0]
    inner = gd.cond(True, lambda: layer.lookup({"a": [2]})["a"], lambda: found["a"])
    with pytest.raises(gd.ValidationError, match="cannot reach it in its region"):
        layer.minimize(found["b"] + inner)
    with pytest.raises(gd.ValidationError, match="reads a whole table"):
        layer.minimize(found["a"] + layer.read("t"))
    with pytest.raises(gd.InvalidArgumentError, match=r"their weights \[0\]"):
        session.run(layer.lookup({"a": Bags([1, 2], weights=np.ones(0))}))
    with pytest.raises(gd.ValidationError, match="one layer"):
        Layer({"a": table, "b": table}).read("t")
    with pytest.raises(gd.InvalidArgumentError, match=r"\[2, 3\], but their weights \[3, 2\]"):
        session.run(layer.lookup({"a": Bags(np.ones((2, 3), int), weights=np.ones((3, 2)))}))


def test_a_batch_is_applied_once(graph):
    session = started(graph, "numpy", config := one_table(1, embedding.SGD(1.0)))
    receive = ops.RecvTPUEmbeddingActivations.create(graph.scope, 1, config)
    stuck = ops.InfeedDequeue.create(graph.scope, gd.int32, ())
    send = ops.SendTPUEmbeddingGradients.create(graph.scope, [gd.ones((1, 2))], [], config)
    session.run(enqueue(graph, [[]], [[0]], [[]]))
    with pytest.raises(gd.DeadlineExceededError):
        session.run([receive, stuck], timeout=0.2)
    with pytest.raises(gd.FailedPreconditionError):
        session.run(send)
    session.run(receive)
    with ThreadPoolExecutor(4) as pool:
        outcomes = [pool.submit(session.run, send) for _ in range(4)]
    assert sorted(each.exception() is None for each in outcomes) == [0, 0, 0, 1]
    assert_same(session.run(RETRIEVE.create(graph.scope, 1, 0, 0))[0], [-1, -1])


def test_a_checkpoint_has_every_table_from_one_step(graph, tmp_path):
    layer = Layer({name: Table(name, 1, 1, embedding.SGD(1.0)) for name in "ab"})
    step, session = layer.minimize(sum(layer.lookup({"a": 0, "b": 0}).values())), gd.Session(graph)
    session.run([layer.assign(name, [[0]]) for name in "ab"])
    with ThreadPoolExecutor() as pool:
        training = pool.submit(lambda: [session.run(step) for _ in range(300)])
        while not training.done():
            session.save(tmp_path / "state.safetensors")
            a, b = load_file(tmp_path / "state.safetensors").values()
            assert a == b
    assert session.run(layer.read("a")) == -300
