"""dumps and loads."""

import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from helpers import STORABLE, assert_same, floats, results_by_name, text
from hypothesis import given, settings, strategies as st

import graphdsl as gd
from graphdsl import ops
from graphdsl.extend import DTypeAttr, Input, Op, result
from graphdsl.testing import graphs, op_cases


def reloaded(graph):
    written = gd.dumps(graph)
    again = gd.loads(written)
    assert gd.dumps(again) == written
    assert not gd.diff_graphs(graph, again)
    return again


@pytest.mark.slow
@settings(max_examples=20 * settings().max_examples)
@given(graphs(ops=STORABLE))
def test_random_graphs_come_back_with_the_same_results(case):
    again = reloaded(case.graph)
    for ours, theirs in zip(
        results_by_name(again, case), results_by_name(case.graph, case), strict=True
    ):
        np.testing.assert_equal(ours, theirs)


@pytest.mark.parametrize("op_class", STORABLE, ids=lambda each: each.OP_NAME)
@settings(max_examples=settings().max_examples // 2)
@given(data=st.data())
def test_every_op_comes_back(op_class, data):
    graph = data.draw(op_cases(op_class)).graph
    for old, new in zip(graph.operations, reloaded(graph).operations, strict=True):
        if old.type == "Const":
            assert repr(new.attrs["value"].tolist()) == repr(old.attrs["value"].tolist())
        elif not old.signature.spec.regions:
            assert new.attrs == old.attrs


@settings(max_examples=5 * settings().max_examples)
@given(
    st.sampled_from([ops.Add, ops.MatMul, ops.Reshape, ops.Split, ops.Conv]).flatmap(
        lambda op: op_cases(op, valid=False)
    )
)
def test_faulty_graphs_come_back(case):
    reloaded(case.graph)


def test_what_the_text_looks_like(graph):
    x = floats("b", None, name="x")
    with graph.scope.with_device(1).with_control_dependencies([x]):
        top, _ = gd.top_k(x, 2)
    gd.reshape(top, (x.shape[0] * 2,))
    gd.zeros(x.shape[1] % 3)
    assert gd.dumps(graph) == f"{graph}\n"
    assert gd.dumps(graph).splitlines()[:4] == [
        "graphdsl 1",
        "x: float32[b, ?x.1] = Placeholder()",
        "TopK: (float32[b, 2], int32[b, 2]) = TopK(x, k=2) after x on device 1"
        "  # requires ?x.1 >= 2",
        "Reshape: float32[2*b] = Reshape(TopK, shape=[2*b])",
    ]
    top = reloaded(graph).operation("TopK")
    assert (top.device, [each.name for each in top.control_inputs], top.line) == (1, ["x"], 3)


@pytest.mark.parametrize("dtype", [gd.float16, gd.bfloat16, gd.float32, gd.float64])
@pytest.mark.parametrize("count", [1, 7, 300])
def test_constants_survive_bit_for_bit(graph, dtype, count):
    bits = f"u{dtype.bits // 8}"
    rng = np.random.default_rng(count)
    special = np.array([np.nan, -np.nan, 0.0, -0.0, np.inf, -np.inf, 0.1]).astype(dtype.dtype)
    arrays = [np.full(count, item) for item in special] + [special]
    arrays += [np.full(count, special[:1].view(bits)[0] + 1).view(dtype.dtype)]  # a NaN's payload
    arrays += [rng.integers(0, 2**dtype.bits, count, bits).view(dtype.dtype) for _ in range(40)]
    if dtype is gd.float32:  # its shortest digits round to a neighbour when read through float64
        arrays.append(np.array([0x15AE43FD], bits).view(dtype.dtype))
    for array in arrays:
        gd.constant(array)
    for array, op in zip(arrays, reloaded(graph).operations, strict=True):
        assert op.attrs["value"].tobytes() == array.tobytes()


@pytest.mark.parametrize(
    "value",
    [
        np.uint64([2**64 - 1, 0]),
        np.int64(-(2**63)),
        np.zeros((0, 3), np.int8),
        np.zeros((2, 0), object),
        np.arange(600).reshape(2, 300) % 3 == 0,
        np.array([b'"\\\n', "é\u2028\x1b".encode(), b"\xff\0", b"# end\nend", b""], object),
        np.full((5, 5), b"\xff", object),
    ],
    ids=lambda value: f"{value.dtype}{value.shape}",
)
def test_other_constants(graph, value):
    gd.constant(value)
    assert_same(reloaded(graph).operations[0].attrs["value"], value, value.dtype)
    assert len(gd.dumps(graph).splitlines()) == 3


def test_names_that_look_like_something_else(graph):
    x = gd.placeholder(gd.float32, ("string", "min", "größe", "array", "stored"), name="end")
    for name in ["after", "0.5", "2", "a-b", "nan", "True", "on", ".", "graphdsl"]:
        with graph.scope.with_control_dependencies([x]):
            x = gd.identity(gd.reshape(gd.maximum(x, x), x.shape), name=name)
    gd.check_numerics(x, 'a "quote", a\nline and <b>markup</b>\udc80')
    reloaded(graph)


def test_text_written_by_hand():
    graph = gd.loads("""
        # A comment may come first.
        graphdsl 1

        x: float32[n, 2] = Placeholder()
        mask = Placeholder(dtype=bool, shape=[n])
        w: float32[2, 2] = Const(value=[
            [1, 0],  # a row
            [0, -1],
        ])
        ones : float32[2] = Const(1)
        h = MatMul(x, w)
        scaled: float32[?, 2] = Multiply(h, 0.5)
        Const = Add(scaled, ones)
        y: float32[...] = Sum(Const, axis=0)
        end graph
    """)
    gd.validate(graph)
    assert_same(gd.Session(graph, "numpy").run("y", {"x": [[2, 4], [6, 8]]}), [6, -4], np.float32)


@pytest.mark.parametrize(
    "change",
    [
        lambda t: t.replace("\n", "\r\n"),
        lambda t: "\ufeff" + t,
        lambda t: t.replace("\n", " \n\t\n"),
        str.rstrip,
    ],
)
def test_text_as_people_save_it(graph, change):
    gd.exp(floats("n")) + 1
    assert gd.dumps(gd.loads(change(gd.dumps(graph)))) == gd.dumps(graph)


def test_a_new_layer_changes_only_the_lines_that_it_touches():
    def lines(layers):
        with gd.Graph() as graph:
            x = floats("b", 4, name="x")
            for layer in layers:
                with gd.name_scope(layer):
                    x = gd.tanh(x @ np.eye(4) + 1)
        return set(gd.dumps(graph).splitlines())

    assert lines("ac") - lines("abc") == {"c/MatMul: float32[b, 4] = MatMul(a/Tanh, c/Const)"}


X = "x: float32[n] = Placeholder()"
BAD = {
    "syntax": ([X, "y = Exp(x x)"], "3:11", "expected ',' or '\\)', not 'x'"),
    "no equals": ([X, "y Exp(x)"], "3:3", "expected '='"),
    "trailing": ([X, "y = Exp(x) z"], "3:12", "the end of the line"),
    "op": ([X, "y = Rleu(x)"], "3:5", "(?s)no op of type 'Rleu'.*'Relu'"),
    "name": ([X, "y = Exp(xx)"], "3:9", "(?s)no op is called 'xx'.*did you mean 'x'"),
    "literal": (["a = Exp(1.0)", "b = Exp(Const)"], "3:9", "no op is called 'Const'"),
    "control": ([X, "y = Exp(x) after z"], "3:18", "no op is called 'z'"),
    "order": (["y = Exp(x)", X], "2:9", "before line 3"),
    "cycle": (
        ["a = Exp(c)", "b = Exp(a)", "c = Exp(b)"],
        "2:9",
        "cycle: a needs c needs b needs a",
    ),
    "loop": (["a = Exp(a)"], "2:9", "cycle: a needs a"),
    "twice": ([X, X], "3:1", "already an op of this name, at line 2"),
    "output": ([X, "y = Exp(x:1)"], "3:9", "no output 'x:1'"),
    "argument": ([X, "y = Sum(x, axes=0)"], "3:12", "does not take 'axes'"),
    "missing": ([X, "y = Add(x)"], "3:1", "missing a required argument: 'x2'"),
    "attribute": ([X, 'y = Sum(x, keepdims="yes")'], "3:1", "keepdims: expected True or False"),
    "type": ([X, "y: int32[n] = Exp(x)"], "3:4", r"the result is float32\[n\]"),
    "size": ([X, "y: float32[n + 1] = Exp(x)"], "3:4", r"the result is float32\[n\]"),
    "dtype": (["x: float[n] = Placeholder()"], "2:4", "in full"),
    "zero": (["x: int8[n // 0] = Placeholder()"], "2:9", "divides by zero"),
    "axis": ([X, "y = Reshape(x, shape=[?x.3])"], "3:23", "has no axis 3"),
    "ragged": (["c = Const(value=[[1], [1, 2]])"], "2:11", "rows differ"),
    "shape": (["c: int8[3] = Const(value=[1, 2])"], "2:20", r"\[2\], not \[3\]"),
    "overflow": (["c: int8[] = Const(value=300)"], "2:19", "300 does not fit in int8"),
    "elided": (["c: int8[30] = Const(value=...)"], "2:21", "leaves out large constants"),
    "bytes": (['c: int8[3] = Const(value=base64"AAA=")'], "2:20", "2 bytes"),
    "stored": (['c = Const(value=stored "c")'], "2:17", "only a .safetensors"),
    "string": (['c = Const(value="abc)'], "2:17", "ends on its line"),
    "nesting": ([f"c = Const(value={'[' * 100_000})"], "2:116", "nest at most 100 deep"),
    "digits": ([f"c = Const(value={'9' * 100_000})"], "2:17", "at most 400 digits"),
    "product": (
        [f"x: int8[{'*'.join(f'(a{i} + b{i})' for i in range(40))}] = Placeholder()"],
        "2:98",
        "too large",
    ),
    "address": ([f"c: int8[{2**40}, {2**40}] = Const(value=0)"], "2:47", "too large to address"),
    "after the end": (["end graph", X], "3:1", "nothing after 'end graph'"),
}


@pytest.mark.parametrize(("lines", "place", "message"), BAD.values(), ids=BAD)
def test_bad_text_is_refused_at_its_place(lines, place, message):
    with pytest.raises(gd.LoadError, match=message) as caught:
        gd.loads(text(*lines))
    assert str(caught.value).startswith(f"<text>:{place}: ") and len(str(caught.value)) < 600


def test_a_newer_version_and_no_version():
    with pytest.raises(gd.LoadError, match=r"1:10: the format is version 3, but .* up to 2"):
        gd.loads("graphdsl 3\nanything at all")
    with pytest.raises(gd.LoadError, match="expected 'graphdsl 1'"):
        gd.loads(f"{X}\nend")


def test_a_text_that_is_cut_anywhere_is_refused(graph):
    gd.identity(gd.sum(floats("n", name="x")[1:] * [1.5], axis=0), name="endless")
    whole = gd.dumps(graph).rstrip()
    for length in range(len(whole)):
        with pytest.raises(gd.LoadError):
            gd.loads(whole[:length])


def test_faults_wait_for_validation_and_point_into_the_text():
    graph = gd.loads(
        text("a: int8[2] = Placeholder()", "b: int8[9] = Exp(a)", "  c = Reshape(a, shape=[3])")
    )
    with pytest.raises(gd.ValidationError) as caught:
        gd.validate(graph)
    assert [(d.op_name, d.line, d.column) for d in caught.value.diagnostics] == [
        ("b", 3, 1),
        ("c", 4, 3),
    ]


def test_a_stale_type_is_reported_where_it_starts_or_can_be_ignored():
    stale = text(
        "x: float32[5] = Placeholder()", "a: float32[4] = Exp(x)", "b: float32[4] = Exp(a)"
    )
    with pytest.raises(gd.LoadError) as caught:
        gd.loads(stale)
    assert [each.op_name for each in caught.value.diagnostics] == ["a"]
    assert gd.loads(stale, check_types=False).output("b").shape == (5,)


def test_a_huge_constant_is_never_allocated(tmp_path):
    source = text(
        "c: float32[1000000, 1000000] = Const(value=1.5)",
        's: string[1000000, 1000000] = Const(value="a")',
        "y = Exp(c)",
    )
    gd.save(gd.loads(text()), tmp_path / "warm.safetensors")
    tracemalloc.start()
    try:
        gd.validate(graph := gd.loads(source))
        gd.save(gd.simplify(reloaded(graph), ["y", "s"]), tmp_path / "huge.safetensors")
        assert not gd.diff_graphs(graph, gd.load(tmp_path / "huge.safetensors"))
        assert gd.summarize(graph).total.parameters == 2 * 10**12
        assert "dense<1.5e+00>" in gd.to_stablehlo([], [graph.output("y")])
        assert "n0 -> n2" in gd.draw(graph).dot
        assert tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()


def test_a_huge_number_of_outputs_is_a_fault():
    with pytest.raises(gd.ValidationError, match="at most 100,000 tensors"):
        gd.validate(gd.loads(text(X, f"y = Split(x, count={10**12})")))


def test_new_ops_do_not_clash_with_loaded_names(graph):
    with gd.name_scope("dense"):
        gd.exp(floats(2))
    gd.exp(gd.exp(graph.output("dense/Exp")))
    with gd.loads(gd.dumps(graph)) as again:
        assert gd.exp(again.output("Exp")).name == "Exp_2:0"
        with gd.name_scope("dense"):
            assert gd.exp(again.output("Exp")).name == "dense_1/Exp:0"


class Stored(Op):
    x: Input
    kinds: tuple[DTypeAttr, ...]
    extra: object = None
    y: gd.Output = result()

    def infer(self):
        return self.x.type

    def reference(self, x):
        return x


def test_a_users_op_is_stored_if_its_attributes_can_be(graph):
    Stored.create(
        graph.scope, 1.0, ["int8"], (b"\xff", np.eye(2, dtype=np.int8), -0.0, gd.dim("int8"))
    )
    attrs = reloaded(graph).operation("Stored").attrs
    assert attrs["kinds"] == (gd.int8,) and attrs["extra"][::3] == (b"\xff", gd.dim("int8"))
    assert_same(attrs["extra"][1], np.eye(2), np.int8)
    Stored.create(graph.scope, 1.0, [], {"a": 1})
    with pytest.raises(gd.UnimplementedError, match=r"Stored_1: .* its extra is a dict"):
        gd.dumps(graph)


def test_python_code_is_neither_saved_nor_run(graph):
    gd.py_func(np.exp, [floats(2)], gd.float32, (2,))
    with pytest.raises(gd.UnimplementedError, match="its fn is Python code"):
        gd.dumps(graph)
    with pytest.raises(gd.ValidationError, match="fn must be a function"):
        gd.validate(gd.loads(text('y = PyFunc([], fn="os.abort", dtype=int8, shape=[])')))


def test_deep_and_wide_graphs(graph):
    x = first = floats("n", name="x")
    for _ in range(3000):
        x = gd.tanh(x)
    gd.concat([first] * 3000)
    assert len(reloaded(graph)) == 3002
    assert len(gd.simplify(graph, [x])) == len(gd.extract([first], [x])) == 3001
    assert len(gd.replace(graph, {first: gd.exp(first)})) == 3003


def test_a_number_is_never_a_name():
    graph = gd.loads(text("2 = Const(value=7)", "y = Clip(2:0, None, 2)"))
    assert gd.Session(graph, "numpy").run("y") == 2


def test_what_would_not_load_is_not_written(graph):
    with gd.Graph():
        foreign = floats(None, name="x")
    gd.ones(foreign.shape)
    with pytest.raises(gd.UnimplementedError, match="not that of a tensor in this graph"):
        gd.dumps(graph)
    with gd.Graph() as shadowed:
        type("Exp", (ops.Exp,), {"__module__": __name__}).create(shadowed.scope, 1.0)
    with pytest.raises(gd.UnimplementedError, match=r"would load as graphdsl\.array"):
        gd.dumps(shadowed)


def test_the_frozen_sample_with_aliases_a_location_and_metadata():
    graph = gd.load(Path(__file__).parents[1] / "samples" / "v2-annotated.gdsl")
    negated, total = gd.Session(graph, "numpy").run(["é/h 1", "total"], {"x": np.ones((4, 2))})
    assert (negated.sum(), total) == (-8, -6)
    last = graph.operation("total")
    assert (last.file, last.line, dict(last.metadata)) == ("net.yaml", 7, {"layer": "head"})
