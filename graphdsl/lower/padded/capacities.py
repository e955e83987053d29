"""CapacityLowering, which writes one program for a range of each of its inputs' sizes."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

from graphdsl.ir.check.specialiser import Specialiser
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.opdef.constraints import Requirement
from graphdsl.ir.traversal import Block, Bodies
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.shapes import TensorType
from graphdsl.ir.types.sizes.dims import Dim, Size
from graphdsl.lower.padded.lowering import PaddedLowering
from graphdsl.lower.padded.storage import holding, stored_type
from graphdsl.lower.target import Target
from graphdsl.lower.values import Value

Varying: TypeAlias = str | Dim
"""A name, or the size of an argument's axis, such as `n + m`, whose names have no values."""
Ranges: TypeAlias = Mapping[Varying, range]


class CapacityLowering(PaddedLowering):
    """Takes padded arguments, and then an int32 vector with the true value of each varying size.

    The vector follows the order of `ranges`, and leaves out those that hold one value.
    """

    def __init__(
        self, target: Target, specialiser: Specialiser, bodies: Bodies, *, ranges: Ranges
    ) -> None:
        super().__init__(target, specialiser, bodies)
        count = sum(len(each) > 1 for each in ranges.values())
        vector = Value("%sizes", TensorType(dtypes.int32, [count]))
        self.own_arguments = [vector]
        scalars = (self.reshape(self.slice(vector, [range(i, i + 1)]), ()) for i in range(count))
        for varying, values in ranges.items():
            size: Size = values[0]
            if len(values) > 1:
                value = self.convert(next(scalars), dtypes.int64)
                size = self.new_size(value, values[-1], values[0])
                self._varying.labels[str(size)] = str(varying)
            if isinstance(varying, str):
                self._meanings[varying] = size
            else:
                self._inputs.unsolved[varying] = size

    def argument_type(self, x: Output) -> TensorType:
        return stored_type(self._true_type(x))

    def _true_type(self, x: Output) -> TensorType:
        is_fixed = x.rank is None or x.dtype.is_opaque
        return self.specialiser.inputs[x] if is_fixed else self._translated(x.type)

    def _given(self, block: Block, arguments: Sequence[Value]) -> Sequence[Value]:
        types = map(self._true_type, block.parameters)
        pairs = zip(arguments, types, strict=True)
        return [x if type_.is_static else holding(self, x, type_.shape) for x, type_ in pairs]

    def _note(self, operation: Operation, needs: Iterable[Requirement], may_skip: bool) -> None:
        if self._depth:  # the host has checked the others, at the true sizes
            super()._note(operation, needs, may_skip)
