"""gd.profile, and how it reads XLA's program and trace."""

import numpy as np
import pytest

import graphdsl as gd
from graphdsl.profiling.kernels import Kernel, kernels_of
from graphdsl.profiling.timeline import seconds_by_op
from graphdsl.runtime.xla.profiler import Span

HLO = """
%fused (p: f32[8,4]) -> f32[8] {
  %p = f32[8,4]{1,0} parameter(0)
  %e = f32[8,4]{1,0} exponential(%p), metadata={op_name="jit(f)/a/Exp"}
  %r = f32[8]{0} reduce(%e, %zero), dimensions={1}, metadata={op_name="jit(f)/Sum"}
  ROOT %n = f32[8]{0} negate(%r), metadata={op_name="jit(f)/Negative"}
}
ENTRY %main (x: f32[8,4]) -> f32[8] {
  %x = f32[8,4]{1,0} parameter(0)
  %copy = f32[8,4]{1,0} copy(%x)
  ROOT %fusion = f32[8]{0} fusion(%copy), kind=kLoop, calls=%fused
}
"""


def test_a_fused_kernel_is_shared_by_elements():
    kernels = kernels_of(HLO, ["a/Exp", "Sum", "Negative"])
    shares = {"a/Exp": 32 / 72, "Sum": 32 / 72, "Negative": 8 / 72}
    assert kernels["fusion"].shares == kernels["copy"].shares == pytest.approx(shares)


def test_time_is_counted_once():
    kernels = {name: Kernel({name: 1.0}, name == "loop") for name in ("loop", "a", "b")}
    spans = [Span("loop", 0, 10), Span("a", 1, 5), Span("b", 3, 7)]
    assert seconds_by_op(spans, kernels) == {"loop": 4, "a": 3, "b": 3}


def test_a_kernel_that_waits_beside_a_product_takes_none_of_its_time():
    kernels = {name: Kernel({name: 1.0}, False, name == "dot") for name in ("dot", "small")}
    spans = [Span("dot", 0, 10), Span("small", 1, 11)]
    assert seconds_by_op(spans, kernels) == {"dot": 10, "small": 1}


def test_ops_scopes_and_flops(graph, backend):
    x = gd.placeholder(gd.float32, ["n", 64])
    with gd.name_scope("outer"), gd.name_scope("inner"):
        y = gd.tanh(x @ x.T)
    found = gd.profile(gd.Session(graph, backend), gd.sum(y[y > 0]), {x: np.ones((50, 64))}, runs=2)
    assert found.flops["outer/inner/MatMul"] == 2 * 50 * 50 * 64 and found.flops["Sum"] == 2500
    assert {"outer/inner/MatMul", "BooleanMask", "Sum"} <= found.ops.keys()
    inner = sum(seconds for name, seconds in found.ops.items() if name.startswith("outer/"))
    assert found.scopes == pytest.approx({"outer": inner, "outer/inner": inner})
    assert found.total == sum(found.ops.values()) and (found.compile_time > 0) == (backend == "jax")
    assert "test_profile.py:" in str(found) and ("fused kernel" in str(found)) == (backend == "jax")


def test_a_loop_is_seen_into_and_the_session_is_left_alone(graph):
    w = gd.variable(np.eye(30, dtype=np.float32))
    _, y = gd.while_loop(lambda i, y: i < 5, lambda i, y: (i + 1, y @ y), (0, w + 1))
    session = gd.Session(graph)
    assert "While/body/MatMul" in gd.profile(session, w.assign(y), runs=1).ops
    np.testing.assert_array_equal(session.run(w), np.eye(30))


def test_ops_keep_their_names_when_programs_are_alike(graph):
    x, session = gd.placeholder(gd.float32, [9, 9]), gd.Session(graph)
    for name in "first", "second":
        with gd.name_scope(name):
            found = gd.profile(session, x @ x, {x: np.eye(9)}, runs=1)
        assert list(found.ops) == [f"{name}/MatMul"]


def test_a_run_that_takes_an_item_is_timed(graph, backend):
    items = gd.data.range(9).make_iterator()
    y = gd.exp(gd.astype(items.get_next(), gd.float32) + gd.placeholder(gd.float32, [99], name="x"))
    session = gd.Session(graph, backend)
    session.run(items.initializer)
    assert {"IteratorGetNext", "Exp"} <= gd.profile(
        session, y, {"x": np.ones(99)}, runs=1
    ).ops.keys()
    assert session.run(y, {"x": np.zeros(99)})[0] == 1
