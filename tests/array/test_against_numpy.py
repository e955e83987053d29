"""The functions that users call, against NumPy's of the same name: in a graph, and eagerly."""

import ast

import numpy as np
import pytest
from helpers import assert_same, floats, run
from hypothesis import given, settings, strategies as st
from hypothesis.extra import numpy as hnp

import graphdsl as gd

RNG = np.random.default_rng(0)
X = RNG.normal(size=(2, 3, 4)).astype(np.float32)
COUNTS = np.int32([2, 0, 3, 2])

# Each is evaluated with `xp` as NumPy and as graphdsl.
EXPRESSIONS = """
xp.arange(2, 11, 3), xp.arange(5, 0, -2), xp.arange(0.0, 1, 0.25), xp.arange(x.shape[1])
xp.arange(c[0]), xp.arange(c[1], c[2] * 3, c[0]), xp.arange(2**40, 2**40 + 2)
xp.linspace(0, 1, 5), xp.linspace(x[0, 0, 0], 2, 3, endpoint=False), xp.linspace(2, 3, 1)
xp.eye(2, x.shape[1], k=1), xp.tril(x), xp.triu(x, k=1), *xp.meshgrid(c, x[0, :, 0])
xp.zeros((2, x.shape[0])), xp.ones(3, dtype=xp.bool), xp.full((2,), 7), xp.full_like(c, 2.5)
xp.linspace(-1, 10, 4, dtype=xp.int32), xp.tril(x, k=x.shape[2] - x.shape[1]), xp.take(c, []), *divmod(c, 2)
xp.pad(c, 1, constant_values=7), xp.astype(c, xp.uint8) < x.size * 100, xp.arange(x[0, 0, 0] * 0, 0.3, 0.1)
xp.zeros_like(x), xp.ones_like(c), xp.real(x), xp.imag(x), xp.conj(x)
xp.asarray([[c[0], 1], [x.shape[2], 2]]), xp.asarray([1.7, -1.7], dtype=xp.int8), xp.asarray(x)
xp.concat([x, x], axis=None), xp.stack([x, x], axis=-1), xp.tile(c, (2, 2)), xp.flip(x, axis=1)
*xp.split(x, 2, axis=2), *xp.split(c, [1, 3]), *xp.unstack(xp.reshape(x, (2, -1)))
xp.moveaxis(x, 0, -1), xp.permute_dims(x, (1, 2, 0)), xp.roll(x, 5), xp.roll(x, (1, -1), axis=(0, 2))
xp.squeeze(xp.expand_dims(x, axis=1), axis=1), *xp.broadcast_arrays(x, c), x.mT, x.T
xp.repeat(x, 2, axis=1), xp.repeat(c, [1, 0, 2, 1]), xp.repeat(x, c, axis=2), xp.repeat(x, c[0])
xp.pad(x, 1), xp.pad(c, (1, 2)), xp.clip(x, -0.5, 0.5), xp.clip(c, max=2), xp.clip(c, min=-(2**40))
xp.sum(x, axis=(0, 2)), xp.prod(c + 1), xp.mean(x, axis=1, keepdims=True), xp.max(x), xp.min(x, axis=0)
xp.var(x, axis=1, correction=1), xp.std(x), xp.any(c), xp.all(c), xp.count_nonzero(c)
xp.cumulative_sum(c, include_initial=True), xp.cumulative_prod(x, axis=1), xp.diff(x, n=2, prepend=0)
xp.argmax(x), xp.argmin(x, axis=1, keepdims=True), xp.sort(x, axis=0), xp.argsort(c, stable=True)
xp.searchsorted(xp.sort(c), c, side="right"), xp.searchsorted(c, 2, sorter=xp.argsort(c))
*xp.nonzero(x > 0), *xp.unique_all(c), *xp.unique_counts(c), *xp.unique_inverse(c)
xp.take(x, c, axis=2), xp.take(x, c), xp.take(c, c * 9 - 1, mode="clip"), xp.take_along_axis(x, xp.argsort(x), axis=-1)
xp.tensordot(x, x.T, axes=1), xp.tensordot(x, x, axes=([0, 2], [0, 2])), xp.vecdot(x, x[0]), x @ x[0, 0]
xp.einsum("bij,bkj->bik", x, x), xp.einsum("...ii", x[..., :3]), xp.einsum("ab,cd,bd", x[0], x[1], x[0].T @ x[0])
x[c[:2] // 2], x[:, [0, 2], [1, 3]], x[[1], :, c], x[0, :, c], x[..., c[:, None]], x[[]]
x[x > 0], x[:, x[0] > 0], x[..., c > 0], x[[True, False]], x[None, c[0] > 0], x[False], x[x[:, 0, 0] > 9, 1]
xp.where(x > 0, x, 0), xp.where(c > 1, 1, 0.5), 2**c, 7 // (c + 1), 1 - x, c << 1, ~c & 3, -c % 3
""".strip().splitlines()


