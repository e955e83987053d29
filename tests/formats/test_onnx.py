"""What the ONNX importer does with names, cuts, functions, files and bad input."""

import copy
import os

import numpy as np
import onnx
import pytest
from helpers import assert_same
from onnx_models import model_of, renamed
from typer.testing import CliRunner

import graphdsl as gd
from graphdsl.cli.commands import app
from graphdsl.formats.importer import table

W = np.arange(6, dtype=np.float32).reshape(2, 3)
DENSE = """dense (float[batch, 2] x) => (float[batch, 3] y) {
    h = MatMul(x, w)
    r = Relu(h)
    y = Neg(r)
}"""
SUMMED = "g (float[n, m] x, int64[1] axes) => (float[?, ?] y) { y = ReduceSum(x, axes) }"


@pytest.fixture
def load(tmp_path):
    def saved_and_loaded(model, *arguments, **options):
        onnx.save(model, tmp_path / "model.onnx")
        return gd.load(tmp_path / "model.onnx", *arguments, **options)

    return saved_and_loaded


def run(graph, fetch, feeds):
    return gd.Session(graph, "numpy").run(fetch, feeds)


def test_node_names_become_scopes_and_sizes_keep_theirs(load, backend):
    model = model_of(DENSE, w=W)
    for node, name in zip(model.graph.node, ["/fc/MatMul", "/fc/act/Relu", "é 1"], strict=True):
        node.name = name
    graph = load(model)
    assert [op.name for op in graph.operations] == [
        "x",
        "fc/w",
        "fc/MatMul",
        "fc/act/Relu",
        "1",
        "y",
    ]
    assert str(graph.output("y").shape) == "[batch, 3]" and graph.results == [graph.output("y")]
    assert_same(
        gd.Session(graph, backend).run("y", {"x": [[-1, 0], [1, 0]]}), [[0, 0, 0], [0, -1, -2]]
    )


@pytest.mark.parametrize(
    "names",
    [
        ("input:0", "onnx::MatMul_1", "/a/b_output_0", 'a b\n"é#', "y:1"),
        ("h", "x", "h:0", "h:1", "0"),
        ("a/b", "a", "a/b/c", "a/b_1", "a:b"),
    ],
)
def test_every_tensor_name_works_in_copies_files_and_passes(load, names, tmp_path):
    x, w, h, r, y = names
    model = renamed(model_of(DENSE, w=W), x=x, w=w, h=h, r=r, y=y)
    for node, name in zip(model.graph.node, (r, h, x), strict=True):  # each names another's tensor
        node.name = name
    graph = load(model)
    gd.save(graph, tmp_path / "saved.safetensors")
    others = [
        graph,
        copy.deepcopy(graph),
        gd.loads(gd.dumps(graph)),
        gd.load(tmp_path / "saved.safetensors"),
        gd.simplify(graph, [y]),
        gd.replace(graph, {w: W}),
        gd.rewrite(graph, gd.Rule(lambda x: gd.nn.relu(x), lambda x: gd.maximum(x, 0)), [y]),
    ]
    for each in others:
        results = run(each, [w, h, r, y], {x: [[-1, 1]]})
        assert [a.tolist() for a in results] == [W.tolist(), [[3] * 3], [[3] * 3], [[-3] * 3]]
        assert_same(run(each, y, {h: [[-1, 0, 2]]}), [[0, 0, -2]])


def test_an_output_that_other_nodes_read_is_a_result_and_can_be_fed(load):
    graph = load(
        model_of("g (float[2] x) => (float[2] b, float[2] a, float[2] x) { a = Neg(x) b = Abs(a) }")
    )
    results = run(graph, graph.results, {"x": [1, 2]})
    assert [each.tolist() for each in results] == [[1, 2], [-1, -2], [1, 2]]
    assert_same(run(graph, "b", {"a": [-5, 6]}), [5, 6])


