"""Loading GraphDefs, on small ones written here. tests/oracles has those of TensorFlow."""

import numpy as np
import pytest
from google.protobuf import text_format
from helpers import assert_same, next_line
from typer.testing import CliRunner

import graphdsl as gd
from graphdsl.cli import app
from graphdsl.formats import protos
from graphdsl.formats.importer import table


def node(name, op, *inputs, **attrs):
    given = "".join(f' input: "{each}"' for each in inputs)
    given += "".join(f' attr {{ key: "{k}" value {{ {v} }} }}' for k, v in attrs.items())
    return f'node {{ name: "{name}" op: "{op}"{given} }}\n'


def dims(*sizes):
    return " ".join(f"dim {{ size: {size} }}" for size in sizes)


def fed(name, *sizes, dtype="DT_FLOAT"):
    return node(name, "Placeholder", dtype=f"type: {dtype}", shape=f"shape {{ {dims(*sizes)} }}")


def const(name, values, *sizes, kind=("DT_INT32", "int_val")):
    tensor = f"dtype: {kind[0]} tensor_shape {{ {dims(*sizes)} }} {kind[1]}: {values}"
    return node(name, "Const", value=f"tensor {{ {tensor} }}")


FLOATS = ("DT_FLOAT", "float_val")
FLATTEN = [
    fed("x", -1, 2, 3),
    node("net/shape", "Shape", "x"),
    const("net/zero", 0),
    node("net/batch", "GatherV2", "net/shape", "net/zero", "net/zero"),
    const("net/rest", -1),
    node("net/sizes", "Pack", "net/batch", "net/rest"),
    node("net", "Reshape", "x", "net/sizes"),
    node("net/Rsqrt", "Rsqrt", "net", T="type: DT_FLOAT"),
    node("y", "Split", "net/zero", "net/Rsqrt", num_split="i: 2"),
]
X = np.arange(1, 13, dtype=np.float32).reshape(2, 2, 3)


@pytest.fixture
def write(tmp_path):
    def written(*nodes, name="g.pbtxt"):
        text = "".join(nodes) + "versions { producer: 1000 }"
        is_text = name.endswith("txt")
        binary = is_text or text_format.Parse(text, protos.GraphDef()).SerializeToString()
        (tmp_path / name).write_bytes(text.encode() if is_text else binary)
        return tmp_path / name

    return written


