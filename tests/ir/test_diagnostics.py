"""The wording of diagnostics, and which faults get one.

Each program in golden/ is run, and its errors are compared with the .txt file beside it.
"""

import runpy
from pathlib import Path

import numpy as np
import pytest
from helpers import floats, next_line

import graphdsl as gd
from graphdsl.ir.check import diagnostics

GOLDEN = Path(__file__).parent / "golden"


@pytest.mark.parametrize("program", sorted(GOLDEN.glob("*.py")), ids=lambda path: path.stem)
def test_wording(program):
    with pytest.raises(gd.GraphError) as caught:
        runpy.run_path(str(program))
    text = f"{type(caught.value).__name__}: {caught.value}\n".replace(str(program), program.name)
    assert text == program.with_suffix(".txt").read_text()


def faults(graph):
    with pytest.raises(gd.ValidationError) as caught:
        gd.validate(graph)
    return caught.value.diagnostics


def test_a_fault_raises_from_its_line_and_leaves_the_graph_usable(graph):
    x = floats(2, 7)
    with pytest.raises(gd.ValidationError) as caught:
        line = next_line()
        x @ x
    (diagnostic,) = caught.value.diagnostics
    assert (diagnostic.op_name, diagnostic.file, diagnostic.line) == ("MatMul", __file__, line)
    assert len(graph) == 1 and (x @ x.T).shape == (2, 2)
    gd.validate(graph)


def test_three_planted_errors_give_three_diagnostics():
    with gd.Graph(defer_errors=True) as graph:
        line = next_line()
        a = floats(2, 7) @ floats(8, 3)
        b = floats(2, 5) + floats(2, 6)
        c = gd.reshape(floats(2, 5), (3, 3))
        gd.sum(gd.nn.softmax(a) @ b + c[0, 5])
    assert [(each.op_name, each.line - line) for each in faults(graph)] == [
        ("MatMul", 0),
        ("Add", 1),
        ("Reshape", 2),
    ]


BAD_SHAPE = lambda: floats(5) + floats(6)  # noqa: E731
BAD_DTYPE = lambda: floats(2, 3) + gd.placeholder("int32", (2, 3))  # noqa: E731
BAD_AXIS = lambda: gd.sum(floats(2, 3), axis=2)  # noqa: E731


@pytest.mark.parametrize(
    ("bad", "then"),
    [
        (BAD_SHAPE, lambda x: x.mT),  # the fix may add an axis
        (BAD_SHAPE, lambda x: (x @ np.ones(5), x @ np.ones(6))),
        (BAD_SHAPE, lambda x: gd.reshape(x, (x.shape[0], 1))),
        (lambda: gd.reshape(floats(2, 3), (7,)), lambda x: gd.ones(x.shape) + floats(6)),
        (lambda: floats("b", 16) @ floats(15, 32), lambda x: x @ np.ones((x.shape[-1], 4))),
        (lambda: gd.transpose(floats(2, 3, 4), (0, 1)), lambda x: gd.zeros(x.shape[2])),
        (lambda: gd.split(floats(4), 2, axis=40)[1], lambda x: x + floats(9)),
        (BAD_AXIS, lambda x: gd.zeros(x.shape[0])),
        (BAD_DTYPE, lambda x: x & 1),  # the fix may go either way
        (BAD_DTYPE, lambda x: gd.exp(x + 1)),
        (BAD_AXIS, lambda x: gd.top_k(x, 9).indices[0, 0, 0]),
    ],
)
def test_what_a_fix_could_cure_is_not_reported(bad, then):
    with gd.Graph(defer_errors=True) as graph:
        x = bad()
        then(x)
    assert [each.op_name for each in faults(graph)] == [x.op.name]


@pytest.mark.parametrize(
    ("bad", "then"),
    [
        (BAD_SHAPE, lambda x: ~x),
        (BAD_SHAPE, lambda x: gd.nn.relu(x @ floats(5, 8)) @ floats(9, 4)),
        (BAD_SHAPE, lambda x: (y := x @ floats(5, 8)) + y + floats(7)),
        (BAD_SHAPE, lambda x: gd.reshape(x, (2, 3)) @ floats(4, 5)),
        (BAD_SHAPE, lambda x: gd.concat([x, floats(2, 3), floats(2, 4)])),
        (BAD_DTYPE, lambda x: gd.exp(x) @ floats(4, 5)),
        (BAD_AXIS, lambda x: gd.take(x, floats(2))),
    ],
)
def test_a_fault_that_no_fix_upstream_could_cure_is_reported(bad, then):
    with gd.Graph(defer_errors=True) as graph:
        x = bad()
        y = then(x)
    assert [each.op_name for each in faults(graph)] == [x.op.name, y.op.name]


def test_building_goes_on_with_the_likely_rank():
    with gd.Graph(defer_errors=True) as graph:
        batch, length, _ = (hidden := floats("b", "s", 7) @ floats(8, 8)).shape
        gd.reshape(hidden, (batch, length, 2, 4))
    assert len(faults(graph)) == 1 and "# error: the inner sizes" in str(graph)


def test_a_size_is_traced_to_the_op_that_made_it():
    with gd.Graph(defer_errors=True) as graph:
        joined = gd.concat([floats(2, 3), floats(2, 4)], axis=1)
        projected = floats(9, 5) @ floats(5, 8, name="w")
        gd.nn.softmax(joined * 2).T[:, 0] + gd.sum(gd.nn.relu(projected + floats(8)), axis=0)
    (message,) = [each.message for each in faults(graph)]
    assert "comes from axis 1 of Concat 'Concat'" in message
    assert "comes from axis 1 of Placeholder 'w'" in message


def test_many_operands_are_cut_short_but_the_clash_is_shown(graph):
    parts = [floats(1, 2) for _ in range(500)]
    with pytest.raises(gd.ValidationError) as caught:
        gd.concat([*parts, floats(1, 3, name="odd"), *parts])
    assert "..., odd: float32[1, 3], ...])" in str(caught.value) and len(str(caught.value)) < 1200


def test_code_that_trips_over_a_faulty_result_gets_the_fault():
    with pytest.raises(gd.ValidationError, match="has 6 elements"), gd.Graph(defer_errors=True):
        np.ones(gd.reshape(floats(2, 3), (7,)).shape)


def test_a_refused_op_leaves_its_name_free(graph):
    for expected in ("x", "x_1"):
        with pytest.raises(gd.ValidationError):
            floats(-1, name="x")
        assert floats(1, name="x").op.name == expected


def test_many_faults_on_one_chain_walk_it_once(monkeypatch):
    steps, step = [], diagnostics._passed_on_from
    monkeypatch.setattr(diagnostics, "_passed_on_from", lambda *a: steps.append(a) or step(*a))
    with gd.Graph(defer_errors=True) as graph:
        y, w = floats(2), floats(3)
        for _ in range(100):
            (y := -y) + w
    assert len(faults(graph)) == 100 and len(steps) < 110


def test_no_hint_turns_a_mask_into_an_index_or_back(graph):
    x = floats(2, 2)
    for call in (lambda: gd.scatter(x, x[0] > 0, 9), lambda: gd.nn.attention(x, x, x, mask=x)):
        with pytest.raises(gd.ValidationError) as caught:
            call()
        assert "hint" not in str(caught.value)
