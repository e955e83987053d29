"""Machine: the session's devices and processes, as the embedding tables use them."""

import os
from collections.abc import Sequence

from graphdsl.host.kernels import Runner
from graphdsl.host.resources import Resource, Resources
from graphdsl.ir.nodes import Operation, Output
from graphdsl.runtime.executor import Executor
from graphdsl.runtime.feeds import Feeder
from graphdsl.runtime.plan import make_plan

_DEFAULT_SHARE = 0.5  # of the devices' memory


class Machine(Resource):
    """Runs the tables' private graphs, whose variables the session keeps beside the user's."""

    def __init__(self, resources: Resources) -> None:
        self._executor: Executor = resources.executor
        self._placement, self._budget = (
            self._executor.placement,
            resources.settings.embedding_budget,
        )
        self.mesh, self._grid = self._placement.mesh, self._placement.shared_grid
        self.devices = self.mesh.size if self.mesh else 1
        self.process: int = self._grid.process[0] if self._grid else 0
        self.processes: int = self._grid.process[1] if self._grid else 1

    def embedding_budget(self) -> int:
        """The bytes that tables may take on all the devices of this process."""
        if self._budget is not None:
            return int(min(self._budget, 2**63))
        own = self._placement.memory_of_device() * (self.devices // self.processes)
        return int(
            _DEFAULT_SHARE * (own or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
        )

    def exchange(self, own: bytes) -> list[bytes]:
        """Sends `own` to the other processes, and returns what each process gave, in order."""
        return self._grid.exchange(own) if self._grid else [own]

    def program(self, inputs: Sequence[Output], ends: Sequence[Output | Operation]) -> Runner:
        """A part of a private graph as a function, which returns device arrays."""
        plan = make_plan(inputs, ends, self._placement)
        feeder = Feeder(plan, self._placement)
        return lambda values, run: self._executor.run(plan, feeder.converted(values), run)

    def forget(self, variables: Sequence[Operation]) -> None:
        for variable in variables:
            self._executor.variables.cells[variable].value = None
