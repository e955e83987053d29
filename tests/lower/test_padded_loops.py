"""A loop whose state changes size within bounds is one program, which gives NumPy's results."""

import numpy as np
import pytest

import graphdsl as gd
from graphdsl.errors import InvalidArgumentError


def loops_in(modules):
    return [module for module in modules if "stablehlo.while" in module.text]


def agreed(graph, fetches, feeds=None):
    """The compiled results, which must be the numpy backend's too."""
    found, expected = (gd.Session(graph, b, seed=1).run(fetches, feeds) for b in ("jax", "numpy"))
    for actual, wanted in zip(found, expected, strict=True):
        assert (actual.dtype, actual.shape) == (wanted.dtype, wanted.shape)
        np.testing.assert_allclose(actual, wanted, rtol=2e-5, atol=2e-5)
    return found


def appended(x, value):
    return gd.concat([x, gd.reshape(value, [1])])


def test_one_program_serves_any_number_of_turns(graph, modules):
    turns, start = gd.placeholder(gd.int32, ()), gd.placeholder(gd.int32, ["n"])
    _, terms = gd.while_loop(
        lambda i, x: i < turns,
        lambda i, x: (i + 1, appended(x, x[-1] + x[-2])),
        (gd.sum(start) * 0, start),
        max_size=30,
    )
    session, expected = gd.Session(graph), [1, 1]
    for count in range(29):
        assert session.run(terms, {turns: count, start: [1, 1]}).tolist() == expected
        expected.append(expected[-1] + expected[-2])
    assert len(modules) == 2  # the sum, and the loop
    with pytest.raises(
        InvalidArgumentError, match=r"item 1 .* has a size of 31, and max_size is 30"
    ):
        session.run(terms, {turns: 29, start: [1, 1]})


