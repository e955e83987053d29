"""Plan, the record of what a run executes and where, and `make_plan`, which works one out."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TypeAlias

import attrs

from graphdsl.host.op import host_op, may_wait, outlives_run, resources_of
from graphdsl.host.resources import Resource
from graphdsl.ir.check.validation import prune
from graphdsl.ir.graph import Graph
from graphdsl.ir.nodes import Operation, Output, label
from graphdsl.ir.opdef.builtin import ImplicitInput
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.opdef.signature import Body
from graphdsl.ir.regions import Region
from graphdsl.ir.text.printer import Writer
from graphdsl.ir.traversal import Block, Bodies, running
from graphdsl.ir.types.sizes.bindings import Bindings
from graphdsl.passes.repeats import repeated_blocks
from graphdsl.runtime.conduct import Conduct, Conducts, region_arguments
from graphdsl.runtime.partition import Segment, partition
from graphdsl.runtime.placement import Placement
from graphdsl.runtime.steps import Division, Step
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
    steps: Sequence[Step]
    """The segments in groups that are done whole or not at all, if the run may wait."""
    conduct: Conduct | None
    """What it does that matters to a run which may wait, or None if its run never does."""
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


def on_variables_of(graph: Graph, plan: Plan) -> Plan:
    """The plan of an edited copy of `graph`, changed to use that graph's own variables."""
    own = {op: graph.operation(op.name) for op in plan.variables}
    implicit = [own.get(op, op) for op in plan.implicit]
    return attrs.evolve(plan, implicit=implicit, variables=list(own.values()))


def region_plan(
    region: Region,
    owner: Operation,
    outer: Plan,
    kept: Collection[Output],
    sizes: Bindings,
    placement: Placement,
) -> Plan:
    """The plan of a region that the host calls. `kept` is that of the segment that calls it."""
    prune(region.ends, region.parameters, placement.mesh)  # for the faults that it raises
    bodies = {} if outlives_run(owner) else outer.bodies
    # A program that asks for an element holds its device, so what makes the element must need none.
    is_host_only = outer.is_host_only or (outlives_run(owner) and placement.runs_one_program)
    block, inner = bodies.get(region, region.live), None
    if outer.steps and not outlives_run(owner):
        inner = [x for x, given in dict(region_arguments(owner))[region].items() if given in kept]
    return _partitioned(
        block, bodies, placement, region.ends, (), not bodies, is_host_only, sizes, inner
    )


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
    kept: Collection[Output] | None = None,
) -> Plan:
    """`kept` is given for a region of a run that may wait: the variables that its step keeps."""
    host_ops = [
        op for op in running(block.operations, bodies) if op.spec.needs_state and host_op(op)
    ]
    may_repeat &= placement.reuses_blocks and not is_host_only
    repeats = repeated_blocks(block.operations) if may_repeat else []
    waits = kept is not None or any(map(may_wait, host_ops))
    conducts = Conducts(bodies)
    division = Division(block.operations if waits else (), conducts)

    def place(operation: Operation) -> int | None:
        return None if is_host_only or operation in division.on_host else placement.place(operation)

    # A padded loop has no probes, and cannot be left between its turns.
    free = () if is_host_only or bodies else block.operations
    tried = ((op, placement.place_padded(op)) for op in free if op not in division.pauses)
    padded = {op: device for op, device in tried if device is not None}
    segments = partition(block, place, repeats, division.pauses, division.loops, padded)
    is_whole = len(segments) == 1 and len(segments[0].results) == len(block.results)
    if is_whole := is_whole and not division.pauses:
        segments = [attrs.evolve(segments[0], parameters=block.parameters)]
    if steps := division.steps(segments, kept or ()) if waits else []:
        segments = [segment for step in steps for segment in step.segments]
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
        steps=steps,
        conduct=conducts.of_all(block.operations) if waits else None,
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
    if segment.padded_on is not None:
        place = f"device {segment.padded_on} with padding, or else on the host"
    heading = f"  on {place}, from {_listed(segment.parameters)} to {_listed(segment.results)}"
    return "\n".join([heading, *Writer().lines(segment.operations, "    ")])
