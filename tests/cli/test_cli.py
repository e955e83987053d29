"""The graphdsl command."""

import json
import os
import pty
import re
import shlex
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_same, text
from typer.testing import CliRunner

import graphdsl as gd
from graphdsl.cli import app

MODEL = text("x: float32[n] = Placeholder()", "net/h = Multiply(x, 2)", "y = Sum(net/h)")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GRAPHDSL_DUMP", "")
    Path("m.gdsl").write_text(MODEL)
    Path("faulty.gdsl").write_text(text("x: int8[2] = Placeholder()", "a = Exp(x)", "b = Log(x)"))
    Path("cut.gdsl").write_text(MODEL[:60])
    np.save("x.npy", [1.0, 2.0])


def cli(line, code=0):
    result = CliRunner().invoke(app, line.split(), catch_exceptions=False)
    assert result.exit_code == code, result.output
    assert "\x1b" not in result.output
    return result


def test_show_and_draw_a_part():
    assert cli("show m.gdsl --scope net --type Mul* --dim n=3").stdout.splitlines() == [
        "net/h: float32[3] = Multiply(x, Const)",
        "# 3 other ops are not shown",
    ]
    listed = json.loads(cli("show m.gdsl --around y --json").stdout)["ops"]
    assert [op["name"] for op in listed] == ["net/h", "y"]
    assert "net/h" in cli("draw m.gdsl --name y").stdout
    assert "no op's name matches 'z'" in cli("show m.gdsl --name z", 4).stderr


def test_lower_without_weights():
    with gd.Graph() as graph:
        weight = np.arange(2000, dtype=np.float32)
        gd.placeholder(gd.float32, [2000]) * gd.constant(weight, name="w")
    gd.save(graph, "big.safetensors")
    assert len(cli("lower big.safetensors --weights omitted").stdout) < 1000
    module = cli("lower big.safetensors --weights arguments --weights-out w.npz").stdout
    assert len(module) < 1000 and "%arg1: tensor<2000xf32>" in module and '"w"' in module
    assert_same(np.load("w.npz")["w"], weight)


def test_profile_and_compare():
    report = json.loads(cli("profile m.gdsl --feed x=x.npy --runs 1 --json").stdout)
    assert report["flops"]["y"] == 2 and report["total"] == pytest.approx(
        sum(report["ops"].values())
    )
    assert cli("compare m.gdsl --feed x=x.npy").stdout == "no op differs\n"
    Path("other.gdsl").write_text(MODEL.replace("2)", "3)"))
    found = cli("compare m.gdsl other.gdsl --feed x=x.npy", 1).stdout
    assert found.startswith("m.gdsl:3:1: net/h: 2 of 2 elements differ, by up to 2")
    np.savez("theirs.npz", **{"net/h": [2, 4], "y": 7})
    found = json.loads(cli("compare m.gdsl theirs.npz --feed x=x.npy --json", 1).stdout)
    assert found["op"]["name"] == "y"


def test_check():
    assert cli("check m.gdsl").stdout == "m.gdsl: 4 ops, no faults\n"
    result = cli("check faulty.gdsl", 1)
    assert not result.stdout and result.stderr.startswith("faulty.gdsl:3:1: a: x must be a float")
    report = json.loads(cli("check faulty.gdsl --json", 1).stdout)
    assert [(d["op_name"], d["line"], d["column"]) for d in report["diagnostics"]] == [
        ("a", 3, 1),
        ("b", 4, 1),
    ]
    report = json.loads(cli("check m.gdsl --json").stdout)
    assert report == {"ok": True, "diagnostics": [], "requirements": []}


