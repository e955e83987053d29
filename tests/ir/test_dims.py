"""Symbolic sizes against Python's own integers."""

import copy
import itertools
import math
import os
import subprocess
import sys

import numpy as np
import pytest
from helpers import floats
from hypothesis import given, settings, strategies as st

import graphdsl as gd

n, m, h = gd.dim("n"), gd.dim("m"), gd.dim("h")
SYMBOLS = {"n": n, "m": m, "h": h, "min": gd.min_size, "max": gd.max_size}
many = settings(max_examples=15 * settings().max_examples)

small = st.sampled_from([2, 3, 4, 5, 6, -2, -3])
expressions = st.recursive(
    st.sampled_from("nmh") | st.integers(-4, 9).map("({})".format),
    lambda inner: st.one_of(
        st.builds("({} {} {})".format, inner, st.sampled_from("+-*"), inner),
        st.builds("({} {} {})".format, inner, st.sampled_from(["//", "%", "*"]), small),
        st.builds("({} {} (m + 1))".format, inner, st.sampled_from(["//", "%"])),
        st.builds("{}({}, {})".format, st.sampled_from(["min", "max"]), inner, inner),
    ),
    max_leaves=6,
)
points = st.fixed_dictionaries(dict.fromkeys("nmh", st.integers(0, 8) | st.integers(0, 2**70)))


def value_at(size, point):
    return gd.Shape([size]).evaluate(point)[0]


@many
@given(expressions, points)
def test_arithmetic_agrees_with_integers(text, point):
    size, expected = eval(text, dict(SYMBOLS)), eval(text, dict(point))
    assert value_at(size, point) == expected
    assert eval(str(size), dict(point)) == expected


@many
@given(expressions, expressions, points)
def test_what_is_decided_is_true(left, right, point):
    a, b = (eval(text, dict(SYMBOLS)) for text in (left, right))
    x, y = (eval(text, dict(point)) for text in (left, right))
    for verdict, truth in [(a >= b, x >= y), (a < b, x < y), (a <= b, x <= y), (a > b, x > y)]:
        assert not isinstance(verdict, bool) or verdict == truth
    assert (a != b) == (not a == b)  # noqa: SIM201
    assert a != b or (x == y and hash(a) == hash(b))


@st.composite
def rewritten(draw, depth=3):
    """Two spellings of one size, by identities of the floor function."""
    if depth == 0:
        return [draw(st.sampled_from(["n", "n", "m", "(n + m)"]))] * 2
    (a, b), k, j = draw(rewritten(depth - 1)), draw(st.integers(2, 6)), draw(st.integers(2, 4))
    return draw(
        st.sampled_from(
            [
                (a, f"({' + '.join(f'({b} + {i}) // {k}' for i in range(k))})"),
                (f"(-(-{a} // {k}))", f"(({b} + {k - 1}) // {k})"),
                (f"({a} // {k} // {j})", f"({b} // {k * j})"),
                (f"({a} - {a} // 2)", f"(({b} + 1) // 2)"),
                (f"({a} * {k + j} // {k})", f"({b} + {b} * {j} // {k})"),
                (f"({a} // {k} * {k} + {a} % {k})", b),
                (f"({a} // 3 + ({a} + 2) // 6 + ({a} + 4) // 6)", f"({b} // 2 + ({b} + 3) // 6)"),
            ]
        )
    )


@many
@given(rewritten())
def test_floor_identities_are_proved(pair):
    a, b = (eval(text, dict(SYMBOLS)) for text in pair)
    assert a == b
    assert hash(a) == hash(b)
    assert a != b + 1


floor_sums = st.lists(
    st.tuples(st.sampled_from([1, -1]), st.integers(0, 5), st.sampled_from([1, 2, 3, 4, 6])),
    max_size=4,
)


