"""check_pass and its shrinker, on passes that are right and passes that are not."""

import traceback

import numpy as np
import pytest
from faulty_passes import FAULTY, adding_zero, dropping, pasted, rewriting
from hypothesis import strategies as st

import graphdsl as gd
from graphdsl import ops
from graphdsl.ir.traversal import nested
from graphdsl.testing import Case, assert_same_results, check_pass, outcomes
from graphdsl.testing.pass_graphs import pass_cases
from graphdsl.testing.pass_trials import hold
from graphdsl.testing.shrinker import op_count


def case_of(build, value, shape=None, **dims):
    with gd.Graph() as graph:
        x = gd.placeholder(value.dtype, value.shape if shape is None else shape, name="x")
        return Case(graph, {x: value}, [build(x)], dims, {})


def hold_on(case, function, approximate=False):
    return hold(st.just(case), function, approximate=approximate, max_examples=1)


def smallest(case, function, words=None, approximate=False):
    with pytest.raises(AssertionError, match=words) as caught:
        hold_on(case, function, approximate)
    return pasted(caught.value)


ROWS = np.arange(12, dtype=np.float32).reshape(3, 4)


@pytest.mark.slow
@pytest.mark.parametrize("name", FAULTY)
def test_a_faulty_pass_is_caught_with_a_small_case(name):
    with pytest.raises(AssertionError, match="The smallest case") as caught:
        check_pass(FAULTY[name])
    # The pass did not merely raise: its graph gives other results, or fails to run.
    assert caught.value.__cause__ is None or "the new graph fails" in str(caught.value)
    names = pasted(caught.value)
    graph, feeds, outputs = names["graph"], names["feeds"], names["outputs"]
    assert op_count(graph) <= 4 and all(value.size <= 4 for value in feeds.values())
    with pytest.raises(AssertionError) as again:
        new = FAULTY[name](graph, list(map(graph.output, outputs)))
        gd.validate(new)
        assert_same_results(graph, new, feeds, outputs=outputs)
    assert "The smallest case" in str(again.value)


@pytest.mark.slow
def test_simplify_is_right():
    check_pass(gd.simplify)


def test_the_sign_of_the_zero_decides_whether_adding_it_does_nothing():
    case = case_of(lambda x: gd.tanh(x + 0.0) + -0.0, ROWS)
    assert hold_on(case, adding_zero(negative=True)).compared == 1
    names = smallest(case, adding_zero(negative=False), r"is -0\.0 in the new graph")
    assert op_count(names["graph"]) == 1 and names["feeds"]["x"].shape == ()


def test_ops_narrows_the_graphs():
    seen = set()

    def recording(graph, outputs):
        seen.update(op.type for op in graph.operations)
        return gd.simplify(graph, outputs)

    check_pass(recording, ops=[ops.AssignAdd, ops.Tanh], max_examples=16)
    assert seen - {"Const", "Placeholder", "Variable"} == {"AssignAdd", "Tanh"}


def test_a_pass_that_changes_nothing_is_not_tested():
    with pytest.raises(AssertionError, match=r"changed none of 5 graphs(.|\n)*hint: .*ops="):
        check_pass(dropping(ops.Transpose), ops=[ops.Exp], max_examples=5)


def test_the_graphs_have_what_passes_look_for():
    found = set()

    def note(case, graph):
        operations = graph.operations
        found.update(op.type for op in nested(operations))
        uses = [(op.spec, op.inputs) for op in operations if op.inputs]
        features = {
            "repeat": len(set(uses)) < len(uses),
            "control": any(op.control_inputs for op in operations),
            "outputs": len(case.fetches) > 1,
            "empty": any(not value.size for value in case.feeds.values()),
            "named": case.dims,
        }
        found.update(name for name in features if features[name])

    hold(pass_cases(), lambda graph, outputs: graph, max_examples=60, seen=note, seed=0)
    wanted = "repeat control outputs empty named AssignAdd ReadVariable Cond CheckNumerics Cast"
    assert found >= set(wanted.split())


