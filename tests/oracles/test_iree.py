"""Another compiler, IREE, on our StableHLO."""

import numpy as np
import pytest
from helpers import floats

import graphdsl as gd

pytestmark = pytest.mark.oracle
RNG = np.random.default_rng(0)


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
    from iree import compiler, runtime

    x, value = floats("n", 12, 12, 3), weights(4, 12, 12, 3)
    y = model(x)
    compiled = compiler.compile_str(
        gd.to_stablehlo([x], [y], {"n": 4}, **options),
        input_type="stablehlo",
        target_backends=["llvm-cpu"],
        extra_args=["--iree-llvmcpu-target-cpu=generic"],
    )
    actual = runtime.load_vm_flatbuffer(compiled, driver="local-sync").main(value).to_host()
    expected = gd.Session(graph, "numpy").run(y, {x: value})
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4, strict=True)
