"""Noise, which estimates how far rounding alone can move each tensor of a recorded run."""

import contextlib
from collections.abc import Mapping, Sequence

import numpy as np

from graphdsl.debug.recordings import Record
from graphdsl.errors import GraphError
from graphdsl.ir.check.specialiser import Specialiser
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.opdef.builtin import Const
from graphdsl.ir.reference import evaluate
from graphdsl.ir.types.dtypes import FLOAT, Array
from graphdsl.ir.types.shapes import TensorType
from graphdsl.lower.registry import runs_on_device


class Noise:
    """Repeats the run in NumPy, as far as it is asked, with each float moved by a few last bits.

    A difference of large numbers, such as a gradient that should be zero, is all rounding. No
    tolerance that looks only at the result can tell that.
    """

    def __init__(self, records: Sequence[Record], steps: Mapping[Output, float], seed: int) -> None:
        """`steps` has the relative size of the last bit of each float tensor."""
        self._records, self._steps, self._done = records, steps, 0
        self._random = np.random.default_rng(seed)
        self._moved: dict[Output, Array] = {}
        self._latest: Array

    def at(self, position: int) -> Array:
        """How far each element of this record moves. Positions must not go down."""
        for x, value in self._records[self._done : position + 1]:
            self._moved[x] = self._latest = value
            if x.dtype in FLOAT:
                self._follow(x, value)
        self._done = position + 1
        value = self._records[position].value
        distance = np.abs(self._latest.astype(np.float64) - value.astype(np.float64))
        return np.where(np.isfinite(distance), distance, 0)

    def _follow(self, x: Output, value: Array) -> None:
        again = self._computed(x)
        self._latest = value if again is None or again.shape != value.shape else again
        factor = 1 + self._steps[x] * self._random.uniform(-2, 2, value.shape)
        moved = (self._latest * factor).astype(value.dtype)
        # A whole number is likely to be exact, and moving it could move a `floor` by 1.
        is_kept = ((value == np.round(value)) & (value != 0)) | ~np.isfinite(moved)
        self._moved[x] = np.where(is_kept, value, moved)

    def _computed(self, x: Output) -> Array | None:
        """The tensor from its moved operands, if its op is one that can be run again."""
        op = x.op
        is_plain = op.spec.effects == "none" and not op.spec.regions and runs_on_device(op)
        operands = [self._moved.get(each, _constant(each.op)) for each in op.inputs]
        given = [each for each in operands if each is not None]
        if is_plain and given and len(given) == len(operands):
            types = [TensorType(y.dtype, a.shape) for y, a in zip(op.inputs, given, strict=True)]
            known = dict(zip(op.inputs, types, strict=True))
            known[x] = TensorType(x.dtype, self._moved[x].shape)
            with contextlib.suppress(GraphError):  # it may need a size that they do not have
                return evaluate(op, Specialiser(known).signature(op, tuple(types)), given)[x.index]
        return None


def _constant(operation: Operation) -> Array | None:
    return operation.attrs["value"] if operation.is_a(Const) else None
