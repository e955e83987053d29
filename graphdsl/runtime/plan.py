"""Plan, the record of what a run executes and where, and `make_plan`, which works one out."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import attrs

from graphdsl.host.op import host_op, outlives_run, resources_of
from graphdsl.host.resources import Resource
from graphdsl.ir.check.validation import prune
from graphdsl.ir.nodes import Operation, Output, label
from graphdsl.ir.opdef.builtin import ImplicitInput
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.opdef.signature import Body
from graphdsl.ir.regions import Region
from graphdsl.ir.text.printer import Writer
from graphdsl.ir.traversal import Block, Bodies, running
from graphdsl.ir.types.sizes.bindings import Bindings
from graphdsl.passes.repeats import repeated_blocks
from graphdsl.runtime.partition import Segment, partition
from graphdsl.runtime.placement import Placement
from graphdsl.variables import VariableOp

PlanPass: TypeAlias = Callable[[Block], Sequence[Operation]]
"""Returns a block's operations with others added. Passes that are equal share their plans."""


@attrs.frozen
class Alias:
    """A result that is a feed, passed on by ops that may each hand back the same array."""

    feed: int
    ops: Sequence[Op]
    result: int


@attrs.frozen(eq=False, repr=False)
class Plan:
    """The segments that lead from some feeds to some fetches. It holds no value and no program.

    Its parameters are the feeds, and then the outputs of the `implicit` ops.
    """

    feeds: Sequence[Output]
    fetches: Sequence[Output | Operation]
    implicit: Sequence[Operation]
    """The variables and random keys, whose values the executor supplies."""
    parameters: Sequence[Output]
    operations: Sequence[Operation]
    results: Sequence[Output]
    segments: Sequence[Segment]
    only_segment: Segment | None
    """The segment that takes all the parameters and gives all the results, if one does."""
    bodies: Bodies
    """The block that each region runs, for those regions that went through a pass."""
    host_ops: Sequence[Operation]
    """The ops that need the session's resources, in regions too."""
    resources: Sequence[type[Resource]]
    variables: Sequence[Operation]
    writes_variables: bool
    aliases: Sequence[Alias]
    is_host_only: bool
    sizes: Bindings | None
    """For a region's plan, the values that the sizes have outside it."""

    def __repr__(self) -> str:
        return "\n".join([f"plan from {_listed(self.parameters)}", *map(_printed, self.segments)])


def make_plan(
    feeds: Sequence[Output],
    fetches: Sequence[Output | Operation],
    placement: Placement,
    passes: Sequence[PlanPass] = (),
) -> Plan:
    """Prunes the graph to what the fetches need, validates that, applies the passes, and cuts."""
    needed = prune(fetches, feeds, placement.mesh)
    implicit = [op for op in needed if op.is_a(ImplicitInput)]
    block = Body(
        [*feeds, *(op.outputs[0] for op in implicit)],
        [op for op in needed if not op.is_a(ImplicitInput)] if implicit else needed,
        [x for x in fetches if isinstance(x, Output)],
    )
    bodies: dict[Region, Block] = {}
    block = _apply_passes(passes, block, bodies)
    return _partitioned(block, bodies, placement, fetches, implicit, may_repeat=not passes)


def region_plan(
    region: Region, owner: Operation, outer: Plan, sizes: Bindings, placement: Placement
) -> Plan:
    """The plan of a region that the host calls, because its op cannot be lowered."""
    prune(region.ends, region.parameters, placement.mesh)  # for the faults that it raises
    bodies = {} if outlives_run(owner) else outer.bodies
    is_host_only = outer.is_host_only or outlives_run(owner)
    block = bodies.get(region, region.live)
    return _partitioned(block, bodies, placement, region.ends, (), not bodies, is_host_only, sizes)


def _apply_passes(passes: Sequence[PlanPass], block: Block, bodies: dict[Region, Block]) -> Body:
    """The block after the passes. What they make of each of its regions goes into `bodies`."""
    body = Body(block.parameters, block.operations, block.results)
    for each in passes:
        body = attrs.evolve(body, operations=each(body))
    for operation in body.operations if passes else ():
        for region in () if outlives_run(operation) else operation.spec.regions:
            if region not in bodies:
                bodies[region] = _apply_passes(passes, region.live, bodies)
    return body


def _partitioned(
    block: Block,
    bodies: Bodies,
    placement: Placement,
    fetches: Sequence[Output | Operation],
    implicit: Sequence[Operation],
    may_repeat: bool,
    is_host_only: bool = False,
    sizes: Bindings | None = None,
) -> Plan:
    host_ops = [
        op for op in running(block.operations, bodies) if op.spec.needs_state and host_op(op)
    ]
    if not any(x.dtype.referent for x in block.parameters):
        is_host_only |= any(op.SERVES_PROGRAMS for op in map(host_op, host_ops) if op)
    # A program that waits for an item holds its device, so what supplies the item must need none.
    is_host_only &= placement.runs_one_program
    may_repeat &= placement.reuses_blocks and not is_host_only
    repeats = repeated_blocks(block.operations) if may_repeat else []
    segments = partition(block, (lambda op: None) if is_host_only else placement.place, repeats)
    is_whole = len(segments) == 1 and len(segments[0].results) == len(block.results)
    if is_whole:
        segments = [attrs.evolve(segments[0], parameters=block.parameters)]
    feeds = block.parameters[: len(block.parameters) - len(implicit)]
    return Plan(
        feeds=feeds,
        fetches=fetches,
        implicit=implicit,
        parameters=block.parameters,
        operations=block.operations,
        results=block.results,
        segments=segments,
        only_segment=segments[0] if is_whole else None,
        bodies=bodies,
        host_ops=host_ops,
        resources=resources_of(host_ops),
        variables=[op for op in implicit if op.is_a(VariableOp)],
        writes_variables=any(op.writes_variable for op in block.operations),
        aliases=list(_aliases(feeds, block.results)),
        is_host_only=is_host_only,
        sizes=sizes,
    )


def _aliases(feeds: Sequence[Output], results: Sequence[Output]) -> Iterator[Alias]:
    positions = {x: position for position, x in enumerate(feeds)}
    for position, fetched in enumerate(results):
        x, ops = fetched, []
        while x not in positions and x.op.op_class.defines("aliases_input"):
            ops.append(x.op.signature.op)
            x = x.op.inputs[0]
        if ops and x in positions:
            yield Alias(positions[x], ops, position)


def _listed(tensors: Sequence[Output]) -> str:
    return f"({', '.join(map(label, tensors))})"


def _printed(segment: Segment) -> str:
    place = "the host" if segment.device is None else f"device {segment.device}"
    heading = f"  on {place}, from {_listed(segment.parameters)} to {_listed(segment.results)}"
    return "\n".join([heading, *Writer().lines(segment.operations, "    ")])
