"""Another compiler, IREE, on our StableHLO."""

import numpy as np
import pytest
from helpers import floats

import graphdsl as gd

pytestmark = pytest.mark.oracle
RNG = np.random.default_rng(0)


def on_iree(module, *arrays):
    from iree import compiler, runtime

    compiled = compiler.compile_str(
        module,
        input_type="stablehlo",
        target_backends=["llvm-cpu"],
        extra_args=["--iree-llvmcpu-target-cpu=generic"],
    )
    made = runtime.load_vm_flatbuffer(compiled, driver="local-sync").main(*arrays)
    return [np.array(each.to_host()) for each in (made if isinstance(made, tuple) else [made])]


def weights(*shape):
    return RNG.normal(size=shape).astype(np.float32) / 3


def convolutional(x):
    y = gd.nn.conv(x, weights(3, 3, 3, 8), 2, "SAME")
    y = gd.nn.relu(gd.nn.batch_norm(y, weights(8), 1 + abs(weights(8)), weights(8), weights(8)))
    y = gd.nn.max_pool(gd.nn.conv(y, weights(3, 3, 1, 8), 1, "SAME", groups=8), 2)
    y = gd.nn.avg_pool(gd.nn.conv(y, weights(1, 1, 8, 4)), 2, 1, "SAME")
    return gd.nn.softmax(gd.mean(y, axis=(1, 2)) @ weights(4, 5))


def looping(x):
    w = weights(3, 3)
    _, rows = gd.scan(lambda h, row: (gd.tanh(h @ w + row),) * 2, x[0], x)
    return gd.while_loop(lambda y: gd.sum(y * y) < 1e6, lambda y: y * 2, (rows,))[0]


@pytest.mark.parametrize(
    ("model", "options"), [(convolutional, {}), (looping, {"version": "1.0.0"})]
)
def test_iree_gives_the_same_values(graph, model, options):
    x, value = floats("n", 12, 12, 3), weights(4, 12, 12, 3)
    y = model(x)
    (actual,) = on_iree(gd.to_stablehlo([x], [y], {"n": 4}, **options), value)
    expected = gd.Session(graph, "numpy").run(y, {x: value})
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4, strict=True)


EDGES = {
    "a long 16-bit product": (lambda xp, x: x @ x.T, np.ones((2, 4096), np.float16)),
    "unsigned running totals": (
        lambda xp, x: xp.cumulative_sum(x, dtype=x.dtype),
        np.array([1, 2**31, 7], np.uint32),
    ),
    "zero to the power of zero": (lambda xp, x: x**x, np.array([0, 2], np.float32)),
    "a true quotient": (lambda xp, x: xp.floor(x / 41.0), np.array([41, 82], np.float32)),
    "a maximum with NaN": (lambda xp, x: xp.max(x), np.array([1, np.nan, 2], np.float32)),
    "a sort with NaN": (lambda xp, x: xp.sort(x), np.array([1, np.nan, -2, -5], np.float32)),
}


@pytest.mark.parametrize(("function", "value"), EDGES.values(), ids=EDGES)
def test_edge_cases_are_numpys(graph, function, value):
    x = gd.placeholder(value.dtype, value.shape)
    (actual,) = on_iree(gd.to_stablehlo([x], [function(gd, x)]), value)
    expected = function(np, value)
    np.testing.assert_array_equal(actual.view(expected.dtype), expected)  # IREE drops signedness


def test_a_failed_check_spoils_the_result_and_sets_the_status(graph):
    i = gd.placeholder(gd.int32, [1])
    module = gd.to_stablehlo([i], [gd.take(gd.constant([1.0, 2.0]), i)], status=True)
    assert [x.item() for x in on_iree(module, np.array([1], np.int32))] == [2, 0]
    spoiled, status = on_iree(module, np.array([2], np.int32))
    assert np.isnan(spoiled) and status == 1
