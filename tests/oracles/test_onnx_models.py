"""Real ONNX models against onnxruntime."""

import subprocess
import sys
import wave

import numpy as np
import pytest

import graphdsl as gd
from graphdsl.ir.traversal import nested

pytestmark = pytest.mark.oracle


def compare(file, graph, cases, atol, backend="jax"):
    import onnxruntime

    oracle = onnxruntime.InferenceSession(file)
    names = [each.name for each in oracle.get_outputs()]
    with gd.Session(graph, backend) as session:
        for feeds in cases:
            pairs = list(zip(session.run(names, feeds), oracle.run(names, feeds), strict=True))
            for found, expected in pairs:
                np.testing.assert_allclose(found, expected, rtol=0, atol=atol, strict=True)
            print(pairs[0][0].shape, max(np.abs(a - b).max() for a, b in pairs))


def size_names(graph):
    tensors = [x for op in nested(graph.operations) for x in op.outputs]
    assert all(x.rank is not None for x in tensors)
    return {n for x in tensors for s in x.shape if isinstance(s, gd.Dim) for n in s.poly.symbols}


def minilm(name, repeats=1):
    """The file, its graph, and feeds of two sizes."""
    from huggingface_hub import hf_hub_download
    from sentence_similarity import tokenize

    graph = gd.load(file := hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{name}.onnx"))
    assert [str(x.shape) for x in graph.results] == ["[batch_size, sequence_length, 384]"]
    assert size_names(graph) == {"batch_size", "sequence_length"}
    assert str(gd.requirements(graph)).startswith("[sequence_length <= 512")
    cases = []
    for sentences in (
        ["Hello."],
        ["A man is playing a guitar. " * repeats, "Où est la gare ?", "No."],
    ):
        ids, mask = (each.astype(np.int64) for each in tokenize(sentences))
        cases.append({"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids})
    return file, graph, cases


def test_minilm():
    """The texts are short: far into a mask's padding, every float32 runtime is off by 1e-4."""
    compare(*minilm("model"), 1e-4)


def test_quantised_minilm():
    """The last bit of a float can decide between two integers, and later layers spread that.

    So every layer is compared closely with onnxruntime's own integers fed in, and a whole run must
    be as near to the unquantised model as onnxruntime's is.
    """
    import onnx
    import onnxruntime

    file, graph, cases = minilm("model_quantized", repeats=6)
    model, options = onnx.load(file), onnxruntime.SessionOptions()
    nodes = [node for node in model.graph.node if node.op_type == "DynamicQuantizeLinear"]
    floats = ["last_hidden_state", *(node.input[0] for node in nodes)]
    quantised = [name for node in nodes for name in node.output]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in floats[1:] + quantised)
    options.add_session_config_entry("session.x64quantprecision", "1")  # or AVX2 saturates
    oracle = onnxruntime.InferenceSession(model.SerializeToString(), options)
    unquantised = onnxruntime.InferenceSession(minilm("model")[0])
    with gd.Session(graph) as session:
        for feeds in cases:
            expected = oracle.run(floats, feeds)
            fed = dict(zip(quantised, oracle.run(quantised, feeds), strict=True))
            for a, b in zip(session.run(floats, feeds | fed), expected, strict=True):
                np.testing.assert_allclose(a, b, rtol=0, atol=1e-4, strict=True)
            (true,) = unquantised.run(None, feeds)
            errors = [np.std(each - true) for each in (session.run(floats[0], feeds), expected[0])]
            print(errors)
            assert errors[0] < 1.25 * errors[1]


def test_piper():
    import speak

    file, config = speak.download()
    graph = gd.load(file)
    by_data = size_names(graph) - {"batch_size", "phonemes"}
    assert len(by_data) == 4  # the length of the sound, and a mask in each of three flows
    sentences = "haɪ.", "ɡʊd mɔːnɪŋ."  # noqa: RUF001
    cases = [speak.feeds(speak.phoneme_ids(each, config), [0, 1, 0]) for each in sentences]
    # onnxruntime differs from itself by 6e-5 here, with and without its own optimisations.
    compare(file, graph, cases, 3e-4)


def test_the_speaking_example(tmp_path):
    import speak

    subprocess.run([sys.executable, speak.__file__, tmp_path / "hello.wav"], check=True)
    with wave.open(str(tmp_path / "hello.wav")) as reader:
        sound = np.frombuffer(reader.readframes(reader.getnframes()), "<i2")
        assert 0.5 < len(sound) / reader.getframerate() < 3
    assert sound.std() > 300


def exported(module, feeds, axes, outputs, file, dynamo):
    """Exports with either of PyTorch's exporters. `axes` has a name for each size that varies."""
    import torch

    if dynamo:
        sizes = {name: torch.export.Dim(name) for each in axes.values() for name in each.values()}
        shapes = [{axis: sizes[n] for axis, n in axes[name].items()} for name in feeds]
        options = {"dynamic_shapes": {"inputs": tuple(shapes)}}
    else:
        options = {"dynamic_axes": axes}
    inputs = tuple(map(torch.from_numpy, feeds.values()))
    names = {"input_names": list(feeds), "output_names": outputs}
    torch.onnx.export(module.eval(), inputs, file, dynamo=dynamo, **names, **options)
    return gd.load(file)


@pytest.mark.parametrize("dynamo", [False, True])
def test_a_resnet_from_pytorch(tmp_path, dynamo):
    import torch
    import transformers

    class Classifier(torch.nn.Module):
        def __init__(self):
            super().__init__()
            eighteen = {"layer_type": "basic", "hidden_sizes": [64, 128, 256, 512]}
            config = transformers.ResNetConfig(depths=[2] * 4, num_labels=10, **eighteen)
            self.model = transformers.ResNetForImageClassification(config)

        def forward(self, *inputs):
            return self.model(*inputs).logits

    torch.manual_seed(0)
    rng, file = np.random.default_rng(0), tmp_path / "resnet.onnx"
    cases = [{"images": rng.random(s, np.float32)} for s in [(2, 3, 64, 96), (1, 3, 45, 37)]]
    axes = {"images": {0: "batch", 2: "height", 3: "width"}}
    graph = exported(Classifier(), cases[0], axes, ["logits"], file, dynamo)
    assert str(graph.output("logits").shape) == "[batch, 10]"
    assert size_names(graph) == {"batch", "height", "width"}
    compare(file, graph, cases, 1e-4)


@pytest.mark.parametrize("dynamo", [False, True])
def test_gpt2_with_a_cache_from_pytorch(tmp_path, dynamo):
    import torch
    import transformers

    class Step(torch.nn.Module):
        def __init__(self):
            super().__init__()
            config = transformers.GPT2Config(vocab_size=500, n_embd=64, n_layer=2, n_head=4)
            self.model = transformers.GPT2LMHeadModel(config)

        def forward(self, *inputs):
            ids, *past = inputs
            cache = transformers.DynamicCache(list(zip(past[::2], past[1::2], strict=True)))
            logits = self.model(ids, past_key_values=cache).logits
            return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))

    def case(batch, new, past):
        cache = {name: rng.standard_normal((batch, 4, past, 16), np.float32) for name in names}
        return {"ids": rng.integers(500, size=(batch, new)), **cache}

    torch.manual_seed(0)
    rng, file = np.random.default_rng(0), tmp_path / "gpt2.onnx"
    names = ["keys_0", "values_0", "keys_1", "values_1"]
    axes = {"ids": {0: "batch", 1: "new"}} | {name: {0: "batch", 2: "past"} for name in names}
    outputs = ["logits", *(f"next_{name}" for name in names)]
    graph = exported(Step(), case(2, 3, 5), axes, outputs, file, dynamo)
    assert str(graph.output("logits").shape) == "[batch, new, 500]"
    assert str(graph.output("next_keys_1").shape) == "[batch, 4, new + past, 16]"
    assert size_names(graph) == {"batch", "new", "past"}
    compare(file, graph, [case(1, 1, 9), case(3, 4, 2)], 1e-4)
