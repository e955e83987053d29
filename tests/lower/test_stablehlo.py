"""The text that users get, judged by StableHLO's own parser and reference interpreter."""

import numpy as np
import pytest
from helpers import EXPORTABLE, exported_cases, floats, next_line
from interpreter import interpret
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

import graphdsl as gd
from graphdsl.testing.arrays import disagreement

# The interpreter lacks cholesky, and aborts on a batch of triangular systems and on a 32-bit FFT.
BEYOND_THE_INTERPRETER = {"Cholesky", "CholeskySolve", "TriangularSolve", "Fft"}
INTERPRETED = [op for op in EXPORTABLE if op.OP_NAME not in BEYOND_THE_INTERPRETER]


@pytest.mark.slow
@pytest.mark.parametrize("op_class", INTERPRETED, ids=lambda op: op.OP_NAME)
def test_every_op_on_the_reference_interpreter(op_class):
    for case, text in exported_cases(op_class):
        *results, status = interpret(text, *case.feeds.values())
        assert status == 0
        for x, result in zip(case.fetches, results, strict=True):
            assert not disagreement(result, case.expected[x]), case


@pytest.mark.parametrize("kind", ["fft", "ifft", "rfft", "irfft", "hfft", "ihfft"])
def test_a_64_bit_fft_on_the_reference_interpreter(graph, kind):
    real, imag = np.random.default_rng(0).normal(size=(2, 6, 2))
    value = real if kind in ("rfft", "ihfft") else real + 1j * imag
    x = gd.placeholder(value.dtype, value.shape)
    text = gd.to_stablehlo([x], [getattr(gd.fft, kind)(x, axis=0)])
    expected = getattr(np.fft, kind)(value, axis=0)
    np.testing.assert_allclose(interpret(text, value)[0], expected, atol=1e-12)


def test_a_module_is_self_contained_and_pure_stablehlo(graph):
    rng = np.random.default_rng(0)
    x, value = floats("batch", 40), rng.normal(size=(2, 40)).astype(np.float32)
    y = gd.nn.softmax(gd.nn.layer_norm(gd.nn.gelu(x @ rng.normal(size=(40, 30)))))
    text = gd.to_stablehlo([x], [y], {"batch": 2})
    assert "@main(%arg0: tensor<2x40xf32>) -> (tensor<2x30xf32>)" in text and "chlo" not in text
    expected = gd.Session(graph, "numpy").run(y, {x: value})
    np.testing.assert_allclose(interpret(text, value)[0], expected, rtol=1e-4)


@pytest.mark.parametrize("adjoint", [False, True])
def test_one_triangular_system_on_the_reference_interpreter(graph, adjoint):
    a, value = floats(2, 2), np.float32([[2, 7], [1, 4]])
    text = gd.to_stablehlo([a], [gd.linalg.solve_triangular(a, a, adjoint=adjoint)])
    expected = np.linalg.solve(np.tril(value).T if adjoint else np.tril(value), value)
    np.testing.assert_allclose(interpret(text, value)[0], expected, rtol=1e-6)


def test_locations_give_each_ops_name_and_line(graph):
    x = floats(2)
    with gd.name_scope("layer"):
        line = next_line()
        y = gd.nn.sigmoid(x)
    with mlir.make_ir_context():
        module = ir.Module.parse(gd.to_stablehlo([x], [y]))
        *body, _ = module.body.operations[0].body.blocks[0].operations
        assert {str(op.location) for op in body} == {f'loc("layer/Sigmoid"("{__file__}":{line}:0))'}


def test_an_odd_file_name_stays_text(graph):
    x = floats(2)
    y = eval(compile("-x", 'a") \\ é\n{}.py', "eval"), {"x": x})
    assert interpret(gd.to_stablehlo([x], [y]), np.float32([1, 2]))[0].tolist() == [-1, -2]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_constants_survive_bit_for_bit(graph, dtype):
    values = gd.Session(graph, "numpy").run(
        gd.constant([np.nan, -np.inf, -0.0, 0.1, 1e-4, 6e4], dtype)
    )
    whole, *scalars = gd.Session(graph).run(
        [gd.identity(gd.constant(v)) for v in (values, *values)]
    )
    assert whole.tobytes() == np.stack(scalars).tobytes() == values.tobytes()


def test_what_cannot_be_exported_is_named(graph):
    x, words = floats("n", name="x"), gd.placeholder(gd.string, [2], name="words")
    with pytest.raises(gd.InvalidArgumentError, match="integer from 0 up"):
        gd.to_stablehlo([x], [-x], {"n": -1})
    with pytest.raises(gd.InvalidArgumentError, match="x: this placeholder"):
        gd.to_stablehlo([], [-x], {"n": 1})
    with pytest.raises(gd.InvalidArgumentError, match="k is 3"):
        gd.to_stablehlo([x], [gd.top_k(x, 3).values], {"n": 2})
    with pytest.raises(gd.UnimplementedError, match="Equal: this op runs on the host"):
        gd.to_stablehlo([words], [words == "a"])


def test_a_portable_artifact_reads_back(graph):
    x = floats(3)
    y, _ = gd.while_loop(lambda a, n: n < 3, lambda a, n: (gd.tanh(a), n + 1), (x, 0))
    artifact = gd.to_stablehlo([x], [y], version="1.0.0")
    assert b"StableHLO_v1.0.0" in artifact[:40]
    with mlir.make_ir_context() as context:
        text = str(stablehlo.deserialize_portable_artifact(context, artifact))
    value = np.float32([1, 2, 3])
    np.testing.assert_allclose(interpret(text, value)[0], np.tanh(np.tanh(np.tanh(value))), 1e-5)
    for version in ("latest", "0.1.0", "99.0.0", 1):
        with pytest.raises(gd.InvalidArgumentError, match="a version of StableHLO is from"):
            gd.to_stablehlo([x], [y], version=version)