@pytest.mark.parametrize(
    "options",
    [{"function": 1}, {"ops": []}, {"ops": ops.Add}, {"ops": [gd.add]}, {"max_examples": 0}],
)
def test_bad_arguments_are_refused(options):
    with pytest.raises(gd.ValidationError, match=" not "):
        check_pass(**{"function": gd.simplify, **options})


def grow_input(graph, outputs):
    gd.negative(outputs[0])
    return gd.simplify(graph, outputs)


def edit_text(old, new):
    return lambda graph, outputs: gd.loads(gd.dumps(graph).replace(old, new), check_types=False)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda graph, outputs: None, "must return a Graph, not None"),
        (grow_input, "changed the graph that it was given"),
        (edit_text("Exp:", "other:"), "lacks the output 'Exp'"),
        (edit_text("Exp(x)", "Isnan(x)"), "the output 'Exp' is bool"),
        (edit_text("Exp(x)", "LogicalNot(x)"), "is not valid"),
        (edit_text("end graph", "z: bool[] = Placeholder()\nend graph"), "further placeholder"),
        (lambda graph, outputs: gd.replace(graph, {"x": np.float32(1)}), "placeholder 'x'"),
    ],
)
def test_the_duties_of_a_pass(function, words):
    names = smallest(case_of(gd.exp, ROWS), function, words)
    assert "Negative" not in names["graph"]


def test_an_exception_shows_a_small_case_and_is_the_cause():
    def stumble(op, new):
        return {}["key"] if op.is_a(ops.Tanh) else None

    with pytest.raises(AssertionError, match="the pass raised KeyError") as caught:
        hold_on(case_of(lambda x: gd.sum(gd.tanh(x * 2) + x), ROWS), rewriting(stumble))
    assert [op.type for op in pasted(caught.value)["graph"].operations] == ["Placeholder", "Tanh"]
    assert traceback.extract_tb(caught.value.__cause__.__traceback__)[-1].name == "stumble"


def test_a_dropped_requirement_shows_at_other_sizes():
    case = case_of(lambda x: gd.ensure_shape(x, [3, 4]), ROWS, ["n", 4], n=3)
    smallest(case, dropping(ops.EnsureShape), "the new graph runs, but the original fails")


@pytest.mark.parametrize(
    "around",
    [
        lambda f, x: gd.cond(gd.sum(x) > 0, lambda: f(x), lambda: x),
        lambda f, x: gd.function(f)(x),
        lambda f, x: gd.scan(lambda c, row: (c + f(row), None), x[0], x)[0],
        lambda f, x: gd.while_loop(lambda i, y: i < 2, lambda i, y: (i + 1, f(y)), (0, x))[1],
    ],
    ids=["cond", "function", "scan", "while_loop"],
)
def test_a_fault_is_hoisted_out_of_a_region(around):
    case = case_of(lambda x: around(lambda y: gd.sin(gd.tanh(y * 2)), x + 1), ROWS)
    names = smallest(case, dropping(ops.Tanh))
    assert [op.type for op in names["graph"].operations] == ["Placeholder", "Tanh"]


@pytest.mark.parametrize("op_class", [ops.Less, ops.Tanh])
def test_a_fault_is_hoisted_from_parts_of_a_loop_that_are_not_fetched(op_class):
    def loop(x):
        return gd.while_loop(lambda i, y: i < 2, lambda i, y: (i + 1, gd.tanh(y)), (0, x))[0]

    stumble = rewriting(lambda op, new: {}["key"] if op.is_a(op_class) else None)
    assert op_count(smallest(case_of(loop, ROWS), stumble)["graph"]) == 1


