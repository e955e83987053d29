"""What default settings once got wrong, or other libraries do, with the right answers."""

import numpy as np
import pytest
from helpers import assert_same, floats, next_line, run
from ml_dtypes import bfloat16
from numpy import inf, nan

import graphdsl as gd
from graphdsl import ops
from graphdsl.embedding import FTRL, SGD, Dynamic, Layer, Table


def gradient_of(function):
    return lambda x: gd.gradients(function(x), [x])[0]


def depthwise(x):
    return gd.nn.conv(x, np.ones((2, 1, 3)), groups=3)[0, 0]


def softmax_of_kept_rows(x):
    return gd.where([[True], [False]], gd.nn.softmax(x), 0)[:, 0]


def used_512_times(w):
    return sum(gd.astype(w * 1, gd.float32) for _ in range(512))


def in_a_chain(w):
    total = gd.constant(0.0)
    for _ in range(512):
        total += gd.astype(w := w + 0, gd.float32)
    return total


def in_a_carry(w):
    return gd.scan(lambda c, _: (c, gd.astype(c, gd.float32)), w, length=512)[1]


FORTY_ONES = [41.0] * 9
EXACT = {
    "a literal divisor": (lambda x: gd.floor(x / 41.0), [FORTY_ONES], [1] * 9),
    "a fed divisor": (lambda x, y: x / y, [FORTY_ONES, 41.0], [1] * 9),
    "a computed divisor": (lambda x: x / gd.max(x), [FORTY_ONES], [1] * 9),
    "a mean": (lambda x: gd.mean(x, axis=1), [np.ones((9, 41), "f4")], [1] * 9),
    "an average pool": (
        lambda x: gd.nn.avg_pool(x, 41)[0, :, 0],
        [np.ones((1, 82, 1), "f4")],
        [1, 1],
    ),
    "float64 49 / 49": (lambda x: x / 49, [np.full(9, 49.0)], [1] * 9),
    "constants that cancel": (lambda x: (x + 12582912.0) - 12582912.0, [[1.3]], [1]),
    "constants that overflow": (lambda x: x * 1e30 * 1e30, [[0.0]], [0]),
    "a mask times NaN": (lambda x: x * gd.astype(x < 5, gd.float32), [[nan, inf]], [nan, nan]),
    "the root of an overflow": (lambda x: gd.sqrt(x * x), [[1e30]], [inf]),
    "a ratio of overflows": (lambda x: gd.exp(x) / gd.exp(x), [[100.0]], [nan]),
    "a product of powers": (lambda x: gd.exp(x) * gd.exp(-x / 2), [[100.0]], [inf]),
    "log of a reshaped overflow": (lambda x: gd.log(gd.exp(x)[:, None] * 1), [[100.0]], [[inf]]),
    "log of an overflow in a function": (
        lambda x: gd.function(gd.log)(gd.function(gd.exp)(x)),
        [[100.0]],
        [inf],
    ),
    "the root of a short product": (lambda x: gd.sqrt(x[:, None] @ x[None]), [[1e30]], [[inf]]),
    "the root of a reduced product": (
        lambda x: gd.sqrt(gd.prod(gd.stack([x, x]), axis=0)),
        [[1e30]],
        [inf],
    ),
    "adding zero to one element": (lambda x: 1 / ((x + 0.0) - gd.constant(-1.0) * 0), [-0.0], inf),
    "adding an empty sum": (lambda x: 1 / (x + gd.sum(x[:0])), [[-0.0]], [inf]),
    "a 16-bit step": (lambda x: gd.astype(x + 1, gd.float32), [np.array([256], bfloat16)], [256]),
    "a NaN in one group": (depthwise, [np.array([[[nan, 1, 2], [1, 1, 1]]])], [nan, 2, 3]),
    "an infinite weight over padding": (
        lambda x, k: gd.nn.conv(x, k, padding="SAME")[0, :, 0],
        [np.ones((1, 2, 1)), np.array([inf, 1, 1]).reshape(3, 1, 1)],
        [nan, inf],
    ),
    "a long sum down a column": (
        lambda x: gd.round(gd.mean(x, axis=0) * 1000),
        [np.full((2**20, 2), 0.1, "f4")],
        [100, 100],
    ),
    "layer_norm of equal elements": (gd.nn.layer_norm, [[100000.1] * 7], [0] * 7),
    "attention to huge scores": (
        gd.nn.attention,
        [[[1.0]], [[1e17], [1e17]], [[3.0], [2]]],
        [[2.5]],
    ),
    "ends too far apart to subtract": (lambda x: gd.linspace(-x, x, 3) / x, [3e38], [-1, 0, 1]),
    "the curvature of a root": (gradient_of(gradient_of(gd.sqrt)), [[0.0]], [-inf]),
    "gelu at the infinities": (gd.nn.gelu, [[-inf, inf]], [0, inf]),
    "acos of a clip": (gradient_of(lambda x: gd.acos(gd.clip(x, -1, 1))), [[1.5]], [0]),
    "the root of a maximum": (gradient_of(lambda x: gd.sqrt(gd.maximum(x, 0))), [[-1.0]], [0]),
    "the square of a root": (gradient_of(lambda x: gd.sqrt(x) ** 2), [[0.0]], [0]),
    "the length of nothing": (gradient_of(lambda x: gd.sqrt(gd.sum(x * x))), [[0.0, 0]], [0, 0]),
    "a dropped softmax": (
        gradient_of(softmax_of_kept_rows),
        [[[0.0, 0], [-inf, -inf]]],
        [[0.25, -0.25], [0, 0]],
    ),
    "logsumexp of infinities": (gradient_of(gd.logsumexp), [[-inf, -inf]], [0.5, 0.5]),
    "logsumexp of one infinity": (gradient_of(gd.logsumexp), [[inf, 1]], [1, 0]),
    "a product with a zero": (gradient_of(gd.prod), [[0, inf, 2]], [inf, 0, 0]),
    "a weight used often": (gradient_of(used_512_times), [np.array(1, bfloat16)], 512),
    "a long chain": (gradient_of(in_a_chain), [np.array(1, bfloat16)], 512),
    "a long scan": (gradient_of(in_a_carry), [np.array(1, bfloat16)], 512),
    "many ties": (gradient_of(gd.max), [np.ones(2**16, "f2")], np.full(2**16, 2.0**-16)),
}
CLOSE = {
    "a huge layer_norm": (gd.nn.layer_norm, [[3e30, -3e30]], [1, -1], 1e-6),
    "its gradient": (
        gradient_of(lambda x: gd.nn.layer_norm(x)[1]),
        [[1e30, 0, -1e30]],
        np.array([-1, 2, -1]) / 6**0.5 * 1e-30,
        1e-5,
    ),
    "a tiny loss": (lambda x: gd.nn.cross_entropy(x, 0), [[20.0, 0]], np.exp(-20), 1e-6),
    "a tiny logsumexp": (gd.logsumexp, [[0.0, -20]], np.exp(-20), 1e-6),
    "tanh at 8": (gradient_of(gd.tanh), [[8.0]], [4 * np.exp(-16)], 1e-5),
    "a sure class in bfloat16": (
        gradient_of(lambda x: gd.nn.cross_entropy(x, [0])),
        [np.array([[7, 0]], bfloat16)],
        [[-1 / (1 + np.exp(7)), 1 / (1 + np.exp(7))]],
        2**-8,
    ),
}


