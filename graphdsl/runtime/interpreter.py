"""Runs operations on the host, by their references."""

from collections.abc import Callable, Sequence
from typing import Any

from graphdsl.host.context import Cancellation
from graphdsl.host.op import runs_programs
from graphdsl.ir.check.specialiser import Specialiser
from graphdsl.ir.nodes import Operation
from graphdsl.ir.reference import Runner, runner
from graphdsl.ir.regions import Region, region_caller, region_programs
from graphdsl.ir.types.dtypes import Array
from graphdsl.ir.types.sizes.bindings import Bindings
from graphdsl.runtime.backend import Program, Segment, on_host
from graphdsl.runtime.dump import Stages
from graphdsl.taps.probes import Watches
from graphdsl.variables import Cell


class NumpyBackend:
    """`program_for` plans a region that the host drives, given the sizes that are known outside."""

    def __init__(
        self, program_for: Callable[[Operation, Region, Bindings, Watches], Program]
    ) -> None:
        self._program_for = program_for

    def compile(self, segment: Segment, specialiser: Specialiser) -> Program:
        Stages.if_wanted(segment, specialiser)
        types, steps = dict(specialiser.inputs), []
        has_device_arrays = any(map(runs_programs, segment.operations))
        for operation in segment.operations:
            signature = specialiser.signature(operation, tuple(types[x] for x in operation.inputs))
            types.update(
                each
                for each in zip(operation.outputs, signature.results, strict=True)
                if each[0] not in types
            )
            compute = runner(operation, signature)
            moves = has_device_arrays and not getattr(signature.op, "TAKES_DEVICE_ARRAYS", False)
            steps.append((operation, _with_host_operands(compute) if moves else compute))
        last_use = {x: op for op in segment.operations for x in op.outputs + op.inputs}
        for x in segment.outputs:
            last_use.pop(x, None)

        regions = {
            region: self._program_for(operation, region, specialiser.sizes, segment.watches)
            for operation in segment.operations
            for region in operation.spec.regions
        }

        def driving(inputs: Sequence[Any], cancellation: Cancellation) -> list[Array]:
            def call(region: Region, arguments: Sequence[Any]) -> list[Array]:
                cancellation.check()
                return [on_host(x, None) for x in regions[region](arguments, cancellation)]

            tokens = region_caller.set(call), region_programs.set(regions)
            try:
                return program(inputs, cancellation)
            finally:
                region_caller.reset(tokens[0])
                region_programs.reset(tokens[1])

        def program(inputs: Sequence[Any], cancellation: Cancellation) -> list[Array]:
            pairs = zip(segment.inputs, inputs, strict=True)
            values = {
                x: value if x.dtype.referent or has_device_arrays else on_host(value, None)
                for x, value in pairs
            }
            for operation, compute in steps:
                cancellation.check()
                results = compute([values[x] for x in operation.inputs], cancellation)
                for output, value in zip(operation.outputs, results, strict=True):
                    values.setdefault(output, value)  # an output that is fed stays so
                for x in operation.inputs + operation.outputs:
                    if last_use.get(x) is operation:
                        values.pop(x, None)
            return [values[x] for x in segment.outputs]

        return driving if regions else program


def _with_host_operands(compute: Runner) -> Runner:
    return lambda operands, run: compute(
        [x if isinstance(x, Cell) else on_host(x, None) for x in operands], run
    )
