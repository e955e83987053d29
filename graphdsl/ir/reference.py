"""Runs one operation's reference, and holds it to the op's type rule."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from graphdsl.errors import GraphError, InternalError, ResourceExhaustedError
from graphdsl.host.context import Cancellation
from graphdsl.host.op import HostOp
from graphdsl.host.resources import RefusedRead
from graphdsl.ir.check import diagnostics
from graphdsl.ir.nodes import Operation
from graphdsl.ir.opdef.constraints import ValueFault
from graphdsl.ir.opdef.signature import Signature
from graphdsl.ir.types.dtypes import Array
from graphdsl.ir.types.shapes import TensorType

Runner: TypeAlias = Callable[[Sequence[Array], Cancellation], Sequence[Array]]

_NO_MEMORY = "there is not enough memory for it"


def evaluate(
    operation: Operation, signature: Signature, operands: Sequence[Array]
) -> Sequence[Array]:
    def error(kind: type[GraphError], reason: str) -> GraphError:
        return kind([diagnostics.of_values(operation, signature, reason)])

    try:
        with np.errstate(all="ignore"):
            results = signature.compute(
                [read_only(x) if isinstance(x, np.ndarray) else x for x in operands]
            )
    except ValueFault as fault:
        raise error(fault.kind, str(fault)) from fault.__cause__
    except MemoryError:
        raise error(ResourceExhaustedError, _NO_MEMORY) from None
    except Exception as problem:
        if signature.spec.regions and isinstance(problem, GraphError):
            raise
        raise error(InternalError, f"its reference failed with {problem!r}") from problem
    if len(results) != len(signature.results) or not all(map(_fits, results, signature.results)):
        found = ", ".join(f"{array.dtype}{list(array.shape)}" for array in results)
        inferred = ", ".join(map(str, signature.results))
        raise error(InternalError, f"its reference gave {found}, but its rule says {inferred}")
    return results


def runner(operation: Operation, signature: Signature) -> Runner:
    """A function from the op's operands and the run to its results, by its kernel or reference."""

    def by_reference(operands: Sequence[Array], run: Cancellation) -> Sequence[Array]:
        return evaluate(operation, signature, operands)

    op = signature.op
    compute: Runner = by_reference
    commits = op.effects_of(signature.spec.attrs) == "writes"
    if isinstance(op, HostOp) and signature.spec.needs_state:
        compute, commits = _by_kernel(operation, signature, op), commits and op.COMMITS

    def writing(operands: Sequence[Array], run: Cancellation) -> Sequence[Array]:
        results = compute(operands, run)
        run.wrote()
        return results

    return writing if commits else compute


def _by_kernel(operation: Operation, signature: Signature, op: HostOp) -> Runner:
    grouped, arity = op.schema.grouped, signature.spec.arity

    def by_kernel(operands: Sequence[Array], run: Any) -> Sequence[Array]:
        try:
            return op.kernel(run, operation, *grouped(operands, arity))
        except ValueFault as fault:
            if isinstance(fault, RefusedRead):
                run.undo()
            raise fault.kind([diagnostics.of_values(operation, signature, str(fault))]) from None
        except MemoryError:
            found = diagnostics.of_values(operation, signature, _NO_MEMORY)
            raise ResourceExhaustedError([found]) from None

    return by_kernel


def read_only(array: Array) -> Array:
    """A view through which a reference cannot change a feed or another op's operand."""
    view = array.view()
    view.setflags(write=False)
    return view


def _fits(array: Array, type_: TensorType) -> bool:
    shape = type_.shape
    same = array.shape == shape if type_.is_static else shape.is_compatible_with(array.shape)
    return same and array.dtype == type_.dtype.dtype
