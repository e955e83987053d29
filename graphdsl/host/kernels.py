"""Runs one operation on the host, by its kernel or else by its reference."""

import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias, cast

from graphdsl.errors import ResourceExhaustedError
from graphdsl.host.context import RunContext
from graphdsl.host.op import HostOp, RefusedRead, host_op, role_of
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
    acts = signature.op.effects_of(signature.spec.attrs) == "writes"
    seals = role_of(operation) == "changes"

    def by_kernel(operands: Sequence[Array], run: RunContext) -> Sequence[Array]:
        assert kernel
        try:
            given = kernel.schema.grouped(operands, signature.spec.arity)
            results = kernel.kernel(run, operation, *given, *regions)
        except ValueFault as fault:
            error = fault.kind([diagnostics.of_values(operation, signature, str(fault))])
            raise (run.blameless(error) if isinstance(fault, RefusedRead) else error) from None
        except MemoryError:
            found = diagnostics.of_values(operation, signature, NO_MEMORY)
            raise ResourceExhaustedError([found]) from None
        if seals and run.ledger:
            run.ledger.seal()
        return results

    def by_reference(operands: Sequence[Array], run: RunContext) -> Sequence[Array]:
        if regions:
            calls = [functools.partial(_call, region, run) for region in regions]
            return evaluate(operation, signature, operands, *calls)
        if run.ledger is None:
            return evaluate(operation, signature, operands)
        call = functools.partial(run.interruptibly, evaluate, operation, signature, operands)
        is_remembered = acts and run.ledger.remembers_calls and not operation.writes_variable
        results = run.ledger.once(operation, call, _digest(operands)) if is_remembered else call()
        if acts:
            run.ledger.acted()
        return results

    return by_kernel if kernel else by_reference


def _digest(operands: Sequence[Array]) -> int:
    return hash(tuple(tuple(x.flat) if x.dtype.hasobject else x.tobytes() for x in operands))


def _call(region: Runner, run: RunContext, *arguments: Array) -> Sequence[Array]:
    return region(arguments, run)