@pytest.mark.parametrize(("function", "inputs", "expected"), EXACT.values(), ids=EXACT)
def test_exact(backend, function, inputs, expected):
    assert_same(run(backend, function, *inputs).astype(np.float64), expected)


@pytest.mark.parametrize(("function", "inputs", "expected", "rtol"), CLOSE.values(), ids=CLOSE)
def test_close(backend, function, inputs, expected, rtol):
    np.testing.assert_allclose(run(backend, function, *inputs).astype(np.float64), expected, rtol)


def test_a_count_that_float16_cannot_hold(graph, backend):
    x = gd.full((65536,), 0.5, dtype=gd.float16)
    mean, is_less = gd.Session(graph, backend).run([gd.sum(x) / x.size, gd.sum(x) < x.size])
    assert_same(mean, 0.5, np.float16)
    assert is_less
    with pytest.raises(gd.InvalidArgumentError, match="size 65536 does not fit in float16"):
        run(backend, lambda x: gd.sum(x) / x.size, np.full(65536, 0.5, "f2"))


@pytest.mark.parametrize("environment", [gd.Graph, gd.Eager])
@pytest.mark.parametrize(
    "make",
    [
        lambda x: gd.sqrt(2.0),
        lambda x: gd.constant(0.1),
        lambda x: gd.asarray([1.0, 2.0]) / 3,
        lambda x: gd.where(x > 0, 0.1, 1.0),
        lambda x: gd.log(gd.where(x > 0, 2.0, 1.0)),
        lambda x: gd.full((2,), 0.1)[::-1],
        lambda x: gd.mean([1.0, 2.0, 4.0]),
        lambda x: gd.linspace(0, 1, 4)[:2],
        lambda x: gd.arange(0, 0.2, 0.1),
        lambda x: gd.sqrt(gd.arange(5000.0))[2],
        lambda x: gd.linspace(0, 1, 5000)[1],
        lambda x: gd.function(gd.sqrt)(2.0),
        lambda x: gd.scan(lambda c, _: (c + 0.1, None), 0.0, length=1)[0],
        lambda x: 0.1 * gd.eye(2),
        lambda x: gd.cond(x[0] > 0, lambda: gd.sqrt(2.0), lambda: 1.0),
        lambda x: gd.mean(gd.where(gd.arange(3) > x.shape[0] - 1, 1.0, 0.0)),
    ],
)
def test_a_rounded_result_of_python_numbers_is_not_promoted(environment, make):
    with environment():
        x = gd.constant([1.0, 1.0], gd.float64)
        with pytest.raises(gd.ValidationError, match="comes from Python numbers alone"):
            x * make(x)
        for accepted in (gd.float32, gd.float64):
            assert (x * gd.astype(make(x), accepted)).dtype == gd.float64


