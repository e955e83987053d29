"""Every op and gradient in 16 bits, against the same in float64."""

import ml_dtypes
import numpy as np
import pytest
from helpers import SAMPLED
from hypothesis import assume, given, settings, strategies as st
from lengthening import long_cases

import graphdsl as gd
from graphdsl import ops
from graphdsl.ir.opdef.signature import spec_of
from graphdsl.ir.types.dtypes import HALF
from graphdsl.testing.finite_differences import NOT_THE_SLOPE

pytestmark = pytest.mark.slow

# The results of these depend on the dtype by definition, or they hold other ops.
OF_THE_DTYPE = {"Bitcast", "Nextafter", "RandomUniform", "RandomNormal", "DebugNumericSummary"}
COMPARABLE = [
    op
    for op in SAMPLED
    if op.OP_NAME not in OF_THE_DTYPE and op.schema.inputs and not op.schema.regions
]
# Terms of about 1 cancel in these, and may leave nothing.
CANCELLING = {"Attention", "CrossEntropy", "LayerNorm", "LogSoftmax", "Softmax", "Std", "Var"}
LENGTHS = [300, 2500, 70_000]  # past what bfloat16 and float16 can count, and what float16 holds


def widened(dtype):
    return gd.float64 if dtype in HALF else dtype


def rebuilt(case, retype):
    """The case's op on fed tensors, with a loss whose weights are exact in 16 bits."""
    old = case.fetches[0].op
    spec = old.signature.spec.with_sizes(lambda size: gd.Shape([size]).evaluate(case.dims)[0])
    attrs = {k: retype(v) if isinstance(v, gd.DType) else v for k, v in spec.attrs.items()}
    with gd.Graph() as graph:
        values = [case.expected[x] for x in old.inputs]
        xs = [gd.placeholder(retype(x.dtype), case.expected[x].shape) for x in old.inputs]
        ys = graph.scope.apply(spec_of(spec.op_class, attrs, spec.arity), tuple(xs)).outputs
        feeds, loss = dict(zip(xs, values, strict=True)), gd.constant(0.0, gd.float64)
        for y, value in zip(ys, map(case.expected.get, old.outputs), strict=True):
            if y.dtype.kind == "float":
                weights = np.random.default_rng(0).choice([0.5, 0.75, 1], value.shape)
                loss += gd.sum(gd.astype(y, gd.float64) * weights)
        wanted = [x for x in xs if x.dtype.kind == "float" and old.type not in NOT_THE_SLOPE]
        return graph, [*ys, *gd.gradients(loss, wanted)], feeds


def assert_rounded_once(actual, exact, name, terms=0):
    if actual.dtype not in ("float16", ml_dtypes.bfloat16):
        return np.testing.assert_allclose(actual, exact, rtol=1e-6, err_msg=name)
    info = ml_dtypes.finfo(actual.dtype)
    with np.errstate(over="ignore"):
        expected = exact.astype(actual.dtype).astype(np.float64)
    # Inner sums have 32 bits, so what cancels there leaves an error at the scale of the terms.
    scale = np.abs(exact[np.isfinite(exact)]).max(initial=terms)
    # XLA flushes float32's subnormals to zero, and so bfloat16's.
    least = max(float(info.smallest_subnormal), float(np.finfo(np.float32).smallest_normal))
    leeway = {"rtol": 2 * float(info.eps), "atol": 1e-5 * scale + least}
    return np.testing.assert_allclose(actual.astype(np.float64), expected, **leeway, err_msg=name)


@pytest.mark.parametrize("op_class", COMPARABLE, ids=lambda op: op.OP_NAME)
@settings(max_examples=settings().max_examples // 2)
@given(data=st.data())
def test_every_op_and_its_gradient(op_class, data):
    dtype = data.draw(st.sampled_from(HALF.members))
    case = data.draw(long_cases(op_class, dtype, LENGTHS))
    assume(case.fetches and all(x.dtype != gd.string for x in case.expected))
    graph, fetches, feeds = rebuilt(case, widened)
    exact = gd.Session(graph, "numpy").run(fetches, feeds)
    graph, fetches, feeds = rebuilt(case, lambda dtype: dtype)
    for backend in ("numpy", "jax"):
        with gd.Session(graph, backend) as session:
            for x, *pair in zip(fetches, session.run(fetches, feeds), exact, strict=True):
                # The gradient of an operand that is broadcast adds up the errors of many terms.
                count = max(value.size for value in feeds.values()) // max(pair[0].size, 1)
                terms = max(1, count / 100) if op_class.OP_NAME in CANCELLING else 0
                assert_rounded_once(*pair, f"{x.name} on {backend}", terms)


@pytest.mark.parametrize("dtype", HALF.members)
@pytest.mark.parametrize("size", [300, 2500])
def test_long_windows(graph, backend, dtype, size):
    x = gd.placeholder(dtype, (1, 2 * size - 1, 1))
    kernel = gd.placeholder(dtype, (size, 1, 1))
    pooled, convolved = gd.nn.avg_pool(x, size, 1), gd.nn.conv(x, kernel)
    spread = ops.ConvTranspose.create(graph.scope, x, kernel).y
    fetches = [pooled, convolved, spread, *gd.gradients(pooled, [x])]
    fetches += gd.gradients(convolved, [x, kernel])
    overlaps = np.convolve(np.ones(size), np.ones(size))
    expected = [1, size, np.convolve(np.ones(2 * size - 1), np.ones(size)), overlaps / size]
    feeds = {each: np.ones(each.shape) for each in (x, kernel)}
    found = gd.Session(graph, backend).run(fetches, feeds)
    for y, actual, exact in zip(fetches, found, [*expected, overlaps, size], strict=True):
        assert_rounded_once(actual.ravel(), np.broadcast_to(exact, actual.size) * 1.0, y.name)
