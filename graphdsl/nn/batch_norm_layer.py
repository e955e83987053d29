"""BatchNormLayer, a batch normalisation that has its own variables and running statistics."""

import numbers

import numpy as np

from graphdsl.array.arithmetic import maximum
from graphdsl.array.casts import astype
from graphdsl.array.logic import where
from graphdsl.array.reductions import sum
from graphdsl.array.reshapes import reshape
from graphdsl.array.sizes import ensure_shape
from graphdsl.array.sources import constant, identity
from graphdsl.dependencies import AfterUpdates, after
from graphdsl.ir.locations import misuse, validation_error
from graphdsl.ir.nodes import Operand, Output, SupportsOutput
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.operands import lift
from graphdsl.ir.scope import scope_for
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.dtypes import FLOAT, DType, DTypeLike, at_least_32_bits
from graphdsl.ir.types.sizes.dims import Dim, product
from graphdsl.nn.normalisation import batch_norm
from graphdsl.variables import Variable, variable

_NAME = "BatchNormLayer"
_FLOAT32 = np.finfo(np.float32)


class BatchNormLayer:
    """Batch normalisation whose running statistics move whenever it trains.

    It makes the variables `scale` and `offset`, unless they are turned off, and `mean` and
    `variance`, which are not trainable and have at least 32 bits. Each has `channels` elements, and
    is named under `name`, by default "batch_norm". Call the layer any number of times to apply it.

    A run that trains sets each statistic to `momentum * old + (1 - momentum) * new`, where `new` is
    the batch's mean or its unbiased variance over every axis but `axis`. `momentum` is at least 0
    and below 1, and `epsilon` is positive.

    >>> with gd.Graph() as graph:
    ...     norm = gd.nn.BatchNormLayer(1, momentum=0.5)
    ...     y = norm([[2.0], [6.0]], training=True)
    >>> session = gd.Session(graph, "numpy")
    >>> session.run(y).round(3)
    array([[-1.], [ 1.]], dtype=float32)
    >>> session.run([norm.mean, norm.variance])
    [array([2.], dtype=float32), array([4.5], dtype=float32)]
    """

    def __init__(
        self,
        channels: int,
        *,
        axis: int = -1,
        momentum: float = 0.9,
        epsilon: float = 1e-5,
        scale: bool = True,
        offset: bool = True,
        dtype: DTypeLike = dtypes.float32,
        name: str | None = None,
    ) -> None:
        _check_settings(channels, axis, momentum, epsilon, scale, offset)
        self._channels, self._axis = int(channels), int(axis)
        self._momentum, self._epsilon = float(momentum), float(epsilon)
        narrow = _float_dtype(dtype)
        wide = at_least_32_bits(narrow)
        ones, zeros = np.ones(self._channels), np.zeros(self._channels)
        with scope_for((), name).with_sub_scope("batch_norm"):
            self.scale = variable(ones, "scale", dtype=narrow) if scale else None
            self.offset = variable(zeros, "offset", dtype=narrow) if offset else None
            self.mean = variable(zeros, "mean", trainable=False, dtype=wide)
            self.variance = variable(ones, "variance", trainable=False, dtype=wide)

    def __call__(self, x: Operand, *, training: bool | SupportsOutput) -> Output:
        """The float `x` normalised, scaled and offset, with the same dtype and shape.

        `training` is a bool, or a bool scalar tensor. If it is true, the batch's own mean and
        biased variance are used, and a run that needs the result, or a gradient of anything that is
        computed from it, moves the running statistics. If it is false, those are used and stay.
        """
        outer = scope_for([x, self.mean])
        # This name is not the variables', so that a call does not renumber a later layer's.
        with outer.unnamed.with_sub_scope(_NAME) as inner:
            x, mode = self._checked(lift(inner, x, None, _NAME)), _mode(training)
            is_double = dtypes.float64 in (x.dtype, self.mean.dtype)
            wide = astype(x, dtypes.float64 if is_double else dtypes.float32)
            if mode is False:
                mean, variance = (self._spread(v, wide) for v in (self.mean, self.variance))
                writes: list[Output] = []
            else:
                mean, variance, writes = self._training_statistics(wide, mode)
            scale, offset = (
                None if v is None else self._spread(v, wide) for v in (self.scale, self.offset)
            )
            y = batch_norm(wide, mean, variance, scale, offset, epsilon=self._epsilon)
            y = astype(y, x.dtype)
        if writes:
            return AfterUpdates.create(after(outer, writes), y).y
        with outer:
            return y if outer.is_plain else identity(y)

    def _checked(self, x: Output) -> Output:
        """`x`, with a channel axis that is known to have the layer's size."""
        if x.dtype not in FLOAT:
            raise validation_error(
                f"x must be a float, but it is {x.type}", _NAME, also=(TypeError,)
            )
        if x.rank is None:
            hint = "give it a shape with gd.ensure_shape"
            raise validation_error(f"the rank of x must be known, but it is {x.type}", _NAME, hint)
        if x.rank < 2 or not -x.rank <= self._axis < x.rank:
            reason = f"x needs a batch axis, and channels on axis {self._axis}, but it is {x.type}"
            raise validation_error(reason, _NAME)
        shape = list(x.shape)
        found, shape[self._axis] = shape[self._axis], self._channels
        if isinstance(found, Dim):
            return ensure_shape(x, shape)
        if found != self._channels:
            reason = f"it has {self._channels} channels, but axis {self._axis} of {x.type} has "
            raise validation_error(f"{reason}{found}", _NAME)
        return x

    def _spread(self, vector: Output, x: Output) -> Output:
        """A value for each channel, in the dtype of `x` and a shape that broadcasts to it."""
        value, later = astype(vector.as_output(), x.dtype), ~self._axis % len(x.shape)
        return reshape(value, [self._channels, *[1] * later]) if later else value

    def _training_statistics(
        self, x: Output, mode: bool | Output
    ) -> tuple[Output, Output, list[Output]]:
        """The mean and the variance to normalise with, and the writes of the running ones."""
        axes = [axis for axis in range(len(x.shape)) if axis != self._axis % len(x.shape)]
        size = product(*(x.shape[axis] for axis in axes))
        count = constant(size if isinstance(size, Dim) else float(size), x.dtype)
        # Neither divisor is ever 0, so a batch that is too small gives no NaN, even in a gradient.
        divisor = maximum(count, 1)
        mean = sum(x, axis=axes) / divisor
        centred = x - self._spread(mean, x)
        squares = sum(centred * centred, axis=axes)
        variance, unbiased = squares / divisor, squares / maximum(count - 1, 1)
        has_mean, has_variance = count >= 1, count >= 2
        if isinstance(mode, Output):
            has_mean, has_variance = has_mean & mode, has_variance & mode
            mean = where(mode, mean, astype(self.mean.read(), x.dtype))
            variance = where(mode, variance, astype(self.variance.read(), x.dtype))
        writes = [
            self._moved(self.mean, mean, has_mean),
            self._moved(self.variance, unbiased, has_variance),
        ]
        return self._spread(mean, x), self._spread(variance, x), writes

    def _moved(self, statistic: Variable, target: Output, moves: Output) -> Output:
        old = statistic.read()
        new = self._momentum * old + (1 - self._momentum) * astype(target, old.dtype)
        return statistic.assign(where(moves, new, old))


