"""Runs one operation's reference, and holds it to the op's type rule."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from graphdsl.errors import GraphError, InternalError, ResourceExhaustedError
from graphdsl.ir.check import diagnostics
from graphdsl.ir.nodes import Operation
from graphdsl.ir.opdef.constraints import ValueFault
from graphdsl.ir.opdef.signature import Signature
from graphdsl.ir.types.dtypes import Array
from graphdsl.ir.types.shapes import TensorType

RegionCall: TypeAlias = Callable[..., Sequence[Array]]
"""Runs a region, from an array for each of its parameters."""

NO_MEMORY = "there is not enough memory for it"


def evaluate(
    operation: Operation, signature: Signature, operands: Sequence[Array], *regions: RegionCall
) -> Sequence[Array]:
    """The operation's results by its reference. An op with regions needs a function for each."""

    def error(kind: type[GraphError], reason: str) -> GraphError:
        return kind([diagnostics.of_values(operation, signature, reason)])

    try:
        with np.errstate(all="ignore"):
            results = signature.compute(
                [read_only(x) if isinstance(x, np.ndarray) else x for x in operands], *regions
            )
    except ValueFault as fault:
        raise error(fault.kind, str(fault)) from fault.__cause__
    except MemoryError:
        raise error(ResourceExhaustedError, NO_MEMORY) from None
    except Exception as problem:
        if signature.spec.regions and isinstance(problem, GraphError):
            raise
        raise error(InternalError, f"its reference failed with {problem!r}") from problem
    if len(results) != len(signature.results) or not all(map(_fits, results, signature.results)):
        found = ", ".join(f"{array.dtype}{list(array.shape)}" for array in results)
        inferred = ", ".join(map(str, signature.results))
        raise error(InternalError, f"its reference gave {found}, but its rule says {inferred}")
    return results


def read_only(array: Array) -> Array:
    """A view through which a reference cannot change a feed or another op's operand."""
    view = array.view()
    view.setflags(write=False)
    return view


def _fits(array: Array, type_: TensorType) -> bool:
    shape = type_.shape
    same = array.shape == shape if type_.is_static else shape.is_compatible_with(array.shape)
    return same and array.dtype == type_.dtype.dtype
