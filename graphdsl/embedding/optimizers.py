"""How a table's rows are updated. Each optimiser runs once for a row, on its summed gradient."""

import math
import numbers
from collections.abc import Sequence
from typing import Any, ClassVar, TypeAlias

import attrs

from graphdsl.array.arithmetic import clip, sign, sqrt
from graphdsl.array.logic import where
from graphdsl.ir.locations import validation_error
from graphdsl.ir.nodes import Output
from graphdsl.ir.opdef.constraints import ValueFault

Limits: TypeAlias = tuple[float | None, float | None]

_LARGEST = 3e38  # in float32
_SMALLEST = 2.0**-126  # XLA takes a smaller float32 for zero
_DIVIDES = "the rule divides by the learning rate, which is"
_ALLOW_ZERO = "to warm up from 0, use multiply_linear_by_lr=True"
_RANGES = {"beta1": (0, 1), "beta2": (0, 1), "lr_power": (-_LARGEST, 0)}


@attrs.frozen
class Dynamic:
    """A learning rate that is supplied with each step, in place of an optimiser's constant one.

    `tag` is its position in the `learning_rates` of `Layer.minimize` or
    `SendTPUEmbeddingGradients`. The tags of a configuration must count up from 0.
    """

    tag: int = 0


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and value <= math.inf  # which NaN is not


@attrs.frozen
class Optimizer:
    """The base of the tables' optimisers.

    `gradient_limits` clips the gradient before the update, and `limits` the row after it.
    """

    OP_NAME: ClassVar[str]
    """The optimiser's part in the names of the Load and Retrieve ops."""
    SLOTS: ClassVar[dict[str, float]] = {}
    """The state beside the parameters, each with its usual first value."""

    learning_rate: float | Dynamic = 0.01
    limits: Limits = attrs.field(default=(None, None), kw_only=True)
    gradient_limits: Limits = attrs.field(default=(None, None), kw_only=True)

    def __attrs_post_init__(self) -> None:
        for field in attrs.fields(type(self)):
            name, value = field.name, getattr(self, field.name)
            if name.endswith("limits"):
                is_valid = isinstance(value, tuple) and len(value) == 2
                given = [bound for bound in value if bound is not None] if is_valid else []
                is_valid = is_valid and all(map(_is_number, given)) and given == sorted(given)
                wanted = "a lower and an upper bound, each a number or None"
            elif isinstance(field.default, bool):
                is_valid, wanted = isinstance(value, bool), "True or False"
            else:
                low, high = _RANGES.get(name, (0, _LARGEST))
                wanted = f"a number from {low:g} to {high:g}"
                if name == "learning_rate" and isinstance(value, Dynamic):
                    is_valid = type(value.tag) is int and value.tag in range(2**31)
                else:
                    is_valid = _is_number(value) and low <= value <= high
            if not is_valid:
                raise validation_error(
                    f"{name} must be {wanted}, not {value!r}", type(self).__name__
                )

    @property
    def divides_by_rate(self) -> bool:
        """Whether the update divides by the learning rate, which then cannot be 0."""
        return False

    def check_rates(self, rates: Sequence[Any]) -> None:
        """Raises ValueFault for a dynamic rate that is negative, not finite, or a zero divisor."""
        if isinstance(self.learning_rate, Dynamic):
            rate = float(rates[self.learning_rate.tag])
            if not 0 <= rate < math.inf:
                raise ValueFault(f"a learning rate must be finite and at least 0, not {rate}")
            if self.divides_by_rate and rate < _SMALLEST:
                raise ValueFault(f"{_DIVIDES} {rate:g}: {_ALLOW_ZERO}")

    def updated(self, rate: Output, gradient: Output, rows: Sequence[Output]) -> list[Output]:
        """The new rows of the parameters and of each slot."""
        new, *slots = self.step(rate, _within(gradient, self.gradient_limits), rows)
        return [_within(new, self.limits), *slots]

    def step(self, rate: Output, g: Output, rows: Sequence[Output]) -> list[Output]:
        """The update rule without clipping: new `rows`, parameters first, for the gradient `g`."""
        raise NotImplementedError


