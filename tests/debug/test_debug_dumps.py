"""Watches, and the folders that they write."""

import errno
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_same, floats
from hypothesis import given
from typer.testing import CliRunner

import graphdsl as gd
from graphdsl.cli import app
from graphdsl.debug import read_dump, watch
from graphdsl.formats import protos
from graphdsl.testing import graphs
from graphdsl.testing.arrays import disagreement

SAMPLE = Path(__file__).parents[1] / "samples" / "v1-dump"


def dumped(folder):
    return [(each.name, each.value.tolist()) for each in read_dump(folder)]


def test_a_watch_publishes_what_matches_while_it_is_open(graph, backend, tmp_path):
    x, w = floats("n", name="x"), gd.variable(2.0, name="w")
    with gd.name_scope("dense"):
        y = gd.identity(x * w, name="y")
        gd.identity(x, name="unused")
    step, session = w.assign_add(gd.sum(y)), gd.Session(graph, backend)
    compiled, before = session.compile([x], [y]), str(graph)
    with watch(session, ["dense/[yu]*", x, "w"], tmp_path.as_uri()):
        assert session.run(step, {x: [1, 2]}) == 8
        compiled(np.float32([3]))
    session.run(step, {x: [1]})
    compiled(np.float32([3]))
    assert dumped(tmp_path) == [
        ("x:0", [1, 2]), ("w:0", 2), ("dense/y:0", [2, 4]),
        ("x:0", [3]), ("w:0", 8), ("dense/y:0", [24]),
    ]  # fmt: skip
    assert [each.run for each in read_dump(tmp_path)] == [0, 0, 0, 1, 1, 1]
    assert str(graph) == before


@pytest.mark.slow
@given(graphs())
def test_every_tensor_of_a_random_graph(tmp_path_factory, case):
    if case.expected is None:
        return
    folder, session = tmp_path_factory.mktemp("dump"), gd.Session(case.graph)
    with watch(session, "*", folder.as_uri()):
        session.run(case.fetches, case.feeds)
    found = {each.name: each.value for each in read_dump(folder)}
    assert {x.name for x in case.fetches} <= found.keys()
    for x, expected in case.expected.items():
        assert x.name not in found or not disagreement(found[x.name], expected)


