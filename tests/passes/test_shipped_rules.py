"""The rules that come with graphdsl find their usual forms, and the kit passes each."""

import math

import numpy as np
import pytest
from helpers import assert_same, floats
from hypothesis import settings
from spelled_out import Layers

import graphdsl as gd
from graphdsl.testing import assert_same_results, check_pass, check_rule

EXAMPLES = 6 * settings().max_examples


def kinds(graph):
    return [op.type for op in graph.operations if op.type not in ("Const", "Placeholder")]


def cast(x, *dtypes):
    for dtype in dtypes:
        x = gd.astype(x, dtype)
    return x


@pytest.mark.parametrize(
    ("build", "left"),
    [
        (lambda x: gd.identity(+x * 1 / 1 - 0), []),
        (lambda x: x + 0.0, ["Add"]),
        (lambda x: x * 0, ["Multiply"]),
        (lambda x: gd.stop_gradient(x), ["StopGradient"]),
        (lambda x: cast(x, gd.int32) + 0, ["Cast"]),
        (lambda x: x.T.T.mT.mT, []),
        (lambda x: gd.transpose(x, [1, 0]).mT, []),
        (lambda x: cast(x, gd.float64, gd.float32), []),
        (lambda x: cast(x, gd.float16, gd.float32), ["Cast", "Cast"]),
        (lambda x: cast(x, gd.int32, gd.float32, gd.int32), ["Cast"] * 3),
        (lambda x: cast(x, gd.int16, gd.float32, gd.int16), ["Cast"]),
        (lambda x: cast(x, gd.int16, gd.float32, gd.int8), ["Cast"] * 3),
        (lambda x: gd.reshape(gd.reshape(x, [-1]), [4, x.shape[0]]), ["Reshape"]),
        (lambda x: gd.reshape(gd.reshape(x, [-1]), x.shape), []),
        (lambda x: gd.squeeze(gd.expand_dims(x, axis=1), 1), []),
        (lambda x: x[:, 0:4][: x.shape[0]][...], []),
        (lambda x: x[::-1], ["Slice"]),
        (lambda x: x[:5], ["Slice"]),
        (lambda x: x + gd.sum(gd.unique_values([1.0, 1.0, 2.0])), ["Add"]),
        (lambda x: x * gd.ones(gd.nonzero([0, 1, 1, 1, 1])[0].shape), []),
        (
            lambda x: x + gd.sum(gd.repeat([1.0], gd.constant([10**9]))),
            ["RepeatByTensor", "Sum", "Add"],
        ),
    ],
)
def test_simplify(graph, build, left):
    y = abs(build(floats("n", 4)))
    assert kinds(gd.simplify(graph, [y])) == [*left, "Abs"]


def test_fast_math_drops_the_sign_of_a_zero(graph):
    y = 1 / (floats(1, name="x") + 0.0)
    for fast_math, expected in ((False, math.inf), (True, -math.inf)):
        new = gd.simplify(graph, [y], fast_math=fast_math)
        assert_same(gd.Session(new, "numpy").run(y.name, {"x": [-0.0]}), [expected])


def test_a_folded_size_does_not_fault_a_branch_that_never_runs(graph):
    few = gd.unique_values([1.0, 1.0, 1.0])
    y = gd.cond(few.shape[0] >= 3, lambda: few[2], lambda: few[0])
    assert gd.Session(gd.simplify(graph, [y]), "numpy").run(y.name) == 1


def small_transformer(spelling):
    rng, layers = np.random.default_rng(0), Layers(spelling)
    with gd.Graph() as graph:
        y = floats("batch", "seq", 8, name="x")
        bias = floats("batch", 1, 1, "seq", name="bias")
        for _ in range(2):
            q, k, v = (
                gd.reshape(y @ rng.normal(size=(8, 8)).astype("f4"), [*y.shape[:2], 2, 4])
                for _ in range(3)
            )
            mixed = layers.attention(
                *(gd.transpose(each, (0, 2, 1, 3)) for each in (q, k, v)), bias
            )
            y = y + layers.gelu(gd.reshape(gd.transpose(mixed, (0, 2, 1, 3)), y.shape))
            y = layers.layer_norm(y, *rng.normal(size=(2, 8)).astype("f4"), 1e-5) + y
    return graph, y, {"x": rng.normal(size=(2, 3, 8)), "bias": rng.normal(size=(2, 1, 1, 3))}


@pytest.mark.parametrize("spelling", range(Layers.SPELLINGS))
def test_a_transformer_is_fused(spelling):
    graph, y, feeds = small_transformer(spelling)
    new = gd.rewrite(graph, gd.rules.FUSIONS, [y])
    found = kinds(new)
    assert [found.count(each) for each in ("Attention", "Gelu", "LayerNorm")] == [2, 2, 2]
    assert not {"Exp", "Erf", "Tanh", "Sqrt", "Mean", "Multiply", "Softmax"} & set(found)
    assert found.count("Add") == 4  # the residuals
    assert str(gd.requirements(new)) == str(gd.requirements(graph))
    assert_same_results(graph, gd.loads(gd.dumps(new)), feeds, outputs=[y], approximate=True)


def test_near_misses_are_left_alone(graph):
    x = floats(3, 3)
    centred = x - gd.mean(x, axis=0, keepdims=True)
    outputs = [
        gd.exp(x) / gd.sum(gd.exp(x), axis=1),
        0.5 * x * (1 + gd.erf(x / 1.41)),
        centred / gd.sqrt(gd.mean(centred**2, axis=1, keepdims=True) + 1e-5),
        gd.nn.softmax(x @ x, 0) @ x,
        gd.nn.layer_norm(x) + x,
    ]
    assert str(gd.rewrite(graph, gd.rules.FUSIONS, outputs)) == str(graph)


@pytest.mark.slow
@pytest.mark.parametrize("rule", [*gd.rules.EXACT, *gd.rules.FAST_MATH], ids=lambda rule: rule.name)
def test_each_rule_of_simplify(rule):
    check_rule(rule, EXAMPLES)


@pytest.mark.slow
@pytest.mark.parametrize("rule", gd.rules.FUSIONS, ids=lambda rule: rule.name)
def test_each_fusion(rule):
    check_rule(rule, EXAMPLES // 3)


@pytest.mark.slow
def test_simplify_as_a_whole():
    check_pass(gd.simplify)


def test_a_large_bias_swallows_the_scores_as_it_does_when_spelled_out(graph, backend):
    bias = floats(1, 2)
    y = gd.nn.attention([[1.0]], [[0.0], [5.0]], [[0.0], [1.0]], bias=bias)
    assert_same(gd.Session(graph, backend).run(y, {bias: [[-1e9, -1e9]]}), [[0.5]])
    with pytest.raises(gd.ValidationError, match="pass it as mask"):
        gd.nn.attention(bias, bias, bias, bias=[[True]])
