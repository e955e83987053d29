"""Expansion, the environment that receives the ops which one composite stands for."""

from collections.abc import Sequence

from graphdsl.ir.check.inference import named_results
from graphdsl.ir.nodes import Operation
from graphdsl.ir.opdef.constraints import Fault
from graphdsl.ir.opdef.signature import Signature
from graphdsl.ir.scope import Environment
from graphdsl.ir.types.shapes import TensorType


class Expansion(Environment):
    """What `Op.expand` builds in. A fault here is raised as a fault of the composite."""

    def __init__(self) -> None:
        super().__init__()
        self.built: list[Operation] = []

    def result_types(self, signature: Signature, name: str) -> Sequence[TensorType]:
        return named_results(signature, None)

    def accept(self, operation: Operation) -> None:
        if operation.spec.needs_state:
            raise Fault("an expansion cannot have an op that needs a session's state")
        if fault := operation.signature.fault:
            raise Fault(f"in its expansion, {operation.type}: {fault.reason}")
        self.built.append(operation)
