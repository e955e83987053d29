"""Which ops can be lowered. Any other runs on the host, by its reference."""

from weakref import WeakKeyDictionary

from graphdsl.errors import InternalError
from graphdsl.host.op import runs_programs
from graphdsl.ir.check.inference import expansion
from graphdsl.ir.check.unknown_rank import is_incomplete
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.opdef.constraints import Fault
from graphdsl.ir.regions import Region
from graphdsl.ir.types import dtypes
from graphdsl.lower.builder import RULES

_devices: WeakKeyDictionary[Region, set[int | None] | None] = WeakKeyDictionary()


def fits_device(x: Output) -> bool:
    return x.type.dtype in dtypes.NUMBER_OR_BOOL or x.type.dtype.referent is not None


def is_host_handle(x: Output) -> bool:
    """Such as an iterator. It can pass through a program's regions to the ops that they call."""
    return x.type.dtype.kind == "opaque" and x.type.dtype.referent is None and x.rank == 0


def has_known_shapes(operation: Operation) -> bool:
    """Whether the shapes of its inputs decide those of its results."""
    return not operation.signature.unnamed and all(x.rank is not None for x in operation.outputs)


def runs_on_device(operation: Operation) -> bool:
    signature = operation.signature
    op_class = signature.spec.op_class
    given = [x for x in operation.inputs if not (signature.spec.regions and is_host_handle(x))]
    if not all(map(fits_device, [*given, *operation.outputs])):
        return False
    if signature.spec.regions:
        used = [_devices_of(region) for region in signature.spec.regions]
        stays = all(each is not None and each <= {None, operation.device} for each in used)
        return stays and has_known_shapes(operation) and op_class in RULES
    if op_class in RULES or not op_class.defines("expand"):
        return op_class in RULES
    if op_class.is_builtin() or any(map(is_incomplete, signature.operands)):
        return True  # none of ours expands into a host op, and a vague one cannot be asked
    try:
        return all(map(runs_on_device, expansion(signature).operations))
    except (Fault, InternalError):  # it may expand at static sizes only
        return True


def _devices_of(region: Region) -> set[int | None] | None:
    """The devices that its ops ask for, or None if the host must drive it."""
    if region not in _devices:
        is_static = all(
            runs_on_device(op) or _can_be_called_back(op) for op in region.live.operations
        )
        _devices[region] = {op.device for op in region.live.operations} if is_static else None
    return _devices[region]


def _can_be_called_back(operation: Operation) -> bool:
    tensors = [*(x for x in operation.inputs if not is_host_handle(x)), *operation.outputs]
    plain = all(x.dtype in dtypes.NUMBER_OR_BOOL for x in tensors)
    is_simple = not operation.spec.regions and not runs_programs(operation)
    return plain and has_known_shapes(operation) and is_simple
