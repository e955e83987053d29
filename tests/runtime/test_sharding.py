"""Meshes, on four virtual devices. The expected values are NumPy's, or those of one device."""

import re
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import train_sharded
from helpers import assert_same, floats, next_line
from hypothesis import given, strategies as st

import graphdsl as gd
from graphdsl import ops
from graphdsl.runtime.xla import callbacks
from graphdsl.testing import graphs
from graphdsl.testing.arrays import disagreement

MESH = gd.Mesh(data=2, model=2)


def parts(session, variable):
    return {
        part.data.shape
        for part in session._executor.variables.cells[variable.op].value.addressable_shards
    }


@pytest.fixture
def optimised(tmp_path, monkeypatch):
    """Gives XLA's final text for the latest program."""
    monkeypatch.setenv("GRAPHDSL_DUMP", str(tmp_path))
    return lambda: max(tmp_path.glob("*/5-*")).read_text()


def test_a_session_says_where_it_runs(graph):
    assert gd.Session(graph).platform == gd.Session(graph, platform="cpu").platform == "cpu"
    assert repr(gd.Session(graph, device=1)) == "<Session on device 1, cpu (cpu)>"
    assert repr(gd.Session(graph, mesh=MESH)) == "<Session on Mesh(data=2, model=2), cpu (cpu)>"


@pytest.mark.slow
def test_training_gives_the_losses_of_one_device():
    model = train_sharded.build(width=8, heads=2, layers=1)

    def losses(mesh):
        session, batches = gd.Session(model.graph, mesh=mesh, seed=0), train_sharded.batches(4)
        step = [model.loss, model.step]
        return [session.run(step, {model.tokens: next(batches)})[0] for _ in range(10)]

    alone = losses(None)
    np.testing.assert_allclose(losses(MESH), alone, rtol=0, atol=1e-5)
    assert alone[-1] < alone[0]


@pytest.mark.slow
@given(graphs(), st.data())
def test_a_random_graph_with_its_feeds_split(case, data):
    if case.expected is None:
        return
    fetches = list(case.fetches)
    for x, value in case.feeds.items():
        even = [axis for axis, size in enumerate(value.shape) if size % 2 == 0]
        if even and not value.dtype.hasobject:
            split = gd.shard(x, [*[None] * data.draw(st.sampled_from(even)), "data"])
            fetches.append(split)  # so that it runs
    mesh = gd.Mesh(data=2, a=1, b=1, c=1)  # the others are those of Shard's own sample
    results = gd.Session(case.graph, mesh=mesh).run(fetches, case.feeds)
    for x, result in zip(case.fetches, results, strict=False):
        assert not disagreement(np.array(result, case.expected[x].dtype), case.expected[x])


def test_results_feeds_and_constants_are_split(graph, modules):
    x, weights = floats("n", 4), np.arange(4096, dtype=np.float32).reshape(4, -1)
    y = gd.shard(x, ["data"]) @ gd.shard(gd.constant(weights), [None, "model"])
    fed, session = np.arange(24, dtype=np.float32).reshape(6, 4), gd.Session(graph, mesh=MESH)
    function = session.compile([x], [y, gd.shard(x, [None, ("data", "model")])])
    product, columns = function(fed)
    assert_same(np.asarray(product), fed @ weights)
    assert {part.data.shape for part in product.addressable_shards} == {(3, 512)}
    assert {part.data.shape for part in columns.addressable_shards} == {(6, 1)}
    assert modules[0].convention.shardings == [("data",), (None, "model")]
    assert_same(np.asarray(function(columns)[0]), fed @ weights)


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", [gd.optimizers.SGD, gd.optimizers.Adam])
@pytest.mark.parametrize("looped", [False, True])
def test_a_variable_and_its_slots_are_never_gathered(graph, optimised, optimizer, looped):
    table = gd.variable(gd.random.normal([1000, 6], dtype=gd.float64), sharding=[("data", "model")])
    dense = gd.variable(np.ones((6, 602)), sharding=[None, "model"])
    ids = gd.shard(gd.placeholder(gd.int32, [4]), ["data"])

    def train():
        return optimizer(0.1).minimize(gd.sum(gd.tanh(gd.take(table, ids, axis=0) @ dense / 9)))

    step = (
        gd.while_loop(lambda i: i < 2, lambda i: (train(), i + 1)[1], (0,)) if looped else train()
    )
    alone, session = (gd.Session(graph, mesh=mesh, seed=0) for mesh in (None, MESH))
    for each in (alone, session):
        each.run(step, {ids: [1, 999, 1, 300]})
    assert "all-reduce" in optimised() and not re.search(r"\[1000,6\]|\[6,602\]", optimised())
    variables = [gd.Variable(op.outputs[0]) for op in graph.operations if op.type == "Variable"]
    held = {shape for v in variables for shape in parts(session, v)}
    assert held - {()} == {(250, 6), (6, 301)}
    for v in variables:
        np.testing.assert_allclose(session.run(v), alone.run(v), rtol=1e-9)


