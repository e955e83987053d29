"""Rules match what they say, and a rewrite keeps all that it does not replace."""

import math
import random
import re

import numpy as np
import pytest
from helpers import LOWERED, SAMPLED, assert_same, floats

import graphdsl as gd
from graphdsl.ir.check.specialiser import Specialiser
from graphdsl.ir.opdef.signature import Body
from graphdsl.ir.traversal import needed
from graphdsl.ir.types.shapes import TensorType
from graphdsl.lower.module import lower
from graphdsl.lower.target import Target
from graphdsl.passes.matching import _plain
from graphdsl.passes.obligations import has_check
from graphdsl.testing.arrays import disagreement
from graphdsl.testing.rule_arguments import Dice


def logistic(x):
    return 1 / (1 + gd.exp(-x))


SIGMOID = gd.Rule(logistic, lambda x: gd.nn.sigmoid(x), lambda x: x.rank > 0, approximate=True)
CANCEL = gd.Rule(lambda x: gd.log(gd.exp(x)), lambda x: x, approximate=True, name="cancel")


def kinds(graph):
    return [op.type for op in graph.operations if op.type not in ("Const", "Placeholder")]


def rewritten(rules, *outputs):
    return gd.rewrite(outputs[0].op.env, rules, list(outputs))


def run(graph, fetch, **feeds):
    return gd.Session(graph, "numpy").run(getattr(fetch, "name", fetch), feeds)


def test_a_replacement_keeps_the_name_the_scope_the_line_and_the_metadata(graph):
    with gd.name_scope("layer").with_metadata(origin="n7"):
        y = logistic(floats("n", name="x"))
    before = str(graph)
    new = rewritten([SIGMOID], gd.identity(y)).operation(y.op.name)
    assert (new.type, new.line, dict(new.metadata)) == ("Sigmoid", y.op.line, {"origin": "n7"})
    assert repr(new.scope) == "<Scope 'layer/'>" and kinds(new.env) == ["Sigmoid", "Identity"]
    assert str(graph).startswith(before.removesuffix("end graph")) and len(graph) == 8
    assert_same(run(new.env, y, **{"layer/x": [0]}), [0.5])


@pytest.mark.parametrize(
    ("build", "fires"),
    [
        (lambda x: 1 / (gd.exp(-x) + 1), True),
        (lambda x: np.ones(3, "f4") / (np.ones((2, 3), "f4") + gd.exp(-x)), True),
        (lambda x: 1 / (np.ones((4, 2, 3), "f4") + gd.exp(-x)), False),
        (lambda x: 1 / (np.array([1, 1, 2], "f4") + gd.exp(-x)), False),
        (lambda x: 1 / (1.001 + gd.exp(-x)), False),
        (lambda x: (1 + gd.exp(-x)) / 1, False),
        (lambda x: logistic(gd.sum(x)), False),
        (lambda x: logistic(gd.astype(x, gd.bfloat16)), True),
        (lambda x: logistic(gd.placeholder(gd.float32)), False),
    ],
)
def test_what_matches(graph, build, fires):
    assert ("Sigmoid" in kinds(rewritten([SIGMOID], build(floats(2, 3))))) == fires


def test_a_zero_matches_only_its_own_sign(graph):
    x, rule = floats(2), gd.Rule(lambda x: x + -0.0, lambda x: x)
    assert kinds(rewritten(rule, gd.exp(x + 0.0), gd.exp(x + -0.0))) == ["Add", "Exp", "Exp"]


def test_a_parameter_is_one_tensor_and_a_step_may_be_computed_twice(graph):
    x, y = floats(2), floats(2)

    def squared(x):
        e = gd.exp(x)
        return e * e

    rule = gd.Rule(squared, lambda x: gd.exp(x + x))
    new = rewritten(rule, gd.exp(x) * gd.exp(x), gd.exp(x) * gd.exp(y))
    assert kinds(new) == ["Add", "Exp", "Exp", "Exp", "Multiply"]


