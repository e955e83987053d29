"""Runs a plan that uses the session's queues or iterators."""

from collections.abc import Sequence
from typing import Any

from graphdsl.errors import CancelledError, DeadlineExceededError
from graphdsl.ir.cancellation import Cancellation
from graphdsl.ir.hosting import HostOp
from graphdsl.ir.nodes import Operation
from graphdsl.ir.regions import nested
from graphdsl.ir.resources import HostRun, Resources
from graphdsl.runtime.backend import Program


def uses_resources(operations: Sequence[Operation]) -> bool:
    return any(issubclass(op.signature.spec.op_class, HostOp) for op in nested(operations))


def hosted(program: Program, resources: Resources) -> Program:
    def execute(values: Sequence[Any], cancellation: Cancellation) -> Sequence[Any]:
        run = HostRun(cancellation, resources)
        try:
            return program(values, run)
        except (CancelledError, DeadlineExceededError, KeyboardInterrupt):
            run.undo()
            raise

    return execute
