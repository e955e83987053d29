"""Graphs, scopes, names and nodes."""

import asyncio
import threading

import numpy as np
import pytest
from helpers import floats, next_line

import graphdsl as gd
from graphdsl import ops


def names(scope, *wanted):
    return [ops.Const.create(scope.with_name(name), 1).op.name for name in wanted]


def test_names_count_on_until_one_is_free(graph):
    assert names(graph.scope, "a", "a", "a_1", "A") == ["a", "a_1", "a_1_1", "A"]
    assert names(graph.scope, "b_1", "b", "b", "b_01") == ["b_1", "b", "b_2", "b_01"]


def test_ops_and_sub_scopes_share_one_table(graph):
    first, second = graph.scope.with_sub_scope("s"), graph.scope.with_sub_scope("s")
    assert names(first, "c") + names(second, "c") + names(graph.scope, "s") == [
        "s/c",
        "s_1/c",
        "s_2",
    ]


def test_a_pending_name_wins_over_a_sub_scope_and_is_cleared(graph):
    scope = graph.scope.with_name("n").with_sub_scope("s")
    assert ops.Const.create(scope, 1).op.name == "n/Const"


def test_a_name_goes_to_the_op_and_not_to_its_helpers(graph):
    x = gd.placeholder(gd.int8, ())
    with graph.scope.with_name("total"):
        total = x + gd.constant(1, name="one")
    assert total.name == "total:0"
    assert ops.Add.create(graph.scope.with_name("y"), x, 1).op.name == "y"


@pytest.mark.parametrize("name", ["", "_a", "a/b", "a:0", "a b", "é", 'a"', "a\n", 3])
def test_illegal_names_are_refused_at_once(graph, name):
    for use in (
        graph.scope.with_name,
        graph.scope.with_sub_scope,
        lambda n: gd.constant(1, name=n),
    ):
        with pytest.raises(gd.ValidationError, match="not a legal name") as caught:
            use(name)
        assert caught.value.diagnostics[0].file == __file__
    assert len(graph) == 0


def test_control_dependencies_and_devices_replace_and_are_inherited(graph):
    a, b = gd.constant(1), gd.constant(2)
    scope = graph.scope.with_control_dependencies([a]).with_device(1)
    inner = scope.with_control_dependencies([b.op]).with_sub_scope("s")
    op = ops.Const.create(inner, 3).op
    assert (op.control_inputs, op.device) == ((b.op,), 1)
    assert (
        str(graph).splitlines()[-2] == "s/Const: int32[] = Const(value=3) after Const_1 on device 1"
    )
    assert ops.Const.create(scope.with_control_dependencies([]), 3).op.control_inputs == ()
    assert graph.scope.control_dependencies == ()


def test_nodes_of_another_graph_are_refused():
    with gd.Graph():
        foreign = floats(2, name="foreign")
    with gd.Graph(defer_errors=True) as graph:
        x = floats(2)
        with pytest.raises(
            gd.ValidationError, match=r"Add: .*'foreign'.*float32\[2\].*another graph"
        ):
            x + foreign
        with pytest.raises(gd.ValidationError, match="another graph"):
            graph.scope.with_control_dependencies([foreign])
    assert len(graph) == 1


def test_functions_build_in_the_current_scope_or_at_their_operands_root():
    with gd.Graph() as graph, gd.name_scope("a"), gd.name_scope("b") as inner:
        assert gd.current_scope() is inner
        x = floats()
    assert (x.name, (x + 1).name, (x + 1).op.env) == ("a/b/Placeholder:0", "Add:0", graph)
    with pytest.raises(gd.FailedPreconditionError, match=r"with gd\.Graph"):
        gd.constant(1)


def test_each_task_has_its_own_current_scope():
    graph = gd.Graph()

    async def build(name):
        with graph.scope.with_sub_scope(name):
            await asyncio.sleep(0)
            return gd.constant(1).op.name

    async def both():
        return await asyncio.gather(build("a"), build("b"))

    assert asyncio.run(both()) == ["a/Const", "b/Const"]


