"""What ops require shortens the sizes that follow, and nothing else."""

import numpy as np
import pytest
from helpers import assert_same, floats, text
from size_programs import Program

import graphdsl as gd

n, m = gd.dim("n"), gd.dim("m")


def with_table(x):
    return x + gd.zeros(512)[: x.shape[0]]


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda x, y: with_table(x), "[n]"),
        (lambda x, y: with_table(x)[:600], "[n]"),
        (lambda x, y: x[0 : 2**63 - 1], "[n]"),
        (lambda x, y: x[2**63 - 1 : -(2**63) : -1], "[n]"),
        (lambda x, y: x[2**63 - 1 :], "[0]"),
        (lambda x, y: (p := floats(2 * n - 1))[: p.shape[0]], "[2*n - 1]"),
        (lambda x, y: x * (x @ y) + y, "[n]"),
        (lambda x, y: y * (x @ y), "[n]"),
        (lambda x, y: gd.concat([x * (x @ y), y]), "[2*n]"),
        (lambda x, y: gd.ensure_shape(x, [m]) + x, "[m]"),
        (lambda x, y: x * (x @ gd.ones(3)), "[n]"),
        (lambda x, y: (x * (x @ gd.ones(3)))[::2], "[2]"),
        (lambda x, y: gd.concat(gd.split(x, 2)), "[n]"),
        (lambda x, y: (x + gd.sum(gd.split(x, 2)[0]))[::2], "[n // 2]"),
        (lambda x, y: (x + gd.max(x))[1:], "[n - 1]"),
        (lambda x, y: gd.top_k(x, m).values + x[:m], "[m]"),
        (lambda x, y: gd.concat([x, y]) * (gd.concat([x, y]) @ floats("k")), "[k]"),
    ],
)
def test_what_is_required_holds_for_the_readers(graph, build, shape):
    assert str(build(floats(n), floats(m)).shape) == shape


def test_a_requirement_is_shown_once(graph):
    with_table(with_table(floats(n)))
    assert str(graph).count("requires") == 1 and "# requires n <= 512\n" in str(graph)


def test_facts_do_not_reach_ops_that_can_run_without_them(graph, backend):
    x, y, pred = floats(n), floats(m), gd.placeholder(gd.bool, ())
    product = x @ y
    inside = gd.cond(pred, lambda: x @ y, lambda: 0.0)
    with graph.scope.with_control_dependencies([product]):
        after = x + y
    never = gd.scan(lambda total, _: (total + x @ y, None), 0.0, length=0)[0]
    free = [x + y, x * inside + y, x * never + y]
    for each in (*free, after, x * gd.function(gd.matmul)(x, y) + y):
        assert str(each.shape) == "[broadcast(m, n)]"
    results = gd.Session(graph, backend).run(free, {x: [1], y: [1, 2, 3], pred: False})
    assert [each.tolist() for each in results] == [[2, 3, 4], [1, 2, 3], [1, 2, 3]]


def test_a_feed_at_an_inner_tensor_is_held_to_what_was_assumed(graph, backend):
    x, y = floats(n), floats(m)
    product = x @ y
    total = x * product + y
    session = gd.Session(graph, backend)
    assert_same(session.run(total, {product: 2, x: [1, 2], y: [1, 1]}), [3, 5])
    message = "(?s)counts on m == n, and in this run m = 3, n = 1.*MatMul requires n == m"
    with pytest.raises(gd.InvalidArgumentError, match=message):
        session.run(total, {product: 2, x: [1], y: [1, 2, 3]})
    # The name that stands for another has its value even if no feed has it.
    scaled = y * product
    assert_same(session.run(gd.ones(scaled.shape), {product: 2, y: [1, 1]}), [1, 1])


def test_an_assumption_waits_for_a_size_that_data_decides(graph, backend):
    x, y = floats(n), floats(m)
    kept = x[x > 0]
    product = kept @ y
    total = kept * product + y
    session = gd.Session(graph, backend)
    assert_same(session.run(total, {product: 2, x: [1, -1, 2], y: [1, 1]}), [3, 5])
    with pytest.raises(gd.InvalidArgumentError, match=r"BooleanMask\.1"):
        session.run(total, {product: 2, x: [1, -1], y: [1, 1]})


def test_edits_infer_again(graph):
    x, y = floats(n, name="x"), floats(m, name="y")
    product = x @ y
    total = x * product + y
    for edited in (gd.replace(graph, {product: 2.0}), gd.extract([product], [total])):
        assert str(edited.output(total.name).shape) == "[broadcast(m, n)]"
        feeds = {"x": [1], "y": [1, 2, 3], product.name: 2}
        assert_same(gd.Session(edited, "numpy").run(total.name, feeds), [3, 4, 5])


def test_a_gradient_keeps_the_shape_of_its_tensor(graph):
    x, y = floats(n), floats(m)
    assert [str(g.shape) for g in gd.gradients(gd.tanh(x @ y), [x, y])] == ["[n]", "[m]"]


