"""Shapes as tensors, tensors as sizes, and names for the sizes that data decides."""

import copy
import pickle
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_same, floats, next_line

import graphdsl as gd

X = np.arange(12, dtype=np.float32).reshape(3, 4)

USES = {
    "reshape": (lambda x, k: gd.reshape(x, [k, -1]), lambda k: X.reshape(k, -1)),
    "whole shape": (lambda x, k: gd.reshape(x, gd.stack([-1, k])), lambda k: X.reshape(-1, k)),
    "stop": (lambda x, k: x[:, :k], lambda k: X[:, :k]),
    "start": (lambda x, k: x[..., k - 1 :], lambda k: X[..., k - 1 :]),
    "with an index": (lambda x, k: x[[0, 2], :k], lambda k: X[[0, 2], :k]),
    "arange": (lambda x, k: gd.arange(1, k), lambda k: np.arange(1, k)),
    "zeros": (lambda x, k: gd.zeros([k, 2]), lambda k: np.zeros([k, 2])),
    "full": (lambda x, k: gd.full(k[None], 7), lambda k: np.full(k, 7)),
    "broadcast_to": (lambda x, k: gd.broadcast_to(1, k), lambda k: np.ones(k)),
    "tile": (lambda x, k: gd.tile(x, [1, k]), lambda k: np.tile(X, [1, k])),
    "pad": (lambda x, k: gd.pad(x, [(k, 0), (0, 1)]), lambda k: np.pad(X, [(k, 0), (0, 1)])),
    "pad by a matrix": (lambda x, k: gd.pad(x, gd.full([2, 2], k)), lambda k: np.pad(X, k)),
    "top_k": (lambda x, k: gd.top_k(x, k).values, lambda k: X[:, ::-1][:, :k]),
    "split": (lambda x, k: gd.split(x, [k], 1)[0], lambda k: X[:, :k]),
    "dynamic_slice": (lambda x, k: gd.dynamic_slice(x, [0, 1], [k, k]), lambda k: X[:k, 1 : k + 1]),
    "eye": (lambda x, k: gd.eye(k), np.eye),
    "linspace": (lambda x, k: gd.linspace(0.0, 1.0, k), lambda k: np.linspace(0, 1, k)),
    "one_hot": (lambda x, k: gd.nn.one_hot([1, 0], k), lambda k: np.eye(k)[[1, 0]]),
    "segment_sum": (
        lambda x, k: gd.segment_sum(x, [0, 0, 0], k),
        lambda k: np.pad(X.sum(0)[None], [(0, k - 1), (0, 0)]),
    ),
    "uniform": (lambda x, k: gd.random.uniform([k, 2]) * 0, lambda k: np.zeros([k, 2])),
    "normal": (lambda x, k: gd.random.normal(k[None]) * 0, np.zeros),
    "integers": (lambda x, k: gd.random.integers([k], 0, 1), np.zeros),
    "scan": (lambda x, k: gd.scan(lambda c, _: (c + 1, c), 0, length=k)[1], np.arange),
}


@pytest.mark.parametrize(("use", "expected"), USES.values(), ids=USES)
def test_a_tensor_that_follows_from_shapes_is_an_exact_size(graph, modules, use, expected):
    x = floats("n", "m")
    y = use(x, gd.shape(x)[0])
    assert y.shape.evaluate({"n": 3, "m": 4}) == expected(3).shape
    assert_same(gd.Session(graph).run(y, {x: X}), expected(3))
    assert len(modules) == 1 and "ShapeOf" not in modules[0].text.replace("ShapeOf_", "")


@pytest.mark.parametrize(("use", "expected"), USES.values(), ids=USES)
def test_any_other_integer_tensor_is_a_size_that_the_run_decides(graph, use, expected):
    x, k = floats("n", "m"), gd.placeholder(gd.int32, ())
    y, session = use(x, k), gd.Session(graph, "numpy")
    for value in (2, 3):
        assert_same(session.run(y, {x: X, k: value}), expected(value))


@pytest.mark.parametrize("name", [name for name in USES if name not in gd.random.__all__])
def test_in_eager_mode_too(name):
    use, expected = USES[name]
    with gd.Eager():
        x = gd.constant(X)
        assert_same(use(x, gd.shape(x)[0]).as_tensor(), expected(3))


