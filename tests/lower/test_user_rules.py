"""`graphdsl.extend.lowers`: users' own StableHLO, and custom calls."""

import re
import subprocess
import sys

import jax
import numpy as np
import pytest
from helpers import assert_same, floats, next_line

import graphdsl as gd
from graphdsl.extend import (
    FLOAT,
    Input,
    Inputs,
    Op,
    OptionalInput,
    TensorType,
    default,
    expect,
    lowers,
    result,
)
from graphdsl.testing import check_op

X = np.float32([1, -2, 3])
SPD = np.float32([[4, 1, 0], [1, 3, 1], [0, 1, 2]])
SCALAR = TensorType(gd.float32, [])


def new_op(rule=None):
    """A new class, so that no test sees another's rule."""

    class Negate(Op):
        x: Input
        y: gd.Output = result()

        def infer(self):
            return expect(self.x, FLOAT)

        def reference(self, x):
            return -x

        @classmethod
        def sample(cls, g):
            return cls(g.tensor(FLOAT))

    if rule:
        lowers(Negate)(rule)
    return Negate


def negate(b, op, x):
    return b.op("negate", [x], x.type)


def use(op_class, *operands):
    return op_class.create(gd.current_scope(), *operands).y


class Cholesky(Op):
    x: Input
    y: gd.Output = result()

    def infer(self):
        return self.x.type

    def reference(self, x):
        return np.linalg.cholesky(x) + np.triu(x, 1)  # LAPACK leaves the other triangle alone


def potrf(b, op, x, target="lapack_spotrf_ffi", config=None):
    factor, _ = b.custom_call(
        target,
        [x],
        [x.type, TensorType(gd.int32, [])],
        {"uplo": np.uint8(ord("L"))} if config is None else config,
        operand_layouts=[(0, 1)],
        result_layouts=[(0, 1), ()],
        aliases={0: 0},
    )
    return factor


lowers(Cholesky)(potrf)
FACTOR = np.linalg.cholesky(SPD) + np.triu(SPD, 1)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=2e-5, atol=2e-5)


def test_a_custom_call_runs_in_a_session_and_in_jax(graph, modules):
    x = floats("n", "n")
    y = use(Cholesky, x)
    assert_close(gd.Session(graph).run(y, {x: SPD}), FACTOR)
    assert "lapack_spotrf_ffi" in modules[0].text
    assert_close(jax.jit(gd.to_jax([x], [y]))(SPD)[0], FACTOR)
    assert '"call_target_name" = "lapack_spotrf_ffi"' in gd.to_stablehlo([x], [y], {"n": 3})


@pytest.mark.slow
def test_lapack_needs_no_earlier_use_of_jax():
    code = """if True:
        import graphdsl as gd, test_user_rules as t
        with gd.Graph() as graph:
            t.assert_close(gd.Session(graph).run(t.use(t.Cholesky, t.SPD)), t.FACTOR)
    """
    start = f"import sys; sys.path[:0] = {sys.path!r}\n"
    assert subprocess.run([sys.executable, "-c", start + code], check=False).returncode == 0


def test_a_target_that_the_user_registers(graph):
    from jaxlib import lapack

    capsules = {name: capsule for name, capsule, _ in lapack.registrations()["cpu"]}
    jax.ffi.register_ffi_target("my_factor", capsules["lapack_spotrf_ffi"], platform="cpu")
    jax.jit(jax.lax.linalg.cholesky).lower(SPD)  # which loads the library behind the capsule
    mine = new_op(lambda b, op, x: potrf(b, op, x, "my_factor"))
    assert_close(gd.Session(graph).run(use(mine, SPD)), FACTOR)


@pytest.mark.slow
@pytest.mark.parametrize("mesh", [None, gd.Mesh(data=3)])
def test_a_custom_call_in_regions_beside_a_host_call(graph, modules, mesh):
    x, seen = floats(3, 3), []

    def step(carry, scale):
        noted = gd.py_func(lambda s: seen.append(float(s)) or s, [scale], gd.float32, ())
        factor = gd.function(lambda a: use(Cholesky, a))
        return gd.cond(scale > 0, lambda: carry + factor(given * noted), lambda: carry), ()

    given = gd.shard(x, ("data", None)) if mesh else x
    y, _ = gd.scan(step, gd.zeros((3, 3)), np.float32([1, -1, 4]))
    found = gd.Session(graph, mesh=mesh).run(y, {x: SPD})
    assert_close(found, 3 * np.linalg.cholesky(SPD) + 5 * np.triu(SPD, 1))
    assert seen == [1, -1, 4]
    (module,) = modules
    assert len(module.host_calls) == 1 and "lapack_spotrf_ffi" in module.text