def test_the_cut_comes_first(load):
    text = (
        "g (float[n] x) => (float[n] y) { a = com.Odd(x) b = Neg(a) c = Abs(b) y = com.Odder(c) }"
    )
    model = model_of(text, domains=', "com": 1')
    graph = load(model, {"a": (gd.float32, ["k"])}, ["c"])
    assert_same(run(graph, "c", {"a": [-1]}), [1])
    with pytest.raises(gd.LoadError, match="does not say what its dtype is"):
        load(model, ["a"], ["c"])
    assert str(load(model_of(DENSE, w=W), ["h"]).output("h").type) == "float32[batch, 3]"
    assert_same(
        run(load(model_of(DENSE, w=W), ["w"]), "y", {"x": [[1, 1]], "w": W * 0 + 1}), [[-2] * 3]
    )
    with pytest.raises(gd.NotFoundError, match=r"(?s)no tensor called 'cc'.*did you mean 'c'"):
        load(model, outputs=["cc"])


def test_a_size_that_is_given_holds_wherever_its_name_is(load):
    model = model_of("g (float[n, ?] x, float[n, 1] z) => (float[n, ?] y) { y = Add(x, z) }")
    assert str(load(model).output("y").shape) == "[n, x_1]"
    assert load(model, {"z": (gd.float32, [4, 1])}).output("x").shape[0] == 4
    bounded = load(model, {"z": (gd.float32, [gd.dim("n", max=8), 1])})
    assert str(gd.requirements(bounded)) == "[n <= 8]"


def test_an_input_that_decides_an_axis_must_be_a_constant(load):
    with pytest.raises(gd.LoadError, match=r"(?s)must be known when.*inputs={'axes': VALUE}"):
        load(model_of(SUMMED))
    graph = load(model_of(SUMMED), {"axes": [1]})
    assert_same(run(graph, "y", {"x": W}), [[3], [12]])
    with pytest.raises(gd.InvalidArgumentError, match="a dtype and a shape, or a value"):
        load(model_of(SUMMED), {"axes": [0.5]})


def test_a_shape_is_not_taken_for_a_value(load):
    with pytest.raises(gd.InvalidArgumentError, match="a shape comes with a dtype"):
        load(model_of(DENSE, w=W), {"x": (4, 2)})


def test_an_input_with_a_stored_value_is_a_constant_unless_it_is_listed(load):
    model = model_of("g (float[k] w) => (float[k] y) { y = Neg(w) }", w=np.float32([1]))
    assert_same(run(load(model), "y", {}), [-1])
    assert_same(run(load(model, ["w"]), "y", {"w": [2, 3]}), [-2, -3])


def test_an_error_names_the_node(load):
    model = model_of("g (float[n] x, float[m] z) => (float y) { y = MatMul(x, z) }")
    model.graph.node[0].name = "/the product"
    with pytest.raises(gd.InvalidArgumentError, match=r"(?s)model\.onnx: .*node '/the product'"):
        run(load(model), "y", {"x": [1], "z": [1, 2]})


def test_all_that_is_unsupported_is_reported_at_once(load):
    text = """g (float[2] x, complex64[2] z, seq(float[2]) s, bool c)
    => (float[2] y, complex64[2] z) {
        a = com.Odd(x)
        b = com.Odd(a)
        d = If(c) <then_branch = t () => (float[2] e) { e = Inner(b) },
                   else_branch = f () => (float[2] e) { e = own.Outer(b) }>
        k = Abs <colour = 1> (x)
        y = Add(d, k)
    }
    <domain: "own", opset_import: ["": 18]> Outer (p) => (q) { q = Deep(p) }"""
    with pytest.raises(gd.LoadError) as caught:
        load(model_of(text, domains=', "com": 1, "own": 1'))
    for part in (
        "'com.Odd' is not supported (2 nodes)",
        "'Inner' is not supported (1 node)",
        "'Deep' is not supported (1 node)",
        "the dtype COMPLEX64 is not supported",
        "its type is: sequence",
        "its attribute colour is not supported",
    ):
        assert part in str(caught.value)


FUNCTIONS = """g (float[n] x) => (float[n] y) { a = own.Twice <by = 3.0> (x) y = own.Scaled(a) }
<domain: "own", opset_import: ["": 18]>
Scaled <by: float = 2.0> (p) => (q) { k = Constant <value_float: float = @by> () q = Mul(p, k) }
<domain: "own", opset_import: ["": 18, "own": 1]>
Twice <by> (p) => (q) {
    r = own.Scaled <by: float = @by> (p)
    q = own.Scaled <by: float = @by> (r)
}"""