def test_threads_can_build_one_graph(graph):
    x = floats()
    threads = [threading.Thread(target=lambda: [-x for _ in range(2000)]) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [op.position for op in graph.operations] == list(range(8001))


def test_lookup_by_name_suggests(graph):
    with gd.name_scope("dense"):
        best = gd.top_k(floats(3, name="weights"), 1)
    assert (
        graph.output("dense/TopK") is best.values and graph.output("dense/TopK:1") is best.indices
    )
    for wrong in ("dense/wieghts", "weights"):
        with pytest.raises(gd.NotFoundError, match="did you mean 'dense/weights'"):
            graph.operation(wrong)
    with pytest.raises(gd.NotFoundError, match="'dense/TopK:0', 'dense/TopK:1'"):
        graph.output("dense/TopK:2")


def test_an_operation_knows_its_parts_and_its_line(graph):
    x = floats("b", 3)
    line = next_line()
    y = gd.sum(x, axis=-1)
    op = y.op
    assert (op.type, op.inputs, op.outputs, op.env) == ("Sum", (x,), (y,), graph)
    assert (dict(op.attrs), op.file, op.line) == (
        {"axis": (-1,), "keepdims": False},
        __file__,
        line,
    )
    assert (x.rank, x.size, repr(y)) == (2, 3 * gd.dim("b"), "<Sum 'Sum:0' float32[b]>")


def test_create_gives_named_outputs_and_serves_as_an_operand(graph):
    x = ops.Placeholder.create(graph.scope, "float32", (None, 3))
    flat = ops.Reshape.create(graph.scope, x, [-1])
    assert (x.shape, flat.shape) == ((None, 3), (-1,))  # an attribute wins
    assert (flat.rank, flat.dtype, flat.env, flat.x) == (1, gd.float32, graph, x.output)
    assert flat == ops.Reshape.wrap(flat.op) and len({flat, ops.Reshape.wrap(flat.op), x}) == 2
    assert gd.Session(graph).run(flat, {x: [[1, 2, 3]]}).tolist() == [1, 2, 3]
    with pytest.raises(gd.GraphError, match=r"choose from \.values, \.indices"):
        ops.TopK.create(graph.scope, x, 1).as_output()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s, x: ops.Softmax.create(s), "missing a required argument: 'logits'"),
        (lambda s, x: ops.Softmax.create(s, x, axes=1), "unexpected keyword argument 'axes'"),
        (lambda s, x: ops.Softmax.create(s, x, axis=0.5), "axis: expected an integer"),
        (lambda s, x: ops.Softmax.create(x, x), "takes a Scope first"),
        (lambda s, x: gd.take(x, 0, mode="wrap"), "expected 'raise' or 'clip'"),
        (lambda s, x: gd.concat(x), "must be a list"),
        (lambda s, x: gd.reshape(x, x), "not known while building"),
        (lambda s, x: gd.placeholder("datetime64", ()), "not a dtype"),
        (lambda s, x: gd.placeholder("float32", (-1, 2)), "give a name or None"),
        (lambda s, x: gd.placeholder("float32", (2**40, 2**40)), "too large"),
        (lambda s, x: gd.placeholder("float32", [1] * 33), "at most 32 axes"),
        (lambda s, x: gd.constant([[1], [2, 3]]), "rows differ"),
        (lambda s, x: x + object(), "cannot be an operand"),
        (lambda s, x: x[0.5], "an integer or a Dim"),
        (lambda s, x: x[::0], "step"),
        (lambda s, x: bool(x > 0), "gd.where"),
        (lambda s, x: np.asarray(x), "no value until a session runs it"),
    ],
)
def test_wrong_calls_are_explained(graph, call, message):
    with pytest.raises(gd.ValidationError, match=message) as caught:
        call(graph.scope, floats(2))
    assert caught.value.diagnostics[0].file == __file__


def test_outputs_hash_by_identity_and_compare_elementwise(graph):
    x, y = floats(2), floats(2)
    assert len({x, y, x}) == 2 and (x == y).op.type == "Equal"
    assert (np.ones(2) * x).op.type == "Multiply" and len(list(x)) == 2
    with pytest.raises(gd.FailedPreconditionError, match="Session"):
        x.as_tensor()


def test_the_dump_has_one_typed_line_an_op(graph):
    x = floats("batch", "n", name="x")
    with gd.name_scope("dense"):
        y = gd.nn.softmax(x @ gd.constant(np.ones((5, 3), np.float32), name="w") * 0.1, axis=0)
    gd.concat([y, gd.top_k(y, 2).indices.astype("float32")[:, ::-1]], axis=1)
    gd.constant('say "hi"\n')
    assert str(graph).splitlines()[1:-1] == [
        "x: float32[batch, n] = Placeholder()",
        "dense/w: float32[5, 3] = Const(value=...)",
        "dense/MatMul: float32[batch, 3] = MatMul(x, dense/w)  # requires n == 5",
        "dense/Const: float32[] = Const(value=0.1)",
        "dense/Multiply: float32[batch, 3] = Multiply(dense/MatMul, dense/Const)",
        "dense/Softmax: float32[batch, 3] = Softmax(dense/Multiply, axis=0)",
        "TopK: (float32[batch, 2], int32[batch, 2]) = TopK(dense/Softmax, k=2)",
        "Cast: float32[batch, 2] = Cast(TopK:1, dtype=float32)",
        "Slice: float32[batch, 2] = Slice(Cast, key=[:, ::-1])",
        "Concat: float32[batch, 5] = Concat([dense/Softmax, Slice], axis=1)",
        r'Const: string[] = Const(value="say \"hi\"\n")',
    ]


def test_depth_needs_no_recursion():
    with gd.Graph(defer_errors=True) as graph:
        y = x = floats(2, name="x")
        for _ in range(5000):
            y = -y
        y + np.ones(3)
    assert gd.Session(graph, "numpy").run(y, {x: [1, 2]}).tolist() == [1, 2]
    assert gd.to_stablehlo([x], [y]).count("stablehlo.negate") == 5000
    with pytest.raises(gd.ValidationError, match="comes from axis 0 of Placeholder 'x'"):
        gd.validate(graph)


@pytest.mark.parametrize("environment", [gd.Graph, gd.Eager])
@pytest.mark.parametrize("field", ["name", "inputs", "outputs", "signature", "scope", "position"])
def test_an_operation_cannot_be_changed(environment, field):
    with environment():
        op = gd.exp(gd.constant(1.0)).op
    with pytest.raises(AttributeError):
        setattr(op, field, getattr(op, field))


def test_is_a_tells_an_op_from_one_that_only_inherits_from_it(graph):
    stopped = gd.stop_gradient(floats(2)).op
    assert stopped.is_a(gd.ops.Exp, gd.ops.StopGradient) and not stopped.is_a(gd.ops.Identity)
    assert gd.exp(floats(2)).op.is_a(gd.array.families.Elementwise)
