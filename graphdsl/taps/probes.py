"""Puts probes among the operations of a run. They belong to no graph, so none has to be copied."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeAlias

from graphdsl.host.op import outlives_run
from graphdsl.ir.check.inference import infer, named_results
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.opdef.signature import Spec, spec_of
from graphdsl.ir.regions import Region
from graphdsl.variables import ReadVariable, VariableOp

Watch: TypeAlias = Callable[[Output], Iterable[Spec]]
"""Gives the probes for a tensor. Equal watches share their compiled programs."""

Watches: TypeAlias = tuple[Watch, ...]


class Detached(Operation):
    """An operation that a watch adds to a run."""

    __slots__ = ()


def tapped(
    operations: list[Operation], given: Iterable[Output], watches: Watches
) -> list[Operation]:
    """The operations, each followed by its probes. Those of what is `given` come in its place."""
    if not watches:
        return operations
    shown = {op: list(op.outputs) for op in operations}
    running = set(shown)
    for x in given:
        if x.op not in running:
            shown.setdefault(x.op, []).append(x)
    found = []
    for operation in sorted(shown, key=lambda op: op.position):
        found += [operation] * (operation in running)
        found += (probe for x in shown[operation] for probe in probes(x, watches))
    return found


def probes(x: Output, watches: Watches) -> list[Operation]:
    """Those that accept the tensor's type. A variable's come after a read of it."""
    specs = dict.fromkeys(spec for watch in watches for spec in watch(x))
    reads = []
    if specs and x.op.is_a(VariableOp):
        reads = [_beside(x, spec_of(ReadVariable, {}), f"__read_{x.op.name}")]
    value = reads[0].outputs[0] if reads else x
    made = [
        _beside(value, spec, f"__dbg_{x.name}_{i}_{spec.op_class.OP_NAME}")
        for i, spec in enumerate(specs)
        if not infer(spec, (value.type,)).fault
    ]
    return [*reads, *made] if made else []


def _beside(x: Output, spec: Spec, name: str) -> Operation:
    signature, old = infer(spec, (x.type,)), x.op
    types = named_results(signature, name)
    return Detached(name, signature, (x,), types, old.env.scope, old.location, old.position)


def inside(operation: Operation, watches: Watches) -> Watches:
    """The watches for an op's regions."""
    return () if outlives_run(operation) else watches


def running(operations: Sequence[Operation], watches: Watches = ()) -> Iterator[Operation]:
    """The operations, and all that their regions may run."""
    pending, seen = [(operations, watches)], set[tuple[Region, bool]]()
    for some, outer in pending:
        yield from some
        for operation in [op for op in some if op.spec.regions]:
            own = inside(operation, outer)
            for region in operation.spec.regions:
                if (region, bool(own)) not in seen:
                    seen.add((region, bool(own)))
                    pending.append(
                        (tapped(list(region.live.operations), region.parameters, own), own)
                    )
