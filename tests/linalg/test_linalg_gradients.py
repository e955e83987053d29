"""Gradients at the matrices that samples avoid: singular ones, and ones with repeated values."""

import itertools

import numpy as np
import pytest
from helpers import FACTORING, run
from hypothesis import given, settings

import graphdsl as gd
from graphdsl import linalg
from graphdsl.testing import Case, check_gradients, op_cases

BACKENDS = pytest.mark.parametrize(
    "backend", ["numpy", pytest.param("jax", marks=pytest.mark.slow)]
)
SINGULAR = [
    [[1, 2, 3], [4, 5, 6], [7, 8, 9]],
    [[1, 2, 3], [2, 4, 6], [3, 6, 9]],
    [[0, 1, 0], [0, 0, 1], [0, 0, 0]],
    np.zeros((3, 3)),
]


def holds(function, value, order=1):
    """Asserts that the gradient agrees with finite differences, and says if any were taken."""
    with gd.Graph() as graph:
        x = gd.placeholder(value.dtype, [f"n{axis}" for axis in range(value.ndim)])
        return check_gradients(Case(graph, {x: value}, list(function(x)), {}, None), order)


def slope(function):
    return lambda x: gd.gradients(gd.sum(function(x)), [x])[0]


def cofactors(a):
    found = np.empty_like(a)
    for i, j in itertools.product(range(len(a)), repeat=2):
        found[i, j] = (-1) ** (i + j) * np.linalg.det(np.delete(np.delete(a, i, 0), j, 1))
    return found


@BACKENDS
def test_the_gradient_of_det_is_the_cofactors_at_any_rank(backend):
    a = np.array([*SINGULAR, np.eye(3)], np.float64)
    found = run(backend, slope(linalg.det), a)
    np.testing.assert_allclose(found, list(map(cofactors, a)), atol=1e-12)


def test_the_gradient_of_det_is_exact_where_scales_differ():
    a = np.float32([[2e6, 1e6, 3e6], [1, 3, 1], [0.002, 0.001, 0.005]])
    np.testing.assert_allclose(
        run("numpy", slope(linalg.det), a), cofactors(a.astype("f8")), 1e-4, 1e-3
    )


