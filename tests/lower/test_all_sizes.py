"""One module for all sizes: its inputs, its checks, its regions and what it refuses.

`check_op` holds each op's module to a session. These are the cases that no single op shows.
"""

import itertools
import re
from pathlib import Path

import numpy as np
import pytest
from helpers import EXPORTABLE, assert_same, floats, next_line
from hypothesis import assume, given, settings, strategies as st
from interpreter import interpret
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

import graphdsl as gd
from graphdsl.runtime.xla.link import refined, run_refined
from graphdsl.testing import graphs, op_cases
from graphdsl.testing.all_sizes import check_all_sizes, has_open_sizes, other_sizes

n, m = gd.dim("n"), gd.dim("m")


def counting(*shape):
    return np.arange(1, np.prod(shape, dtype=int) + 1, dtype=np.float32).reshape(shape)


def failed_check(text, *arrays):
    """The listed text of the check that a module with a status reports, or None."""
    number = run_refined(text, arrays)[-1]
    return re.search(rf'^  "{number}: (.*)"', text, re.MULTILINE)[1] if number else None


@pytest.mark.slow
@pytest.mark.parametrize("op_class", EXPORTABLE, ids=lambda op: op.OP_NAME)
@settings(max_examples=settings().max_examples // 2)
@given(data=st.data())
def test_every_op_at_its_own_sizes_and_with_each_at_0_and_at_1(op_class, data):
    case = data.draw(op_cases(op_class))
    if has_open_sizes(case):
        name = data.draw(st.sampled_from(sorted(case.dims)))
        check_all_sizes(case, [case.dims | {name: size} for size in {case.dims[name], 0, 1}])


@pytest.mark.slow
@settings(max_examples=5 * settings().max_examples)
@given(graphs(ops=EXPORTABLE), st.data())
def test_random_graphs(case, data):
    assume(has_open_sizes(case))
    check_all_sizes(case, [case.dims, data.draw(other_sizes(case))])


def test_broadcasting_goes_either_way_and_so_does_its_gradient(graph):
    x, y = floats("n"), floats("m")
    text = gd.to_stablehlo([x, y], [x * y, *gd.gradients(gd.sum(x * y), [x, y])])
    for sizes in [(3, 3), (1, 3), (3, 1), (1, 1), (0, 1), (1, 0), (0, 0)]:
        a, b = map(counting, sizes)
        product, by_a, by_b = run_refined(text, [a, b])
        assert_same(product, a * b)
        for slope, own, other in [(by_a, a, b), (by_b, b, a)]:
            spread = np.broadcast_to(other, product.shape)
            assert_same(slope, spread.sum(keepdims=True) if len(own) == 1 else spread)


def test_some_sizes_may_be_given(graph):
    x = floats("n", "m", n + m)
    text = gd.to_stablehlo([x], [gd.sum(x, axis=2) * n], {"n": 2})
    assert "@main(%arg0: tensor<2x?x?xf32>) -> (tensor<2x?xf32>)" in text
    assert_same(run_refined(text, [counting(2, 3, 5)])[0], counting(2, 3, 5).sum(2) * 2)
    with pytest.raises(gd.InvalidArgumentError, match="k is 3"):
        gd.to_stablehlo([x], [gd.top_k(x[:, 0, 0], 3).values], {"n": 2})
    with pytest.raises(gd.InvalidArgumentError, match="cannot be negative"):
        gd.to_stablehlo([x], [gd.reshape(x, [n - 3, m])], {"n": 2})


def test_inputs_are_solved_for_and_must_agree(graph):
    x, y, z = floats(2 * n + 3, name="x"), floats(n + m, name="y"), floats(n + m, name="z")
    text = gd.to_stablehlo([z, y, x], [gd.constant(n), gd.constant(m), y + z], status=True)
    found = run_refined(text, [counting(5), counting(5), counting(7)])
    assert [each.tolist() for each in found] == [2, 3, [2, 4, 6, 8, 10], 0]
    for sizes, name in [((5, 5, 8), "x"), ((5, 5, 1), "x"), ((1, 1, 7), "z"), ((5, 4, 7), "y")]:
        assert failed_check(text, *map(counting, sizes)).startswith(f"{name}: axis 0")


def test_sizes_that_cannot_be_solved_for_are_still_compared(graph):
    x, y = floats(n // 2), floats(n // 2)
    text = gd.to_stablehlo([x, y], [gd.reshape(gd.cumulative_sum(x + y), [n // 2, 1])], status=True)
    assert run_refined(text, [counting(2), counting(2)])[0].tolist() == [[2], [6]]
    assert "axis 0" in failed_check(text, counting(2), counting(3))


def test_sizes_are_computed_as_python_does(graph):
    formulas = [
        lambda a, b: (a - 7) // 3,
        lambda a, b: (a - 4) // (b - 3),
        lambda a, b: (a - 4) % (b - 3),
        lambda a, b: gd.min_size(a * a, 2 * b + 1) - gd.max_size(a, b, 2),
    ]
    x = floats("n", "m")
    text = gd.to_stablehlo([x], [gd.stack([gd.constant(f(n, m)) for f in formulas])], status=True)
    for sizes in itertools.product((0, 3, 9), (1, 5)):
        assert run_refined(text, [counting(*sizes)])[0].tolist() == [f(*sizes) for f in formulas]
    assert "divides" in failed_check(text, counting(2, 3))


def test_ops_that_take_more_rounds_on_a_longer_axis(graph):
    x = floats("n")
    (slope,) = gd.gradients(gd.sum(gd.cumulative_prod(x)), [x])
    text = gd.to_stablehlo([x], [slope, gd.searchsorted(gd.cumulative_sum(x), x * 20)])
    for size in (0, 1, 37):
        value = 1 + counting(size) / 1024
        slopes, places = run_refined(text, [value])
        expected = np.cumsum(np.cumprod(value.astype(float))[::-1])[::-1] / value
        np.testing.assert_allclose(slopes, expected, rtol=1e-5)
        assert_same(places, np.searchsorted(np.cumsum(value), value * 20))


def test_no_unsigned_indices_into_an_empty_axis(graph):
    x, i = floats(0, 2), gd.placeholder(gd.uint8, ["n"])
    text = gd.to_stablehlo([x, i], [gd.take(x, i, axis=0, mode="clip")], status=True)
    assert run_refined(text, [counting(0, 2), np.uint8([])])[0].shape == (0, 2)
    assert "requires n == 0" in failed_check(text, counting(0, 2), np.uint8([0]))


def test_bounds_that_no_axis_reaches(graph):
    x = floats("n")
    keys = [np.s_[: 2**63 - 1], np.s_[-(2**70) : 2], np.s_[2**64 :: -1], np.s_[:: 2**40]]
    text = gd.to_stablehlo([x], [x[key] for key in keys])
    for value in (counting(0), counting(4)):
        for found, key in zip(run_refined(text, [value]), keys, strict=True):
            assert_same(found, value[key])


@pytest.mark.parametrize(
    "make",
    [
        lambda: gd.constant(n, gd.int8),
        lambda: gd.arange(n + 1, dtype=gd.int8),
        lambda: gd.random.integers((), 0, n + 1, dtype=gd.int8),
    ],
)
def test_a_size_must_fit_in_its_dtype(graph, make):
    x, y = floats("n"), make()
    key = [graph.output("RandomKey")] if "RandomKey" in graph else []
    text = gd.to_stablehlo([x, *key], [y], status=True)
    seed = [np.uint64(1)] * len(key)
    assert failed_check(text, counting(127), *seed) is None
    assert "must fit in int8" in failed_check(text, counting(128), *seed)


def test_a_size_that_is_too_long_to_write_is_learned(graph):
    y = x = floats("n", "m")
    expected = value = counting(30, 7)
    while not str(y.shape[0]).startswith("?"):
        y, expected = (z[: z.shape[0] - z.shape[0] // (z.shape[1] + 2)] for z in (y, expected))
    text = gd.to_stablehlo([x], [gd.reshape(y, [y.shape[0] * m]) + y.shape[0]])
    assert_same(run_refined(text, [value])[0], expected.ravel() + len(expected))


def test_a_broken_requirement_stops_refinement_with_its_op_line_and_sizes(graph):
    x, y = floats(2, "n"), floats("m", 2)
    line = next_line()
    z = gd.reshape(x @ y, [-1]) > gd.sum(gd.reshape(x, [n // 3, 6]))
    text = gd.to_stablehlo([x, y], [z])  # a bool needs no status, since no run can fail
    assert '"1: MatMul: it requires n == m' in text
    assert run_refined(text, [counting(2, 3), counting(3, 2)])[0].tolist() == [True] * 4
    with pytest.raises(RuntimeError) as caught:
        refined(text, [counting(2, 4), counting(5, 2)])
    assert re.search(f"{__file__}:{line}: MatMul: .* here m is 5, n is 4", str(caught.value))
    assert "Reshape" not in str(caught.value)


def test_with_a_status_a_broken_requirement_spoils_the_results_and_runs_no_loop(graph):
    x, y = floats("n"), floats("m")
    (grown,) = gd.while_loop(lambda a: a < 100, lambda a: a * 2, (x @ y,))  # endless from 0
    text = gd.to_stablehlo([x, y], [grown, x * grown], status=True)
    assert "shape_assertion" not in text
    assert run_refined(text, [counting(2), counting(2)])[0] == 160
    total, scaled, status = run_refined(text, [counting(2), counting(0)])
    assert np.isnan(total) and status == 1
    assert_same(scaled, [np.nan] * 2)


REGIONS = {
    "a branch": lambda go, f: gd.cond(go > 0, f, lambda: 0.0),
    "a loop": lambda go, f: gd.while_loop(lambda i, _: i < go, lambda i, _: (i + 1, f()), (0, 0.0))[
        1
    ],
    "nested": lambda go, f: gd.cond(
        go >= 0, lambda: gd.cond(go > 0, gd.function(f), lambda: 0.0), lambda: 1.0
    ),
}


@pytest.mark.parametrize("region", REGIONS)
def test_a_requirement_in_a_region_counts_only_if_that_runs(graph, region):
    x, y, go = floats("n"), floats("m"), gd.placeholder(gd.int32, ())
    z = REGIONS[region](go, lambda: x @ y + x[1])
    text = gd.to_stablehlo([x, y, go], [z])
    for sizes, runs, expected in [
        ((2, 2), 1, 7), ((2, 3), 0, 0), ((0, 0), 0, 0), ((2, 3), 1, np.nan), ((1, 1), 1, np.nan)
    ]:  # fmt: skip
        assert_same(run_refined(text, [*map(counting, sizes), np.int32(runs)])[0], expected)
    with pytest.raises(gd.InvalidArgumentError, match="a bool has no value"):
        gd.to_stablehlo([x, y, go], [z > 0])


def test_a_branch_that_no_sizes_let_run(graph):
    x, go = floats("n"), gd.placeholder(gd.bool, ())
    y = gd.cond(go, lambda: x[5] + gd.sum(gd.ensure_shape(x, [2])), lambda: gd.sum(x))
    text = gd.to_stablehlo([x, go], [y])
    assert run_refined(text, [counting(2), np.False_])[0] == 3
    assert np.isnan(run_refined(text, [counting(2), np.True_])[0])


def test_a_scan_of_no_steps_needs_nothing_of_its_body(graph):
    xs = floats("n", "m")
    total, ys = gd.scan(lambda c, x: (c + x[2], x * c), 1.0, xs, reverse=True)
    text = gd.to_stablehlo([xs], [total, ys, *gd.gradients(total, [xs])], status=True)
    found = [each.tolist() for each in run_refined(text, [counting(2, 3)])]
    assert found == [10, [[7, 14, 21], [4, 5, 6]], [[0, 0, 1]] * 2, 0]
    total, ys, _, status = run_refined(text, [counting(0, 2)])
    assert (total, ys.shape, status) == (1, (0, 2), 0)
    assert "m >= 3" in failed_check(text, counting(1, 2))


def test_a_function_is_called_at_two_shapes(graph):
    x, y = floats("n"), floats("m")
    second = gd.function(lambda a: a[1:] * a[1])
    text = gd.to_stablehlo([x, y], [second(x), second(y)])
    found = run_refined(text, [counting(2), counting(3)])
    assert [each.tolist() for each in found] == [[4], [4, 6]]
    with pytest.raises(RuntimeError, match="m is 1"):
        refined(text, [counting(2), counting(1)])


def test_a_portable_artifact_refines_for_the_reference_interpreter(graph):
    x = floats(1, "n", 1)
    y = gd.cumulative_sum(gd.nn.conv(x, np.ones((2, 1, 1)), 2, "SAME")[0, ::-1, 0]) + x[0, 0, 0]
    with mlir.make_ir_context() as context:
        artifact = gd.to_stablehlo([x], [y], version="1.0.0")
        text = str(stablehlo.deserialize_portable_artifact(context, artifact))
    value = counting(1, 5, 1)
    assert interpret(refined(text, [value]), value)[0].tolist() == [6, 13, 16]


def test_a_file_name_stays_text_in_an_assertion(graph):
    x = floats("n")
    y = eval(compile("x[1]", 'a{7}") é{.py', "eval"), {"x": x})
    with pytest.raises(RuntimeError, match=r'a\(7\)"\) é\(.py:1: Slice.*n is 1'):
        refined(gd.to_stablehlo([x], [y]), [counting(1)])


def with_a_rule_of_its_own(x):
    class Doubled(gd.extend.Op):
        x: gd.extend.Input
        y: gd.Output = gd.extend.result()

        def infer(self):
            return self.x.type

        def reference(self, x):
            return x + x

    gd.extend.lowers(Doubled)(lambda b, op, x: b.op("add", [x, x], x.type))
    return Doubled.create(x.op.env.scope, x).y


REFUSED = {
    "An op that needs `n`": ([n + m], lambda x: x * n, "SizeValue: it needs the size n"),
    "A slice with a step": ([n], lambda x: x[:: 2**63], "Slice: .* too large for 64 bits"),
    "Requirements that": ([n], lambda x: x[2**31], "Slice: no sizes were found"),
    "A branch or a loop whose": (
        [n],
        lambda x: gd.cond(gd.sum(x) > 0, lambda: x, lambda: gd.zeros(8)),
        "Cond: .* only the run decides",
    ),
    "An op with [a rule of your own]": (
        [n],
        with_a_rule_of_its_own,
        "rule of Doubled is for static sizes only",
    ),
    "An input of unknown rank": (None, lambda x: -x, "x: its rank is unknown"),
}


@pytest.mark.parametrize("use", REFUSED)
def test_what_is_refused_is_named(graph, use):
    shape, make, message = REFUSED[use]
    x = gd.placeholder(gd.float32, shape, name="x")
    y = make(x)
    with pytest.raises((gd.UnimplementedError, gd.InvalidArgumentError), match=message):
        gd.to_stablehlo([x], [y])


def test_the_manual_lists_the_same_refusals():
    manual = (Path(__file__).parents[2] / "docs" / "exporting.md").read_text()
    rows = manual.partition("| Refused | Instead |\n|---|---|\n")[2].partition("\n\n")[0]
    for row, use in zip(rows.splitlines(), REFUSED, strict=True):
        assert row.startswith(f"| {use}")


def test_bounds_and_what_was_assumed_of_an_input_are_among_the_checks(graph):
    from graphdsl.runtime.xla.link import run_refined

    x, y = (gd.placeholder(gd.float32, [size]) for size in (gd.dim("n", 2, 6, 2), "m"))
    product = x @ y
    total = gd.reshape(x[:6] * product + y, gd.stack([gd.shape(x)[0] // 2, 2]))
    text = gd.to_stablehlo([x, y, product], [total], status=True)
    for n, m, is_taken in [(2, 2, 1), (6, 6, 1), (0, 0, 0), (3, 3, 0), (8, 8, 0), (4, 1, 0)]:
        found, status = run_refined(text, [np.ones(k, np.float32) for k in (n, m, ())])
        assert (status == 0) == is_taken
        assert not is_taken or found.tolist() == [[2, 2]] * (n // 2)


def test_a_size_below_its_bound_gives_no_result_a_negative_size(graph):
    x = floats(gd.dim("m", min=3))
    result, status = run_refined(gd.to_stablehlo([x], [x[2:]], status=True), [np.ones(1, "f4")])
    assert status and result.shape == (0,)


def test_bounds_are_checked_for_names_that_no_axis_is(graph):
    from graphdsl.runtime.xla.link import run_refined

    x = gd.placeholder(gd.float32, [gd.dim("n", min=2) + gd.dim("m")])
    text = gd.to_stablehlo([x], [gd.where(x.shape[0] >= 2, x, 0.0)], status=True)
    assert [bool(run_refined(text, [np.ones(k, np.float32)])[1]) for k in (1, 2)] == [True, False]
    with pytest.raises(gd.InvalidArgumentError, match="k = 9, but its bounds say k <= 5"):
        gd.to_stablehlo([x], [gd.sum(x) + gd.ones([gd.dim("k", max=5)])], {"k": 9})