def _within(x: Output, limits: Limits) -> Output:
    return x if limits == (None, None) else clip(x, *limits)


@attrs.frozen
class SGD(Optimizer):
    """Gradient descent for a Table: each row that was looked up moves by `-learning_rate * g`.

    `learning_rate` is a number or Dynamic. `gradient_limits` clips the row's summed gradient `g`,
    and `limits` the updated row. Each is a `(lower, upper)` tuple, with None for no bound.
    """

    OP_NAME = "StochasticGradientDescent"

    def step(self, rate: Output, g: Output, rows: Sequence[Output]) -> list[Output]:
        return [rows[0] - rate * g]


@attrs.frozen
class Adagrad(Optimizer):
    """Adagrad for a Table: a row moves by `-learning_rate * g / sqrt(accumulators)`.

    The accumulators first add `g * g`, and a Layer starts them at 0.1. There is no epsilon. The
    arguments are as for SGD.
    """

    OP_NAME = "Adagrad"
    SLOTS: ClassVar[dict[str, float]] = {"accumulators": 0.1}

    def step(self, rate: Output, g: Output, rows: Sequence[Output]) -> list[Output]:
        sums = rows[1] + g * g
        return [rows[0] - where(g == 0, 0, rate * g / sqrt(sums)), sums]


@attrs.frozen
class Adam(Optimizer):
    """Lazy Adam for a Table, with no bias correction: only looked-up rows and their moments move.

    `beta1` and `beta2` are the decay rates of the moments `m` and `v`. A row moves by
    `-learning_rate * m / sqrt(v + epsilon**2)`, or without `use_sum_inside_sqrt` the divisor is
    `sqrt(v) + epsilon`. The other arguments are as for SGD.
    """

    OP_NAME = "ADAM"
    SLOTS: ClassVar[dict[str, float]] = {"momenta": 0.0, "velocities": 0.0}

    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-7
    use_sum_inside_sqrt: bool = True

    def step(self, rate: Output, g: Output, rows: Sequence[Output]) -> list[Output]:
        w, m, v = rows
        m, v = m + (g - m) * (1 - self.beta1), v + (g * g - v) * (1 - self.beta2)
        root = sqrt(v + self.epsilon**2) if self.use_sum_inside_sqrt else sqrt(v) + self.epsilon
        return [w - where(m == 0, 0, rate * m / root), m, v]


@attrs.frozen
class FTRL(Optimizer):
    """Follow the regularised leader, for a Table.

    `l1` and `l2` are the strengths of regularisation, and `l1` sets small weights to exactly zero.
    An element's rate is `learning_rate / (accumulators**-lr_power + beta)`, where the accumulators
    sum its squared gradients. `multiply_linear_by_lr` stores the linear term times the learning
    rate, which is the only form that allows a rate of 0. The other arguments are as for SGD.
    """

    OP_NAME = "FTRL"
    SLOTS: ClassVar[dict[str, float]] = {"accumulators": 0.1, "linears": 0.0}

    l1: float = 0.0
    l2: float = 0.0
    lr_power: float = -0.5
    beta: float = 0.0
    multiply_linear_by_lr: bool = False

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        if self.learning_rate == 0 and self.divides_by_rate:
            raise validation_error(f"{_DIVIDES} 0", "FTRL", _ALLOW_ZERO)

    @property
    def divides_by_rate(self) -> bool:
        return not self.multiply_linear_by_lr

    def step(self, rate: Output, g: Output, rows: Sequence[Output]) -> list[Output]:
        w, before, z = rows
        sums = before + g * g
        old, new = (sqrt(a) if self.lr_power == -0.5 else a**-self.lr_power for a in (before, sums))
        if self.multiply_linear_by_lr:  # this form never divides by the rate, which may be zero
            z, l1 = z + g * rate - (new - old) * w, self.l1 * rate
            scale = new + self.beta + 2 * self.l2 * rate
        else:
            z, l1 = z + g - (new - old) / rate * w, self.l1 + 0 * rate
            scale = (new + self.beta) / rate + 2 * self.l2
        return [where(abs(z) <= l1, 0, (sign(z) * l1 - z) / scale), sums, z]


KINDS = (SGD, Adagrad, Adam, FTRL)
