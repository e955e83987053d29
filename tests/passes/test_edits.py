"""extract, replace, inline and simplify."""

import numpy as np
import pytest
from helpers import assert_same, floats, next_line, results_by_name
from hypothesis import given, settings, strategies as st

import graphdsl as gd
from graphdsl.testing import graphs


def run(graph, fetches, **feeds):
    return gd.Session(graph, "numpy").run(fetches, feeds)


def names(graph):
    return [op.name for op in graph.operations]


@pytest.fixture
def model(graph):
    x = floats("b", 2, name="x")
    h = gd.identity(x @ gd.constant(np.ones((2, 3), np.float32), name="w"), name="h")
    gd.identity(gd.concat([gd.nn.relu(h), x], axis=1), name="y")
    return graph


def test_extract_cuts_at_the_inputs(model):
    part = gd.extract([model.output("h")], [model.output("Relu")])
    assert str(part).splitlines()[1:-1] == [
        "h: float32[b, 3] = Placeholder()",
        "Relu: float32[b, 3] = Relu(h)",
    ]
    assert part.operation("Relu").line == model.operation("Relu").line
    assert names(gd.extract([], [model.output("h")])) == ["x", "w", "MatMul", "h"]


def test_extract_keeps_what_is_known_of_unnamed_sizes(graph):
    x = floats(None, 2, name="x")
    flat = gd.identity(gd.reshape(x, -1), name="flat")
    part = gd.extract([flat], [gd.reshape(flat, (x.shape[0], 2))])
    assert str(part.output("flat").shape) == "[2*x_0]"
    assert run(part, "Reshape_1", flat=np.arange(6)).shape == (3, 2)


def test_extract_at_one_of_several_outputs(graph):
    a, b = gd.split(floats(4, name="x"), 2)
    part = gd.extract([b], [a - b])
    feeds = {"x": [5, 6, 0, 0], "Split/output_1": [1, 2]}
    assert_same(run(part, "Subtract", **feeds), [4, 4])


@pytest.mark.slow
@settings(max_examples=10 * settings().max_examples)
@given(graphs(), st.data())
def test_edits_keep_the_results(case, data):
    expected = results_by_name(case.graph, case)
    simple = gd.simplify(case.graph, case.fetches)
    np.testing.assert_equal(results_by_name(simple, case), expected)
    assert not gd.diff_graphs(simple, gd.simplify(simple, [x.name for x in case.fetches]))
    np.testing.assert_equal(
        results_by_name(gd.extract(list(case.feeds), [*case.graph.operations]), case), expected
    )
    with gd.Graph() as host:
        given_ = {x.name: gd.constant(value) for x, value in case.feeds.items()}
        copies = gd.inline(case.graph, given_, [x.name for x in case.fetches])
    np.testing.assert_equal(run(host, copies), expected)
    old = data.draw(st.sampled_from(list(case.expected)))
    edited = gd.replace(case.graph, {old: gd.identity(old)})
    np.testing.assert_equal(results_by_name(edited, case), expected)


def test_a_new_width_flows_through(model):
    wider = gd.replace(model, {"w": np.full((2, 5), 2.0)})
    assert str(wider.output("y").type) == "float32[b, 7]" and names(wider) == names(model)
    assert_same(run(wider, "y", x=[[1, 2]]), [[6, 6, 6, 6, 6, 1, 2]])
    assert model.output("y").shape[1] == 5


def test_the_old_name_gives_the_replacement_and_dead_ops_go(model):
    edited = gd.replace(model, {model.output("h"): gd.negative(model.output("x"))})
    assert names(edited) == ["x", "Negative", "h", "Relu", "Concat", "y"]
    assert_same(run(edited, "h", x=[[-1, 2]]), [[1, -2]])


def test_a_replacement_may_come_from_what_it_replaces(model):
    h = model.output("h")
    edited = gd.replace(model, {h: h * 10})
    assert [each.tolist() for each in run(edited, ["h", "y"], x=[[1, 2]])] == [
        [[3, 3, 3]],
        [[30, 30, 30, 1, 2]],
    ]


def test_two_tensors_can_be_swapped(graph):
    a, b = floats(name="a"), floats(name="b")
    a - b
    assert run(gd.replace(graph, {a: b, b: a}), "Subtract", a=1, b=5) == 4


@pytest.mark.parametrize("size", ["n", None])
def test_a_replaced_placeholder_hands_on_its_sizes(graph, size):
    x = floats(size, name="x")
    gd.ones(x.shape[0] + 1)
    edited = gd.replace(graph, {x: floats("m", name="z")})
    assert_same(run(edited, "Full", z=[0, 0]), [1, 1, 1])


def test_replace_reports_what_no_longer_fits(graph):
    x = floats(4, name="x")
    line = next_line()
    gd.reshape(x, (2, 2)), x + np.ones(4)
    with pytest.raises(gd.ValidationError) as caught:
        gd.replace(graph, {x: np.ones(5)})
    assert [(d.op_name, d.line) for d in caught.value.diagnostics] == [
        ("Reshape", line),
        ("Add", line),
    ]


