"""Executor, which runs plans: for a session, for the regions that the host calls, and for ops."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import attrs

from graphdsl.host.context import RunContext
from graphdsl.host.kernels import Runner
from graphdsl.ir.check.specialiser import Specialiser
from graphdsl.ir.nodes import Operation
from graphdsl.ir.regions import Region
from graphdsl.ir.traversal import Block
from graphdsl.ir.types.dtypes import Array
from graphdsl.ir.types.shapes import TensorType
from graphdsl.ir.types.sizes.bindings import Bindings
from graphdsl.runtime import initial_values
from graphdsl.runtime.cache import Cache
from graphdsl.runtime.interpreter import HostProgram
from graphdsl.runtime.locks import exclusively
from graphdsl.runtime.partition import Segment
from graphdsl.runtime.placement import Placement
from graphdsl.runtime.plan import Plan, region_plan
from graphdsl.runtime.recompiles import Recompiles
from graphdsl.runtime.transactions import transaction
from graphdsl.runtime.transfers import on_host
from graphdsl.runtime.variables import Variables
from graphdsl.variables import Cell

if TYPE_CHECKING:
    from graphdsl.runtime.xla.executable import Executable

Program: TypeAlias = "HostProgram | Executable"

_MOST_PROGRAMS = 256
_CHECKED = "checked"
_shape = operator.attrgetter("shape")


@attrs.frozen(eq=False)
class Executor:
    """A session's devices, variables and compiled programs.

    It refers to neither the session nor its resources, which come with each run. So a dataset's
    thread can hold it without keeping alive a session that its user has dropped.
    """

    placement: Placement
    variables: Variables
    programs: Cache[Any] = attrs.field(factory=lambda: Cache(_MOST_PROGRAMS))
    """Keyed by a plan and input shapes. The segments of one plan share an entry if they can."""
    recompiles: Recompiles = attrs.field(factory=Recompiles)

    def run(self, plan: Plan, feeds: Sequence[Any], run: RunContext) -> Sequence[Any]:
        """Runs a plan on an array for each feed, and returns an array for each result."""
        if not plan.implicit and not plan.host_ops:
            if plan.only_segment:
                return self._run_segment(plan, plan.only_segment, feeds, run)
            return self.run_segments(plan, feeds, run)
        with transaction(plan, run) as inner:
            cells = initial_values.ready_cells(self, plan, inner)
            return exclusively(cells, inner, self._run_with_variables, plan, feeds, inner)

    def _run_with_variables(
        self, plan: Plan, feeds: Sequence[Any], run: RunContext
    ) -> Sequence[Any]:
        variables, number = self.variables, 0
        if len(plan.variables) < len(plan.implicit):  # the run draws random numbers
            # A feed that is refused must leave the random sequence where it was.
            self._check_shapes(plan, [*feeds, *variables.supply(plan, 0)])
            number = variables.next_draw()
        results = self.run_segments(plan, [*feeds, *variables.supply(plan, number)], run)
        return [on_host(x.value) if type(x) is Cell else x for x in results]

    def run_segments(self, plan: Plan, inputs: Sequence[Any], run: RunContext) -> Sequence[Any]:
        """Runs each segment in turn, from a value for each of the plan's parameters."""
        if plan.only_segment:
            return self._run_segment(plan, plan.only_segment, inputs, run)
        self._check_shapes(plan, inputs)
        values = dict(zip(plan.parameters, inputs, strict=True))
        for segment in plan.segments:
            dead = segment.last_to_read
            given = [values.pop(x) if x in dead else values[x] for x in segment.parameters]
            values.update(
                zip(segment.results, self._run_segment(plan, segment, given, run), strict=True)
            )
        return [values[x] for x in plan.results]

    def _run_segment(
        self, plan: Plan, segment: Segment, inputs: Sequence[Any], run: RunContext
    ) -> Sequence[Any]:
        program: Program | None = self.programs.entry(plan, *map(_shape, inputs)).get(segment)
        if program is None:
            program = self._program(plan, segment, inputs)
            run.check()
        if program.device_lock is None:
            return program.run(inputs, run)
        return exclusively([program.device_lock], run, program.run, inputs, run)

    def _program(self, plan: Plan, segment: Segment, inputs: Sequence[Any]) -> Program:
        """The segment's program for the shapes of `inputs`, compiled if they are new."""

        def compiled() -> Program:
            specialiser = self._specialiser(plan, segment, inputs)
            if segment.device is None:
                regions = functools.partial(self._region, plan, specialiser.sizes)
                return HostProgram(segment, specialiser, regions)
            program = self.placement.device(segment.device).compile(
                segment, specialiser, plan.bodies
            )
            self.recompiles.note(segment, specialiser.inputs)
            return program

        program: Program = self.programs.make((plan, *map(_shape, inputs)), segment, compiled)
        return program

    def _specialiser(self, plan: Plan, block: Block, inputs: Sequence[Any]) -> Specialiser:
        pairs = zip(block.parameters, inputs, strict=True)
        types = {x: TensorType(x.dtype, value.shape) for x, value in pairs}
        return Specialiser(types, plan.sizes, self.placement.mesh)

    def _check_shapes(self, plan: Plan, inputs: Sequence[Any]) -> None:
        """Raises for whatever the shapes of the inputs rule out, before any segment has run."""
        if plan.only_segment:
            self._program(plan, plan.only_segment, inputs)
        else:
            key = plan, *map(_shape, inputs)
            self.programs.make(
                key, _CHECKED, lambda: self._specialiser(plan, plan, inputs).check(plan)
            )

    def _region(self, outer: Plan, sizes: Bindings, owner: Operation, region: Region) -> Runner:
        """The function by which the host calls a region. It plans on the first call, if any."""
        plan = functools.cache(lambda: region_plan(region, owner, outer, sizes, self.placement))

        def call(arguments: Sequence[Array], run: RunContext) -> list[Array]:
            run.check()
            return [on_host(x, None) for x in self.run_segments(plan(), arguments, run)]

        return call

    def close(self) -> None:
        self.programs.close()
        self.variables.close()
        self.placement.close()


def executor_of(run: RunContext) -> Executor:
    """The executor of the session that a run belongs to."""
    executor: Executor = run.resources.executor
    return executor
