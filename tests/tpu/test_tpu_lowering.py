"""What can be known of a TPU's programs without its compiler.

A session is told that its CPU devices are TPUs. JAX lowers each of its programs for that platform,
and the CPU then runs the same text, so that the values can be checked too.
"""

import re

import jax
import numpy as np
import pytest
import train_sharded
from embedding_model import OPTIMIZERS
from graphdefs import PUBLISHED, compare, load_case
from helpers import LOWERED, ON_DEVICE, SAMPLED, floats
from hypothesis import given, settings
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir
from programs import loop_of_unsampled_ops

import graphdsl as gd
from graphdsl import ops
from graphdsl.ir.traversal import nested
from graphdsl.lower.effects import HOST_CALL
from graphdsl.runtime.xla import devices, link
from graphdsl.testing import op_cases
from graphdsl.testing.arrays import disagreement

FACTORISATIONS = {"Eigh", "LuDecomposition", "ProductOfElementaryHouseholderReflectors", "Qr"}
"""The calls that JAX writes for a TPU."""
MESH = gd.Mesh(data=2, model=2)


def exported_for_tpu(module, found):
    """The text that a portable artifact of the program reads back as.

    Only a TPU's own client can turn a call to the host into sends and receives, so those stay.
    """
    function, arguments = link.jitted(module, found)
    allowed = [jax.export.DisabledSafetyCheck.custom_call(HOST_CALL)]
    with pytest.MonkeyPatch.context() as patch, jax.enable_x64(True), found.entered():
        patch.setattr(link, "_call_back", lambda *given: None)
        exported = jax.export.export(function, platforms=["tpu"], disabled_checks=allowed)
        exported = exported(*arguments)
    assert exported.platforms == ("tpu",)
    with mlir.make_ir_context() as context:
        artifact = exported.mlir_module_serialized
        return str(stablehlo.deserialize_portable_artifact(context, artifact))


def custom_calls(text):
    return set(re.findall(r'custom_call @"?([\w.]+)', text))


@pytest.fixture
def programs(monkeypatch):
    """The text of each program that a session lowers, having held it to what a TPU takes."""
    seen, find, lowered = [], devices.find, link.lowered

    def as_tpus(*given):
        found, platforms = find(*given)
        return found, dict.fromkeys(platforms, "tpu")

    class Checked:
        def __init__(self, module, found):
            seen.append(text := exported_for_tpu(module, found))
            assert custom_calls(text) - FACTORISATIONS == (
                {HOST_CALL} if module.host_calls else set()
            )
            self.lowered = lowered(module, found)

        def compile(self, options):
            assert not any("cpu" in name for name in options or ())
            return self.lowered.compile(options)

    monkeypatch.setattr(devices, "find", as_tpus)
    monkeypatch.setattr(link, "lowered", Checked)
    return seen


def test_a_call_that_only_a_cpu_has_would_be_seen():
    function = jax.jit(jax.numpy.linalg.cholesky)
    text = jax.export.export(function, platforms=["cpu"])(np.eye(2, dtype="f4")).mlir_module()
    assert custom_calls(text) == {"lapack_spotrf_ffi"}


