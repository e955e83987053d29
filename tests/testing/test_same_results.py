"""assert_same_results, on pairs of graphs that differ in one way each."""

import subprocess
import sys

import numpy as np
import pytest
from faulty_passes import pasted

import graphdsl as gd
from graphdsl.testing import assert_same_results
from graphdsl.testing.shrinker import op_count


def graph_of(function, dtype=gd.float32, shape=("n",)):
    with gd.Graph() as graph:
        gd.identity(function(gd.placeholder(dtype, shape, name="x")), name="y")
    return graph


def compare(old, new, x, **options):
    assert_same_results(graph_of(old), graph_of(new), {"x": x}, **options)


def same(x):
    return x


def test_nans_are_equal_and_zeros_have_signs(backend):
    compare(lambda x: x + 0.0, same, [np.nan, np.inf, 1], backend=backend)
    compare(same, lambda x: -x, [np.nan], backend=backend)
    with pytest.raises(AssertionError, match=r"'y' is -0.0 at \[0\] in the new graph, but 0.0"):
        compare(lambda x: x + 0.0, same, [-0.0], backend=backend)


@pytest.mark.parametrize(
    ("new", "words"),
    [
        (lambda x: gd.astype(x, gd.float64), r"is float64\[2\] in the new graph, but float32\[2\]"),
        (lambda x: x[None], r"is float32\[1, 2\] in the new graph"),
        (lambda x: x * 1.001, "where the tolerance is 2e-05"),
        (lambda x: x / 0, "is inf at"),
    ],
)
def test_what_even_an_approximation_must_keep(new, words):
    with pytest.raises(AssertionError, match=words):
        compare(same, new, [1, 2], approximate=True)


def test_only_an_approximation_may_round_otherwise():
    compare(same, lambda x: x * 1.000001, [1], approximate=True)
    with pytest.raises(AssertionError, match=r"1\.000001"):
        compare(same, lambda x: x * 1.000001, [1])


def counting(step):
    def function(x):
        v = gd.variable(1.0, name="v")
        with gd.current_scope().with_control_dependencies([step(v)]):
            return gd.identity(x)

    return function


def test_the_variables_are_compared_after_two_runs():
    add_one = counting(lambda v: v.assign_add(1))
    compare(add_one, counting(lambda v: v.assign(v + 1)), [1], outputs=["y"])
    for new, words in [
        (counting(lambda v: v.assign_add(2)), "^the variable 'v' after the run is 3.0"),
        (counting(lambda v: v.assign(2)), "^in a second run, the variable 'v'"),
        (same, "'v' gets a value in the original alone"),
    ]:
        with pytest.raises(AssertionError, match=words):
            compare(add_one, new, [1], outputs=["y"])


def test_a_write_is_an_output_by_default():
    def writing(x):
        gd.variable(0.0).assign(1.0)
        return x

    with pytest.raises(AssertionError, match="the new graph has no 'Assign'"):
        compare(writing, same, [1])
    compare(writing, same, [1], outputs=["y"])


def test_random_draws_are_compared():
    def shared(x):
        return (draw := gd.random.uniform()) - draw

    def separate(x):
        return gd.random.uniform() - gd.random.uniform()

    compare(separate, separate, [1])
    compare(lambda x: separate(x) * gd.variable(2.0), lambda x: separate(x) * 2, [1])
    with pytest.raises(AssertionError, match=r"'y' is 0\.0 in the new graph"):
        compare(separate, shared, [1])


def test_both_graphs_must_fail_or_neither():
    with pytest.raises(AssertionError, match="the new graph runs, but the original fails"):
        compare(gd.check_numerics, same, [np.nan], may_fail=True)
    with pytest.raises(AssertionError, match="the original runs, but the new graph fails"):
        compare(same, lambda x: gd.ensure_shape(x, [2]), [1])
    with pytest.raises(AssertionError, match="both graphs fail"):
        compare(gd.check_numerics, gd.check_numerics, [np.nan])
    compare(gd.check_numerics, gd.check_numerics, [np.nan], may_fail=True)


def test_the_error_shows_a_small_part_that_differs():
    def model(last):
        def function(x):
            gd.identity(gd.cos(x), name="other")
            return last(gd.sin(gd.exp(gd.tanh(x)) * 3))

        return graph_of(function)

    a, b = model(gd.abs), model(gd.positive)
    with pytest.raises(AssertionError, match="the output 'y'") as caught:
        assert_same_results(a, b, {a.output("x"): np.linspace(-2, 2, 50)})
    names = pasted(caught.value)
    assert names["outputs"] == ["y"] and op_count(names["graph"]) == 2
    assert [value.size for value in names["feeds"].values()] == [1]
    with pytest.raises(AssertionError) as again:
        assert_same_results(names["graph"], names["new"], names["feeds"], outputs=names["outputs"])
    assert f"\n# {str(again.value).splitlines()[0]}\n" in str(caught.value)


def test_an_inner_tensor_can_be_fed():
    a, b = graph_of(lambda x: gd.exp(x) * 2), graph_of(lambda x: (e := gd.exp(x)) + e)
    assert_same_results(a, b, {"Exp": [1.0]})
    with pytest.raises(AssertionError, match="has no 'Exp'"):
        assert_same_results(a, graph_of(same), {"Exp": [1.0]})


def test_bad_arguments_are_refused():
    a = graph_of(same)
    for call, words in [
        (lambda: assert_same_results(a, None, {}), "takes a Graph"),
        (lambda: assert_same_results(a, a, [1]), "feeds are a dict"),
        (lambda: assert_same_results(a, a, {"z": 1}), "no op called 'z'"),
        (lambda: assert_same_results(a, a, {"x": "text"}), "cannot be"),
        (lambda: assert_same_results(a, a, {"x": [1]}, outputs=[]), "no outputs"),
        (lambda: assert_same_results(a, a, {"x": [1]}, backend="gpu"), "a backend is"),
        (lambda: assert_same_results(a, a, {}, may_fail=True), "must be fed"),
    ]:
        with pytest.raises(gd.GraphError, match=words):
            call()


@pytest.mark.slow
def test_the_kit_is_imported_on_first_use():
    program = """
import sys, graphdsl as gd
assert "hypothesis" not in sys.modules and not hasattr(gd, "tasting")
sys.modules["hypothesis"] = None
try:
    gd.testing
except ModuleNotFoundError as error:
    print(error)
del sys.modules["hypothesis"]
print(gd.testing.check_pass.__name__)
"""
    output = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stdout
    assert b"needs Hypothesis" in output and b"check_pass" in output
