"""gRPC: gates, breakpoints, failures and `graphdsl listen`. Every server is on 127.0.0.1."""

import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from debug_server import Recorder, serving
from helpers import floats

import graphdsl as gd
from graphdsl.debug import urls, watch
from graphdsl.debug.tfdbg import streams
from graphdsl.debug.tfdbg.listener import Listener
from graphdsl.debug.tfdbg.service import BREAKPOINT, CLOSED, OPEN
from graphdsl.formats import protos


@pytest.fixture
def server():
    recorder = Recorder()
    with serving(recorder) as recorder.url:
        yield recorder
        recorder.resume.set()
    urls.gates.clear()  # a later server may get the same port


@pytest.fixture
def unreachable():
    with socket.socket() as held:  # bound, so that nothing else can take the port
        held.bind(("127.0.0.1", 0))
        yield held, f"grpc://127.0.0.1:{held.getsockname()[1]}"


def test_gates_change_between_runs_with_no_compile_and_no_call_when_closed(
    graph, server, modules, monkeypatch
):
    x, published = floats(), []
    (y,) = gd.while_loop(lambda n: n < 5, lambda n: gd.identity(n * 2, name="n"), (x,))
    name, publish = "While/body/n", gd.ops.DebugIdentity.publish
    monkeypatch.setattr(
        gd.ops.DebugIdentity, "publish", lambda *args: published.append(1) or publish(*args)
    )
    session, seen = gd.Session(graph), []
    with watch(session, name, f"{server.url}/path", gated=True):
        for state in (None, OPEN, None, CLOSED):
            if state:
                server.set(name, state)
            assert session.run(y, {x: 2}) == 8
            seen.append([value for _, value in server.taken()])
    assert seen == [[], [4, 8], [4, 8], []]
    assert len(published) == 4 and len(modules) == 1
    assert [run["executor_step_index"] for run in server.runs] == [0, 1, 2, 3]
    assert server.runs[0]["grpc_path"] == "/path" and server.runs[0]["input_names"] == [x.name]
    (sent,) = server.graphs
    assert [n.name for n in sent.node if n.name.startswith("__")] == [
        f"__copy_{name}_0",
        f"__dbg_{name}:0_0_DebugIdentity",
    ]


def test_a_gated_op_keeps_its_type_and_its_copy_follows_the_gate(graph, backend, server):
    x, fed = floats(2, name="x"), np.float32([1, np.nan])
    copy = gd.ops.CopyHost.create(graph.scope, x, "x:0", [f"DebugNanCount;{server.url};1"])
    count = gd.ops.DebugNanCount.create(graph.scope, copy, "", "x:0", [server.url], True)
    session = gd.Session(graph, backend)
    for state in (CLOSED, OPEN, CLOSED):
        server.set("x", state, "DebugNanCount")
        copied, counted = session.run([copy, count], {x: fed})
        assert counted.tolist() == [1] and np.shares_memory(copied, fed) == (state == CLOSED)
        assert server.taken() == [("x:0:DebugNanCount", [1])] * (state == OPEN)


def test_a_folder_is_not_gated(graph, backend, server, tmp_path):
    y, session = gd.constant(1), gd.Session(graph, backend)
    with watch(session, y, [server.url, tmp_path.as_uri()], gated=True):
        session.run(y)
    assert not server.taken() and len(gd.debug.read_dump(tmp_path)) == 1


def test_a_breakpoint_holds_the_run_until_the_reply_or_a_timeout(graph, backend, server):
    v = gd.variable(0)
    step, session = v.assign_add(gd.constant(1, name="one")), gd.Session(graph, backend)
    server.set("one", BREAKPOINT)
    with watch(session, "one", server.url, gated=True), ThreadPoolExecutor() as pool:
        outcome = pool.submit(session.run, step)
        assert server.reached.wait(30) and not outcome.done()
        server.resume.set()
        assert outcome.result() == 1
        server.resume.clear()
        with pytest.raises(gd.DeadlineExceededError):
            session.run(step, timeout=0.2)
    assert session.run(v) == 1


def test_what_came_before_a_failure_arrives(graph, backend, server):
    y = gd.check_numerics(gd.identity(1 / (x := floats()), name="y"))
    session = gd.Session(graph, backend)
    with watch(session, "y", server.url), pytest.raises(gd.InvalidArgumentError):
        session.run(y, {x: 0})
    assert server.taken() == [("y:0:DebugIdentity", np.inf)]


def test_an_unreachable_server_changes_nothing_and_may_come_later(graph, unreachable):
    (held, url), v = unreachable, gd.variable(0, name="v")
    step, session = v.assign_add(1), gd.Session(graph, "numpy")
    with watch(session, "v", url):
        with pytest.raises(gd.UnavailableError, match=f"{url}' cannot be reached"):
            session.run(step)
        port = held.getsockname()[1]
        held.close()
        with serving(recorder := Recorder(), port):
            assert session.run(step) == 1
    assert len(recorder.graphs) == 1


