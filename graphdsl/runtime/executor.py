"""Executor, which runs plans: for a session, for the regions that the host calls, and for ops."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, cast

import attrs

from graphdsl.control.scan import Scan
from graphdsl.control.while_loop import While
from graphdsl.host.context import RunContext
from graphdsl.host.kernels import Runner
from graphdsl.host.op import may_wait, outlives_run, runs_programs
from graphdsl.ir.check.specialiser import Specialiser
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.regions import Region
from graphdsl.ir.traversal import Block, running
from graphdsl.ir.types.dtypes import Array
from graphdsl.ir.types.shapes import TensorType
from graphdsl.ir.types.sizes.bindings import Bindings
from graphdsl.lower.padded.storage import NoPaddedFormError
from graphdsl.runtime import initial_values, loops
from graphdsl.runtime.background import Program, Provisional
from graphdsl.runtime.cache import Cache, ProgramCache
from graphdsl.runtime.compiler import Compiler
from graphdsl.runtime.interpreter import HostProgram
from graphdsl.runtime.locks import exclusively
from graphdsl.runtime.partition import Segment
from graphdsl.runtime.placement import Placement
from graphdsl.runtime.plan import Plan, region_plan
from graphdsl.runtime.steps import Step
from graphdsl.runtime.transactions import Transaction, transaction_of
from graphdsl.runtime.transfers import on_host
from graphdsl.runtime.variables import Variables
from graphdsl.variables import Cell

if TYPE_CHECKING:
    from graphdsl.runtime.xla.executable import Executable

T = TypeVar("T")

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
    compiler: Compiler
    programs: Cache[Any] = attrs.field(factory=lambda: ProgramCache(_MOST_PROGRAMS))
    """Keyed by a plan and input shapes. The segments of one plan share an entry if they can."""

    def run(
        self,
        plan: Plan,
        feeds: Sequence[Any],
        run: RunContext,
        deliver: Callable[[Sequence[Any]], Any] | None = None,
    ) -> Any:
        """Runs a plan on an array for each feed, and returns an array for each result.

        `deliver` makes of those what is returned instead. If it fails, no item is lost.
        """
        if plan.steps:
            return self.transact(
                plan, run, lambda inner: self._run_in_steps(plan, feeds, inner, deliver)
            )
        if plan.host_ops:
            run = attrs.evolve(run, notes={})
            with _resources_told(plan, run):
                results = self._run_locked(plan, feeds, run)
        elif plan.implicit:
            results = self._run_locked(plan, feeds, run)
        elif plan.only_segment:  # as run_segments would, but a tiny call feels one more frame
            results = self._run_segment(plan, plan.only_segment, feeds, run)
        else:
            results = self.run_segments(plan, feeds, run)
        return deliver(results) if deliver else results

    def transact(self, plan: Plan | None, run: RunContext, work: Callable[[RunContext], T]) -> T:
        """Calls `work` with the context of a run that may wait."""
        transaction = Transaction(
            remembers_calls=bool(plan and plan.conduct and plan.conduct.waits_after_call),
            can_pause=self.placement.shared_grid is None,  # processes must keep in step
        )
        return transaction.run(work, run)

    def run_region(self, plan: Plan, inputs: Sequence[Any], run: RunContext) -> Sequence[Any]:
        """Runs a plan whose variables, if it has any, the caller holds."""
        if not plan.steps:
            return self.run_segments(plan, inputs, run)
        return self.transact(plan, run, lambda inner: self._run_steps(plan, inputs, inner))

    def _run_locked(self, plan: Plan, feeds: Sequence[Any], run: RunContext) -> Sequence[Any]:
        cells = initial_values.ready_cells(self, plan, run)
        return exclusively(cells, run, self._run_with_variables, plan, feeds, run)

    def _run_in_steps(
        self,
        plan: Plan,
        feeds: Sequence[Any],
        run: RunContext,
        deliver: Callable[[Sequence[Any]], Any] | None,
    ) -> Any:
        transaction, variables = transaction_of(run), self.variables
        assert plan.conduct
        with _resources_told(plan, run):
            cells = initial_values.ready_cells(self, plan, run.apart())
            if plan.conduct.takes and any(map(runs_programs, plan.host_ops)):
                cells.append(variables.of_ops)
            given = dict(zip(plan.parameters[len(feeds) :], plan.implicit, strict=True))
            transaction.lock(cells, [variables.cells[given[x]] for x in plan.conduct.written], run)
            results = self._run_with_variables(plan, feeds, run)
            transaction.unlock(run)
        return deliver(results) if deliver else results

    def _run_with_variables(
        self, plan: Plan, feeds: Sequence[Any], run: RunContext
    ) -> Sequence[Any]:
        variables, number = self.variables, 0
        if len(plan.variables) < len(plan.implicit):  # the run draws random numbers
            # A feed that is refused must leave the random sequence where it was.
            self._check_shapes(plan, [*feeds, *variables.supply(plan, 0)])
            if plan.steps:
                first = next(op for op in plan.host_ops if may_wait(op))
                transaction_of(run).draw = draw = variables.draw_for(first.name)
                number = draw.number
            else:
                number = variables.next_draw()
        inputs = [*feeds, *variables.supply(plan, number)]
        results = (self._run_steps if plan.steps else self.run_segments)(plan, inputs, run)
        return [on_host(x.value) if type(x) is Cell else x for x in results]

    def run_segments(self, plan: Plan, inputs: Sequence[Any], run: RunContext) -> Sequence[Any]:
        """Runs each segment in turn, from a value for each of the plan's parameters."""
        if plan.only_segment:
            return self._run_segment(plan, plan.only_segment, inputs, run)
        self._check_shapes(plan, inputs)
        values = dict(zip(plan.parameters, inputs, strict=True))
        self._advance(plan, plan.segments, values, run)
        return [values[x] for x in plan.results]

    def _run_steps(self, plan: Plan, inputs: Sequence[Any], run: RunContext) -> Sequence[Any]:
        """The same, with each step done whole or not at all."""
        transaction = transaction_of(run)
        if len(plan.steps) == 1 and not plan.steps[0].has_steps:
            work = functools.partial(self.run_segments, plan, inputs, run)
            return transaction.attempt(work, run, plan.steps[0])
        self._check_shapes(plan, inputs)
        values = dict(zip(plan.parameters, inputs, strict=True))

        def attempted(step: Step) -> dict[Output, Any]:
            return self._advance(plan, step.segments, dict(values), run)

        for step in plan.steps:
            if step.has_steps:
                self._advance(plan, step.segments, values, run)
            else:
                values = transaction.attempt(functools.partial(attempted, step), run, step)
        return [values[x] for x in plan.results]

    def _advance(
        self, plan: Plan, segments: Sequence[Segment], values: dict[Output, Any], run: RunContext
    ) -> dict[Output, Any]:
        """Runs some segments, and returns `values` with their results added."""
        for segment in segments:
            dead = segment.last_to_read
            given = [values.pop(x) if x in dead else values[x] for x in segment.parameters]
            if plan.conduct and plan.conduct.has_waiting_loop:
                transaction_of(run).touch(given)
            if segment.loop:
                program = cast("HostProgram | Executable", self._found(plan, segment, given, run))
                results = loops.run_loop(segment, program, given, run)
            else:
                results = self._run_segment(plan, segment, given, run)
            values.update(zip(segment.results, results, strict=True))
        return values

    def _run_segment(
        self, plan: Plan, segment: Segment, inputs: Sequence[Any], run: RunContext
    ) -> Sequence[Any]:
        program: Program | None = self.programs.entry(plan, *map(_shape, inputs)).get(segment)
        if program is None:
            program = self._found(plan, segment, inputs, run)
        if program.device_lock is None:
            return program.run(inputs, run)
        return exclusively([program.device_lock], run, program.run, inputs, run)

    def _found(
        self, plan: Plan, segment: Segment, inputs: Sequence[Any], run: RunContext
    ) -> Program:
        program = self._program(plan, segment, inputs)
        run.check(segment)  # the compile may have taken long
        return program

    def _program(self, plan: Plan, segment: Segment, inputs: Sequence[Any]) -> Program:
        """The segment's program for the shapes of `inputs`, compiled if they are new."""

        def interpreted(outer: Plan, specialiser: Specialiser) -> Program:
            regions = functools.partial(_region, outer, segment, specialiser.sizes, self.placement)
            return HostProgram(segment, specialiser, regions)

        def compiled() -> Program:
            specialiser = self._specialiser(plan, segment, inputs)
            if segment.padded_on is not None:
                specialiser.check(segment)
                with contextlib.suppress(NoPaddedFormError):
                    return self.compiler.job(
                        plan, segment, specialiser, segment.padded_on
                    ).program()
            if segment.device is None:
                return interpreted(plan, specialiser)
            job = self.compiler.job(plan, segment, specialiser, segment.device)
            if (
                job.is_compiled
                or not self.placement.is_auto
                or not _may_start_on_host(plan, segment)
            ):
                return job.program()
            own = self._specialiser(plan, segment, inputs)  # the compile uses the other
            first = interpreted(attrs.evolve(plan, is_host_only=True), own)
            return Provisional(first, job.program, self.compiler.background)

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

    def close(self) -> None:
        self.programs.close()
        self.compiler.close()
        self.variables.close()
        self.placement.close()


