"""`replace` with a value of another dtype, and with many replacements."""

import cProfile
import re

import numpy as np
import pytest
from helpers import assert_same, floats, next_line

import graphdsl as gd

INTEGERS = np.int32([1, 2])


def assigned(x):
    gd.variable(np.zeros(2, np.float32)).assign(x)


READERS = {
    "Add": lambda x: x + floats(2),
    "Tanh": lambda x: gd.tanh(gd.identity(x)[::-1]),
    "Assign": assigned,
    r"\S+/Exp": lambda x: gd.cond(True, lambda: gd.exp(x), lambda: x),
    r"\S+/Sin": lambda x: gd.function(lambda a: gd.cond(True, lambda: gd.sin(a), lambda: a))(x),
    r"\S+/Multiply": lambda x: gd.scan(lambda c, row: (c * row, ()), gd.constant(1.0), x),
    "(?i:cond)": lambda x: gd.cond(True, lambda: x, lambda: gd.zeros((2,))),
    "(?i:while)": lambda x: gd.while_loop(
        lambda a: gd.constant(False), lambda a: gd.ones((2,)), [x]
    ),
}


@pytest.mark.parametrize("defers", [False, True])
@pytest.mark.parametrize("reader", READERS)
def test_the_error_names_the_tensor_both_dtypes_and_a_reader(reader, defers):
    with gd.Graph(defer_errors=defers) as graph:
        x, other = floats(2, name="x"), gd.constant(INTEGERS)
        READERS[reader](x)
    wanted = f"^x: it is float32, but its replacement is int32, which {reader} does not take$"
    with pytest.raises(gd.ValidationError) as caught:
        line = next_line()
        gd.replace(graph, {x: other})
    (found,) = caught.value.diagnostics
    assert found.line == line and re.match(wanted, found.headline), found


@pytest.mark.parametrize(
    ("dtype", "value", "becomes"),
    [
        (gd.int32, [1.5, 2], "float32"),
        (gd.int32, np.int64([2**40, 0]), "int64"),
        (gd.float32, np.float64([1e300, 0]), "float64"),
        (gd.float32, ["a", "b"], "string"),
    ],
)
def test_an_array_that_does_not_convert_is_refused_in_a_loaded_graph(
    graph, dtype, value, becomes, tmp_path
):
    gd.placeholder(dtype, [2], name="x") + gd.placeholder(dtype, [2])
    gd.save(graph, tmp_path / "graph.gdsl")
    with pytest.raises(gd.ValidationError, match=f"x: it is {dtype}, .* is {becomes}, which Add"):
        gd.replace(gd.load(tmp_path / "graph.gdsl"), {"x": value})


def test_a_variable_of_another_dtype_must_take_the_assigns(graph):
    v, w = gd.variable(1.0, name="v"), gd.variable(1)
    v.assign(floats())
    with pytest.raises(gd.ValidationError, match=r"v: it is float32, .* is int32, which Assign"):
        gd.replace(graph, {v: w})


def test_a_dtype_is_followed_from_an_initial_value_to_the_assigns(graph):
    start = gd.constant(1.0, name="start")
    gd.variable(start).assign(floats())
    with pytest.raises(gd.ValidationError, match=r"start: it is float32, .* int32, which Assign"):
        gd.replace(graph, {start: gd.constant(1)})


def test_the_elements_of_a_dataset_keep_their_dtypes(graph):
    x, k, count = gd.constant([1.0, 2.0], name="x"), gd.constant(1.0, name="k"), gd.constant(1)
    data = gd.data.from_tensor_slices(x).map(lambda row: (gd.exp(row), k)).take(count)
    data.make_iterator().get_next()
    for old, reader in (x, "TensorSliceDataset"), (k, "MapDataset"):
        with pytest.raises(gd.ValidationError, match=f"{old.op.name}: .* int32, which {reader}"):
            gd.replace(graph, {old: gd.astype(old, gd.int32)})
    edited = gd.replace(graph, {count: gd.constant(np.int64(2))})
    assert edited.output(count.name).dtype is gd.int64


def test_a_size_stays_an_integer(graph):
    k = gd.placeholder(gd.int32, (), name="k")
    gd.zeros([k])
    with pytest.raises(gd.ValidationError, match=r"k: it is int32, .* is float32, which"):
        gd.replace(graph, {k: 2.5})


def test_the_replacement_at_fault_is_the_one_named(graph):
    x, i = floats(3, name="x"), gd.placeholder(gd.int32, [1], name="i")
    gd.take(x, i)
    with pytest.raises(gd.ValidationError, match=r"i: it is int32, .* is float32, which Take"):
        gd.replace(graph, {x: gd.constant([1, 2, 3]), i: [0.5]})


def test_a_dtype_that_every_reader_takes_flows_on(graph):
    x, unread = floats(2), floats(name="unread")
    y = gd.cond(True, lambda: x * x, lambda: -x)
    edited = gd.replace(graph, {x: gd.constant(INTEGERS), unread: gd.constant(7)})
    found = gd.Session(edited, "numpy").run([y.name, "unread"])
    assert_same(found[0], INTEGERS * INTEGERS, np.int32)
    assert_same(found[1], 7, np.int32)


def test_an_array_is_converted_if_it_can_be(graph):
    x = floats(2)
    y = x + gd.ones((2,))
    edited = gd.replace(graph, {x: np.float64([0.1, 2])})
    assert_same(gd.Session(edited, "numpy").run(y.name), np.float32([0.1, 2]) + 1, np.float32)


def test_other_faults_are_still_deferred():
    with gd.Graph(defer_errors=True) as graph:
        x, longer = floats(2), gd.constant([1, 2, 3])
        gd.reshape(x, (2, 1)), x + floats(5)
    with pytest.raises(gd.ValidationError, match="Reshape"):
        gd.validate(edited := gd.replace(graph, {x: longer}))
    assert edited.defer_errors


def calls_to_replace(count):
    """Each replacement is computed from all the tensors that are replaced."""
    with gd.Graph() as graph:
        xs = [floats(name=f"x{i}") for i in range(count)]
        total = sum(xs[1:], xs[0])
        news = {x: total - x for x in xs}
        y = gd.stack(xs)
    with cProfile.Profile() as profile:
        edited = gd.replace(graph, news)
    values = np.arange(count, dtype=np.float32)
    found = gd.Session(edited, "numpy").run(y.name, {f"x{i}": v for i, v in enumerate(values)})
    assert_same(found, values.sum() - values)
    return sum(entry.callcount for entry in profile.getstats())


def test_replacements_that_share_an_ancestry_take_linear_work():
    calls_to_replace(2)  # for the imports
    assert calls_to_replace(100) < 4.4 * calls_to_replace(25)