def test_exact_and_typed_values_are_promoted(graph):
    x = gd.placeholder(gd.float64, ())
    factors = [gd.sqrt(4.0), 1 - gd.where(x > 0, 0.0, 1.0), gd.ones(()) * 3, gd.sqrt(np.float64(2))]
    factors += [gd.constant(0.1, gd.float32), gd.sqrt(np.float32(2)), gd.astype(x, "float32") * 0.1]
    factors += [
        gd.asarray(gd.constant(0.1), dtype="float32"),
        gd.floor(2.7),
        gd.constant([0.5, 0.1])[0],
    ]
    factors += [gd.cond(x > 0, lambda: 2.0, lambda: 0.5), gd.ones((5000, 2))[:, 1][7] * 4]
    found = gd.Session(graph, "numpy").run([x * each for each in factors], {x: 1})
    rounded = map(float, np.float32([0.1, 2**0.5, 0.1, 0.1]))
    assert found == [2, 1, 3, 2**0.5, *rounded, 2, 0.5, 2, 4]


def test_each_element_has_a_draw_of_its_own(graph, backend):
    low, unranked = floats("n"), gd.placeholder(gd.float32)
    drawn = [
        gd.random.uniform(low=low, high=gd.ones(4)),
        gd.random.uniform((3, 1), high=low + 1),
        gd.random.normal(mean=low),
        gd.random.normal(stddev=[1.0, 1.0]),
        gd.random.normal((4,), mean=unranked),
    ]
    found = gd.Session(graph, backend).run(drawn, {low: np.zeros(4), unranked: 0})
    assert [len(np.unique(each)) for each in found] == [4, 12, 4, 2, 4]


def test_dropout_scales_in_32_bits(graph, backend):
    kept = gd.nn.dropout(gd.ones(20_000, dtype=gd.bfloat16), 0.999)
    assert gd.Session(graph, backend, seed=0).run(gd.max(kept)) == 1000


SETTINGS = {
    "rate": (lambda s: gd.nn.dropout(gd.ones(3), s), [-1, 1 - 1e-9, 1.5, nan]),
    "mean": (lambda s: gd.random.normal((3,), s), [inf, nan]),
    "stddev": (lambda s: gd.random.normal((3,), 0, s), [-1, inf, nan]),
    "low": (lambda s: gd.random.uniform((3,), s, 1), [-inf, nan]),
    "high": (lambda s: gd.random.uniform((3,), 0, s), [1e39, nan]),
    "learning.rate": (lambda s: gd.optimizers.Adam(s).minimize(gd.variable(1.0)), [-1, inf, nan]),
}


