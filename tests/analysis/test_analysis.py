"""diff_graphs, summarize, to_networkx and draw."""

import re
from xml.etree import ElementTree

import networkx
import numpy as np
import pytest
from helpers import floats, text
from hypothesis import given, settings

import graphdsl as gd
from graphdsl.testing import graphs


def mlp(seeds, activation=gd.tanh, scope=True, width=4):
    with gd.Graph() as graph:
        x = floats("b", 4, name="x")
        for seed in seeds:
            with gd.name_scope("dense") if scope else graph.scope:
                weights = np.random.default_rng(seed).normal(size=(x.shape[1], width))
                x = activation(x @ weights * 0.5)
        gd.identity(x, name="y")
    return graph


@pytest.mark.parametrize("scope", [True, False])
@pytest.mark.parametrize("seeds", [[9, 1, 2, 3], [1, 9, 2, 3], [1, 2, 3, 9]])
def test_an_inserted_layer_is_not_mistaken_for_renumbered_ones(seeds, scope):
    found = gd.diff_graphs(mlp([1, 2, 3], scope=scope), mlp(seeds, scope=scope))
    assert sorted(op.type for op in found.added) == ["Const", "Const", "MatMul", "Multiply", "Tanh"]
    assert not found.removed
    assert [list(change.differences) for change in found.changed] == [["inputs"]]
    back = gd.diff_graphs(mlp(seeds, scope=scope), mlp([1, 2, 3], scope=scope))
    assert (len(back.added), len(back.removed), len(back.changed)) == (0, 5, 1)


def test_an_early_op_renumbers_the_rest_and_changes_nothing():
    def build(extra):
        with gd.Graph() as graph:
            x = floats("n", name="x")
            if extra:
                gd.nonzero(gd.sin(x) + 2)
            (where,) = gd.nonzero(x + 1 + 1)
            gd.ones(where.shape[0]) + 1
        return graph

    found = gd.diff_graphs(build(False), build(True))
    assert [op.name for op in found.added] == ["Sin", "Const", "Add", "Nonzero", "Slice"]
    assert not found.removed and not found.changed


def test_what_changed_is_said():
    common = ["x: float32[2, 3] = Placeholder()", "z: float32[2, 3] = Placeholder()"]
    old = gd.loads(
        text(
            *common,
            "Sum = Sum(x, axis=0)",
            "d = Subtract(x, z)",
            "f = Exp(x)",
            "c = Const(value=0.0)",
            "gone = Exp(z)",
        )
    )
    new = gd.loads(
        text(
            *common,
            "Sum = Sum(x, axis=1)",
            "d = Subtract(z, x)",
            "f = Log(x) after d on device 1",
            "c = Const(value=-0.0)",
        )
    )
    found = gd.diff_graphs(old, new)
    assert {change.name: change.differences for change in found.changed} == {
        "Sum": {"axis": ("[0]", "[1]"), "type": ("float32[3]", "float32[2]")},
        "d": {"inputs": ("(x, z)", "(z, x)")},
        "f": {"op": ("Exp", "Log"), "after": ("nothing", "d"), "device": ("None", "1")},
        "c": {"value": ("0.0", "-0.0")},
    }
    assert str(found).startswith("- gone: float32[2, 3] = Exp(z)\n~ Sum\n    axis: [0] -> [1]")


def test_one_changed_weight_is_found():
    old = mlp([1, 2])
    weights = old.operation("dense_1/Const").attrs["value"].copy()
    weights[2, 1] = 7
    (change,) = gd.diff_graphs(old, gd.replace(old, {"dense_1/Const": weights})).changed
    assert "at [2, 1]" in change.differences["value"][0]
    assert change.differences["value"][1] == "7.0, and 1 of 16 elements differ"


def test_the_order_of_building_is_no_difference():
    def build(order):
        with gd.Graph() as graph:
            x = floats(name="x")
            parts = {scale: gd.exp(x * scale) for scale in order}
            parts[2] - parts[3]
        return graph

    assert not gd.diff_graphs(build([2, 3]), build([3, 2]))


@settings(max_examples=5 * settings().max_examples)
@given(graphs(max_ops=4), graphs(max_ops=4))
def test_a_diff_accounts_for_every_op(a, b):
    found = gd.diff_graphs(a.graph, b.graph)
    kept = set(a.graph.operations) - set(found.removed)  # ops in regions are listed too
    assert len(kept) == len(set(b.graph.operations) - set(found.added))
    assert found or sorted(op.type for op in a.graph.operations) == sorted(
        op.type for op in b.graph.operations
    )
    assert str(found)


