"""Exported modules under JAX's plain client, and how they show a check that failed."""

import jax
import numpy as np
import pytest
from helpers import EXPORTABLE, assert_same, exported_cases, floats, pure_module
from hypothesis import assume, given, settings, strategies as st
from interpreter import interpret
from lengthening import long_cases
from plain_client import on_plain_client
from typer.testing import CliRunner

import graphdsl as gd
from graphdsl import ops
from graphdsl.cli import app
from graphdsl.runtime.xla.link import run_refined
from graphdsl.testing.arrays import disagreement


def assert_as_the_session(case, text):
    with gd.Session(case.graph) as session:
        expected = session.run(case.fetches, case.feeds)
    *found, status = on_plain_client(text, *case.feeds.values())
    assert status == 0
    for pair in zip(found, expected, strict=True):
        assert not disagreement(*pair), case


@pytest.mark.slow
@pytest.mark.parametrize("op_class", EXPORTABLE, ids=lambda op: op.OP_NAME)
def test_every_op_on_the_plain_client(op_class):
    for case, text in exported_cases(op_class):
        *found, status = on_plain_client(text, *case.feeds.values())
        assert status == 0
        for x, result in zip(case.fetches, found, strict=True):
            assert not disagreement(result, case.expected[x]), case


@pytest.mark.slow
@pytest.mark.parametrize(
    "op_class", [op for op in EXPORTABLE if not op.schema.regions], ids=lambda op: op.OP_NAME
)
@settings(max_examples=settings().max_examples // 3)
@given(data=st.data())
def test_every_op_on_long_axes_and_under_a_reduction(op_class, data):
    """XLA hands large arrays to other code than small ones, and fuses ops into its reductions."""
    case = data.draw(long_cases(op_class, gd.float32, [5000], special=True))
    assume(all(x.dtype != gd.string for x in case.expected))
    if data.draw(st.booleans()):
        reduce = data.draw(st.sampled_from([gd.max, lambda y: gd.mean(abs(y))]))
        case.fetches[:] = [
            reduce(y) if y.dtype == gd.float32 and case.expected[y].size else y
            for y in case.fetches
        ]
    assume(text := pure_module(case))
    assert_as_the_session(case, text)


def as_jax(inputs, outputs, **options):
    return lambda *arrays: list(map(np.asarray, gd.to_jax(inputs, outputs, **options)(*arrays)))


def as_text(run):
    def exported(inputs, outputs, **options):
        return lambda *arrays: run(gd.to_stablehlo(inputs, outputs, **options), *arrays)

    return exported


@pytest.fixture(
    params=[as_text(on_plain_client), as_text(interpret), as_jax],
    ids=["plain", "interpreter", "jax"],
)
def export(request):
    return request.param


def test_a_long_maximum_and_sum(graph):
    x, ones = floats(100_000), np.ones(100_000, np.float32)
    text = gd.to_stablehlo([x], [gd.max(x), gd.sum(gd.log(x) - gd.log(2 * x))])
    np.testing.assert_allclose(on_plain_client(text, ones), [1, -1e5 * np.log(2)], rtol=1e-5)
    ones[77] = np.nan
    assert np.isnan(on_plain_client(text, ones)).all()


@pytest.mark.parametrize("dtype", [gd.float16, gd.bfloat16])
def test_products_are_summed_in_32_bits(graph, export, dtype):
    x = gd.placeholder(dtype, (4096,))
    ys = [x @ x, gd.nn.conv(x[None, :, None], x[:, None, None])[0, 0, 0]]
    assert export([x], ys)(np.ones(4096, dtype.dtype)) == [4096, 4096]


def test_an_empty_contraction(graph, export):
    x = floats(2, 0)
    assert_same(export([x], [x @ x.mT])(np.ones((2, 0), "f4"))[0], np.zeros((2, 2)))


def test_a_failed_check_spoils_every_result(graph, export):
    i = gd.placeholder(gd.int32, (2,))
    taken = gd.take([10, 20, 30], i)
    function = export([i], [taken, gd.astype(taken, "float16"), gd.astype(i, "uint8")])
    assert [each.tolist() for each in function(np.int32([-1, 0]))] == [[30, 10], [30, 10], [255, 0]]
    signed, real, unsigned = function(np.int32([99, 0]))
    assert (signed == -(2**31)).all() and np.isnan(real).all() and (unsigned == 255).all()


def test_the_status_gives_the_number_of_the_check(graph, export):
    x, i = floats(3), gd.placeholder(gd.int32, ())
    is_positive = gd.check_numerics(x, 'the "input"')[i] > 0
    with pytest.raises(gd.InvalidArgumentError, match=r"(?s)a bool has no value.*status=True"):
        export([x, i], [is_positive])(np.ones(3, "f4"), np.int32(0))
    function = export([x, i], [is_positive], status=True)
    for last, index, status in [(1, 0, 0), (np.inf, 0, 1), (1, 3, 2), (np.inf, 3, 1)]:
        assert_same(function(np.float32([1, 1, last]), np.int32(index))[1], status, np.int32)
    text = gd.to_stablehlo([x, i], [is_positive], status=True)
    assert '"1: CheckNumerics: the \\22input\\22: the tensor holds' in text and '"2: Index' in text


def test_clipping_is_no_check(graph, export):
    i = gd.placeholder(gd.int32, (3,))
    taken = gd.take([10, 20, 30], i, mode="clip")
    found = export([i], [taken, taken > 10])(np.int32([5, 1, -9]))
    assert [each.tolist() for each in found] == [[30, 20, 10], [True, True, False]]
    assert export([i], [taken], status=True)(np.int32([5, 1, -9]))[1] == 0


REGIONS = {
    "a loop's test": lambda x, n: gd.while_loop(
        lambda i: (x[i] > 0) & (i < n), lambda i: i + 1, (0,)
    )[0],
    "a loop's body": lambda x, n: gd.while_loop(
        lambda i, _: i <= n, lambda i, t: (i + 1, t + x[i]), (0, 0)
    )[1],
    "a branch": lambda x, n: gd.cond(n > 0, lambda: x[n], lambda: x[0]),
    "a function": lambda x, n: gd.function(lambda k: x[k])(n),
    "a scan": lambda x, n: gd.scan(lambda c, _: (c + x[n], None), 0, length=2)[0],
}


@pytest.mark.parametrize("region", REGIONS)
def test_a_check_inside_a_region(graph, export, region):
    x, n = gd.placeholder(gd.int32, (3,)), gd.placeholder(gd.int32, ())
    y, values = REGIONS[region](x, n), np.int32([1, 2, 3])
    function = export([x, n], [y])
    assert function(values, np.int32(2)) == [gd.Session(graph, "numpy").run(y, {x: values, n: 2})]
    assert function(values, np.int32(5)) == [-(2**31)]


def test_a_check_with_nothing_to_spoil_and_one_before_an_outfeed(graph):
    x = floats(2)
    checked = gd.check_numerics(x)
    with pytest.raises(gd.InvalidArgumentError, match="no result would show it"):
        gd.to_stablehlo([x], [checked.op])
    assert "0x7FC00000" in gd.to_stablehlo(
        [x], [ops.OutfeedEnqueue.create(graph.scope, checked).op]
    )
    with pytest.raises(gd.InvalidArgumentError, match="a bool has no value"):
        gd.to_stablehlo([x], [ops.OutfeedEnqueue.create(graph.scope, checked > 0).op])


def test_a_failed_check_spoils_the_gradient_too(graph):
    x = floats(2)
    function = gd.to_jax([x], [gd.sum(gd.check_numerics(x))], status=True)
    slope = jax.grad(lambda a: function(a)[0])
    assert slope(np.float32([1, 2])).tolist() == [1, 1]
    assert np.isnan(slope(np.float32([1, np.inf]))).all()


def test_the_callers_constants_are_not_folded_in(graph):
    x, big = floats(2), floats()
    function = gd.to_jax([x, big], [(x + big) - big])
    assert jax.jit(lambda a: function(a, 12582912.0)[0])(np.float32([1.3, 2.6])).tolist() == [1, 3]


def test_precision_is_full_unless_the_user_or_jax_asks_for_less(graph, modules):
    x = floats(1, 2, 2)
    y, value = gd.nn.conv(x @ x, np.ones((1, 2, 1))), np.ones((1, 2, 2), "f4")

    def texts(**options):
        assert gd.Session(graph, **options).run(y, {x: value}).max() == 4
        in_jax = jax.jit(gd.to_jax([x], [y], **options)).lower(value).as_text()
        return [modules[-1].text, gd.to_stablehlo([x], [y], **options), in_jax]

    def words(**options):
        found = [[w for w in ("DEFAULT", "HIGH]", "HIGHEST") if w in t] for t in texts(**options)]
        return found[0] if found == [found[0]] * 3 else found

    assert words() == ["HIGHEST"] and words(precision="high") == ["HIGH]"]
    with jax.default_matmul_precision("bfloat16"):
        assert words() == ["DEFAULT"] and words(precision="highest") == ["HIGHEST"]
    with jax.default_matmul_precision("float32"):
        assert words() == ["HIGHEST"]
    for function in (gd.to_jax, gd.to_stablehlo):
        with pytest.raises(gd.InvalidArgumentError, match="precision must be one of"):
            function([x], [y], precision="low")


def test_the_command(graph, tmp_path):
    x = floats(2, 2)
    gd.greater(gd.check_numerics(x @ x), 0)
    gd.save(graph, path := tmp_path / "g.gdsl")
    assert "--status" in CliRunner().invoke(app, ["lower", str(path)]).output
    text = CliRunner().invoke(app, ["lower", str(path), "--status", "--precision", "high"]).output
    assert "graphdsl.checks" in text and "[HIGH, HIGH]" in text


@pytest.mark.parametrize("dtype", [gd.float32, gd.float64, gd.float16])
def test_a_sort_puts_nan_last(graph, export, dtype):
    value = np.array([2, np.nan, -0.0, -np.inf, 1, -np.nan, 0, np.inf, -3], dtype)
    x = gd.placeholder(dtype, value.shape)
    with jax.enable_x64(True):
        ordered, places = export([x], [gd.sort(x), gd.argsort(x)])(value)
    assert_same(ordered, np.sort(value), dtype)
    assert_same(places, np.argsort(value, kind="stable"))


def test_a_window_of_one_element_over_the_padding(graph, export):
    x, kernel = floats(5000, 1, 1), floats(1, 1, 1)
    ys = [gd.nn.max_pool(x, 1, 1, [[0, 1]]), gd.nn.conv(x, kernel, 1, [[0, 1]])]
    given = np.ones((5000, 1, 1), np.float32), np.full((1, 1, 1), np.inf, np.float32)
    pooled, convolved = export([x, kernel], ys)(*given)
    assert_same(pooled[-1, :, 0], [1, -np.inf])
    assert_same(convolved[-1, :, 0], [np.inf, np.nan])


@pytest.mark.parametrize("rows", [2, 4, "n"])
def test_a_transposed_convolution_that_xla_takes_for_a_batched_one(graph, rows):
    x, kernel = floats(1, rows, 1, 1), floats(2, 5, 1, 1)
    y = gd.nn.conv_transpose(x, kernel, 2, [(1, 1), (1, 1)])
    shapes = [(1, 4 if rows == "n" else rows, 1, 1), (2, 5, 1, 1)]
    arrays = [np.arange(1, np.prod(s) + 1, dtype=np.float32).reshape(s) for s in shapes]
    wanted = np.kron(arrays[0], arrays[1].reshape(1, 2, 5, 1))[:, 1:-1, 1:-1]
    assert_same(gd.Session(graph).run(y, {x: arrays[0], kernel: arrays[1]}), wanted)
    assert_same(run_refined(gd.to_stablehlo([x, kernel], [y]), arrays)[0], wanted)