def test_regions_constants_and_several_inputs_and_outputs(graph):
    class Totals(Op):
        xs: Inputs
        start: OptionalInput = default(None)
        scale: float = 1.0
        nothing: gd.Output = result()
        y: gd.Output = result()

        def infer(self):
            return [TensorType(gd.float32, [0]), SCALAR]

        def reference(self, xs, start):
            raise AssertionError("the rule is to be used")

    @lowers(Totals)
    def totals(b, op, xs, start):
        joined = b.op("concatenate", xs, TensorType(gd.float32, [6]), {"dimension": 0})
        zeros, weights = (b.constant(v, joined.type) for v in (0, np.arange(6) * op.scale))
        direction = {"comparison_direction": b.verbatim("#stablehlo<comparison_direction GT>")}
        mask = b.op("compare", [joined, zeros], TensorType(gd.bool, [6]), direction)
        add = b.region([SCALAR, SCALAR], lambda p, q: b.op("add", [p, q], SCALAR))
        kept = b.op("select", [mask, weights, zeros], joined.type)
        first = start or b.constant(0, SCALAR)
        total = b.op("reduce", [kept, first], SCALAR, {"dimensions": [0]}, [add])
        return b.constant(0, op.nothing.type), total

    x = floats(3)
    y = Totals.create(graph.scope, [x, x], scale=2.0).y
    assert_same(gd.Session(graph).run(y, {x: X}), (2 * np.arange(6))[np.tile(X, 2) > 0].sum())


def test_attributes_reach_mlir_as_they_were_given(graph):
    from jax.extend.mlir import ir
    from jax.interpreters import mlir

    text = 'a"}> \\ \n é loc("x"(#site9))'
    config = {text: text, "b": b"\xff\0", "f": 0.1, "h": np.float32("inf"), "i": -3, "t": True}
    config |= {"list": [1, 2], "array": np.int32([[5, 6]]), "inner": {"names": ["p", "q"]}}
    op_class, x = new_op(lambda b, op, x: b.custom_call(text, [x], x.type, config)), floats(3)
    with mlir.make_ir_context():
        module = ir.Module.parse(gd.to_stablehlo([x], [use(op_class, x)]))
        call = module.body.operations[0].body.blocks[0].operations[0]
        found = call.attributes["backend_config"]
        assert call.attributes["call_target_name"].value == found[text].value == text
        assert found["b"].value_bytes == b"\xff\0"
        assert [found[name].value for name in "fhit"] == [0.1, np.inf, -3, True]
        assert list(found["list"]) == [1, 2] and np.array(found["array"]).tolist() == [[5, 6]]
        assert [each.value for each in found["inner"]["names"]] == ["p", "q"]


@pytest.mark.slow
def test_check_op_holds_a_rule_to_the_reference():
    check_op(new_op(negate))
    with pytest.raises(AssertionError, match="wrong result: on jax"):
        check_op(new_op(lambda b, op, x: b.op("abs", [x], x.type)))


def test_a_late_rule_is_used_in_a_region_that_has_run(graph):
    op_class, x = new_op(), floats(3)
    inner = gd.function(lambda a: use(op_class, a))
    y = gd.cond(True, lambda: inner(x), lambda: x)
    assert_same(gd.Session(graph).run(y, {x: X}), -X)
    lowers(op_class)(negate)
    assert "stablehlo.negate" in gd.to_stablehlo([x], [y])


def test_a_session_follows_a_rule_that_is_registered_again(graph, modules):
    op_class, x = new_op(), floats("n")
    y, session = use(op_class, x), gd.Session(graph)
    for name, expected in [("negate", -X), ("abs", abs(X)), ("sign", np.sign(X))]:
        lowers(op_class)(lambda b, op, x, name=name: b.op(name, [x], x.type))
        for _ in range(2):
            assert_same(session.run(y, {x: X}), expected)
    assert len(modules) == 3


@pytest.mark.slow
def test_a_custom_call_in_a_loop_that_takes_items(graph):
    iterator = gd.data.from_tensor_slices(np.float32([1, 4, 9])).make_iterator()
    total = gd.variable(np.zeros((3, 3), np.float32))

    def turn(i):
        total.assign_add(use(Cholesky, iterator.get_next() * SPD))
        return [i + 1]

    loop, session = gd.while_loop(lambda i: i < 5, turn, [0]), gd.Session(graph)
    session.run(iterator.initializer)
    with pytest.raises(gd.OutOfRangeError):
        session.run(loop)
    assert_close(np.tril(session.run(total)), 6 * np.linalg.cholesky(SPD))


def test_a_rule_never_sees_padding(graph, modules):
    shapes = []
    op_class = new_op(lambda b, op, x: shapes.append(x.shape) or negate(b, op, x))
    (y,) = gd.while_loop(
        lambda a: gd.shape(a)[0] < 3,
        lambda a: [gd.concat([use(op_class, a), gd.ones((1,))])],
        [gd.ones((1,))],
        max_size=8,
    )
    assert_same(gd.Session(graph).run(y), [1, -1, 1])
    assert shapes == [(1,), (2,)]


