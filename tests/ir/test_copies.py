"""`copy.deepcopy` and `pickle`, of graphs, their nodes, their types and errors."""

import copy
import inspect
import multiprocessing
import pickle
import threading
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
from helpers import SAMPLED, assert_same, floats, next_line, text
from hypothesis import given, settings

import graphdsl as gd
from graphdsl import errors
from graphdsl.testing import op_cases


def through_pickle(value):
    return pickle.loads(pickle.dumps(value))


@pytest.fixture(params=[copy.deepcopy, through_pickle])
def copied(request):
    return request.param


def run(graph, fetches, feeds=None):
    return gd.Session(graph, "numpy").run(fetches, feeds)


@gd.function
def doubled(x):
    return x * 2


def model():
    """`y` doubles `sum(x * w)` until it is 100 or more, and `step` adds 1 to `w`."""
    with gd.Graph() as graph:
        x, w = floats("n", name="x"), gd.variable(2.0, name="w")
        with gd.name_scope("dense"):
            (y,) = gd.while_loop(lambda v: v < 100, doubled, (gd.sum(x[x > 0] * w),))
        with graph.scope.with_control_dependencies([y]):
            step = w.assign_add(1.0).op
    return graph, y, w, step


@pytest.mark.parametrize("first", range(4))
def test_nodes_belong_to_the_copied_graph_in_any_order(copied, first):
    old = model()
    _, (graph, y, w, step) = copied((old[first], old))
    assert graph is not old[0] and str(graph) == str(old[0])
    assert y is graph.output(old[1].name) and step is graph.operation(old[3].name)
    assert type(w) is gd.Variable and w.handle is graph.output("w")
    assert step.control_inputs == (y.op,) and all(op.env is graph for op in graph.operations)
    assert run(graph, [y, step, w], {"x": [1, -5, 2]}) == [192, None, 3]


def test_a_node_of_a_region_belongs_to_the_copied_region(copied):
    old, y, *_ = model()
    inner, graph = copied((y.op.attrs["body"].results[0], old))
    assert inner is graph.operation(y.op.name).attrs["body"].results[0]
    assert inner.op.env.root is graph and run(graph, y.name, {"x": [1]}) == 128


def test_a_copy_grows_as_the_original_would_and_apart_from_it(copied, backend):
    old = model()
    (graph, y, w, _), before = copied(old), str(old[0])
    with graph, gd.name_scope("dense"):
        z = gd.identity(doubled(y) + w, name="z")
        (slope,) = gd.gradients(doubled(w * w), [w])
    assert z.name == "dense_1/z:0" and str(old[0]) == before
    positions = [op.position for op in graph.operations]
    assert positions == sorted(set(positions))
    assert gd.Session(graph, backend).run([z, slope], {"x": [3]}) == [386, 8]
    assert run(gd.loads(gd.dumps(graph)), z.name, {"x": [3]}) == 386
    with graph, pytest.raises(gd.ValidationError, match="another graph"):
        y + old[1]


def test_a_copy_draws_the_same_numbers_and_new_ones_for_a_new_op(graph, copied):
    name = gd.random.uniform(shape=(4,)).name
    with copied(graph) as twin:
        later = gd.random.uniform(shape=(4,))
    first, second = gd.Session(twin, "numpy", seed=1).run([name, later])
    assert_same(first, gd.Session(graph, "numpy", seed=1).run(name))
    assert not np.any(first == second)


def test_an_optimiser_keeps_its_slots(graph, copied):
    w, adam = gd.variable(1.0, name="w"), gd.optimizers.Adam(0.25)
    adam.minimize(w * w)
    adam, w, twin = copied((adam, w, graph))
    with twin:
        step = adam.minimize(w * w)
    variables = [[op.name for op in g.operations if op.type == "Variable"] for g in (graph, twin)]
    assert variables[0] == variables[1]
    assert run(twin, [step, w])[1] == pytest.approx(0.75)


def test_a_deep_graph_with_control_inputs(graph, copied):
    y = x = gd.placeholder(gd.int32, ())
    for _ in range(1500):
        with graph.scope.with_control_dependencies([y]):
            y = y + 1
    y, x = copied((y, x))
    assert run(y.op.env, y, {x: 7}) == 1507


def test_a_deeply_nested_size(copied):
    size, expected = gd.dim("n"), 10**6
    for _ in range(120):
        size, expected = (size * gd.dim("m") + 1) // gd.dim("k"), (expected * 7 + 1) // 6
    assert copied(gd.Shape([size])).evaluate({"n": 10**6, "m": 7, "k": 6}) == (expected,)


def test_weights_stay_read_only_and_filled_ones_stay_small(graph, copied):
    weight = np.arange(1000).astype(gd.bfloat16.dtype)
    gd.constant(weight, name="weight")
    gd.constant(np.broadcast_to(np.float32(3), (4096, 4096)), name="filled")
    assert len(pickle.dumps(graph)) < 20_000
    value, filled = (op.attrs["value"] for op in copied(graph).operations)
    assert_same(value, weight, weight.dtype)
    assert not value.flags.writeable
    assert (filled.shape, filled.strides, filled[5, 5]) == ((4096, 4096), (0, 0), 3)


def test_source_lines_and_deferred_faults(copied):
    with gd.Graph(defer_errors=True) as graph:
        line = next_line()
        floats(2, 3) @ floats(4, 5)
    with pytest.raises(gd.ValidationError, match=r"floats\(2, 3\) @ floats\(4, 5\)") as caught:
        gd.validate(copied(copied(graph)))
    assert [(each.file, each.line) for each in caught.value.diagnostics] == [(__file__, line)]


