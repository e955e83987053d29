"""Each function against array-api-strict, and what special and singular matrices give."""

import inspect

import array_api_strict as xp
import mpmath as mp
import numpy as np
import pytest
import scipy.linalg
from helpers import floats, next_line, run
from hypothesis import given, settings, strategies as st

import graphdsl as gd
from graphdsl import linalg

nan, inf = np.nan, np.inf
BACKENDS = pytest.mark.parametrize(
    "backend", ["numpy", pytest.param("jax", marks=pytest.mark.slow)]
)
DTYPES = ["float32", "float64", "complex64", "complex128"]
STANDARD = [
    "cholesky", "cross", "det", "diagonal", "eigh", "eigvalsh", "inv", "matmul", "matrix_norm",
    "matrix_power", "matrix_rank", "matrix_transpose", "outer", "pinv", "qr", "slogdet", "solve",
    "svd", "svdvals", "tensordot", "trace", "vecdot", "vector_norm",
]  # fmt: skip


def normal(rng, dtype, *shape):
    real, imag = rng.normal(size=(2, *shape))
    return (real + 1j * imag if "complex" in dtype else real).astype(dtype)


def adjoint(x):
    return x.conj().mT


def close(actual, expected):
    tolerance = 2000 * np.finfo(expected.dtype).eps if expected.dtype.kind in "fc" else 0
    assert actual.shape == expected.shape
    assert actual.dtype == expected.dtype or expected.dtype.kind == "i"
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def both(backend, function, *arrays):
    """What `function` of a linalg namespace and some arrays gives with ours and the standard's."""
    with np.errstate(all="ignore"):
        expected = function(xp.linalg, *map(xp.asarray, arrays))
    found = run(backend, lambda *xs: function(linalg, *xs), *arrays)
    return found, list(map(np.from_dlpack, expected))


