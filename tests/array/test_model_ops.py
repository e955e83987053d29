"""The ops of language models, against their formulas and at the ends of their ranges."""

import re

import mpmath as mp
import numpy as np
import pytest
from helpers import assert_same, floats, run
from numpy import inf, nan

import graphdsl as gd


def normal(*shape):
    return np.random.default_rng(len(shape) + sum(shape)).normal(size=shape)


def test_the_tails_of_silu(backend):
    x = np.float32([-inf, -3e38, -80, -20, -1e-20, 0, 20, 3e38, inf, nan])
    middle = x[2:-3].astype(float)
    expected = [0, 0, *(middle / (1 + np.exp(-middle))), 3e38, inf, nan]
    np.testing.assert_allclose(run(backend, gd.nn.silu, x), expected, rtol=1e-5)


@pytest.mark.parametrize(("dtype", "powers"), [("f4", [-36, -13, 13, 35]), ("f8", [-300, 300])])
def test_rms_norm_and_its_gradient_at_any_magnitude(backend, dtype, powers):
    def both(x):
        y = gd.nn.rms_norm(x, epsilon=0)
        return y, gd.gradients(y[:, 0], [x])[0]

    sizes = 10.0 ** np.array([0, *powers])[:, None]
    y, slope = run(backend, both, (sizes * [1, -7]).astype(dtype))
    np.testing.assert_allclose(y, [[0.2, -1.4]] * len(sizes), rtol=1e-6)
    np.testing.assert_allclose(slope * sizes, [[0.196, 0.028]] * len(sizes), rtol=1e-5)


def test_rms_norm_of_zeros_and_of_large_float16(backend):
    x = np.float16([[0, 0], [6e4, -6e4]])
    assert_same(run(backend, gd.nn.rms_norm, x), [[0, 0], [1, -1]], np.float16)


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary_embeddings_at_long_positions(graph, backend, interleaved):
    positions = np.int32([0, 1, -3, 131_071, 2**24 + 1, 2**31 - 1])
    x = normal(6, 16).astype(gd.bfloat16.dtype).astype(float)
    left, right = (np.s_[:, ::2], np.s_[:, 1::2]) if interleaved else (np.s_[:, :8], np.s_[:, 8:])
    with mp.workdps(40):
        rates = [mp.mpf(500_000) ** (-i / 8) for i in range(8)]
        turns = [[complex(mp.expj(int(p) * rate)) for rate in rates] for p in positions]
    turned, expected = (x[left] + 1j * x[right]) * turns, np.empty_like(x)
    expected[left], expected[right] = turned.real, turned.imag
    fed, steps = gd.placeholder(gd.int32, ("n",)), {gd.float32: 0, gd.bfloat16: 2**-8}
    ys = [
        gd.nn.rotary_embedding(gd.constant(x, dtype), fed, base=500_000, interleaved=interleaved)
        for dtype in steps
    ]
    found = gd.Session(graph, backend).run(ys, {fed: positions})
    for y, rtol in zip(found, steps.values(), strict=True):
        np.testing.assert_allclose(y.astype(float), expected, rtol, atol=2e-6)


