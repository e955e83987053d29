"""Sizes that data decides, strings, and py_func."""

import numpy as np
import pytest
from helpers import assert_same, floats, run

import graphdsl as gd


def test_ops_after_a_host_op_are_compiled_for_the_size_that_came_out(graph, modules):
    x = floats("n")
    kept = x[x * 2 > 0]
    result = gd.concat([kept, gd.ones(kept.shape)]) * kept.shape[0]
    assert str(result.shape) == "[2*?BooleanMask.1]"
    function = gd.Session(graph).compile([x], [result])
    assert function([1, -1, 2])[0].tolist() == [2, 4, 2, 2] and len(modules) == 2
    assert function([-1, 3, 4])[0].tolist() == [6, 8, 2, 2] and len(modules) == 2
    assert function([-1, -1, -1])[0].tolist() == [] and len(modules) == 3


def test_a_size_alone_makes_its_op_run(backend):
    assert run(backend, lambda x: gd.constant(gd.unique_values(x).shape[0]), [3, 1, 3]) == 2


def test_a_requirement_on_such_a_size_is_checked(backend):
    with pytest.raises(gd.InvalidArgumentError, match="k is 3, but the last axis is only 2"):
        run(backend, lambda x: gd.top_k(gd.unique_values(x), 3), [3, 1, 3])


def test_a_plain_mask_on_static_axes_stays_on_the_device(graph):
    x = floats(3)
    assert "tensor<2xf32>" in gd.to_stablehlo([x], [x[np.array([True, False, True])]])
    with pytest.raises(gd.UnimplementedError, match="BooleanMask: this op runs on the host"):
        gd.to_stablehlo([x], [x[x > 0]])


def test_strings_pass_through(graph, backend):
    words, scores = gd.placeholder(gd.string, ["n"]), floats("n")
    fetches = [words, words[gd.argmax(scores)], gd.constant("é\0"), gd.sum(words == "b")]
    got = gd.Session(graph, backend).run(fetches, {words: np.array(["a", "b"]), scores: [0, 1]})
    assert [got[0].tolist(), *got[1:]] == [[b"a", b"b"], b"b", b"\xc3\xa9\0", 1]
    with pytest.raises(gd.ValidationError, match="must be a number, not string"):
        words + words


def test_py_func_gets_copies_and_may_choose_a_size(backend):
    def tail(values, count):
        values[:] *= 2
        return values[count:].tolist()

    def function(x, count):
        y = gd.py_func(tail, [x + 1, count], gd.float64, [None])
        return y / y.shape[0], x + 1

    scaled, untouched = run(backend, function, [0.0, 1, 2], 1)
    assert_same(scaled, [2, 3], np.float64)
    assert_same(untouched, [1, 2, 3])


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: 1 / 0, "raised ZeroDivisionError"),
        (lambda x: x[:1], r"gave shape \[1\], not \[2\]"),
        (lambda x: x / 2, "does not convert to int64"),
        (lambda x: None, "gave None"),
    ],
)
def test_a_py_func_that_goes_wrong_is_named(backend, fn, message):
    with pytest.raises(gd.InvalidArgumentError, match=f"PyFunc: its function.*{message}"):
        run(backend, lambda x: gd.py_func(fn, [x], x.dtype, x.shape), np.int64([1, 2]))


def test_py_func_runs_each_time(graph, backend):
    counter = iter(range(9))
    y, session = gd.py_func(lambda: next(counter), [], gd.int32, ()) * 2, gd.Session(graph, backend)
    assert [session.run(y) for _ in range(3)] == [0, 2, 4]


def test_a_segment_is_not_compiled_again_for_a_feed_that_it_does_not_read(graph, modules):
    words, x = gd.placeholder(gd.string, ["n"]), floats(2)
    y, session = gd.py_func(len, [words], gd.float32, ()) + x, gd.Session(graph)
    assert [session.run(y, {words: ["a"] * n, x: [0, 0]})[0] for n in (1, 2, 3)] == [1, 2, 3]
    assert len(modules) == 1


def test_nothing_runs_if_the_feeds_shapes_rule_out_a_later_op(backend):
    calls = []
    with pytest.raises(gd.InvalidArgumentError, match="3 and 2"):
        run(
            backend,
            lambda x, y: gd.py_func(calls.append, [x], x.dtype, ()) + x + y,
            [1, 2, 3],
            [1, 2],
        )
    assert calls == []
