"""cond, while_loop, scan and function."""

import threading

import numpy as np
import pytest
from helpers import assert_same, floats, next_line, run, text

import graphdsl as gd


def collatz(n):
    def step(n, count):
        return gd.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1), count + 1

    return gd.while_loop(lambda n, count: n != 1, step, (n, 0))[1]


def running_sums(xs, **options):
    return gd.scan(lambda total, x: (total + x, total + x), gd.zeros(xs.shape[1:]), xs, **options)


@gd.function
def affine(x, scale=2.0):
    return {"y": x * scale + 1, "none": None}


def test_a_branch_in_a_loop(backend):
    assert run(backend, collatz, 27) == 111 and run(backend, collatz, 1) == 0


@pytest.mark.parametrize("rows", [0, 1, 4])
def test_scan(backend, rows):
    xs = np.arange(rows * 3.0, dtype=np.float32).reshape(rows, 3)
    (total, ys), (_, backwards) = run(
        backend, lambda x: [running_sums(x), running_sums(x, reverse=True)], xs
    )
    assert_same(total, xs.sum(0))
    assert_same(ys, xs.cumsum(0))
    assert_same(backwards, xs[::-1].cumsum(0)[::-1])


def test_structures_pass_through(backend):
    def model(x):
        state, ys = gd.scan(
            lambda s, _: ({"b": s["b"] + 1, "a": s["a"] * 2}, (None, s["b"])),
            {"a": x, "b": 0},
            length=x.shape[0],
        )
        return state, ys[1], gd.cond(x[0] > 0, lambda: [0, x], lambda: (x[0], -x))

    state, ys, picked = run(backend, model, [1.0, 2, 3])
    assert (state["a"].tolist(), state["b"], ys.tolist()) == ([8, 16, 24], 3, [0, 1, 2])
    assert picked[0].dtype == np.float32 and picked[1].tolist() == [1, 2, 3]


def test_eager_mode_runs_them_as_python():
    with gd.Eager():
        assert int(collatz(gd.constant(27))) == 111
        assert_same(running_sums(gd.ones((3, 1)), reverse=True)[1].as_tensor(), [[3], [2], [1]])
        assert float(affine(gd.constant(2.0))["y"]) == 5
        for make in (
            lambda: gd.variable(1),
            gd.random.uniform,
            lambda: gd.gradients(gd.ones(1), []),
        ):
            with pytest.raises(gd.UnimplementedError):
                make()


@pytest.mark.parametrize("env", [gd.Eager, gd.Graph])
@pytest.mark.parametrize(
    ("changed", "cause"),
    [
        (lambda x: gd.stack([x, x]), r"starts as float32\[1\] and becomes float32\[2, 1\]"),
        (lambda x: gd.astype(x, gd.int32), r"starts as float32\[1\] and becomes int32\[1\]"),
        (lambda x: {"x": x}, "keeps its structure"),
    ],
)
def test_a_state_that_changes_is_refused_in_eager_mode_as_in_a_graph(env, changed, cause):
    with env():
        with pytest.raises(gd.ValidationError, match=cause):
            gd.while_loop(lambda i, x: i < 1, lambda i, x: (i + 1, changed(x)), (0, gd.ones(1)))
        with pytest.raises(gd.ValidationError, match=cause):
            gd.scan(lambda x, _: (changed(x), None), gd.ones(1), length=1)


def test_eager_steps_must_give_one_structure():
    with gd.Eager(), pytest.raises(gd.ValidationError, match="None and tensor"):
        gd.scan(lambda _, x: (None, x if x else None), None, gd.arange(2))


def test_a_function_is_traced_once_for_each_type(graph, backend):
    traces, offset = [], floats(name="offset")

    @gd.function
    def shifted(x):
        traces.append(x.type)
        return affine(x)["y"] + offset

    x = floats("n", name="x")
    y = shifted(shifted(x)) + gd.cond(offset > 0, lambda: shifted(x), lambda: x) + shifted(offset)
    assert len(traces) == 2 and str(graph).count("region shifted") == 2
    assert_same(gd.Session(graph, backend).run(y, {x: [1], offset: 10}), [37 + 13 + 31])
    assert gd.to_stablehlo([x, offset], [y], {"n": 1}).count("func.func private") == 4
    assert affine(x, scale=3.0)["y"].op.attrs["body"] is not affine(x)["y"].op.attrs["body"]


