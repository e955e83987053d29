"""The copies and debug ops that are part of a graph."""

import numpy as np
import pytest
from helpers import assert_same, floats, text

import graphdsl as gd
from graphdsl import ops
from graphdsl.debug import read_dump

CLOSED = "DebugIdentity;grpc://127.0.0.1:1;1"  # a copy never connects
nan, inf = np.nan, np.inf


@pytest.mark.parametrize("op_class", [ops.Copy, ops.CopyHost])
@pytest.mark.parametrize(
    ("spec", "forwards"),
    [
        ([], True),
        ([CLOSED], True),
        (["DebugIdentity;grpc://127.0.0.1:1;0"], False),
        (["DebugIdentity;grpc://127.0.0.1:1;true"], False),
        (["DebugIdentity;file:///unused;1"], False),
        ([CLOSED, "DebugNanCount;file:///unused;0"], False),
    ],
)
def test_a_copy_is_deep_only_if_a_debug_op_is_live(graph, backend, op_class, spec, forwards):
    x, fed = floats("n"), np.arange(4, dtype=np.float32)
    copy = op_class.create(graph.scope, x, tensor_name="x:0", debug_ops_spec=spec)
    again = ops.CopyHost.create(graph.scope, copy)
    *results, plain = gd.Session(graph, backend).run([copy, again, x], {x: fed})
    for result in results:
        assert_same(result, fed)
        assert np.shares_memory(result, fed) == forwards and result.flags.writeable
    assert not np.shares_memory(plain, fed)


def test_copy_stays_on_the_device_and_copy_host_leaves_it(graph, modules):
    x = floats(2)
    session = gd.Session(graph)
    for op_class, programs in [(ops.Copy, 1), (ops.CopyHost, 2)]:
        modules.clear()
        y = op_class.create(graph.scope, x + 1).output * 2
        assert_same(session.run(y, {x: [1, 2]}), [4, 6])
        assert len(modules) == programs
    modules.clear()
    on_host = gd.py_func(np.negative, [x], gd.float32, [2])
    assert_same(session.run(ops.Copy.create(graph.scope, on_host), {x: [1, 2]}), [-1, -2])
    assert not modules


def test_ops_without_urls_run_eagerly():
    with gd.Eager() as eager:
        x = gd.constant([1, nan])
        assert_same(ops.CopyHost.create(eager.scope, x).as_tensor(), [1, nan])
        assert_same(ops.DebugNanCount.create(eager.scope, x).as_tensor(), [1], np.int64)


@pytest.mark.parametrize(
    ("bounds", "counts"), [((-inf, inf), [1, 2, 1, 2, 1]), ((-3, 8), [2, 1, 1, 1, 2])]
)
def test_the_summary_of_a_worked_example(graph, backend, bounds, counts):
    x = floats("a", "b")
    summary = ops.DebugNumericSummary.create(
        graph.scope, x, lower_bound=bounds[0], upper_bound=bounds[1]
    )
    assert summary.shape == (16,)
    result = gd.Session(graph, backend).run(summary, {x: [[nan, -inf, -3, -1], [0, 2, 8, inf]]})
    np.testing.assert_allclose(result, [1, 8, 1, *counts, -3, 8, 1.2, 14.16, 1, 2, 2, 4], 1e-12)


def test_only_the_summary_crosses_to_the_host(graph, modules, tmp_path):
    x = floats(300, 200)
    url = tmp_path.as_uri()
    summary = ops.DebugNumericSummary.create(graph.scope, x, tensor_name="x", debug_urls=[url])
    result = gd.Session(graph).run(summary, {x: np.ones((300, 200))})
    assert [str(t) for call in modules[0].host_calls for t in call.operands] == ["float64[16]"]
    assert_same(read_dump(tmp_path)[0].value, result)


def test_a_healthy_summary_is_muted_but_still_given(graph, backend, tmp_path):
    x = floats(2)
    summary = ops.DebugNumericSummary.create(
        graph.scope, x, "", "x", [tmp_path.as_uri()], upper_bound=10, mute_if_healthy=True
    )
    session = gd.Session(graph, backend)
    assert [session.run(summary, {x: [1, v]})[1] for v in (2, 10, nan, 3)] == [2] * 4
    assert [each.run for each in read_dump(tmp_path)] == [1, 2]