@pytest.mark.parametrize("name", ["g.pb", "g.pbtxt"])
def test_names_are_kept_and_shapes_are_exact(write, name, backend):
    graph = gd.load(write(*FLATTEN, name=name))
    assert str(graph.output("net").type) == "float32[x_0, 6]"
    assert graph.output("y:1").shape == (gd.dim("x_0") // 2, 6)
    for each in (graph, gd.loads(gd.dumps(graph))):
        second, sizes = gd.Session(each, backend).run(["y:1", "net/sizes:0"], {"x:0": X})
        np.testing.assert_allclose(second, X[1].reshape(1, 6) ** -0.5, 1e-6)
        assert_same(sizes, [2, -1], np.int32)


@pytest.mark.parametrize("ending", ["\r\n", "\r"])
def test_text_with_other_line_endings(write, ending):
    lines = ["\ufeff", fed("x"), "# née y\n", node("y", "Neg", "x")]
    graph = gd.load(write(*(line.replace("\n", ending) for line in lines)))
    assert graph.operation("y").line == 3


def test_the_terms_of_a_sum_do_not_broadcast(write):
    graph = gd.load(write(fed("a", -1), fed("b", -1), node("y", "AddN", "a", "b")))
    assert graph.output("y").shape == (gd.dim("a_0"),)
    with pytest.raises(gd.InvalidArgumentError):
        gd.Session(graph, "numpy").run("y", {"a": [1, 2], "b": [1]})


def test_a_tensor_that_was_built_in_is_fed_only_as_an_input(write):
    path, feeds = write(*FLATTEN), {"x": X, "net/sizes": [4, 3]}
    with pytest.raises(gd.InvalidArgumentError, match=r"(?s)net/sizes: .* built into .*inputs"):
        gd.Session(gd.load(path)).run("net", feeds)
    assert gd.Session(gd.load(path, list(feeds)), "numpy").run("net", feeds).shape == (4, 3)


def inlined(graph):
    with gd.Graph() as outer:
        gd.inline(graph, {"x": gd.placeholder(gd.float32, (2, 2, 3), "x")}, ["net"])
    return outer


@pytest.mark.parametrize(
    "copy",
    [
        lambda graph: gd.loads(gd.dumps(graph)),
        lambda graph: gd.extract([], [graph.output("net")]),
        lambda graph: gd.simplify(graph, ["net", "net/sizes"]),
        lambda graph: gd.replace(graph, {"x": X}),
        lambda graph: gd.Session(graph).freeze(["net"]),
        inlined,
    ],
)
def test_a_copy_still_refuses_a_feed_that_would_not_reach_its_readers(write, copy):
    session = gd.Session(copy(gd.load(write(*FLATTEN))), "numpy")
    with pytest.raises(gd.InvalidArgumentError, match=r"net/sizes: .* is \[4, 3\], but its own"):
        session.run("net", {"x": X, "net/sizes": [4, 3]})
    assert_same(session.run("net", {"x": X}), X.reshape(2, 6))


def test_a_default_that_chooses_a_branch_can_be_fed_in_a_converted_file(write, tmp_path):
    path = write(
        fed("x"),
        const("no", "false", kind=("DT_BOOL", "bool_val")),
        node("training", "PlaceholderWithDefault", "no"),
        node("switch", "Switch", "x", "training"),
        node("noisy", "Neg", "switch:1"),
        node("y", "Merge", "switch:0", "noisy"),
    )
    gd.save(gd.load(path, outputs=["y"]), tmp_path / "g.safetensors")
    session = gd.Session(gd.load(tmp_path / "g.safetensors"))
    assert [session.run("y", {"x": 1, **feeds}) for feeds in ({}, {"training": True})] == [1, -1]


def test_a_cut_leaves_out_what_is_not_supported(write):
    path = write(
        node("wav", "DecodeWav"),
        node("sound", "Mfcc", "wav"),
        node("y", "Tanh", "sound", T="type: DT_DOUBLE"),
        node("shown", "AsString", "y"),
    )
    assert str(gd.load(path, ["sound:0"], ["y"]).output("y").type) == "float64[...]"
    graph = gd.load(path, {"sound": (gd.float32, ("batch", None))}, ["y"])
    assert str(graph.output("y").type) == "float32[batch, sound_1]" and len(graph) == 2
    with pytest.raises(gd.NotFoundError, match="did you mean 'sound'"):
        gd.load(path, ["sond"], ["y"])
    with pytest.raises(gd.NotFoundError, match="there is no output y:1"):
        gd.load(path, ["sound"], ["y:1"])


def test_a_cut_at_one_of_several_outputs(write):
    path = write(*FLATTEN, node("z", "Sub", "y:0", "y:1"))
    session = gd.Session(gd.load(path, ["y:1"], ["z"]), "numpy")
    result = session.run("z", {"x": X, "y:1": np.ones((1, 6))})
    np.testing.assert_allclose(result, X[0].reshape(1, 6) ** -0.5 - 1, 1e-6)


def test_a_cut_neither_needs_other_outputs_nor_takes_a_nodes_name(write):
    others = [const("y/rest", 5), node("size", "Size", "y:1"), node("z", "Add", "size", "y/rest")]
    graph = gd.load(write(*FLATTEN, *others), {"y:1": (gd.float32, ("n",))}, ["z"])
    assert gd.Session(graph, "numpy").run("z", {"y:1": [1, 2]}) == 7


def test_all_that_is_not_supported_is_reported_at_once(write):
    path = write(
        fed("x", 4),
        node("a", "Svd", "x"),
        node("b", "Svd", "a"),
        node("c", "FFT", "b"),
        node("d", "Cast", "x", DstT="type: DT_HALF", Truncate="b: true"),
        node("e", "Tanh", "x", from_the_future="i: 1"),
        node("f", "Cast", "x", DstT="type: DT_COMPLEX64"),
    )
    with pytest.raises(gd.LoadError) as caught:
        gd.load(path)
    assert [(each.line, each.headline) for each in caught.value.diagnostics] == [
        (2, "a: the op 'Svd' is not supported (2 nodes)"),
        (4, "c: the op 'FFT' is not supported (1 node)"),
        (5, "d: Cast (1 node) cannot be converted: Truncate=True is not supported"),
        (6, "e: Tanh (1 node) cannot be converted: its attribute from_the_future is not supported"),
        (7, "f: Cast (1 node) cannot be converted: its DstT cannot be read: the importer has no "
            "dtype for TensorFlow's DT_COMPLEX64"),
    ]  # fmt: skip


def test_a_users_converter(write, monkeypatch):
    path = write(fed("x", 2), node("y", "Scaled", "x", by="f: 3"), node("z", "Broken", "x"))
    gd.load(path, outputs=["x"])
    monkeypatch.setitem(table.entries, "tensorflow", dict(table.entries["tensorflow"]))
    gd.extend.converter("Scaled")(lambda node, x: (x + 1) * node.attr("by"))
    line = next_line()
    gd.extend.converter("Broken")(lambda node, x: 1 / 0)
    assert_same(gd.Session(gd.load(path, outputs=["y"]), "numpy").run("y", {"x": [0, 1]}), [3, 6])
    with pytest.raises(
        gd.LoadError, match=r"z: Broken .* its converter raised ZeroDivisionError"
    ) as caught:
        gd.load(path)
    assert f"{__file__}:{line}" in str(caught.value)


def calling(name, callee, *others):
    signature = f'name: "{name}" input_arg {{ name: "x" }} output_arg {{ name: "y" }}'
    body = "".join([node("call", callee, "x"), *others]).replace("node {", "node_def {")
    returned = 'ret { key: "y" value: "call:output:0" }'
    return f"library {{ function {{ signature {{ {signature} }} {body} {returned} }} }}"


def counting(name, limit, frame, leaves_by=0):
    """A loop that counts from 1 until it reaches `limit`, as Switch and Merge nodes."""
    inputs = {"first": const("$/0", 1), "step": const("$/1", 1), "limit": const("$/2", limit)}
    nodes = [
        *inputs.values(),
        *(
            node(f"$/{n}", "Enter", f"$/{i}", frame_name=f's: "{frame}"')
            for i, n in enumerate(inputs)
        ),
        node("$/i", "Merge", "$/first", "$/next"),
        node("$/less", "Less", "$/i", "$/limit"),
        node("$/test", "LoopCond", "$/less"),
        node("$/switch", "Switch", "$/i", "$/test"),
        node("$/add", "Add", "$/switch:1", "$/step"),
        node("$/next", "NextIteration", "$/add"),
        node("$", "Exit", f"$/switch:{leaves_by}"),
    ]
    return "".join(nodes).replace("$", name)


def test_loops_of_switch_and_merge(write):
    graph = gd.load(write(counting("a", 3, "one"), counting("b", 5, "other")))
    assert gd.Session(graph, "numpy").run(["a", "b"]) == [3, 5]


def test_one_condition_under_two_names_is_fed_under_the_first(write):
    path = write(
        fed("x"),
        fed("p", dtype="DT_BOOL"),
        node("q", "Identity", "p"),
        *(node(f"by_{p}", "Switch", "x", p) for p in "pq"),
        *(node(f"neg_{p}", "Neg", f"by_{p}:1") for p in "pq"),
        *(node(f"y_{p}", "Merge", f"by_{p}", f"neg_{p}") for p in "pq"),
    )
    fetches, feeds = ["y_p", "y_q"], {"x": 2, "p": True, "q": False}
    session = gd.Session(gd.load(path), "numpy")
    assert session.run(fetches, {"x": 2, "p": True}) == [-2, -2]
    with pytest.raises(gd.InvalidArgumentError, match="q: it cannot be fed"):
        session.run(fetches, feeds)
    assert gd.Session(gd.load(path, ["q"]), "numpy").run(fetches, feeds) == [-2, 2]


@pytest.mark.parametrize(
    ("nodes", "reason"),
    [
        ([node("y", "Neg", "gone")], "y: it needs 'gone', but no node has that name"),
        (
            [node("a", "Neg", "b"), node("b", "Neg", "a"), node("c", "Neg", "b")],
            "b needs a needs b",
        ),
        ([node("a", "Neg", "b"), node("b", "Neg", "a")], "there is a cycle"),
        ([fed("x"), fed("x")], "two nodes have this name"),
        ([fed("x"), node("y", "Neg", "x:3")], "it needs x:3"),
        ([fed("x"), node("y", "Add", "x")], "not what a Add takes"),
        ([const("c", [1, 2, 3], 2)], r"does not hold the elements of a int32\[2\]"),
        ([const("c", [1, 2], 2**40)], "repeats its last element"),
        ([fed("x"), node("y", "Exit", "x")], "belongs to no loop"),
        ([counting("a", 3, "same"), counting("b", 5, "same")], "has the frame_name of a/test"),
        ([counting("a", 3, "one", leaves_by=1)], "does not take the state of its loop"),
        ([fed("x:0")], "no colon"),
        ([fed("x"), node("y", "f", "x"), calling("f", "f")], "cannot call itself"),
        (
            [fed("x"), node("y", "f", "x"), calling("f", "Neg", const("x", 1))],
            "both have this name",
        ),
        ([node("w", "VariableV2"), node("y", "Neg", "w")], "not frozen"),
        ([fed("x", dtype="DT_STRING"), node("y", "Add", "x", "x")], "dtypes are not supported"),
        ([], "it has no nodes"),
        (["node { name: "], "cut short"),
    ],
)
def test_graphs_that_make_no_sense(write, nodes, reason):
    with pytest.raises(gd.LoadError, match=reason):
        gd.load(write(*nodes))


def test_a_file_that_is_cut_short_never_gives_the_output(write):
    content = (path := write(*FLATTEN, name="g.pb")).read_bytes()
    for length in range(content.index(b"num_split") + 9):
        path.write_bytes(content[:length])
        with pytest.raises((gd.LoadError, gd.NotFoundError)):
            gd.load(path, outputs=["y"])


def test_wrong_shapes_are_left_for_validation(write):
    path = write(fed("a", 2), fed("b", 3), node("sum", "Add", "a", "b"))
    with pytest.raises(gd.ValidationError, match=r"g.pbtxt:3: sum: sizes must be equal"):
        gd.validate(gd.load(path))


def test_a_constant_repeats_its_last_element(write):
    path = write(const("c", [1, 2], 2, 2), const("vast", 0.5, 2**20, 2**20, kind=FLOATS))
    assert_same(gd.Session(graph := gd.load(path), "numpy").run("c"), [[1, 2], [2, 2]])
    assert graph.output("vast").size == 2**40


def test_a_branch_that_constants_rule_out_may_hold_anything(write, backend):
    path = write(
        fed("x", 2),
        const("training", "false", kind=("DT_BOOL", "bool_val")),
        node("switch", "Switch", "x", "training"),
        node("noisy", "Dropout", "switch:1"),
        node("calm", "Neg", "switch:0"),
        node("y", "Merge", "noisy", "calm"),
    )
    session = gd.Session(gd.load(path, outputs=["y", "y:1"]), backend)
    assert [each.tolist() for each in session.run(["y", "y:1"], {"x": [1, 2]})] == [[-1, -2], 1]
    with pytest.raises(gd.InvalidArgumentError, match="could not be converted"):
        session.run("y", {"x": [1, 2], "training": True})


def test_a_deep_chain(write):
    chain = (node(f"n{i + 1}", "Neg", f"n{i}") for i in range(3001))
    graph = gd.load(write(fed("n0"), *chain))
    assert gd.Session(graph, "numpy").run("n3001", {"n0": 2}) == -2


def test_the_commands(write, tmp_path):
    path = str(write(*FLATTEN, node("other", "Svd", "x")))
    cut = ["--input", "net=float32[n, 6]", "--output", "net/Rsqrt"]

    def said(*arguments, code=0):
        outcome = CliRunner().invoke(app, list(map(str, arguments)))
        assert outcome.exit_code == code, outcome.output
        return outcome.output

    assert "'Svd' is not supported" in said("check", path, code=3)
    assert "no faults" in said("check", path, *cut)
    assert "net/Rsqrt: float32[n, 6]" in said("show", path, *cut)
    assert "digraph" in said("draw", path, *cut)
    assert "[[0.5]]" in said(
        "run", path, "--feed", "net=[[4]]", "--fetch", "net/Rsqrt", "--input", "net=float32[1,1]"
    )
    assert "tensor<5x6xf32>" in said("lower", path, *cut, "--dim", "n=5")
    said("lower", path, *cut, "--dim", "n=5", "--out", tmp_path / "m.mlirbc")
    assert b"StableHLO_v1.0.0" in (tmp_path / "m.mlirbc").read_bytes()
    assert "text has none" in said("lower", path, *cut, "--version", "1.0.0", code=2)
    said("convert", path, tmp_path / "m.gdsl", *cut)
    said("diff", path, tmp_path / "m.gdsl", *cut)
    assert "is not a type" in said("show", path, "--input", "net=six", code=2)
