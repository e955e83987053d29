"""The optimisers: what each subtracts from a variable, given its gradient."""

import math
from collections.abc import Callable

from graphdsl.array.arithmetic import sqrt
from graphdsl.array.casts import astype
from graphdsl.array.exponential import expm1
from graphdsl.array.logic import where
from graphdsl.ir.locations import misuse
from graphdsl.ir.nodes import Operand, Output
from graphdsl.optimizers.base import Optimizer
from graphdsl.optimizers.schedules import Schedule
from graphdsl.optimizers.updates import Update
from graphdsl.variables import Variable


def _squared(gradient: Output) -> Output:
    """The square of each element's magnitude, which is real even for a complex gradient."""
    size = abs(gradient)
    return size * size


def _over(top: Output, bottom: Output) -> Output:
    """`top / bottom`, but 0 where `top` is 0: with no epsilon, a zero gradient gives 0 / 0."""
    return where(top == 0, 0, top / bottom)


class SGD(Optimizer):
    """Gradient descent: each step subtracts `learning_rate * velocity` from a variable.

    `velocity = momentum * velocity + gradient`, and starts at zero. `momentum` is at least 0 and
    below 1. `learning_rate` is a number, a tensor or a schedule, and cannot be negative. If the
    loss reads a variable only by rows, as `take` on axis 0 does, momentum still moves the other
    rows; with `lazy=True`, only the rows that were read and their velocities change.

    >>> with gd.Graph() as graph:
    ...     w = gd.variable(3.0)
    ...     step = gd.optimizers.SGD(0.25).minimize(w * w)
    >>> session = gd.Session(graph, "numpy")
    >>> session.run(step)
    >>> session.run(w)  # 3 - 0.25 * 6
    array(1.5, dtype=float32)
    """

    def __init__(
        self, learning_rate: Operand | Schedule = 0.01, momentum: float = 0.0, *, lazy: bool = False
    ) -> None:
        super().__init__(learning_rate, lazy)
        self.momentum = self._setting("momentum", momentum, below=1)
        self._is_linear = not momentum
        self._keeps_rows |= self._is_linear

    def _step(self, gradient: Output, rate: Output, update: Update) -> Output:
        if not self.momentum:
            return rate * gradient
        return rate * update.accumulated("velocity", gradient, decay=self.momentum)


class Adagrad(Optimizer):
    """Each step subtracts `learning_rate * gradient / (sqrt(accumulator) + epsilon)`.

    Each element has an accumulator, which starts at `initial_accumulator` and adds the squared
    gradient before each step. `learning_rate` is a number, a tensor or a schedule. No setting may
    be negative. If the loss reads a variable only by rows, as `take` on axis 0 does, only those
    rows are updated.

    >>> with gd.Graph() as graph:
    ...     w = gd.variable(2.0)
    ...     step = gd.optimizers.Adagrad(0.5, initial_accumulator=9.0).minimize(w * w)
    >>> session = gd.Session(graph, "numpy")
    >>> session.run(step)
    >>> print(session.run(w).round(4))  # 2 - 0.5 * 4 / sqrt(9 + 16)
    1.6
    """

    def __init__(
        self,
        learning_rate: Operand | Schedule = 0.01,
        initial_accumulator: float = 0.1,
        epsilon: float = 1e-7,
    ) -> None:
        super().__init__(learning_rate, lazy=True)  # a row with no gradient would not move anyway
        self.initial_accumulator = self._setting("initial_accumulator", initial_accumulator)
        self.epsilon = self._setting("epsilon", epsilon)

    def _step(self, gradient: Output, rate: Output, update: Update) -> Output:
        sums = update.accumulated("accumulator", _squared(gradient), start=self.initial_accumulator)
        return rate * _over(gradient, sqrt(sums) + self.epsilon)


class Adam(Optimizer):
    """Kingma and Ba's Adam: each step subtracts `learning_rate * m / (sqrt(v) + epsilon)`.

    `m` and `v` are moving averages of the gradient and its square, corrected for starting at zero.
    Their decay rates `beta1` and `beta2` are at least 0 and below 1. `learning_rate` is a number, a
    tensor or a schedule, and cannot be negative. If the loss reads a variable only by rows, as
    `take` on axis 0 does, the other rows still move; with `lazy=True`, only the rows that were read
    and their averages change.

    >>> with gd.Graph() as graph:
    ...     w = gd.variable(3.0)
    ...     step = gd.optimizers.Adam(0.1).minimize(w * w)
    >>> session = gd.Session(graph, "numpy")
    >>> session.run(step)
    >>> print(session.run(w).round(4))  # the first step has the size of the learning rate
    2.9
    """

    def __init__(
        self,
        learning_rate: Operand | Schedule = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        *,
        lazy: bool = False,
    ) -> None:
        super().__init__(learning_rate, lazy)
        self.beta1 = self._setting("beta1", beta1, below=1)
        self.beta2 = self._setting("beta2", beta2, below=1)
        self.epsilon = self._setting("epsilon", epsilon)

    def _step(self, gradient: Output, rate: Output, update: Update) -> Output:
        count = astype(update.steps_taken + 1, rate.dtype)

        def mean(name: str, beta: float, sample: Output) -> Output:
            moment = update.accumulated(name, (1 - beta) * sample, decay=beta)
            return moment * (-1 / expm1(count * math.log(beta))) if beta else moment

        first, second = mean("m", self.beta1, gradient), mean("v", self.beta2, _squared(gradient))
        return rate * _over(first, sqrt(second) + self.epsilon)


class AdamW(Adam):
    """Adam with decoupled weight decay, as `optax.adamw`.

    Each step subtracts `learning_rate * (m / (sqrt(v) + epsilon) + weight_decay * variable)`.
    `mask` is a function that says whether a variable decays; without it, all do. With `lazy=True`,
    rows that the loss does not read do not decay either. The other settings are those of `Adam`.

    >>> with gd.Graph() as graph:
    ...     w = gd.variable(3.0)
    ...     step = gd.optimizers.AdamW(0.1, weight_decay=0.5).minimize(w * w)
    >>> session = gd.Session(graph, "numpy")
    >>> session.run(step)
    >>> print(session.run(w).round(4))  # 3 - 0.1 * (1 + 0.5 * 3)
    2.75
    """

    def __init__(
        self,
        learning_rate: Operand | Schedule = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        *,
        weight_decay: float = 1e-4,
        mask: Callable[[Variable], bool] | None = None,
        lazy: bool = False,
    ) -> None:
        super().__init__(learning_rate, beta1, beta2, epsilon, lazy=lazy)
        self.weight_decay = self._setting("weight_decay", weight_decay)
        if mask is not None and not callable(mask):
            raise misuse(f"mask is a function of a variable, not {mask!r:.40}", "AdamW")
        self.mask = mask

    def _step(self, gradient: Output, rate: Output, update: Update) -> Output:
        step = super()._step(gradient, rate, update)
        if not self.weight_decay or (self.mask and not self.mask(update.variable)):
            return step
        return step + rate * self.weight_decay * update.value