@pytest.mark.parametrize("factor", [1.0, 1 - 2j])
def test_det_has_two_derivatives_at_any_rank(factor):
    for order in (1, 2):
        assert holds(lambda x: [linalg.det(x)], np.array([*SINGULAR, np.eye(3)]) * factor, order)


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize("shape", [(5, 3), (2, 4), (3, 3)])
@pytest.mark.parametrize("order", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_tall_wide_and_square_factors(dtype, shape, order):
    real, imag = np.random.default_rng(0).normal(size=(2, 2, *shape))
    a = real + 1j * imag if dtype == "complex128" else real
    assert holds(lambda x: [*linalg.qr(x, mode="complete"), *linalg.svd(x)], a, order)
    assert holds(lambda x: [linalg.pinv(x), linalg.pinv(x, rtol=0.7)], a, order)


def test_what_does_not_depend_on_a_choice_of_vectors_has_a_gradient_at_ties():
    tall = np.eye(4, 2)
    assert holds(lambda x: [linalg.pinv(x), linalg.matrix_norm(x, ord="nuc")], tall)
    assert holds(lambda x: [gd.sum(linalg.eigvalsh(x) ** 3), gd.sum(linalg.svd(x).S)], np.eye(3))

    def onto_the_complement(x):
        rest = linalg.qr(x, mode="complete").Q[:, 2:]
        return [rest @ rest.mT]

    assert holds(onto_the_complement, tall)


def test_pinv_and_svd_have_gradients_at_a_low_rank():
    assert holds(lambda x: [linalg.pinv(x, rtol=1e-3)], np.outer([1.0, 2, 3, 4], [1, 0, 2]))
    assert holds(lambda x: [linalg.svd(x).U[:, 0]], np.diag([3.0, 1, 0]))


def test_a_vector_that_a_tie_leaves_open_has_no_finite_gradient():
    found = run("numpy", slope(lambda x: linalg.eigh(x).eigenvectors[:, 0]), np.eye(2))
    assert not np.isfinite(found).all()


def test_the_gradient_of_a_norm_is_zero_at_zero_and_finite_at_any_scale():
    x = np.float32([[0, 0], [3e30, 4e30], [3e-30, 4e-30]])
    found = run("numpy", slope(lambda x: linalg.vector_norm(x, axis=1)), x)
    np.testing.assert_allclose(found, [[0, 0], [0.6, 0.8], [0.6, 0.8]], rtol=1e-6)


def test_slogdet_has_no_gradient_at_a_singular_matrix_unless_it_is_left_out():
    def masked(x):
        sign, logarithm = linalg.slogdet(x)
        return gd.where(sign == 0, 0, logarithm)

    a = np.float32([[[2, 0], [0, 4]], [[1, 2], [2, 4]]])
    assert run("numpy", slope(masked), a).tolist() == [[[0.5, 0], [0, 0.25]], [[0, 0], [0, 0]]]
    with pytest.raises(gd.InvalidArgumentError, match="singular"):
        run("numpy", slope(lambda x: linalg.slogdet(x).logabsdet), a)


@pytest.mark.slow
@pytest.mark.parametrize(
    "op_class", [op for op in FACTORING if op.defines("expand")], ids=lambda op: op.OP_NAME
)
def test_second_derivatives_of_composites(op_class):
    compared = []

    @settings(max_examples=settings().max_examples // 2)
    @given(op_cases(op_class, smooth=True))
    def holds(case):
        compared.append(check_gradients(case, order=2))

    holds()
    assert any(compared) or op_class is gd.ops.MatrixRank  # whose result is an integer


@pytest.mark.parametrize("mode", ["reduced", "complete"])
def test_a_matrix_of_zeros_whose_factors_are_unused_does_not_stop_qr(mode):
    def first(x):
        return sum(gd.sum(each[0] ** 3) for each in linalg.qr(x, mode=mode))

    a = np.float32([[[2, 1], [1, 4], [0, 3]], np.zeros((3, 2))])
    found = run("numpy", slope(first), a)
    np.testing.assert_allclose(found[:1], run("numpy", slope(first), a[:1]), rtol=1e-6)
    assert not found[1].any()


@pytest.mark.parametrize("norm", [linalg.vector_norm, lambda x: gd.optimizers.global_norm([x])])
def test_a_norm_has_its_curvature_where_an_element_is_zero(norm):
    x = np.array([0.0, 3, 4])
    found = run("numpy", lambda x: gd.jacobian(slope(norm)(x), x), x)
    np.testing.assert_allclose(found, (np.eye(3) - np.outer(x, x) / 25) / 5, atol=1e-15)


@pytest.mark.parametrize("backend", ["numpy", pytest.param("jax", marks=pytest.mark.slow)])
@pytest.mark.parametrize("last", [[2, 7, 1], [4, 3, 8]], ids=["regular", "singular"])
def test_the_derivatives_of_det_do_not_depend_on_units(backend, last):
    a = np.array([[1, 2, 3], [3, 1, 5], last])
    units = np.outer([1e-8, 1, 1e8], [1e5, 1e-5, 1])

    def both(x):
        first = slope(linalg.det)(x)
        return first, gd.gradients(first[2, 2], [x])[0]

    first, second = run(backend, both, np.float32(a * units))
    cofactors = np.cross(np.roll(a, -1, 0), np.roll(a, -2, 0))
    np.testing.assert_allclose(first * units, cofactors, atol=2e-4)
    of_minor = [[1, -3, 0], [-2, 1, 0], [0, 0, 0]]
    np.testing.assert_allclose(second * units * units[2, 2], of_minor, atol=2e-4)
