"""Cuts a block into segments, each of which runs in one place as one program."""

from collections.abc import Callable, Collection, Mapping, Sequence

import attrs

from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.opdef.builtin import Const
from graphdsl.ir.opdef.signature import Body
from graphdsl.ir.traversal import Block, size_sources
from graphdsl.lower.registry import has_known_shapes, runs_on_device
from graphdsl.variables import ReadVariable


@attrs.frozen(eq=False)
class Segment:
    """A block of consecutive operations that is compiled once for each shape of its parameters.

    The parameters are the feeds and the earlier results that it reads, if only for their sizes.
    """

    parameters: Sequence[Output]
    operations: Sequence[Operation]
    results: Sequence[Output]
    device: int | None
    """The device's ordinal, or None for the host."""
    is_repeated: bool = False
    """Whether other segments are likely to differ from it only in their weights."""
    last_to_read: Collection[Output] = ()
    """The parameters that no later segment reads, whose values can be freed."""
    kept: Collection[Output] = ()
    """The variables that it must not update in place, since its step may yet be undone."""
    loop: Operation | None = None
    """Its one op beside constants, if that is a loop that waits."""
    padded_on: int | None = None
    """For a loop on the host whose sizes vary within bounds, the device to try first."""


def partition(
    block: Block,
    place: Callable[[Operation], int | None],
    repeats: Sequence[Sequence[Operation]],
    pauses: Collection[Operation] = (),
    loops: Collection[Operation] = (),
    padded: Mapping[Operation, int] | None = None,
) -> list[Segment]:
    """Cuts at each change of place, after each size that data decides, and around each repeat.

    It also cuts before each of `pauses`, at which any variable may change, and after `loops`.
    Each of `padded` gets a segment of its own, with the device to try.
    """
    padded = padded or {}
    repeat_of = {op: number for number, repeat in enumerate(repeats) for op in repeat}
    fetched = {x.op for x in block.results}
    groups: list[list[Operation]] = []
    devices: dict[Operation, int | None] = {}
    latest = None  # the place and the repeat of the last group, while more can join it
    for operation in block.operations:
        if operation in pauses or operation in padded:
            latest = None
        if operation.is_a(Const) and operation not in fetched:
            continue  # made in each segment that reads it, so that no weight passes between them
        device = place(operation)
        if operation.op_class.STAYS_WITH_INPUT and operation.device is None:
            device = devices.get(operation.inputs[0].op, device)
        devices[operation] = device
        if latest != (device, repeat_of.get(operation)):
            latest = device, repeat_of.get(operation)
            groups.append([])
        groups[-1].append(operation)
        if operation in loops or not (has_known_shapes(operation) or runs_on_device(operation)):
            latest = None
    segments, needed_later = [], set(block.results)
    bodies = _connected(groups, block, pauses, loops)
    for group, body in reversed(list(zip(groups, bodies, strict=True))):
        first, dead = group[0], set(body.parameters) - needed_later
        parts = body.parameters, body.operations, body.results
        segments.append(
            Segment(*parts, devices[first], first in repeat_of, dead, padded_on=padded.get(first))
        )
        needed_later |= dead
    return segments[::-1] or [Segment((), (), (), None)]


def _is_still_held(operation: Operation, written: dict[Output, int]) -> bool:
    """Whether a later segment may read the variable again, instead of being passed a copy."""
    return (
        operation.is_a(ReadVariable) and written.get(operation.inputs[0], -1) < operation.position
    )


def _connected(
    groups: Sequence[Sequence[Operation]],
    block: Block,
    pauses: Collection[Operation],
    loops: Collection[Operation],
) -> list[Body]:
    """The parameters, operations and results of each group. Constants and reads are repeated."""
    given, symbolic = set(block.parameters), [x for x in block.parameters if not x.type.is_static]
    home: dict[Operation, int] = {}
    wanted = dict.fromkeys(x for x in block.results if x not in given)
    written: dict[Output, int] = {}  # the position of each variable's latest write
    found, results = [], [list[Output]() for _ in groups]
    for number, group in enumerate(groups):
        home |= dict.fromkeys(group, number)
        if group[0] in pauses:
            written = dict.fromkeys((x for x in given if x.dtype.referent), group[0].position)
        if group[0] in loops:  # the executor looks at its random key, whoever else does
            wanted |= dict.fromkeys(group[0].outputs)
        again: dict[Operation, None] = {}
        carried: dict[Output, None] = {}
        for operation in group:
            sources = size_sources(operation) if operation.spec.symbols else ()
            for x in (*operation.inputs, *(x for x in sources if x.op in home)):
                if home.get(x.op) == number or x in given:
                    continue
                if x.op not in home or _is_still_held(x.op, written):
                    again[x.op] = None
                else:
                    carried[x] = wanted[x] = None
        operations = [*again, *group]
        # In the order of use, so that repeats which are alike take their parameters alike.
        read = [x for op in operations for x in op.inputs if x in given or x in carried]
        sizes = symbolic if any(operation.spec.symbols for operation in operations) else ()
        found.append(
            Body(list(dict.fromkeys([*read, *sizes, *carried])), operations, results[number])
        )
        for operation in group:
            if operation.spec.effects == "writes":
                written.update(
                    (x, operation.position) for x in operation.inputs if x.dtype.referent
                )
    for x in wanted:
        results[home[x.op]].append(x)
    return found
