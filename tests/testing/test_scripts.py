"""A printed case is Python that gives the same case."""

import textwrap

import numpy as np
import pytest
from faulty_passes import pasted
from helpers import STORABLE
from hypothesis import given

import graphdsl as gd
from graphdsl.testing import Case, graphs


def bits(array):
    return array.dtype, array.shape, array.tolist() if array.dtype.hasobject else array.tobytes()


def case_of(value):
    with gd.Graph() as graph:
        x = gd.placeholder(value.dtype, value.shape, name="x")
        return Case(graph, {x: value}, [gd.identity(x, name="y")], {}, {})


ODD = [np.nan, -np.nan, np.inf, -np.inf, -0.0, 0.1, 1e-7, 1 / 3]


@pytest.mark.parametrize(
    "value",
    [
        *(np.array(ODD, dtype) for dtype in (gd.bfloat16, gd.float16, gd.float32, gd.float64)),
        np.array(-0.0, np.float32),
        np.array(ODD, np.float32).view(np.complex64),
        np.array(complex(-0.0, np.inf)),
        np.array([0x7FC00123, 1], np.uint32).view(np.float32),
        np.array([0, 2**64 - 1], np.uint64),
        np.array([[True], [False]]),
        np.array([b"", b"'''\\\n", b"\xff\x00"], object),
        np.array(b"a\x00", object),
        np.array([b"a\x00"] * 20, object),
        np.empty((2, 0, 3), gd.bfloat16),
        np.broadcast_to(np.arange(3.0)[:, None], (2, 3, 4)),
        np.arange(6).reshape(2, 3).T,
    ],
    ids=lambda value: f"{value.dtype}{list(value.shape)}",
)
def test_a_feed_comes_back_bit_for_bit(value):
    assert bits(pasted(case_of(value))["feeds"]["x"]) == bits(value)


@pytest.mark.parametrize(
    "value",
    [np.broadcast_to(np.float32(-0.0), (10**5, 10**5)), np.full((500, 500), np.nan, np.float16)],
)
def test_a_large_feed_of_one_value_is_brief(value):
    text = repr(case_of(value))
    again = pasted(text)["feeds"]["x"]
    assert len(text) < 300 and (again.shape, again.strides) == (value.shape, value.strides)
    assert bits(again[:2, :2]) == bits(value[:2, :2])


@given(graphs(max_ops=4, ops=STORABLE))
def test_a_drawn_case_comes_back(case):
    names = pasted("if True:\n" + textwrap.indent(repr(case), "    "))  # as inside a test
    assert gd.dumps(names["graph"]) == gd.dumps(case.graph)
    assert [names["graph"].output(name).name for name in names["outputs"]] == [
        x.name for x in case.fetches
    ]
    assert list(map(bits, names["feeds"].values())) == list(map(bits, case.feeds.values()))


def test_quotes_and_backslashes_in_a_graph_come_back(graph):
    y = gd.constant("'''\\\n\"")
    assert gd.dumps(pasted(Case(graph, {}, [y], {}, {}))["graph"]) == gd.dumps(graph)


def test_a_graph_with_a_fault_comes_back():
    with gd.Graph(defer_errors=True) as graph:
        y = gd.ones((2,)) + gd.ones((3,))
    with pytest.raises(gd.ValidationError, match="Add"):
        gd.validate(pasted(Case(graph, {}, [y], {}, None))["graph"])


def test_a_graph_that_cannot_be_saved_is_shown_in_comments(graph):
    x = gd.placeholder(gd.float32, (), name="x")
    y = gd.py_func(np.sin, [x], gd.float32, ())
    text = repr(Case(graph, {x: np.array(1, np.float32)}, [y], {}, {}))
    assert "Python code" in text and "# x: float32[] = Placeholder()" in text
    assert pasted(text)["feeds"] == {"x": 1}
