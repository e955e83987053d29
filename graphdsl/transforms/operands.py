"""An op's operands for a whole batch, as its `vmap` rule sees them."""

from collections.abc import Iterable, Sequence
from typing import Any

import attrs

from graphdsl._util import trees
from graphdsl.array.logic import where
from graphdsl.array.reshapes import broadcast_to
from graphdsl.control.tracing import like
from graphdsl.ir.nodes import Output
from graphdsl.ir.opdef.op import unchecked
from graphdsl.ir.opdef.signature import Signature
from graphdsl.ir.scope import current_scope
from graphdsl.ir.types.shapes import TensorType
from graphdsl.ir.types.sizes.dims import Size


@attrs.frozen(eq=False)
class Value:
    """What a tensor of one example becomes: one with a first axis for the examples, or the same."""

    tensor: Output
    is_mapped: bool

    @property
    def type(self) -> TensorType:
        """Its type for one example."""
        x = self.tensor
        return TensorType(x.dtype, x.shape[1:]) if self.is_mapped and x.rank else x.type

    def stacked(self, count: Size) -> Output:
        """The tensor with a first axis for the examples, even if they share it."""
        x = self.tensor
        return x if self.is_mapped else broadcast_to(x, [count, *x.shape])


def chosen(flags: Output, x: Output, other: Output | int) -> Output:
    """For each example, its part of `x` if its flag is true, and else that of `other`."""
    return where(flags[(..., *[None] * (len(x.shape) - 1))], x, other)


def alike(tensors: Iterable[Output], values: Iterable[Value]) -> list[Value]:
    """Other tensors in the places of `values`, each mapped as that one is."""
    return [Value(x, value.is_mapped) for x, value in zip(tensors, values, strict=True)]


@attrs.frozen
class Operands:
    """The `Batch` that an op's rule is given."""

    size: Size
    _signature: Signature
    _values: Sequence[Value]

    def _value(self, x: Output) -> Value:
        return self._values[x.op.position]

    def varies(self, x: Output | None) -> bool:
        return x is not None and self._value(x).is_mapped

    def __getitem__(self, x: Output) -> Output:
        return self._value(x).stacked(self.size)

    def aligned(self, x: Output, rank: int) -> Output:
        tensor, missing = self._value(x).tensor, rank - len(x.shape)
        return (
            tensor[(slice(None), *[None] * missing)] if self.varies(x) and missing > 0 else tensor
        )

    def again(self, **changes: Any) -> Sequence[Output]:
        op = self._signature.op.op
        given = {k: x for k, x in op.named_inputs.items() if k not in changes}
        inputs = like(given, [self[x] for x in trees.leaves(given)])
        new = unchecked(op.op_class, (), {**inputs, **op.attrs, **changes})
        return current_scope().add(new).outputs

    def by_rule(self) -> Any:
        op = self._signature.op
        if not op.BROADCASTS:
            return op.vmap(self)
        rank = max(len(x.shape) for x in op.op.inputs)
        inputs = tuple(self.aligned(x, rank) for x in op.op.inputs)
        return current_scope().apply(self._signature.spec, inputs).outputs
