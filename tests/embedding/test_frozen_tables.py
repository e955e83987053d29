"""`Session.freeze` of graphs that use embedding tables."""

import numpy as np
import pytest
from helpers import assert_same, floats
from plain_client import on_plain_client

import graphdsl as gd
from graphdsl import embedding, ops
from graphdsl.embedding import Bags, Config, Layer, Table
from graphdsl.ir.traversal import nested

ROWS = np.random.default_rng(0).normal(size=(7, 3)).astype(np.float32)
IDS = np.int32([[6, 0], [2, 2], [1, 5]])
WEIGHTS = np.float32([[0.5, 2], [1, -1], [0, 0]])  # two samples have weights that sum to 0
SPLITS = np.int32([0, 0, 2, 4, 4, 5, 6, 6])


def close(actual, expected):
    np.testing.assert_allclose(actual, np.float32(expected), rtol=1e-5, atol=1e-6, strict=True)


def combined(splits, weights, combiner):
    rows = np.zeros((len(splits) - 1, 3))
    for sample in range(len(rows)):
        own = slice(splits[sample], splits[sample + 1])
        scales = np.broadcast_to(weights, IDS.shape).ravel()[own].astype(np.float64)
        divisor = {"sum": 1, "mean": scales.sum(), "sqrtn": np.linalg.norm(scales)}[combiner]
        if divisor:
            rows[sample] = scales @ ROWS[IDS.ravel()[own]] / divisor
    return rows


@pytest.fixture
def layer():
    table = Table("my words", 7, 3, embedding.Adam(0.1))
    return Layer(
        {"a": table, "b": table, "c": table, "idle": Table("idle", 9, 2, embedding.SGD(1))}
    )


@pytest.fixture
def session(graph, backend, layer):
    session = gd.Session(graph, backend)
    session.run(layer.assign("my words", ROWS))
    return session


def integers(*shape, name):
    return gd.placeholder(gd.int32, shape, name=name)


def tables_in(graph):
    values = [op.attrs["value"] for op in nested(graph.operations) if op.type == "Const"]
    return [value for value in values if value.ndim == 2]


@pytest.mark.slow
@pytest.mark.parametrize("weighted", ["no", "scalar", "each"])
@pytest.mark.parametrize("combiner", ["sum", "mean", "sqrtn"])
def test_every_form_gives_the_same_values(layer, session, backend, combiner, weighted):
    ids, splits = integers("n", "k", name="ids"), integers("m", name="splits")
    weights = {"no": None, "scalar": -2.0, "each": floats("n", "k", name="weights")}[weighted]
    bags = {"b": Bags(ids, None, weights, combiner), "c": Bags(ids, splits, weights, combiner)}
    found = list(layer.lookup({"a": ids, **bags}).values())
    frozen, names = session.freeze(found), [x.name for x in found]
    assert [frozen.output(x.name).type for x in found] == [x.type for x in found]
    scales = {"no": 1, "scalar": -2, "each": WEIGHTS}[weighted]
    expected = [ROWS[IDS], *(combined(each, scales, combiner) for each in ([0, 2, 4, 6], SPLITS))]
    feeds = {"ids": IDS, "splits": SPLITS} | ({"weights": WEIGHTS} if weighted == "each" else {})
    for actual, wanted in zip(gd.Session(frozen, backend).run(names, feeds), expected, strict=True):
        close(actual, wanted)


@pytest.mark.slow
@pytest.mark.parametrize("has_rank", [True, False])
def test_empty_batches_narrow_ids_and_unknown_ranks(layer, session, backend, has_rank):
    ids = gd.placeholder(gd.uint8, (None, None) if has_rank else None, name="ids")
    splits = gd.placeholder(gd.uint8, (None,) if has_rank else None, name="splits")
    found = list(layer.lookup({"a": ids, "b": Bags(ids), "c": Bags(ids, splits)}).values())
    frozen, names = gd.Session(session.freeze(found), backend), [x.name for x in found]
    for some, ends in [(IDS, SPLITS), (IDS[:0], [0]), (IDS[:, :0], [0, 0, 0])]:
        means = ROWS[some].sum(1) / max(some.shape[1], 1)
        expected = [ROWS[some], means, combined(ends, 1, "mean")]
        feeds = {"ids": np.uint8(some), "splits": np.uint8(ends)}
        for actual, wanted in zip(frozen.run(names, feeds), expected, strict=True):
            close(actual, wanted)


def test_bad_batches_are_still_refused(layer, session, backend):
    ids, splits = integers("n", name="ids"), integers("m", name="splits")
    plain = layer.lookup({"a": ids})["a"]
    bags = layer.lookup({"b": Bags(ids, splits, floats("w", name="weights"))})["b"]
    frozen = gd.Session(session.freeze([plain, bags]), backend)
    good = {"ids": [1, 2], "splits": [0, 1, 2], "weights": [1, 1]}
    close(frozen.run(bags.name, good), ROWS[1:3])
    for y, change, message in [
        (plain, {"ids": [1, 7]}, "/a/.*index 7 is out of range for an axis of size 7"),
        (plain, {"ids": [-1, 2]}, "/a/.*index -1 is out of range"),
        (bags, {"ids": [9, 2], "weights": [0, 1]}, "/b/.*index 9 is out of range"),
        (bags, {"splits": [1, 1, 2]}, "row splits must rise from 0"),
        (bags, {"splits": [0, 1, 1]}, "row splits must rise from 0"),
        (bags, {"splits": [0, 3, 2]}, "row splits must rise from 0"),
        (bags, {"weights": [1]}, "/b/EnsureShape"),
    ]:
        with pytest.raises(gd.InvalidArgumentError, match=message) as caught:
            frozen.run(y.name, good | change)
        assert caught.value.diagnostics[0].line == y.op.line


