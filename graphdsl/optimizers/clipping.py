"""The norm of several gradients together, and scaling them down to a limit on it."""

from collections.abc import Sequence

from graphdsl.array import reductions
from graphdsl.array.arithmetic import sqrt
from graphdsl.array.assertions import setting
from graphdsl.array.casts import astype
from graphdsl.array.complex_numbers import squared_abs
from graphdsl.array.floats import isfinite
from graphdsl.array.indexing import take
from graphdsl.array.joins import stack
from graphdsl.array.logic import where
from graphdsl.array.promotion import widened
from graphdsl.array.ranges import arange
from graphdsl.array.sources import stop_gradient
from graphdsl.array.sparse_rows import summed
from graphdsl.autodiff.cotangents import is_differentiable
from graphdsl.ir.locations import misuse, validation_error
from graphdsl.ir.nodes import Operand, Output
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.scope import current_scope, scope_for
from graphdsl.optimizers.updates import Gradient


def _elements(gradient: Gradient) -> Output:
    """The gradient's elements, in any order, and perhaps some zeros."""
    if gradient.indices is None:
        return gradient.values
    # Each repeat of an index holds the whole sum of its rows, so only the first counts.
    indices, rows = summed(gradient.indices, gradient.values)
    places = arange(indices.shape[0])
    is_first = (places == 0) | (indices != take(indices, places - 1, axis=0, mode="clip"))
    return where(is_first[(..., *[None] * (len(rows.shape) - 1))], rows, 0)


def _norm(gradients: Sequence[Gradient]) -> tuple[Output, Output]:
    """The largest magnitude, and the norm in units of that, so that no square overflows."""
    elements, scope = list(map(_elements, gradients)), current_scope()
    peaks = [reductions.Max.create(scope, abs(x), None, allow_empty=True).y for x in elements]
    peak = stop_gradient(reductions.max(stack(peaks)))
    unit = where(isfinite(peak) & (peak > 0), peak, 1)
    return unit, sqrt(
        reductions.sum(stack([reductions.sum(squared_abs(x, unit)) for x in elements]))
    )


def clipped(gradients: Sequence[Gradient], max_norm: Operand, owner: str) -> list[Gradient]:
    """The gradients, scaled so that their norm is at most `max_norm`. Errors name `owner`."""
    unit, norm = _norm(gradients)
    limit = setting(max_norm, norm.dtype, owner, "max_norm", 0)
    if limit.rank:
        raise validation_error(f"max_norm must be a scalar, not {limit.type}", owner)
    # The two factors stay apart, since their product may be out of range.
    fits = unit * norm <= limit
    divisor, factor = where(fits, 1, unit), where(fits, 1, limit / norm)
    return [Gradient(astype(x / divisor * factor, x.dtype), indices) for x, indices in gradients]


def _tensors(gradients: Sequence[Output], owner: str) -> list[Output]:
    if not isinstance(gradients, list | tuple) or not all(
        isinstance(x, Output | Op) for x in gradients
    ):
        raise misuse("gradients are given as a list of tensors", owner)
    if not gradients:
        raise validation_error("there is no gradient", owner)
    tensors = [x.as_output() for x in gradients]
    for x in tensors:
        if not is_differentiable(x):
            raise validation_error(
                f"a gradient has floats, but {x.name} is {x.type}", owner, also=(TypeError,)
            )
    return tensors


def global_norm(gradients: Sequence[Output]) -> Output:
    """The square root of the sum of the squared magnitudes in a list of tensors.

    The result has at least 32 bits, and the squares neither overflow nor underflow.

    >>> with gd.Eager():
    ...     gd.optimizers.global_norm([gd.constant([3.0, 0.0]), gd.constant(4.0)]).as_tensor()
    array(5., dtype=float32)
    """
    tensors = _tensors(gradients, "global_norm")
    with scope_for(tensors).unnamed.with_sub_scope("global_norm"):
        unit, norm = _norm([Gradient(widened(x)) for x in tensors])
    return unit * norm


def clip_by_global_norm(gradients: Sequence[Output], max_norm: Operand) -> list[Output]:
    """Scales a list of tensors by one factor, so that their `global_norm` is at most `max_norm`.

    As in optax, they stay as they are if it is no larger already, and a NaN in one makes all NaN.
    Each keeps its shape and dtype. `max_norm` is a finite number or scalar, and at least 0. An
    optimiser's `minimize(loss, max_norm=)` does the same, and keeps sparse gradients sparse.

    >>> with gd.Eager():
    ...     gradients = [gd.constant([3.0, 0.0]), gd.constant(4.0)]
    ...     [x.as_tensor() for x in gd.optimizers.clip_by_global_norm(gradients, 2.5)]
    [array([1.5, 0. ], dtype=float32), array(2., dtype=float32)]
    """
    tensors = _tensors(gradients, name := "clip_by_global_norm")
    with scope_for([*tensors, max_norm]).unnamed.with_sub_scope(name):
        found = clipped([Gradient(widened(x)) for x in tensors], max_norm, name)
        return [astype(new.values, x.dtype) for new, x in zip(found, tensors, strict=True)]