@pytest.mark.parametrize("name", SETTINGS)
def test_a_setting_is_checked_whether_given_or_fed(graph, backend, name):
    (build, wrong), fed = SETTINGS[name], floats()
    session, fetch = gd.Session(graph, backend), build(fed)
    for value in wrong:
        with pytest.raises(gd.InvalidArgumentError, match=f"test_defaults.py.*{name} must be"):
            session.run(fetch, {fed: value})
        with pytest.raises(gd.ValidationError, match=f"{name} must be"):
            build(value)
    session.run(fetch, {fed: 0})
    assert all(session.run(op.name) == 1 for op in graph.operations if op.name == "Variable")


@pytest.mark.parametrize(
    ("optimizer", "rate"), [(FTRL, 0), (FTRL, -1), (SGD, -1), (SGD, nan), (SGD, inf)]
)
def test_an_embeddings_dynamic_rate_is_checked(graph, backend, optimizer, rate):
    layer, fed = Layer({"f": Table("t", 4, 2, optimizer(Dynamic(0)))}), floats()
    step = layer.minimize(layer.lookup({"f": [1]})["f"], [fed])
    session, table = gd.Session(graph, backend), layer.read("t")
    before = session.run(table)
    with pytest.raises(gd.InvalidArgumentError, match="learning rate"):
        session.run(step, {fed: rate})
    assert_same(session.run(table), before)
    session.run(step, {fed: 0.1})
    assert np.isfinite(session.run(table)).all()


def attended(backend, query, key, value, mask=None, **options):
    """The result for the first two queries, and their gradients."""

    def function(*xs):
        y = gd.nn.attention(*xs, mask, **options)[:2]
        return [y, *gd.gradients(y * y, xs)]

    return run(backend, function, query, key, value)


@pytest.mark.parametrize("bad", [nan, inf])
@pytest.mark.parametrize("options", [{"mask": [True, True, False]}, {"causal": True}])
@pytest.mark.parametrize("operand", [1, 2], ids=["key", "value"])
def test_a_masked_position_has_no_effect(backend, operand, options, bad):
    given = np.random.default_rng(0).normal(size=(3, 3, 4))
    short = {"causal": True} if "causal" in options else {}
    expected = attended("numpy", *given[:, :2], **short)
    given[operand, 2, 1] = bad
    for actual, wanted in zip(attended(backend, *given, **options), expected, strict=True):
        np.testing.assert_allclose(actual[:2], wanted, atol=1e-12)
        assert not actual[2:].any()


@pytest.mark.slow
@pytest.mark.parametrize("operand", [1, 2], ids=["key", "value"])
def test_nor_has_it_on_second_derivatives(backend, operand):
    def penalty(*xs):
        y = gd.nn.attention(*xs, [True, True, False])
        return gd.gradients(sum(gd.sum(g * g) for g in gd.gradients(y * y, xs)), xs)

    given = np.random.default_rng(0).normal(size=(3, 3, 4))
    expected = run("numpy", penalty, *given)
    given[operand, 2, 1] = nan
    np.testing.assert_allclose(run(backend, penalty, *given), expected, atol=1e-12)


def test_a_value_that_is_seen_keeps_its_nan_or_infinity(backend):
    value = [[1.0, 1, 1], [inf, nan, inf], [1, 1, -inf]]
    found = run(
        backend, lambda x, v: gd.nn.attention(x, x, v, causal=True), np.zeros((3, 1), "f4"), value
    )
    assert_same(found, [[1, 1, 1], [inf, nan, inf], [inf, nan, nan]])


def test_causal_attention_says_which_corner_it_means(graph, backend):
    def attend(causal):
        def function(q, k, v):
            return gd.nn.attention(q, k, v, causal=causal)[0, 0]

        return run(backend, function, [[0.0]], [[0.0]] * 3, [[3.0], [6], [9]])

    assert (attend("top_left"), attend("bottom_right")) == (3, 6)
    with pytest.raises(gd.InvalidArgumentError, match="as many queries as keys, not 1 and 3"):
        attend(True)
    line = next_line()
    with pytest.raises(gd.ValidationError, match=f"(?s):{line + 1}: .*bottom_right"):
        gd.nn.attention(floats(1, 2), floats(3, 2), floats(3, 2), causal=True)
    stored = """graphdsl 1
    k: float32[3, 1] = Const(value=[[3.0], [6.0], [9.0]])
    q: float32[1, 1] = Const(value=[[0.0]])
    y: float32[1, 1] = Attention(q, k, k, causal=True)
    end graph"""
    assert gd.Session(gd.loads(stored), backend).run("y") == 3


