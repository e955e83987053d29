"""Branches of different sizes, and loops whose state changes its size."""

import numpy as np
import pytest
from helpers import assert_same, floats

import graphdsl as gd

n, m = gd.dim("n"), gd.dim("m")


def test_branches_of_different_sizes(graph, backend):
    x, y, pred = floats(n), floats(m), gd.placeholder(gd.bool, ())
    a, b, c = gd.cond(pred, lambda: (x, -x, x[x > 1]), lambda: (y, -y, gd.ones(2)))
    assert a.shape == b.shape == (a + b).shape and str(a.shape) == "[?Cond.0]"
    assert (a.shape[0] <= gd.max_size(n, m), c.shape[0] <= n + 2) == (True, True)
    slopes = gd.gradients(gd.sum(a * a), [x, y])
    session, feeds = gd.Session(graph, backend), {x: [1, 2], y: [3, 4, 5]}
    for taken, wanted in {
        True: [[1, 2], [2], [2, 4], [0, 0, 0]],
        False: [[3, 4, 5], [1, 1], [0, 0], [6, 8, 10]],
    }.items():
        found = session.run([a, c, *slopes], feeds | {pred: taken})
        assert [each.tolist() for each in found] == wanted


def test_a_branch_that_requires_the_others_size_has_that_size(graph):
    x, y = floats(n), floats(m)
    assert gd.cond(True, lambda: x * (x @ y), lambda: y).shape == (m,)
    assert gd.cond(True, lambda: x, lambda: x * (x @ gd.ones(3))).shape == (n,)
    assert gd.while_loop(lambda z: False, lambda z: z * (z @ gd.ones(3)), (x,))[0].shape == (n,)


def test_a_size_that_only_the_other_branch_can_compute(graph, backend):
    x, y = floats(n), floats(m)
    z = gd.cond(m >= 1, lambda: gd.reshape(x, [-1, m])[:, 0], lambda: x)
    assert_same(gd.Session(graph, backend).run(z + 1, {x: [1, 2], y: []}), [2, 3])


def counting(start, count, **bound):
    def append(x):
        return gd.concat([x, gd.astype(gd.shape(x), gd.float32)])

    return gd.while_loop(lambda x: gd.shape(x)[0] < count, append, (start,), **bound)[0]


@pytest.mark.parametrize("bound", [{}, {"max_size": 5}], ids=["unbounded", "bounded"])
@pytest.mark.parametrize("size", [0, 1, "n"])
def test_a_state_that_grows(graph, backend, size, bound):
    x, count = floats(size), gd.placeholder(gd.int32, ())
    y, start = counting(x, count, **bound), np.zeros(2 if size == "n" else size)
    assert (y.shape[0] >= x.shape[0]) is True and ((y.shape[0] <= 5) is True) == bool(bound)
    assert "region While/body\n" in str(graph) and not gd.diff_graphs(graph, gd.loads(str(graph)))
    session = gd.Session(graph, backend)
    for length in (0, 3, 5):
        wanted = np.concat([start, np.arange(len(start), length)])
        assert_same(session.run(y * 2, {x: start, count: length}), wanted * 2)
    if bound:
        with pytest.raises(gd.InvalidArgumentError, match="size of 6, and max_size is 5"):
            session.run(y, {x: start, count: 6})


def test_in_eager_mode():
    with gd.Eager():
        assert_same(counting(gd.zeros(0), 3).as_tensor(), [0, 1, 2])
        with pytest.raises(gd.ValidationError, match="size of 3, and max_size is 2"):
            counting(gd.zeros(0), 3, max_size=2)


@pytest.mark.parametrize(
    ("change", "most"),
    [
        (lambda x: x[::2], n),
        (lambda x: x[x > 0], n),
        (lambda x: gd.concat([x, x])[:64], gd.max_size(n, 64)),
        (lambda x: gd.ensure_shape(gd.pad(x, 1), [gd.dim("t", max=9)]), gd.max_size(n, 9)),
    ],
)
def test_the_body_may_bound_the_size(graph, change, most):
    (y,) = gd.while_loop(lambda x: gd.sum(x) > 0, change, (floats(n),))
    assert (y.shape[0] <= most) is True


