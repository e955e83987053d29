"""Gives variables their initial values, each when a run first needs it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from graphdsl.array.sharding import sharding_of
from graphdsl.host.context import RunContext
from graphdsl.ir.graph import Graph
from graphdsl.ir.nodes import Operation
from graphdsl.ir.opdef.builtin import Const
from graphdsl.ir.traversal import needed, predecessors
from graphdsl.ir.types.dtypes import Array
from graphdsl.runtime.locks import exclusively
from graphdsl.runtime.plan import Plan, make_plan
from graphdsl.runtime.transfers import on_host
from graphdsl.runtime.variables import Copies
from graphdsl.variables import Cell, VariableOp, stored_as

if TYPE_CHECKING:
    from graphdsl.runtime.executor import Executor


def ready_cells(executor: Executor, plan: Plan, run: RunContext) -> list[Cell]:
    """Returns the cells of a plan's variables, having initialised any that have no value.

    If the plan writes, it also initialises the variables whose initial values read others.
    """
    variables = executor.variables
    cells = list(map(variables.cells.__getitem__, plan.variables))
    if any(cell.value is None for cell in cells):
        initialise(executor, plan.variables, run)
    if plan.writes_variables and isinstance(graph := plan.variables[0].env, Graph):
        copies = variables.copies.get(graph) or variables.copies.setdefault(graph, Copies(graph))
        if waiting := copies.waiting():
            initialise(executor, waiting, run)
            copies.drop(waiting)
    return cells


def snapshot(
    executor: Executor,
    variables: Sequence[Operation],
    run: RunContext,
    also: Callable[[], None] = lambda: None,
) -> tuple[dict[Operation, Array], int]:
    """Returns the variables' values and the number of draws, read while no run can write.

    `also` is called under the same locks.
    """
    initialise(executor, variables, run)
    cells = {op: executor.variables.cells[op] for op in variables}

    def read() -> tuple[dict[Operation, Array], int]:
        also()
        return {op: on_host(cell.value) for op, cell in cells.items()}, executor.variables.draws

    return exclusively([*cells.values(), executor.variables.of_ops], run, read)


def initialise(executor: Executor, variables: Sequence[Operation], run: RunContext) -> None:
    """Gives its initial value to each variable that has none, after those that it reads."""
    if executor.variables.late.names:
        _take_late_values(executor, variables, run)
    cells = list(executor.variables.cells.items())
    ready = [op.outputs[0] for op, cell in cells if cell.value is not None]
    levels: dict[Operation, int] = {}
    waves: dict[int, list[Operation]] = {}
    for op in needed([each.outputs[0] for each in variables], ready):
        levels[op] = max((levels.get(each, 0) for each in predecessors(op)), default=0)
        if op.is_a(VariableOp):
            levels[op] += 1
            waves.setdefault(levels[op], []).append(op)
    for _, wave in sorted(waves.items()):
        sources = dict.fromkeys(op.inputs[0] for op in wave)
        plan = make_plan((), [x for x in sources if not x.op.is_a(Const)], executor.placement)
        held = [executor.variables.cells[op] for op in (*plan.variables, *wave)]
        exclusively(held, run, _compute, executor, wave, plan, run)


def _take_late_values(executor: Executor, variables: Sequence[Operation], run: RunContext) -> None:
    """Gives variables that were made after a restore the values that its file held for them."""
    late, cells = executor.variables.late, executor.variables.cells
    reached = needed([each.outputs[0] for each in variables], ())
    new = [op for op in reached if op.is_a(VariableOp) and cells[op].value is None]

    def take() -> None:
        for op in new:
            if cells[op].value is None and (name := stored_as(op.name, late.names)) in late.names:
                cells[op].value = late.read(name, op.inputs[0].type)
                late.drop(op.name)

    exclusively([cells[op] for op in new], run, take)


def _compute(executor: Executor, wave: Sequence[Operation], plan: Plan, run: RunContext) -> None:
    cells = executor.variables.cells
    if not (waiting := [op for op in wave if cells[op].value is None]):
        return  # another run has been quicker
    results = executor.run_region(plan, executor.variables.supply(plan, 0), run)
    made, taken = dict(zip(plan.results, results, strict=True)), set()
    for op in waiting:
        if (x := op.inputs[0]) not in made:
            cells[op].value = x.op.attrs["value"]
        else:
            stays = x not in taken and _is_in_place(op, made[x])
            cells[op].value = made[x] if stays else on_host(made[x])
            taken.add(x)


def _is_in_place(variable: Operation, initial: Any) -> bool:
    """Whether a value is already split as its variable is. It may be too large for the host."""
    wanted = sharding_of(variable.outputs[0])
    is_split = wanted is not None and sharding_of(variable.inputs[0]) == wanted
    return is_split and not isinstance(initial, np.ndarray)
