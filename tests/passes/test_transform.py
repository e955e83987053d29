"""`transform`, what a pass can ask of an op, and a session's pipeline."""

import copy
import pickle

import numpy as np
import pytest
from helpers import assert_same, floats, text

import graphdsl as gd
from graphdsl import ops


def run(graph, fetch, **feeds):
    return gd.Session(graph, "numpy").run(getattr(fetch, "name", fetch), feeds)


def test_consumers(graph):
    x = floats("n")
    square, sizes = x * x, gd.shape(x)
    assert x.consumers == (square.op, sizes.op) and square.consumers == ()
    ones, branch = gd.ones(sizes), gd.cond(x[0] > 0, lambda: -square, lambda: square)
    assert (sizes.consumers, square.consumers) == ((ones.op,), (branch.op,))
    assert [op.type for op in copy.deepcopy(sizes).consumers] == ["Full"]
    v = gd.variable(1.0)
    v.assign(v + 1)
    assert [op.type for op in v.consumers] == ["ReadVariable", "Assign"]


def test_a_copy_knows_which_optional_input_it_has(graph):
    x = floats(3, name="x")
    with graph.scope.with_control_dependencies([guard := -x]).with_device(0).with_metadata(a=1):
        low, high = gd.clip(x, min=1), gd.clip(x, max=1)
    assert [name for name, given in high.op.named_inputs.items() if given is None] == ["min"]
    copies = [each.op.copy(graph.scope, x=guard) for each in (low, high)]
    results = run(graph, [op.outputs[0] for op in copies], x=[-2, -1, 0])
    assert [each.tolist() for each in results] == [[2, 1, 1], [1, 1, 0]]
    new = copies[0]
    assert (new.control_inputs, new.device, new.line) == ((guard.op,), 0, low.op.line)
    assert new.metadata == {"a": 1}
    with pytest.raises(gd.ValidationError, match="unexpected keyword argument 'axis'"):
        new.copy(graph.scope, axis=1)
    with pytest.raises(gd.ValidationError, match="belongs to another graph"):
        new.copy(gd.Graph().scope)


def origins(graph):
    return [(op.name, repr(op.scope), str(op.location), op.metadata) for op in graph.operations]


def test_scopes_locations_and_metadata_survive_files_and_passes(graph, tmp_path):
    odd = 'é "#\n\\'
    with gd.name_scope("a").with_location(odd, 3).with_metadata(node=odd, ids=[1, 2.5, None]):
        x = floats("n", name="x")
        with gd.name_scope("b").with_metadata(layer=np.int8(2)):
            y = gd.cond(gd.sum(x) > 0, lambda: -x, lambda: x)
    assert y.op.metadata == {"node": odd, "ids": (1, 2.5, None), "layer": 2}
    assert y.op.spec.regions[0].operations[-1].metadata == y.op.metadata
    assert gd.constant(1).op.file == __file__
    graph = gd.extract([], [y])
    gd.save(graph, tmp_path / "g.safetensors")
    others = [
        gd.loads(gd.dumps(graph)),
        gd.load(tmp_path / "g.safetensors"),
        pickle.loads(pickle.dumps(graph)),
        gd.simplify(graph, [y.name]),
        gd.replace(graph, {}),
        gd.transform(graph, lambda op, inputs: None, [y.name]),
    ]
    assert all(origins(each) == origins(graph) for each in others)
    with others[0].operation(y.op.name).scope:
        assert gd.sum(others[0].output(y.name)).name == "a/b/Sum_1:0"


def test_errors_point_to_the_given_location(graph):
    with graph.scope.with_location("model.txt", 12):
        x, y = floats("n", name="x"), floats("m", name="y")
        product = x @ y
        for bad in (lambda: gd.ones(2) + gd.ones(3), lambda: gd.sum(x, axis="a")):
            with pytest.raises(gd.ValidationError, match=r"^model\.txt:12: "):
                bad()
    with pytest.raises(gd.InvalidArgumentError, match=r"^model\.txt:12: MatMul"):
        run(gd.loads(gd.dumps(graph)), product, x=[1], y=[1, 2])


@pytest.mark.parametrize(
    ("ending", "message"),
    [
        ('from "a"', "a location is written as"),
        ('from ["a", -1]', "a file's name and a line"),
        ("with [1]", "metadata is written as"),
        ('with {"a": {}}', "must be a string, a number"),
        ('with {"a": ', "not JSON"),
        ("with " + "[" * 10**5, "not JSON"),
    ],
    ids=range(6),
)
def test_bad_origins_in_a_file(ending, message):
    with pytest.raises(gd.LoadError, match=f"<text>:2.*{message}"):
        gd.loads(text(f"x: float32[] = Placeholder() {ending}"))


def test_a_pass_may_change_dtypes(graph):
    x = floats(2, name="x")
    y, _ = gd.scan(lambda c, _: (gd.tanh(c) * 2, None), x + 1, length=2)
    seen = []

    def widen(op, inputs):
        seen.extend(each.dtype for each in inputs)
        if op.is_a(ops.Placeholder, ops.Const) and op.outputs[0].dtype is gd.float32:
            return gd.astype(op.outputs[0], gd.float64)
        return None

    new = gd.transform(graph, widen, [y])
    assert gd.float32 not in seen and new.output("x").dtype is gd.float32
    expected = np.tanh(np.tanh(np.array([1.0, 2.0])) * 2) * 2
    np.testing.assert_allclose(run(new, y, x=[0, 1]), expected, rtol=1e-14, strict=True)