def test_one_change_may_bring_another(graph, backend):
    def step(i, a, b):
        return i + 1, gd.concat([a, a]), a

    _, a, b = gd.while_loop(lambda i, a, b: i < 3, step, (0, gd.ones(1), gd.ones(1)))
    assert [len(each) for each in gd.Session(graph, backend).run([a, b])] == [8, 4]


def test_a_state_that_only_broadcasts_keeps_its_size_and_is_traced_once(graph, backend):
    x, y, calls = floats(n), floats(m), []
    _, z = gd.while_loop(lambda i, z: i < 2, lambda i, z: calls.append(z) or (i + 1, z + y), (0, x))
    assert z.shape == (n,) and len(calls) == 1
    with pytest.raises(gd.InvalidArgumentError, match="a loop's state keeps its type"):
        gd.Session(graph, backend).run(z, {x: [1], y: [1, 2]})


def test_a_scan_whose_carry_grows(graph, backend):
    xs = floats(n)
    seen, means = gd.scan(
        lambda seen, x: (grown := gd.concat([seen, x[None]]), gd.mean(grown)), gd.zeros(0), xs
    )
    session = gd.Session(graph, backend)
    found = session.run([seen, means], {xs: [2, 4, 9]})
    assert [each.tolist() for each in found] == [[2, 4, 9], [2, 3, 5]]
    assert session.run(seen, {xs: []}).shape == (0,)
    with pytest.raises(gd.UnimplementedError, match="carry changes its size has no gradient"):
        gd.gradients(means, [xs])


def test_edits_keep_a_size_free_to_change(graph):
    x = floats(n, name="x")
    y = counting(x, 4)
    edited = gd.replace(graph, {x: [7.0]})
    assert_same(gd.Session(edited, "numpy").run(y.name), [7, 1, 2, 3])


def test_sizes_that_differ_only_by_name_are_exported(graph):
    x, y, pred = floats(n), floats(m), gd.placeholder(gd.bool, ())
    chosen = gd.cond(pred, lambda: x, lambda: y)
    _, last = gd.while_loop(lambda i, z: i < 2, lambda i, z: (i + 1, y * gd.sum(z)), (0, chosen))
    function = gd.to_jax([x, y, pred], [last])
    assert_same(np.asarray(function([1, 2], [1, 1], True)[0]), [6, 6])
    for dims in ({"n": 2, "m": 3}, None):
        with pytest.raises(gd.UnimplementedError, match=r"Cond: .* only the run decides"):
            gd.to_stablehlo([x, y, pred], [last], dims)


def test_a_carry_that_likely_keeps_its_size_is_required_to(graph):
    window, xs = floats(n), floats(m)
    last, sums = gd.scan(lambda c, x: (gd.concat([c[1:], x[None]]), gd.sum(c)), window, xs)
    assert last.shape == (n,) and str(gd.requirements([last])) == "[n >= 1]"
    (slope,) = gd.gradients(sums, [xs])
    assert_same(gd.Session(graph, "numpy").run(slope, {window: [0, 0], xs: [1, 2, 3]}), [2, 1, 0])
    (free,) = gd.while_loop(lambda y: gd.sum(y) < 1, lambda y: xs, (window,), max_size=9)
    assert_same(gd.Session(graph, "numpy").run(free, {window: [0], xs: [1, 2]}), [1, 2])


def test_a_body_that_fits_only_a_state_that_has_grown(graph, backend):
    def step(i, y):
        return i + 1, gd.concat([y, gd.cond(i > 0, lambda: y[-1] + 2, lambda: 0.0)[None]])

    _, y = gd.while_loop(lambda i, y: i < 3, step, (0, gd.zeros(0)))
    assert_same(gd.Session(graph, backend).run(y), [0, 2, 4])
