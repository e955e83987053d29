"""Finding a part of a graph, and printing it."""

import numpy as np
import pytest

import graphdsl as gd


def model(*widths):
    with gd.Graph() as graph:
        x = gd.placeholder(gd.float32, [gd.dim("n", max=9), 4], name="x")
        for i, width in enumerate(widths):
            with gd.name_scope(f"layer{i}"):
                x = gd.tanh(x @ np.full((x.shape[1], width), i, np.float32))
    return graph


def names(operations):
    return [op.name for op in operations]


def test_conditions_are_combined():
    graph = model(4, 4, 4)
    assert names(gd.find_ops(graph, "*1/T*")) == ["layer1/Tanh"]
    assert names(gd.find_ops(graph, scope="layer[02]", type="Tanh")) == [
        "layer0/Tanh",
        "layer2/Tanh",
    ]
    assert names(gd.find_ops(graph, around="layer1/Tanh", steps=1)) == [
        "layer1/MatMul",
        "layer1/Tanh",
        "layer2/MatMul",
    ]
    with pytest.raises(gd.NotFoundError, match=r"(?s)no op's type matches 'Tahn'.*Tanh"):
        gd.find_ops(graph, type="Tahn")


def test_ops_in_regions_are_found_and_listed(graph):
    gd.while_loop(lambda v: v < 9, lambda v: (gd.exp(v),), (gd.placeholder(gd.float32, []),))
    lines = gd.listing(graph, gd.find_ops(graph, type="Exp")).splitlines()
    assert lines[:2] == ["region While/body", "  Exp: float32[] = Exp(state)"]


def test_only_layers_that_are_alike_are_folded():
    text = gd.listing(model(4, 4, 5, 5, 5), fold=True)
    assert "# 1 more like layer0: layer1" in text and "# 1 more like layer3: layer4" in text
    assert [f"layer{i}/Tanh:" in text for i in range(5)] == [True, False, True, True, False]


def test_sizes_are_evaluated_and_checked():
    assert "layer0/Tanh: float32[7, 4]" in gd.listing(model(4), dims={"n": 7})
    with pytest.raises(gd.InvalidArgumentError, match="n cannot be 10"):
        gd.listing(model(4), dims={"n": 10})
    with pytest.raises(gd.InvalidArgumentError, match="no size called 'm'"):
        gd.draw(model(4), dims={"m": 1})


def test_a_picture_of_a_part_names_what_comes_in():
    dot = gd.draw(model(4, 4), only="layer1/Tanh").dot
    assert "layer1/MatMul" in dot and "layer0" not in dot
