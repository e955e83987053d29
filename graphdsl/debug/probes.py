"""The pass that puts probes among a plan's operations. A probe belongs to no graph."""

from collections.abc import Callable, Container, Iterable
from typing import TypeAlias

import attrs

from graphdsl.ir.check.inference import infer, named_results
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.opdef.builtin import Parameter
from graphdsl.ir.opdef.signature import Spec, spec_of
from graphdsl.ir.traversal import Block
from graphdsl.variables import ReadVariable, VariableOp

Watch: TypeAlias = Callable[[Output], Iterable[Spec]]
"""Gives the debug ops to apply to a tensor."""


class Probe(Operation):
    """An operation that a watch adds to a run."""

    __slots__ = ()


@attrs.frozen
class AddProbes:
    """A plan pass. Passes with equal watches are equal, and so share their compiled programs."""

    watch: Watch

    def __call__(self, block: Block) -> list[Operation]:
        """The block's operations, each followed by its probes. A feed's take its op's place."""
        present = {op.spec for op in block.operations if isinstance(op, Probe)}  # of other watches
        made = [x for op in block.operations if not isinstance(op, Probe) for x in op.outputs]
        tensors = dict.fromkeys([*made, *block.parameters])
        added = [op for x in tensors for op in probes(x, self.watch, present)]
        return sorted([*block.operations, *added], key=lambda op: op.position)


def probes(x: Output, watch: Watch, present: Container[Spec] = ()) -> list[Operation]:
    """The watch's probes that accept the type of `x`. For a variable, a read comes first."""
    specs = [spec for spec in dict.fromkeys(watch(x)) if spec not in present]
    reads = []
    if specs and x.op.is_a(VariableOp):
        reads = [_beside(x, spec_of(ReadVariable, {}), f"__read_{x.op.name}")]
    value = reads[0].outputs[0] if reads else x
    made = [
        _beside(value, spec, f"__dbg_{x.name}_{i}_{spec.op_class.OP_NAME}")
        for i, spec in enumerate(specs)
        if not infer(spec, (value.type,)).fault
    ]
    return [*reads, *made] if made else []


def _beside(x: Output, spec: Spec, name: str) -> Operation:
    signature, old = infer(spec, (x.type,)), x.op
    position = -1 if old.is_a(Parameter) else old.position  # a region's parameters come first
    types = named_results(signature, name)
    return Probe(name, signature, (x,), types, old.env.scope, old.location, position)