def test_they_lower_to_stablehlos_own_control_flow(graph):
    n = gd.placeholder(gd.int32, ())
    module = gd.to_stablehlo([n], [collatz(n)])
    assert (
        '"stablehlo.while"' in module and '"stablehlo.if"' in module and "custom_call" not in module
    )


def test_a_requirement_fails_only_if_its_region_runs(graph, backend):
    x, pred = floats("n"), gd.placeholder(gd.bool, ())
    by_size, by_value = (
        gd.cond(p, lambda: gd.top_k(x, 3)[0], lambda: gd.zeros(3)) for p in (x.shape[0] >= 3, pred)
    )
    never = gd.while_loop(lambda y: pred, lambda y: (y + gd.reshape(x, (5,))[0],), (1.0,))[0]
    gd.validate(graph)
    session = gd.Session(graph, backend)
    found = session.run([by_size, by_value, never], {x: [1, 2], pred: False})
    assert [each.tolist() for each in found] == [[0, 0, 0], [0, 0, 0], 1]
    assert_same(session.run(by_size, {x: [1, 2, 3, 4]}), [4, 3, 2])
    with pytest.raises(
        gd.InvalidArgumentError, match=r"if_true/TopK: k is 3, but the last axis is only 2"
    ):
        session.run(by_value, {x: [1, 2], pred: True})


def test_a_failed_check_ends_a_loop(backend):
    with pytest.raises(gd.InvalidArgumentError, match=r"While/body/Index: index 3 is out of range"):
        run(
            backend,
            lambda x: gd.while_loop(lambda i, y: True, lambda i, y: (i + 1, x[i]), (0, x[0])),
            [1, 2, 3],
        )


def test_host_ops_run_in_order_inside_a_device_loop(graph, backend):
    seen = []

    def note(i, wide):
        seen.append((int(i), int(wide)))
        if i == 4:
            raise KeyError("enough")
        return wide + 1

    def step(i, wide):
        gd.py_func(lambda: seen.append("unused") or True, [], gd.bool, ())
        return i + 1, gd.py_func(note, [i, wide], gd.int64, ())

    limit = gd.placeholder(gd.int32, ())
    _, last = gd.while_loop(lambda i, wide: i < limit, step, (0, np.int64(2**40)))
    session = gd.Session(graph, backend)
    assert session.run(last, {limit: 2}) == 2**40 + 2
    assert seen == ["unused", (0, 2**40), "unused", (1, 2**40 + 1)]
    with pytest.raises(gd.InvalidArgumentError, match="enough"):
        session.run(last, {limit: 9})
    assert len(seen) == 4 + 10


def test_the_host_drives_a_region_whose_sizes_come_from_data(backend):
    def model(x):
        def above(limit):
            return x[x > limit]

        sums = gd.scan(lambda _, limit: (None, gd.sum(above(limit))), None, x)[1]
        return (
            sums,
            gd.cond(x[0] > 0, lambda: above(1.0), lambda: x) * 2,
            gd.cond(x[0] > 0, lambda: "yes", lambda: "no"),
        )

    sums, kept, word = run(backend, model, [1.0, 2, 3])
    assert (sums.tolist(), kept.tolist(), word) == ([5, 3, 0], [4, 6], b"yes")


def test_unknown_ranks_and_other_devices(graph, backend):
    x = gd.placeholder(gd.float32, None)

    def step(i, y):
        with gd.current_scope().with_device(1):
            return i + 1, y * 2

    _, y = gd.while_loop(lambda i, y: i < 3, step, (0, x))
    assert_same(gd.Session(graph, backend).run(affine(y)["y"], {x: [[1]]}), [[17]])


def endless():
    return gd.while_loop(lambda i: i >= 0, lambda i: (i * 1,), (1,))[0]


def test_a_timeout_or_close_ends_an_endless_loop(graph, backend):
    nested = gd.scan(lambda c, _: (c + endless(), None), 0, length=2)[0]
    session = gd.Session(graph, backend)
    for fetch in (endless(), nested):
        with pytest.raises(gd.DeadlineExceededError):
            session.run(fetch, timeout=0.3)
    threading.Timer(0.2, session.close).start()
    with pytest.raises(gd.CancelledError):
        session.run(nested)


