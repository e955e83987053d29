import contextlib
import copy
import gc
import inspect
import weakref

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, floats, next_line

import graphdsl as gd
from graphdsl import ops


def test_create_and_functions_run_at_once():
    env = gd.Eager()
    x = ops.Const.create(env.scope, [3.0, 1.0, 3.0])
    best = ops.TopK.create(env.scope.with_name("best"), x, 1)
    y = gd.unique_values(x) * 2
    assert_same(y.as_tensor(), [2, 6], np.float32)
    assert (y.shape, y.op.env, best.indices.name, best.x is x.output) == ((2,), env, "best:1", True)
    assert best.op.outputs[0] is best.values and x.as_tensor().tolist() == [3, 1, 3]


def test_python_and_numpy_can_read_a_value_but_not_change_it():
    with gd.Eager():
        x = gd.arange(4)
        assert (bool(x[1] > 0), int(x[2]), float(x[3]), "abc"[x[1]]) == (True, 2, 3.0, "b")
        assert_same(np.asarray(x[: x[2]]), [0, 1])
        assert (gd.zeros(x[2:]).shape, gd.sum(x, axis=x[0]).shape, f"{x[3]:.1f}") == (
            (2, 3),
            (),
            "3.0",
        )
        assert_same(np.from_dlpack(x), [0, 1, 2, 3])
        assert repr(x) == "<Arange 'Arange:0' int32[4] = [0 1 2 3]>"
        with pytest.raises(gd.GraphError, match="cannot be converted"):
            bool(x)
        with pytest.raises(ValueError, match="read-only"):
            x.as_tensor()[0] = 1


def test_errors_are_raised_from_the_line():
    with gd.Eager():
        x = gd.ones((2, 3)) * 2
        with pytest.raises(gd.ValidationError, match="inner sizes"):
            x @ x
        line = next_line() + 1
        with pytest.raises(gd.InvalidArgumentError, match=f":{line}: Take: index 7"):
            gd.take(x, 7)
        for unfed in (lambda: floats(2), lambda: gd.zeros("n")):
            with pytest.raises(gd.UnimplementedError, match="eager mode"):
                unfed()


def test_eager_and_graph_values_do_not_mix():
    with gd.Eager():
        eager = gd.constant(1.0)
    with gd.Graph() as graph:
        symbolic = floats()
    for mix in (lambda: eager + symbolic, lambda: symbolic + eager):
        with pytest.raises(gd.ValidationError, match="another graph"):
            mix()
    with pytest.raises(gd.InvalidArgumentError, match="another graph"):
        gd.Session(graph).run(eager)
    assert gd.Session(graph).run(symbolic + 1, {symbolic: eager}) == 2


def test_a_value_is_freed_with_its_last_user():
    gc.disable()
    try:
        with gd.Eager():
            x = gd.ones(10) + 1
            first = weakref.ref(x.as_tensor())
            x = x + 1
        assert first() is None and x.op.inputs[0].name == "Add:0"
    finally:
        gc.enable()


MASK = np.array([[True, False, True], [False, False, True]])
KEYS = [
    1, -1, (), ..., None, True, False, (0, 1, 2), (..., None, slice(None, None, -2)), slice(5, 9),
    [1, 0], [], range(2), ([0, 0, 1], ..., [3, 0, 0]), (np.array([[1], [0]]), np.uint8([2, 0])),
    (1, slice(np.array(1), None), np.array(-1)), MASK, (MASK, 1), (0, MASK[0], slice(2)),
    np.zeros(0, bool), np.zeros((2, 0), bool), (slice(None), np.zeros((0, 4), bool)),
]  # fmt: skip


def as_tensors(key):
    if isinstance(key, tuple):
        return tuple(map(as_tensors, key))
    if isinstance(key, slice):
        return slice(as_tensors(key.start), key.stop, key.step)
    return gd.asarray(key) if isinstance(key, np.ndarray) else key