@pytest.mark.parametrize(
    ("pattern", "build", "bound"),
    [
        (lambda x, *, k: gd.sum(x, axis=k), lambda x: gd.sum(x, axis=-1), (-1,)),
        (lambda x, *, k: gd.sum(x, axis=k), lambda x: gd.sum(x), None),
        (lambda x, *, k: gd.sum(x, keepdims=k), lambda x: gd.sum(x, keepdims=True), True),
        (lambda x, *, k: gd.astype(x, k), lambda x: gd.astype(x, gd.int8), gd.int8),
        (lambda x, *, k: gd.reshape(x, k), lambda x: gd.reshape(x, [3, 2]), (3, 2)),
        (lambda x, *, k: gd.reshape(x, [k, -1]), lambda x: gd.reshape(x, [6, -1]), 6),
        (lambda x, *, k: gd.transpose(x, k), lambda x: gd.transpose(x, [1, 0]), (1, 0)),
        (lambda x, *, k: x[:k], lambda x: x[:1], 1),
        (lambda x, *, k: x * k, lambda x: 0.25 * x, 0.25),
        (lambda x, *, k: gd.nn.layer_norm(x, epsilon=k), lambda x: gd.nn.layer_norm(x), 1e-5),
        (lambda x, *, k: gd.nn.softmax(x, k), lambda x: gd.nn.softmax(x, 0), 0),
        (lambda x, *, k: gd.nn.gelu(x, k), lambda x: gd.nn.gelu(x, True), True),
        (lambda x, *, k: gd.concat([x, x], axis=k), lambda x: gd.concat([x, x], axis=1), 1),
        (lambda x, *, k: gd.top_k(x, k).indices, lambda x: -gd.top_k(x, 2).indices, 2),
        (lambda x, *, k: gd.pad(x, k), lambda x: gd.pad(x, [(0, 1), (2, 0)]), ((0, 1), (2, 0))),
    ],
)
def test_a_keyword_matches_an_attribute_or_a_number(graph, pattern, build, bound):
    seen = []
    rewritten(gd.Rule(pattern, pattern, lambda x, *, k: seen.append(k)), build(floats(2, 3)))
    assert seen[:1] == [bound]


def test_one_axis_serves_as_a_tuple_and_as_an_integer(graph):
    def spelled(x, *, axis):
        return gd.exp(x) / gd.sum(gd.exp(x), axis=axis, keepdims=True)

    y = spelled(floats(2, 3), axis=1)
    new = rewritten(gd.Rule(spelled, lambda x, *, axis: gd.nn.softmax(x, axis=axis)), y)
    assert new.operation(y.op.name).attrs == {"axis": 1}


def test_a_pattern_may_read_shapes_and_dtypes_and_count_axes_from_either_end(graph):
    rule = gd.Rule(lambda x: gd.sum(x, axis=-1) / x.shape[-1], lambda x: gd.mean(x, axis=-1))
    a, b, n = floats(2, 3), floats(2, "n"), gd.dim("n")
    outputs = (
        gd.sum(a, axis=1) / 3,
        gd.sum(b, axis=-1) / n,
        gd.sum(a, axis=0) / 3,
        gd.sum(a, axis=1) / 2,
    )
    assert kinds(rewritten(rule, *outputs)) == ["Mean", "Mean", *["Sum", "Divide"] * 2]


def test_operands_of_other_dtypes(graph):
    rule = gd.Rule(lambda x, i: gd.exp(x[i]), lambda x, i: gd.exp(x)[i])
    y = gd.exp(floats(4)[gd.placeholder(gd.int64, [2])])
    assert kinds(rewritten(rule, y)) == ["Exp", "Index"]


@pytest.mark.parametrize("use", ["output", "reader", "control input", "size", "other result"])
def test_a_match_takes_in_nothing_that_is_needed_elsewhere(graph, use):
    x, rule = floats("n"), CANCEL
    inner = gd.exp(x)
    outputs = [gd.log(inner)]
    if use == "control input":
        with graph.scope.with_control_dependencies([inner]):
            outputs.append(gd.identity(x))
    elif use == "size":
        outputs.append(gd.ones(gd.shape(inner)))
    elif use == "other result":
        rule = gd.Rule(lambda x: gd.top_k(x, 1).values, lambda x: gd.max(x, keepdims=True))
        outputs = [-each for each in gd.top_k(x, 1)]
    else:
        outputs.append(inner if use == "output" else -inner)
    assert str(rewritten(rule, *outputs)) == str(rewritten([], *outputs))
    assert str(rewritten(rule, outputs[0])) != str(rewritten([], outputs[0]))


