"""save and load, the frozen samples, and the stage dumps."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from helpers import assert_same, floats, text

import graphdsl as gd
from graphdsl.ir.opdef.op import registry

SAMPLES = Path(__file__).parents[1] / "samples"


@pytest.fixture(params=[".gdsl", ".safetensors"])
def path(request, tmp_path):
    return tmp_path / f"modèle{request.param}"


@pytest.fixture
def model(graph):
    x = floats("b", 30, name="x")
    h = gd.identity(x @ gd.constant(np.arange(900.0).reshape(30, 30).T, gd.float32, "w"), name="h")
    gd.identity(gd.reshape(h, (x.shape[0], -1, 3)), name="y")
    return graph


def test_every_dtype_comes_back(graph, path):
    for dtype in gd.extend.NUMERIC_OR_BOOL.members:
        gd.constant((np.arange(600).reshape(20, 30) % 7).astype(dtype.dtype))
    gd.constant([f"word {i}" for i in range(20)])
    gd.save(graph, path)
    assert gd.dumps(gd.load(str(path))) == gd.dumps(graph)
    assert os.listdir(path.parent) == [path.name]


def test_other_tools_read_the_weights(model, tmp_path):
    gd.save(model, tmp_path / "m.safetensors")
    weights = safetensors.numpy.load_file(tmp_path / "m.safetensors")
    assert_same(weights["w"], np.arange(900).reshape(30, 30).T, np.float32)


def test_a_part_can_be_loaded(model, path):
    gd.save(model, path)
    assert [op.name for op in gd.load(path, outputs=["h"]).operations] == ["x", "w", "MatMul", "h"]
    assert [op.name for op in gd.load(path, inputs=["h"]).operations] == ["h", "Reshape", "y"]
    assert gd.load(path, {"h": (gd.int8, (5, 12))}, ["y"]).output("y").shape == (5, 4, 3)


def test_damaged_files(model, path):
    gd.save(model, path)
    whole = path.read_bytes()
    for content in [b"", whole[:5], whole[:100], whole[:-9], b"\xff" * 64]:
        path.write_bytes(content)
        with pytest.raises(gd.LoadError, match=path.name):
            gd.load(path)


def test_files_that_are_not_graphs(tmp_path):
    safetensors.numpy.save_file({"w": np.ones(3)}, tmp_path / "weights.safetensors")
    (tmp_path / "folder.gdsl").mkdir()
    (tmp_path / "latin.gdsl").write_bytes(text("# café").encode("latin-1"))
    reasons = {
        "weights.safetensors": "no graph",
        "folder.gdsl": "directory",
        "none.gdsl": "No such file",
        "none.safetensors": "No such file",
        "m.tflite": "ends in one of .gdsl",
        "latin.gdsl": ":2:6: this is not UTF-8",
    }
    for name, reason in reasons.items():
        with pytest.raises(gd.LoadError, match=reason):
            gd.load(tmp_path / name)


def test_a_windows_file(tmp_path):
    content = text("# café", "", 'c = Const(value="é")').replace("\n", "\r\n")
    (tmp_path / "w.gdsl").write_bytes(content.encode("utf-8-sig"))
    assert gd.load(tmp_path / "w.gdsl").operation("c").attrs["value"] == "é".encode()


def test_a_save_keeps_links_and_permissions(model, path):
    link = path.with_stem("link")
    path.touch(0o640)
    link.symlink_to(path)
    gd.save(model, link)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o640 and len(gd.load(path)) == 6


def test_a_refused_save_leaves_the_old_file(model, path):
    path.write_text("old")
    with pytest.raises(gd.NotFoundError, match=r"test_files.py:\d+: .* cannot be written"):
        gd.save(model, path.parent / "missing" / path.name)
    gd.py_func(print, [], gd.int8, ())
    with pytest.raises(gd.UnimplementedError):
        gd.save(model, path)
    assert path.read_text() == "old" and len(os.listdir(path.parent)) == 1


SAVE_PAST_A_LIMIT = """
import resource, signal, sys
import numpy as np, graphdsl as gd
with gd.Graph() as graph:
    gd.constant(np.arange(10**5))