def test_local_functions(load):
    assert_same(run(load(model_of(FUNCTIONS, domains=', "own": 1')), "y", {"x": [1]}), [18])
    endless = FUNCTIONS.replace("q = Mul(p, k)", "q = own.Twice <by = 1.0> (p)").replace(
        '["": 18]>', '["": 18, "own": 1]>'
    )
    with pytest.raises(gd.LoadError, match="functions nest more than 32 deep"):
        load(model_of(endless, domains=', "own": 1'))


def test_a_users_converter(load, monkeypatch):
    monkeypatch.setitem(table.entries, "onnx", dict(table.entries["onnx"]))

    @gd.extend.converter("com.Shift", format="onnx")
    def shift(node, x, low=None, high=None):
        return x + node.attr("by") * node.opset + (low is None) + (high is None)

    text = 'g (float[1] x) => (float[1] y) { y = com.Shift <by = 2.0> (x, "", x) }'
    assert_same(run(load(model_of(text, domains=', "com": 5')), "y", {"x": [0]}), [11])


def test_an_old_opset_is_converted_and_a_future_one_refused(load):
    text = "g (float[3] x) => (float[3] y) { y = Clip <min = 0.0, max = 1.0> (x) }"
    assert_same(run(load(model_of(text, 6)), "y", {"x": [-1, 0.5, 2]}), [0, 0.5, 1])
    with pytest.raises(gd.LoadError, match="it uses opset 99"):
        load(model_of(text, 99))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("a = Neg(y) y = Abs(a)", "there is a cycle"),
        ("y = Neg(xx)", "it needs 'xx', but nothing gives that tensor"),
        ("y = Neg(x) y = Abs(x)", "two nodes give the tensor 'y'"),
        ("a = Neg(x)", "it needs 'y'"),
        ("y = Neg(x, x)", "not what a Neg takes"),
        ("y, z = Neg(x)", "it has 2 outputs"),
    ],
)
def test_malformed_graphs(load, body, message):
    with pytest.raises(gd.LoadError, match=message):
        load(model_of(f"g (float[2] x) => (float[2] y) {{ {body} }}"))


def test_files_that_are_no_model(tmp_path):
    whole, file = model_of(DENSE, w=W).SerializeToString(), tmp_path / "model.onnx"
    for length in range(len(whole)):
        file.write_bytes(whole[:length])
        with pytest.raises(gd.LoadError, match=r"model\.onnx: .*cut short"):
            gd.load(file)
    file.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")
    with pytest.raises(gd.LoadError, match="Git LFS pointer"):
        gd.load(file)


def test_damaged_bytes_give_only_our_errors(tmp_path):
    rng, file = np.random.default_rng(0), tmp_path / "model.onnx"
    for model in (model_of(DENSE, w=W), model_of(FUNCTIONS, domains=', "own": 1')):
        whole, refused = np.frombuffer(model.SerializeToString(), np.uint8), 0
        for _ in range(150):
            damaged = whole.copy()
            damaged[rng.integers(len(whole))] = rng.integers(256)
            file.write_bytes(damaged.tobytes())
            try:
                gd.load(file)
            except (gd.LoadError, gd.ValidationError):
                refused += 1
        assert refused > 50


@pytest.mark.parametrize("opset", [6, 18])
def test_large_weights_are_read_apart_from_the_rest(load, tmp_path, opset):
    a, b = np.arange(4000, dtype=np.float32).reshape(2, 2000)
    text = "g (float[2000] x) => (float[2000] y) { h = Add(x, a) y = Mul(h, b) }"
    model = model_of(text, opset, a=a, b=b)
    model.graph.initializer[1].data_location = onnx.TensorProto.DEFAULT
    model.graph.initializer[1].doc_string = "after the bytes"
    model.graph.input.extend(
        onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [2000]) for name in "ab"
    )
    assert_same(run(load(model), "y", {"x": a}), 2 * a * b)
    whole = model.SerializeToString()
    for length in [*range(0, len(whole), 499), *range(len(whole) - 150, len(whole))]:
        (tmp_path / "cut.onnx").write_bytes(whole[:length])
        with pytest.raises(gd.LoadError, match="cut short"):
            gd.load(tmp_path / "cut.onnx")