@pytest.mark.parametrize("backend", ["numpy", pytest.param("jax", marks=pytest.mark.slow)])
def test_grouped_attention_is_attention_on_repeated_keys(backend):
    def both(query, key, value, mask, bias):
        given = {"mask": mask, "bias": bias, "causal": "bottom_right"}
        repeated = (x[:, np.arange(6) // 3] for x in (key, value))
        ys = [
            gd.nn.attention(query, key, value, grouped=True, **given),
            gd.nn.attention(query, *repeated, **given),
        ]
        return [[y, *gd.gradients(y * y, [query, key, value, bias])] for y in ys]

    key, mask = normal(2, 2, 5, 4), normal(6, 3, 5) > -1
    key[:, 0, 1], mask[:3, :, 1] = nan, False
    operands = normal(2, 6, 3, 4), key, normal(1, 2, 5, 7), mask, normal(2, 1, 3, 5)
    for found, expected in zip(*run(backend, both, *operands), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-12, equal_nan=False)


def test_grouped_attention_does_not_repeat_the_keys(graph):
    query, key, value = floats(6, 1, 5), floats(2, 101, 5), floats(2, 101, 5)
    y = gd.nn.attention(query, key, value, gd.arange(101) < 50, grouped=True)
    shapes = re.findall(r"tensor<([\dx]+)xf32>", gd.to_stablehlo([query, key, value], [y]))
    assert max(np.prod(list(map(int, each.split("x")))) for each in shapes) == 2 * 101 * 5


def grouped(heads, shared, **options):
    return gd.nn.attention(floats(heads, 3, 4), *[floats(shared, 3, 4)] * 2, **options)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: grouped(6, 2), "(?s)Attention: .*6 and 2.*pass grouped=True"),
        (lambda: grouped(6, 4, grouped=True), "6 heads must be a multiple of .* 4"),
        (lambda: grouped(6, 0, grouped=True), "at least one head"),
        (lambda: gd.nn.attention(*[floats(3, 4)] * 3, grouped=True), "at least 3 axes"),
        (lambda: gd.nn.rms_norm(floats(3), epsilon=-1), "RmsNorm: epsilon must be"),
        (lambda: gd.nn.rotary_embedding(floats(3), 0), "the depth must be even"),
        (lambda: gd.nn.rotary_embedding(floats(4), 0.5), "must be an integer"),
        (lambda: gd.nn.rotary_embedding(floats(4), 0, base=0), "base must be"),
        (lambda: gd.nn.rotary_embedding(floats(3, 4), [0, 1]), "does not broadcast to 3"),
        (lambda: gd.random.categorical(floats(3, 0)), "no class to choose"),
        (lambda: gd.random.categorical(floats(3, 4), (5,)), r"\[5\] must broadcast with .*\[3\]"),
        (lambda: gd.random.categorical([1, 2]), "must be a float"),
    ],
)
def test_refusals(graph, build, message):
    with pytest.raises(gd.ValidationError, match=message):
        build()


def test_categorical_has_the_probabilities_and_the_same_draws_on_both_backends(graph):
    shares = np.array([[0.1, 0, 0.6, 0.3], [0, 0.99, 0.01, 0], [0.5, 0, 0, 0.5]])
    with np.errstate(divide="ignore"):
        given = np.log(shares) + np.array([[0], [-1000], [3e38]])
    logits = floats("rows", "classes")
    drawn = gd.random.categorical(logits, (20_000, 1))
    ours, theirs = (
        gd.Session(graph, backend, seed=0).run(drawn, {logits: given})
        for backend in ("jax", "numpy")
    )
    assert_same(ours, theirs, np.int32)
    found = (ours[..., None] == np.arange(4)).mean(0)
    assert (abs(found - shares) <= 4 * np.sqrt(shares * (1 - shares) / 20_000)).all()


def test_categorical_refuses_a_row_that_is_no_distribution(graph, backend):
    drawn, session = gd.random.categorical(logits := floats(2, 2)), gd.Session(graph, backend)
    for row in ([0, nan], [nan, 0], [-inf, -inf], [inf, 0]):
        with pytest.raises(gd.InvalidArgumentError, match="each row of logits needs a finite"):
            session.run(drawn, {logits: [[0, 0], row]})
    assert_same(session.run(drawn, {logits: [[-3e38, 3e38], [-3e38, -inf]]}), [1, 0])


def test_each_example_of_a_vmap_draws_its_own_class(graph):
    drawn = gd.vmap(gd.random.categorical)(gd.constant([[0, -inf, 0]] * 50))
    assert set(gd.Session(graph, "numpy", seed=0).run(drawn)) == {0, 2}