def test_a_pass_may_wrap_copy_and_add_state(graph):
    x = floats(2, name="x")
    y = gd.sum(gd.log(x * gd.constant([1.0, 2.0], name="w")), axis=0)

    def visit(op, inputs):
        if op.name == "w":
            return gd.variable(op.attrs["value"], name="weights")
        if op.is_a(ops.Log):
            return gd.check_numerics(op.outputs[0], "log")
        return op.copy(gd.current_scope(), keepdims=True) if op.is_a(ops.Sum) else None

    new = gd.transform(graph, visit, [y])
    assert new.operation("weights").type == "Variable" and new.operation("Log").line == y.op.line
    np.testing.assert_allclose(run(new, y, x=[1, 1]), [np.log(2)], rtol=1e-6)
    with pytest.raises(gd.InvalidArgumentError, match="log"):
        run(new, y, x=[-1, 1])


def test_a_pass_may_reuse_what_it_built_and_drop_ops(graph):
    x, v = floats(2, name="x"), gd.variable(0, name="v")
    first, second, step = gd.exp(x), gd.exp(x), gd.group(v.assign_add(1))
    built = []

    def visit(op, inputs):
        if op.is_a(ops.Exp):
            built.append(built[0] if built else gd.cond(x[0] > 0, lambda: -x, lambda: x))
            return built[0]
        return [] if op is step else None

    new = gd.transform(graph, visit, [first, second, step])
    session = gd.Session(gd.loads(gd.dumps(new)), "numpy")
    results = session.run([first.name, second.name, step.name], {"x": [1, 2]})
    assert_same(np.stack(results[:2]), [[-1, -2]] * 2)
    assert session.run("v") == 1 and str(new).count("Cond(") == 1


@pytest.mark.parametrize(
    ("give", "message"),
    [
        (lambda x, later: [x, x], "it has 1 results, but visit.. gave 2"),
        (lambda x, later: later, "cannot use 'Add', which comes later"),
        (lambda x, later: x[:2], "sizes must be equal"),
    ],
)
def test_bad_visits(graph, give, message):
    x = floats(3)
    y = gd.exp(x) + x
    with pytest.raises(gd.ValidationError, match=message):
        gd.transform(graph, lambda op, inputs: give(x, y) if op.type == "Exp" else None, [y])


DOUBLE = gd.Rule(lambda x: gd.exp(x), lambda x: x * 2)  # wrong, so that it shows


def test_a_pipeline_can_be_read_shortened_and_added_to(graph, backend, tmp_path, monkeypatch):
    x, v = floats("n", name="x"), gd.variable(1.0, name="v")
    inner = x * 1
    step = v.assign_add(gd.sum(gd.exp(inner)))
    assert gd.Session(graph, backend).pipeline == gd.DEFAULT_PIPELINE
    shorter = gd.Session(graph, backend, optimize={"quick_compile": False}).pipeline
    assert set(gd.DEFAULT_PIPELINE) - set(shorter) == {"quick_compile"}
    session = gd.Session(graph, backend, optimize=[gd.simplify, DOUBLE, *shorter])
    monkeypatch.setenv("GRAPHDSL_DUMP", str(tmp_path))
    assert session.run(step, {x: [1, 2]}) == 7
    dumped = {path.name: path.read_text() for path in sorted((tmp_path / "0001").iterdir())}
    assert list(dumped) == ["0-built.gdsl", "1-simplify.gdsl", "2-rewrite.gdsl"]
    assert [("= Multiply(" in each, "= Exp(" in each) for each in dumped.values()] == [
        (True, True),
        (False, True),
        (True, False),
    ]
    assert session.run([step.op, inner, v], {inner: [1]})[::2] == [None, 9]
    assert session.compile([x], [step])(np.ones(1, "f4"))[0] == 11
    session.save(tmp_path / "state")
    plain = gd.Session(graph, backend)
    plain.restore(tmp_path / "state")
    assert plain.run(v) == 11


def test_a_pipeline_keeps_iterators_random_numbers_and_errors(graph, backend):
    v, x = gd.variable(0, dtype=gd.int64), floats("n")
    iterator = gd.data.range(3).make_iterator()
    fetches = [v.assign_add(iterator.get_next()), gd.random.uniform([2]) * 1]
    results = []
    for optimize in (False, [gd.simplify]):
        session = gd.Session(graph, backend, seed=1, optimize=optimize)
        session.run(iterator.initializer)
        results.append([[each.tolist() for each in session.run(fetches)] for _ in range(3)])
        with pytest.raises(gd.InvalidArgumentError, match=r"test_transform\.py.*Slice"):
            session.run(x[3] * 1, {x: [1]})
    assert results[0] == results[1]


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ("banana", "optimize is a bool, a list"),
        (lambda graph, outputs: None, "must return a Graph"),
        (lambda graph, outputs: gd.Graph(), "has lost the output 'Const:0'"),
    ],
)
def test_bad_pipelines(graph, step, message):
    with pytest.raises(gd.InvalidArgumentError, match=message):
        gd.Session(graph, "numpy", optimize=[step]).run(gd.constant(1))


def test_a_pipeline_still_checks_what_was_assumed_of_a_feed(graph):
    a, b = floats("n"), floats("m")
    y = b * (product := a @ b)
    session = gd.Session(graph, "numpy", optimize=[gd.simplify])
    with pytest.raises(gd.InvalidArgumentError, match="counts on m == n"):
        session.run(gd.sum(y) / y.shape[0], {a: [1, 1], b: [1, 1, 1, 1], product: 1})