@many
@given(floor_sums, floor_sums)
def test_equality_of_floor_sums_is_decided_both_ways(left, right):
    def total(terms, x):
        return sum(sign * ((x + shift) // divisor) for sign, shift, divisor in terms)

    # The period divides 12, so two periods decide.
    same = all(total(left, x) == total(right, x) for x in range(24))
    assert (total(left, n) == total(right, n)) is same


@pytest.mark.parametrize(
    ("size", "text"),
    [
        (n + m, "m + n"),
        (-(-h // 2), "(h + 1) // 2"),
        ((n + 1) // 2 + n // 2, "n"),
        (h // 2 // 2, "h // 4"),
        (n % 2, "n % 2"),
        (3 - n, "3 - n"),
        (n * m * 4 // (2 * m), "2*n"),
        ((n + m) * h // (n + m), "h"),
        (n**2, "n*n"),
        (np.int64(2) * n, "2*n"),
        (gd.min_size(n, 1) + gd.max_size(n - 1, 0), "n"),
        (gd.max_size(gd.max_size(n - 1, 0) - 1, 0), "max(n - 2, 0)"),
    ],
)
def test_sizes_print_in_their_simplest_form(size, text):
    assert str(size) == text


def test_names_that_cancel_give_an_int():
    assert type(n + 3 - n) is int


def test_undecided_questions_raise_with_advice():
    assert (n + 1 > n, n // 2 <= n, n < 0) == (True, True, False)
    for ask in (lambda: bool(n >= 3), lambda: max(n, m)):
        with pytest.raises(gd.GraphError, match="max_size"):
            ask()
    for ask in (lambda: int(n), lambda: range(n)):
        with pytest.raises(gd.GraphError, match="has no value until a run"):
            ask()
    with pytest.raises(gd.ValidationError, match="identifier"):
        gd.dim("n + 1")


def test_copies_are_the_same_size():
    shape = gd.Shape([(n + 1) // 2, 3])
    assert copy.deepcopy(shape)[0] - shape[0] == 0


def test_printing_does_not_depend_on_the_process():
    code = (
        "import graphdsl as g; n, m = map(g.dim, 'nm'); print(g.max_size(n//3, m//2) + n//5 + m//7)"
    )
    texts = {
        subprocess.check_output(
            [sys.executable, "-c", code], env={**os.environ, "PYTHONHASHSEED": seed}
        )
        for seed in "12"
    }
    assert len(texts) == 1


KERNEL = np.ones((3, 1, 1), np.float32)
LAYERS = {
    "same": (lambda x: gd.nn.conv(x, KERNEL, 2, "SAME"), lambda size: -(-size // 2)),
    "valid": (lambda x: gd.nn.conv(x, KERNEL, 2), lambda size: (size - 3) // 2 + 1),
    "step": (lambda x: x[:, 1::3], lambda size: (size + 1) // 3),
    "back": (lambda x: x[:, -2::-2], lambda size: size // 2),
    "trim": (lambda x: x[:, 1:-1], lambda size: max(size - 2, 0)),
    "cap": (lambda x: x[:, : 2**450], lambda size: min(size, 2**450)),
    "pad": (lambda x: gd.pad(x, [(0, 0), (1, 2), (0, 0)]), lambda size: size + 3),
    "residual": (
        lambda x: x[:, ::2] + gd.nn.conv(x, KERNEL, 2, "SAME"),
        lambda size: -(-size // 2),
    ),
}


@pytest.mark.parametrize(
    "names", [*LAYERS, pytest.param(" ".join(LAYERS), marks=pytest.mark.slow), "step pad same trim"]
)
def test_sizes_stay_small_through_200_layers(graph, names):
    x, size = floats(1, "n", 1), 3**300
    for name in itertools.islice(itertools.cycle(names.split()), 200):
        layer, rule = LAYERS[name]
        x, size = layer(x), rule(size)
    gd.validate(graph)
    assert x.shape.evaluate({"n": 3**300}) == (1, size, 1)
    assert str(x.shape).count("n") - str(x.shape).count("min") == 1


def test_a_size_too_long_to_write_gets_a_name_and_still_runs(graph):
    y = x = floats("n")
    expected = np.arange(9.0)
    for _ in range(12):
        y = gd.concat([y[::2], y[::3], y[::5]])
        expected = np.concatenate([expected[::2], expected[::3], expected[::5]])
    assert len(str(y.shape)) < 20_000
    total = gd.sum(y) / y.shape[0]
    assert math.isclose(
        gd.Session(graph, "numpy").run(total, {x: np.arange(9.0)}), expected.mean(), rel_tol=1e-6
    )


bounds = (
    st.none()
    | st.integers(-6, 6)
    | st.sampled_from(["m", "-m", "n - 1", "n - 3", "n // 2", "m - 2"])
)


@many
@given(bounds, bounds, st.sampled_from([None, 2, 3, -1, -2]))
def test_slice_lengths_are_exact_at_every_size(start, stop, step):
    def key(names):
        return slice(*(eval(str(end), dict(names)) for end in (start, stop)), step)

    with gd.Graph():
        shape = floats("n")[key(SYMBOLS)].shape
    for point in ({"n": a, "m": b} for a in range(9) for b in range(5)):
        assert shape.evaluate(point) == (len(range(point["n"])[key(point)]),)
