"""Runs one operation on the host, by its kernel or else by its reference."""

import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias, cast

from graphdsl.errors import ResourceExhaustedError
from graphdsl.host.context import RunContext
from graphdsl.host.op import HostOp, host_op
from graphdsl.host.undo import RefusedRead
from graphdsl.ir.check import diagnostics
from graphdsl.ir.nodes import Operation
from graphdsl.ir.opdef.constraints import ValueFault
from graphdsl.ir.opdef.signature import Signature
from graphdsl.ir.reference import NO_MEMORY, evaluate
from graphdsl.ir.types.dtypes import Array

Runner: TypeAlias = Callable[[Sequence[Array], RunContext], Sequence[Array]]
"""Computes an operation's outputs, or a region's results, from its operands."""


def runner(operation: Operation, signature: Signature, regions: Sequence[Runner] = ()) -> Runner:
    """The function that computes an operation. `regions` has one for each of the op's regions.

    A kernel is given those as they are, since it may call them in later runs. A reference is given
    them bound to this run.
    """
    kernel = host_op(operation) and cast(HostOp, signature.op)
    commits = signature.op.effects_of(signature.spec.attrs) == "writes"
    commits = commits and (kernel is None or kernel.COMMITS)

    def compute(operands: Sequence[Array], run: RunContext) -> Sequence[Array]:
        if kernel is None:
            calls = [functools.partial(_call, region, run) for region in regions] if regions else ()
            results = evaluate(operation, signature, operands, *calls)
        else:
            try:
                given = kernel.schema.grouped(operands, signature.spec.arity)
                results = kernel.kernel(run, operation, *given, *regions)
            except ValueFault as fault:
                if isinstance(fault, RefusedRead):
                    run.undo_log.roll_back()
                found = diagnostics.of_values(operation, signature, str(fault))
                raise fault.kind([found]) from None
            except MemoryError:
                found = diagnostics.of_values(operation, signature, NO_MEMORY)
                raise ResourceExhaustedError([found]) from None
        if commits:
            run.undo_log.commit()
        return results

    return compute


def _call(region: Runner, run: RunContext, *arguments: Array) -> Sequence[Array]:
    return region(arguments, run)
