"""Ops that users define: on the host, as composites, and wrongly."""

import gc
import sys
import typing
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import assert_same, floats, run

import graphdsl as gd
from graphdsl.extend import Input, Op, TensorType, result


def define(name="Mine", **methods):
    namespace = {
        "__annotations__": {"x": Input, "y": gd.Output},
        "y": result(),
        "__module__": __name__,
    }
    op_class = type(name, (Op,), {"reference": lambda self, x: x, **namespace, **methods})
    return lambda x: op_class.create(gd.current_scope(), x).y


def test_an_op_with_no_lowering_runs_on_the_host_between_programs(backend):
    median = define(
        infer=lambda self: TensorType("float32", ()), reference=lambda self, x: np.median(x)
    )
    assert run(backend, lambda x: median(x * 2) + 1, [1.0, 9.0, 2.0]) == 5


def test_a_composite_may_expand_into_ops_that_data_sizes(backend):
    positives = define(
        expand=lambda self, scope: self.x[self.x > 0], reference=lambda self, x: x[x > 0]
    )
    assert_same(run(backend, lambda x: positives(x) * 2, [1.0, -1.0, 2.0]), [2, 4])
    with pytest.raises(gd.InvalidArgumentError, match="has 2 elements"):
        run(backend, lambda x: gd.reshape(positives(x), [3]), [1.0, -1.0, 2.0])


def test_a_reference_cannot_change_a_feed(backend):
    double = define(infer=lambda self: self.x.type, reference=lambda self, x: np.add(x, x, out=x))
    fed = np.float32([1, 2])
    with pytest.raises(gd.InternalError, match="read-only"):
        run(backend, double, fed)
    assert fed.tolist() == [1, 2]


@pytest.mark.parametrize(
    "methods",
    [
        {"infer": lambda self: self.x.shape},
        {"infer": lambda self: self.x.shape[1]},
        {"expand": lambda self, scope: None},
        {"infer": lambda self: TensorType("int32", ())},
    ],
)
def test_a_wrong_definition_is_named(methods):
    with pytest.raises(gd.InternalError, match="Mine: "):
        run("numpy", define(**methods), [1.0])


def test_a_definition_that_lacks_a_rule_or_a_legal_name_is_refused():
    with pytest.raises(gd.ValidationError, match="either infer"):
        define()
    with pytest.raises(gd.ValidationError, match="not a legal name"):
        define(OP_NAME='my"op', infer=lambda self: self.x.type)


def test_a_users_op_does_not_displace_ours(graph):
    define("Exp", infer=lambda self: self.x.type)
    assert gd.ir.opdef.op.registry["Exp"] is gd.ops.Exp


def test_a_composites_large_constants_go_with_the_session(graph):
    tables = []

    def expand(self, scope):
        table = gd.constant(np.ones((self.x.shape[0], 1000), np.float32))
        tables.append(weakref.ref(table.op.attrs["value"]))
        return self.x * gd.mean(table, axis=1)

    x = floats("n")
    y = define(infer=lambda self: self.x.type, expand=expand)(x)
    with gd.Session(graph) as session:
        assert_same(session.run(y, {x: [1, 2]}), [1, 2])
    gc.collect()
    assert [table() is None for table in tables] == [True]


def test_threads_can_expand_one_op_at_once(graph):
    x = floats(2, "n")
    y = gd.nn.softmax(x)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            sizes = [size for size in range(100, 200) for _ in range(4)]
            assert len(set(pool.map(lambda n: gd.to_stablehlo([x], [y], {"n": n}), sizes))) == 100
    finally:
        sys.setswitchinterval(interval)


def test_a_rule_can_print_its_inputs(graph, capsys):
    def infer(self):
        print(self.x, self.x.op)
        return self.x.type

    define("Printing", infer=infer)(floats("n", 3))
    assert capsys.readouterr().out.startswith("<Parameter 'x:0' float32[n, 3]> <Parameter 'x'>")


def test_a_field_that_is_declared_again_keeps_its_place(graph):
    class FirstAxis(gd.ops.Sum):
        axis: gd.extend.AxesAttr = gd.extend.default(0)

    assert list(FirstAxis.schema.fields) == list(gd.ops.Sum.schema.fields)
    assert FirstAxis.create(graph.scope, floats(2, 3)).shape == (3,)


def test_an_op_class_is_an_ordinary_class(graph):
    class Doubled(gd.ops.Sum):
        SHARED: "typing.ClassVar[int]" = 7
        _times: int = gd.ops.Sum.keepdims + 2

    assert Doubled.create(graph.scope, floats(3), _times=5).op.attrs["_times"] == 5
    assert (Doubled.SHARED, Doubled._times) == (7, 2)
    with pytest.raises(gd.ValidationError, match="unexpected keyword argument 'times'"):
        Doubled.create(graph.scope, floats(3), times=5)
