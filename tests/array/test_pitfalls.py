"""Small inputs that graph libraries have got wrong, with answers worked out by hand."""

import numpy as np
import pytest
from helpers import assert_same, run
from numpy import inf, nan

import graphdsl as gd


def xor_of_itself(x):
    e = gd.astype((x != 0) ^ (x != 0), gd.float32)
    return gd.atan2(e, e)


def dilated_conv(x, kernel):
    return gd.nn.conv(x[None, :, None], kernel[:, None, None], padding="SAME", dilations=2)[0, :, 0]


def gradient_of(function):
    return lambda x: gd.gradients(function(x), [x])[0]


ANSWERS = {
    "negative step": (lambda x: x[0:-4:-1], [[10, 20, 30]], [10]),
    "bounds past the end": (lambda x: x[: 2**31 - 1, :1], [np.ones((2, 5, 4))], np.ones((2, 1, 4))),
    "SAME with dilation": (dilated_conv, [[1.0, 2, 3, 4, 5], [1.0, 1, 1]], [4, 6, 9, 6, 8]),
    "-1 beside a zero": (lambda x: gd.reshape(x, (5, -1)), [np.ones((3, 0))], np.ones((5, 0))),
    "float64 literal": (lambda x: x + 0.1, [np.zeros(1)], [0.1]),
    "64 bits": (lambda x: x + 0, [np.int64([2**40 + 1])], [1099511627777]),
    "floor division": (lambda x, y: x // y, [[-9, 9, -9], [4, -4, -4]], [-3, -3, 2]),
    "remainder": (lambda x, y: x % y, [[-9, 9, -9], [4, -4, -4]], [3, -3, -1]),
    "float floor division": (
        lambda x, y: x // y,
        [np.float64([1, -1]), np.float64([0.1, inf])],
        [9, -1],
    ),
    "NaN in max": (gd.max, [[2, nan, 9, 1, 0]], nan),
    "NaN in sort": (gd.sort, [[5, nan, -1, 2]], [-1, 2, 5, nan]),
    "NaN in argsort": (gd.argsort, [[5, nan, -1, 2]], [2, 3, 0, 1]),
    "mean of nothing": (gd.mean, [np.ones(0)], nan),
    "logsumexp of -inf": (gd.logsumexp, [[-inf, -inf]], -inf),
    "softmax with -inf": (gd.nn.softmax, [[0, -inf]], [1, 0]),
    "repeated add": (lambda i, v: gd.scatter_add(gd.zeros(2), i, v), [[1, 1], [5.0, 7]], [0, 12]),
    "repeated write": (lambda i, v: gd.scatter(gd.zeros(2), i, v), [[1, -1], [5.0, 7]], [0, 7]),
    "cast out of range": (
        lambda x: gd.astype(x, "int8"),
        [[300, -inf, nan, -1.9]],
        [127, -128, 0, -1],
    ),
    "cast to 64 bits": (lambda x: gd.astype(x, "uint64"), [[1e30, -1]], [2**64 - 1, 0]),
    "division by zero": (lambda x, y: gd.stack([x // y, x % y]), [[7], [0]], [[0], [0]]),
    "lowest over -1": (lambda x, y: x // y, [np.int32([-(2**31)]), np.int32([-1])], [-(2**31)]),
    "abs of a wrapped square": (lambda x: abs(x * x), [np.int8([13])], [87]),
    "sign of a wrapped square": (lambda x: (x * x < 0) & (x**2 < 0), [np.int8([13])], [True]),
    "sign of the lowest's abs": (lambda x: abs(x) < 0, [np.int8([-128])], [True]),
    "large integer power": (lambda x, y: x**y, [np.uint8([3]), np.uint8([65])], [pow(3, 65, 256)]),
    "log of an overflow": (lambda x: gd.log(gd.exp(x)), [[100.0]], [inf]),
    "log of a negative power": (lambda a, b: gd.log(a**b), [[-2.5], [-2.5]], [nan]),
    "atan2 of folded zeros": (xor_of_itself, [[1.0]], [0]),
    "whole log2": (gd.log2, [2.0 ** np.arange(-30, 31, dtype=np.float32)], np.arange(-30, 31)),
    "whole log10": (gd.log10, [10.0 ** np.arange(16)], np.arange(16)),
    "gradient of cumulative_prod": (gradient_of(gd.cumulative_prod), [[3.0, 0, 5]], [1, 18, 0]),
    "gradient of prod": (gradient_of(gd.prod), [[3.0, 0, 5]], [0, 15, 0]),
    "a size that turns out to be 1": (gradient_of(lambda x: x + gd.ones(4)), [[2.0]], [4]),
    "gradient of repeated indices": (gradient_of(lambda x: x[[1, 1, 0]]), [[5.0, 6, 7]], [1, 2, 0]),
    "only the last write has a gradient": (
        gradient_of(lambda v: gd.scatter(gd.zeros(2), [1, -1], v)),
        [[5.0, 7]],
        [0, 1],
    ),
    "NaN that is not chosen": (
        gradient_of(lambda x: gd.where(x > 0, gd.sqrt(x), 0)),
        [[-1.0, 4]],
        [0, 0.25],
    ),
}

ERRORS = {
    "-1 that could be anything": (
        lambda x: gd.reshape(x, (x.shape[1], -1)),
        [np.ones((3, 0))],
        "any size",
    ),
    "unchecked broadcast": (gd.add, [np.ones((5, 2)), np.ones((1, 3))], "2 and 3"),
    "index out of range": (lambda x, i: x[i], [[10, 20, 30], 5], "index 5 is out of range"),
    "max of nothing": (gd.max, [np.ones(0)], "empty"),
    "a check compiled away": (lambda x: gd.check_numerics(x).op, [[1, nan]], "NaN or an infinity"),
    "a check's own words": (lambda x: gd.check_numerics(x, "{loss}") * 0, [[inf]], "{loss}: the"),
    "negative integer power": (gd.pow, [[2], [-1]], "negative power, such as -1"),
    "scatter out of range": (lambda x, i: gd.scatter(x, i, 0), [[1, 2], [-3]], "index -3"),
    "negative segment": (lambda x, i: gd.segment_sum(x, i, 2), [[1], [-1]], "index -1"),
    "negative label": (gd.nn.cross_entropy, [[[1.0, 2]], [-1]], "index -1"),
    "slice past the end": (
        lambda x, i: gd.dynamic_slice(x, [i], [2]),
        [[1, 2, 3], 2],
        "slice of 2 from index 2",
    ),
    "mask of another size": (lambda x, m: x[m], [[1, 2, 3], [True, False]], r"mask of shape \[2\]"),
}


@pytest.mark.parametrize(("function", "inputs", "expected"), ANSWERS.values(), ids=ANSWERS)
def test_answer(backend, function, inputs, expected):
    assert_same(run(backend, function, *inputs), expected)


@pytest.mark.parametrize(("function", "inputs", "message"), ERRORS.values(), ids=ERRORS)
def test_error(backend, function, inputs, message):
    with pytest.raises(gd.InvalidArgumentError, match=message):
        run(backend, function, *inputs)


def test_sizes_past_32_bits(graph):
    assert gd.placeholder(gd.float32, (65536, 65536)).size == 4294967296


def test_a_read_does_not_see_a_later_write(graph, backend):
    v = gd.variable(3)
    assert gd.Session(graph, backend).run([v.read(), v.assign_add(1)]) == [3, 4]


def test_no_write_in_the_branch_not_taken(graph, backend):
    a, b, pred = gd.variable(0), gd.variable(0), gd.placeholder(gd.bool, ())
    steps = [gd.cond(p, lambda: a.assign_add(1), lambda: b.assign_add(1)) for p in (True, pred)]
    session = gd.Session(graph, backend)
    session.run(steps, {pred: True})
    assert session.run([a, b]) == [2, 0]
