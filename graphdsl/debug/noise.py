"""Noise, which estimates how far rounding alone can move a tensor of a recorded run."""

import contextlib
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from graphdsl.debug.recordings import Record
from graphdsl.errors import GraphError
from graphdsl.ir.check.specialiser import Specialiser
from graphdsl.ir.nodes import Output
from graphdsl.ir.opdef.builtin import Const
from graphdsl.ir.reference import evaluate
from graphdsl.ir.traversal import reachable
from graphdsl.ir.types.dtypes import Array
from graphdsl.ir.types.shapes import TensorType
from graphdsl.lower.registry import runs_on_device

_TRIALS = 2


def widest(x: Array) -> Array:
    return x.astype(np.complex128 if x.dtype.kind == "c" else np.float64)


class Noise:
    """Computes a tensor again in NumPy from the other run's values, each moved by a few last bits.

    A difference of large numbers, such as a gradient that should be zero, is all rounding. No
    tolerance that looks only at the result can tell that.
    """

    def __init__(
        self,
        records: Sequence[Record],
        theirs: Mapping[int, Array],
        steps: Mapping[Output, float],
        check: Callable[[], None],
    ) -> None:
        """`theirs` is by position, and `steps` has the relative size of each float's last bit."""
        self._records, self._theirs, self._steps, self._check = records, theirs, steps, check
        self._random = np.random.default_rng(0)
        latest: dict[Output, int] = {}
        self._operands: list[dict[Output, int]] = []
        for position, (x, _) in enumerate(records):
            self._operands.append({y: latest[y] for y in x.op.inputs if y in latest})
            latest[x] = position

    def at(self, end: int) -> Array:
        """How far each element of this record moves."""

        def behind(position: int) -> list[int]:
            is_known = position != end and position in self._theirs
            return [] if is_known else list(self._operands[position].values())

        positions = sorted(reachable([end], behind))
        last_reader = {operand: each for each in positions for operand in behind(each)}
        value, furthest = widest(self._records[end].value), np.zeros(())
        for _ in range(_TRIALS):
            moved: dict[int, Array] = {}
            for position in positions[:-1]:
                self._check()
                moved[position] = self._disturbed(position, moved)
                for operand in behind(position):
                    if last_reader[operand] == position:
                        moved.pop(operand, None)
            distance = np.abs(widest(self._computed(end, moved)) - value)
            furthest = np.maximum(furthest, np.where(np.isfinite(distance), distance, 0))
        return furthest

    def _disturbed(self, position: int, moved: Mapping[int, Array]) -> Array:
        x, value = self._records[position]
        if x not in self._steps or not x.dtype.is_differentiable:
            return value
        start = (
            self._theirs[position] if position in self._theirs else self._computed(position, moved)
        )
        start = start.astype(value.dtype)
        new = (start * (1 + self._steps[x] * self._random.uniform(-2, 2, value.shape))).astype(
            value.dtype
        )
        # A whole number is likely to be exact, and moving it could move a `floor` by 1.
        is_kept = ((value == np.round(value)) & (value != 0)) | ~np.isfinite(new)
        return np.where(is_kept, start if position in self._theirs else value, new)

    def _computed(self, position: int, moved: Mapping[int, Array]) -> Array:
        """The tensor from its moved operands, or as it was if its op cannot be run again."""
        (x, value), places = self._records[position], self._operands[position]
        op = x.op
        is_plain = op.spec.effects == "none" and not op.spec.regions and runs_on_device(op)
        if is_plain and op.inputs and all(y in places or y.op.is_a(Const) for y in op.inputs):
            given = [moved[places[y]] if y in places else y.op.attrs["value"] for y in op.inputs]
            types = [TensorType(y.dtype, a.shape) for y, a in zip(op.inputs, given, strict=True)]
            known = dict(zip(op.inputs, types, strict=True))
            known[x] = TensorType(x.dtype, value.shape)
            with contextlib.suppress(GraphError):  # it may need a size that they do not have
                again = evaluate(op, Specialiser(known).signature(op, tuple(types)), given)[x.index]
                return again if again.shape == value.shape else value
        return value
