"""Grows a random graph, one op at a time, out of the ops' own samples."""

from collections.abc import Sequence

import ml_dtypes
import numpy as np
from hypothesis import strategies as st

from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.opdef.constraints import ValueFault
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.opdef.signature import Spec
from graphdsl.ir.operands import prepare
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.conversion import as_parts, from_parts
from graphdsl.ir.types.dtypes import INEXACT, Array, DType, Family
from graphdsl.ir.types.sizes.dims import Size
from graphdsl.testing.arrays import TOLERANCES, widest
from graphdsl.testing.draws import Drawer, by_reference

_MOST_ELEMENTS = 1000  # in a result that is used again


class Grower(Drawer):
    """A Drawer whose operands are earlier results, where one fits.

    Two correct backends round differently, and an op such as `floor` can turn that into any
    difference at all. So each float result carries a bound on its error, and an op that would
    magnify the error past the tolerance gets fresh operands instead.
    """

    def __init__(self, draw: st.DrawFn) -> None:
        super().__init__(draw)
        self.results: list[Output] = []
        self._errors: dict[Output, Array] = {}
        self._reuse = True

    def tensor(
        self,
        dtype: DType | Family,
        shape: Sequence[Size] | None = None,
        *,
        min_rank: int = 0,
        max_rank: int = 4,
        min_size: int = 0,
        within: tuple[int, int] | None = None,
        wide: bool = False,
    ) -> Output:
        def fits(x: Output) -> bool:
            value = self.values[x]
            if value.size > _MOST_ELEMENTS or not (
                x.dtype is dtype if isinstance(dtype, DType) else x.dtype in dtype
            ):
                return False
            parts = as_parts(value)
            if within and not np.all((parts >= within[0]) & (parts <= within[1])):
                return False
            if x.dtype in dtypes.COMPLEX and not wide and np.isinf(parts).any():
                return False
            if shape is not None:
                return bool(value.shape == tuple(map(self.value_of, shape)))
            return min_rank <= value.ndim <= max_rank and all(n >= min_size for n in value.shape)

        earlier = [
            x for x in reversed(self.values) if self._reuse and x.rank is not None and fits(x)
        ]
        if earlier and self.integer(0, 7) < 7:
            return earlier[min(self.choice([0, 0, 0, 1, 2, 3]), len(earlier) - 1)]
        return super().tensor(
            dtype, shape, min_rank=min_rank, max_rank=max_rank, min_size=min_size, within=within
        )

    def grow(self, op_class: type[Op]) -> Operation:
        for self._reuse in (True, False):
            spec, inputs = prepare(self.graph.scope, op_class.sample(self))
            errors = self._error_bounds(spec, inputs) if inputs else []
            if errors is not None:
                break
        operation = self.graph.scope.apply(spec, inputs)
        self.results += self.evaluate(operation)
        self._errors.update(zip(operation.outputs, errors or (), strict=False))
        return operation

    def _error_bounds(self, spec: Spec, inputs: Sequence[Output]) -> list[Array] | None:
        """How far each result may be off, or None if the operands' errors could spoil it."""
        operands = [self.values[x] for x in inputs]
        results = by_reference(spec, operands, self.value_of)
        inexact = any(x in self._errors and x.dtype in INEXACT for x in inputs)
        rng = np.random.default_rng(0)
        try:
            trials = [
                by_reference(
                    spec,
                    [self._nudged(x, trial, i, rng) for i, x in enumerate(inputs)],
                    self.value_of,
                )
                for trial in range(8 * inexact)
            ]
        except ValueFault:
            return None
        scale = max([1.0, *(_finite(x).max(initial=0) for x in operands if _is_float(x))])
        bounds = []
        for index, result in enumerate(results):
            bound = _bound(result, [trial[index] for trial in trials], scale)
            if bound is None and self._reuse:
                return None
            bounds.append(np.full(as_parts(result).shape, np.inf) if bound is None else bound)
        return bounds

    def _nudged(self, x: Output, trial: int, position: int, rng: np.random.Generator) -> Array:
        value = self.values[x]
        if x not in self._errors or x.dtype not in INEXACT:
            return value
        value = as_parts(value)  # each part of a complex number is rounded by itself
        together, opposed = (-1) ** trial, (-1) ** (trial + position)
        signs = (
            together if trial < 2 else opposed if trial < 4 else rng.choice([-1, 1], value.shape)
        )
        with np.errstate(all="ignore"):
            moved = value.astype(np.float64) + signs * self._errors[x]
            either_nan = np.copysign(np.nan, signs)  # the sign of a NaN is up to the backend
            return from_parts(np.where(np.isnan(moved), either_nan, moved), x.dtype)


def _is_float(array: Array) -> bool:
    return dtypes.as_dtype(array.dtype) in INEXACT


def _finite(array: Array) -> Array:
    return np.asarray(np.abs(np.nan_to_num(widest(array), posinf=0, neginf=0)))


def _bound(result: Array, trials: Sequence[Array], scale: float) -> Array | None:
    if any(trial.shape != result.shape for trial in trials):
        return None
    if not _is_float(result):
        return np.zeros(result.shape) if all(np.array_equal(t, result) for t in trials) else None
    wide, size = as_parts(widest(result)), _finite(result)
    size = size[..., None] if result.dtype.kind == "c" else size
    epsilon = float(ml_dtypes.finfo(result.dtype).eps)
    sums = min(epsilon, float(np.finfo(np.float32).eps))  # 16-bit floats are summed in float32
    moved = np.zeros(wide.shape)
    for trial in (as_parts(widest(trial)) for trial in trials):
        same = (trial == wide) | (np.isnan(trial) & np.isnan(wide))
        with np.errstate(invalid="ignore"):
            moved = np.maximum(moved, np.where(same, 0, np.abs(trial - wide)))
    bound = moved + epsilon * size + 4 * sums * (size + scale)
    tolerance = TOLERANCES[dtypes.as_dtype(result.dtype)]
    return np.asarray(bound) if np.all(bound <= tolerance * (1 + size)) else None