def test_each_use_of_a_mask_has_one_size(load, backend):
    text = """g (float[n, 3] x) => (int64[2, ?] a, int64[2, ?] b, int64[2, ?] c) {
        mask = Cast <to = 9> (x)
        rest = Not(mask)
        shape = Shape(x)
        same = Expand(mask, shape)
        a = NonZero(rest)
        b = NonZero(mask)
        c = NonZero(same)
    }"""
    graph = load(model_of(text))
    a, b, c = (x.shape[1] for x in graph.results)
    assert b == c == 3 * gd.dim("n") - a
    session = gd.Session(graph, backend)
    for x in (np.float32([[0, 1, 2], [3, 0, 4]]), np.zeros((1, 3)), np.ones((0, 3))):
        for found, mask in zip(session.run(graph.results, {"x": x}), (x == 0, x, x), strict=True):
            np.testing.assert_array_equal(found, np.array(np.nonzero(mask)), strict=True)
    with pytest.raises(gd.InvalidArgumentError, match="a fed mask has another count"):
        session.run("c", {"x": [[0, 1, 2]], "same": [[True] * 3]})


def with_external_data(folder, location="weights.bin"):
    folder.mkdir(exist_ok=True)
    model = model_of(DENSE, w=W)
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], location, offset=4)
    model.graph.initializer[0].ClearField("raw_data")
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def test_external_data(tmp_path):
    file = with_external_data(tmp_path / "model")
    for content, message in [
        (None, "'weights.bin' is missing"),
        (W.tobytes(), "is cut short"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ]:
        if content:
            file.with_name("weights.bin").write_bytes(content)
        with pytest.raises(gd.LoadError, match=message):
            gd.load(file)
    file.with_name("weights.bin").write_bytes(b"head" + W.tobytes())
    assert_same(run(gd.load(file), "w", {}), W)
    (tmp_path / "links").mkdir()  # as a cache of downloads has them
    for name in ("model.onnx", "weights.bin"):
        (tmp_path / "links" / name).symlink_to(file.with_name(name))
    assert_same(run(gd.load(tmp_path / "links" / "model.onnx"), "w", {}), W)


@pytest.mark.parametrize("location", ["../outside.bin", "{}/outside.bin", "link.bin"])
def test_external_data_is_read_only_from_the_models_folder(tmp_path, location):
    (tmp_path / "outside.bin").write_bytes(b"head" + W.tobytes())
    file = with_external_data(tmp_path / "model", location.format(tmp_path))
    os.symlink(tmp_path / "outside.bin", file.with_name("link.bin"))
    with pytest.raises(gd.LoadError, match="outside the model's folder"):
        gd.load(file)


def test_an_imported_model_can_be_trained_and_frozen_again(load, backend):
    graph = load(renamed(model_of(DENSE, w=W), w="fc.weight"))
    with gd.unfreeze(graph, ["*.weight"]) as model:
        step = gd.optimizers.SGD(0.5).minimize(gd.sum(model.output("y")))
    session = gd.Session(model, backend)
    session.run(step, {"x": [[1, 2]]})
    expected = W + 0.5 * np.array([[1], [2]], np.float32)
    assert_same(session.run("fc.weight"), expected)
    assert_same(run(session.freeze(["y"]), "y", {"x": [[1, 0]]}), -expected[:1])
    for chosen, error in [(["*.bias"], gd.NotFoundError), (["h"], gd.InvalidArgumentError)]:
        with pytest.raises(error):
            gd.unfreeze(graph, chosen)


def test_the_commands(tmp_path):
    onnx.save(model_of(SUMMED), file := tmp_path / "model.onnx")

    def command(name, *arguments):
        outcome = CliRunner().invoke(app, [name, str(file), "--input", "axes=[1]", *arguments])
        assert outcome.exit_code == 0, outcome.output
        return outcome.output

    assert "no faults" in command("check") and "y: float32[n, 1]" in command("show")
    assert "stablehlo.reduce" in command("lower")
    assert "[[3.]]" in command("run", "--feed", "x=[[1, 2]]")