def assert_like_numpy(results, expected):
    assert len(results) == len(expected)
    for actual, wanted in zip(results, map(np.asarray, expected), strict=True):
        assert (actual.shape, actual.dtype.kind) == (wanted.shape, wanted.dtype.kind)
        np.testing.assert_allclose(
            actual, wanted, rtol=1e-5 * (wanted.dtype.kind == "f"), atol=1e-6
        )


@pytest.mark.parametrize("text", EXPRESSIONS)
def test_functions_give_numpys_answers(text):
    def compute(xp, x, c):
        return eval(f"[{text}]", {"xp": xp, "x": x, "c": c})

    expected = compute(np, X, COUNTS)
    assert_like_numpy(run("jax", lambda x, c: compute(gd, x, c), X, COUNTS), expected)
    with gd.Eager():
        eager = compute(gd, gd.constant(X), gd.constant(COUNTS))
    assert_like_numpy([each.as_tensor() for each in eager], expected)


@st.composite
def keys(draw):
    """Any mixture of basic indices, integer arrays and masks, valid or not."""
    item = st.one_of(
        st.none() | st.just(...) | st.integers(-3, 3) | st.slices(3) | st.booleans(),
        hnp.arrays(
            np.int64, st.sampled_from([(), (2,), (1,), (2, 1)]), elements=st.integers(-2, 1)
        ),
        hnp.arrays(bool, st.sampled_from([(2,), (3,), (4,), (2, 3), (3, 4)])),
    )
    return tuple(draw(st.lists(item, max_size=4)))


@settings(max_examples=30 * settings().max_examples)
@given(keys())
def test_indexing_is_numpys(key):
    arrays = [item for item in key if isinstance(item, np.ndarray)]

    def index(x, *tensors):
        fed = iter(tensors)
        return x[tuple(next(fed) if isinstance(item, np.ndarray) else item for item in key)]

    try:
        expected = X[key]
    except IndexError:
        with pytest.raises((gd.ValidationError, gd.InvalidArgumentError)):
            run("numpy", index, X, *arrays)
    else:
        assert_same(run("numpy", index, X, *arrays), expected)
        with gd.Eager():
            assert_same(gd.constant(X)[key].as_tensor(), expected)


