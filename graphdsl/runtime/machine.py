"""A session's devices, for ops that keep variables and run programs of their own."""

import os
from collections.abc import Callable, Sequence
from typing import Any

from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.types.dtypes import Array
from graphdsl.runtime.backend import Program, on_host
from graphdsl.runtime.feeds import Feeder
from graphdsl.runtime.placement import Placement
from graphdsl.runtime.plan import Plan, Programs
from graphdsl.runtime.signals import DeferredSignals
from graphdsl.runtime.variables import State

EMBEDDING_SHARE = 0.5


class SessionMachine:
    def __init__(
        self,
        placement: Placement,
        programs: Programs,
        state: Callable[[], State],
        budget: float | None,
    ) -> None:
        self._placement, self._programs, self._state, self._budget = (
            placement,
            programs,
            state,
            budget,
        )
        self.mesh, self._grid = placement.mesh, placement.shared_grid
        self.devices = self.mesh.size if self.mesh else 1
        self.process, self.processes = self._grid.process if self._grid else (0, 1)

    def embedding_budget(self) -> int:
        if self._budget is not None:
            return int(min(self._budget, 2**63))
        own = self._placement.memory_of_device() * (self.devices // self.processes)
        return int(
            EMBEDDING_SHARE * (own or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
        )

    def exchange(self, own: bytes) -> list[bytes]:
        return self._grid.exchange(own) if self._grid else [own]

    def program(self, inputs: Sequence[Output], ends: Sequence[Output | Operation]) -> Program:
        plan = Plan(inputs, ends, self._placement, self._programs)
        converted, execute = (
            Feeder(plan, self._placement).converted,
            self._state().supplying(plan),
        )
        return lambda values, cancellation: execute(converted(values), cancellation)

    def uninterrupted(self) -> DeferredSignals:
        return DeferredSignals()

    def forget(self, variables: Sequence[Operation]) -> None:
        self._state().forget(variables)

    def on_host(self, value: Any) -> Array:
        return on_host(value, None)
