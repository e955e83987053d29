"""When a session pads, and that a caller cannot tell."""

import itertools

import jax
import numpy as np
import pytest
from helpers import assert_same, floats

import graphdsl as gd
from graphdsl.runtime.buckets import default_range

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


def test_ranges_tile_the_sizes_and_waste_little():
    ranges = list(dict.fromkeys(map(default_range, range(5000))))
    assert list(itertools.chain(*ranges))[:5000] == list(range(5000))
    assert all(r[0] > 2 / 3 * r[-1] for r in ranges if r[-1] > 32)
    assert all(r[0] > 4 / 5 * r[-1] for r in ranges if r[-1] > 512)
    assert (
        len({(default_range(b), default_range(n)) for b in range(1, 17) for n in range(1, 129)})
        == 50
    )


def test_a_size_that_keeps_changing_shares_programs(graph, modules):
    x = floats("batch", "n")
    y, session = gd.nn.softmax(x)[:, ::-1], gd.Session(graph)
    arrays = [normal(3, n) for n in range(9, 33)]
    first = [session.run(y, {x: each}) for each in arrays]
    assert len(modules) == 4  # two exact ones, and those for up to 16 and up to 32
    assert "tensor<3x32xf32>" in modules[-1].text  # the batch has been steady
    for found, each in zip(first, arrays, strict=True):
        powers = np.exp(each.astype(np.float64))
        np.testing.assert_allclose(found, (powers / powers.sum(1)[:, None])[:, ::-1], rtol=1e-5)
    session._executor.programs.entry.cache_clear()
    for found, each in zip(first[::-1], arrays[::-1], strict=True):
        assert_same(session.run(y, {x: each}), found)
    assert len(modules) == 6


def test_false_never_pads_and_a_list_does_from_the_start(graph, modules):
    x = floats("n")
    y = gd.mean(x)
    for buckets, count in [(False, 5), ({"n": [8, 4]}, 3)]:
        session, modules[:] = gd.Session(graph, buckets=buckets), []
        assert [session.run(y, {x: np.arange(n)}) for n in (1, 3, 5, 7, 9)] == [0, 1, 2, 3, 4]
        assert len(modules) == count


def test_a_program_that_writes_is_padded_only_when_asked(graph, modules):
    x, w = floats("n", 2), gd.variable(np.zeros(2, np.float32))
    step = gd.optimizers.SGD(0.5).minimize(gd.mean((x - w) ** 2))
    for buckets, count in [(None, 4), ({"n": [8]}, 1)]:
        session, wanted, modules[:] = gd.Session(graph, buckets=buckets), np.zeros(2), []
        for rows in map(normal, range(5, 9), [2] * 4):
            session.run(step, {x: rows})
            wanted += 0.5 * (rows - wanted).mean(0)
        assert sum("%arg1" in module.text for module in modules) == count
        np.testing.assert_allclose(session.run(w), wanted, rtol=1e-5)


def test_sizes_that_data_decides_stop_recompiling(graph, modules):
    x = floats(40)
    kept = x[x > 0]
    results, session = [gd.cumulative_sum(kept), gd.unique_values(kept) * 2], gd.Session(graph)
    for count in range(17, 33):
        values = np.float32(np.arange(40) - 39 + count)
        sums, doubled = session.run(results, {x: values})
        assert_same(sums, np.cumsum(np.arange(1, count + 1)))
        assert_same(doubled, 2 * np.arange(1, count + 1))
    assert len(modules) <= 7


def test_a_sum_of_names_is_padded_as_one_size(graph, modules):
    x = floats(gd.dim("a") + gd.dim("b"))
    y, session = gd.concat([x, x]), gd.Session(graph)
    for values in map(normal, range(9, 17)):
        assert_same(session.run(y, {x: values}), np.tile(values, 2))
    assert len(modules) == 3


def test_errors_are_those_of_an_exact_run(graph):
    x, at = floats("n", name="x"), gd.placeholder(gd.int32, ["k"])
    y = gd.take(x, at, axis=0) + x[4]
    padded = gd.Session(graph, buckets={"n": [8], "k": [8]})
    for feeds in ({x: normal(6), at: [0, 7]}, {x: normal(3), at: [0]}):
        errors = []
        for session in (padded, gd.Session(graph, buckets=False)):
            with pytest.raises(gd.InvalidArgumentError) as caught:
                session.run(y, feeds)
            errors.append(str(caught.value))
        assert errors[0] == errors[1]
    assert_same(padded.run(y, {x: np.arange(5), at: [-1]}), [8])


