"""HostProgram, which runs a segment on the host, by its ops' references and kernels."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphdsl.host.context import RunContext
from graphdsl.host.kernels import Runner, runner
from graphdsl.host.op import host_op, runs_programs
from graphdsl.ir.check.specialiser import Specialiser
from graphdsl.ir.nodes import Operation
from graphdsl.ir.regions import Region
from graphdsl.ir.traversal import last_uses, walk
from graphdsl.ir.types.shapes import TensorType
from graphdsl.runtime.dump import Stages
from graphdsl.runtime.partition import Segment
from graphdsl.runtime.transfers import on_host
from graphdsl.variables import Cell


class HostProgram:
    """A segment at the shapes of one run. `region_runner` gives the function for an op's region."""

    device_lock = None

    def __init__(
        self,
        segment: Segment,
        specialiser: Specialiser,
        region_runner: Callable[[Operation, Region], Runner],
    ) -> None:
        Stages.if_wanted(segment, specialiser)
        self._segment, self._dead = segment, last_uses(segment.operations, segment.results)
        self._has_device_arrays = any(map(runs_programs, segment.operations))
        self._runners: dict[Operation, Runner] = {}

        def specialise(operation: Operation, types: list[TensorType]) -> Sequence[TensorType]:
            signature = specialiser.signature(operation, tuple(types))
            regions = [region_runner(operation, region) for region in operation.spec.regions]
            self._runners[operation] = runner(operation, signature, regions)
            return signature.results

        walk(segment, [specialiser.inputs[x] for x in segment.parameters], specialise)

    def run(self, inputs: Sequence[Any], run: RunContext) -> Sequence[Any]:
        """Returns an array for each of the segment's results."""

        def compute(operation: Operation, operands: list[Any]) -> Sequence[Any]:
            run.check(operation)
            if self._has_device_arrays and not (
                (op := host_op(operation)) and op.TAKES_DEVICE_ARRAYS
            ):
                operands = _as_numpy(operands)
            if run.stopwatch:
                return run.stopwatch.on_host(
                    operation, lambda: self._runners[operation](operands, run)
                )
            return self._runners[operation](operands, run)

        given = inputs if self._has_device_arrays else _as_numpy(inputs)
        return walk(self._segment, given, compute, self._dead)


def _as_numpy(values: Sequence[Any]) -> list[Any]:
    return [x if type(x) in (Cell, np.ndarray) else on_host(x, None) for x in values]