@pytest.mark.parametrize("step", [1, 2, -1, -2])
def test_bounds_that_data_decides_count_as_in_python(graph, step):
    x, start, stop = floats("n"), gd.placeholder(gd.int8, ()), gd.placeholder(gd.int64, ())
    y, session = x[start:stop:step], gd.Session(graph, "numpy")
    for size in (0, 1, 3):
        for a in (-128, -4, -3, -1, 0, 1, 3, 127):
            for b in (-(2**63), -4, -1, 0, 2, 2**63 - 1):
                found = session.run(y, {x: np.arange(size), start: a, stop: b})
                assert_same(found, np.arange(size)[a:b:step])


def test_a_shape_that_data_decides_may_have_a_rest(graph, backend):
    x, shape = floats("n", "m"), gd.placeholder(gd.int64, [2])
    y, session = gd.reshape(x, shape), gd.Session(graph, backend)
    for sizes in ([2, 6], [-1, 2], [12, -1]):
        assert_same(session.run(y, {x: X, shape: sizes}), X.reshape(sizes))
    for sizes in ([-1, -1], [5, -1], [-2, -6], [0, -1]):
        with pytest.raises(gd.InvalidArgumentError):
            session.run(y, {x: X, shape: sizes})
    with pytest.raises(gd.InvalidArgumentError, match="cannot be negative"):
        session.run(y, {x: [[1]], shape: [-1, -1]})


