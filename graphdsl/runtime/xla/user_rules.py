"""Holds what users' rules have written to MLIR and XLA, and names the op that either refuses."""

import functools
import re
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.mlir import ir
from jax.interpreters import mlir

from graphdsl.errors import InternalError, UnavailableError
from graphdsl.lower.custom.fragments import Fragment


def verify(fragments: Sequence[Fragment]) -> None:
    """Raises for the first fragment that is not valid StableHLO, and readies JAX's own targets."""
    if not fragments:
        return
    with mlir.make_ir_context():
        for fragment in fragments:
            if fault := _fault(fragment):
                raise InternalError([fragment.use.diagnostic(f"writes invalid StableHLO: {fault}")])
    if any(target.startswith("lapack_") for each in fragments for target in each.targets):
        _load_lapack()


def _fault(fragment: Fragment) -> str:
    try:
        module = ir.Module.parse(fragment.text)
    except ir.MLIRError as error:
        return "; ".join(each.message for each in error.error_diagnostics)
    known: set[tuple[str, str]] = set()

    def visit(operation: Any) -> Any:
        named = (name for _, name in fragment.attributes if name in operation.attributes)
        known.update((operation.name, name) for name in named)
        return ir.WalkResult.ADVANCE

    # MLIR drops an attribute that it does not know, so a misspelt one would leave the default.
    module.operation.walk(visit)
    unknown = (pair for pair in fragment.attributes if pair not in known)
    return next((f"{op} has no attribute {name!r}" for op, name in unknown), "")


@functools.cache
def _load_lapack() -> None:
    """jaxlib's LAPACK targets crash the process until JAX has itself lowered a call to one."""
    traced = jax.jit(jax.lax.linalg.cholesky).trace(jax.ShapeDtypeStruct((2, 2), np.float32))
    traced.lower(lowering_platforms=("cpu",))


def compile_each(fragments: Sequence[Fragment], device: Any) -> None:
    """Raises for the first fragment that XLA cannot compile on its own for `device`."""
    for fragment in {each.use.signature: each for each in reversed(fragments)}.values():
        try:
            device.client.compile_and_load(fragment.text, [device])
        except (RuntimeError, ValueError) as error:
            summary, use = (str(error).splitlines() or [repr(error)])[0], fragment.use
            named = [t for t in fragment.targets if f" {t} " in f"{error} "]
            if named and re.search(r"No (FFI handler )?registered", summary):
                what = f"calls the target {named[0]!r}, which XLA lacks on {device.platform}"
                hint = "hint: check the name and api_version, or use jax.ffi.register_ffi_target"
                raise UnavailableError([use.diagnostic(what, hint)]) from None
            what = f"writes what XLA cannot compile for {device.platform}: {summary}"
            raise InternalError([use.diagnostic(what)]) from None
