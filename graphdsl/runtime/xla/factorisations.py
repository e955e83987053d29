"""Puts JAX's code for the platform in the place of each factorisation in a module.

That goes for StableHLO's own two ops as well. On a CPU, XLA expands those into loops that are far
slower than the LAPACK routines which JAX calls.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir
from jax.lax import linalg

from graphdsl.linalg.phases import phases
from graphdsl.lower.rules.factorisations import FACTORISATION

STATEMENTS = ("cholesky", "triangular_solve", "custom_call")
"""The ops of StableHLO that `routine_for` may have a routine for."""

_Routine = Callable[..., Sequence[Any]]

_DTYPES = {
    "f32": np.float32,
    "f64": np.float64,
    "complex<f32>": np.complex64,
    "complex<f64>": np.complex128,
}


def are_in(text: str) -> bool:
    """Whether a module is worth searching."""
    return any(word in text for word in (FACTORISATION, ".cholesky", ".triangular_solve"))


def _lu(x: Any) -> Sequence[Any]:
    factors, swaps, order = linalg.lu(x)
    return factors, order, (swaps != np.arange(x.shape[-1], dtype=np.int32)).sum(-1) % 2 == 1


def _eigh(x: Any) -> Sequence[Any]:
    vectors, values = linalg.eigh(x, lower=True, symmetrize_input=False)
    return values, vectors / phases(vectors)


def _svd(x: Any) -> Sequence[Any]:
    u, s, vh = linalg.svd(x, full_matrices=False)
    turns = phases(u)
    return u / turns, s, vh * turns.mT


def _for_call(operation: Any) -> _Routine | None:
    if ir.StringAttr(operation.attributes["call_target_name"]).value != FACTORISATION:
        return None
    name = ir.StringAttr(operation.attributes["backend_config"]).value
    if name == "Householder":
        rows, columns = operation.results[0].type.shape[-2:]
        return functools.partial(linalg.qr, full_matrices=rows == columns)
    routines: dict[str, _Routine] = {
        "Lu": _lu,
        "Eigh": _eigh,
        "Svd": _svd,
        "Svdvals": lambda x: [linalg.svd(x, full_matrices=False, compute_uv=False)],
    }
    return routines[name]


def routine_for(operation: Any) -> _Routine | None:
    """The JAX function that is to replace one of `STATEMENTS`, if there is one."""
    if operation.name == "stablehlo.custom_call":
        return _for_call(operation)
    types = [x.type for x in operation.operands]
    if not all(each.has_static_shape and str(each.element_type) in _DTYPES for each in types):
        return None

    def flag(name: str) -> bool:
        return name in operation.attributes and ir.BoolAttr(operation.attributes[name]).value

    if operation.name == "stablehlo.cholesky":
        return (lambda x: [linalg.cholesky(x, symmetrize_input=False)]) if flag("lower") else None
    transpose = stablehlo.TransposeAttr(operation.attributes["transpose_a"]).value
    options = {name: flag(name) for name in ("left_side", "lower", "unit_diagonal")}
    options |= {"transpose_a": transpose != "NO_TRANSPOSE", "conjugate_a": transpose == "ADJOINT"}
    return lambda a, b: [linalg.triangular_solve(a, b, **options)]


def replace(context: Any, operation: Any, routine: _Routine) -> None:
    """Writes a routine in the place of an operation, which is in the module that JAX is writing."""
    given = [
        jax.core.ShapedArray(tuple(x.type.shape), np.dtype(_DTYPES[str(x.type.element_type)]))
        for x in operation.operands
    ]
    # A graph may work in 64 bits between inputs and outputs that have 32.
    needs_x64 = given[0].dtype in (np.float64, np.complex128)
    with ir.InsertionPoint(operation), operation.location, jax.enable_x64(needs_x64):
        results = mlir.lower_fun(routine)(context.replace(avals_in=given), *operation.operands)
    for old, new in zip(operation.results, results, strict=True):
        old.replace_all_uses_with(new)
    operation.erase()