@pytest.mark.parametrize("key", KEYS, ids=range(len(KEYS)))
def test_reading_and_assigning_by_every_kind_of_key(key):
    original = np.arange(24.0).reshape(2, 3, 4)
    for value in (-7, -original[key], np.ones((1, *original[key].shape[-1:]), np.float32)[0]):
        expected = original.copy()
        expected[key] = value
        with gd.Eager():
            for index, given in [(key, value), (as_tensors(key), as_tensors(value))]:
                x = gd.asarray(original)
                assert_same(x[index].as_tensor(), original[key])
                x[index] = given
                assert_same(x.as_tensor(), expected, np.float64)


def test_assignment_changes_no_other_tensor_or_array():
    mine = np.zeros((2, 2), np.float32)
    with gd.Eager():
        x = gd.asarray(mine)
        others = [x[...], x.mT, gd.asarray(x, copy=True), x.astype(x.dtype), copy.copy(x)]
        arrays = [mine, x.as_tensor(), np.asarray(x), np.from_dlpack(x, copy=False)]
    reader, source = x + 1, x.op
    x[0] += 2
    assert_same(x.as_tensor(), [[2, 2], [0, 0]])
    assert not any(np.asarray(each).any() for each in [*others, *arrays, *source.outputs])
    assert x.op.outputs[0] is x and reader.op.inputs[0].name == source.outputs[0].name
    for other in others:
        other[...] = 5
    assert_same(x.as_tensor(), [[2, 2], [0, 0]])


def test_only_asarray_gives_back_its_operand():
    """Or else an assignment to the result would change the operand."""
    functions = [f for f in vars(gd).values() if inspect.isfunction(f)]
    found = set()
    with gd.Eager():
        x = gd.ones((1, 1))
        for function in (f for f in functions if f.__module__.startswith("graphdsl.array.")):
            for args in [[x], [[x]], [x, 0], [x, x.shape], [x, x.dtype], [x, ()], [x, 0, 0]]:
                with contextlib.suppress(gd.GraphError, TypeError):
                    made = function(*args)
                    if any(y is x for y in (made if isinstance(made, list | tuple) else [made])):
                        found.add(function)
    assert found == {gd.asarray}


def test_strings_can_be_assigned():
    with gd.Eager():
        x = gd.asarray(["a", "b", "c"])
    x[0], x[1:] = "d", ["e"]
    assert x.as_tensor().tolist() == [b"d", b"e", b"e"]


@pytest.mark.parametrize(
    ("key", "value", "kind", "reason"),
    [
        (3, 0, IndexError, "index 3 is out of range"),
        ([0, 3], 0, IndexError, "index 3 is out of range"),
        ([True], 0, IndexError, "a mask of shape"),
        (0.5, 0, IndexError, "a position is an integer"),
        (0, 0.5, TypeError, "cannot hold a value of float32"),
        (0, 2**40, OverflowError, "does not fit in int32"),
        (..., [1, 2], ValueError, "does not broadcast"),
    ],
)
def test_a_bad_assignment_changes_nothing(key, value, kind, reason):
    with gd.Eager():
        x = gd.arange(3)
    line = next_line() + 1
    with pytest.raises(kind, match=f":{line}: .*{reason}") as caught:
        x[key] = value
    assert isinstance(caught.value, gd.GraphError) and x.as_tensor().tolist() == [0, 1, 2]


def test_what_dlpack_gives_may_be_written_to():
    with gd.Eager():
        x = gd.broadcast_to(gd.asarray([1j, 2]), (2, 2))[:, ::-1]
        assert complex(x[0, 1]) == 1j and complex(gd.constant(2, gd.bfloat16)) == 2
        assert x.__dlpack_device__() == np.ones(1).__dlpack_device__()
        x.__dlpack__()  # as a library asks that knows no read-only arrays
        np.from_dlpack(x)[0] = 0
        assert_same(np.from_dlpack(x), [[2, 1j]] * 2, np.complex64)
        for unfit in (gd.constant("a"), gd.constant(1, gd.bfloat16)):
            with pytest.raises(BufferError, match="cannot be exported by DLPack"):
                np.from_dlpack(unfit)


def test_an_array_that_numpy_cannot_take_by_dlpack_is_refused_in_our_words():
    with gd.Eager(), pytest.raises(gd.ValidationError, match="from_dlpack: NumPy cannot take"):
        gd.from_dlpack(jnp.ones(2, jnp.bfloat16))
