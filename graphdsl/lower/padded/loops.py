"""Which loops are worth lowering with padding."""

from graphdsl.control.scan import Scan
from graphdsl.control.while_loop import While
from graphdsl.ir.nodes import Operation
from graphdsl.ir.opdef.builtin import AsSize, Parameter
from graphdsl.ir.traversal import running, symbols_of_types
from graphdsl.ir.types.sizes import limits
from graphdsl.ir.types.sizes.dims import to_poly
from graphdsl.lower.registry import RULES, can_be_called_back, has_known_shapes, runs_on_device


def is_bounded_loop(operation: Operation) -> bool:
    """Whether it is a loop that decides sizes, each with a bound, and that one device could run.

    Only lowering it at the sizes of a run shows whether it can.
    """
    if not operation.is_a(While, Scan) or has_known_shapes(operation):
        return False
    if not all(_fits(op) and op.device in (None, operation.device) for op in running([operation])):
        return False
    outer = operation.spec.symbols | symbols_of_types(x.type for x in operation.inputs)
    sizes = (to_poly(size) for x in operation.outputs for size in x.shape)
    ends = (limits.ends_without(size, lambda name: name not in outer) for size in sizes)
    return all(high is not None for _, high in ends)


def _fits(operation: Operation) -> bool:
    tensors = *operation.inputs, *operation.outputs
    if not all(x.rank is not None and x.dtype.fits_device for x in tensors):
        return False
    if operation.spec.regions:
        return operation.op_class in RULES
    return (
        operation.is_a(Parameter, AsSize)
        or runs_on_device(operation)
        or can_be_called_back(operation)
    )