def test_a_copy_has_the_value_from_when_it_was_made(graph, backend):
    w = gd.variable(1.0)
    first, step = gd.variable(w), w.assign_add(1)
    of_first, session = gd.variable(first * 10), gd.Session(graph, backend)
    for _ in range(5):
        session.run(step)
    second = gd.variable(w)
    session.run(gd.while_loop(lambda i: i < 3, lambda i: i + 1 + 0 * w.assign_add(1), (0.0,)))
    assert session.run([w, first, of_first, second]) == [9, 1, 10, 6]


@pytest.mark.parametrize("how", ["run", "compile"])
def test_a_fed_array_can_be_refilled_as_soon_as_the_call_returns(graph, backend, how):
    x, total = floats(128, 784), gd.variable(0.0)
    step = total.assign_add(gd.mean(x @ np.full((784, 256), 1 / 784)))
    session = gd.Session(graph, backend)
    call = (
        session.compile([x], [step]) if how == "compile" else lambda a: session.run(step.op, {x: a})
    )
    for shift in range(16):  # XLA takes an array in place only at some addresses
        buffer = np.empty(128 * 784 + 16, np.float32)[shift:][: 128 * 784].reshape(128, 784)
        buffer[:] = 1
        call(buffer)
        buffer[:] = nan
    np.testing.assert_allclose(session.run(total), 16, rtol=1e-4)


def test_what_a_session_keeps_of_a_feed_is_a_copy(graph, backend):
    x, v = floats(3), gd.variable(np.zeros(3, "f4"))
    sliced, scope = gd.data.from_tensor_slices(x).make_iterator(), graph.scope
    mapped = gd.data.range(1).map(lambda _: x * 1).make_iterator()
    buffer = ops.Prelinearize.create(scope, x, (3,))
    kept = [sliced.initializer, mapped.initializer, v.assign(x)]
    kept += [ops.InfeedEnqueue.create(scope, x, (3,), device_ordinal=0)]
    kept += [ops.InfeedEnqueuePrelinearizedBuffer.create(scope, buffer, 0)]
    kept += [ops.OutfeedEnqueue.create(scope, x)]
    session, value = gd.Session(graph, backend), np.ones(3, np.float32)
    session.run(kept, {x: value})
    (returned,) = session.compile([x], [x])(value)
    value[:] = nan
    read = [ops.InfeedDequeue.create(scope, gd.float32, (3,)) for _ in range(2)]
    read += [ops.OutfeedDequeueV2.create(scope, 0, gd.float32, (3,))]
    found = session.run([sliced.get_next(), mapped.get_next(), v, *read])
    assert all((np.asarray(each) == 1).all() for each in [*found, returned])


def test_a_float64_module_does_not_grow_with_the_groups(graph):
    def lines(groups):
        x = gd.placeholder(gd.float64, (1, 4, groups))
        kernel = gd.placeholder(gd.float64, (2, 1, groups))
        found = gd.gradients(gd.nn.conv(x, kernel, groups=groups), [x, kernel])
        return gd.to_stablehlo([x, kernel], found).count("\n")

    assert lines(64) == lines(4)


def test_an_infinite_gradient_stays_in_its_group_of_a_kernel(graph, backend):
    x, kernel, dy = floats(1, 5, 4), floats(2, 2, 4), floats(1, 4, 4)
    (found,) = gd.gradients(gd.nn.conv(x, kernel, groups=2) * dy, [kernel])
    given = np.ones((1, 4, 4))
    given[0, 0, 1] = np.inf
    feeds = {x: np.ones(x.shape), kernel: np.ones(kernel.shape), dy: given}
    assert_same(gd.Session(graph, backend).run(found, feeds), np.tile([4, np.inf, 4, 4], (2, 2, 1)))