def test_a_debug_op_is_trusted_as_far_as_its_original(graph, copied, tmp_path):
    y = gd.ops.DebugIdentity.create(graph.scope, 1, "", "y", [tmp_path.as_uri()]).op.name
    with pytest.warns(UserWarning, match="came from a file"):
        run(copied(gd.loads(gd.dumps(graph))), y)
    assert not list(tmp_path.iterdir())
    run(copied(graph), y)
    assert len(gd.debug.read_dump(tmp_path)) == 1


def test_an_op_that_cannot_be_fed_stays_so(copied):
    graph = gd.loads(text("x = Const(value=1) built in", "y = Negative(x)"))
    assert "built in" in str(copied(graph))


def test_a_rounded_result_of_python_numbers_is_still_not_widened(graph, copied):
    rounded = copied(gd.sum(gd.sqrt(gd.constant([2.0] * 5000))))
    with rounded.op.env, pytest.raises(gd.ValidationError, match="float64"):
        gd.floor(rounded) * gd.placeholder(gd.float64, ())


def test_a_sharded_graph_and_its_mesh(graph, copied):
    y = gd.shard(floats(4, name="x"), ["data"]) * gd.variable([1.0] * 4, "w", sharding=["data"])
    twin, mesh = copied((graph, gd.Mesh(model=1, data=2)))
    assert list(mesh.axes.items()) == [("model", 1), ("data", 2)]
    assert gd.Variable(twin.output("w")).sharding == ("data",)
    assert gd.Session(twin, mesh=mesh).run(y.name, {"x": [1, 2, 3, 4]}).tolist() == [1, 2, 3, 4]


def test_a_dataset_and_an_embedding_layer(graph, copied):
    layer = gd.embedding.Layer({"word": gd.embedding.Table("words", 3, 1)})
    start = layer.assign("words", [[10.0], [20.0], [30.0]])
    iterator = gd.data.range(2).map(lambda n: n + 1).batch(2).make_iterator()
    twin, layer, start, iterator = copied((graph, layer, start, iterator))
    with twin:
        found = layer.lookup({"word": iterator.get_next()})["word"]
    session = gd.Session(twin, "numpy")
    session.run([start, iterator.initializer])
    assert session.run(found).tolist() == [[20], [30]]


class Scaler:
    """Its graph leads back to it, by way of a method."""

    def __init__(self):
        with gd.Graph() as self.graph:
            self.y = gd.py_func(self.scaled, [floats(name="x")], gd.float32, ())

    def scaled(self, x):
        return 3 * x


def test_py_func(copied):
    scaler = copied(Scaler())
    assert run(scaler.graph, scaler.y, {"x": 2}) == 6
    y = copied(Scaler().y)
    assert run(y.op.env, y, {"x": 2}) == 6


def test_a_function_that_cannot_be_pickled_or_copied_is_shared():
    scaler = Scaler()
    scaler.lock = threading.Lock()
    assert run(copy.deepcopy(scaler.graph), scaler.y.name, {"x": 2}) == 6
    with pytest.raises(TypeError, match="lock"):
        pickle.dumps(scaler.graph)


def test_a_shallow_copy():
    graph, y, *_ = model()
    assert copy.copy(y.op) is y.op
    assert copy.copy(graph).output(y.name).op.env is not graph is y.op.env


def test_what_has_no_copy(graph, copied):
    with gd.Eager(), pytest.raises(TypeError, match="as_tensor"):
        copied(gd.constant(1))
    with pytest.raises(gd.ValidationError, match="is unfinished"):
        gd.function(copied)(floats())


def test_types_and_sizes(copied):
    n = gd.dim("n")
    assert copied(gd.bfloat16) is gd.bfloat16 and copied(gd.Shape(None)).rank is None
    shape = copied(gd.Shape([n // 2, gd.max_size(n, 3), 4]))
    assert type(shape) is gd.Shape and shape.evaluate({"n": 9}) == (4, 9, 4)
    assert copied(n + 1) - n == 1 and repr(copied(n > 3)) == "n > 3"
    type_ = gd.extend.TensorType(gd.int8, [n, 2])
    assert copied(type_) is type_


ERRORS = [kind for _, kind in inspect.getmembers(errors, inspect.isclass) if "Error" in str(kind)]


@pytest.mark.parametrize("kind", ERRORS)
def test_errors(kind):
    found = [gd.Diagnostic("a", "first", "f.py", 1), gd.Diagnostic("b", "second", "g.py", 2, 3)]
    error = through_pickle(kind(found))
    assert type(error) is kind and error.diagnostics == found
    assert str(error) == "2 faults\n\nf.py:1: first\n\ng.py:2:3: second"


def test_a_spawned_worker_runs_a_graph_and_sends_back_its_error():
    graph, y, *_ = model()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(run, graph, y, {graph.output("x"): [1]}).result() == 128
        with pytest.raises(gd.InvalidArgumentError, match="must be fed") as caught:
            pool.submit(run, graph, y).result()
    assert [(d.op_name, d.line) for d in caught.value.diagnostics] == [
        ("x", graph.operation("x").line)
    ]


@pytest.mark.slow
@pytest.mark.parametrize("op_class", SAMPLED, ids=lambda op: op.OP_NAME)
def test_every_op(op_class):
    @settings(max_examples=3)
    @given(op_cases(op_class))
    def check(case):
        for twin in (copy.deepcopy(case), through_pickle(case)):
            assert str(twin.graph) == str(case.graph) and not gd.diff_graphs(case.graph, twin.graph)
            if case.expected is not None:
                results = run(twin.graph, twin.fetches, twin.feeds)
                np.testing.assert_equal(results, run(case.graph, case.fetches, case.feeds))

    check()
