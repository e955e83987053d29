"""The norms of vectors and matrices."""

import math
from typing import Literal, Self, TypeAlias, cast, get_args

import numpy as np

from graphdsl.array import reductions
from graphdsl.array.arithmetic import sqrt
from graphdsl.array.builders import build
from graphdsl.array.casts import astype
from graphdsl.array.complex_numbers import squared_abs
from graphdsl.array.exponential import log2
from graphdsl.array.logic import where
from graphdsl.array.promotion import widened
from graphdsl.array.reductions import Axes, Reduction
from graphdsl.array.sources import stop_gradient
from graphdsl.ir.locations import validation_error
from graphdsl.ir.nodes import Operand, Output
from graphdsl.ir.opdef.constraints import require
from graphdsl.ir.opdef.fields import Input, result
from graphdsl.ir.opdef.samples import Gen
from graphdsl.ir.scope import Scope
from graphdsl.ir.types.dtypes import INEXACT, Array, real_of
from graphdsl.ir.types.shapes import TensorType
from graphdsl.linalg import references, samples
from graphdsl.linalg.matrices import Factoring, shorter_side
from graphdsl.linalg.singular_values import svdvals, values_of

_Order: TypeAlias = Literal["fro", "nuc", "1", "-1", "2", "-2", "inf", "-inf"]

_SAFE_EXPONENT = 60  # float32 can add up any number of powers within 2**±60
_OF_SINGULAR_VALUES = {"nuc": 1, "2": math.inf, "-2": -math.inf}


class VectorNorm(Reduction):
    """`sum(abs(x) ** ord) ** (1 / ord)` over `axis`, or over all axes, with no overflow on the way.

    An `ord` of 0 counts the elements that are not zero. Infinity gives the greatest absolute value,
    and its negative the least.
    """

    ACCEPTS = INEXACT

    ord: float = 2.0

    def infer(self) -> TensorType:
        require(not math.isnan(self.ord), "ord cannot be NaN")
        return TensorType(real_of(self.x.dtype), super().infer().shape)

    def expand(self, scope: Scope) -> Output:
        return astype(self._of(widened(self.x)), real_of(self.x.dtype))

    def _of(self, x: Output) -> Output:
        sizes = abs(x)
        if self.ord in (0, 1):
            terms = sizes if self.ord else astype(sizes != 0, sizes.dtype)
            return reductions.sum(terms, **self.options)
        kind = reductions.Max if self.ord > 0 else reductions.Min
        extreme = build(kind, sizes, self.axis, self.keepdims, allow_empty=True)
        if math.isinf(self.ord):
            return where(extreme < 0, 0, extreme)  # the maximum of nothing is -inf
        exponent = abs(log2(stop_gradient(extreme)) * self.ord)
        is_scaled = (exponent > _SAFE_EXPONENT) & (exponent < math.inf)
        scale = where(is_scaled, stop_gradient(extreme), 1)
        if self.ord == 2:
            return scale * sqrt(reductions.sum(squared_abs(x, self.spread(scale)), **self.options))
        ratios = sizes / self.spread(scale)
        return scale * reductions.sum(ratios**self.ord, **self.options) ** (1 / self.ord)

    def reference(self, x: Array) -> Array:
        return _norm(x, self.ord, self.axis, self.keepdims).astype(references.real_dtype(x))

    @classmethod
    def sample(cls, g: Gen) -> Self:
        x, order = g.tensor(INEXACT), g.choice([2, 1, math.inf, 0, -math.inf, 3, -1, 1.5])
        return cls(x, g.axes(x) if g.flag() else None, g.flag(), order)


def _norm(x: Array, order: float, axis: int | tuple[int, ...] | None, keepdims: bool) -> Array:
    sizes = abs(x.astype(np.result_type(references.wide(x), np.float64)))
    if order == 0:
        return np.asarray(np.sum(sizes != 0, axis, keepdims=keepdims))
    pick, initial = (np.max, 0.0) if order > 0 else (np.min, math.inf)
    norm = extreme = pick(sizes, axis, keepdims=True, initial=initial)
    if not math.isinf(order):
        scale = np.where((extreme > 0) & (extreme < math.inf), extreme, 1)
        norm = scale * np.sum((sizes / scale) ** order, axis, keepdims=True) ** (1 / order)
    return np.asarray(norm if keepdims else np.squeeze(norm, axis))


class MatrixNorm(Factoring):
    """A norm of each matrix, with `ord` as in `gd.linalg.matrix_norm`."""

    x: Input
    keepdims: bool = False
    ord: _Order = "fro"
    y: Output = result()

    def check(self) -> None:
        shorter_side(self.x)

    def expand(self, scope: Scope) -> Output:
        x = widened(self.x)
        if self.ord == "fro":
            norm = vector_norm(x, axis=(-2, -1))
        elif self.ord in _OF_SINGULAR_VALUES:
            norm = vector_norm(svdvals(x), axis=-1, ord=_OF_SINGULAR_VALUES[self.ord])
        else:
            sums = vector_norm(x, axis=self._summed, ord=1)
            norm = vector_norm(sums, axis=-1, ord=float(self.ord) * math.inf)
        return astype(norm[..., None, None] if self.keepdims else norm, real_of(self.x.dtype))

    @property
    def _summed(self) -> int:
        """The axis along which the orders 1 and infinity add."""
        return -1 if self.ord.endswith("inf") else -2

    def reference(self, x: Array) -> Array:
        references.sides(x)
        if self.ord == "fro":
            norm = _norm(x, 2, (-2, -1), False)
        elif self.ord in _OF_SINGULAR_VALUES:
            norm = _norm(values_of(references.wide(x)), _OF_SINGULAR_VALUES[self.ord], -1, False)
        else:
            norm = _norm(_norm(x, 1, self._summed, False), float(self.ord) * math.inf, -1, False)
        return (norm[..., None, None] if self.keepdims else norm).astype(references.real_dtype(x))

    @classmethod
    def sample(cls, g: Gen) -> Self:
        return cls(samples.rectangular(g), g.flag(), g.choice(get_args(_Order)))


def vector_norm(
    x: Operand, /, *, axis: Axes = None, keepdims: bool = False, ord: float = 2
) -> Output:
    """`sum(abs(x) ** ord) ** (1 / ord)` over one axis, several, or all if None.

    An `ord` of 0 counts the elements that are not zero. `inf` gives the greatest absolute value,
    and `-inf` the least. No power overflows on the way, and the gradient at a zero vector is zero.

    >>> with gd.Eager():
    ...     gd.linalg.vector_norm([3e30, 4e30]).as_tensor()
    array(5.e+30, dtype=float32)
    """
    return build(VectorNorm, x, axis, keepdims, ord)


def matrix_norm(
    x: Operand, /, *, keepdims: bool = False, ord: float | Literal["fro", "nuc"] | None = "fro"
) -> Output:
    """A norm of each matrix. By default it is "fro", the root of the sum of the squares.

    "nuc" is the sum of the singular values, and 2 is the greatest. 1 is the greatest sum of the
    absolute values in a column, and `inf` that in a row. -2, -1 and `-inf` give the least instead.
    """
    is_number = isinstance(ord, int | float | np.number)
    order = "fro" if ord is None else str(ord).removesuffix(".0") if is_number else ord
    if order not in get_args(_Order):
        reason = f"ord is 'fro', 'nuc', 1, 2, inf or the negative of one of those, not {ord!r}"
        raise validation_error(reason, MatrixNorm.OP_NAME)
    return build(MatrixNorm, x, keepdims, cast(_Order, order))
