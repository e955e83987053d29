"""Exact shapes, requirements, and how feeds bind sizes."""

import numpy as np
import pytest
from helpers import assert_same, floats

import graphdsl as gd

b, n, m, s, h = map(gd.dim, "bnmsh")
KERNEL = np.ones((3, 3, 1, 1), np.float32)


@pytest.mark.parametrize(
    ("build", "text"),
    [
        (lambda x: gd.concat([x, floats(b, m)], axis=1), "[b, m + n]"),
        (lambda x: gd.reshape(x, [-1]), "[b*n]"),
        (lambda x: gd.reshape(floats(b, s, 12, 32), [b, s, -1]), "[b, s, 384]"),
        (lambda x: x[:, 1:], "[b, max(n - 1, 0)]"),
        (lambda x: x[:, : n - 1], "[b, max(n - 1, 0)]"),
        (lambda x: x[:, ::2], "[b, (n + 1) // 2]"),
        (lambda x: x[:, 1::2], "[b, n // 2]"),
        (lambda x: x[:, -3:], "[b, min(n, 3)]"),
        (lambda x: x[::-1, None, ..., 0], "[b, 1]"),
        (lambda x: gd.split(x, 2, axis=1)[1], "[b, n // 2]"),
        (lambda x: gd.tile(x, (1, 3)), "[b, 3*n]"),
        (lambda x: gd.pad(x, [(0, 0), (1, 2)]), "[b, n + 3]"),
        (lambda x: gd.top_k(x, 3).values, "[b, 3]"),
        (lambda x: x + floats(b, m), "[b, broadcast(m, n)]"),
        (lambda x: x + floats(4), "[b, 4]"),
        (lambda x: gd.nn.conv(x[:, :, None], KERNEL[0], 2, "SAME"), "[b, (n + 1) // 2, 1]"),
        (lambda x: gd.nn.conv(x[:, :, None], KERNEL[0])[:, ::2], "[b, (n + 1) // 2 - 1, 1]"),
        (lambda x: gd.reshape(floats(65536, 65536), -1), "[4294967296]"),
    ],
)
def test_inferred_shape(graph, build, text):
    assert str(build(floats(b, n)).shape) == text


def test_shape_is_a_tuple_with_more():
    shape = gd.Shape(["b", n + 1, 3])
    assert shape == (b, n + 1, 3)
    assert (shape.rank, shape.is_static, gd.Shape([2]).is_static) == (3, False, True)
    assert shape.evaluate({"n": 3}) == (None, 4, 3)
    assert shape.is_compatible_with([2, None, 3]) and shape.is_compatible_with(None)
    assert not shape.is_compatible_with([2, 0, 3]) and not shape.is_compatible_with([2, 2])
    assert not gd.Shape([n, n]).is_compatible_with([2, 3])


def test_unknown_rank_keeps_what_is_certain_and_is_checked_once_known(graph, backend):
    x = gd.placeholder(gd.float32, None)
    assert (x.rank, x.size, x.shape == (), (x + 1).rank) == (None, None, False, None)
    assert gd.sum(x).shape == () and gd.reshape(x, (2, 3)).shape == (2, 3)
    assert gd.sum(x, axis=9).rank is None and gd.tile(x, [1, 1, 1]).rank is None
    flipped = gd.transpose(x, (1, 0))
    flat = gd.reshape(flipped, [flipped.shape[0] * flipped.shape[1]])
    with pytest.raises(gd.ValidationError, match="must be an integer or bool"):
        ~x
    with pytest.raises(gd.GraphError, match="unknown rank"):
        x.shape[0]
    session = gd.Session(graph, backend)
    assert_same(session.run(flat, {x: [[1, 2], [3, 4]]}), [1, 3, 2, 4])
    with pytest.raises(gd.InvalidArgumentError, match="axis 1 is out of range"):
        session.run(flat, {x: [1, 2]})


def conv(x, stride):
    return gd.nn.conv(x, KERNEL, stride, "SAME")