def test_gradients_keep_the_sharding_and_dumps_show_it(graph):
    v, x = gd.variable(np.ones(4, np.float32), name="v", sharding=["model"]), floats(4, name="x")
    dv, dx = gd.gradients(v * gd.shard(x, [("data", "model")]), [v, x])
    assert (dv.op.attrs["sharding"], dx.op.attrs["sharding"]) == (("model",), (("data", "model"),))
    assert 'Variable(v/initial, sharding=["model"])' in str(graph)
    assert 'Shard(x, sharding=[["data", "model"]])' in str(graph)
    assert not gd.diff_graphs(graph, gd.loads(gd.dumps(graph)))
    assert "sdy" not in gd.to_stablehlo([x], [gd.shard(x, ["data"])])


def test_a_checkpoint_restores_onto_another_mesh(graph, tmp_path):
    start = np.arange(32, dtype=np.int64).reshape(8, 4) + 2**40
    v = gd.variable(start, sharding=("data", "model"))
    step, path = v.assign_add(1), tmp_path / "v.safetensors"
    meshes = {MESH: (4, 2), gd.Mesh(model=4, data=1): (8, 1), None: (8, 4)}
    for count, (mesh, part) in enumerate(meshes.items(), 1):
        with gd.Session(graph, mesh=mesh) as session:
            if path.exists():
                session.restore(path)
            assert_same(session.run(step), start + count, np.int64)
            assert parts(session, v) == {part}
            session.save(path)


def test_a_failed_check_keeps_a_split_variable(graph):
    v, row = gd.variable(np.zeros(4, np.float32), sharding=["data"]), gd.placeholder(gd.int32, ())
    step, session = v.scatter_add(row, 1.0), gd.Session(graph, mesh=MESH)
    with pytest.raises(gd.InvalidArgumentError, match="index 4"):
        session.run(step, {row: 4})
    assert_same(session.run(step, {row: 3}), [0, 0, 0, 1])


