"""Runs operations on the host, by their references."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from graphdsl.ir.dtypes import Array
from graphdsl.ir.evaluation import evaluate
from graphdsl.ir.nodes import Output
from graphdsl.ir.specialise import Specialiser
from graphdsl.runtime.backend import Cancellation, Program, Segment
from graphdsl.runtime.stages import Stages


class NumpyBackend:
    def compile(self, segment: Segment, specialiser: Specialiser) -> Program:
        Stages.if_wanted(segment, specialiser)
        types, steps = dict(specialiser.inputs), []
        for operation in segment.operations:
            signature = specialiser.signature(operation, tuple(types[x] for x in operation.inputs))
            types.update(
                each
                for each in zip(operation.outputs, signature.results, strict=True)
                if each[0] not in types
            )
            steps.append((operation, signature))
        last_use = {x: op for op in segment.operations for x in op.outputs + op.inputs}
        for x in segment.outputs:
            last_use.pop(x, None)

        def program(inputs: Sequence[Any], cancellation: Cancellation) -> list[Array]:
            values: dict[Output, Array] = dict(
                zip(segment.inputs, map(np.asarray, inputs), strict=True)
            )
            for operation, signature in steps:
                cancellation.check()
                results = evaluate(operation, signature, [values[x] for x in operation.inputs])
                for output, value in zip(operation.outputs, results, strict=True):
                    values.setdefault(output, value)  # an output that is fed stays so
                for x in operation.inputs + operation.outputs:
                    if last_use.get(x) is operation:
                        values.pop(x, None)
            return [values[x] for x in segment.outputs]

        return program
