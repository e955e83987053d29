"""The typed API, the layers, the examples and the docs."""

import doctest
import importlib
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from graphdsl import ops
from graphdsl.ir.opdef.op import registry

ROOT = Path(__file__).parents[2]


def python(*arguments):
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=ROOT,
        capture_output=True,
        text=True,
        check=False,
    )


@pytest.mark.slow
def test_mypy_rejects_the_wrong_calls_and_no_others(tmp_path):
    path = Path(__file__).with_name("typed_calls.py")
    report = python("-m", "mypy", "--cache-dir", tmp_path, "--follow-imports=silent", path).stdout
    lines = enumerate(path.read_text().splitlines(), 1)
    wanted = {
        (str(n), match[1]) for n, line in lines if (match := re.search(r"# wrong: (\S+)", line))
    }
    assert len(wanted) > 5
    assert set(re.findall(r"calls\.py:(\d+): error: .*\[(\S+)\]$", report, re.MULTILINE)) == wanted


def test_the_layers_hold():
    outcome = python("-c", "from importlinter.cli import lint_imports as f; exit(f(no_cache=True))")
    assert outcome.returncode == 0 and "0 broken" in outcome.stdout, outcome.stdout


def test_ops_lists_the_whole_registry():
    for path in sorted((ROOT / "graphdsl").rglob("*.py")):
        if "= result()" in path.read_text() or "family=True" in path.read_text():
            importlib.import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
    ours = {name: op_class for name, op_class in registry.items() if op_class.is_builtin()}
    assert {name: getattr(ops, name) for name in ops.__all__} == ours
    assert all(op_class.__doc__ for op_class in ours.values())


def test_the_op_reference_is_current():
    maker = runpy.run_path(str(ROOT / "docs" / "make_reference.py"))
    assert maker["PAGE"].read_text() == maker["text"](), "run python docs/make_reference.py"
    assert maker["STUB"].read_text() == maker["stub"](), "run python docs/make_reference.py"


def test_quickstart():
    output = python("examples/quickstart.py").stdout
    assert "scores: float32[batch, 3] = Identity(Softmax)" in output
    assert "[[0.333 0.333 0.333]]" in output and "axis 2 is 5, not 4" in output


PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]


NEEDS_ORACLES = re.compile(">>> import (torch|sentence_similarity)")
WITH_EXAMPLES = [
    pytest.param(page, id=page.name, marks=[pytest.mark.oracle] * bool(NEEDS_ORACLES.search(text)))
    for page in PAGES
    if ">>>" in (text := page.read_text())
]


@pytest.mark.parametrize("page", WITH_EXAMPLES)
def test_the_examples_on_a_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = re.sub(r"^```.*$", "", page.read_text(), flags=re.MULTILINE)
    test = doctest.DocTestParser().get_doctest(
        text, {"__name__": "__main__"}, page.name, str(page), 0
    )
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    assert runner.run(test).failed == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.slow
def test_stream_training():
    output = python("examples/stream_training.py", "--epochs", 8).stdout
    assert float(re.search(r"after 512 steps: ([\d.]+)%", output)[1]) > 95


@pytest.mark.slow
def test_recommend_beats_popularity():
    output = python("examples/recommend.py", "--steps", 400).stdout
    popularity, learned = map(float, re.findall(r"([\d.]+)%", output))
    assert learned > 1.5 * popularity
