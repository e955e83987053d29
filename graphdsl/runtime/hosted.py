"""Runs a plan that uses the session's queues or iterators."""

from collections.abc import Sequence
from typing import Any

from graphdsl.errors import CancelledError, DeadlineExceededError
from graphdsl.ir.hosting import Cancellation, HostOp, HostRun, Resources
from graphdsl.ir.nodes import Operation
from graphdsl.ir.regions import nested
from graphdsl.runtime.backend import Program


def uses_resources(operations: Sequence[Operation]) -> bool:
    return any(issubclass(op.signature.spec.op_class, HostOp) for op in nested(operations))


def hosted(operations: Sequence[Operation], program: Program, resources: Resources) -> Program:
    classes = {op.signature.spec.op_class for op in nested(operations)}
    writers = [each for each in classes if each.EFFECTS == "writes"]
    can_undo = all(issubclass(each, HostOp) and each.ONLY_TAKES for each in writers)

    def execute(values: Sequence[Any], cancellation: Cancellation) -> Sequence[Any]:
        run = HostRun(cancellation, resources, can_undo)
        try:
            return program(values, run)
        except (CancelledError, DeadlineExceededError, KeyboardInterrupt):
            run.undo()
            raise

    return execute
