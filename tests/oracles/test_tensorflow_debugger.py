"""TensorFlow's own debugger reads our dumps and serves our streams."""

import itertools
import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from helpers import assert_same, floats
from typer.testing import CliRunner

import graphdsl as gd
from graphdsl.cli import app
from graphdsl.debug import OpaqueTensor, read_dump, urls, watch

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


def publish_variables(url, debug_op="DebugIdentity", names="handle|old|list|complex|small|y"):
    """Has TensorFlow initialise a variable of each kind, and then use them."""
    import tensorflow as tf
    from tensorflow.python.debug.lib import debug_utils

    v1 = tf.compat.v1
    with tf.Graph().as_default() as graph:
        handle = v1.Variable([1.0, 2.0], name="handle", use_resource=True)
        old = v1.Variable([3.0, 4.0], name="old", use_resource=False)
        y = tf.multiply(handle, old, name="y")
        items = tf.raw_ops.TensorListFromTensor(tensor=y, element_shape=-1, name="list")
        small = tf.bitcast(tf.cast(y, tf.int8), tf.qint8, name="small")
        fetches = [tf.complex(y, -y, name="complex"), small, items.op]
        options = v1.RunOptions()
        debug_utils.watch_graph(options, graph, debug_op, url, f"^({names})$")
        as_built = {"rewrite_options": {"disable_meta_optimizer": True}}
        with v1.Session(config=v1.ConfigProto(graph_options=as_built)) as session:
            session.run(v1.global_variables_initializer(), options=options)
            session.run(fetches, options=options)


SHOWN = [
    "complex:0 DebugIdentity complex64[2]",
    "handle:0 DebugIdentity resource[]",
    "handle:0 DebugIdentity resource[]",
    "list:0 DebugIdentity variant[]",
    "old:0 DebugIdentity float32[2] 3 4 3.5",
    "old:0 DebugIdentity float32[2] uninitialised",
    "small:0 DebugIdentity qint8[2]",
    "y:0 DebugIdentity float32[2] 3 8 5.5",
]


def rows_of_dump(folder):
    result = CliRunner().invoke(app, ["dump", str(folder)])
    _, *rows, total = result.stdout.splitlines()
    assert result.exit_code == 0 and total.startswith("0 of")
    return sorted(" ".join(row.split()[1:]) for row in rows)


def test_we_read_tensorflows_dump_of_variables(tmp_path):
    publish_variables(tmp_path.as_uri())
    values = {(each.run, each.name): each.value for each in read_dump(tmp_path)}
    assert values[0, "old:0"] == OpaqueTensor("float32", (2,), is_initialized=False)
    assert values[0, "handle:0"] == OpaqueTensor("resource", ())
    assert_same(values[1, "old:0"], [3, 4], np.float32)
    assert_same(values[1, "complex:0"], [3 - 3j, 8 - 8j], np.complex64)
    assert rows_of_dump(tmp_path) == SHOWN


def test_tensorflows_summary_of_an_uninitialised_variable(tmp_path):
    publish_variables(tmp_path.as_uri(), "DebugNumericSummary", "old")
    assert rows_of_dump(tmp_path) == [
        "old:0 DebugNumericSummary float32[2] 3 4 3.5",
        "old:0 DebugNumericSummary float32[2] uninitialised",
    ]


@pytest.mark.parametrize("debug_op", ["DebugIdentity", "DebugIdentity(gated_grpc=true)"])
def test_we_listen_to_tensorflows_stream_of_variables(debug_op):
    command = [sys.executable, "-m", "graphdsl", "listen", "--port", "0", "--open", "*"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as listener:
        watchdog = threading.Timer(120, listener.terminate)  # or a lost line would hang the test
        watchdog.start()
        try:
            publish_variables(listener.stdout.readline().split()[-1], debug_op)
            # TensorFlow does not wait for the server to take a run's last tensors.
            lines = (line for line in listener.stdout if line.startswith(" "))
            rows = list(itertools.islice(lines, len(SHOWN)))
        finally:
            watchdog.cancel()
            listener.terminate()
    cells = ([word for word in row.split() if word not in ("min", "max", "mean")] for row in rows)
    assert sorted(map(" ".join, cells)) == SHOWN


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