def test_a_trained_model_is_saved_loaded_and_exported(layer, session, backend, tmp_path):
    ids, splits, w = integers("n", name="ids"), integers("m", name="splits"), gd.variable(2.0)
    y = layer.lookup({"a": Bags(ids, splits)})["a"] * w + gd.sum(layer.read("my words"), axis=0)
    step = layer.minimize(layer.lookup({"b": np.arange(7)})["b"])
    frozen = session.freeze([y])
    session.run(step)  # which must not reach the graph that is already frozen
    (table,) = tables_in(frozen)
    assert_same(table, ROWS)
    assert [x.name for x in frozen.results] == [y.name]
    gd.save(frozen, tmp_path / "model.safetensors")
    loaded, expected = gd.load(tmp_path / "model.safetensors"), combined(SPLITS, 1, "mean")
    expected = expected * 2 + ROWS.sum(0)
    close(gd.Session(loaded, backend).run(y.name, {"ids": IDS.ravel(), "splits": SPLITS}), expected)
    inputs = [loaded.output("ids"), loaded.output("splits")]
    text = gd.to_stablehlo(inputs, [loaded.output(y.name)], {"n": 6, "m": 8})
    close(on_plain_client(text, IDS.ravel(), SPLITS)[0], expected)
    assert np.isnan(on_plain_client(text, IDS.ravel() + 1, SPLITS)[0]).all()
    # Adam's first step, with no correction of bias, for gradients of 1. Its beta2 is a float32.
    close(tables_in(session.freeze([y]))[0], ROWS - 0.1 * 0.1 / np.sqrt(1 - np.float32(0.999)))


def test_sizes_that_the_data_decide(layer, session, backend):
    ids = integers(None, name="ids")
    rows = layer.lookup({"a": ids[ids >= 0]})["a"]
    y = gd.reshape(rows, [rows.shape[0] * 3])
    frozen = gd.Session(gd.loads(gd.dumps(session.freeze([y]))), backend)
    close(frozen.run(y.name, {"ids": [5, -1, 2]}), ROWS[[5, 2]].ravel())


def test_lookups_in_regions(layer, session, backend):
    ids = integers("n", name="ids")

    @gd.function
    def row(i):
        return gd.cond(
            i >= 0, lambda: layer.lookup({"a": i})["a"], lambda: layer.read("my words")[0]
        )

    y = gd.scan(lambda _, i: (None, row(i)), None, ids)[1] + row(ids[0])
    frozen = gd.loads(gd.dumps(session.freeze([y])))
    given, expected = np.int32([4, -1, 2]), ROWS[[4, 0, 2]] + ROWS[4]
    close(gd.Session(frozen, backend).run(y.name, {"ids": given}), expected)
    text = gd.to_stablehlo([frozen.output("ids")], [frozen.output(y.name)], {"n": 3})
    close(on_plain_client(text, given)[0], expected)


@pytest.mark.parametrize("options", [{"backend": "numpy"}, {}, {"mesh": gd.Mesh(a=2)}], ids=str)
def test_tables_that_were_never_used_get_their_first_values(graph, layer, options):
    y = layer.lookup({"a": np.arange(7)})["a"]
    frozen = gd.Session(graph, seed=3, **options).freeze([y])
    assert_same(gd.Session(frozen, "numpy").run(y.name), gd.Session(graph, "numpy", seed=3).run(y))


def test_training_is_refused(graph, layer, session):
    y = layer.lookup({"a": [1]})["a"]
    for earlier, message in [
        (layer.minimize(y), "EmbeddingUpdate: it trains embedding tables"),
        (layer.assign("my words", ROWS), "Load.*a frozen graph has only constants"),
    ]:
        with graph.scope.with_control_dependencies([earlier]):
            later = gd.identity(y)
        with pytest.raises(gd.InvalidArgumentError, match=message):
            session.freeze([later])
    for only_for_training in (y.op.outputs[0], layer.read("my words").op.outputs[1]):
        with pytest.raises(gd.InvalidArgumentError, match="is for training"):
            session.freeze([only_for_training])


def test_tensorflows_ops(graph, backend):
    table = Table("t", 7, 3, embedding.SGD(1), num_features=1)
    config = Config([table], batch_size_per_tensor_core=2, sharding_strategy="mod")
    retrieve = ops.RetrieveTPUEmbeddingStochasticGradientDescentParameters
    shard, session = retrieve.create(graph.scope, 3, 1, 0).parameters, gd.Session(graph, backend)
    with pytest.raises(gd.FailedPreconditionError, match=r"Retrieve.*must run first"):
        session.freeze([shard])
    session.run(ops.ConfigureTPUEmbedding.create(graph.scope, config))
    load = ops.LoadTPUEmbeddingStochasticGradientDescentParameters
    session.run(load.create(graph.scope, ROWS, 1, 0, 0))
    assert_same(gd.Session(session.freeze([shard]), backend).run(shard.name), ROWS[[1, 4]])
    received = ops.RecvTPUEmbeddingActivations.create(graph.scope, 1, config).outputs
    with pytest.raises(gd.InvalidArgumentError, match=r"Recv.*queue of batches"):
        session.freeze(received)