def _mode(training: object) -> bool | Output:
    if isinstance(training, bool | np.bool_):
        return bool(training)
    if not isinstance(training, Output | Op):
        raise misuse(f"training is a bool or a bool tensor, not {training!r:.40}", _NAME)
    flag = training.as_output()
    if flag.dtype is not dtypes.bool_ or flag.rank:
        raise validation_error(f"training must be a bool scalar, not {flag.type}", _NAME)
    return ensure_shape(flag, ()) if flag.rank is None else flag


def _float_dtype(dtype: DTypeLike) -> DType:
    try:
        found = dtypes.as_dtype(dtype)
    except TypeError as error:
        raise misuse(str(error), _NAME) from None
    if found not in FLOAT:
        raise validation_error(f"dtype must be a float, not {found}", _NAME, also=(TypeError,))
    return found


def _check_settings(
    channels: object, axis: object, momentum: object, epsilon: object, scale: object, offset: object
) -> None:
    for name, value in (("channels", channels), ("axis", axis)):
        if not isinstance(value, numbers.Integral) or isinstance(value, bool):
            raise misuse(f"{name} is an integer, not {value!r:.40}", _NAME)
    for name, value in (("scale", scale), ("offset", offset)):
        if not isinstance(value, bool):
            raise misuse(f"{name} is a bool, not {value!r:.40}", _NAME)
    tiny, largest = float(_FLOAT32.tiny), float(_FLOAT32.max)  # or float32 would make it 0 or inf
    for name, value, low, high, wanted in (
        ("channels", channels, 1, 2**63, "at least 1"),
        ("momentum", momentum, 0, 1, "from 0 up to but without 1"),
        ("epsilon", epsilon, tiny, largest, "positive and finite in float32"),
    ):
        if not isinstance(value, numbers.Real) or value < low or not value < high:
            raise validation_error(f"{name} must be {wanted}, not {value!r:.40}", _NAME)
