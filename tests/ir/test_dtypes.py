"""The dtypes of plain values, and promotion."""

import ml_dtypes
import numpy as np
import pytest
from helpers import assert_same, run

import graphdsl as gd
from graphdsl.extend import NUMBER


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (1.5, gd.float32),
        ([1, 2.5], gd.float32),
        (1e30, gd.float32),
        (1, gd.int32),
        (2**40, gd.int64),
        ([2**63, 1], gd.uint64),
        (True, gd.bool),
        ("é", gd.string),
        ([b"a\0"], gd.string),
        (np.ones(2), gd.float64),
        ([np.ones(2)], gd.float64),
        (np.int8(1), gd.int8),
        (np.ones(1, ">i2"), gd.int16),
        (ml_dtypes.bfloat16(1), gd.bfloat16),
    ],
)
def test_a_value_by_itself(graph, value, dtype):
    assert gd.constant(value).dtype is dtype


@pytest.mark.parametrize(
    ("dtype", "other", "result"),
    [
        ("int8", 1, "int8"),
        ("int8", np.array([1, 2]), "int8"),
        ("int8", np.array([1, 2**40]), "int64"),
        ("uint64", 2**64 - 1, "uint64"),
        ("float16", 1, "float16"),
        ("float32", np.ones(2), "float32"),
        ("float32", [True, False], "float32"),
        ("float64", gd.dim("n"), "float64"),
    ],
)
def test_a_value_beside_a_tensor(graph, dtype, other, result):
    x = gd.placeholder(dtype, (2,))
    assert (x * other).dtype == (other * x).dtype == result


@pytest.mark.parametrize(
    ("left", "right", "result"),
    [
        ("int8", "int32", "int32"),
        ("uint8", "int8", "int16"),
        ("uint32", "int32", "int64"),
        ("float16", "float64", "float64"),
        ("float16", "bfloat16", "float32"),
    ],
)
def test_tensors_promote_by_a_visible_cast(graph, left, right, result):
    x, y = gd.placeholder(left, ()), gd.placeholder(right, ())
    assert (x + y).dtype == result and "Cast" in str(graph)
    with pytest.raises(gd.ValidationError, match="same dtype"):
        gd.ops.Add.create(graph.scope, x, y)


def test_kinds_do_not_mix(graph):
    count = gd.placeholder("int32", ())
    for mix in (lambda: count * gd.constant(1.0), lambda: count * 0.5, lambda: count / count):
        with pytest.raises(gd.ValidationError, match=r"gd\.astype\(\.\.\., gd\.float32\)"):
            mix()
    with pytest.raises(gd.ValidationError, match="same dtype"):
        count + gd.constant(1, "uint64")
    with pytest.raises(gd.ValidationError, match="300 does not fit in int8"):
        gd.constant(1, "int8") + 300


@pytest.mark.parametrize(
    ("value", "dtype"), [(1.5, "int32"), (-1, "uint8"), (2, "bool"), ("1", "int32"), (2**64, None)]
)
def test_a_constant_never_changes_silently(graph, value, dtype):
    with pytest.raises(gd.ValidationError, match="cannot be a constant"):
        gd.constant(value, dtype)


def test_comparing_with_an_integer_out_of_range(backend):
    assert_same(run(backend, lambda x: (x < 256) & (x > -1), np.uint8([0, 255])), [True, True])


def test_literals_that_are_equal_in_python_stay_apart(backend):
    results = run(backend, lambda x: [x * 0.0, x * -0.0, x * 0], 1.0)
    assert np.signbit(results).tolist() == [False, True, False]


def test_small_integers_are_summed_in_32_bits(backend):
    assert_same(run(backend, gd.sum, np.int8([100, 100])), 200, np.int32)
    assert_same(run(backend, gd.sum, np.uint8([200, 200])), 400, np.uint32)
    assert_same(run(backend, gd.sum, [True, True]), 2, np.int32)


def test_dtypes_mix_with_numpy():
    assert gd.float32 == np.float32 and np.dtype(gd.int8) == np.int8 and gd.int8 != gd.uint8


@pytest.mark.parametrize("dtype", NUMBER.members, ids=str)
def test_a_small_int_fits_every_number(graph, dtype):
    x = gd.placeholder(dtype, ())
    assert_same(gd.Session(graph, "numpy").run(x + 1 + gd.constant(1, dtype), {x: 1}), 3, dtype)
    assert "Cast" not in str(graph)


def test_a_size_that_overflows_its_dtype_is_an_error(backend):
    with pytest.raises(gd.InvalidArgumentError, match="70000 does not fit in float16"):
        run(backend, lambda x: x / x.size, np.ones(70_000, np.float16))


def test_an_ordering_of_sizes_is_a_bool_operand(backend):
    results = [run(backend, lambda x: gd.where(x.size > 2, 1, 0), np.ones(n)) for n in (2, 3)]
    assert results == [0, 1]


def test_numpy_values_are_not_narrowed_past_what_they_hold(graph):
    big = np.float64(1e9)
    assert gd.arange(big, big + 3).dtype is gd.linspace(big, 2e9, 3).dtype is gd.float64
    assert (gd.zeros(1) * np.float64(1e300)).dtype is gd.float64
    assert (gd.zeros(2) + np.array([0.1, -np.inf])).dtype is gd.float32


def test_a_python_float_reaches_float64_whole():
    with gd.Eager():
        results = [
            gd.astype(0.1, gd.float64),
            gd.sum([0.1], dtype=gd.float64),
            gd.asarray([gd.constant(1), 0.1], dtype=gd.float64)[1],
            gd.arange(0, gd.constant(1), 0.1, dtype=gd.float64)[1],
        ]
    assert list(map(float, results)) == [0.1] * 4