def decoder(turns, heads=2, width=8, words=11):
    """A graph that decodes greedily with a key-value cache, and the same as a NumPy loop."""
    rng = np.random.default_rng(0)
    embed, places, wq, wk, wv, out = (
        rng.normal(size=shape).astype(np.float32)
        for shape in [(words, width), (turns + 1, width), *[(width, width)] * 3, (width, words)]
    )

    def step(xp, tokens, keys, values):
        x = (xp.take(xp.asarray(embed), tokens, axis=0) + xp.asarray(places)[: tokens.shape[0]])[-1]
        x = (x - xp.mean(x)) / xp.std(x)
        keys = xp.concatenate([keys, xp.reshape(x @ wk, (heads, 1, -1))], axis=1)
        values = xp.concatenate([values, xp.reshape(x @ wv, (1, width))], axis=0)
        scores = xp.reshape(x @ wq, (heads, 1, -1)) @ xp.permute_dims(keys, (0, 2, 1)) / width
        weights = xp.exp(scores - xp.max(scores, axis=-1, keepdims=True))
        by_head = xp.permute_dims(xp.reshape(values, (-1, heads, width // heads)), (1, 0, 2))
        mixed = weights / xp.sum(weights, axis=-1, keepdims=True) @ by_head
        word = xp.astype(xp.argmax((xp.reshape(mixed, (-1,)) + x) @ out, keepdims=True), xp.int32)
        return xp.concatenate([tokens, word]), keys, values

    class Ours:
        concatenate = staticmethod(gd.concat)

        def __getattr__(self, name):
            return getattr(gd, name)

    start = (
        np.array([3], np.int32),
        np.zeros((heads, 0, width // heads), np.float32),
        np.zeros((0, width), np.float32),
    )
    expected = start
    for _ in range(turns):
        expected = step(np, *expected)
    results = gd.while_loop(
        lambda tokens, *_: gd.shape(tokens)[0] <= turns,
        lambda *state: step(Ours(), *state),
        start,
        max_size=turns + 1,
    )
    return list(results), expected


def test_decoding_with_a_cache(graph, modules):
    results, expected = decoder(12)
    for actual, wanted in zip(agreed(graph, results), expected, strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=1e-4, atol=1e-4)
    assert len(modules) == len(loops_in(modules)) == 1


def run_turns(body, start, turns=5, **options):
    """The state after some turns of `body`, which takes the turn's number first."""
    return list(
        gd.while_loop(
            lambda i, *_: i < turns,
            lambda i, *x: (i + 1, *body(i, *x)),
            (0, *map(gd.asarray, start)),
            **options,
        )[1:]
    )


def test_layers_over_the_whole_sequence(graph, modules):
    table = gd.asarray(np.random.default_rng(0).normal(size=(9, 4)), dtype=gd.float32)

    def body(i, tokens, total):
        t = tokens.shape[1]
        x = gd.nn.layer_norm(gd.take(table, tokens, axis=0) + table[:t])
        heads = gd.reshape(x, [2, t, 2, 2])
        x = gd.reshape(gd.nn.attention(heads, heads, heads, causal=True), [2, t, 4])
        x = x * gd.astype(gd.arange(t), gd.float32)[:, None] + gd.cumulative_sum(x, axis=1)
        word = gd.argmax(gd.nn.softmax(x[:, -1] @ table.T), axis=1, keepdims=True)
        return gd.concat([tokens, word], axis=1), total + gd.mean(gd.roll(x, 3, axis=1)[:, :2])

    agreed(graph, run_turns(body, [[[1], [5]], 0.0], max_size=8))
    assert len(modules) == 1


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda x, i: appended(x, i)[-4:], [1, 2, 3, 4]),
        (lambda x, i: x[::2], [7]),
        (lambda x, i: x[: 4 - i], []),
        (lambda x, i: gd.ensure_shape(appended(x, i), [gd.dim("t", max=8)]), [7, 8, 9, *range(5)]),
    ],
    ids=["window", "stride", "tensor", "name"],
)
def test_the_body_may_give_the_bound(graph, modules, change, expected):
    (x,) = run_turns(lambda i, x: [change(x, i)], [[7, 8, 9]])
    assert gd.Session(graph).run(x).tolist() == expected
    assert len(modules) == len(loops_in(modules)) == 1


def test_a_scan_from_nothing_with_branches_functions_and_an_inner_loop(graph, modules):
    xs = gd.placeholder(gd.int32, ["n"])
    weighed = gd.function(lambda x: gd.sum(x * gd.arange(x.shape[0])))

    def step(kept, x):
        def twice():
            return run_turns(lambda i, y: [appended(y, x + i)], [kept], 2, max_size=9)[0]

        kept = gd.cond(x > 0, twice, lambda: kept)
        return kept, weighed(kept)

    results = gd.scan(step, np.zeros(0, np.int32), xs, max_size=2 * xs.shape[0])
    kept, sums = gd.Session(graph).run(list(results), {xs: [-1, 3, 0, 7]})
    assert (kept.tolist(), sums.tolist()) == ([3, 4, 7, 8], [0, 4, 4, 42])
    assert len(modules) == 1


def test_padding_changes_no_draw_and_no_variable(graph, modules):
    total = gd.variable(0.0)

    def body(i, x):
        noise = gd.random.normal([2, x.shape[1] + 1])
        total.assign_add(gd.sum(1 / (1 + noise * noise)))
        return [gd.concat([x, noise[:, -1:]], axis=1) + noise]

    (x,) = run_turns(body, [gd.zeros([2, 0])], max_size=7)
    agreed(graph, [x, total.assign_add(gd.sum(x))])
    assert len(loops_in(modules)) == 1


def failures(graph, fetch, feeds):
    """The first line of each backend's error, and the value that a variable is left with."""
    for backend in ("jax", "numpy"):
        session = gd.Session(graph, backend)
        with pytest.raises(InvalidArgumentError) as caught:
            session.run(fetch, feeds)
        yield caught.value.diagnostics[0].headline, int(session.run(graph.count))


@pytest.mark.parametrize(
    ("change", "most"),
    [
        (lambda x: x, 4),
        (lambda x: gd.ensure_shape(x, [gd.dim("t", max=4)]), None),
        (lambda x: x + gd.arange(4)[: x.shape[0]], 9),
    ],
    ids=["max_size", "name", "broadcast"],
)
def test_only_a_turn_that_runs_can_fail_and_it_fails_as_on_the_host(graph, modules, change, most):
    turns, graph.count = gd.placeholder(gd.int32, ()), gd.variable(0)

    def body(i, x):
        graph.count.assign_add(1)
        return [change(appended(x, i))]

    (x,) = run_turns(body, [[5]], turns, max_size=most)
    assert agreed(graph, [x], {turns: 3})[0].shape == (4,)
    assert len(loops_in(modules)) == 1
    compiled, on_host = failures(graph, x, {turns: 6})
    assert compiled == on_host


def test_an_index_into_the_padding_is_out_of_range(graph, modules):
    (x,) = run_turns(lambda i, x: [appended(x, x[2 * i])], [[1, 2]], max_size=20)
    with pytest.raises(InvalidArgumentError, match=r"index 4 is out of range .* size \?While"):
        gd.Session(graph).run(x)
    assert len(modules) == 1


def test_ends_that_meet_need_no_padding(graph, modules):
    start = gd.placeholder(gd.int32, ["n"])
    (x,) = run_turns(lambda i, x: [appended(x, i)[-3:]], [start])
    assert gd.Session(graph).run(x, {start: [7, 8, 9]}).tolist() == [2, 3, 4]
    (module,) = modules
    assert "stablehlo.dynamic" not in module.text


@pytest.mark.parametrize(
    ("change", "most"),
    [(lambda x: x, None), (lambda x: x, 10**9), (lambda x: x[x >= 0], 9)],
    ids=["no bound", "too large", "a host op"],
)
def test_the_host_drives_what_cannot_be_padded(graph, modules, change, most):
    (x,) = run_turns(lambda i, x: [change(appended(x, i))], [[7]], 2, max_size=most)
    assert gd.Session(graph).run(x).tolist() == [7, 0, 1]
    assert modules and not loops_in(modules)


@pytest.mark.parametrize("is_scalar", [True, False])
def test_a_callback_sees_no_padding(graph, modules, is_scalar):
    seen = []

    def note(x):
        seen.append(x.tolist())
        return np.int32(len(seen))

    def body(i, x):
        count = gd.py_func(note, [gd.sum(x) if is_scalar else x], gd.int32, ())
        return [appended(x, count)]

    (x,) = run_turns(body, [[7]], 2, max_size=9)
    assert gd.Session(graph).run(x).tolist() == [7, 1, 2]
    assert seen == ([7, 8] if is_scalar else [[7], [7, 1]])
    assert len(loops_in(modules)) == is_scalar


def test_a_timeout_ends_the_loop(graph, modules):
    _, x = gd.while_loop(
        lambda i, x: gd.max(x) >= 0, lambda i, x: (i, appended(x, i)[-9:]), (0, gd.asarray([1]))
    )
    with pytest.raises(gd.errors.DeadlineExceededError):
        gd.Session(graph).run(x, timeout=1)
    assert len(modules) == 1