def test_check_says_which_sizes_a_graph_takes():
    lines = ["size n(max=8)", "x: float32[n] = Placeholder()", "a = Split(x, 2)", "b = Split(x, 2)"]
    Path("halves.gdsl").write_text("\n".join(["graphdsl 2", *lines, "end graph"]))
    assert cli("check halves.gdsl").stdout.splitlines()[1:] == [
        "requires n <= 8, for x",
        "requires n % 2 == 0, for a and 1 more",
    ]
    (_, even) = json.loads(cli("check halves.gdsl --json").stdout)["requirements"]
    assert even == {"requires": "n % 2 == 0", "ops": ["a", "b"]}


@pytest.mark.parametrize("command", ["check", "show", "run", "lower", "draw", "diff m.gdsl"])
def test_unreadable_files(command):
    assert cli(f"{command} cut.gdsl", 3).stderr.startswith(
        "cut.gdsl:3:20: net/h: the text is cut short"
    )
    assert cli(f"{command} none.gdsl", 3).stderr.startswith("none.gdsl: it cannot be read")


def test_show():
    assert cli("show m.gdsl").stdout == gd.dumps(gd.load("m.gdsl"))
    last = json.loads(cli("show m.gdsl --json --output net/h").stdout)["ops"][-1]
    assert (last["inputs"], last["outputs"]) == (
        ["x:0", "Const:0"],
        [{"dtype": "float32", "shape": ["n"]}],
    )
    assert json.loads(cli("show m.gdsl --summary --json").stdout)["total"]["flops"] == "2*n"
    assert cli("show m.gdsl --summary").stdout.startswith("Scope")


def test_run():
    assert cli("run m.gdsl --feed x=[1,2,3] --backend numpy").stdout == "y: float32[]\n12.0\n"
    cli("run m.gdsl --feed x=x.npy --fetch y --fetch net/h --out out.npz --dump stages")
    assert {name: value.tolist() for name, value in np.load("out.npz").items()} == {
        "y": 6,
        "net/h": [2, 4],
    }
    assert len(os.listdir("stages/0001")) == 5
    np.savez("all.npz", x=[5])
    cli("run m.gdsl --feed all.npz --out y.npy")
    assert_same(np.load("y.npy"), 10, np.float32)


@pytest.mark.parametrize(
    ("options", "code", "message"),
    [
        ("", 4, "m.gdsl:2:1: x: this placeholder, float32[n], must be fed"),
        ("--feed x=x.npy --fetch yy", 4, "m.gdsl: the graph has no op called 'yy'"),
        ("--feed x=[[1]]", 4, "another number of axes"),
        ("--feed x=x.npy --out none/y.npz", 4, "cannot be written"),
        ("--feed x=none.npy", 3, "none.npy: it cannot be read"),
        ("--feed x=pickled.npy", 3, "could run code"),
        ("--feed x=cut.npy", 3, "cut.npy: it cannot be read"),
        ("--feed x=unclosed.npy", 3, "unclosed.npy: it cannot be read"),
        ("--feed locked.npz", 3, "locked.npz: it cannot be read"),
        ("--feed x", 2, "not NAME=VALUE"),
        ("--feed x=one", 2, "neither a .npy file nor JSON"),
        ("--feed x=x.npy --out y.txt", 2, "must end in .npz"),
    ],
)
def test_a_run_that_cannot_be_done(options, code, message):
    np.save("pickled.npy", np.array([{}]))
    Path("cut.npy").write_bytes(Path("x.npy").read_bytes()[:-3])
    Path("unclosed.npy").write_bytes(Path("x.npy").read_bytes().replace(b"(2,)", b"(2, "))
    with zipfile.ZipFile("locked.npz", "w") as archive:
        archive.write("x.npy")
        archive.getinfo("x.npy").flag_bits |= 1  # it has a password
    errors = cli(f"run m.gdsl --backend numpy {options}", code).stderr
    assert message in errors and ".py" not in errors


