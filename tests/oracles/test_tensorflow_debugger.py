"""TensorFlow's own debugger reads our dumps and serves our streams."""

import json
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from helpers import assert_same, floats

import graphdsl as gd
from graphdsl.debug import read_dump, urls, watch

pytestmark = pytest.mark.oracle


def test_debug_dump_dir_loads_our_dump(graph, backend, tmp_path):
    from tensorflow.python.debug.lib import debug_data

    x, w = floats("n", name="x"), gd.variable(np.float32(2), name="w")
    with gd.name_scope("s"):
        a = gd.identity(x * w, name="a")
        values, indices = gd.top_k(a, 1)
    with gd.name_scope(".."):
        text = gd.constant([b"a", b""], name="text")
    (doubled,) = gd.while_loop(
        lambda v: v < 20, lambda v: gd.identity(v * 2, name="twice"), (values[0],)
    )
    b = gd.identity(gd.log(-a), name="b")
    step, session = gd.optimizers.SGD().minimize(gd.sum(a)), gd.Session(graph, backend)
    with watch(session, "*", tmp_path.as_uri(), ["DebugIdentity", "DebugNanCount"]):
        session.run([b, doubled, text, indices], {x: [-1, 3]})
        late = gd.identity(b, name="late")
        session.run([late, step], {x: [-1, -1]})
    dump = debug_data.DebugDumpDir(str(tmp_path), validate=True)
    assert dump.devices() == ["/job:localhost/replica:0/task:0/device:CPU:0"]
    assert [each.tolist() for each in dump.get_tensors("s/a", 0, "DebugIdentity")] == [
        [-2, 6],
        [-2, -2],
    ]
    assert dump.get_tensors("While/body/twice", 0, "DebugIdentity") == [12, 24]
    assert dump.get_tensors(indices.op.name, 1, "DebugIdentity") == [1]
    assert dump.get_tensors("b", 0, "DebugNanCount") == [1, 0]
    assert dump.get_tensors("%../text", 0, "DebugIdentity")[0].tolist() == [b"a", b""]
    assert dump.find(debug_data.has_inf_or_nan, first_n=1)[0].node_name == "Log"
    for op in graph.operations:
        if not op.name.startswith(".."):
            assert dump.node_op_type(op.name) == op.type
            assert dump.node_inputs(op.name) == [y.name.removesuffix(":0") for y in op.inputs]
    assert sorted(run.input_names for run in dump.core_metadata) == [["x:0"]] * 2
    assert dump.size == len(read_dump(tmp_path))


def test_we_read_tensorflows_dump(tmp_path):
    import tensorflow as tf
    from tensorflow.python.debug.lib import debug_utils

    with tf.Graph().as_default():
        p = tf.compat.v1.placeholder(tf.float32, [None], name="p")
        y, options = tf.negative(p, name="s/a_1"), tf.compat.v1.RunOptions()
        debug_utils.add_debug_tensor_watch(options, "s/a_1", 0, "DebugIdentity", tmp_path.as_uri())
        tf.compat.v1.Session().run(y, {p: [1, 2]}, options=options)
    (tensor,) = read_dump(tmp_path)
    assert tensor.name == "s/a_1:0"
    assert_same(tensor.value, [-1, -2], np.float32)


@pytest.fixture
def server():
    from tensorflow.python.debug.lib import debug_data, debug_service_pb2_grpc, grpc_debug_server

    class Handler(grpc_debug_server.EventListenerBaseStreamHandler):
        def __init__(self):
            pass

        def on_core_metadata_event(self, event):
            servicer.runs.append(json.loads(event.log_message.message))

        def on_graph_def(self, graph_def, device_name, wall_time):
            servicer.nodes = [node.name for node in graph_def.node]

        def on_value_event(self, event):
            name = event.summary.value[0].node_name
            servicer.values[name] = debug_data.load_tensor_from_event(event)

    # Its own run_server() would listen on every interface.
    servicer = grpc_debug_server.EventListenerBaseServicer(0, Handler)
    servicer.runs, servicer.values = [], {}
    mounted = grpc.server(ThreadPoolExecutor(2))
    debug_service_pb2_grpc.add_EventListenerServicer_to_server(servicer, mounted)
    servicer.url = f"grpc://127.0.0.1:{mounted.add_insecure_port('127.0.0.1:0')}"
    mounted.start()
    yield servicer
    mounted.stop(0)
    urls.gates.clear()


def test_the_servicer_gets_large_tensors_and_sets_the_gates(graph, backend, server):
    x, fed = floats("n", name="x"), np.arange(2_500_000, dtype=np.float32)
    y = gd.identity(-x, name="y")
    strings = gd.constant([b"a" * 3_000_000, b"b" * 3_000_000, b"c"], name="strings")
    copy = gd.ops.CopyHost.create(graph.scope, x, "x:0", [f"DebugIdentity;{server.url};1"])
    session = gd.Session(graph, backend)

    def run():
        server.values.clear()
        result, _, copied = session.run([y, strings, copy], {x: fed})
        assert_same(result, -fed)
        return sorted(server.values), np.shares_memory(copied, fed)

    with watch(session, ["x", "y", "strings"], server.url, gated=True):
        assert run() == ([], True)
        assert sorted(server.gated_grpc_debug_watches()) == [
            (name, 0, "DebugIdentity") for name in ("strings", "x", "y")
        ]
        server.request_watch("y", 0, "DebugIdentity")
        server.request_watch("strings", 0, "DebugIdentity")
        assert run() == (["strings:0:DebugIdentity", "y:0:DebugIdentity"], True)
        assert_same(server.values["y:0:DebugIdentity"], -fed, np.float32)
        assert list(map(len, server.values["strings:0:DebugIdentity"])) == [3_000_000] * 2 + [1]
        server.request_unwatch("y", 0, "DebugIdentity")
        server.request_unwatch("strings", 0, "DebugIdentity")
        server.request_watch("x", 0, "DebugIdentity")
        assert run() == (["x:0:DebugIdentity"], False)
        server.request_unwatch("x", 0, "DebugIdentity")
        assert run() == ([], True)
    assert len(server.runs) == 4 and "y" in server.nodes


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "int64", "uint8", "int8", "bool"])
def test_the_summary_equals_tensorflows(graph, backend, dtype):
    import tensorflow as tf

    random, session = np.random.default_rng(0), gd.Session(graph, backend)
    for shape in [(), (0, 3), (1,), (2,), (7,), (40, 30), (2, 3, 4, 5)] * 3:
        array = np.array(random.normal(0, 20, shape).round(random.choice([-1, 3])))
        if dtype.startswith("float"):
            special = random.choice([np.nan, np.inf, -np.inf, -0.0], shape)
            array = np.where(random.random(shape) < random.choice([0, 0.3, 1]), special, array)
        array = (array if dtype.startswith("float") else array.astype(int)).astype(dtype)
        low, high = random.choice([-np.inf, np.inf, -10, 0, 0.1, 10], 2).tolist()
        attrs = {"tensor_name": "x:0", "lower_bound": low, "upper_bound": high}
        expected = tf.raw_ops.DebugNumericSummary(input=array, **attrs).numpy()
        x = gd.placeholder(dtype, [None] * len(shape))
        actual = session.run(gd.ops.DebugNumericSummary.create(graph.scope, x, **attrs), {x: array})
        exact = [i for i in range(len(expected)) if i not in (10, 11)]
        assert_same(actual[exact], expected[exact], np.float64)
        np.testing.assert_allclose(actual[10:12], expected[10:12], rtol=1e-12, atol=1e-12)