def test_a_fixed_point_is_reached_when_a_tensor_loses_a_reader(graph):
    inner = gd.exp(x := floats(2))
    y = gd.log(inner) + (inner - inner) * x
    zero = gd.Rule(lambda x, y: (x - x) * y, lambda x, y: gd.zeros_like(y))
    assert kinds(rewritten([CANCEL, zero], y)) == ["FullLike", "Add"]


def test_an_op_is_carried_through_a_long_chain(graph):
    y = floats(2, 3, name="x")
    for _ in range(3000):
        y = gd.tanh(y)
    new = rewritten(gd.Rule(lambda x: gd.tanh(x).T, lambda x: gd.tanh(x.T)), y := y.T)
    assert kinds(new) == ["Transpose", *["Tanh"] * 3000] and new.operations[-1].name == y.op.name


def test_rules_that_never_settle(graph):
    swap = gd.Rule(lambda x, y: x + y, lambda x, y: y + x, name="swap")
    with pytest.raises(
        gd.ValidationError, match=r"test_rewrite.*Add: the rules never settle.*swap"
    ):
        rewritten(swap, floats(2) + floats(2))


@pytest.mark.parametrize(
    ("replacement", "message"),
    [
        (lambda x: gd.astype(x, gd.float64), r"replaces float32\[n\] by float64\[n\]"),
        (lambda x: x[1:], r"replaces float32\[n\] by float32\[max"),
        (lambda x: 0, r"replaces float32\[n\] by float32\[\]"),
        (lambda x: x + gd.random.normal(), "only gd.transform may add"),
    ],
)
def test_a_replacement_of_another_type(graph, replacement, message):
    with pytest.raises(gd.ValidationError, match=message):
        rewritten(gd.Rule(lambda x: gd.exp(x), replacement), gd.exp(floats("n")))


def test_a_requirement_is_kept(graph, backend):
    x, other = floats("n", name="x"), floats("m", name="other")
    rule = gd.Rule(lambda x, y: x + 0 * (x @ y), lambda x, y: x)
    y = gd.tanh(x + 0 * (x @ other))
    new = gd.loads(gd.dumps(rewritten(rule, y)))
    assert kinds(new) == ["Require", "Tanh"] and len(gd.requirements(new)) == 1
    assert_same(gd.Session(new, backend).run(y.name, {"x": [0], "other": [1]}), [0])
    with pytest.raises(gd.InvalidArgumentError, match="Require"):
        gd.Session(new, backend).run(y.name, {"x": [0], "other": [1, 2]})


def test_a_check_in_the_pattern_is_not_dropped(graph):
    y = gd.exp(gd.check_numerics(floats(2), "bad"))
    dropping = gd.Rule(lambda x: gd.exp(gd.check_numerics(x, "bad")), lambda x: gd.exp(x))
    assert kinds(rewritten(dropping, y)) == ["CheckNumerics", "Exp"]
    assert "would drop the check that CheckNumerics makes" in dropping.explain(y)
    square = gd.Rule(lambda x: x**2, lambda x: x * x)
    assert kinds(rewritten(square, gd.placeholder(gd.int32, [2]) ** 2)) == ["Multiply"]


def test_what_is_behind_a_dropped_operand_still_runs(graph):
    x, count = floats(2, name="x"), gd.variable(0.0, name="count")
    y = (gd.tanh(gd.check_numerics(x, "bad")) + count.assign_add(1)) * 0
    new = rewritten(gd.Rule(lambda x: x * 0, lambda x: gd.zeros(x.shape)), y)
    assert "Tanh" not in kinds(new)
    session = gd.Session(new, "numpy")
    assert_same(session.run(y.name, {"x": [1, 2]}), [0, 0])
    assert session.run("count") == 1
    with pytest.raises(gd.InvalidArgumentError, match="bad"):
        session.run(y.name, {"x": [1, math.nan]})


