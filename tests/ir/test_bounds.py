"""Bounds on named sizes: what they prove, and where they are checked and kept."""

import copy
import itertools
import pickle

import numpy as np
import pytest
from helpers import assert_same, floats, next_line, text
from hypothesis import find, given, settings, strategies as st

import graphdsl as gd
from graphdsl.ir.types.sizes import ranges, solver
from graphdsl.ir.types.sizes.dims import Condition, equal, evaluate
from graphdsl.testing import shapes


def test_the_prover_uses_bounds():
    n = gd.dim("n", min=2, max=512, multiple_of=8)
    assert (n >= 8, n <= 512, n > 512, n % 4, 8 * (n // 8)) == (True, True, False, 0, n)
    assert (gd.min_size(n, 512), gd.max_size(n - 1, 0), (n + 1) // 2) == (n, n - 1, n // 2)
    assert equal(n, 12) is False and str(n > 8) == "n > 8"
    assert n == gd.dim("n") and n - gd.dim("n") == 0


LIMITS = st.tuples(st.integers(0, 4), st.none() | st.integers(8, 14), st.integers(1, 4))


@st.composite
def expressions(draw, depth=3):
    """A function that does the same arithmetic on integers and on Dims."""
    value = draw(st.integers(1, 9))
    if depth == 0:
        return draw(st.sampled_from([lambda n, m: n, lambda n, m: m, lambda n, m: value]))
    a, b = draw(expressions(depth - 1)), draw(expressions(draw(st.integers(0, depth - 1))))
    forms = [
        lambda *x: a(*x) + b(*x),
        lambda *x: a(*x) - b(*x),
        lambda *x: a(*x) * value,
        lambda *x: a(*x) // value,
        lambda *x: a(*x) % value,
        lambda *x: gd.min_size(a(*x), b(*x)),
        lambda *x: gd.max_size(a(*x), b(*x)),
    ]
    return draw(st.sampled_from(forms))


def allowed(low, high, multiple):
    return [value for value in range(low, (high or 20) + 1) if value % multiple == 0]


@settings(max_examples=15 * settings().max_examples)
@given(LIMITS, LIMITS, expressions(), expressions(1))
def test_what_is_proved_holds_within_the_bounds(first, second, f, g):
    sizes = gd.dim("n", *first), gd.dim("m", *second)
    size, verdict, same = f(*sizes), f(*sizes) >= g(*sizes), equal(f(*sizes), g(*sizes))
    for n, m in itertools.product(allowed(*first), allowed(*second)):
        assert evaluate(size, {"n": n, "m": m}) == f(n, m)
        assert isinstance(verdict, Condition) or verdict == (f(n, m) >= g(n, m))
        assert isinstance(same, Condition) or same == (f(n, m) == g(n, m))


@settings(max_examples=15 * settings().max_examples)
@given(LIMITS, expressions(), expressions(1), st.booleans())
def test_a_solved_condition_holds_for_the_same_sizes(bounds, f, g, is_equation):
    n = gd.dim("n", *bounds)
    fact = equal(f(n, n), g(n, n)) if is_equation else f(n, n) >= g(n, n)
    for value in allowed(*bounds) if isinstance(fact, Condition) else ():
        a, b = f(value, value), g(value, value)
        holds = solver.satisfies({"n": value}, ranges.solved(fact.clause))
        assert holds == (a == b if is_equation else a >= b)


@pytest.mark.parametrize(
    ("bounds", "cause"),
    [
        ({"min": 5, "max": 4}, "no integer is from 5 to 4"),
        ({"min": 1, "max": 7, "multiple_of": 8}, "no multiple of 8 is from 1 to 7"),
        ({"min": -1}, "min must be an integer from 0 up"),
        ({"max": 2.5}, "max must be an integer"),
        ({"max": True}, "max must be an integer"),
        ({"multiple_of": 0}, "multiple_of must be an integer from 1 up"),
    ],
)
def test_bad_bounds(bounds, cause):
    with pytest.raises(gd.ValidationError, match=cause) as caught:
        line = next_line()
        gd.dim("n", **bounds)
    assert (caught.value.diagnostics[0].file, caught.value.diagnostics[0].line) == (__file__, line)


def test_a_bare_name_means_the_graphs_size():
    outside = gd.dim("seq")
    with gd.Graph():
        gd.dim("seq", max=512)
        for size in ("seq", outside, gd.dim("seq"), gd.dim("seq", max=512)):
            assert str(floats(size)[:512].shape) == "[seq]"
        assert (gd.dim("seq") <= 512) is True
    with gd.Graph():
        assert str(floats("seq")[:512].shape) == "[min(seq, 512)]"


@pytest.mark.parametrize("first", ["n", gd.dim("n", max=4)], ids=["no bounds", "other bounds"])
def test_two_declarations_that_differ(first):
    other = gd.dim("n", max=5)
    with gd.Graph():
        line = next_line()
        gd.placeholder(gd.float32, [first])
        for declare in (lambda: gd.dim("n", max=5), lambda: floats(2 * other)):
            with pytest.raises(gd.ValidationError, match=f"with max=5, but at .*:{line} it has"):
                declare()


@pytest.mark.parametrize(("length", "bound"), [(1, "n >= 2"), (17, "n <= 6"), (7, "n % 2 == 0")])
def test_a_feed_outside_the_bounds(graph, backend, length, bound):
    line = next_line()
    x = gd.placeholder(gd.float32, [2 * gd.dim("n", min=1, max=7, multiple_of=2) + 1], "x")
    session = gd.Session(graph, backend)
    assert [session.run(gd.sum(x), {x: np.ones(size)}) for size in (5, 13)] == [5, 13]
    with pytest.raises(gd.InvalidArgumentError, match=f":{line}: x: .* require {bound}"):
        session.run(x + 1, {x: np.ones(length)})
    with pytest.raises(gd.InvalidArgumentError, match=bound):
        gd.to_stablehlo([x], [x + 1], {"n": length // 2})


def saved(graph, tmp_path):
    gd.save(graph, tmp_path / "g.safetensors")
    return gd.load(tmp_path / "g.safetensors")


@pytest.mark.parametrize(
    "copied",
    [
        lambda graph, _: gd.loads(gd.dumps(graph)),
        saved,
        lambda graph, _: copy.deepcopy(graph),
        lambda graph, _: pickle.loads(pickle.dumps(graph)),
        lambda graph, _: gd.extract([], [graph.output("y")]),
        lambda graph, _: gd.simplify(graph, ["y"]),
    ],
)
def test_copies_keep_the_bounds(graph, tmp_path, copied):
    gd.identity(floats(gd.dim("n", min=1, max=4), name="x")[1:], "y")
    again = copied(graph, tmp_path)
    assert str(again) == str(graph) and "graphdsl 2\nsize n(min=1, max=4)\n" in str(again)
    with pytest.raises(gd.InvalidArgumentError, match="n <= 4"):
        gd.Session(again, "numpy").run("y", {"x": np.ones(5)})


def test_a_difference_in_bounds_shows(graph):
    floats(gd.dim("n", max=4))
    other = gd.loads(gd.dumps(graph).replace("max=4", "max=5"))
    assert "bounds: n(max=4) -> n(max=5)" in str(gd.diff_graphs(graph, other))


def test_other_inputs_must_meet_the_bounds(tmp_path):
    with gd.Graph() as inner:
        n = gd.dim("n", max=4)
        gd.identity(gd.ones([gd.min_size(n, 4)]) + floats(n, name="x"), "y")
    with gd.Graph() as outer:
        (y,) = gd.inline(inner, {"x": floats("m", name="z")})
        with pytest.raises(gd.ValidationError, match=r"with n\(max=4\), so it cannot be given"):
            gd.inline(inner, {"x": floats(5)})
    assert str(gd.requirements([y])) == "[m <= 4]" and str(y.shape) == "[m]"
    assert_same(gd.Session(outer, "numpy").run(y, {"z": [1, 2]}), [2, 3])
    gd.save(inner, path := tmp_path / "g.gdsl")
    assert str(gd.requirements(gd.load(path, {"x": (gd.float32, ["k"])}))) == "[k <= 4]"
    with pytest.raises(gd.InvalidArgumentError, match="n cannot be 5: its bounds say n <= 4"):
        gd.load(path, {"x": (gd.float32, [5])})


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        (["size n(min=3, max=2)"], "2:6: the bounds of n leave it no value"),
        (["size n(max=2, max=3)"], "2:15: max is given twice"),
        (["size n(most=2)"], "2:8: expected min=, max= or multiple_of="),
        (["size n <= 2"], r"2:8: expected '\('"),
        (["size 2n(max=2)"], "cannot name a size"),
        (["x: int8[n] = Placeholder()", "size n(max=2)"], "3:6: .* it has no bounds"),
        (["x: int8[$1] = Placeholder()"], r"no line above defines the size \$1"),
        (["size $1 = n", "size $1 = m"], "defined twice"),
        (["x: int8[1] = Placeholder()", "y = Reshape(x, [%x.0])"], "has no element 0 that"),
        (["size $0 = n", *(f"size ${i + 1} = max(${i}, ${i}*m)" for i in range(40))], "too large"),
    ],
)
def test_bad_lines_about_sizes(lines, cause):
    with pytest.raises(gd.LoadError, match=cause):
        gd.loads(text(*lines))


def test_an_op_may_be_called_size():
    graph = gd.loads(text("size: int8[] = Placeholder()", "size_1 = Negative(size)"))
    assert len(gd.loads(gd.dumps(graph).replace("size: int8[] =", "size : int8[] ="))) == 2


def test_the_strategies_draw_bounds():
    def has_bounds(shape):
        return any(isinstance(n, gd.Dim) and (n <= 1000) is True for n in shape)

    assert has_bounds(find(shapes(), has_bounds, settings=settings(max_examples=500)))


def test_a_replacement_must_meet_the_bounds(graph):
    x, other = floats(gd.dim("n", max=4), name="x"), floats("m", name="other")
    y = gd.sum(x[:4]) / x[:4].shape[0]
    assert gd.Session(gd.replace(graph, {x: np.ones(3)}), "numpy").run(y.name) == 1
    with pytest.raises(gd.InvalidArgumentError, match="n cannot be 8: its bounds say n <= 4"):
        gd.replace(graph, {x: np.ones(8)})
    assert str(gd.requirements([gd.replace(graph, {x: other}).output(y.name)])) == "[m <= 4]"


@pytest.mark.parametrize("env", [gd.Graph, gd.Eager])
def test_a_new_name_with_bounds_bounds_any_size(env):
    few = gd.dim("few", max=2)
    with env():
        assert gd.ensure_shape(gd.ones(2), [few]).shape == (2,)
    with env(), pytest.raises(gd.ValidationError, match="few is 3, but its bounds say few <= 2"):
        gd.ensure_shape(gd.ones(3), [few])
    with gd.Graph():
        assert str(gd.requirements([gd.ensure_shape(floats("n"), [few])])) == "[n <= 2]"