def test_a_silent_server(graph, unreachable, monkeypatch):
    monkeypatch.setattr(streams, "PATIENCE", 0.2)
    (held, url), y, session = unreachable, gd.constant(1), gd.Session(graph, "numpy")
    held.listen()
    with (
        watch(session, y, url),
        pytest.raises(gd.UnavailableError, match=f"{url}' has not answered"),
    ):
        session.run(y)


def test_a_server_that_fails_midway_loses_no_item(graph, backend):
    def failing(requests, context):
        for _ in zip(range(2), requests, strict=False):
            yield b""
        next(requests)
        raise ValueError("out of order")

    iterator = gd.data.range(3).make_iterator()
    element, session = iterator.get_next(), gd.Session(graph, backend)
    session.run(iterator.initializer)
    with (
        serving(failing) as url,
        watch(session, element, url),
        pytest.raises(gd.UnavailableError, match=f"{url}' failed.*out of order"),
    ):
        session.run(element)
    assert session.run(element) == 0


def test_a_string_too_long_for_a_message(graph, server):
    y, session = gd.constant(b"a" * 5_000_000, name="y"), gd.Session(graph, "numpy")
    with (
        watch(session, y, server.url),
        pytest.raises(gd.ResourceExhaustedError, match="y: it cannot"),
    ):
        session.run(y)


def test_listen(graph, request):
    # A job in the background ignores Ctrl-C, and so would its child.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))
    x = floats("n", name="x")
    with gd.name_scope("s"):
        fetches = [gd.identity(1 / x, name="a"), gd.constant([b"a" * 3_000_000] * 2, name="b")]
    session = gd.Session(graph, "numpy")
    command = [sys.executable, "-m", "graphdsl", "listen", "--port", "0", "--open", "s/[ab]"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as listener:
        try:
            url = listener.stdout.readline().split()[-1]
            with watch(session, ["x", "s/?"], url, gated=True):
                session.run(fetches, {x: np.arange(2_000_000) % 2})
        finally:
            listener.send_signal(signal.SIGINT)
            urls.gates.clear()
        assert listener.stdout.read().splitlines() == [
            "3 new gates, of which 2 open",
            "run 0: s/a:0, s/b:0",
            "  s/a:0  DebugIdentity  float32[2000000]  min 1  max 1  mean 1  ! 1000000 inf",
            "  s/b:0  DebugIdentity  string[2]",
        ]
    assert url.startswith("grpc://127.0.0.1:") and listener.returncode == 130


def test_a_listener_that_restarts_sets_its_own_gates(graph):
    fetches = [gd.constant(1, name="a"), gd.constant(2, name="b")]
    session, port, arrived = gd.Session(graph, "numpy"), 0, []
    for name in "ab":
        with Listener([name], len, lambda key, _: arrived.append(key.node)).serving(port) as url:
            port = int(url.rpartition(":")[2])
            with watch(session, "?", url, gated=True):
                session.run(fetches)
    urls.gates.clear()
    assert arrived == ["a", "b"]


def test_a_dataset_that_publishes_loses_no_element_while_its_server_is_down(graph, unreachable):
    (held, url), scope = unreachable, gd.current_scope
    data = gd.data.range(4).map(
        lambda n: gd.ops.DebugIdentity.create(scope(), n, "", "n", [url]).output
    )
    iterator, session = data.batch(2).make_iterator(), gd.Session(graph, "numpy")
    element, port, recorder = iterator.get_next(), held.getsockname()[1], Recorder()
    held.close()
    with serving(Recorder(), port):
        session.run(iterator.initializer)
    with pytest.raises(gd.UnavailableError):
        session.run(element)
    with serving(recorder, port):
        assert [session.run(element).tolist() for _ in range(2)] == [[0, 1], [2, 3]]
    assert len(recorder.graphs) == 1 and len(recorder.values) == 4


def test_a_reply_of_over_4_mb(graph, server):
    y, session = gd.constant(1, name="y"), gd.Session(graph, "numpy")
    server.set("a" * 5_000_000, CLOSED)
    server.set("y", OPEN)
    with watch(session, y, server.url, gated=True):
        assert session.run(y) == 1
    assert server.taken() == [("y:0:DebugIdentity", 1)]


def test_gates_whose_names_take_over_4_mb(graph):
    fetches = [gd.constant(n, name=f"{'a' * 100_000}{n}") for n in range(45)]
    session, arrived = gd.Session(graph, "numpy"), []

    def with_grpcs_limit(requests, context):
        for event in map(protos.Event.FromString, requests):
            if not event.graph_def or event.graph_def.split(b"|")[1] == b"0":
                yield b""

    total = gd.sum(gd.stack(fetches))
    with serving(with_grpcs_limit) as url, watch(session, "a*", url, gated=True):
        assert session.run(total) == 990
    listener = Listener(["*44"], len, lambda _, value: arrived.append(value))
    with listener.serving(0) as url, watch(session, "a*", url, gated=True):
        assert session.run(fetches) == list(range(45))
    urls.gates.clear()
    assert arrived == [44]