def test_control_inputs_and_devices_are_kept(graph):
    x, count = floats(2, name="x"), gd.variable(0, name="count")
    with graph.scope.with_control_dependencies([count.assign_add(1)]):
        inner = gd.exp(x)
    y = gd.tanh(gd.log(inner))
    session = gd.Session(new := rewritten(CANCEL, y), "numpy")
    session.run(y.name, {"x": [1, 2]})
    assert session.run("count") == 1 and "Exp" not in kinds(new)
    with graph.scope.with_device(1):
        moved, split = gd.log(gd.exp(x)), gd.exp(x)
    new = rewritten(CANCEL, -moved, gd.log(split))
    assert new.operation(moved.op.name).device == 1 and kinds(new).count("Log") == 1


def test_a_read_stays_before_a_write(graph):
    v = gd.variable([1.0], name="v")
    inner = gd.exp(v)
    write = v.assign([5.0])
    y = gd.log(inner) + write
    assert_same(run(rewritten(CANCEL, y), y), [6])


def test_regions(graph):
    x = floats(3, name="x")
    twice = gd.function(lambda y: gd.log(gd.exp(y)) * 2)
    y, _ = gd.scan(
        lambda c, _: (gd.cond(c[0] > 0, lambda: twice(c), lambda: logistic(c)), None), x, length=2
    )
    new = rewritten([SIGMOID, CANCEL], y)
    assert "Exp" not in str(new) and "Sigmoid" in str(new)
    np.testing.assert_allclose(run(gd.loads(gd.dumps(new)), y, x=[0, 0, 0]), [1, 1, 1])


def test_sizes_that_data_decides(graph):
    x = floats("n", name="x")
    kept = gd.unique_values(-x)
    y = gd.concat([kept, gd.ones(kept.shape)])
    rule = gd.Rule(lambda x: gd.unique_values(-x), lambda x: gd.flip(-gd.unique_values(x)))
    new = rewritten(rule, y)
    assert "Flip" in kinds(new)
    assert_same(run(gd.loads(gd.dumps(new)), y, x=[1, 2, 2]), [-2, -1, 1, 1])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x: logistic(x), "replaces 'Divide', with x=x$"),
        (lambda x: gd.tanh(x), "the pattern has Divide where 'Tanh' is Tanh.x., at .*test_rewrite"),
        (lambda x: 1 / (1 + gd.exp(x * x)), "the pattern has Negative where 'Multiply' is"),
        (lambda x: 1 / (2 + gd.exp(-x)), r"has Const\(value=1.0\).* is Const\(value=2.0\)"),
        (lambda x: logistic(x[0]), "`where` gives False"),
        (lambda x: [1 / (1 + (e := gd.exp(-x))), e + 2][0], "'Exp' is also needed by 'Add_1'"),
    ],
)
def test_explain(graph, build, message):
    assert re.search(message, SIGMOID.explain(build(floats(2, name="x"))))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((lambda x: x, lambda x: x), "builds no op"),
        ((lambda x, y: -x, lambda x, y: x), "no op of the pattern takes 'y'"),
        ((lambda x, *, k: -x, lambda x, *, k: x), "no op of the pattern takes 'k'"),
        ((lambda x: -x, lambda x, y: x), "replacement must take the pattern's parameters"),
        ((lambda x: -x, lambda x: x, lambda: True), "where must take"),
        ((lambda *xs: -xs[0], lambda *xs: xs[0]), "names each of its parameters"),
        ((lambda x: (x, -x), lambda x: x), "returns one tensor"),
        ((lambda x: x + gd.random.normal(), lambda x: x), "no placeholder, effect or region"),
        ((3, lambda x: x), "pattern must be a function"),
    ],
)
def test_a_rule_that_cannot_work_is_refused_as_it_is_made(arguments, message):
    with pytest.raises(gd.ValidationError, match=message):
        gd.Rule(*arguments)


def test_an_exception_in_a_rule_names_the_op(graph):
    with pytest.raises(ZeroDivisionError) as caught:
        rewritten(gd.Rule(lambda x: -x, lambda x: 1 / 0, name="broken"), -floats(2))
    assert "the rule broken was tried on 'Negative', from " in caught.value.__notes__[0]