def examples(test):
    count = max(settings().max_examples * 6 // 10, 1)
    draws = st.sampled_from(DTYPES), st.sampled_from([(), (2,), (2, 1), (0,)]), st.integers(0, 999)
    return BACKENDS(settings(max_examples=count)(given(*draws)(test)))


def test_the_names_and_the_signatures_are_the_standards():
    assert sorted(linalg.__all__) == sorted([*STANDARD, "solve_triangular", "cholesky_solve"])
    for name in STANDARD:
        ours, theirs = (
            {key: p.default for key, p in found.items() if p.kind is p.KEYWORD_ONLY}
            for module in (linalg, xp.linalg)
            for found in [inspect.signature(getattr(module, name)).parameters]
        )
        assert ours == theirs, name
    with gd.Graph():
        for name in ("eigh", "qr", "slogdet", "svd"):
            theirs = getattr(xp.linalg, name)(xp.eye(2))
            assert getattr(linalg, name)(floats(2, 2))._fields == theirs._fields


@examples
def test_square_matrices(backend, dtype, batch, seed):
    rng, n = np.random.default_rng(seed), [4, 1, 7, 0][seed % 4]
    a = normal(rng, dtype, *batch, n, n) / 4 + rng.permutation(2 * np.eye(n, dtype=dtype))
    # The triangle that is not read holds other values.
    lower = np.tril(a @ adjoint(a)) + np.triu(a, 1)

    def everything(la, a, lower, upper, b, v):
        powers = [la.matrix_power(a, power) for power in (-2, 0, 3)]
        factors = la.cholesky(lower), la.cholesky(upper, upper=True), la.eigvalsh(lower)
        return [
            *powers,
            *factors,
            la.inv(a),
            la.det(a),
            *la.slogdet(a),
            la.solve(a, b),
            la.solve(a, v),
        ]

    sides = normal(rng, dtype, 3, 1, 1, n, 2), normal(rng, dtype, n)
    found, expected = both(backend, everything, a, lower, adjoint(lower), *sides)
    # array-api-strict conjugates the lower factor for upper=True, and so reads the other triangle.
    expected[4] = np.linalg.cholesky(adjoint(lower), upper=True)
    list(map(close, found, expected))


@examples
def test_rectangular_matrices(backend, dtype, batch, seed):
    rng, (m, n) = np.random.default_rng(seed), [(5, 3), (2, 6), (3, 3), (1, 4)][seed % 4]
    a = normal(rng, dtype, *batch, m, n) / 2 + 2 * np.eye(m, n, dtype=dtype)
    low = normal(rng, dtype, *batch, m, 1) * normal(rng, dtype, *batch, 1, n)

    def everything(la, a, low):
        orders = "fro", "nuc", 1, -1, 2, -2, inf, -inf
        norms = [la.matrix_norm(a, ord=order, keepdims=order == 1) for order in orders]
        ranks = la.matrix_rank(a), la.matrix_rank(low), la.matrix_rank(a, rtol=0.7)
        return [*norms, *ranks, la.svdvals(a), la.pinv(a), la.pinv(low, rtol=1e-3)]

    list(map(close, *both(backend, everything, a, low)))


def leading(vectors):
    sizes = abs(vectors)
    first = np.argmax(sizes >= 0.99 * sizes.max(-2, keepdims=True), -2, keepdims=True)
    return np.take_along_axis(vectors, first, -2)


def assert_alike_but_for_phases(ours, theirs):
    close(ours, theirs * np.sign(np.sum(theirs.conj() * ours, -2, keepdims=True)))


@examples
def test_factors_are_the_standards_with_our_phases(backend, dtype, batch, seed):
    rng, (m, n) = np.random.default_rng(seed), [(5, 3), (2, 6), (3, 3), (4, 1)][seed % 4]
    k = min(m, n)
    a = normal(rng, dtype, *batch, m, n) / 8 + np.eye(m, n, dtype=dtype) * np.arange(
        1, n + 1, dtype="f4"
    )
    h = (adjoint(a) @ a)[..., :k, :k]

    def everything(la, a, h):
        qrs = *la.qr(a), *la.qr(a, mode="complete")
        return [*qrs, *la.svd(a, full_matrices=False), *la.svd(a), *la.eigh(h)]

    found, expected = both(backend, everything, a, h)
    assert [(x.shape, x.dtype) for x in found] == [(x.shape, x.dtype) for x in expected]
    q, r, whole_q, whole_r, u, s, vh, whole_u, whole_s, whole_vh, values, vectors = found
    for product in (q @ r, whole_q @ whole_r, u * s[..., None, :] @ vh):
        close(product, a)
    for x in (whole_q, whole_u, whole_vh):
        close(x @ adjoint(x), np.broadcast_to(np.eye(x.shape[-1], dtype=dtype), x.shape))
    for pair in [(s, expected[5]), (whole_s, s), (values, expected[10]), (whole_q[..., :k], q)]:
        close(*pair)
    for pair in [(whole_u[..., :k], u), (whole_vh[..., :k, :], vh), (whole_r, np.triu(whole_r))]:
        close(*pair)
    for x, place in [(q, 0), (u, 4), (vectors, 11)]:
        assert_alike_but_for_phases(x, expected[place])
    for x in (np.linalg.diagonal(r), leading(u), leading(vectors)):
        close(x, abs(x).astype(dtype))


@examples
def test_products_diagonals_and_norms_with_special_values(backend, dtype, batch, seed):
    rng = np.random.default_rng(seed)

    def special(*shape):
        x, pool = normal(rng, dtype, *shape), [0, -0.0, nan, *[inf, -inf] * ("float" in dtype)]
        return np.where(rng.random(shape) < 0.2, rng.choice(pool, shape), x).astype(dtype)

    def everything(la, a, b, v, w):
        norms = [la.vector_norm(a, axis=-1, ord=p) for p in (0, 1, 2, 2.5, -1, -2, inf, -inf)]
        norms += [la.vector_norm(a, axis=(-1, -2), keepdims=True), la.vector_norm(v)]
        norms += [la.matrix_norm(a, ord=order) for order in ("fro", 1, -1, inf, -inf)]
        lines = [f(a, offset=k) for f in (la.diagonal, la.trace) for k in (0, 1, -2, 5)]
        products = la.matmul(a, v), la.vecdot(a, b), la.tensordot(a, v, axes=1), la.outer(v, w)
        return [*norms, *lines, *products, la.cross(a, b), la.matrix_transpose(a)]

    arrays = special(*batch, 4, 3), special(*batch, 1, 3), special(3), special(2)
    list(map(close, *both(backend, everything, *arrays)))


@examples
def test_triangular_systems_are_scipys(backend, dtype, batch, seed):
    rng = np.random.default_rng(seed)
    a, b = (
        normal(rng, dtype, 4, 4) / 4 + 2 * np.eye(4, dtype=dtype),
        normal(rng, dtype, *batch, 4, 2),
    )
    upper, is_adjoint, unit = (bool(seed & bit) for bit in (1, 2, 4))
    a[(np.tril_indices if upper else np.triu_indices)(4, -1 if upper else 1)] = nan

    def solved(a, b):
        x = linalg.solve_triangular(a, b, upper=upper, adjoint=is_adjoint, unit_diagonal=unit)
        return x, linalg.cholesky_solve(a, b, upper=upper)

    found, known = run(backend, solved, a, b), np.nan_to_num(a)
    for at in np.ndindex(batch):
        options = {"lower": not upper, "trans": 2 * is_adjoint, "unit_diagonal": unit}
        close(found[0][at], scipy.linalg.solve_triangular(known, b[at], **options))
        close(found[1][at], scipy.linalg.cho_solve((known, not upper), b[at]))
    assert found[0].shape == found[1].shape == b.shape


def factoring(a):
    """Each function that factorises, and one that solves with each kind of operand."""
    b = gd.ones_like(a)
    found = [linalg.cholesky(a), linalg.solve(a, b), linalg.solve_triangular(a, b), linalg.inv(a)]
    found += [linalg.cholesky_solve(a, b), linalg.det(a), linalg.svdvals(a), linalg.pinv(a)]
    found += [linalg.matrix_power(a, -1), linalg.matrix_norm(a, ord="nuc")]
    return [*found, *linalg.slogdet(a), *linalg.qr(a), *linalg.eigh(a), *linalg.svd(a)]


@BACKENDS
@pytest.mark.parametrize("dtype", ["float32", "complex128", "float16"])
def test_a_matrix_that_is_not_finite_gives_nan_and_spares_the_others(backend, dtype):
    good = np.array([[4, 1, 0], [1, 3, 1], [0, 1, 2]], dtype)
    places = [
        (value, at) for value in (nan, inf, -inf) for at in zip(*np.tril_indices(3), strict=True)
    ]
    a = np.stack([good] * (len(places) + 1))
    for matrix, (value, at) in zip(a[1:], places, strict=True):
        matrix[at] = value
    *found, rank = run(backend, lambda a: [*factoring(a), linalg.matrix_rank(a)], a)
    for x, alone in zip(found, run("numpy", factoring, good), strict=True):
        assert np.isnan(x[1:]).all()
        np.testing.assert_allclose(x[0], alone, atol=20 * np.finfo(dtype).eps, rtol=0)
    assert rank.tolist() == [3, *[-1] * len(places)]


@BACKENDS
def test_a_column_that_is_not_finite_spoils_only_itself(backend):
    b = np.float32([[nan, 1, 1, 2], [1, inf, 1, 2], [1, 1, -inf, 2]])

    def solutions(a, b):
        flags = [{"upper": u, "adjoint": t} for u in (False, True) for t in (False, True)]
        return [linalg.solve(a, b), *(linalg.solve_triangular(a, b, **each) for each in flags)]

    for x in run(backend, solutions, 2 * np.eye(3, dtype="f4"), b):
        np.testing.assert_array_equal(x, [[nan, nan, nan, 1]] * 3)


@BACKENDS
def test_empty_matrices(backend):
    *arrays, det, nuclear, sign = run(
        backend,
        lambda a: [
            linalg.inv(a),
            linalg.cholesky(a),
            linalg.det(a),
            linalg.matrix_norm(a, ord="nuc"),
            linalg.slogdet(a).sign,
        ],
        np.zeros((2, 0, 0)),
    )
    assert [x.shape for x in arrays] == [(2, 0, 0)] * 2
    assert (det.tolist(), nuclear.tolist(), sign.tolist()) == ([1, 1], [0, 0], [1, 1])
    for shape in [(3, 0), (0, 3)]:

        def everything(la, a):
            return [*la.svd(a), *la.qr(a, mode="complete"), *la.qr(a), la.pinv(a)]

        list(map(close, *both(backend, everything, np.zeros(shape))))


@pytest.mark.parametrize(
    ("function", "name", "matrix", "reason"),
    [
        (linalg.cholesky, "Cholesky", [[1, 2], [2, 1]], "not positive definite"),
        (linalg.cholesky, "Cholesky", [[1, 1], [1, 1 + 2e-7]], "not positive definite"),
        (linalg.inv, "Inv", [[0, 0], [0, 0]], "singular"),
        (linalg.inv, "Inv", [[0.1, 0.3], [0.7, 2.1 + 2e-7]], "singular"),
        (lambda a: linalg.solve(a, a), "Solve", [[1, 2], [2, 4]], "singular"),
        (lambda a: linalg.matrix_power(a, -2), "MatrixPower", [[1, 2], [2, 4]], "singular"),
        (lambda a: linalg.solve_triangular(a, a), "TriangularSolve", [[1, 0], [2, 0]], "singular"),
    ],
)
@pytest.mark.slow
def test_both_backends_refuse_a_bad_matrix_in_the_same_words(graph, function, name, matrix, reason):
    a, errors = floats(3, 2, 2), []
    y = function(a)
    for backend in ("numpy", "jax"):
        with pytest.raises(
            gd.InvalidArgumentError, match=f"{name}: the matrix is {reason}"
        ) as error:
            gd.Session(graph, backend).run(y, {a: [np.eye(2), matrix, np.full((2, 2), nan)]})
        errors.append(str(error.value))
    assert errors[0] == errors[1] and __file__ in errors[0]


@BACKENDS
def test_scales_far_apart_are_no_fault(backend):
    scales = np.float32([1e15, 1, 1e-15])
    a = np.float32([[2, 1, 0], [1, 2, 1], [0, 1, 2]])
    scaled = scales[:, None] * a * scales
    inverse, lower = run(backend, lambda a: [linalg.inv(a), linalg.cholesky(a)], scaled)
    close(scales[:, None] * inverse * scales, np.linalg.inv(a))
    close(lower / scales[:, None], np.linalg.cholesky(a))
    extremes = (
        np.float32([[3e30, 4e30], [3e-30, 4e-30]]),
        np.diag(np.float32([1e30, 1e30, -1e-30, 1e-29])),
    )
    norms, det = run(
        backend, lambda v, a: [linalg.vector_norm(v, axis=1), linalg.det(a)], *extremes
    )
    np.testing.assert_allclose([*norms, det], [5e30, 5e-30, -10], rtol=3e-5)


@BACKENDS
def test_a_singular_matrix_has_a_determinant(backend):
    found = run(backend, lambda a: [linalg.det(a), *linalg.slogdet(a)], [[1.0, 2], [2, 4]])
    assert list(map(float, found)) == [0, 0, -inf]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: linalg.inv(floats(2, 3)), "Inv: the numbers of rows and columns must be equal"),
        (lambda: linalg.svd(floats(3)), "FullSvd: .* at least 2 axes"),
        (lambda: linalg.det([[1]]), "Det: .* must be a float or complex number, not int32"),
        (lambda: linalg.solve(floats(2, 2), floats(3)), "Solve: the numbers of rows on the two"),
        (lambda: linalg.qr(floats(2, 2), mode="r"), "Qr: mode is 'reduced' or 'complete'"),
        (lambda: linalg.matrix_norm(floats(2, 2), ord=3), "MatrixNorm: ord is 'fro'"),
        (lambda: linalg.vector_norm(floats(2), ord="fro"), "VectorNorm: .*ord"),
        (lambda: linalg.matrix_power(floats(2, 2), 0.5), "MatrixPower: .*n"),
        (lambda: linalg.cross(floats(2), floats(2)), "Cross: a cross product needs 3 elements"),
        (lambda: linalg.outer(floats(2, 2), floats(2)), "Outer: .* must have 1 axis"),
        (lambda: linalg.pinv(floats(2, 2), rtol=[1.0, 2.0]), "Pinv: .* at most 0 axes"),
    ],
)
def test_bad_operands_are_refused_in_the_ops_terms(graph, build, message):
    with pytest.raises(gd.ValidationError, match=message) as error:
        build()
    assert __file__ in str(error.value)