def test_only_tensors_are_written():
    lines = "x = Const(value=[1, 2])", "put = OutfeedEnqueue(x)", "data = RangeDataset(0, 3, 1)"
    Path("g.gdsl").write_text(text(*lines))
    run = "run g.gdsl --backend numpy --out y.npy --fetch"
    assert "for one result" in cli(f"{run} put", 2).stderr
    assert "cannot hold <dataset" in cli(f"{run} data", 4).stderr
    assert not Path("y.npy").exists()
    cli(f"{run} put --fetch x")
    assert_same(np.load("y.npy"), [1, 2], np.int32)


def test_lower():
    assert "@main(%arg0: tensor<7xf32>) -> (tensor<f32>)" in cli("lower m.gdsl --dim n=7").stdout
    assert "@main(%arg0: tensor<?xf32>) -> (tensor<f32>)" in cli("lower m.gdsl").stdout
    cli("lower m.gdsl --dim n=1 -o m.gdsl", 2)
    cli("lower m.gdsl --dim n=-1", 2)


def test_convert_and_diff():
    cli("convert m.gdsl m.safetensors")
    assert cli("diff m.gdsl m.safetensors").stdout == "no differences\n"
    cli("convert m.safetensors part.gdsl --output net/h --simplify")
    assert cli("diff m.gdsl part.gdsl", 1).stdout == "- y: float32[] = Sum(net/h)\n"
    assert json.loads(cli("diff part.gdsl m.gdsl --json", 1).stdout)["added"][0]["name"] == "y"
    Path("stale.gdsl").write_text(Path("part.gdsl").read_text().replace("[n]", "[3]", 1))
    cli("check stale.gdsl", 3)
    cli("convert stale.gdsl stale.gdsl --retype")
    assert gd.load("stale.gdsl").output("net/h").shape == (3,)


def test_draw():
    assert cli("draw m.gdsl --depth 1").stdout == gd.draw(gd.load("m.gdsl"), 1).dot
    assert "must end in .html, .dot" in cli("draw m.gdsl -o m.jpg", 4).stderr


def test_a_files_text_cannot_steer_the_terminal():
    Path("e.gdsl").write_text(text('y = CheckNumerics(nan, message="\\u001b[2J") # \x1b[2J'))
    assert "\\x1b[2J: the tensor holds" in cli("run e.gdsl --backend numpy", 4).stderr


def test_only_run_loads_jax():
    lines = [
        "check m.gdsl",
        "show m.gdsl",
        "lower m.gdsl --dim n=1",
        "draw m.gdsl",
        "convert m.gdsl m.safetensors",
        "diff m.gdsl m.safetensors",
    ]
    script = f"""
import sys
from graphdsl.cli import app
assert not any(app(line.split(), standalone_mode=False) for line in {lines})
assert "jax" not in sys.modules"""
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


def on_a_terminal(*arguments):
    ours, theirs = pty.openpty()
    environment = {**os.environ, "TERM": "xterm", "NO_COLOR": ""}
    command = [sys.executable, "-m", "graphdsl", *arguments]
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=environment):
        os.close(theirs)
        shown = b""
        try:
            while chunk := os.read(ours, 4096):
                shown += chunk
        except OSError:  # how Linux ends a terminal
            pass
    os.close(ours)
    return shown.decode()


SLOW_OP = """
import time
from graphdsl import ops
class Slow(ops.Identity):
    def reference(self, x):
        time.sleep(1.5)
        return x
"""


@pytest.mark.slow
def test_a_terminal_gets_colour_and_a_spinner():
    assert "\x1b[36mfloat32[n]" in on_a_terminal("show", "m.gdsl")
    Path("slow_op.py").write_text(SLOW_OP)
    Path("slow.gdsl").write_text(text("y = Slow(1)"))
    shown = on_a_terminal("--import", "slow_op", "run", "slow.gdsl", "--backend", "numpy")
    assert "Compiling and running" in shown and "y: int32[]" in shown