def test_random_draws_are_those_of_an_exact_run(graph):
    x = floats("n", "m")
    y = [gd.random.uniform(x.shape), gd.nn.dropout(x, 0.5)]
    padded, exact = (gd.Session(graph, seed=1, buckets=b) for b in ({"n": [4], "m": [8]}, False))
    for shape in [(3, 5), (2, 7)]:
        for pair in zip(*(s.run(y, {x: np.ones(shape)}) for s in (padded, exact)), strict=True):
            assert_same(*pair)


def test_gradients_through_convolutions_and_a_scan(graph, modules):
    x, kernel = floats("batch", "n", 2), gd.constant(normal(4, 2, 2))
    wide = gd.nn.conv_transpose(gd.tanh(gd.nn.conv(x, kernel, 1, "SAME")), kernel, 2, [(1, 1)])
    last, _ = gd.scan(lambda h, row: (gd.tanh(h + row), ()), x[:, 0], gd.moveaxis(wide, 1, 0))
    results = [wide, *gd.gradients(gd.sum(last), [x])]
    padded, reference = (
        gd.Session(graph, buckets={"batch": [4], "n": [8]}),
        gd.Session(graph, "numpy"),
    )
    for values in (normal(3, 5, 2), normal(1, 8, 2), normal(4, 1, 2)):
        for pair in zip(*(s.run(results, {x: values}) for s in (padded, reference)), strict=True):
            np.testing.assert_allclose(*pair, atol=1e-4, strict=True)
    assert len(modules) == 1


def test_a_compiled_function_takes_and_gives_device_arrays(graph):
    x = floats("n")
    function = gd.Session(graph, buckets={"n": [8]}).compile([x], [x[1:] * 2])
    (y,) = function(*function(np.float32([1, 2, 3])))
    assert isinstance(y, jax.Array) and y.tolist() == [12]


def test_the_warning_names_the_op_in_the_way(graph, monkeypatch):
    monkeypatch.setattr("graphdsl.runtime.recompiles._MANY", 4)
    x, kernel = floats(1, 12, 1), floats("width", 1, 1, name="kernel")
    y, session = gd.nn.conv(x, kernel), gd.Session(graph)
    with pytest.warns(UserWarning, match="width .* varies from 5 to 8.* at Conv, only the batch"):
        sums = [
            session.run(y, {x: np.ones((1, 12, 1)), kernel: np.ones((n, 1, 1))})
            for n in range(5, 9)
        ]
    assert [each.max() for each in sums] == [5, 6, 7, 8]


@pytest.mark.parametrize(
    ("buckets", "message"),
    [
        (True, "None, False, or a dict"),
        ({"seq": []}, "lists of integers above 0"),
        ({"seq": [0.5]}, "lists of integers above 0"),
        ({"sek": [4]}, "(?s)no size of that name.*did you mean 'seq'"),
    ],
)
def test_bad_buckets(graph, buckets, message):
    floats("seq")
    with pytest.raises(gd.InvalidArgumentError, match=message):
        gd.Session(graph, buckets=buckets)


def test_a_program_that_writes_names_its_sizes_in_an_error(graph):
    x, kept = floats("n"), gd.variable(1.0)
    step = kept.assign(gd.take(x, 9, axis=0))
    session = gd.Session(graph, buckets={"n": [16]})
    with pytest.raises(gd.InvalidArgumentError, match=r"9 is out of range for an axis of size n\b"):
        session.run(step, {x: np.zeros(5)})
    assert session.run(kept) == 1


def test_a_size_that_is_not_listed_still_warns(graph, monkeypatch):
    monkeypatch.setattr("graphdsl.runtime.recompiles._MANY", 3)
    x = floats("batch", "n")
    step, session = gd.variable(0.0).assign(gd.sum(x)), gd.Session(graph, buckets={"n": [2, 4, 8]})
    assert [session.run(step, {x: np.ones((1, n))}) for n in (2, 3, 5)] == [2, 3, 5]
    with pytest.warns(UserWarning, match="batch .* varies from 1 to 3.* Assign writes"):
        assert [session.run(step, {x: np.ones((n, 3))}) for n in (2, 3)] == [6, 9]
