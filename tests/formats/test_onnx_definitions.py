"""Ops that onnx's own functions or version converter get wrong, or that runtimes disagree on."""

import numpy as np
import onnx
import pytest
from onnx_models import model_of

import graphdsl as gd

TYPES = {"float16": np.float16, "float": np.float32, "double": np.float64}
NOISE = np.random.default_rng(0).normal(size=(2, 4, 3))


@pytest.fixture
def run(tmp_path):
    def result(body, x, opset=18, outputs="y", **weights):
        x = np.asarray(x)
        dtype = next(name for name, own in TYPES.items() if x.dtype == own)
        sizes = ", ".join(["n", *map(str, x.shape[1:])])
        ends = ", ".join(f"{dtype}[] {name}" for name in outputs)
        text = f"g ({dtype}[{sizes}] x) => ({ends}) {{ {body} }}"
        onnx.save(model_of(text, opset, **weights), tmp_path / "model.onnx")
        found = gd.Session(gd.load(tmp_path / "model.onnx"), "numpy").run(list(outputs), {"x": x})
        return found if found[1:] else found[0]

    return result


def assert_close(found, wanted, dtype):
    assert found.dtype == dtype
    np.testing.assert_allclose(found.astype("f8"), wanted, rtol=2e-3, atol=2e-3, strict=True)


def normalised(x, axis):
    x = x.astype("f8")
    return (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + 1e-5)


def test_bernoulli_gives_one_with_the_chance_given(run):
    drawn = run("y = Bernoulli(x)", np.tile(np.float32([0, 0.9, 1]), (2000, 1)))
    assert drawn[:, 0].max() == 0 and 0.85 < drawn[:, 1].mean() < 0.95 and drawn[:, 2].min() == 1


@pytest.mark.parametrize(("dtype", "mean"), [("f2", 300), ("f4", 3000), ("f8", 3000)])
def test_normalising_values_with_a_large_mean(run, dtype, mean):
    x, s, b = (NOISE + mean).astype(dtype), np.arange(1, 5, dtype=dtype), np.ones(4, dtype)
    y, centre, inverse = run("y, m, i = LayerNormalization(x, s)", x, outputs="ymi", s=s[:3])
    assert_close(y, normalised(x, -1) * s[:3], dtype)
    assert_close(centre, x.astype("f8").mean(-1, keepdims=True), "f4")
    assert_close(inverse, (x.astype("f8").var(-1, keepdims=True) + 1e-5) ** -0.5, "f4")
    groups = normalised(x.reshape(2, 2, 6), -1).reshape(x.shape)
    body = "y = GroupNormalization <num_groups = 2> (x, s, b)"
    assert_close(run(body, x, 21, s=s, b=b), groups * s[:, None] + 1, dtype)
    assert_close(run(body, x, 18, s=s[:2], b=b[:2]), groups * [[1], [1], [2], [2]] + 1, dtype)
    body = "y = MeanVarianceNormalization <axes = [0, 2]> (x)"
    assert_close(run(body, x), normalised(x, (0, 2)), dtype)


@pytest.mark.parametrize("aligns", [0, 1])
def test_an_affine_grid_of_one_row(run, aligns):
    theta = NOISE[:1, :2].astype("f4")
    across, down = ([-1, 0, 1], -1) if aligns else ([-2 / 3, 0, 2 / 3], 0)
    wanted = np.array([[[theta[0] @ [each, down, 1] for each in across]]])
    body = f"y = AffineGrid <align_corners = {aligns}> (x, size)"
    assert_close(run(body, theta, 20, size=[1, 5, 1, 3]), wanted, "f4")


@pytest.mark.parametrize("dtype", ["f2", "f8"])
def test_old_opsets_keep_the_dtype(run, dtype):
    x = np.array([-1, 0.5, 2], dtype)
    assert_close(run("y = Clip <min = 0.0> (x)", x, 9), np.array([0, 0.5, 2]), dtype)
    padded = run("y = Pad <pads = [1, 0], value = 7.0> (x)", x, 9)
    assert_close(padded, np.array([7, -1, 0.5, 2]), dtype)


def test_gemm_scales_before_it_rounds(run):
    x = np.full((1, 2), 300, np.float16)
    assert_close(run("y = Gemm <alpha = 0.001, transB = 1> (x, x)", x), np.array([[180.0]]), "f2")


def test_a_signal_may_lack_its_last_axis(run):
    x = NOISE.reshape(2, 12).astype("f4")
    spectra = np.fft.rfft(x.reshape(2, 3, 4))
    found = run('y = STFT(x, four, "", four)', x, 17, four=4)
    assert_close(found, np.stack([spectra.real, spectra.imag], -1).astype("f8"), "f4")


LOOP = """y = Loop(five, "", x) <body = b (int64 i, bool c, float[] a) => (bool d, float[] e) {
    d = Less(i, one)
    e = Add(a, a)
}>"""
MAP = """s = SequenceConstruct(x)
input_1 = Neg(x)
t = SequenceMap(s, x) <body = b (float[] p, float[] q) => (float[] r) { r = Add(p, input_1) }>
y = ConcatFromSequence <axis = 0> (t)"""


@pytest.mark.parametrize(
    ("body", "opset", "message"),
    [
        ("y = Resize(x, scales)", 10, "does not say which pixels are nearest"),
        ("y = PRelu(x, scales)", 6, "the PRelu of opset 6"),
        ("y = Squeeze(x, none)", 13, "an empty list of axes"),
        ("y = Slice(x, back, end, back, back)", 13, "a backward slice"),
        (LOOP, 13, "a loop with no condition"),
        (MAP, 17, "cannot use the tensors around it"),
        ("y = DFT(x, long)", 17, "at most 8,192"),
    ],
)
def test_what_could_be_wrong_is_refused(run, body, opset, message):
    weights = {"scales": np.float32([1, 0.75, 1]), "none": np.zeros(0, np.int64), "long": 9000}
    weights |= {"back": [-1], "end": [2**63 - 1], "five": 5, "one": 1}
    with pytest.raises(gd.LoadError, match=message):
        run(body, np.ones((2, 4, 1), np.float32), opset, **weights)