def test_replace_refuses_a_cycle_and_another_graphs_tensor(graph):
    a, b = floats(name="a"), floats(name="b")
    with pytest.raises(gd.InvalidArgumentError, match="cycle"):
        gd.replace(graph, {a: -b, b: -a})
    with gd.Graph(), pytest.raises(gd.InvalidArgumentError, match="another graph"):
        gd.replace(graph, {a: floats()})


def test_inline_binds_sizes_and_does_not_capture_them(graph):
    with gd.Graph() as block:
        x = floats("n", "m", name="x")
        with gd.name_scope("flat"):
            gd.identity(gd.reshape(x, (x.shape[1], x.shape[0])), name="y")
    x = floats("m", gd.dim("n") + 1, name="x")
    (first,) = gd.inline(block, {"x": x}, outputs=["flat/y"])
    (second,) = gd.inline(block, {"x": first})
    assert [(y.name, str(y.shape)) for y in (first, second)] == [
        ("flat/y:0", "[n + 1, m]"),
        ("flat_1/y:0", "[m, n + 1]"),
    ]
    assert first.op.line == block.operation("flat/y").line


def test_inline_requires_that_the_inputs_fit(graph):
    with gd.Graph() as block:
        n = gd.dim("n")
        gd.sum(floats(2 * n, name="pairs")) + gd.ones(n)
    (y,) = gd.inline(block, {"pairs": floats("k", name="x")})
    assert_same(run(graph, y, x=[1, 2, 3, 4]), [11, 11])
    with pytest.raises(gd.InvalidArgumentError, match="must have shape"):
        run(graph, y, x=[1, 2, 3])
    for wrong in (floats(3), floats(2, 2), gd.placeholder(gd.int8, (2,))):
        with pytest.raises(gd.ValidationError, match=r"pairs: it is float32\[2\*n\], so it cannot"):
            gd.inline(block, {"pairs": wrong})
    with pytest.raises(gd.InvalidArgumentError, match="must give a tensor for pairs"):
        gd.inline(block, {})


def test_inline_refuses_a_size_that_nothing_binds(graph):
    with gd.Graph() as block:
        floats(2, name="x") + gd.ones(("n", 1))
    with pytest.raises(gd.ValidationError, match="uses the size n"):
        gd.inline(block, {"x": floats("n")})


def test_inline_runs_eagerly(model):
    with gd.Eager():
        assert_same(gd.inline(model, {"x": [[1, 2]]})[0].as_tensor(), [[3, 3, 3, 1, 2]])


def test_simplify(graph):
    x = floats("n", name="x")
    gd.tanh(x)
    scale = gd.sqrt(gd.constant(4.0)) + 1
    y = gd.identity(gd.exp(x * scale) + gd.exp(x * 3), name="y")
    assert str(gd.simplify(graph, [y])).splitlines()[1:-1] == [
        "x: float32[n] = Placeholder()",
        "Add: float32[] = Const(value=3.0)",
        "Multiply: float32[n] = Multiply(x, Add)",
        "Exp: float32[n] = Exp(Multiply)",
        "Add_1: float32[n] = Add(Exp, Exp)",
        "y: float32[n] = Identity(Add_1)",
    ]


def test_simplify_keeps_the_names_of_equal_outputs_and_tells_zeros_apart(graph):
    x = floats(name="x")
    outputs = [x / 0.0, x / -0.0, x / 0.0, gd.constant(1) + 1, gd.constant(2)]
    assert run(gd.simplify(graph, outputs), [y.name for y in outputs], x=1) == [
        np.inf,
        -np.inf,
        np.inf,
        2,
        2,
    ]


def test_simplify_drops_no_effect_and_no_failure(graph):
    calls = []

    def note():
        calls.append(1)
        return 1.0

    first, second, unread = (gd.py_func(note, [], gd.float32, ()) for _ in range(3))
    with graph.scope.with_control_dependencies([second]):
        y = first + (gd.constant(1.0) + 1)
    checked = gd.check_numerics(gd.constant(np.nan))
    simple = gd.simplify(graph, [y, checked])
    assert not calls and unread.op.name in simple
    assert run(simple, y.name) == 3 and len(calls) == 2
    with pytest.raises(gd.InvalidArgumentError, match="NaN"):
        run(simple, checked.name)


def test_simplify_does_not_make_large_constants(graph):
    y = gd.ones((2000, 2000))
    assert gd.simplify(graph, [y]).operation(y.op.name).type == "Full"


def test_extract_brings_the_placeholder_that_gives_a_size(graph):
    y = gd.sum(gd.ones(floats("n", name="x").shape))
    assert run(gd.extract([], [y]), y.name, x=[0, 0, 0]) == 3


@pytest.mark.slow
def test_simplify_does_not_depend_on_what_else_the_process_has_built(graph):
    x = floats("n", 4)
    first = gd.sum(x, axis=0)
    with gd.Graph():
        for i in range(11_000):
            gd.constant(i + 0.5)
    simple = gd.simplify(graph, [first * gd.sum(x, axis=0)])
    assert [op.type for op in simple.operations] == ["Placeholder", "Sum", "Multiply"]
