"""What a session keeps between runs: its variables and where it is in its random sequence."""

import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from graphdsl.array.sharding import sharding_of
from graphdsl.data.iterators import MakeIterator
from graphdsl.errors import InvalidArgumentError
from graphdsl.host.context import Cancellation
from graphdsl.host.resources import Resources
from graphdsl.ir.graph import Graph
from graphdsl.ir.locations import here
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.opdef.builtin import Const
from graphdsl.ir.traversal import needed
from graphdsl.ir.types.dtypes import Array
from graphdsl.random.keys import digest
from graphdsl.runtime.backend import Program, on_host
from graphdsl.runtime.copies import Copies
from graphdsl.runtime.hosted import hosted
from graphdsl.runtime.locks import in_turn
from graphdsl.runtime.plan import Plan
from graphdsl.variables import Cell, is_variable


class State:
    """`plan_for` plans the run that computes some initial values."""

    def __init__(
        self, seed: int, plan_for: Callable[[Sequence[Output]], Plan], resources: Resources
    ) -> None:
        self._resources = resources
        self.seed = seed
        self.draws = 0
        """How many runs have drawn random numbers. Initial values are drawn as run 0."""
        self._plan_for = plan_for
        self._cells: dict[Operation, Cell] = {}
        self._lock = threading.Lock()
        self._copies: dict[Graph, Copies] = {}

    def cell(self, variable: Operation) -> Cell:
        found = self._cells.get(variable)
        return found or self._cells.setdefault(
            variable, Cell(variable.name, variable.outputs[0].shape)
        )

    def new_seed(self) -> int:
        """For an op that has a generator of its own."""
        with self._lock:
            self.draws += 1
            return digest(f"{self.seed} {self.draws}")

    def supplying(self, plan: Plan) -> Program:
        """The plan as a program of its feeds alone."""
        return hosted(plan, self._with_provided(plan), self._resources)

    def trying(self, plan: Plan) -> Program:
        """The same on copies of the variables, with the random numbers of the next run."""
        if start := next((op for op in plan.hosted if op.is_a(MakeIterator)), None):
            reason = "a trial run cannot start an iterator, which would lose its place"
            raise InvalidArgumentError(here(reason, start.name, "run the initializer first"))

        def execute(values: Sequence[Any], cancellation: Cancellation) -> Sequence[Any]:
            copy = State(self.seed, self._plan_for, self._resources)
            held, copy.draws = self.values(list(filter(is_variable, plan.provided)), cancellation)
            for variable, value in held.items():
                copy.cell(variable).value = value
            return copy._with_provided(plan)(values, cancellation)

        return hosted(plan, execute, self._resources, is_trial=True)

    def _with_provided(self, plan: Plan) -> Program:
        if not plan.provided:
            return plan.execute
        variables = [op for op in plan.provided if is_variable(op)]
        cells, draws = list(map(self.cell, variables)), len(variables) < len(plan.provided)
        writes = (op for op in plan.operations if op.spec.effects == "writes")
        graph = next((op.env for op in writes if any(x.dtype.referent for x in op.inputs)), None)
        copies = self._copies.setdefault(graph, Copies(graph)) if isinstance(graph, Graph) else None
        fetches_variables = any(x.dtype.referent for x in plan.outputs)

        def execute(values: Sequence[Any], cancellation: Cancellation) -> Sequence[Any]:
            def work() -> Sequence[Any]:
                results = (
                    self._drawing(plan, values, cancellation)
                    if draws
                    else plan.execute([*values, *cells], cancellation)
                )
                if fetches_variables:
                    return [on_host(x.value) if isinstance(x, Cell) else x for x in results]
                return results

            if any(cell.value is None for cell in cells):
                self.initialise(variables, cancellation)
            if copies and (waiting := copies.waiting()):
                self.initialise(waiting, cancellation)
                copies.drop(waiting)
            return in_turn(cells, cancellation, work)

        return execute

    def _drawing(
        self, plan: Plan, values: Sequence[Any], cancellation: Cancellation
    ) -> Sequence[Any]:
        plan.check([*values, *self._supply(plan, 0)])  # a refused feed leaves the sequence alone
        with self._lock:
            self.draws = number = self.draws + 1
        return plan.execute([*values, *self._supply(plan, number)], cancellation)

    def _supply(self, plan: Plan, number: int) -> list[Any]:
        return [
            self.cell(op)
            if is_variable(op)
            else np.array(digest(f"{self.seed} {number} {op.name}"), np.uint64)
            for op in plan.provided
        ]

    def initialise(self, variables: Iterable[Operation], cancellation: Cancellation) -> None:
        """Gives its initial value to each variable that has none, after those that it reads."""
        ready = [op.outputs[0] for op, cell in list(self._cells.items()) if cell.value is not None]
        levels: dict[Operation, int] = {}
        waves: dict[int, list[Operation]] = {}
        for op in needed([each.outputs[0] for each in variables], ready):
            earlier = (*(x.op for x in op.inputs), *op.control_inputs)
            levels[op] = max((levels.get(each, 0) for each in earlier), default=0) + is_variable(op)
            if is_variable(op):
                waves.setdefault(levels[op], []).append(op)
        for _, wave in sorted(waves.items()):
            self._start(wave, cancellation)

    def _start(self, variables: Sequence[Operation], cancellation: Cancellation) -> None:
        sources = {op: op.inputs[0] for op in variables}
        computed = [x for x in dict.fromkeys(sources.values()) if not x.op.is_a(Const)]
        plan = self._plan_for(computed)
        supplied = self._supply(plan, 0)

        def work() -> None:
            if waiting := [op for op in variables if self.cell(op).value is None]:
                results = hosted(plan, plan.execute, self._resources)(supplied, cancellation)
                made, taken = dict(zip(computed, results, strict=True)), set()
                for op in waiting:
                    if (x := sources[op]) not in made:
                        self.cell(op).value = x.op.attrs["value"]
                    else:
                        stays = x not in taken and _is_in_place(op, made[x])
                        self.cell(op).value = made[x] if stays else on_host(made[x])
                        taken.add(x)

        read = [each for each in supplied if isinstance(each, Cell)]
        in_turn([*read, *map(self.cell, variables)], cancellation, work)

    def values(
        self,
        variables: Sequence[Operation],
        cancellation: Cancellation,
        also: Callable[[], None] = lambda: None,
    ) -> tuple[dict[Operation, Array], int]:
        """The variables' values and the number of draws, from one moment, at which `also` runs."""
        self.initialise(variables, cancellation)
        cells = {op: self.cell(op) for op in variables}

        def work() -> tuple[dict[Operation, Array], int]:
            also()
            return {op: on_host(cell.value) for op, cell in cells.items()}, self.draws

        return in_turn(list(cells.values()), cancellation, work)

    def forget(self, variables: Iterable[Operation]) -> None:
        for variable in variables:
            self.cell(variable).value = None

    def close(self) -> None:
        self._cells, self._copies = {}, {}
        self._resources.close()


def _is_in_place(variable: Operation, initial: Any) -> bool:
    """Whether a value is already split as its variable is. It may be too large for the host."""
    wanted = sharding_of(variable.outputs[0])
    is_split = wanted is not None and sharding_of(variable.inputs[0]) == wanted
    return is_split and not isinstance(initial, np.ndarray)