def _may_start_on_host(plan: Plan, segment: Segment) -> bool:
    """A loop could take far longer in NumPy than its compile, and cannot switch on the way."""
    return not plan.steps and not any(op.is_a(While, Scan) for op in running(segment.operations))


def _region(
    outer: Plan,
    segment: Segment,
    sizes: Bindings,
    placement: Placement,
    owner: Operation,
    region: Region,
) -> Runner:
    """The function by which the host calls a region. It plans on the first call, if any.

    It does not refer to the executor, since that cycle would keep a dropped session's variables.
    """
    plan = functools.cache(
        lambda: region_plan(region, owner, outer, segment.kept, sizes, placement)
    )
    is_apart, is_turn = outlives_run(owner), owner is segment.loop

    def call(arguments: Sequence[Array], run: RunContext) -> list[Array]:
        executor = executor_of(run)
        run.check(region)
        if is_apart:
            results = executor.run_region(plan(), arguments, run)
        elif is_turn:
            steps = functools.partial(executor._run_steps, plan(), arguments, run)
            results = loops.run_turn(owner, region, steps, run)
        elif run.ledger and run.ledger.is_between_steps:  # the op has steps inside
            results = executor._run_steps(plan(), arguments, run)
        else:
            results = executor.run_segments(plan(), arguments, run)
        return [on_host(x, None) for x in results]

    return call


def _resources_told(plan: Plan, run: RunContext) -> contextlib.AbstractContextManager[object]:
    """The block in which the resources of the plan's ops take part in a run."""
    if not plan.resources:
        return contextlib.nullcontext()
    with contextlib.ExitStack() as stack:
        for kind in plan.resources:
            stack.enter_context(run.resources[kind].during(plan, run))
        return stack.pop_all()


def executor_of(run: RunContext) -> Executor:
    """The executor of the session that a run belongs to."""
    executor: Executor = run.resources.executor
    return executor
