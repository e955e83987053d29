"""Factorisations in exports, at capacities, in loops and on meshes."""

import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import EXPORTABLE, FACTORING, floats, next_line, pure_module
from hypothesis import given, settings, strategies as st
from padding import Poisoning
from plain_client import on_plain_client

import graphdsl as gd
from graphdsl import linalg
from graphdsl.runtime.xla.link import run_refined
from graphdsl.testing import op_cases
from graphdsl.testing.arrays import disagreement


def definite(*shape):
    roots = np.random.default_rng(0).normal(size=shape)
    return np.float32(roots @ roots.mT / 4 + np.diag(np.arange(1, shape[-1] + 1)))


def everything(a):
    found = [linalg.cholesky_solve(linalg.cholesky(a), a), linalg.inv(a), linalg.det(a)]
    return [*found, *linalg.qr(a), *linalg.eigh(a), *linalg.svd(a), linalg.svdvals(a)]


def assert_close(found, expected):
    for pair in zip(found, expected, strict=True):
        np.testing.assert_allclose(*pair, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dims", [{"n": 3}, None])
def test_a_pure_module_refuses_what_stablehlo_lacks_at_the_users_line(graph, dims):
    a = floats("n", "n")
    line = next_line()
    outputs = linalg.solve(a, a), linalg.matrix_norm(a, ord=2), linalg.eigvalsh(a), linalg.qr(a).R
    for y in outputs:
        with pytest.raises(gd.UnimplementedError, match=f":{line}: {y.op.name}: .* use gd.to_jax"):
            gd.to_stablehlo([a], [y], dims)
    y, _ = gd.while_loop(lambda x, i: i < 2, lambda x, i: (linalg.inv(x), i + 1), (a, 0))
    with pytest.raises(gd.UnimplementedError, match="Inv: this op needs a factorisation"):
        gd.to_stablehlo([a], [y], dims)
    text = gd.to_stablehlo([a], [linalg.matrix_norm(a), linalg.matrix_power(a, 3)], {"n": 3})
    assert "custom_call" not in text


@pytest.mark.slow
@pytest.mark.parametrize(
    "op_class", [op for op in FACTORING if op not in EXPORTABLE], ids=lambda op: op.OP_NAME
)
@settings(max_examples=settings().max_examples // 3)
@given(data=st.data())
def test_each_op_that_a_pure_module_refuses_runs_through_to_jax(op_class, data):
    case = data.draw(op_cases(op_class))
    assert pure_module(case) is None or any(not each.size for each in case.feeds.values())
    with jax.enable_x64(True):
        found = gd.to_jax(list(case.feeds), case.fetches)(*case.feeds.values())
    for y, result in zip(case.fetches, found, strict=True):
        assert not disagreement(np.asarray(result), case.expected[y]), case


def test_an_exported_cholesky_solve_is_stablehlos_own_and_shows_failures(graph):
    a = floats("batch", "n", "n")
    x = linalg.cholesky_solve(linalg.cholesky(a), gd.ones(a.shape[-1]))
    text = gd.to_stablehlo([a], [x], {"batch": 2, "n": 3}, status=True)
    assert "stablehlo.cholesky" in text and "custom_call" not in text
    good, spoilt = definite(2, 3, 3), definite(2, 3, 3)
    expected = np.linalg.solve(good, np.ones(3))
    assert_close(run_refined(gd.to_stablehlo([a], [x]), [good]), [expected])
    spoilt[1, 2, 0], expected[1] = np.nan, np.nan
    assert_close(on_plain_client(text, spoilt), [expected, 0])
    assert_close(on_plain_client(text, -good), [np.full((2, 3), np.nan), 1])


@pytest.mark.slow
def test_to_jax_under_jit_grad_and_vmap(graph):
    a, values = floats("n", "n"), definite(2, 3, 3)
    function = gd.to_jax([a], everything(a))
    expected = gd.Session(graph, "numpy").run(everything(gd.constant(values)))
    assert_close(jax.jit(jax.vmap(function))(values), expected)
    log_det = gd.to_jax([a], [linalg.slogdet(a).logabsdet])
    slopes = jax.jit(jax.vmap(jax.grad(lambda a: log_det(a)[0])))(values)
    assert_close([slopes], [np.linalg.inv(values).mT])
    assert jnp.isnan(gd.to_jax([a], [linalg.inv(a)])(np.ones((2, 2), "f4"))[0]).all()


def test_to_jax_may_factorise_in_64_bits_between_32(graph):
    a = floats(2, 2)
    y = gd.astype(linalg.det(gd.astype(a, gd.float64) + np.diag([1e-12, 0])), gd.float32)
    np.testing.assert_allclose(gd.to_jax([a], [y])(np.ones((2, 2), "f4"))[0], 1e-12, rtol=1e-3)


def test_jax_has_code_for_a_tpu_at_static_sizes(graph):
    a = floats("batch", 3, 3)
    export = jax.export.export(jax.jit(gd.to_jax([a], everything(a))), platforms=["tpu"])
    text = export(jax.ShapeDtypeStruct((2, 3, 3), "float32")).mlir_module()
    calls = set(re.findall(r'custom_call @"?([\w.]+)', text))
    assert {"LuDecomposition", "Qr", "Eigh"} <= calls
    assert not any("lapack" in name or "graphdsl" in name for name in calls)
    with pytest.raises(gd.UnimplementedError, match=r"Inv: .* static sizes only"):
        export(jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 3, 3"), "float32"))


def test_a_session_on_a_cpu_calls_lapack(graph, tmp_path, monkeypatch):
    monkeypatch.setenv("GRAPHDSL_DUMP", str(tmp_path))
    a = floats(2, 2)
    gd.Session(graph, "jax").run(linalg.cholesky_solve(linalg.cholesky(a), a), {a: np.eye(2)})
    (program,) = tmp_path.glob("*/5-optimised.hlo")
    assert "lapack_spotrf" in program.read_text() and "lapack_strsm" in program.read_text()


@pytest.fixture
def obstacles():
    """What kept each program from being padded, with NaN in its padding. None is for nothing."""
    Poisoning.outcomes = []
    with (
        mock.patch("graphdsl.runtime.xla.backend.CapacityLowering", Poisoning),
        mock.patch("graphdsl.runtime.compiler._is_repeatable", lambda segment: False),
    ):
        yield Poisoning.outcomes


@pytest.mark.slow
def test_a_varying_batch_runs_padded(graph, obstacles):
    a = floats("batch", 3, 3)
    found = [*everything(a), linalg.pinv(a), linalg.solve(gd.eye(3) * 2, a), *linalg.slogdet(a)]
    found += gd.gradients(sum(map(gd.sum, found)), [a])
    padded, exact = gd.Session(graph, "jax", buckets={"batch": [8]}), gd.Session(graph, "numpy")
    for count in (3, 0, 8, 1):
        feeds = {a: definite(count, 3, 3)}
        assert_close(padded.run(found, feeds), exact.run(found, feeds))
    with pytest.raises(gd.InvalidArgumentError, match="not positive definite"):
        padded.run(found, {a: -definite(2, 3, 3)})
    assert obstacles == [None]


@pytest.mark.slow
def test_a_varying_matrix_gets_an_exact_program(graph, obstacles):
    a, value = floats("n", "n"), definite(3, 3)
    found = gd.Session(graph, "jax", buckets={"n": [8]}).run(linalg.inv(a), {a: value})
    assert_close([found], [np.linalg.inv(value)])
    assert "the size of a matrix varies" in str(*obstacles)


@pytest.mark.slow
def test_in_a_loop_and_a_function_on_a_mesh(graph):
    a, values = floats(4, 3, 3), definite(4, 3, 3)
    invert = gd.function(lambda x: linalg.inv(x))
    start = gd.shard(a, ["data"])
    thrice, _ = gd.while_loop(lambda x, i: i < 3, lambda x, i: (invert(x), i + 1), (start, 0))
    found = [thrice, *everything(start)]
    expected = gd.Session(graph, "numpy").run(found[1:], {a: values})
    with gd.Session(graph, mesh=gd.Mesh(data=2)) as session:
        assert_close(session.run(found, {a: values}), [np.linalg.inv(values), *expected])


def test_the_docs_list_the_ops_that_need_a_static_matrix(request):
    page = (request.config.rootpath / "docs" / "linalg.md").read_text()
    assert [op.OP_NAME for op in FACTORING if f"`{op.OP_NAME}`" not in page] == []