def test_sizes_that_the_release_wrote_out_in_full_still_load():
    graph = gd.loads(
        text(
            "x: float32[n] = Placeholder()",
            "table: float32[512] = Const(value=1)",
            "Slice: float32[min(n, 512)] = Slice(table, key=[:n])",
            "Add: float32[broadcast(n, min(n, 512))] = Add(x, Slice)",
            "y: float32[broadcast(n, min(n, 512))] = Reshape(Add, [broadcast(n, min(n, 512))])",
            "z: float32[min(n, 9223372036854775807)] = Slice(x, key=[:9223372036854775807])",
        )
    )
    assert str(graph.output("Add").shape) == str(graph.output("z").shape) == "[n]"
    assert_same(gd.Session(graph, "numpy").run("y", {"x": [1, 2]}), [2, 3])


def test_a_long_size_is_written_once(graph):
    y = x = floats(n)
    for layer in range(12):
        y = gd.tanh(y[layer::2] + floats(f"width{layer}"))
    written = gd.dumps(graph)
    assert len(str(y.shape)) > 400 and max(map(len, written.splitlines())) < 300
    assert written.count("size $1 = ") == 1 and gd.dumps(gd.loads(written)) == written
    assert gd.loads(written).output(y.name).shape == y.shape != x.shape
    assert max(map(len, str(gd.summarize(graph)).splitlines())) <= 100


@pytest.mark.parametrize(
    ("build", "wanted"),
    [
        (lambda x, y: x + 1, "[]"),
        (lambda x, y: with_table(with_table(x)), "[n <= 512]"),
        (lambda x, y: gd.max(x) + x[4] + gd.sum(gd.top_k(x, 3).values), "[n >= 5]"),
        (lambda x, y: gd.sum(gd.split(x, 2)[0]) + gd.split(x, 3)[0], "[n % 6 == 0]"),
        (lambda x, y: x[::2] @ gd.ones(4), "[n >= 7, n <= 8]"),
        (lambda x, y: gd.sum(x + y) + x @ y, "[n == m]"),
        (lambda x, y: gd.sum(x + y) + x[1] + y[1], "[n >= 2, n == m]"),
        (lambda x, y: gd.reshape(x[:, None] + y, [n * m, -1]), "[m >= 1, n >= 1]"),
        (lambda x, y: floats(gd.dim("k", 1, 9))[3], "[k >= 4, k <= 9]"),
        (lambda x, y: gd.arange(floats(gd.dim("k", max=5)).shape[0]), "[k <= 5]"),
        (lambda x, y: gd.function(lambda z: z[2])(x), "[n >= 3]"),
        (lambda x, y: gd.cond(n > 2, lambda: x[2], lambda: 0.0), "[]"),
        (lambda x, y: gd.ensure_shape(x[x > 0], ["kept"])[2], "[]"),
        (lambda x, y: gd.ensure_shape(floats(None, name="z"), ["k"])[2], "[?z.0 >= 3]"),
    ],
)
def test_requirements_are_solved_and_without_repeats(graph, build, wanted):
    assert str(gd.requirements([build(floats(n), floats(m))])) == wanted


def test_a_requirement_has_its_ops(graph):
    x = floats(n)
    ends = [with_table(x), with_table(-x), x + gd.zeros(600)[:n], x[0]]
    lower, upper = gd.requirements(ends)
    assert (lower.ops, upper.ops) == ((ends[3].op,), (ends[0].op, ends[1].op))
    assert (upper.holds({"n": 512}), upper.holds({"n": 513})) == (True, False)
    with pytest.raises(gd.InvalidArgumentError, match="n <= 512 needs a value for n"):
        upper.holds({})
    with pytest.raises(gd.ValidationError, match="no sizes satisfy them together"):
        gd.requirements([ends[0], x[512]])


@pytest.mark.parametrize("seed", range(4))
def test_random_programs_have_the_sizes_that_numpy_gives(seed):
    assert sum(Program(100 * seed + each).check() for each in range(25)) > 200


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1, 5))
def test_random_programs_are_stored_and_compiled(seed):
    for each in range(1000 * seed, 1000 * seed + 150):
        program = Program(each)
        written = gd.dumps(program.graph)
        assert gd.dumps(gd.loads(written)) == written
        assert program.check(backend="jax" if each % 5 == 0 else "numpy")


@pytest.mark.parametrize("wrong", ["a: float32[77*n] = Add(x, y)", "a: float32[k] = MatMul(w, y)"])
def test_a_wrong_size_in_version_1_is_still_refused(wrong):
    inputs = ["x: float32[n] = Placeholder()", "y: float32[m] = Placeholder()"]
    with pytest.raises(gd.LoadError, match="not the type written here"):
        gd.loads(text(*inputs, "w: float32[n, n] = Placeholder()", wrong))


def test_a_gradient_is_right_or_refused_after_an_edit_lifts_a_requirement(graph):
    x, y, w = floats(n, name="x"), floats(m, name="y"), gd.constant(np.ones(3, np.float32))
    (slope,) = gd.gradients(gd.mean(x * (x @ w)), [x])
    wider = gd.Session(gd.replace(graph, {w: np.ones(4)}), "numpy")
    assert_same(wider.run(slope.name, {"x": np.ones(4)}), [2, 2, 2, 2])
    product = x @ y
    (slope,) = gd.gradients(gd.mean(y * gd.stop_gradient(product)), [y])
    cut = gd.Session(gd.replace(graph, {product: 2.0}), "numpy")
    assert_same(cut.run(slope.name, {"x": [1, 1], "y": [1, 1]}), [1, 1])
    with pytest.raises(gd.InvalidArgumentError, match=r"must have shape \[1\]"):
        cut.run(slope.name, {"x": [1], "y": [1, 1]})