signal.signal(signal.SIGXFSZ, getattr(signal, sys.argv[2]))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (10**5, 10**5))
gd.save(graph, sys.argv[1])
"""


@pytest.mark.parametrize("action", ["SIG_DFL", "SIG_IGN"], ids=["killed", "disk full"])
def test_a_save_that_stops_halfway_leaves_the_old_file(model, path, action):
    gd.save(model, path)
    old = path.read_bytes()
    command = [sys.executable, "-B", "-c", SAVE_PAST_A_LIMIT, path, action]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if action == "SIG_DFL":
        assert done.returncode == -signal.SIGXFSZ
    else:
        assert "cannot be written" in done.stderr and os.listdir(path.parent) == [path.name]
    assert path.read_bytes() == old


@pytest.mark.parametrize("name", ["v1.gdsl", "v1.safetensors"])
def test_the_frozen_samples_open(name, backend):
    graph = gd.load(SAMPLES / name)
    x = np.float32([[1, -2, 3, 4], [0, 5, -6, 7], [8, 9, 1, -2]])
    found = gd.Session(graph, backend).run(["y", "picked", "odd", "words"], {"x": x})
    product = x @ (np.arange(400).reshape(4, 100) / 4)
    assert_same(found[0], np.maximum(product, 0)[::2].sum(1), np.float32)
    assert_same(found[1], x[x > 4])
    assert found[2].view(np.uint32).tolist() == [0x7FC00001, 0x80000000]
    assert found[3].tolist() == [b'"\n', b"\xff"]


def test_the_frozen_sample_of_an_imported_graph_keeps_what_is_built_in():
    text = (SAMPLES / "v1-imported.gdsl").read_text()
    graph, x = gd.loads(text), np.ones((1, 2, 3), np.float32)
    assert gd.Session(graph, "numpy").run("y", {"x": x}).shape == (1, 6)
    with pytest.raises(gd.InvalidArgumentError, match=r"sizes: .* \[-1, 6\], was built into other"):
        gd.Session(graph, "numpy").run("y", {"x": x, "sizes": [3, 2]})
    assert "built in" in str(gd.diff_graphs(graph, gd.loads(text.replace(" built in", ""))))


@pytest.mark.parametrize("sample", sorted(SAMPLES.glob("v*-ops.txt")), ids=lambda path: path.name)
def test_no_op_changes_what_its_stored_text_means(sample):
    """Files name fields, and leave defaults out. So an op may only gain fields with defaults."""
    for line in sample.read_text().splitlines():
        name, *fields = line.split("; ")
        schema = registry[name].schema
        now = [str(each) for each in schema.call.parameters.values()]
        assert now[: len(fields)] == fields and all("=" in each for each in now[len(fields) :])


def test_each_stage_of_a_run_is_dumped(graph, tmp_path, monkeypatch):
    monkeypatch.setenv("GRAPHDSL_DUMP", str(tmp_path / "stages"))
    x = floats("n", name="x")
    gd.tanh(x)
    y = gd.mean(x)
    with gd.Session(graph) as session:
        for length in (3, 3, 5):
            session.run(y, {x: np.ones(length)})
    first, second = sorted((tmp_path / "stages").iterdir())
    built, expanded, specialised, stablehlo, optimised = (
        f.read_text() for f in sorted(first.iterdir())
    )
    assert built == text("x: float32[n] = Placeholder()", "Mean: float32[] = Mean(x)")
    assert "Mean/Sum: float32[] = Sum(x)" in expanded and "SizeValue(value=n," in expanded
    assert "x: float32[3]" in specialised and "stablehlo.reduce" in stablehlo
    assert optimised.startswith("HloModule") and "f32[3]" in optimised
    assert (
        gd.Session(gd.load(second / "3-specialised.gdsl"), "numpy").run(
            "Mean/Divide", {"x": np.arange(5)}
        )
        == 2
    )


def test_a_shared_weight_stays_shared(model, tmp_path):
    with gd.Graph() as twice:
        for _ in range(2):
            gd.inline(model, {"x": floats(1, 30)})
    for _ in range(2):
        gd.save(twice, tmp_path / "m.safetensors")
        twice = gd.load(tmp_path / "m.safetensors")
    assert twice.operation("w").attrs["value"] is twice.operation("w_1").attrs["value"]