@pytest.mark.parametrize("driven", [False, True])
def test_inside_loops_branches_and_functions(graph, backend, tmp_path, driven):
    @gd.function
    def halved(n):
        if driven:  # a size that data decides makes the host drive the loop
            n += gd.sum(gd.nonzero(gd.stack([n]))[0], dtype=gd.int32)
        return gd.identity(n // 2, name="next")

    def turn(n):
        return gd.cond(n % 2 == 0, lambda: halved(n), lambda: gd.identity(3 * n + 1, name="next"))

    start = gd.placeholder(gd.int32, ())
    (end,) = gd.while_loop(lambda n: n > 1, turn, (start,))
    session = gd.Session(graph, backend)
    with watch(session, "*/next", tmp_path.as_uri()):
        assert session.run(end, {start: 3}) == 1
    assert [value for _, value in dumped(tmp_path)] == [10, 5, 16, 8, 4, 2, 1]


def test_random_numbers_and_training_are_unchanged(graph, backend, tmp_path):
    w = gd.variable(np.float32([1, 2]))
    step = gd.optimizers.SGD(0.5).minimize(gd.sum(w * gd.round(10 * gd.random.uniform([2]))))
    watched, plain = (gd.Session(graph, backend, seed=1) for _ in range(2))
    with watch(watched, "*", tmp_path.as_uri(), ["DebugIdentity", "DebugNanCount"]):
        for session in (watched, plain) * 3:
            session.run(step)
    assert_same(watched.run(w), plain.run(w))


def test_each_debug_op_skips_what_it_does_not_accept(graph, backend, tmp_path):
    arrays = [np.array([b"a", b"\0"], object), np.array(True), np.zeros((0, 2), gd.bfloat16.dtype)]
    fetches = [gd.constant(array, name="c") for array in arrays]
    session = gd.Session(graph, backend)
    with watch(session, "c*", tmp_path.as_uri(), ["DebugIdentity", "DebugNanCount"]):
        session.run(fetches)
    *values, count = (each.value for each in read_dump(tmp_path))
    for value, array in zip([*values, count], [*arrays, np.zeros(1, np.int64)], strict=True):
        assert_same(value, array, array.dtype)


def test_watches_nest_and_an_equal_one_compiles_nothing(graph, modules, tmp_path):
    a = gd.identity(x := floats(), name="a")
    b = gd.identity(a + 1, name="b")
    session = gd.Session(graph)
    for _ in range(2):
        with watch(session, "a", tmp_path.as_uri()), watch(session, ["a", "b"], tmp_path.as_uri()):
            session.run(b, {x: 1})
    assert dumped(tmp_path) == [("a:0", 1), ("b:0", 2)] * 2 and len(modules) == 1


@pytest.mark.parametrize(
    ("arguments", "kind", "reason"),
    [
        (["dens/*", "file://a"], gd.NotFoundError, r"'dens/\*'(.|\n)*did you mean 'dense/\*'"),
        ([["dense/*", "zzz"], "file://a"], gd.NotFoundError, "matches 'zzz'"),
        (["dense/*", "a"], gd.InvalidArgumentError, "debug URL"),
        (["dense/*", []], gd.InvalidArgumentError, "needs a URL"),
        (["dense/*", "file://a", "Debug"], gd.InvalidArgumentError, "a debug op is one of"),
        (["dense/*", "file://a", "DebugNanCount(a=1)"], gd.InvalidArgumentError, "not an option"),
        (["dense/*", "file://a", "DebugNanCount(gated_grpc=2)"], gd.InvalidArgumentError, "option"),
        (["dense/*", "file://a", "DebugNanCount"], gd.InvalidArgumentError, r"is bool\[\]"),
    ],
)
def test_a_bad_watch(graph, arguments, kind, reason):
    with gd.name_scope("dense"):
        gd.constant(True, name="y")
    with pytest.raises(kind, match=reason):
        watch(gd.Session(graph, "numpy"), *arguments)


def test_no_name_leads_outside_the_folder(graph, tmp_path):
    folder = tmp_path / "a" / "b" / "dump"
    with gd.name_scope(".."), gd.name_scope(".."), gd.name_scope(".."):
        inner = gd.constant(1, name="..")
    long = gd.identity(inner, name="x" * 1000)
    odd = "_tfdbg_graph_hash/../../..//./y"
    own = gd.ops.DebugIdentity.create(graph.scope, long, "", odd, [folder.as_uri()])
    session = gd.Session(graph, "numpy")
    with watch(session, [inner, long], folder.as_uri()):
        session.run(own)
    assert dumped(folder) == [(inner.name, 1), (long.name, 1), (f"{odd}:0", 1)]
    assert all(folder in path.parents for path in tmp_path.rglob("*") if path.is_file())


def test_the_limit_counts_what_is_in_the_folder_and_loses_nothing(graph, backend, tmp_path):
    iterator = gd.data.from_tensor_slices(
        np.arange(9000, dtype=np.float32).reshape(9, -1)
    ).make_iterator()
    total = gd.variable(0.0)
    step = total.assign_add(gd.identity(iterator.get_next(), name="batch")[0])
    session = gd.Session(graph, backend, dump_limit=11_000)
    session.run(iterator.initializer)
    with watch(session, "batch", tmp_path.as_uri()):
        assert [session.run(step), session.run(step)] == [0, 1000]
        with pytest.raises(gd.ResourceExhaustedError, match=f"{tmp_path.as_uri()}.*11,000"):
            session.run(step)
        assert sum(p.stat().st_size for p in tmp_path.rglob("*") if p.is_file()) <= 11_000
        read_dump(tmp_path)[0].path.unlink()
        assert session.run(step) == 3000


def test_a_full_disk_names_the_url_and_leaves_no_part_of_a_file(
    graph, backend, tmp_path, monkeypatch
):
    def write_bytes(path, content, write=Path.write_bytes):
        write(path, content[:1000])
        if len(content) > 1000:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", write_bytes)
    y, session = gd.identity(gd.ones(1000), name="y"), gd.Session(graph, backend)
    with (
        pytest.raises(gd.ResourceExhaustedError, match=f"{tmp_path.as_uri()}.*No space"),
        watch(session, "y", tmp_path.as_uri()),
    ):
        session.run(y)
    assert read_dump(tmp_path) == [] and not list(tmp_path.glob(".*"))


def test_a_missing_extra_gives_the_command(graph, tmp_path, monkeypatch):
    for name in ("formats.protos", "debug.tfdbg.events", "debug.tfdbg.folders"):
        monkeypatch.delitem(sys.modules, f"graphdsl.{name}", raising=False)
    monkeypatch.delattr("graphdsl.formats.protos")
    monkeypatch.delattr("graphdsl.debug.tfdbg.events", raising=False)
    monkeypatch.setitem(sys.modules, "tensorboard.compat.proto.event_pb2", None)
    y, session = gd.constant(1), gd.Session(graph, "numpy")
    with (
        pytest.raises(gd.UnavailableError, match=r"pip install \"\.\[tf\]\""),
        watch(session, y, tmp_path.as_uri()),
    ):
        session.run(y)


def test_the_frozen_dump_reads_and_its_table_marks_the_unhealthy():
    found = read_dump(SAMPLE)
    assert [(each.name, each.debug_op) for each in found[:2]] == [
        ("x:0", "DebugIdentity"),
        ("x:0", "DebugNumericSummary"),
    ]
    assert_same(found[2].value, [-np.inf, 0, np.nan], np.float32)
    assert CliRunner().invoke(app, ["dump", str(SAMPLE)]).output.splitlines() == [
        "run  tensor   debug op             type        min  max  mean  health",
        "0    x:0      DebugIdentity        float32[3]  -1   1    0",
        "0    x:0      DebugNumericSummary  float32[3]  -1   1    0",
        "0    s/log:0  DebugIdentity        float32[3]  0    0    0     ! 1 NaN, 1 -inf",
        "0    s/log:0  DebugNumericSummary  float32[3]  0    0    0     ! 1 NaN, 1 too low",
        "2 of 4 unhealthy",
    ]


def test_damaged_dumps(graph, tmp_path):
    with pytest.raises(gd.LoadError, match="holds no dump"):
        read_dump(tmp_path)
    with pytest.raises(gd.LoadError, match="No such file"):
        read_dump(tmp_path / "absent")
    y, session = gd.constant([1, 2]), gd.Session(graph, "numpy")
    with watch(session, y, tmp_path.as_uri()):
        session.run(y)
    (tensor,) = read_dump(tmp_path)
    (tensor.path.parent / ".DS_Store").touch()
    event = protos.Event.FromString(whole := tensor.path.read_bytes())
    event.summary.value[0].tensor.tensor_shape.dim[0].size = 2**60
    for content, reason in [
        (whole[:-5], "cut short"),
        (b"", "holds no tensor"),
        (event.SerializeToString(), "does not hold the elements"),
    ]:
        tensor.path.write_bytes(content)
        with pytest.raises(gd.LoadError, match=f"{tensor.path.name}.*{reason}"):
            [each.value for each in read_dump(tmp_path)]
    (metadata,) = tmp_path.glob("*metadata*")
    metadata.write_bytes(metadata.read_bytes().replace(b'version": 1', b'version": 2'))
    with pytest.raises(gd.LoadError, match="version 2"):
        read_dump(tmp_path)


def test_runs_that_overlap_keep_their_numbers_and_one_graph(graph, backend, tmp_path):
    y, session = gd.identity(x := floats(name="x"), name="y"), gd.Session(graph, backend)
    with watch(session, [x, y], tmp_path.as_uri()), ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda i: session.run(y, {x: i}), range(40)))
    pairs = {(each.run, float(each.value)) for each in read_dump(tmp_path.as_uri())}
    assert sorted(run for run, _ in pairs) == list(range(40))
    assert len(list(tmp_path.glob("*/_tfdbg_graph*"))) == 1


