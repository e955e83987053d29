"""`gd.group`."""

import pytest
from helpers import next_line

import graphdsl as gd
from graphdsl import ops


def test_it_runs_each_once_and_in_the_order_made(graph, backend):
    v, w, idle = gd.variable(1), gd.variable(0), gd.variable(0)
    doubled, added = v.assign(v * 2), v.assign_add(3)
    created = ops.AssignAdd.create(graph.scope, w.handle, 7)
    idle.assign(9)
    both = gd.group({"a": [added, (doubled.op,)], "b": created}, added, idle, name="both")
    assert isinstance(both, gd.Operation) and both.name == "both"
    session = gd.Session(graph, backend)
    assert session.run(both) is None and session.run(gd.group()) is None
    assert session.run([v, w, idle]) == [5, 7, 0]


def test_it_keeps_the_control_dependencies_of_its_scope(graph, backend):
    v, w = gd.variable(0), gd.variable(0)
    first, second = v.assign_add(1), w.assign_add(2)
    with graph.scope.with_control_dependencies([first]):
        step = gd.group(second)
    session = gd.Session(graph, backend)
    session.run(step)
    assert session.run([v, w]) == [1, 2]


def test_in_a_region_it_takes_inner_and_outer_ops(graph, backend):
    outer, inner, limit = gd.variable(0), gd.variable(0), gd.placeholder(gd.int32, ())
    once = outer.assign_add(1)

    def turn(i):
        scope = gd.current_scope()
        check = ops.Assert.create(scope, i < limit, "too far")
        with scope.with_control_dependencies([gd.group(once, inner.assign_add(10), inner, check)]):
            return i + 1

    loop, session = gd.while_loop(lambda i: i < 3, turn, (0,)), gd.Session(graph, backend)
    session.run(loop, {limit: 3})
    assert session.run([outer, inner]) == [1, 30]
    with pytest.raises(gd.InvalidArgumentError, match="too far"):
        session.run(loop, {limit: 2})


def test_it_finds_its_graph_from_an_operation(backend):
    with gd.Graph() as graph:
        v = gd.variable(0)
        write = v.assign_add(1).op
    session = gd.Session(graph, backend)
    session.run(gd.group([write]))
    assert session.run(v) == 1


def test_what_it_refuses(graph):
    with gd.Graph():
        foreign = gd.constant(1)
    for wrong, message in [
        (None, "it takes tensors, operations and variables, not None"),
        ([1.0], "it takes tensors, operations and variables, not 1.0"),
        (foreign, "'Const' belongs to another graph"),
    ]:
        with pytest.raises(gd.GraphError, match=f"group: {message}") as caught:
            line = next_line()
            gd.group(wrong)
        assert caught.value.diagnostics[0].line == line