def test_summary(graph):
    x = floats("b", 8, 8, 3)
    with gd.name_scope("net"):
        with gd.name_scope("conv"):
            x = gd.nn.conv(x, np.ones((3, 3, 3, 4), np.float32))
        with gd.name_scope("dense"):
            gd.einsum("bi,ij->bj", gd.reshape(x, ("b", 144)), np.ones((144, 10), np.float32)) * 2
    b, summary = gd.dim("b"), gd.summarize(graph, depth=2)
    assert list(summary.scopes) == ["net", "net/conv", "net/dense"]
    conv, dense = summary.scopes["net/conv"], summary.scopes["net/dense"]
    assert (conv.ops, conv.parameters, conv.parameter_bytes) == (2, 108, 432)
    assert (conv.result_bytes, conv.flops) == (b * 6 * 6 * 4 * 4, b * 6 * 6 * 4 * 27 * 2)
    assert (dense.parameters, dense.flops) == (1440, b * (144 * 10 * 2 + 10))
    assert summary.total.flops == summary.scopes["net"].flops == conv.flops + dense.flops
    assert re.search(r"net/conv +2 +108 +432 +576\*b +7776\*b", str(summary))
    gd.exp(gd.placeholder(gd.float32, None))
    assert gd.summarize(graph).total.flops is None


def test_networkx(graph):
    x = floats("n", name="x")
    with graph.scope.with_control_dependencies([x * x]):
        gd.constant(1, name="later")
    view = graph.to_networkx()
    assert isinstance(view, networkx.MultiDiGraph) and view.nodes["x"]["op"] is x.op
    assert networkx.shortest_path(view, "x", "later") == ["x", "Multiply", "later"]
    assert [edge["input"] for edge in view["x"]["Multiply"].values()] == [0, 1]
    assert view["Multiply"]["later"][0]["control"]


def test_scopes_fold_at_the_depth():
    graph = mlp([1, 2])
    folded, opened = gd.draw(graph, depth=1).dot, gd.draw(graph).dot
    assert re.findall("<b>(.*?)</b>", folded) == ["x", "dense/", "dense_1/", "y"]
    assert (folded.count("subgraph"), opened.count("subgraph")) == (0, 2)
    assert "n1 -> n2 [label=< float32[b, 4]>" in folded
    assert len(re.findall("<b>", opened)) == len(graph)


HOSTILE = '"]</b><a href="x">&\\N\n\x1b'


def faulty():
    with gd.Graph(defer_errors=True) as graph, gd.name_scope("block"):
        gd.exp(gd.einsum(HOSTILE, floats(2))), gd.constant(HOSTILE[:12])
    return graph


def test_only_the_faulty_op_is_red():
    for depth, name in [(None, "Einsum"), (1, "block/")]:
        red = [line for line in gd.draw(faulty(), depth).dot.splitlines() if "penwidth" in line]
        assert len(red) == 1 and f"<b>{name}</b>" in red[0] and "<a " not in red[0]


def test_without_graphviz(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    gd.draw(mlp([1])).save(tmp_path / "g.dot")
    assert (tmp_path / "g.dot").read_text().startswith("digraph")
    with pytest.raises(gd.UnavailableError, match="apt install graphviz"):
        gd.draw(mlp([1])).save(tmp_path / "g.svg")
    assert mlp([1])._repr_svg_() is None


@pytest.mark.oracle
def test_graphviz_renders_users_text_as_text():
    svg = ElementTree.fromstring(faulty()._repr_svg_())
    shown = " ".join(svg.itertext())
    assert "</b><a" in shown and "&\\\\N" in shown
    assert not [each for each in svg.iter() if each.tag.endswith("}a")]


@pytest.mark.oracle
def test_a_picture_too_large_for_a_png_is_refused(graph, tmp_path):
    x = floats(2)
    gd.draw(graph).save(tmp_path / "small.png")
    assert (tmp_path / "small.png").read_bytes().startswith(b"\x89PNG")
    for _ in range(700):
        x = -x
    with pytest.raises(gd.InvalidArgumentError, match=r"(?s)too large for a PNG.*as \.svg"):
        gd.draw(graph).save(tmp_path / "large.png")
    assert not (tmp_path / "large.png").exists()
    points = ElementTree.fromstring(gd.draw(graph).svg()).get("height").removesuffix("pt")
    assert int(points) / 72 * 96 > 32_767


def test_names_that_are_fed_or_fetched_cannot_swap_unnoticed():
    def differs(old, new):
        fed = ["Placeholder: int8[] = Placeholder()", "Placeholder_1: int8[] = Placeholder()"]
        return bool(gd.diff_graphs(*(gd.loads(text(*fed, *lines)) for lines in (old, new))))

    assert differs(
        ["y = Subtract(Placeholder, Placeholder_1)"], ["y = Subtract(Placeholder_1, Placeholder)"]
    )
    assert differs(["y_0 = Exp(1.0)", "y_1 = Log(1.0)"], ["y_1 = Exp(1.0)", "y_0 = Log(1.0)"])
    assert differs(["top_5 = Exp(1.0)"], ["top_10 = Exp(1.0)"])


def test_functions_are_compared_by_identity():
    def calling(function):
        with gd.Graph() as graph:
            gd.py_func(function, [], gd.int8, ())
        return graph

    assert gd.diff_graphs(calling(lambda: 1), calling(lambda: 2))
    assert not gd.diff_graphs(calling(int), calling(int))