@pytest.mark.parametrize(
    ("build", "size"),
    [
        (lambda x: conv(x, 2) + x[:, ::2, ::2], lambda k: -(-k // 2)),
        (lambda x: conv(conv(x, 2), 2) + conv(x, 4), lambda k: -(-k // 4)),
        (lambda x: gd.concat([x[:, ::2], x[:, 1::2]], axis=1) + x, lambda k: k),
    ],
)
def test_equal_sizes_spelled_differently_need_no_requirement(graph, backend, build, size):
    x = floats(b, h, h, 1)
    y = build(x)
    assert "requires" not in str(graph)
    for batch, k in [(0, 3), (1, 1), (2, 7), (1, 12)]:
        result = gd.Session(graph, backend).run(y, {x: np.ones((batch, k, k, 1))})
        assert (
            result.shape == y.shape.evaluate({"b": batch, "h": k}) == (batch, size(k), size(k), 1)
        )


def test_one_name_is_one_size(graph):
    assert (floats("b") + floats(gd.dim("b"))).shape == (b,)
    assert "requires" not in str(graph)


@pytest.mark.parametrize(
    ("build", "condition", "good", "bad"),
    [
        (lambda x: gd.split(x, 2)[0], "n % 2 == 0", 4, 3),
        (lambda x: gd.reshape(x, (-1, 2)), "n % 2 == 0", 6, 5),
        (lambda x: gd.top_k(x, 3).values, "n >= 3", 3, 2),
        (lambda x: x[-2], "n >= 2", 2, 1),
        (lambda x: x @ np.ones(3), "n == 3", 3, 1),
        (lambda x: x + np.ones(3), "n == 3 or n == 1", 1, 2),
        (lambda x: gd.reshape(x, (n - 1, -1)), "n >= 2", 2, 0),
    ],
)
def test_requirements_are_shown_and_checked(graph, backend, build, condition, good, bad):
    x = floats(n)
    y = build(x)
    assert f"# requires {condition}" in str(graph)
    session = gd.Session(graph, backend)
    with pytest.raises(gd.InvalidArgumentError) as caught:
        session.run(y, {x: np.ones(bad)})
    assert caught.value.diagnostics[0].op_name == y.op.name
    assert session.run(y, {x: np.ones(good)}).shape == y.shape.evaluate({"n": good})
    assert session.run(-x, {x: np.ones(bad)}).shape == (bad,)  # only ops that run are checked


def has(x, size):
    return x @ np.ones(size)


@pytest.mark.parametrize(
    "build",
    [
        lambda x, y: [has(x, 3), has(x, 4)],
        lambda x, y: [has(x, 3), gd.split(x, 2)[0]],
        lambda x, y: [gd.top_k(x, 1000).values, has(x, 500)],
        lambda x, y: [x + np.ones(3), gd.top_k(x, 4).values],
        lambda x, y: [x @ y, has(x, 3), has(y, 4)],
        lambda x, y: [has(x[::2], 5), has(x, 11)],
        lambda x, y: [has(gd.concat([x, y]), 3), x[5]],
    ],
)
def test_requirements_that_clash_are_one_fault_that_names_every_op(graph, build):
    x, y = floats(n), floats(m)
    bystander = gd.max(floats(s))
    involved = build(x, y)
    with pytest.raises(gd.ValidationError) as caught:
        gd.validate(graph)
    (diagnostic,) = caught.value.diagnostics
    headline = diagnostic.message.splitlines()[0]
    assert diagnostic.op_name == involved[-1].op.name
    assert all(f"{each.op.name} requires" in headline for each in involved[:-1])
    assert bystander.op.name not in headline


def test_requirements_that_leave_a_solution_pass(graph):
    x, y = floats(n), floats(m)
    x + np.ones(3), x + np.ones(4), gd.split(y, 2), gd.split(y, 3), y[100]
    assert str(graph).count("requires") == 5
    gd.validate(graph)


def test_clashing_ops_can_still_run_apart(graph, backend):
    x = floats(n)
    three, four = has(x, 3), has(x, 4)
    session = gd.Session(graph, backend)
    assert (session.run(three, {x: np.ones(3)}), session.run(four, {x: np.ones(4)})) == (3, 4)


@pytest.mark.parametrize(
    ("declared", "fed", "asked", "value"),
    [
        ([n + 1], [4], n, 3),
        ([2 * n], [6], n, 3),
        ([n + m, m], [7, 2], n, 5),
        ([n + m, n - m], [7, 3], n, 5),
        ([n + m], [7], 2 * (m + n), 14),
        ([n * m], [100_003], n * m + 1, 100_004),
        ([n * m, n], [12, 3], m, 4),
        ([n * n], [512 * 512], n, 512),
        ([(n + 1) // 2], [4], (n + 3) // 4, 2),
    ],
)
def test_feeds_bind_sizes_through_expressions(graph, declared, fed, asked, value):
    x = floats(*declared)
    assert gd.Session(graph, "numpy").run(gd.constant(asked), {x: np.ones(fed)}) == value


@pytest.mark.parametrize(
    ("declared", "fed"),
    [([n + 1], [0]), ([2 * n], [7]), ([n, n + 1], [2, 2]), ([n + m, n], [2, 3]), ([n * n], [8])],
)
def test_a_feed_that_no_sizes_explain_is_refused(graph, declared, fed):
    x = floats(*declared)
    with pytest.raises(gd.InvalidArgumentError, match="cannot be"):
        gd.Session(graph, "numpy").run(x, {x: np.ones(fed)})


def test_a_sum_of_sizes_runs_unless_an_op_needs_one_alone(graph, backend):
    x = floats(n + m, name="x")
    session, feeds = gd.Session(graph, backend), {x: np.arange(5)}
    assert_same(session.run(gd.reshape(x, (1, n + m)) * 2, feeds), [[0, 2, 4, 6, 8]])
    message = r"(?s)needs the size n, which the feeds do not determine.*\[m \+ n\] is \[5\]"
    with pytest.raises(gd.InvalidArgumentError, match=message):
        session.run(x[:n], feeds)


def test_a_size_with_no_name_needs_its_placeholder(graph, backend):
    x = floats(None, name="x")
    size, session = gd.constant(x.shape[0]), gd.Session(graph, backend)
    assert session.run(size, {x: [1, 2]}) == session.run(size, {x * 2: [1, 2]}) == 2
    with pytest.raises(gd.InvalidArgumentError, match=r"x: this placeholder.*must be fed"):
        session.run(size)


def test_a_feed_cannot_contradict_a_size_that_the_run_works_out(graph, backend):
    x = gd.placeholder(gd.float32, None)
    for y in (gd.reshape(x, -1), gd.unique_values(x)):
        w = gd.placeholder(gd.float32, y.shape)
        with pytest.raises(gd.InvalidArgumentError):
            gd.Session(graph, backend).run([y, gd.ones(y.shape)], {x: [[1, 2, 3]], w: np.ones(4)})


def test_a_clash_is_found_among_many_requirements(graph):
    x = floats(n)
    [x[i] for i in range(70)], has(x, 100), has(x, 101)
    with pytest.raises(gd.ValidationError, match="n == 101, but MatMul requires n == 100"):
        gd.validate(graph)


def test_a_misspelt_size_gets_a_suggestion(graph):
    x = floats("batch", 4)
    with pytest.raises(gd.InvalidArgumentError, match="did you mean 'batch'"):
        gd.Session(graph).run(gd.reshape(x, ("bacth", 2, 2)), {x: np.ones((3, 4))})


def test_a_size_that_divides_by_zero_is_our_error(graph):
    x, y = floats(n), floats(m)
    z = gd.reshape(x, [2 * m // (m // 4)])
    with pytest.raises(gd.InvalidArgumentError, match="divides by zero"):
        gd.Session(graph).run(z, {x: np.ones(8), y: np.ones(3)})


def test_many_unknown_ranks_that_must_differ(graph):
    x, update = (gd.placeholder(gd.float32, None) for _ in range(2))
    starts = [gd.placeholder(gd.int32, None) for _ in range(4)]
    assert gd.dynamic_update_slice(x, update, starts).dtype is gd.float32