@pytest.mark.slow
@pytest.mark.parametrize("op_class", LOWERED, ids=lambda op: op.OP_NAME)
def test_every_op_that_has_samples(op_class, programs):
    @settings(max_examples=2 * settings().max_examples // 3)
    @given(op_cases(op_class))
    def lowers(case):
        try:
            with gd.Session(case.graph) as session:
                results = session.run(case.fetches, case.feeds)
        except gd.UnimplementedError as error:  # our own check, which the docs describe
            assert "no matrix product of 64-bit integers" in str(error)
        else:
            for x, result in zip(case.fetches, results, strict=True):
                assert x.dtype == gd.string or not disagreement(result, case.expected[x])

    lowers()
    assert programs


@pytest.mark.parametrize("mesh", [None, MESH])
def test_a_loop_with_feeds_and_every_other_device_op(graph, mesh, programs):
    iterator = gd.data.range(9).make_iterator()
    done, v = loop_of_unsampled_ops(iterator)
    used = {op.signature.spec.op_class for op in nested(graph.operations)}
    assert ON_DEVICE - set(SAMPLED) <= used
    pair = [gd.constant([1, 2], gd.int64), True]
    puts = [
        ops.InfeedEnqueue.create(graph.scope, gd.ones(4), [4], device_ordinal=0),
        ops.InfeedEnqueueTuple.create(graph.scope, pair, [[2], []], device_ordinal=0),
    ]
    expected = np.zeros((8, 4))
    with gd.Session(graph, mesh=mesh) as session:
        session.run(iterator.initializer)
        for turn in range(9):
            session.run(puts)
            expected = expected * 2 + 1
            expected[turn % 8] += 1
        session.run(done, timeout=60)
        np.testing.assert_array_equal(session.run(v), expected)
    assert any("stablehlo.while" in text and HOST_CALL in text for text in programs)


@pytest.mark.slow
def test_a_sharded_training_step(programs):
    model, batch = train_sharded.build(layers=1), next(train_sharded.batches(4))
    losses = []
    for options in ({"backend": "numpy"}, {"mesh": MESH}):
        with gd.Session(model.graph, seed=0, **options) as session:
            step = [model.loss, model.step]
            losses.append([session.run(step, {model.tokens: batch})[0] for _ in range(3)])
    np.testing.assert_allclose(*losses, rtol=1e-4)
    assert "sdy.sharding_constraint" in programs[-1] and "dot_general" in programs[-1]


@pytest.mark.slow
def test_embedding_steps_with_each_optimiser_on_a_mesh(graph, programs):
    tables = [gd.embedding.Table(f"t{i}", 40, 8, each) for i, each in enumerate(OPTIMIZERS[:4])]
    layer, ids = gd.embedding.Layer({t.name: t for t in tables}), gd.placeholder(gd.int32, ["n", 2])
    loss = gd.tanh(sum(layer.lookup({t.name: gd.embedding.Bags(ids) for t in tables}).values()))
    step, feeds, losses = layer.minimize(loss), {ids: np.arange(8).reshape(4, 2)}, []
    for options in ({"backend": "numpy"}, {"mesh": gd.Mesh(a=4)}):
        with gd.Session(graph, seed=0, **options) as session:
            losses.append([session.run([loss, step], feeds)[0] for _ in range(3)])
    np.testing.assert_allclose(*losses, atol=1e-5)
    assert any("stablehlo.scatter" in text for text in programs)


def test_the_tuning_for_a_cpu_is_left_out(graph, programs):
    x = floats(1, 4, 4, 2)
    y = gd.nn.conv(x, np.ones((2, 2, 1, 2)), groups=2)
    assert gd.Session(graph).run(y, {x: np.ones((1, 4, 4, 2))}).max() == 4
    assert "feature_group_count = 2" in programs[0]


@pytest.mark.slow
@pytest.mark.skipif(not PUBLISHED.exists(), reason="the published GraphDefs are not here")
def test_the_published_tensorflow_models(programs):
    folders = sorted((PUBLISHED / "models").iterdir())
    for folder in folders:
        graph, feeds, fetches, expected = load_case(folder)
        with gd.Session(graph) as session:
            for pair in zip(session.run(fetches, feeds), expected, strict=True):
                compare(*pair)
    assert len(programs) >= len(folders) > 0


def assert_same_as_numpy(y, feeds):
    ours, reference = (gd.Session(y.op.env, each).run(y, feeds) for each in ("jax", "numpy"))
    np.testing.assert_allclose(ours, reference, rtol=1e-4, atol=1e-4)


@pytest.mark.oracle
def test_minilm(programs):
    import sentence_similarity

    encoder = sentence_similarity.build(*sentence_similarity.download())
    ids = np.arange(1000, 1016).reshape(2, 8)
    assert_same_as_numpy(encoder.hidden, {encoder.ids: ids, encoder.mask: ids > 0})
    assert len(programs) == 1


@pytest.mark.oracle
def test_resnet(programs):
    import classify_image

    model = classify_image.build(classify_image.download())
    images = np.random.default_rng(0).random((1, 64, 64, 3))
    assert_same_as_numpy(model.logits, {model.images: images})
    assert len(programs) == 1