def test_a_fault_that_needs_its_region_keeps_it():
    inside = rewriting(
        lambda op, new: new(op.inputs[0]) if op.is_a(ops.Tanh) and op.env.depth else None
    )
    names = smallest(case_of(gd.function(lambda y: gd.sin(gd.tanh(y * 2))), ROWS), inside)
    assert op_count(names["graph"]) == 2


def test_a_transpose_shrinks_to_two_axes():
    value = np.arange(81, dtype=np.float32).reshape(3, 3, 3, 3)
    case = case_of(lambda x: gd.permute_dims(x * 2, (1, 0, 3, 2)), value)
    assert smallest(case, dropping(ops.Transpose))["feeds"].popitem()[1].shape == (2, 2)


def test_a_loop_that_no_longer_ends_is_reported(monkeypatch):
    monkeypatch.setattr(outcomes, "LONG_PATIENCE", 0.02)
    case = case_of(lambda x: gd.while_loop(lambda y: y < 3, lambda y: y + 1, (x,))[0], np.array(0))
    smallest(case, dropping(ops.Add), "does not finish")


def spelled_out_norm(x):
    centred = x - gd.mean(x, axis=-1, keepdims=True)
    return centred / gd.sqrt(gd.mean(centred * centred, axis=-1, keepdims=True) + 1e-5)


def fusing(epsilon, factor=1.0):
    def rule(op, new):
        if not (op.is_a(ops.Divide) and (top := op.inputs[0].op).is_a(ops.Subtract)):
            return None
        x = top.inputs[0]
        types = [each.type for each in gd.extract([x], op.outputs).operations]
        if types[1:] != ["Mean", "Subtract", "Multiply", "Mean", "Const", "Add", "Sqrt", "Divide"]:
            return None
        return ops.LayerNorm.create(gd.current_scope(), new(x), epsilon=epsilon).y * factor

    return rewriting(rule)


def norm_cases(dtype):
    def drawn(seed):
        rng = np.random.default_rng(seed)
        size = int(rng.choice([2, 3, 8, 32]))
        value = rng.normal(rng.choice([0, 3, 50]), rng.choice([0.01, 1]), (2, size))
        return case_of(spelled_out_norm, value.astype(dtype), [2, "n"], n=size)

    return st.integers(0, 2**32).map(drawn)


@pytest.mark.parametrize("count", [2, pytest.param(25, marks=pytest.mark.slow)])
@pytest.mark.parametrize("dtype", [gd.float16, gd.float32])
def test_a_right_fusion_is_not_blamed(dtype, count):
    tally = hold(norm_cases(dtype), fusing(1e-5), approximate=True, max_examples=count, seed=0)
    assert tally.compared == count


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [gd.float16, gd.float32])
@pytest.mark.parametrize("wrong", [(1e-6, 1.0), (1e-3, 1.0), (1e-5, 1.03)])
def test_a_wrong_epsilon_or_constant_is_blamed(dtype, wrong):
    with pytest.raises(AssertionError, match="where the tolerance is"):
        hold(norm_cases(dtype), fusing(*wrong), approximate=True, max_examples=10, seed=0)


def test_an_approximation_is_fed_no_special_values():
    case = case_of(lambda x: x - x, np.array([np.inf, np.nan, 1e30], np.float32))
    assert hold_on(case, FAULTY["subtract_self"], approximate=True).compared == 1
    smallest(case, FAULTY["subtract_self"], "but nan in the original")
    smallest(case_of(gd.tanh, ROWS), dropping(ops.Tanh), "tolerance", approximate=True)


@pytest.mark.parametrize("build", [lambda x: (x + 1e6) - 1e6, lambda x: (x + np.inf) - 1.0])
def test_an_ill_conditioned_or_infinite_original_is_passed_over(build):
    cancel = rewriting(
        lambda op, new: new(op.inputs[0].op.inputs[0]) if op.is_a(ops.Subtract) else None
    )
    tally = hold_on(case_of(build, ROWS + 0.3), cancel, approximate=True)
    assert (tally.changed, tally.compared) == (1, 0)
