"""Finds the operations that some fetches need, given the feeds."""

import operator
from collections.abc import Collection, Iterable

from graphdsl.errors import InvalidArgumentError, ValidationError
from graphdsl.ir.check import validation
from graphdsl.ir.locations import run_site
from graphdsl.ir.mesh import Mesh
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.opdef.builtin import Placeholder, Provided
from graphdsl.ir.types.sizes.dims import symbols_in


def declared_symbols(outputs: Iterable[Output]) -> set[str]:
    return {name for x in outputs if x.rank for size in x.shape for name in symbols_in(size)}


def size_sources(operation: Operation, given: Collection[str] = ()) -> list[Output]:
    """The outputs that give their values to the unnamed sizes in the op's attributes."""
    names = (name for name in operation.signature.spec.symbols if name not in given)
    found = (operation.env.source_of(name) for name in sorted(names))
    return [output for output in found if output is not None]


def needed(
    fetches: Iterable[Output | Operation], feeds: Collection[Output], initial_values: bool = True
) -> list[Operation]:
    """The operations that the fetches need, in order. A run does without `initial_values`."""
    fed, given = set(feeds), declared_symbols(feeds)

    def is_fed(operation: Operation) -> bool:
        return bool(operation.outputs) and fed.issuperset(operation.outputs)

    pending = [x.op for x in fetches if isinstance(x, Output) and x not in fed]
    pending += [op for op in fetches if isinstance(op, Operation) and not is_fed(op)]
    found = set()
    while pending:
        operation = pending.pop()
        if operation in found:
            continue
        found.add(operation)
        if (
            not initial_values
            and operation.signature.spec.effects == "reads"
            and is_provided(operation)
        ):
            continue
        for x in operation.inputs:
            if x not in fed:
                pending.append(x.op)
        if operation.scope.control_dependencies:
            pending += [each for each in operation.control_inputs if not is_fed(each)]
        if operation.signature.spec.symbols:
            pending += [x.op for x in size_sources(operation, given) if x not in fed]
    return sorted(found, key=operator.attrgetter("position"))


def prune(
    fetches: Iterable[Output | Operation], feeds: Collection[Output], mesh: Mesh | None = None
) -> list[Operation]:
    """The operations that a run executes, validated and in order."""
    operations = needed(fetches, feeds, initial_values=False)
    if found := validation.faults(operations, mesh):
        raise ValidationError(found)
    missing = [op for op in operations if op.signature.spec.op_class is Placeholder]
    if missing:
        raise InvalidArgumentError(
            op.site.diagnostic(
                op.name, f"this placeholder, {op.outputs[0].type}, must be fed", run_site()
            )
            for op in missing
        )
    return operations


def is_provided(operation: Operation) -> bool:
    return issubclass(operation.signature.spec.op_class, Provided)