def test_each_check_that_is_lowered_is_declared():
    """A rewrite goes by `checks_values`, and a compiled program by its rule."""
    checked = set()
    for op_class in LOWERED:
        for seed in range(10 if "mode" in op_class.schema.fields else 2):
            g = Dice(random.Random(seed))
            op = g.graph.scope.add(op_class.sample(g))
            case = g.case(g.evaluate(op))
            if all(x.dtype.fits_device for x in (*op.inputs, *op.outputs)):
                types = {x: TensorType(x.dtype, value.shape) for x, value in case.feeds.items()}
                block = Body(list(types), needed(case.fetches, types), case.fetches)
                if any(each.problem for each in lower(block, Specialiser(types), Target()).checks):
                    checked.add(op.type)
                    assert has_check(op), op
    assert {"Gather", "Take", "CheckNumerics", "Scatter"} <= checked


def test_axes_from_either_end_mean_the_same():
    for op_class in (each for each in SAMPLED if {"axis", "axes"} & each.schema.fields.keys()):
        for seed in range(8):
            g = Dice(random.Random(seed))
            op = g.graph.scope.add(op_class.sample(g))
            same = op.copy(g.graph.scope, **{name: _plain(op, name) for name in op.attrs})
            for x, y in zip(g.evaluate(op), g.evaluate(same), strict=True):
                assert not disagreement(g.values[x], g.values[y]), op


def test_one_axis_compares_and_counts_as_an_integer(graph):
    seen = []
    rewritten(
        gd.Rule(
            lambda x, *, a: gd.flip(x, axis=a), lambda x, *, a: x, lambda x, *, a: seen.append(a)
        ),
        gd.flip(floats(2), axis=0),
    )
    axis = seen[0]
    assert (axis == 0, axis != 0, axis == (0,), axis + 1, list(axis)) == (True, False, True, 1, [0])


def test_an_ordering_that_is_not_proved_is_no_match(graph):
    rule = gd.Rule(lambda x: -x, lambda x: 0 - x, lambda x: not x.shape[0] > 2 and x.rank)
    assert kinds(rewritten(rule, -floats("n"), -floats(2))) == ["Negative", "Subtract"]


def test_a_check_stays_on_its_values_and_before_a_write(graph):
    x, i, j = floats(4), *(gd.placeholder(gd.int32, [2]) for _ in range(2))
    twice = gd.Rule(lambda x, i, j: x[i][j], lambda x, i, j: x[i[j]])
    assert "would drop the check" in twice.explain(x[i][j])
    taken, _ = x[i], gd.variable(0).assign(1)
    late = gd.Rule(lambda x, i: gd.exp(x[i]), lambda x, i: gd.exp(x)[i])
    assert "would come after a write" in late.explain(gd.exp(taken))


@pytest.mark.parametrize("kind", ["region", "unknown rank"])
def test_a_requirement_that_only_a_run_finds_is_kept(graph, kind):
    a, b = floats("n", name="a"), floats("m", name="b")
    c = gd.placeholder(gd.float32, name="c")
    y = (gd.cond(True, lambda: a @ b, lambda: 0.0) if kind == "region" else gd.reshape(c, [2])) * 0
    new = rewritten(gd.Rule(lambda x: x * 0, lambda x: gd.zeros(x.shape)), y)
    with pytest.raises(gd.InvalidArgumentError):
        run(new, y, a=[1], b=[1, 2], c=[1, 2, 3])


def test_a_replacement_may_call_a_function(graph):
    triple = gd.function(lambda x: x * 3)
    y = triple(gd.exp(floats(1, name="x")))
    new = rewritten(gd.Rule(lambda x: gd.exp(x), lambda x: triple(x)), y)
    assert_same(run(gd.loads(gd.dumps(new)), y, x=[1]), [9])


def test_the_first_of_several_results_keeps_its_name(graph):
    y = gd.top_k(floats(3), 1).values
    rule = gd.Rule(lambda x: gd.top_k(x, 1).values, lambda x: gd.max(x, keepdims=True))
    assert rewritten(rule, y).output(y.name).op.type == "Max"


def test_a_region_whose_operand_gets_another_spelling_of_its_size(graph):
    t = gd.identity(gd.reshape(floats("k"), [gd.placeholder(gd.int32, ()) * 1]))
    y = gd.cond(gd.placeholder(gd.bool, ()), lambda: t * 1, lambda: -t)
    assert "Multiply" not in str(gd.simplify(graph, [y]))