def test_a_long_loop_is_right_across_its_pauses():
    assert (
        run(
            "jax",
            lambda n: gd.while_loop(lambda i, s: i < n, lambda i, s: (i + 1, s + i % 3), (0, 0))[1],
            900_000,
        )
        == 900_000
    )


REFUSED = {
    "branch types": (
        lambda x: gd.cond(True, lambda: x, lambda: x[None]),
        r"if_true gives float32\[3\] and if_false gives float32\[1, 3\]",
    ),
    "branch dtypes": (lambda x: gd.cond(True, lambda: x, lambda: x > 0), "cast one"),
    "branch structure": (
        lambda x: gd.cond(True, lambda: (x, x), lambda: x),
        r"gives \(tensor, tensor\) and if_false gives tensor",
    ),
    "predicate": (lambda x: gd.cond(x > 0, lambda: x, lambda: x), "(?s)bool scalar.*gd.any"),
    "not a function": (lambda x: gd.cond(True, x, x), "if_true must be a function"),
    "state with another rank": (
        lambda x: gd.while_loop(lambda y: True, lambda y: gd.stack([y, y]), (x,)),
        r"item 0 starts as float32\[3\] and becomes float32\[2, 3\]",
    ),
    "lost state": (
        lambda x: gd.while_loop(lambda a, b: True, lambda a, b: a, (x, x)),
        "keeps its structure",
    ),
    "bare state": (lambda x: gd.while_loop(None, None, x), r"write \(x,\)"),
    "loop test": (
        lambda x: gd.while_loop(lambda y: y, lambda y: y, (x,)),
        "what keep_going gives must be a bool scalar",
    ),
    "state as one": (
        lambda x: gd.while_loop(lambda s: True, lambda s: s, (x, x)),
        r"keep_going\(state\[0\], state\[1\]\)",
    ),
    "tensor length": (
        lambda x: gd.scan(lambda c, _: (c, None), x, length=x),
        "a size is an integer",
    ),
    "negative length": (
        lambda x: gd.scan(lambda c, _: (c, None), x, length=-1),
        "cannot be negative",
    ),
    "no pair": (lambda x: gd.scan(lambda c, row: c, x, x), "must return a pair"),
    "lengths": (
        lambda x: gd.scan(lambda c, row: (c, None), x, (x, x[1:])),
        "first axes of xs must be equal",
    ),
    "inner placeholder": (
        lambda x: gd.function(lambda y: gd.placeholder("int8"))(x),
        "cannot be made inside",
    ),
    "inner variable": (
        lambda x: gd.cond(True, lambda: gd.variable(1), lambda: 1),
        "cannot be made inside",
    ),
    "endless recursion": (lambda x: recursive(x), "nest at most 32 deep"),
}


@gd.function
def recursive(x):
    return recursive(x)


@pytest.mark.parametrize(("build", "message"), REFUSED.values(), ids=REFUSED)
def test_refused(graph, build, message):
    with pytest.raises(gd.ValidationError, match=message) as caught:
        build(floats(3))
    assert caught.value.diagnostics[0].file == __file__ and gd.current_scope().env is graph


def test_a_value_cannot_escape_its_region(graph):
    leaked = []
    line = next_line()
    gd.cond(True, lambda: leaked.append(gd.ones(2)), lambda: None)
    message = rf"'Cond/if_true/Full'.* cannot leave its branch, loop or function .*:{line}"
    for use in (
        lambda: leaked[0] + 1,
        lambda: gd.cond(True, lambda: 1.0, lambda: leaked[0]),
        lambda: gd.Session(graph, "numpy").run(leaked),
    ):
        with pytest.raises(gd.GraphError, match=message):
            use()


def test_validation_reports_the_faults_inside_and_none_that_follow():
    with gd.Graph(defer_errors=True) as graph:
        x = floats(3)
        y = gd.cond(True, lambda: x + gd.ones(4), lambda: gd.exp(x > 0))
        z = gd.cond(True, lambda: x, lambda: x[None])
        gd.while_loop(lambda s: True, lambda s: s @ gd.ones((7, 7)), (y + z,))
    for each in (graph, gd.loads(gd.dumps(graph))):
        with pytest.raises(gd.ValidationError) as caught:
            gd.validate(each)
        assert [d.op_name for d in caught.value.diagnostics] == [
            "Cond/if_true/Add",
            "Cond/if_false/Exp",
            "Cond_1",
        ]


