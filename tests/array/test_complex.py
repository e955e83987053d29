"""Complex numbers from end to end. `check_op` and the standard's own test cover single ops."""

import cmath
from pathlib import Path

import array_api_strict as strict
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from helpers import assert_same, run

import graphdsl as gd
from graphdsl.extend import FLOAT, INEXACT, Input, Op, expect, result
from graphdsl.testing import check_op

SAMPLES = Path(__file__).parents[1] / "samples"
inf, nan = np.inf, np.nan


def drawn(*shape, dtype=np.complex64, seed=0):
    parts = np.random.default_rng(seed).normal(size=(2, *shape))
    return np.asarray(parts[0] + 1j * parts[1], dtype)


def assert_close(actual, expected, tolerance=1e-5):
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance, strict=True)


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64", "complex128"])
@pytest.mark.parametrize("scalar", [2, 0.1, 0.1 - 0.3j])
def test_a_python_scalar_promotes_as_the_standard_says(dtype, scalar):
    x = np.array([1.5, -3], dtype)
    expected = [np.from_dlpack(y) for y in (strict.asarray(x) * scalar, scalar - strict.asarray(x))]
    for found, wanted in zip(
        run("numpy", lambda x: [x * scalar, scalar - x], x), expected, strict=True
    ):
        assert_same(found, wanted, wanted.dtype)
    assert gd.result_type(dtype, scalar) == expected[0].dtype


def test_dtypes_of_plain_values_and_of_parts(graph):
    half, wide = gd.placeholder(gd.bfloat16, ["n"]), gd.placeholder(gd.complex128, ["n"])
    narrow = [gd.constant(1j), gd.asarray([1, 2.0, 3j]), gd.full(2, 1j), gd.linspace(0, 1j, 3)]
    narrow += [half * 1j, gd.complex(half, 1), gd.add(1, 1j), gd.zeros(2, dtype=complex)]
    narrow += [gd.complex(1, 2), gd.full(2, half.shape[0], dtype=gd.complex64)]
    assert {x.dtype for x in narrow} == {gd.complex64}
    assert {x.dtype for x in (wide / wide.shape[0], wide * half, gd.constant(np.array(1j)))} == {
        gd.complex128
    }
    assert {f(wide).dtype for f in (gd.real, gd.imag, gd.abs)} == {gd.float64}
    assert gd.__array_namespace_info__().default_dtypes()["complex floating"] is gd.complex64


@pytest.mark.parametrize(
    "rounded",
    [
        lambda: gd.exp(1j),
        lambda: gd.sqrt(2.0),
        lambda: gd.sqrt(2.0) * 1j,
        lambda: abs(gd.add(1, 1j)),
    ],
)
def test_a_default_precision_does_not_pass_for_128_bits(graph, rounded):
    z = gd.placeholder(gd.complex128, ())
    assert (z * gd.multiply(0.5, 1j)).dtype is gd.complex128
    with pytest.raises(gd.ValidationError, match="comes from Python numbers alone"):
        z * rounded()


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda z: z < z, "Less"),
        (lambda z: z // z, "FloorDivide"),
        (lambda z: z % z, "Remainder"),
        (lambda z: gd.maximum(z, 0), "Maximum"),
        (lambda z: gd.clip(z, 0, 1), "Clip"),
        (lambda z: gd.top_k(z, 1), "TopK"),
        (gd.floor, "Floor"),
        (gd.max, "Max"),
        (gd.argmin, "Argmin"),
        (gd.sort, "Sort"),
        (gd.var, "Var"),
        (gd.nn.relu, "Relu"),
    ],
)
def test_an_op_that_needs_an_order_refuses(graph, function, name):
    with pytest.raises(
        gd.ValidationError, match=rf"{name}: \w+ must be a (real|float).*, not complex64"
    ):
        function(gd.placeholder(gd.complex64, [3]))


def test_no_imaginary_part_is_dropped_silently(graph):
    z, x = gd.placeholder(gd.complex64, ()), gd.placeholder(gd.float32, ())
    with pytest.raises(gd.ValidationError, match=r"(?s)drop the imaginary part.*gd\.real"):
        z.astype(gd.float32)
    with pytest.raises(gd.ValidationError, match="y must be real"):
        gd.gradients(z * z, [z])
    with pytest.raises(gd.ValidationError, match="int32 and complex64"):
        gd.constant(2) * 1j
    for make in (gd.constant, lambda *given: gd.asarray(given[0], dtype=given[1])):
        with pytest.raises(gd.ValidationError, match="does not convert to float32"):
            make(1j, gd.float32)
    with pytest.raises(gd.InvalidArgumentError, match="does not convert to float32"):
        gd.Session(graph, "numpy").run(x + 1, {x: 1j})


