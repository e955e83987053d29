import gc
import weakref

import numpy as np
import pytest
from helpers import assert_same, floats, next_line

import graphdsl as gd
from graphdsl import ops


def test_create_and_functions_run_at_once():
    env = gd.Eager()
    x = ops.Const.create(env.scope, [3.0, 1.0, 3.0])
    best = ops.TopK.create(env.scope.with_name("best"), x, 1)
    y = gd.unique_values(x) * 2
    assert_same(y.as_tensor(), [2, 6], np.float32)
    assert (y.shape, y.op.env, best.indices.name, best.x is x.output) == ((2,), env, "best:1", True)
    assert best.op.outputs[0] is best.values and x.as_tensor().tolist() == [3, 1, 3]


def test_python_and_numpy_can_read_a_value_but_not_change_it():
    with gd.Eager():
        x = gd.arange(4)
        assert (bool(x[1] > 0), int(x[2]), float(x[3]), "abc"[x[1]]) == (True, 2, 3.0, "b")
        assert_same(np.asarray(x[: x[2]]), [0, 1])
        assert (gd.zeros(x[2:]).shape, gd.sum(x, axis=x[0]).shape, f"{x[3]:.1f}") == (
            (2, 3),
            (),
            "3.0",
        )
        assert_same(np.from_dlpack(x), [0, 1, 2, 3])
        assert repr(x) == "<Arange 'Arange:0' int32[4] = [0 1 2 3]>"
        with pytest.raises(gd.GraphError, match="cannot be converted"):
            bool(x)
        with pytest.raises(ValueError, match="read-only"):
            x.as_tensor()[0] = 1


def test_errors_are_raised_from_the_line():
    with gd.Eager():
        x = gd.ones((2, 3)) * 2
        with pytest.raises(gd.ValidationError, match="inner sizes"):
            x @ x
        line = next_line() + 1
        with pytest.raises(gd.InvalidArgumentError, match=f":{line}: Take: index 7"):
            gd.take(x, 7)
        for unfed in (lambda: floats(2), lambda: gd.zeros("n")):
            with pytest.raises(gd.UnimplementedError, match="eager mode"):
                unfed()


def test_eager_and_graph_values_do_not_mix():
    with gd.Eager():
        eager = gd.constant(1.0)
    with gd.Graph() as graph:
        symbolic = floats()
    for mix in (lambda: eager + symbolic, lambda: symbolic + eager):
        with pytest.raises(gd.ValidationError, match="another graph"):
            mix()
    with pytest.raises(gd.InvalidArgumentError, match="another graph"):
        gd.Session(graph).run(eager)
    assert gd.Session(graph).run(symbolic + 1, {symbolic: eager}) == 2


def test_a_value_is_freed_with_its_last_user():
    gc.disable()
    try:
        with gd.Eager():
            x = gd.ones(10) + 1
            first = weakref.ref(x.as_tensor())
            x = x + 1
        assert first() is None and x.op.inputs[0].name == "Add:0"
    finally:
        gc.enable()