def test_deep_nesting(backend):
    def nest(x, depth):
        if not depth:
            return x * 2
        kinds = [
            lambda: gd.cond(x > 0, lambda: nest(x, depth - 1), lambda: x),
            lambda: gd.scan(lambda c, _: (nest(c, depth - 1), None), x, length=1)[0],
        ]
        return kinds[depth % 2]()

    assert run(backend, lambda x: nest(x, 32), 1.0) == 2


LOOP = text(
    "x: float32[n] = Placeholder()",
    "region Scan/step",
    "  carry: float32[] = Parameter()",
    "  x: float32[] = Parameter()",
    "  Add: float32[] = Add(carry, x)",
    "  return Add, carry",
    "Scan: (float32[], float32[n]) = Scan([Const], [x], [], step=@Scan/step)",
).replace("region", "Const: float32[] = Const(value=0.0)\nregion")


def test_regions_in_the_text_form(graph):
    gd.scan(lambda carry, x: (carry + x, carry), 0.0, floats("n", name="x"))
    assert gd.dumps(graph) == LOOP
    assert_same(gd.Session(gd.loads(LOOP), "numpy").run("Scan:1", {"x": [1, 2, 3]}), [0, 1, 3])
    for length in range(len(LOOP) - 1):
        with pytest.raises(gd.LoadError):
            gd.loads(LOOP[:length])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("Add(carry, x)", "Add(carry, Const)", "'Const' is outside the region"),
        ("@Scan/step", "@step", "no region called 'step'"),
        ("  return Add, carry\n", "", "no op is called|outside the region"),
        ("x: float32[] = Parameter", "x: float32[] = Placeholder", "cannot be made inside"),
        ("region Scan/step\n", "".join(f"region r{i}\n" for i in range(10_000)), "nest at most 32"),
        ("[Const], [x], []", "[], [x], []", "step has 2 parameters, but is given 1"),
    ],
    ids=lambda each: each[:20],
)
def test_bad_regions_in_text(old, new, message):
    with pytest.raises(gd.GraphError, match=message):
        gd.validate(gd.loads(LOOP.replace(old, new)))


def test_edits_reach_into_regions(graph):
    x, w = floats("n", 2, name="x"), gd.constant(np.eye(2, dtype=np.float32), name="w")

    def step(carry, row):
        gd.tanh(row)
        return carry, affine(gd.exp(row @ w) + gd.exp(row @ w))["y"]

    y = gd.identity(gd.scan(step, None, x)[1], name="y")
    wider = gd.replace(graph, {w: np.zeros((2, 5))})
    assert_same(gd.Session(wider, "numpy").run("y", {"x": [[1, 2]]}), [[5] * 5])
    simple = gd.simplify(graph, [y])
    assert sorted(op.type for op in gd.diff_graphs(graph, simple).removed) == [
        "Exp",
        "MatMul",
        "Tanh",
    ]
    (twice,) = gd.inline(graph, {"x": y}, ["y"])
    assert len(gd.loads(gd.dumps(graph))) == len(graph) and str(twice.shape) == "[n, 2]"
    assert gd.summarize(simple).total.flops == gd.dim("n") * (8 + 2 + 2 + 4)
    assert "<b>carry" not in gd.draw(simple).dot and "<b>Exp</b>" in gd.draw(simple).dot


def test_a_diff_sees_a_regions_results():
    found = gd.diff_graphs(
        gd.loads(LOOP), gd.loads(LOOP.replace("return Add, carry", "return Add, Add"))
    )
    assert [change.differences for change in found.changed] == [
        {"step": ("(carry, x) gives (Add, carry)", "(carry, x) gives (Add, Add)")}
    ]


@pytest.mark.parametrize(
    "kind", [float, np.float64, np.float32, np.float16, gd.bfloat16.dtype.type]
)
def test_the_two_zeros_do_not_share_a_trace(graph, kind):
    inverse = gd.function(lambda zero: 1 / gd.constant(zero, gd.float32))
    found = gd.Session(graph, "numpy").run([inverse(kind(0.0)), inverse(kind(-0.0))])
    assert found == [np.inf, -np.inf]


def test_a_trace_is_not_shared_by_arguments_that_look_different(graph):
    first = gd.function(lambda items: next(iter(items.values())))
    a, b = gd.constant(1), gd.constant(2)
    assert gd.Session(graph, "numpy").run([first({"a": a, "b": b}), first({"b": b, "a": a})]) == [
        1,
        2,
    ]
