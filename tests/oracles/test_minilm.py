"""The MiniLM example against onnxruntime, on another export of the same model."""

import subprocess
import sys

import numpy as np
import pytest
from spelled_out import Layers

import graphdsl as gd
from graphdsl.runtime.xla.link import run_refined

pytestmark = pytest.mark.oracle

BATCHES = [
    ["Hello."],
    ["A man is playing a guitar.", "Où est la bibliothèque ?", "No."],
    ["The compiler checks every shape before it runs anything. " * n for n in range(1, 9)],
]


def test_hidden_states_match_onnxruntime():
    import onnxruntime
    import sentence_similarity as example
    from huggingface_hub import hf_hub_download

    oracle = onnxruntime.InferenceSession(
        hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    )
    encoder = example.build(*example.download())
    assert str(encoder.hidden.shape) == "[batch, seq, 384]"
    shapes = set()
    with gd.Session(encoder.graph) as session:
        for sentences in BATCHES:
            ids, mask = example.tokenize(sentences)
            shapes.add(ids.shape)
            inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
            (expected,) = oracle.run(None, {k: v.astype(np.int64) for k, v in inputs.items()})
            hidden = session.run(encoder.hidden, {encoder.ids: ids, encoder.mask: mask})
            print(ids.shape, np.abs(hidden - expected).max())
            np.testing.assert_allclose(hidden, expected, rtol=0, atol=1e-4, strict=True)
    assert [len(set(sizes)) for sizes in zip(*shapes, strict=True)] == [3, 3]


def test_its_sizes_stay_short():
    import sentence_similarity as example

    encoder = example.build(*example.download())
    assert str(gd.requirements([encoder.embeddings])) == "[seq <= 512]"
    operations = encoder.graph.operations
    sizes = {str(n) for op in operations for x in op.outputs for n in x.shape if type(n) is not int}
    assert sizes == {"batch", "seq", "min(seq, 512)"}
    (line,) = (each for each in str(encoder.graph).splitlines() if "min(" in each)
    assert "= Slice(embeddings/position" in line and "broadcast" not in str(encoder.graph)


@pytest.mark.parametrize("spelling", [0, 1])
def test_the_shipped_rules_find_its_layers_when_they_are_spelled_out(spelling, monkeypatch):
    import sentence_similarity as example

    original, layers = example.build(*example.download()), Layers(spelling)

    def softmax(x):
        weights = gd.exp(x - gd.max(x, axis=-1, keepdims=True))
        return weights / gd.sum(weights, axis=-1, keepdims=True)

    for name, function in [
        ("layer_norm", layers.layer_norm),
        ("gelu", layers.gelu),
        ("softmax", softmax),
    ]:
        monkeypatch.setattr(gd.nn, name, function)
    spelled = example.build(*example.download())
    monkeypatch.undo()
    fused = gd.rewrite(spelled.graph, gd.rules.FUSIONS, [spelled.hidden])
    for graph, counts in ((spelled.graph, [0, 0, 0]), (fused, [13, 6, 6])):
        found = [op.type for op in graph.operations]
        assert [found.count(each) for each in ("LayerNorm", "Gelu", "Attention")] == counts
    feeds = dict(zip(("ids", "mask"), example.tokenize(BATCHES[1]), strict=True))
    results = [
        gd.Session(each).run("hidden", feeds) for each in (fused, spelled.graph, original.graph)
    ]
    print(len(spelled.graph), len(fused), np.abs(results[0] - results[1]).max())
    for expected in results[1:]:
        np.testing.assert_allclose(results[0], expected, rtol=0, atol=1e-4, strict=True)


def test_one_exported_module_serves_every_batch_and_length():
    import sentence_similarity as example

    encoder = example.build(*example.download())
    inputs, outputs = [encoder.ids, encoder.mask], [encoder.hidden]
    text = gd.to_stablehlo(inputs, outputs)
    with gd.Session(encoder.graph) as session:
        for sentences in BATCHES:
            arrays = list(map(np.asarray, example.tokenize(sentences), (np.int32, bool)))
            (expected,) = session.run(outputs, dict(zip(inputs, arrays, strict=True)))
            (hidden,) = run_refined(text, arrays)
            print(hidden.shape, np.abs(hidden - expected).max())
            np.testing.assert_allclose(hidden, expected, rtol=0, atol=1e-4, strict=True)
    with pytest.raises(RuntimeError, match="seq is 513"):
        run_refined(text, [np.ones((1, 513), np.int32), np.ones((1, 513), bool)])


def test_the_command_ranks_the_paraphrase_first():
    import sentence_similarity as example

    sentences = ["A cat sleeps.", "Stocks fell sharply.", "A kitten is napping."]
    lines = subprocess.check_output(
        [sys.executable, example.__file__, *sentences], text=True
    ).splitlines()
    assert len(lines) == 3 and lines[0].endswith("A cat sleeps. | A kitten is napping.")


@pytest.mark.parametrize("suffix", [".gdsl", ".safetensors"])
def test_the_saved_model_runs_from_the_command_line(tmp_path, suffix):
    import sentence_similarity as example

    encoder = example.build(*example.download())
    ids, mask = example.tokenize(BATCHES[1])
    np.savez(tmp_path / "in.npz", ids=ids, mask=mask)
    saving = [sys.executable, example.__file__, "A cat.", "A dog.", "--save", f"minilm{suffix}"]
    subprocess.run(saving, cwd=tmp_path, check=True)
    line = f"-m graphdsl run minilm{suffix} --feed in.npz --fetch sentences --out out.npy"
    subprocess.run([sys.executable, *line.split()], cwd=tmp_path, check=True)
    expected = gd.Session(encoder.graph).run("sentences", {"ids": ids, "mask": mask})
    np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), expected, strict=True)