def test_exact_results(backend):
    def function(z):
        return [z**2, z**-3, z.astype(gd.bool), gd.mean(gd.complex([nan, 1], [2.0, 4]))]

    squares, cubes, truths, mean = run(backend, function, np.complex64([1j, 1 + 1j, 2]))
    assert_same(squares, [-1, 2j, 4], np.complex64)
    assert_same(cubes, [1j, -0.25 - 0.25j, 0.125], np.complex64)
    assert truths.all() and np.isnan(mean.real) and mean.imag == 3


def test_the_gradient_is_by_the_real_part_plus_i_by_the_imaginary_part(backend):
    def function(z, w):
        losses = [3 * gd.real(z) + 5 * gd.imag(z), abs(z) ** 2, gd.real(gd.vecdot(z, w))]
        return [gd.gradients(y, [z])[0] for y in losses] + gd.jvp(z * w, [z], [w])

    z, w = drawn(3), drawn(3, seed=1)
    for found, expected in zip(
        run(backend, function, z, w), [z * 0 + 3 + 5j, 2 * z, w, w * w], strict=True
    ):
        assert_close(found, expected)


@pytest.mark.parametrize("side", [0.0, -0.0])
@pytest.mark.parametrize(
    ("name", "along", "direction"),
    [("sqrt", -2, 1), ("asin", 2, 1), ("acos", -2, 1), ("acosh", -2, 1), ("asinh", 2, 1j)],
)
def test_a_slope_on_a_branch_cut_is_that_of_its_side(name, along, direction, side):
    def at(t):
        return complex(t, side) if direction == 1 else complex(side, t)

    def tangent(z):
        return gd.jvp(getattr(gd, name)(z), [z], [direction])[0]

    ahead, back = (getattr(cmath, name)(at(along + step)) for step in (1e-6, -1e-6))
    assert_close(run("numpy", tangent, np.array(at(along))), np.array((ahead - back) / 2e-6))


def test_a_complex_variable_descends_and_is_restored(graph, tmp_path, backend):
    a, wanted = drawn(8, 2, dtype=np.complex128), np.array([1 - 2j, 0.5j])
    w = gd.variable(np.zeros(2, np.complex128), name="w")
    step = gd.optimizers.SGD(0.25).minimize(gd.mean(abs(a @ w - a @ wanted) ** 2))
    with gd.Session(graph, backend) as first, gd.Session(graph, backend) as second:
        for _ in range(60):
            first.run(step)
        assert_close(first.run(w), wanted)
        first.save(tmp_path / "state.safetensors")
        second.restore(tmp_path / "state.safetensors")
        assert_same(second.run(w), first.run(w), np.complex128)


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_loops_branches_and_python_carry_them(dtype, backend):
    def function(z):
        def turn(i, z):
            turned = gd.py_func(np.conj, [z], z.dtype, z.shape)
            return i + 1, gd.cond(i == 0, lambda: turned * 1j, lambda: turned + 1)

        return gd.while_loop(lambda i, z: i < 2, turn, [0, z])[1]

    z = drawn(2, 3, dtype=dtype)
    assert_same(run(backend, function, z), np.conj(np.conj(z) * 1j) + 1, dtype)


def test_a_dataset_holds_them(graph):
    z = drawn(4, 2)
    batches = gd.data.from_tensor_slices(z).map(gd.conj).batch(2).make_iterator()
    item, session = batches.get_next(), gd.Session(graph, "numpy")
    session.run(batches.initializer)
    assert_same(np.concatenate([session.run(item), session.run(item)]), z.conj(), np.complex64)


ODD = np.array([complex(-0.0, -0.0), complex(inf, nan), complex(0.1, -inf), 1e-30 + 2.5j])


@pytest.mark.parametrize("suffix", [".gdsl", ".safetensors"])
def test_every_bit_comes_back_from_a_file(graph, tmp_path, suffix):
    payload = np.uint32([0x7FC00001, 0]).view(np.complex64)
    arrays = [ODD, ODD.astype(np.complex64), payload, np.array(1j), np.full(20, 1 - 1j)]
    arrays += [drawn(20, 30).T, drawn(3, 4, dtype=np.complex128), drawn(0, 2)]
    names = [gd.constant(each).op.name for each in arrays]
    gd.save(graph, tmp_path / f"graph{suffix}")
    loaded = gd.load(tmp_path / f"graph{suffix}")
    for name, array in zip(names, arrays, strict=True):
        found = loaded.operation(name).attrs["value"]
        assert (found.dtype, found.shape) == (array.dtype, array.shape)
        assert found.tobytes() == array.tobytes()


