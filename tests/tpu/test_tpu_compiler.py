"""Compiles with the real TPU compiler. Nothing here runs on a TPU."""

import json
import resource

import numpy as np
import pytest
import train_sharded
from embedding_model import OPTIMIZERS
from helpers import LOWERED, ON_DEVICE, SAMPLED, floats, next_line
from hypothesis import given, settings
from programs import loop_of_unsampled_ops
from typer.testing import CliRunner

import graphdsl as gd
from graphdsl import ops
from graphdsl.cli import app
from graphdsl.ir.traversal import nested
from graphdsl.lower.target import Target
from graphdsl.testing import op_cases
from graphdsl.tpu import child
from graphdsl.tpu.report import module_for

pytestmark = pytest.mark.tpu

V5E = "v5e:2x2"


def modules_of(op_class):
    """One for each combination of dtypes that is drawn, with the 64-bit ones first."""
    found = {}

    @settings(max_examples=4 * settings().max_examples)
    @given(op_cases(op_class))
    def collect(case):
        op = case.graph.operations[-1]
        kinds = tuple(x.dtype.name for x in (*op.inputs[:2], *op.outputs[:1]))
        try:
            module, _ = module_for(list(case.feeds), case.fetches, case.dims)
        except gd.UnimplementedError as error:  # our own check, which the docs describe
            assert "64-bit integers" in str(error) or "runs on the host" in str(error)
        except gd.InvalidArgumentError as error:
            assert "rank is unknown" in str(error) or "dims must give" in str(error)
        else:
            is_empty = any(value.size == 0 for value in case.expected.values())
            found.setdefault((is_empty, "64" not in str(kinds), kinds), module)

    collect()
    ordered = [found[key] for key in sorted(found)]
    return ordered if settings().max_examples > 10 else ordered[:2] + ordered[2:][-2:]


@pytest.mark.parametrize("part", range(4))
def test_every_op_that_has_samples(part):
    op_classes = LOWERED[part::4]
    modules = [(op.OP_NAME, module) for op in op_classes for module in modules_of(op)]
    assert {name for name, _ in modules} == {op.OP_NAME for op in op_classes}
    results = child.ask(V5E, None, [module for _, module in modules])["results"]
    assert {
        name: r["error"] for (name, _), r in zip(modules, results, strict=True) if "error" in r
    } == {}


@pytest.mark.parametrize("mesh", [None, gd.Mesh(data=2, model=2)])
def test_a_loop_with_feeds_and_every_other_device_op(graph, mesh):
    done, _ = loop_of_unsampled_ops(gd.data.range(9).make_iterator(), ["grpc://127.0.0.1:1"])
    used = {op.signature.spec.op_class for op in nested(graph.operations)}
    assert ON_DEVICE - set(SAMPLED) <= used
    assert gd.compile_for(V5E, [], [done], mesh=mesh).fits


def test_minilm():
    import sentence_similarity

    config, weights = sentence_similarity.download()
    encoder = sentence_similarity.build(config, weights)
    dims = {"batch": 8, "seq": 128}
    compiled = gd.compile_for(V5E, [encoder.ids, encoder.mask], [encoder.hidden], dims)
    products = 6 * 2 * 8 * 128 * (4 * 384**2 + 2 * 384 * 1536 + 2 * 128 * 384)
    assert compiled.fits and 0.95 < compiled.flops / products < 1.1
    assert 0.95 < compiled.argument_bytes / sum(w.nbytes for w in weights.values()) < 1.05


def test_resnet():
    import classify_image

    model = classify_image.build(classify_image.download())
    compiled = gd.compile_for(
        V5E, [model.images], [model.logits], {"batch": 1, "height": 224, "width": 224}
    )
    # The published 1.82 billion multiply-adds are those of the convolutions alone.
    assert compiled.fits and round(compiled.flops / 1.82e9) == 2


@pytest.mark.parametrize("target", [V5E, "v4:2x2x1", "v5p:2x2x1", "v6e:2x2"])
def test_a_training_step(target):
    model = train_sharded.build(layers=1)
    compiled = gd.compile_for(target, [model.tokens], [model.loss, model.step], {"batch": 8})
    assert compiled.fits and compiled.devices == 1 and not compiled.collectives