def test_a_chain_gives_exact_sizes(graph):
    x = floats("batch", "seq", 12)
    s = gd.shape(x, dtype=gd.int64)
    heads = gd.concat([gd.take(s, [0, 1]), gd.reshape(s[-1] // 4, [1]), gd.constant([4], gd.int64)])
    assert str(gd.reshape(x, heads).shape) == "[batch, seq, 3, 4]"
    assert str(gd.zeros(gd.where(s == -1, 1, gd.flip(s))).shape) == "[12, seq, batch]"
    assert gd.as_size(gd.astype(gd.prod(s[:2]), gd.int32) + 1) == x.shape[0] * x.shape[1] + 1
    assert (gd.as_size(gd.constant(3) * 2), gd.as_size(4)) == (6, 4)
    assert str(gd.arange(gd.constant(x.shape[1])).shape) == "[seq]"


def test_a_quotient_of_sizes_is_zero_where_the_divisor_is(graph):
    x = floats("n", "m")
    s = gd.shape(x)
    sizes = [gd.prod(s) // s[0], s[1] // s[0], s[1] % s[0]]
    session = gd.Session(graph, "numpy")
    for shape, wanted in {(0, 5): (0, 0, 0), (2, 5): (5, 2, 1)}.items():
        tensors, y = session.run([sizes, gd.zeros(sizes)], {x: np.ones(shape)})
        assert y.shape == tuple(tensors) == wanted


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda x, k: gd.zeros(x), r"x, float32\[n\], cannot give sizes: a size is an integer"),
        (lambda x, k: gd.reshape(x, gd.astype(x, gd.int32)), "the number of sizes must be known"),
        (lambda x, k: gd.as_size(gd.shape(x)), "cannot be one size"),
        (lambda x, k: gd.as_size(gd.sum(x)), "a size is an integer"),
        (lambda x, k: gd.as_size(gd.constant(-2)), "is -2, and no size is negative"),
        (lambda x, k: gd.top_k(x, gd.shape(x)), r"k, given ShapeOf: int32\[1\]"),
        (lambda x, k: x[: gd.sum(x)], "a size is an integer"),
        (lambda x, k: x[: k[None]], "a bound is a scalar"),
        (lambda x, k: x[::k], "a step must be an integer"),
        (lambda x, k: gd.sum(x, axis=k), "not known while building"),
        (lambda x, k: gd.zeros(gd.zeros([2000], dtype=gd.int32)), "over 1024 elements"),
    ],
)
def test_a_tensor_that_cannot_be_a_size(graph, build, cause):
    with pytest.raises(gd.ValidationError, match=cause) as caught:
        build(floats("n", name="x"), gd.placeholder(gd.int32, ()))
    assert caught.value.diagnostics[0].file == __file__


def test_data_that_make_a_size_negative(graph, backend):
    k = gd.placeholder(gd.int32, ())
    line = next_line()
    y = gd.zeros([k])
    with pytest.raises(gd.InvalidArgumentError, match=f":{line}: .* the data make it -3"):
        gd.Session(graph, backend).run(y, {k: -3})


def flattened():
    with gd.Graph() as graph:
        x, z = floats("n", 4, name="x"), floats("k", name="z")
        s = gd.identity(gd.shape(x), "s")
        gd.identity(gd.reshape(z, gd.flip(s)), "y")
        gd.identity(s * 2, "twice")
    return graph


@pytest.mark.parametrize(
    "copied",
    [
        lambda graph: graph,
        lambda graph: gd.loads(gd.dumps(graph)),
        copy.deepcopy,
        lambda graph: pickle.loads(pickle.dumps(graph)),
        lambda graph: gd.extract([], [graph.output("y"), graph.output("twice")]),
    ],
)
def test_a_feed_at_a_folded_tensor_is_checked(copied, backend):
    graph = copied(flattened())
    session, feeds = gd.Session(graph, backend), {"x": X, "z": X.ravel()}
    assert_same(session.run("y", feeds | {"s": [3, 4]}), X.reshape(4, 3))
    with pytest.raises(gd.InvalidArgumentError, match=r"is \[2, 6\], but its own value, \[3, 4\]"):
        session.run("y", feeds | {"s": [2, 6]})
    with pytest.raises(gd.InvalidArgumentError, match=r"its own value, \[n, 4\]"):
        session.run("y", {"z": X.ravel(), "s": [3, 4]})
    assert_same(session.run("twice", {"s": [2, 6]}), [4, 12])
    with pytest.raises(gd.InvalidArgumentError, match="s: it cannot be fed"):
        gd.to_stablehlo(list(map(graph.output, ["x", "z", "s"])), [graph.output("y")])


def test_edits_work_out_folded_sizes_again():
    graph, z = flattened(), {"z": X.ravel()}
    for replacements, shape in [({"s": [2, 6]}, (6, 2)), ({"x": np.ones((12, 1))}, (1, 12))]:
        edited = gd.replace(graph, replacements)
        assert edited.output("y").shape == shape
        assert_same(gd.Session(edited, "numpy").run("y", z), X.reshape(shape))
    cut = gd.extract([graph.output("s")], [graph.output("y")])
    assert_same(gd.Session(cut, "numpy").run("y", z | {"s": [2, 6]}), X.reshape(6, 2))
    with gd.Graph():
        (y,) = gd.inline(graph, {"x": floats(3, 4), "z": floats(12)}, ["y"])
    assert y.shape == (4, 3)
    with pytest.raises(gd.ValidationError, match=r"from int32\[2\], and cannot from int32\[3\]"):
        gd.replace(graph, {"s": [1, 2, 6]})
    assert "ShapeOf" not in str(gd.simplify(graph, ["y"]))


def test_a_value_that_python_has_read_is_built_in(graph):
    x, two = floats("n"), gd.constant(2)
    y = gd.zeros(gd.as_size(two + 1))
    inside = gd.cond(True, lambda: gd.tile(x, gd.constant(3)[None] * two), lambda: x)
    session = gd.Session(graph, "numpy")
    assert session.run(y, {two: 2}).shape == (3,) and session.run(inside, {x: [1]}).shape == (6,)
    with pytest.raises(gd.InvalidArgumentError, match="is 5, but its own value, 2,"):
        session.run(y, {two: 5})
    with pytest.raises(gd.InvalidArgumentError, match="built into other ops"):
        gd.replace(graph, {two: 5})


def test_a_size_that_data_decides_has_bounds(graph):
    x = floats("n", 3)
    n, kept, distinct = x.shape[0], x[x[:, 0] > 0], gd.unique_values(x)
    assert (kept.shape[0] <= n, distinct.shape[0] <= 3 * n) == (True, True)
    assert kept[:n].shape == kept.shape and x[: kept.shape[0]].shape == kept.shape
    assert (x[: gd.placeholder(gd.int32, ())].shape[0] <= n) is True
    with pytest.raises(gd.InvalidArgumentError, match=r"n >= \?BooleanMask.1"):
        gd.Session(graph, "numpy").run(kept + 1, {x: np.ones((1, 3)), kept: np.ones((2, 3))})


def named():
    with gd.Graph() as graph:
        x = floats("n", name="x")
        masked = x[x > 0]
        kept = gd.ensure_shape(masked, [gd.dim("kept", max=3)])
        gd.identity(kept + masked + gd.arange(gd.dim("kept"), dtype=gd.float32), "y")
        gd.identity(gd.ones(["kept"]), "ones")
    return graph


@pytest.mark.parametrize(
    "copied",
    [
        lambda graph: graph,
        lambda graph: gd.loads(gd.dumps(graph)),
        copy.deepcopy,
        lambda graph: gd.simplify(graph, ["y", "ones"]),
    ],
)
def test_a_size_that_data_decides_can_be_named(copied, backend):
    graph = copied(named())
    y, session = graph.output("y"), gd.Session(graph, backend)
    assert y.shape == (gd.dim("kept"),) and (y.shape[0] <= graph.output("x").shape[0]) is True
    assert_same(session.run(y, {"x": [1, -1, 3]}), [2, 7])
    assert session.run("ones", {"x": [-1, -1]}).shape == (0,)
    with pytest.raises(gd.InvalidArgumentError, match="kept is 4, but its bounds say kept <= 3"):
        session.run(y, {"x": [1, 2, 3, 4]})


def test_a_name_is_given_afresh_in_each_copy_and_call(backend):
    @gd.function
    def count(x):
        return gd.sum(gd.ones(gd.ensure_shape(x[x > 0], ["inner"]).shape))

    with gd.Graph() as graph:
        x = floats("n")
        (a,), (b,) = (gd.inline(named(), {"x": each}, ["y"]) for each in (x, -x))
        counts = [count(x), count(-x), gd.sum(gd.ones([gd.as_size(gd.argmax(x), "inner")]))]
        again = counts[2] + count(x * 2)
    assert (str(a.shape), str(b.shape)) == ("[kept]", "[kept_1]")
    found = gd.Session(graph, backend).run([a, b, *counts, again], {x: [1, -1, -2, -1, 3]})
    assert [each.tolist() for each in found] == [[2, 7], [2, 5, 4], 2, 3, 4, 6]


def test_a_name_that_the_graph_has_is_a_requirement(graph):
    x, y = floats("n"), floats("m")
    kept = gd.ensure_shape(x[x > 0], ["m"])
    with pytest.raises(gd.InvalidArgumentError, match=r"x must have shape \[2\]"):
        gd.Session(graph, "numpy").run(kept, {x: [1, -1], y: [0, 0]})


def test_gradients_pass_through_named_and_measured_sizes(graph, backend):
    x, k = floats("n"), gd.placeholder(gd.int32, ())
    kept = gd.ensure_shape(x[x > 0], ["kept"])
    y = gd.sum(gd.reshape(kept, gd.shape(kept))[:k] ** 2)
    (slope,) = gd.gradients(y, [x])
    assert_same(gd.Session(graph, backend).run(slope, {x: [1, -1, 3, 4], k: -1}), [2, 0, 6, 0])


def test_the_frozen_sample_of_version_2():
    for name in ("v2.gdsl", "v2.safetensors"):
        graph = gd.load(Path(__file__).parent.parent / "samples" / name)
        assert str(gd.requirements([graph.output("rows")])) == "[n >= 2, n <= 8, n % 2 == 0]"
        found = gd.Session(graph, "numpy").run(["rows", "kept", "grown", "long"], {"x": [1, -2]})
        assert [each.tolist() for each in found] == [[[1, -2]], [1], [1, -2, 1, -2], [1] * 4]


def test_an_edit_refuses_to_leave_a_built_in_size_behind():
    def in_a_gradient(x, k):
        return gd.gradients(gd.sum(x[k:]), [x])

    def in_a_region(x, k):
        return gd.cond(True, lambda: gd.ones(gd.shape(x) * k), lambda: x)

    for build in (in_a_gradient, in_a_region, lambda x, k: gd.as_size(gd.shape(x)[0] + k)):
        with gd.Graph() as graph:
            x, k = gd.constant(X[0]), gd.constant(1)
            build(x, k)
        assert len(gd.replace(graph, {x: X[1]})) == len(graph)
        for change in [{k: 2}] if build is in_a_gradient else [{k: 2}, {x: X.ravel()}]:
            with pytest.raises(gd.GraphError, match="built into other ops"):
                gd.replace(graph, change)


@pytest.mark.parametrize("step", [1, -1])
def test_a_bound_that_data_decides_follows_an_edit(graph, step):
    x, i = gd.constant(np.arange(5)), gd.placeholder(gd.int32, (), "i")
    parts = [x[:i:step].name, x[i::step].name]
    session, longer = gd.Session(gd.replace(graph, {x: np.arange(8)}), "numpy"), list(range(8))
    for at in (7, -2):
        found = session.run(parts, {"i": at})
        assert [each.tolist() for each in found] == [longer[:at:step], longer[at::step]]


def test_a_size_agrees_with_the_floats_that_the_device_computed(graph):
    k = gd.astype(gd.sum(gd.constant(np.full(1000, 0.1, np.float32))), gd.int32)
    numbers, count = gd.Session(graph).run([gd.arange(k), k])
    assert len(numbers) == count


def test_the_control_inputs_of_a_size_still_run(graph, backend):
    v = gd.variable(0)
    with graph.scope.with_control_dependencies([v.assign_add(1)]):
        k = gd.constant(3)
    uses = [gd.arange(k + 1), gd.zeros(gd.as_size(k)), gd.function(lambda: gd.ones(k))()]
    session = gd.Session(graph, backend)
    assert [len(session.run(y)) for y in uses] == [4, 3, 3] and session.run(v) == 3


def test_partly_known_bools(graph):
    s = gd.shape(floats(3, "n"))
    assert gd.zeros(gd.where(gd.maximum(s > 2, s > 2), s, 1)).rank == 2


def test_a_name_for_an_exact_size(graph):
    x = floats("n")
    assert gd.as_size(gd.shape(x)[0] + 1, "more") == gd.zeros(["more"]).shape[0] == x.shape[0] + 1
    with pytest.raises(gd.ValidationError, match="d is 9, but its bounds say d <= 2"):
        gd.as_size(gd.constant(9), gd.dim("d", max=2))
    y = gd.zeros(gd.as_size(gd.shape(x)[0], gd.dim("few", max=2)))
    with pytest.raises(gd.InvalidArgumentError, match="few <= 2"):
        gd.Session(graph, "numpy").run(y, {x: [1, 2, 3]})


def test_a_name_in_one_branch_is_not_the_same_name_outside(graph):
    x = floats("n")
    y = gd.cond(True, lambda: gd.ensure_shape(x[x > 0], ["k"]), lambda: gd.zeros(["k"]))
    assert_same(gd.Session(graph, "numpy").run(y, {x: [1, -1], floats("k"): [0, 0, 0]}), [1])


def test_a_size_cannot_take_a_name_that_the_graph_has(graph):
    floats("n")
    with pytest.raises(gd.ValidationError, match="has a size called n already"):
        gd.as_size(gd.placeholder(gd.int32, ()), "n")


def test_a_simplified_graph_still_checks_a_feed_that_became_a_size(graph):
    c = gd.constant(3)
    names = [c.name, gd.tile(floats(1, name="x"), [c + 1]).name]
    with pytest.raises(gd.InvalidArgumentError, match="is 4, but its own value, 3"):
        gd.Session(gd.simplify(graph, names), "numpy").run(names, {c.name: 4, "x": [1]})


def test_a_size_becomes_exact_once_an_edit_makes_it_constant(graph):
    x, k = floats("n", name="x"), gd.placeholder(gd.int32, ())
    y = gd.pad(x[:k], [(k, 0)])
    edited = gd.replace(graph, {k: 2})
    assert str(edited.output(y.name).shape) == "[min(n, 2) + 2]"
    function = gd.to_jax([edited.output("x")], [edited.output(y.name)])
    assert_same(np.asarray(function([1, 2, 3])[0]), [0, 0, 1, 2])


def test_a_shape_counts_on_the_requirements_before_it(graph, backend):
    x, other = floats("n"), floats("m")
    _, last = gd.while_loop(lambda i, _: i < 1, lambda i, _: (i + 1, other), (0, x))
    y = gd.ones(gd.shape(last))
    session = gd.Session(graph, backend)
    assert_same(session.run(y, {x: [1, 2], other: [3, 4]}), [1, 1])
    with pytest.raises(gd.InvalidArgumentError, match=r"requires (m == n|n == m)"):
        session.run(y, {x: [1], other: [3, 4]})
    assert [need.holds({"n": 1, "m": 2}) for need in gd.requirements([y])] == [False]


def test_and_so_does_an_export(graph):
    from graphdsl.runtime.xla.link import run_refined

    x, other = floats("n"), floats("m")
    text = gd.to_stablehlo([x, other], [gd.ones(gd.shape(x * (x @ other)))], status=True)
    statuses = [run_refined(text, [np.ones(2, "f4"), np.ones(m, "f4")])[1] for m in (2, 3)]
    assert list(map(bool, statuses)) == [False, True]


def test_literals_can_be_rolled_by_a_size(graph):
    x = floats("m")
    y = gd.roll(gd.constant([1.0, 2.0]), x.shape[0])
    assert_same(gd.Session(graph, "numpy").run(y, {x: [0]}), [2, 1])


def test_a_size_that_is_divided_by_zero_or_one(graph):
    x = floats("n")
    y = gd.ones([gd.shape(x)[0] // gd.minimum(gd.shape(x)[0], 1)])
    assert [len(gd.Session(graph, "numpy").run(y, {x: np.ones(n)})) for n in (0, 3)] == [0, 3]