def test_open_sizes_use_the_expansion_or_are_refused(graph):
    class Expanded(new_op()):
        def expand(self, scope):
            return 0 - self.x

    lowers(Expanded)(negate)
    x, fixed, op_class = floats("n"), floats(3), new_op(negate)
    with pytest.raises(gd.UnimplementedError, match="rule of Negate is for static sizes only"):
        gd.to_stablehlo([x], [use(op_class, x)])
    y = use(Expanded, x) + gd.sum(use(op_class, fixed))
    assert gd.to_stablehlo([x, fixed], [y]).count('"stablehlo.negate"') == 1
    shapes = [jax.ShapeDtypeStruct(s, np.float32) for s in (jax.export.symbolic_shape("n"), (3,))]
    exported = jax.export.export(jax.jit(gd.to_jax([x, fixed], [y])))(*shapes)
    assert_same(np.asarray(exported.call(X[:2], X)[0]), -X[:2] - X.sum())


def leak(b, op, x):
    inner = []
    b.region([SCALAR], lambda p: inner.append(p) or p)
    return inner[0]


def uncovered(b, op, x):
    raise NotImplementedError("float64 only")


BROKEN = {
    "failed with ZeroDivisionError": lambda b, op, x: 1 / 0,
    "expected an operand or a value from the Emitter, not None": lambda b, op, x: None,
    r"returns \(float32\[3\], float32\[3\]\), but the op gives": lambda b, op, x: [x, x],
    r"returns \(float32\[\]\), but the op gives": lambda b, op, x: b.constant(1, SCALAR),
    "from inside a region": leak,
    "does not cover this use: float64 only": uncovered,
    "invalid StableHLO: .*stablehlo.nope": lambda b, op, x: b.op("nope", [x], x.type),
    "invalid StableHLO: .*2 operands": lambda b, op, x: b.op("add", [x], x.type),
    "has no attribute 'fast'": lambda b, op, x: b.op("tanh", [x], x.type, {"fast": True}),
    "an attribute cannot be None": lambda b, op, x: b.op("abs", [x], x.type, {"a": None}),
    "an op has a name such as": lambda b, op, x: b.op('abs"(', [x], x.type),
    "is not one attribute": lambda b, op, x: b.verbatim("1}> : () -> ()"),
    "is graphdsl's own": lambda b, op, x: b.custom_call("graphdsl.host", [x], x.type),
    r"use custom_call\(\)": lambda b, op, x: b.op("custom_call", [x], x.type),
}
ROUTES = {
    "session": lambda x, y: gd.Session(x.op.env).run(y, {x: X}),
    "to_jax": lambda x, y: gd.to_jax([x], [y])(X),
    "to_stablehlo": lambda x, y: gd.to_stablehlo([x], [y]),
}
SLOW_ROUTES = [pytest.param(name, marks=pytest.mark.slow) for name in ("to_jax", "to_stablehlo")]


def diagnostic_of(rule, route, kind):
    op_class, x = new_op(rule), floats(3)
    line = next_line()
    y = gd.cond(True, lambda: op_class.create(gd.current_scope(), x).y, lambda: x)
    with pytest.raises(kind) as caught:
        ROUTES[route](x, y)
    (found,) = caught.value.diagnostics
    assert (found.file, found.line) == (__file__, line) and found.op_name.endswith("/Negate")
    assert f"the rule is at {__file__}:" in found.message
    return found.headline


@pytest.mark.parametrize("route", ["session", *SLOW_ROUTES])
@pytest.mark.parametrize("message", BROKEN)
def test_a_broken_rule_is_named(graph, message, route):
    kind = gd.UnimplementedError if BROKEN[message] is uncovered else gd.InternalError
    assert re.search(message, diagnostic_of(BROKEN[message], route, kind))


@pytest.mark.parametrize("route", ["session", "to_jax"])
@pytest.mark.parametrize("api_version", [2, 4])
def test_a_target_that_does_not_exist_is_named(graph, route, api_version):
    def rule(b, op, x):
        return b.custom_call("no_such_kernel", [x], x.type, api_version=api_version)

    headline = diagnostic_of(rule, route, gd.UnavailableError)
    assert "calls the target 'no_such_kernel', which XLA lacks on cpu" in headline


def test_a_target_that_fails_is_named_and_leaves_the_variables(graph):
    op_class = new_op(lambda b, op, x: potrf(b, op, x, config={}))
    v = gd.variable(SPD)
    step = v.assign(use(op_class, v))
    session = gd.Session(graph)
    for _ in range(2):
        with pytest.raises(gd.InternalError, match=r"Negate calls 'lapack_spotrf_ffi', which fail"):
            session.run(step)
    assert_same(session.run(v), SPD)


def test_what_cannot_be_given_a_rule():
    class Writes(new_op()):
        EFFECTS = "writes"

    class Sized(new_op()):
        SIZED_BY_DATA = True

    refused = {gd.ops.Add: "built in", gd.ops.Relu: "built in", Writes: "effects", Sized: "sizes"}
    for op_class, reason in (refused | {negate: "takes an op's class"}).items():
        with pytest.raises(gd.ValidationError, match=reason):
            lowers(op_class)