def test_memory_per_chip_falls_as_the_mesh_grows_to_256():
    model = train_sharded.build(width=4096, heads=32, layers=1, length=128)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    reports = [
        gd.compile_for(
            f"v5e:{n}x{n}",
            [model.tokens],
            [model.loss, model.step],
            {"batch": 256},
            gd.Mesh(data=n, model=n),
        )
        for n in (2, 4, 16)
    ]
    print(*reports, sep="\n")
    assert [each.devices for each in reports] == [4, 16, 256]
    assert reports[0].peak_bytes > 1.5 * reports[1].peak_bytes > 4 * reports[2].peak_bytes
    weights_and_slots = 12 * 4096**2 * 4 * 3
    assert 1 < reports[2].argument_bytes / (weights_and_slots / 16) < 1.1
    assert reports[2].fits and reports[2].collectives["all-reduce"]
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 2**20  # kB


@pytest.mark.parametrize("side", [50_048, 800_000])
def test_what_does_not_fit_is_reported_with_its_size(graph, side):
    v = gd.variable(gd.zeros((side, side)))
    compiled = gd.compile_for(V5E, [], [v + 1])
    assert not compiled.fits and compiled.argument_bytes == 4 * side**2
    assert 0.99 < compiled.peak_bytes / (8 * side**2) < 1.01 and "fits         no" in str(compiled)


def test_our_exception_is_the_compilers_and_its_own_refusal_names_the_op(graph, monkeypatch):
    x = gd.placeholder(gd.int64, (2, 2))
    line = next_line()
    y = x @ x
    monkeypatch.setattr(Target, "for_session", lambda *given, **options: Target())
    with pytest.raises(gd.UnimplementedError, match=f":{line}: MatMul: the TPU compiler cannot"):
        gd.compile_for(V5E, [x], [y])


def test_the_command(graph, tmp_path):
    x = gd.shard(floats("n", 128), ["data"])
    w = gd.variable(gd.zeros((128, 128)))
    gd.optimizers.SGD().minimize(gd.sum(gd.tanh(x @ w)))
    gd.save(graph, path := tmp_path / "step.gdsl")

    def compiled(*more):
        return CliRunner().invoke(
            app, ["compile", str(path), "--target", V5E, "--dim", "n=32", *more]
        )

    report = json.loads(compiled("--mesh", "data=4", "--json").output)
    assert report["argument_bytes"] == 4 * 128 * (128 + 8)
    assert report["collectives"] == {"all-reduce": 1}
    assert "8 devices, but v5e:2x2 has 4" in compiled("--mesh", "data=8").output


def test_planned_embedding_bytes_are_the_compilers():
    random = np.random.default_rng(0)
    shapes = [(r, c) for r in (1, 2, 3, 5, 9, 129, 1001) for c in (1, 2, 3, 6, 17, 64, 128, 130)]
    shapes += np.exp(random.uniform(0, [15, 6.5], (40, 2))).astype(int).tolist()
    modules, planned = [], []
    for shape in shapes:
        config = gd.embedding.Config(
            [gd.embedding.Table("t", *shape, num_features=1)], batch_size_per_tensor_core=1
        )
        planned.append(gd.embedding.describe(config).total_bytes)
        with gd.Graph():
            modules.append(module_for([], [gd.variable(gd.zeros(shape))[-1, -1]])[0])
    actual = [each["argument_bytes"] for each in child.ask(V5E, None, modules)["results"]]
    assert [(s, a, b) for s, a, b in zip(shapes, planned, actual, strict=True) if a != b] == []


def test_embedding_steps_with_each_optimiser_on_a_mesh(graph):
    tables = [
        gd.embedding.Table(f"t{i}", 4_000_000, 128, each) for i, each in enumerate(OPTIMIZERS[:4])
    ]
    layer, ids = gd.embedding.Layer({t.name: t for t in tables}), gd.placeholder(gd.int32, ["n", 8])
    found = layer.lookup({t.name: gd.embedding.Bags(ids) for t in tables})
    step = layer.minimize(gd.tanh(sum(found.values())))
    compiled = gd.compile_for(V5E, [ids], [step], {"n": 64, "ids": 512}, gd.Mesh(a=4))
    assert compiled.fits and 1 <= compiled.peak_bytes / (9 * 1_000_000 * 128 * 4) < 1.01
    assert "all-gather" not in compiled.collectives


def test_the_raw_embedding_ops(graph):
    table = gd.embedding.Table("t", 25_000, 100, OPTIMIZERS[1], 2)
    config = gd.embedding.Config([table], batch_size_per_tensor_core=16)
    (found,) = ops.RecvTPUEmbeddingActivations.create(graph.scope, 1, config).outputs
    send = ops.SendTPUEmbeddingGradients.create(graph.scope, [gd.tanh(found)], [], config)
    assert gd.compile_for(V5E, [], [send]).argument_bytes == 2 * 10_436_608 + 32 * 128 * 4