@pytest.mark.parametrize("name", ["v2-complex.gdsl", "v2-complex.safetensors"])
def test_the_frozen_samples_open(name):
    z = drawn(10)
    y, odd = gd.Session(gd.load(SAMPLES / name), "numpy").run(["y", "odd"], {"z": z})
    assert_close(y, np.real(np.conj(z) * np.complex64(np.arange(10) * (1 - 0.5j)) + 2j))
    assert odd.tobytes() == ODD.tobytes()


def test_the_frozen_checkpoint_opens(graph):
    narrow, wide = (
        gd.variable(np.zeros(2, "c8"), "narrow"),
        gd.variable(np.zeros((), "c16"), "wide"),
    )
    session = gd.Session(graph, "numpy")
    session.restore(SAMPLES / "v2-complex-checkpoint.safetensors")
    assert_same(session.run(narrow), [1 - 2j, 0.5j], np.complex64)
    assert_same(session.run(wide), 0.1 + 0.2j, np.complex128)


def test_a_number_written_by_hand_may_be_complex():
    graph = gd.loads("graphdsl 1\nx: complex64[] = Placeholder()\ny = Multiply(x, 1-2j)\nend graph")
    assert gd.Session(graph, "numpy").run("y", {"x": 1j}) == 2 + 1j


def test_an_op_may_be_named_like_a_complex_number(graph):
    gd.negative(gd.constant(3, name="1-2j"))
    assert gd.Session(gd.loads(gd.dumps(graph)), "numpy").run("Negative") == -3


@pytest.mark.parametrize(
    ("listed", "reason"),
    [("[1", "list of complex tensors is damaged"), ('["w"]', "pairs of floats")],
)
def test_a_damaged_list_of_complex_tensors_is_refused(graph, tmp_path, listed, reason):
    gd.constant(np.arange(9.0), name="w")
    gd.save(graph, path := tmp_path / "graph.safetensors")
    metadata = {"format": "graphdsl", "version": "1", "graphdsl.complex": listed}
    safetensors.numpy.save_file(safetensors.numpy.load_file(path), path, metadata)
    with pytest.raises(gd.LoadError, match=reason):
        gd.load(path)


def test_to_jax_follows_jaxs_convention(graph):
    def function(xp, z, x):
        return xp.conj(z) * z * z * x

    z, x = gd.placeholder(gd.complex64, [3]), gd.placeholder(gd.float32, [3])
    ours = gd.to_jax([z, x], [function(gd, z, x)])
    given, cotangent = (drawn(3), drawn(3, seed=1).real), drawn(3, seed=2)
    found, expected = (
        jax.jit(lambda *xs, f=f: jax.vjp(f, *xs)[1](cotangent))(*given)
        for f in (lambda *xs: ours(*xs)[0], lambda *xs: function(jnp, *xs))
    )
    for a, b in zip(found, expected, strict=True):
        assert_close(a, b)


def test_simplify_keeps_what_is_no_identity_for_them(graph):
    z = gd.placeholder(gd.complex64, [3], name="z")
    ys = [z * 1, z + 0, z - complex(0, -0.0), z.astype(gd.complex128).astype(gd.complex64)]
    names = [gd.identity(y).op.name for y in ys]
    feeds = {"z": [complex(inf, 1), complex(-0.0, -0.0), 1j]}
    before, after = (
        gd.Session(g, "numpy").run(names, feeds) for g in (graph, gd.simplify(graph, names))
    )
    assert repr(after) == repr(before)


def test_the_first_non_finite_may_be_an_imaginary_part(graph, backend):
    z = gd.placeholder(gd.complex64, [1])
    doubled = z + z
    session = gd.Session(graph, backend)
    assert gd.debug.first_non_finite(session, abs(doubled), {z: [3e38j]}) is doubled.op


def test_the_kit_finds_a_missing_conjugate():
    class Unconjugated(Op):
        x: Input
        y: gd.Output = result()

        def infer(self):
            return expect(self.x, self.FAMILY)

        def reference(self, x):
            return x * x

        def vjp(self, scope, dy):
            return 2 * self.x * dy

        @classmethod
        def sample(cls, g):
            return cls(g.tensor(cls.FAMILY, [2], within=(1, 2)))

    Unconjugated.FAMILY = FLOAT
    check_op(Unconjugated, 2)
    Unconjugated.FAMILY = INEXACT
    with pytest.raises(AssertionError, match="wrong gradient"):
        check_op(Unconjugated, 6)
