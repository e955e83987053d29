"""Freezing branches, loops and functions that are given a variable's handle."""

import numpy as np
import pytest
from helpers import assert_same, floats
from plain_client import on_plain_client

import graphdsl as gd
from graphdsl import ops
from graphdsl.control import tracing
from graphdsl.ir.traversal import nested

# Each applies `f` twice.
REGIONS = {
    "while": lambda f, x: gd.while_loop(lambda i, x: i < 2, lambda i, x: (i + 1, f(x)), (0, x))[1],
    "scan": lambda f, x: gd.scan(lambda x, _: (f(x), None), x, length=2)[0],
    "cond": lambda f, x: gd.cond(x[0] > 0, lambda: f(f(x)), lambda: -f(x)),
    "function": lambda f, x: (shared := gd.function(f))(shared(x)),
}
NESTS = [
    *([name] for name in REGIONS),
    ["while", "cond", "function"],
    ["function", "scan", "while"],
]


@pytest.fixture(autouse=True)
def by_handle(monkeypatch):
    monkeypatch.setattr(tracing, "hoist_reads", lambda *traces: None)


def inside(names, f, x):
    return REGIONS[names[0]](lambda x: inside(names[1:], f, x), x) if names else f(x)


def handles(graph):
    return [x for op in nested(graph.operations) for x in op.outputs if x.dtype.referent]


@pytest.mark.parametrize("names", NESTS, ids="-".join)
def test_reads_become_the_constant(graph, backend, names):
    x, v = floats(2, name="x"), gd.variable([0.0, 0.0], name="v")
    y, session = inside(names, lambda x: x + v, x), gd.Session(graph, backend)
    assert v.handle in set(y.op.inputs) and not y.op.writes_variable
    session.run(v.assign([3.0, -1.0]))
    frozen = gd.loads(gd.dumps(session.freeze([y])))
    given = np.float32([1, 2])
    expected = given + 2 ** len(names) * np.float32([3, -1])
    assert handles(frozen) == []
    assert_same(gd.Session(frozen, backend).run(y.name, {"x": given}), expected)
    text = gd.to_stablehlo([frozen.output("x")], [frozen.output(y.name)])
    assert_same(on_plain_client(text, given)[0], expected)


@pytest.mark.parametrize("names", NESTS, ids="-".join)
def test_a_write_is_refused_by_name(graph, names):
    v, count = gd.variable([0.0, 0.0]), gd.variable(0)

    def counted(x):
        count.assign_add(1)
        return x + v

    y = inside(names, counted, floats(2))
    assert y.op.writes_variable
    with pytest.raises(gd.InvalidArgumentError, match="/AssignAdd: it writes a variable"):
        gd.Session(graph, "numpy").freeze([y])


def test_a_loop_that_waits_on_a_queue_only_reads(graph, backend):
    v, turns = gd.variable(3.0), gd.variable(2)

    def item():
        return ops.InfeedDequeue.create(gd.current_scope(), gd.float32, ()).output * v

    def turn(i, total):
        return i + 1, total + gd.function(item)()

    _, total = gd.while_loop(lambda i, total: i < turns, turn, (0, 0.0))
    assert total.op.spec.effects == "writes" and not total.op.writes_variable
    frozen = gd.Session(graph, backend).freeze([total])
    assert handles(frozen) == []
    assert "stablehlo.infeed" in gd.to_stablehlo([], [frozen.output(total.name)])
    session = gd.Session(frozen, backend)
    for value in (1.0, 10.0):
        session.run(ops.InfeedEnqueue.create(frozen.scope, value, shape=(), device_ordinal=0))
    assert session.run(total.name) == 33