def test_sessions_of_different_graphs_share_a_folders_graph(tmp_path):
    for name in "aba":
        with (
            gd.Graph() as graph,
            watch(
                session := gd.Session(graph, "numpy"), gd.constant(1, name=name), tmp_path.as_uri()
            ),
        ):
            session.run(name)
    (path,) = tmp_path.glob("*/_tfdbg_graph*")
    merged = protos.GraphDef.FromString(protos.Event.FromString(path.read_bytes()).graph_def)
    assert sorted(node.name for node in merged.node) == ["a", "b"]


def test_a_function_that_a_dataset_shares_with_the_run(graph, backend, tmp_path):
    doubled = gd.function(lambda n: gd.identity(n * 2, name="inner"))
    iterator = gd.data.range(3).map(doubled).make_iterator()
    start = gd.constant(5, gd.int64)
    (y,) = gd.while_loop(
        lambda n: n < 9, lambda n: gd.cond(n > 0, lambda: doubled(n), lambda: n), (start,)
    )
    with watch(session := gd.Session(graph, backend), "*/inner", tmp_path.as_uri()):
        assert session.run([iterator.initializer, iterator.get_next(), y]) == [None, 0, 10]
    assert [value for _, value in dumped(tmp_path)] == [10]


def test_a_feed_from_an_absent_device(graph, tmp_path):
    with graph.scope.with_device(99):
        x = floats(name="x")
    with watch(session := gd.Session(graph), x, tmp_path.as_uri()):
        assert session.run(x + 1, {x: 1}) == 2
    assert dumped(tmp_path) == [("x:0", 1)]