def test_symbolic_sizes_stay_simple(graph):
    a = floats("b", "m", "n")
    shapes = [str(x.shape) for x in (*linalg.svd(a), *linalg.qr(a), linalg.pinv(a))]
    assert shapes == [
        "[b, m, m]", "[b, min(m, n)]", "[b, n, n]",
        "[b, m, min(m, n)]", "[b, min(m, n), n]", "[b, n, m]",
    ]  # fmt: skip
    line = next_line()
    y = linalg.cholesky(a)
    with pytest.raises(gd.InvalidArgumentError, match=f"(?s):{line}: Cholesky: .*rows and columns"):
        gd.Session(graph, "numpy").run(y, {a: np.ones((1, 2, 3))})


@pytest.mark.parametrize(
    "matrix",
    [
        [[2, 1e8, 1e8], [1, 1, 0], [1, 0, 2]],
        [[1e20, 2e20], [3e-20, 1e-20]],
        [[1e30, 2e30], [3e-30, 1e-30]],
        [[1e30, 3e-30], [2e30, 1e-30]],
    ],
)
def test_the_units_of_rows_and_columns_do_not_matter(backend, matrix):
    a = np.float32(matrix)
    found = run(backend, lambda a: [linalg.inv(a), linalg.det(a), *linalg.slogdet(a)], a)
    with mp.workdps(100):
        exact = mp.matrix(a.tolist())
        inverse, det = np.array((exact**-1).tolist(), float), float(mp.det(exact))
    for pair in zip(found, [inverse, det, np.sign(det)], strict=False):
        np.testing.assert_allclose(*pair, rtol=1e-5)
    np.testing.assert_allclose(found[3], np.log(abs(det)), atol=2e-5)


def test_slogdet_at_the_end_of_the_range(backend):
    found = run(backend, lambda a: linalg.slogdet(a)[1], np.float32([[1, 1], [-1, 1]]) * 3e38)
    np.testing.assert_allclose(found, np.log(2 * 3e38**2), rtol=1e-6)