def test_an_unused_debug_op_in_a_loop_publishes_once_even_with_a_gradient(graph, backend, tmp_path):
    def step(carry, x):
        scope, urls = gd.current_scope(), [tmp_path.as_uri()]
        ops.DebugNanCount.create(scope, x, tensor_name="count", debug_urls=urls)
        seen = ops.DebugIdentity.create(scope, carry * x, tensor_name="seen", debug_urls=urls)
        return seen.output, ()

    xs = floats(3)
    product, _ = gd.scan(step, 1.0, xs)
    results = gd.Session(graph, backend).run(
        [product, *gd.gradients(product, [xs])], {xs: [2, 3, 4]}
    )
    assert [result.tolist() for result in results] == [24, [12, 8, 6]]
    assert [(each.name, each.value.tolist()) for each in read_dump(tmp_path)] == [
        pair for value in (2, 6, 24) for pair in [("count:0", [0]), ("seen:0", value)]
    ]


def test_a_debug_op_in_a_datasets_function(graph, backend, tmp_path):
    def seen(x):
        return ops.DebugIdentity.create(
            gd.current_scope(), x * 2, "", "x", [tmp_path.as_uri()]
        ).output

    iterator = gd.data.range(3).map(seen).prefetch(1).make_iterator()
    element, session = iterator.get_next(), gd.Session(graph, backend)
    session.run(iterator.initializer)
    assert [session.run(element) for _ in range(3)] == [0, 2, 4]
    assert [each.value for each in read_dump(tmp_path)] == [0, 2, 4]


@pytest.mark.parametrize(
    ("op_class", "attrs", "reason"),
    [
        (ops.CopyHost, {"debug_ops_spec": ["a;b"]}, "'op;url;gated', not 'a;b'"),
        (ops.CopyHost, {"debug_ops_spec": ["a;file://b;1;d"]}, "'op;url;gated'"),
        (ops.Copy, {"debug_ops_spec": [";;"]}, "'op;url;gated'"),
        (ops.Copy, {"debug_ops_spec": ["DebugIdentity;http://a;0"]}, "debug URL"),
        (ops.Copy, {"tensor_name": "a:b", "debug_ops_spec": [CLOSED]}, "tensor_name"),
        (ops.DebugIdentity, {"debug_urls": ["file://a"]}, "tensor_name must be like"),
        (ops.DebugIdentity, {"tensor_name": "/etc/x"}, "tensor_name must be like"),
        (ops.DebugIdentity, {"tensor_name": "a:0:1"}, "tensor_name must be like"),
        (ops.DebugIdentity, {"device_name": "/../.."}, "device_name"),
        (ops.DebugNumericSummary, {"lower_bound": nan}, "cannot be NaN"),
        *(
            (ops.DebugNanCount, {"tensor_name": "x", "debug_urls": [url]}, "debug URL")
            for url in [
                "",
                "file://",
                "file://a%00",
                "/tmp",
                "grpc://host",
                "grpc://h:0",
                "grpc://h:70000",
            ]
        ),
    ],
)
def test_malformed_attributes_are_refused(graph, op_class, attrs, reason):
    with pytest.raises(gd.ValidationError, match=reason):
        op_class.create(graph.scope, floats(2), **attrs)


@pytest.mark.parametrize("edit", [lambda g: g, lambda g: gd.simplify(g, ["y"])])
def test_a_loaded_graph_publishes_only_if_allowed(backend, tmp_path, edit):
    folder = tmp_path / "dump"
    tap = f'y = DebugIdentity(x, tensor_name="x", debug_urls=["{folder.as_uri()}"])'
    graph = edit(gd.loads(text("x: float32[] = Placeholder()", tap)))
    with pytest.warns(UserWarning, match="y came from a file.*allow_debug_urls"):
        assert gd.Session(graph, backend).run("y", {"x": 3}) == 3
    assert not folder.exists()
    gd.Session(graph, backend, allow_debug_urls=True).run("y", {"x": 4})
    assert [each.value for each in read_dump(folder)] == [4]


def test_a_module_cannot_publish(graph):
    x = floats(2)
    assert "reduce" in gd.to_stablehlo([x], [ops.DebugNanCount.create(graph.scope, x)])
    with pytest.raises(gd.UnimplementedError, match="publishes to a debug URL"):
        gd.to_stablehlo([x], [ops.DebugIdentity.create(graph.scope, x, "", "x", ["file://a"])])