def test_host_ops_feeds_taps_and_timeouts_on_a_mesh(graph, tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(callbacks, "_LONGEST_CALL", 0.001)
    total = gd.variable(np.zeros(4, np.float32), sharding=["data"])

    def turn(i):
        item = ops.InfeedDequeue.create(gd.current_scope(), gd.float32, [4]).output
        doubled = gd.py_func(lambda a: a * 2, [gd.shard(item, ["model"])], gd.float32, [4])
        ops.OutfeedEnqueue.create(gd.current_scope(), gd.identity(total.assign_add(doubled), "sum"))
        return i + 1

    loop, x = gd.while_loop(lambda i: i < 3, turn, (0,)), floats(4)
    put = ops.InfeedEnqueue.create(graph.scope, x * 1, shape=[4], device_ordinal=0)
    get = ops.OutfeedDequeueV2.create(graph.scope, 0, gd.float32, [4])
    session = gd.Session(graph, mesh=MESH)
    with ThreadPoolExecutor() as pool, gd.debug.watch(session, "*/sum", tmp_path.as_uri()):
        running = pool.submit(session.run, loop)
        for count in (1, 2, 3):
            session.run(put, {x: [0, 1, 2, 3]})
            assert_same(session.run(get, timeout=60), np.arange(4) * 2 * count)
            assert_same(session.run(x + 1, {x: np.ones(4)}, timeout=60), [2] * 4)
        assert running.result() == (3,)
    assert [each.value[1] for each in gd.debug.read_dump(tmp_path)] == [2, 4, 6]
    with pytest.raises(gd.DeadlineExceededError):
        session.run(loop, timeout=0.5)
    assert_same(session.run(gd.nonzero(total * 2)[0] + 1), [2, 3, 4])
    assert gd.debug.first_non_finite(session, 1 / total).type == "Divide"
    assert not capfd.readouterr().err


def test_a_loop_on_a_mesh_reads_a_dataset_with_a_function(graph):
    iterator = gd.data.range(4).map(lambda n: n * n).prefetch(1).make_iterator()
    _, total = gd.while_loop(
        lambda i, _: i < 4, lambda i, total: (i + 1, total + iterator.get_next()), (0, np.int64(0))
    )
    session = gd.Session(graph, mesh=MESH)
    session.run(iterator.initializer)
    assert session.run(total, timeout=60) == 14


@pytest.mark.slow
def test_a_mesh_outwaits_xlas_limit_for_a_collective(graph):
    item = ops.InfeedDequeue.create(graph.scope, gd.float32, [4]).output
    total = gd.sum(gd.shard(item, ["data"]))
    put = ops.InfeedEnqueue.create(graph.scope, gd.ones(4), shape=[4], device_ordinal=0)
    session = gd.Session(graph, mesh=MESH)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(session.run, total)
        time.sleep(62)
        session.run(put)
        assert running.result() == 4


def test_validation_reports_every_misfit_at_once(graph):
    line = next_line()
    typo = gd.shard(floats(4), ["dta"])
    gd.variable(np.zeros((4, 6), np.float32), name="v", sharding=[None, ("data", "model")])
    gd.cond(True, lambda: gd.shard(typo[:3], ["model"]), lambda: typo[1:])
    x = floats("n")
    gd.shard(x, ["data"]), gd.ensure_shape(x, [3])
    with graph.scope.with_device(1):
        gd.constant(1)
    gd.validate(graph)
    with pytest.raises(gd.ValidationError) as caught:
        gd.validate(graph, MESH)
    assert [each.headline for each in caught.value.diagnostics] == [
        "Shard: Mesh(data=2, model=2) has no axis 'dta'",
        "v: 6 does not split evenly over the 4 devices of 'data' and 'model'",
        "Cond/if_true/Shard_1: 3 does not split evenly over the 2 devices of 'model'",
        "EnsureShape: it requires n == 3, but Shard_1 requires n % 2 == 0, and no sizes satisfy "
        "them together",
        "Const_1: it asks for device 1, but with a mesh every op is on all of it",
    ]
    first = caught.value.diagnostics[0]
    assert first.line == line and "did you mean 'data'" in first.message


@pytest.mark.parametrize("split", [lambda x: x, lambda x: x + 1], ids=["fed", "computed"])
def test_divisibility_is_a_requirement_of_the_run(graph, backend, split):
    x = floats("n")
    line = next_line()
    y = gd.shard(split(x), ["data"])
    session = gd.Session(graph, backend, mesh=MESH)
    assert session.run(y, {x: np.ones(4)}).shape == (4,)
    assert session.run(y, {x: np.ones(0)}).shape == (0,)
    for fed in (x, y):
        with pytest.raises(gd.InvalidArgumentError, match=f":{line}: Shard: 3 does not split"):
            session.run(y, {fed: np.ones(3)})


@pytest.mark.parametrize(
    ("make", "kind", "reason"),
    [
        (lambda g: gd.shard(floats(2, 2), ["a", "a"]), gd.ValidationError, "'a' twice"),
        (lambda g: gd.shard(floats(2), ["a", "b"]), gd.ValidationError, "fewer axes"),
        (lambda g: gd.shard(floats(2), "data"), gd.ValidationError, "such as"),
        (lambda g: gd.shard(floats(2), ['a"']), gd.ValidationError, "such as"),
        (lambda g: gd.variable([1], sharding=[("a", "a")]), gd.ValidationError, "'a' twice"),
        (lambda g: gd.Mesh(), gd.ValidationError, "at least one axis"),
        (lambda g: gd.Mesh(data=0), gd.ValidationError, "1 device or more"),
        (lambda g: gd.Session(g, mesh={"data": 2}), gd.ValidationError, "a mesh is like"),
        (lambda g: gd.Session(g, mesh=MESH, device=1), gd.InvalidArgumentError, "not both"),
        (lambda g: gd.Session(g, mesh=gd.Mesh(a=8)), gd.NotFoundError, "8 devices, but JAX has 4"),
    ],
)
def test_bad_input(graph, make, kind, reason):
    with pytest.raises(kind, match=reason):
        make(graph)


@pytest.mark.parametrize("values", [[1, np.nan, 3, 2], [np.nan] * 4, [1, 4, 3, 2]])
def test_extremes_over_a_split_axis_keep_nan(graph, values):
    y = gd.shard(x := floats(4), [("data", "model")])
    found = gd.Session(graph, mesh=MESH).run([gd.max(y), gd.min(y), gd.argmax(y)], {x: values})
    np.testing.assert_equal(found, [np.max(values), np.min(values), np.argmax(values)])


def test_a_frozen_variable_stays_split(graph):
    y = gd.identity(gd.variable(np.arange(4.0), name="v", sharding=["data"]), name="y")
    frozen = gd.Session(graph, mesh=MESH).freeze([y])
    assert frozen.operation("v").attrs["sharding"] == ("data",)
    assert_same(gd.Session(frozen, mesh=MESH).run("y"), [0, 1, 2, 3])
