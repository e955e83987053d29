"""The rule for each primitive, and which ops can be lowered. Any other runs on the host."""

from collections.abc import Callable, Sequence
from typing import TypeAlias, TypeVar
from weakref import WeakKeyDictionary

from graphdsl.errors import GraphError, InternalError
from graphdsl.host.op import runs_programs
from graphdsl.ir.check.inference import expansion
from graphdsl.ir.check.unknown_rank import is_incomplete
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.opdef.constraints import Fault
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.regions import Region
from graphdsl.ir.types import dtypes
from graphdsl.lower.custom.fragments import UserRule
from graphdsl.lower.values import Value

Rule: TypeAlias = Callable[..., Value | Sequence[Value]]
"""Called with the `Lowering`, the op, the type of its first result, and a Value for each input."""
R = TypeVar("R", bound=Rule)

RULES: dict[type[Op], Rule] = {}
COMPLEX_RULES: dict[type[Op], Rule] = {}
"""The rules that take the place of those in RULES if the first operand is complex."""
USER_RULES: dict[type[Op], UserRule] = {}
"""The rules from `graphdsl.extend.lowers`, which hold for static sizes only."""
CHECKS_WHEN_EMPTY: set[type[Op]] = set()
USES_TOKEN: set[type[Op]] = set()
_devices: WeakKeyDictionary[Region, set[int | None] | None] = WeakKeyDictionary()


class StableHloLimitError(NotImplementedError):
    """A rule's refusal of what StableHLO itself cannot express."""


def is_beyond_stablehlo(error: GraphError) -> bool:
    """Whether an export was refused for a limit of StableHLO's, and not for one of ours."""
    return isinstance(error.__context__, StableHloLimitError)


def lowers(
    *op_classes: type[Op], even_if_empty: bool = False, uses_token: bool = False
) -> Callable[[R], R]:
    """Registers a function as the rule for some ops.

    A rule is not called for an empty result, unless `even_if_empty` says that it has a check to
    make there too. With `uses_token`, an exported module orders the op by StableHLO's token.
    """

    def register(rule: R) -> R:
        CHECKS_WHEN_EMPTY.update(op_classes if even_if_empty else ())
        USES_TOKEN.update(op_classes if uses_token else ())
        RULES.update(dict.fromkeys(op_classes, rule))
        return rule

    return register


def set_user_rule(op_class: type[Op], rule: UserRule) -> None:
    USER_RULES[op_class] = rule
    _devices.clear()  # a region with this op may no longer need the host


def is_host_handle(x: Output) -> bool:
    """Whether `x` stays on the host, as an iterator does. It can still pass through regions."""
    return x.dtype.is_opaque and x.dtype.referent is None and x.rank == 0


def has_known_shapes(operation: Operation) -> bool:
    """Whether the shapes of its inputs decide those of its results."""
    return not operation.signature.unnamed and all(x.rank is not None for x in operation.outputs)


def runs_on_device(operation: Operation) -> bool:
    """Whether it has a rule, or expands into ops that do, and a device can hold its tensors."""
    signature = operation.signature
    op_class = signature.spec.op_class
    if signature.spec.regions:
        given = (x for x in operation.inputs if not is_host_handle(x))
        if not all(x.dtype.fits_device for x in (*given, *operation.outputs)):
            return False
        used = [_devices_of(region) for region in signature.spec.regions]
        stays = all(each is not None and each <= {None, operation.device} for each in used)
        return stays and has_known_shapes(operation) and op_class in RULES
    if not all(type_.dtype.fits_device for type_ in signature.operands + signature.results):
        return False
    if op_class in RULES or op_class in USER_RULES:
        return True
    if not op_class.defines("expand"):
        return False
    if op_class.is_builtin() or any(map(is_incomplete, signature.operands)):
        return True  # none of ours expands into a host op, and incomplete types hide the rest
    try:
        return all(map(runs_on_device, expansion(signature).operations))
    except (Fault, InternalError):  # it may expand at static sizes only
        return True


def _devices_of(region: Region) -> set[int | None] | None:
    """The devices that its ops ask for, or None if the host must drive it."""
    if region not in _devices:
        is_static = all(
            runs_on_device(op) or can_be_called_back(op) for op in region.live.operations
        )
        _devices[region] = {op.device for op in region.live.operations} if is_static else None
    return _devices[region]


def can_be_called_back(operation: Operation) -> bool:
    """Whether a program can have the host compute it."""
    tensors = [*(x for x in operation.inputs if not is_host_handle(x)), *operation.outputs]
    plain = all(x.dtype in dtypes.NUMERIC_OR_BOOL for x in tensors)
    is_simple = not operation.spec.regions and not runs_programs(operation)
    return plain and has_known_shapes(operation) and is_simple
