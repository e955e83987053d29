import gc

import numpy as np
import pytest
from helpers import assert_same, floats, next_line

import graphdsl as gd
from graphdsl.debug import first_non_finite
from graphdsl.variables import Cell


def test_the_first_maker_and_its_line(graph, backend):
    x = floats("n")
    line = next_line()
    logs = gd.log(x + 1)
    y = gd.sum(gd.sqrt(logs) * 0)
    session = gd.Session(graph, backend)
    assert first_non_finite(session, y, {x: [0, 1]}) is None
    found = first_non_finite(session, y, {x: [-1, 1]})
    assert found is logs.op and (found.file, found.line) == (__file__, line)
    assert first_non_finite(session, y, {x: [-1, 1]}, infinities=False).type == "Sqrt"
    assert first_non_finite(session, y, {x: [np.nan]}) is x.op
    assert first_non_finite(session, y, {logs: [np.inf]}) is logs.op


def test_in_a_gradient_with_no_variable_changed(graph, backend):
    w, steps = gd.variable(np.float32([0, 4]), name="w"), gd.variable(0)
    counted = steps.assign_add(1)
    line = next_line()
    loss = gd.sum(gd.sqrt(w))
    step, session = [counted, gd.optimizers.Adam().minimize(loss)], gd.Session(graph, backend)
    assert first_non_finite(session, loss) is None
    found = first_non_finite(session, step)
    assert found.name.startswith("gradients/Sqrt/") and found.line == line
    assert_same(session.run(w), [0, 4])
    assert session.run(steps) == 0
    session.run(step)
    assert first_non_finite(session, step) is w.op


def test_inside_a_loop_and_a_branch(graph, backend):
    def turn(i, x):
        return i + 1, gd.cond(i % 2 == 0, lambda: gd.square(x), lambda: x + 1)

    turns = gd.placeholder(gd.int32, ())
    _, y = gd.while_loop(lambda i, x: i < turns, turn, (0, 2.0))
    session = gd.Session(graph, backend)
    assert first_non_finite(session, y, {turns: 6}) is None
    assert first_non_finite(session, y, {turns: 10**9}).name == "While/body/Cond/if_true/Square"


def test_a_masks_infinity_counts_only_where_it_does_harm(graph, backend):
    keep, low = gd.placeholder(gd.bool, [2]), gd.constant(-np.inf)
    scores = gd.function(lambda keep: gd.where(keep, gd.constant([1.0, 2.0]), low))(keep)
    weights = gd.exp(scores - gd.max(scores))
    session = gd.Session(graph, backend)
    assert first_non_finite(session, weights, {keep: [True, False]}) is None
    assert first_non_finite(session, weights, {keep: [False, False]}).type == "Subtract"
    assert first_non_finite(session, scores, {keep: [True, False]}) is low.op


def test_it_sees_the_next_runs_items_and_random_numbers_and_leaves_them(graph, backend):
    iterator = gd.data.from_tensor_slices(np.float32([1, 0, 1] * 4)).make_iterator()
    y = gd.sqrt(gd.random.uniform([]) - 0.5) / iterator.get_next()
    sent = gd.ops.OutfeedEnqueue.create(graph.scope, 1)
    taken = gd.ops.OutfeedDequeue.create(graph.scope, gd.int32, [], 0)
    session = gd.Session(graph, backend, seed=0)
    session.run(iterator.initializer)
    pairs = [(first_non_finite(session, [y, sent]), session.run(y)) for _ in range(12)]
    kinds = ["Sqrt" if np.isnan(v) else "Divide" if np.isinf(v) else None for _, v in pairs]
    assert [found and found.type for found, _ in pairs] == kinds and len(set(kinds)) == 3
    with pytest.raises(gd.DeadlineExceededError):
        session.run(taken, timeout=0.05)


def test_a_healthy_training_step_has_none(graph):
    """Gradient rules and optimisers must not make one on the way, only to mask it."""
    x, table = floats(2, 4, 4), gd.variable(np.ones((5, 4), np.float32))
    w = gd.variable(np.eye(4, dtype=np.float32))
    h = gd.nn.layer_norm(x @ w + gd.take(table, [0, 0, 1, 2], axis=0))
    h = gd.nn.gelu(gd.nn.attention(h, h, h, causal=True)) + gd.nn.relu(h) ** 2 + abs(h)
    h = gd.max(gd.nn.max_pool(gd.nn.dropout(h, 0.5), 2, 1, "SAME"), axis=1)
    loss = gd.nn.cross_entropy(h, [0, 3]) + gd.logsumexp(h) + gd.prod(gd.nn.sigmoid(h))
    step, feeds = gd.optimizers.Adam().minimize(loss), {x: np.arange(32).reshape(2, 4, 4) % 3}
    assert first_non_finite(gd.Session(graph, "numpy", seed=0), step, feeds) is None


def test_a_mask_hides_no_overflow_and_may_not_reach_a_variable(graph, backend):
    x, mask, v = floats(2), gd.constant([0, -np.inf]), gd.variable(np.float32([0, 0]))
    powers, session = gd.exp(x + mask), gd.Session(graph, backend)
    assert first_non_finite(session, powers / gd.sum(powers), {x: [1000, 1]}) is powers.op
    assert first_non_finite(session, v.assign(powers).op, {x: [1, 1]}) is None
    assert first_non_finite(session, v.assign(x - mask).op, {x: [1, 1]}) is mask.op


def test_a_harmless_op_can_be_ignored(graph, backend):
    logs = gd.log(x := floats(2))
    y, session = gd.sqrt(gd.sum(gd.where(x > 0, logs, 0)) - 100), gd.Session(graph, backend)
    assert first_non_finite(session, y, {x: [-1, 2]}) is logs.op
    assert first_non_finite(session, y, {x: [-1, 2]}, ignore=[logs.op]) is y.op
    assert first_non_finite(session, logs + 1, {x: [-1, 2]}, ignore=[logs.op]) is logs.op


def test_it_does_not_restart_an_iterator(graph):
    iterator, session = gd.data.range(3).make_iterator(), gd.Session(graph, "numpy")
    session.run([iterator.initializer, element := iterator.get_next()])
    with pytest.raises(gd.InvalidArgumentError, match="cannot start an iterator"):
        first_non_finite(session, [iterator.initializer, element])
    assert session.run(element) == 1


def test_a_hunt_keeps_no_copy_of_the_variables(graph):
    x, w = floats("n"), gd.variable(np.ones(1234, np.float32))
    y = gd.cond(x[0] > 0, lambda: gd.sum(x) + w[0], lambda: w[1])
    session = gd.Session(graph, "numpy")
    for size in (1, 2, 3):
        assert first_non_finite(session, y, {x: np.ones(size)}) is None
    gc.collect()
    assert sum(type(each) is Cell and each.shape == (1234,) for each in gc.get_objects()) == 1