def test_the_manuals_session():
    page = (Path(__file__).parents[2] / "docs" / "command-line.md").read_text()
    Path("model.gdsl").write_text(re.search(r"```text\n(.*?)```", page, re.DOTALL)[1])
    steps = re.findall(r"^\$ graphdsl (.*)\n((?:[^$`].*\n)*)", page, re.MULTILINE)
    assert len(steps) > 4
    for line, shown in steps:
        assert CliRunner().invoke(app, shlex.split(line)).output == shown, line


def npy(header):
    return b"\x93NUMPY\x01\x00" + len(header).to_bytes(2, "little") + header.encode() + bytes(8)


def header(descr="'<f4'", shape="(2,)"):
    return f"{{'descr': {descr}, 'fortran_order': False, 'shape': {shape}}}"


DAMAGED = {
    "unclosed": (npy(header(shape="((2,")), "header is damaged"),
    "empty dtype": (npy(header(descr="()")), "header is damaged"),
    "unknown dtype": (npy(header(descr="'<x4'")), "'<x4'"),
    "list as a key": (npy("{[]: 1}"), "header is damaged"),
    "too deep": (npy("-" * 9000 + "1"), "header is damaged"),
    "too long": (npy(header() + " " * 20_000), "is large"),
    "exabytes": (npy(header(shape=f"({2**60},)")), str(2**60)),
    "past 64 bits": (npy(header(shape=f"({2**70},)")), "header is damaged"),
    "no magic": (b"1.0, 2.0, 3.0", "magic"),
}


@pytest.mark.parametrize("damage", DAMAGED)
def test_a_damaged_header_is_an_unreadable_file(damage):
    content, cause = DAMAGED[damage]
    Path("bad.npy").write_bytes(content)
    with zipfile.ZipFile("bad.npz", "w") as archive:
        archive.writestr("x.npy", content)
    for feed in ("x=bad.npy", "bad.npz"):
        errors = cli(f"run m.gdsl --backend numpy --feed {feed}", 3).stderr
        assert errors.startswith(f"{feed[-7:]}: it cannot be read") and cause in errors


def test_a_feeds_path_may_have_an_equals_sign():
    Path("lr=0.1").mkdir()
    np.savez_compressed("lr=0.1/x=1.npz", x=[1, 2])
    np.save("lr=0.1/x.npy", [1, 2])
    for feed in ("lr=0.1/x=1.npz", "x=lr=0.1/x.npy"):
        assert cli(f"run m.gdsl --backend numpy --feed {feed}").stdout == "y: float32[]\n6.0\n"
    assert "with no NAME=" in cli("run m.gdsl --feed x=lr=0.1/x=1.npz", 3).stderr


def test_a_run_from_a_checkpoint(graph, backend):
    w = gd.variable([1, 2], name="w")
    gd.identity(w * 10, name="y")
    gd.save(graph, "w.gdsl")
    session = gd.Session(graph, "numpy")
    session.run(w.assign([3, 4]))
    session.save("state.safetensors")
    run = f"run w.gdsl --backend {backend}"
    assert cli(run).stdout == "y: int32[2]\n[10 20]\n"
    assert cli(f"{run} --checkpoint state.safetensors").stdout == "y: int32[2]\n[30 40]\n"
    assert cli(f"{run} --checkpoint none", 3).stderr.startswith("none: it cannot be read")
    gd.Session(gd.Graph(), "numpy").save("empty.safetensors")
    assert "no tensor called 'w'" in cli(f"{run} --checkpoint empty.safetensors", 3).stderr


def test_a_seeded_run(graph):
    y = gd.random.uniform(shape=(8,))
    gd.save(graph, "r.gdsl")

    def drawn(options):
        cli(f"run r.gdsl --backend numpy --out y.npy {options}")
        return np.load("y.npy").tolist()

    session = gd.Session(graph, "numpy", seed=0)
    assert drawn("--seed 0") == session.run(y).tolist() != drawn("--seed 1")
    assert drawn("") != drawn("")
    session.save("state.safetensors")
    assert drawn("--seed 1 --checkpoint state.safetensors") == session.run(y).tolist()
