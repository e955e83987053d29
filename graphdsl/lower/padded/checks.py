"""Checks on sizes that vary, which set the status word."""

import contextlib
import functools

from graphdsl.errors import Diagnostic
from graphdsl.ir.check import diagnostics
from graphdsl.ir.check.inference import infer
from graphdsl.ir.nodes import Operation
from graphdsl.ir.opdef.signature import Signature
from graphdsl.ir.traversal import symbols_of_types
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.dtypes import Array
from graphdsl.ir.types.shapes import TensorType
from graphdsl.ir.types.sizes.dims import Condition, Truth, substituted
from graphdsl.lower.effects import Check, Effects
from graphdsl.lower.padded.sizes import VaryingSizes


def check(
    b: Effects, sizes: VaryingSizes, at: tuple[Operation, Signature], fact: Truth, reason: str
) -> None:
    """Fails here unless `fact` holds. Where it can, the op's own rule explains the failure."""
    if fact is True:
        return
    operation, signature = at
    names = symbols_of_types(signature.operands) | signature.spec.symbols
    number, read = sizes.in_one_number(names)
    holds = sizes.holds(fact.clause) if isinstance(fact, Condition) else b.scalar(0, dtypes.bool_)
    if isinstance(fact, Condition):
        reason = f"{reason}; it requires {fact}, which is false in this run"
    reason = sizes.labelled(reason)

    def problem(status: Array) -> list[Diagnostic]:
        values, found = read(int(status[1])), operation.signature
        with contextlib.suppress(ZeroDivisionError):
            if names <= values.keys():
                value_of = functools.partial(substituted, sizes=values)
                operands = (TensorType(x.dtype, map(value_of, x.shape)) for x in signature.operands)
                found = infer(signature.spec.with_sizes(value_of), tuple(operands))
        if found.fault:
            return [diagnostics.of_fault(operation, found)]
        return [diagnostics.of_values(operation, found, reason)]

    b.fail(b.map("not", holds), Check(problem), number)