def test_functions_that_numpy_lacks(backend):
    def function(x, i):
        return [
            gd.dynamic_slice(x, [i], [2]),
            gd.dynamic_slice(x, [i * 9], [2], mode="clip"),
            gd.dynamic_update_slice(x, [8, 9], [-i - 1]),
            gd.segment_sum(x, [2, 0, 2, 0], 3),
            gd.bitcast(x[0], "int32"),
            gd.nn.one_hot(i + np.int32([0, -2, 5]), 2),
            gd.nn.batch_norm(x, 1, 3, 2, 10, epsilon=1),
            gd.nn.cross_entropy(x * 0, i),
            gd.nn.attention(x[:, None] * 0, x[:, None], x[:, None], causal=True)[:, 0],
        ]

    expected = [[2, 3], [3, 4], [1, 2, 8, 9], [6, 0, 4], 0x3F800000]
    expected += [[[0, 1], [0, 0], [0, 0]], [10, 11, 12, 13], np.log(4), [1, 1.5, 2, 2.5]]
    for actual, wanted in zip(
        run(backend, function, [1.0, 2, 3, 4], np.int32(1)), expected, strict=True
    ):
        np.testing.assert_allclose(actual, wanted, rtol=1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: gd.stack([x, x.T]), "Stack: the sizes of axis 0"),
        (lambda x: gd.unstack(x, axis=2), "Unstack: axis 2"),
        (lambda x: gd.split(x, [1], axis=2), "SplitAt: axis 2"),
        (lambda x: gd.var(x, axis=2), "Var: axis 2"),
        (lambda x: gd.roll(x, 1, axis=-3), "Roll: axis -3"),
        (lambda x: gd.logsumexp(x > 0), "Logsumexp: x must be a float"),
        (lambda x: gd.cumulative_sum(x), "CumulativeSum: an axis must be given"),
        (lambda x: gd.tril(x[0]), "Tril: x must have at least 2 axes"),
        (lambda x: gd.zeros((2, -1)), "Full: a size cannot be negative"),
        (lambda x: gd.einsum("ij,jk", x), "Einsum: the equation has 2 terms for 1"),
        (lambda x: gd.einsum("ij,jk", x, x), "Einsum: sizes must be equal"),
        (lambda x: gd.einsum("i1", x), "Einsum: 'i1' is not a term"),
        (lambda x: gd.einsum("ij->k", x), "Einsum: 'k' must be in an operand"),
        (lambda x: gd.tensordot(x, x, axes=1), "Tensordot: the sizes of paired axes"),
        (lambda x: gd.nn.max_pool(x[None], 3), "MaxPool: a window that spans 3"),
        (lambda x: gd.nn.avg_pool(x, 2), "AvgPool: x must be .batch"),
        (lambda x: gd.nn.conv(x[None], x[None], padding="FULL"), "Conv: padding: expected 'SAME'"),
        (lambda x: gd.nn.attention(x, x.T, x), "Attention: the depths"),
        (lambda x: gd.nn.cross_entropy(x, [0, 1, 2]), "CrossEntropy: the sizes of axis 0"),
        (lambda x: x[x], "Index: indices.0. must be an integer"),
        (lambda x: x[x.T > 0], "BooleanMask: a mask of shape .3, 2."),
        (lambda x: x.__setitem__(0, 1), "gd.scatter"),
    ],
)
def test_a_fault_is_told_in_terms_of_the_function_called(graph, call, message):
    with pytest.raises(gd.ValidationError, match=message):
        call(floats(2, 3))


@pytest.mark.parametrize("text", EXPRESSIONS)
def test_a_pending_name_goes_to_the_result(graph, text):
    names = {"xp": gd, "x": floats(*X.shape), "c": gd.placeholder(gd.int32, [4])}
    for number, node in enumerate(ast.parse(f"[{text}]", mode="eval").body.elts):
        call = node.value if isinstance(node, ast.Starred) else node
        if isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute):
            args = eval(f"[{', '.join(map(ast.unparse, call.args))}]", names)
            options = {each.arg: eval(ast.unparse(each.value), names) for each in call.keywords}
            with graph.scope.with_name(f"out{number}"):
                made = getattr(gd, call.func.attr)(*args, **options)
            assert (made if isinstance(made, gd.Output) else made[0]).op.name == f"out{number}"


def test_a_function_with_nothing_to_do_keeps_its_control_dependencies(graph):
    x = floats()
    with graph.scope.with_control_dependencies([gd.check_numerics(x)]):
        same = [gd.astype(x, x.dtype), gd.asarray(x)]
    assert [len(each.op.control_inputs) for each in same] == [1, 1]


def test_matmul_does_not_copy_a_shared_matrix(graph):
    inputs = [floats(5, 1, 4, 4), floats(7, 4, 1)]
    assert "broadcast" not in gd.to_stablehlo(inputs, [gd.matmul(*inputs)])


def test_a_sort_keeps_the_sign_of_a_zero_and_any_nan_last(backend):
    ordered = run(backend, gd.sort, [0.0, -np.nan, -0.0, -1])
    assert ordered.tobytes() == np.float32([-1, 0.0, -0.0, -np.nan]).tobytes()


def test_huge_offsets(backend):
    results = run(backend, lambda x: [gd.tril(x, k=2**63), gd.roll(x, 2**64)], X[0])
    np.testing.assert_array_equal(results, [X[0], np.roll(X[0], 2**64 % 12)])
