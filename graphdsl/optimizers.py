"""Optimisers, which add the ops of a training step to a graph."""

import functools
import math
import numbers
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from graphdsl.array.arithmetic import sqrt
from graphdsl.array.assertions import setting
from graphdsl.array.builders import build
from graphdsl.array.casts import astype
from graphdsl.array.exponential import expm1
from graphdsl.array.indexing import Rows, take
from graphdsl.array.logic import where
from graphdsl.array.promotion import widened
from graphdsl.array.sizes import ensure_shape
from graphdsl.array.sparse_rows import joined, summed
from graphdsl.autodiff.cotangents import Cotangents, is_differentiable, total
from graphdsl.autodiff.gradients import ancestors, differentiate, float_tensor
from graphdsl.ir.locations import misuse, validation_error
from graphdsl.ir.nodes import Operand, Operation, Output, SupportsOutput
from graphdsl.ir.scope import Scope, current_scope, scope_for
from graphdsl.ir.types.dtypes import HALF, Array, at_least_32_bits
from graphdsl.variables import AssignScatter, NoOp, Variable, VariableOp, declare, master_of

__all__ = ["SGD", "Adagrad", "Adam"]

_LARGEST = 3e38  # in float32


class _Optimizer:
    """Base of the optimisers. Their state is kept in slots: variables that are not trainable."""

    _is_linear = False  # if true, repeated rows can be applied one by one, without summing

    def __init__(self, learning_rate: Operand, lazy: bool) -> None:
        if not isinstance(lazy, bool):
            raise misuse(f"lazy is a bool, not {lazy!r}", type(self).__name__)
        self._keeps_rows = lazy
        if not isinstance(learning_rate, numbers.Real | Output):
            raise misuse(f"the learning rate is a number or a tensor, not {learning_rate!r}")
        is_tensor = isinstance(learning_rate, Output)
        self.learning_rate = (
            learning_rate if is_tensor else self._setting("learning_rate", learning_rate)
        )
        self._homes: dict[object, Scope] = {}
        self._slots: dict[tuple[object, str], Variable] = {}

    def minimize(
        self, loss: SupportsOutput, variables: Sequence[Variable] | None = None
    ) -> Operation:
        """Returns an operation that takes one step down the gradient of `loss` when it is run.

        A `loss` that is not a scalar is summed. `variables` is a list of float variables, and
        defaults to the trainable ones that `loss` is computed from. A variable with no gradient is
        left alone; if none has one, it raises ValidationError.
        """
        if variables is None:
            made = ancestors(float_tensor(loss, scope_for([loss]), "the loss"))
            handles = (
                op.outputs[0] for op in made if op.is_a(VariableOp) and op.attrs["trainable"]
            )
            variables = [Variable(handle) for handle in handles if is_differentiable(handle)]
        with scope_for([loss]).unnamed:
            found = differentiate(
                loss,
                self._checked(variables),
                lambda terms: (
                    not terms or (self._keeps_rows and all(isinstance(p, Rows) for p in terms))
                ),
            )
        return self._apply(
            [(terms, v) for terms, v in zip(found, variables, strict=True) if terms], loss
        )

    def apply_gradients(self, pairs: Iterable[tuple[Output, Variable]]) -> Operation:
        """Returns an operation that takes one step with the given `(gradient, variable)` pairs.

        Use it with `gd.gradients` to clip or scale the gradients first. Each gradient must have the
        shape of its variable, and no variable may be listed twice. The whole variable is updated,
        even if the optimiser is `lazy`.

        >>> with gd.Graph() as graph:
        ...     w = gd.variable(3.0)
        ...     (slope,) = gd.gradients(w * w, [w])
        ...     step = gd.optimizers.SGD(0.5).apply_gradients([(gd.clip(slope, -1, 1), w)])
        >>> session = gd.Session(graph, "numpy")
        >>> session.run(step)
        >>> session.run(w)
        array(2.5, dtype=float32)
        """
        given = list(pairs)
        if not all(
            isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], Output)
            for pair in given
        ):
            raise misuse("it takes (gradient, variable) pairs", type(self).__name__)
        variables = self._checked([v for _, v in given])
        return self._apply([([ensure_shape(g, v.shape)], v) for g, v in given], variables[0])

    def _setting(self, name: str, value: object, below: float = _LARGEST) -> float:
        if not isinstance(value, numbers.Real) or value < 0 or not value < below:
            reason = f"{name} must be from 0 up to but without {below:g}, not {value!r:.40}"
            raise validation_error(reason, type(self).__name__)
        return float(value)

    def _checked(self, variables: Sequence[Variable]) -> Sequence[Variable]:
        name = type(self).__name__
        if not isinstance(variables, list | tuple) or not all(
            isinstance(v, Variable) for v in variables
        ):
            raise misuse("variables are given as a list of what gd.variable makes", name)
        if (whole := next((v for v in variables if not is_differentiable(v)), None)) is not None:
            raise validation_error(
                f"{whole.op.name!r} is {whole.type}, and only floats can be trained", name
            )
        if not variables:
            raise validation_error("there is no trainable variable to change", name)
        if len({v.op for v in variables}) < len(variables):
            raise validation_error("a variable is listed twice", name)
        return variables

    def _apply(self, pairs: Sequence[tuple[Cotangents, Variable]], operand: object) -> Operation:
        if not pairs:
            raise validation_error(
                "the loss has no gradient for any of the variables", type(self).__name__
            )
        outer = scope_for([operand])
        with outer.unnamed.with_sub_scope(type(self).__name__):
            # Every change is worked out before the first write, so a failure leaves all as it was.
            planned = [each for terms, v in pairs for each in self._planned(terms, v)]
            writes = [write() for write in planned]
        step = NoOp.create(outer.with_control_dependencies([*outer.control_dependencies, *writes]))
        return step.op

    def _planned(self, terms: Cotangents, v: Variable) -> list[Callable[[], Output]]:
        """Builds the new values for `v` and its slots, and returns functions that write them."""
        wide = at_least_32_bits(v.dtype)
        rate = setting(self.learning_rate, wide, type(self).__name__, "learning rate", 0)
        rows = [term for term in terms if isinstance(term, Rows)]
        if rows:
            indices, gradient = joined(rows, v.shape[0])
            if self._is_linear and v.dtype is wide:
                return [functools.partial(v.scatter_add, indices, -gradient * rate, mode="strict")]
            indices, gradient = summed(indices, gradient)
            update = _Update(self, v, indices)
        else:
            gradient, update = astype(total(terms, v), wide), _Update(self, v, None)
        update.subtract(self._step(gradient, rate, update))
        return update.writes

    def _slot(self, owner: Variable, name: str, initial: Array) -> Variable:
        """The slot `name` of `owner`, made in the outermost graph so a step can be in a loop."""
        root = current_scope().env.root
        if root not in self._homes:
            self._homes[root] = root.scope.with_sub_scope(f"{type(self).__name__}.state")
        if (key := (owner.op, name)) not in self._slots:
            sharding = owner.sharding if initial.ndim else None
            path = f"{owner.op.name}/{name}"
            self._slots[key] = declare(self._homes[root], path, initial, False, sharding)
        return self._slots[key]

    def _step(self, gradient: Output, rate: Output, update: "_Update") -> Output:
        """What to subtract from the variable."""
        raise NotImplementedError


class _Update:
    """The reads and pending writes for one variable's step: all of it, or the rows `indices`."""

    def __init__(self, optimizer: _Optimizer, v: Variable, indices: Output | None) -> None:
        self._optimizer, self._v, self._indices = optimizer, v, indices
        self.writes: list[Callable[[], Output]] = []

    def changed(self, name: str, fill: float, change: Callable[[Output], Output]) -> Output:
        """Applies `change` to a slot and returns the new value.

        The slot has the variable's shape, and starts filled with `fill`.
        """
        start = np.array(fill, at_least_32_bits(self._v.dtype).dtype)
        shape = tuple(map(int, self._v.shape))
        slot = self._optimizer._slot(self._v, name, np.broadcast_to(start, shape))
        self._write(slot, new := change(self._read(slot)))
        return new

    def counted(self) -> Output:
        """Advances the variable's count of steps, and returns the count including this step."""
        steps = self._optimizer._slot(self._v, "steps", np.array(0, np.int64))
        self.writes.append(functools.partial(steps.assign, count := steps + 1))
        return count

    def subtract(self, step: Output) -> None:
        old = self._read(self._v)
        if old.dtype not in HALF:
            self._write(self._v, old - step)
            return
        # A 16-bit variable would round small steps away, so they go to a float32 copy. The copy is
        # stale wherever it no longer rounds to the variable, as at first or after an assignment.
        master = master_of(self._v)
        kept = self._read(master)
        new = where(astype(kept, old.dtype) == old, kept, widened(old)) - step
        self._write(master, new)
        self._write(self._v, astype(new, old.dtype))

    def _read(self, x: Variable) -> Output:
        return x.read() if self._indices is None else take(x, self._indices, axis=0, mode="strict")

    def _write(self, x: Variable, new: Output) -> None:
        if self._indices is None:
            self.writes.append(functools.partial(x.assign, new))
        else:
            indices = self._indices
            self.writes.append(lambda: build(AssignScatter, x.handle, indices, new, "strict"))


def _over(top: Output, bottom: Output) -> Output:
    """`top / bottom`, but 0 where `top` is 0: with no epsilon, a zero gradient gives 0 / 0."""
    return where(top == 0, 0, top / bottom)


class SGD(_Optimizer):
    """Gradient descent: each step subtracts `learning_rate * velocity` from a variable.

    `velocity = momentum * velocity + gradient`, and starts at zero. `momentum` is at least 0 and
    below 1. `learning_rate` is a number or a tensor, and cannot be negative. If the loss reads a
    variable only by rows, as `take` on axis 0 does, momentum still moves the other rows; with
    `lazy=True`, only the rows that were read and their velocities change.

    >>> with gd.Graph() as graph:
    ...     w = gd.variable(3.0)
    ...     step = gd.optimizers.SGD(0.25).minimize(w * w)
    >>> session = gd.Session(graph, "numpy")
    >>> session.run(step)
    >>> session.run(w)  # 3 - 0.25 * 6
    array(1.5, dtype=float32)
    """

    def __init__(
        self, learning_rate: Operand = 0.01, momentum: float = 0.0, *, lazy: bool = False
    ) -> None:
        super().__init__(learning_rate, lazy)
        self.momentum = self._setting("momentum", momentum, below=1)
        self._is_linear = not momentum
        self._keeps_rows |= self._is_linear

    def _step(self, gradient: Output, rate: Output, update: _Update) -> Output:
        if not self.momentum:
            return rate * gradient
        return rate * update.changed("velocity", 0, lambda old: self.momentum * old + gradient)


class Adagrad(_Optimizer):
    """Each step subtracts `learning_rate * gradient / (sqrt(accumulator) + epsilon)`.

    Each element has an accumulator, which starts at `initial_accumulator` and adds the squared
    gradient before each step. `learning_rate` is a number or a tensor. No setting may be negative.
    If the loss reads a variable only by rows, as `take` on axis 0 does, only those rows are
    updated.

    >>> with gd.Graph() as graph:
    ...     w = gd.variable(2.0)
    ...     step = gd.optimizers.Adagrad(0.5, initial_accumulator=9.0).minimize(w * w)
    >>> session = gd.Session(graph, "numpy")
    >>> session.run(step)
    >>> print(session.run(w).round(4))  # 2 - 0.5 * 4 / sqrt(9 + 16)
    1.6
    """

    def __init__(
        self, learning_rate: Operand = 0.01, initial_accumulator: float = 0.1, epsilon: float = 1e-7
    ) -> None:
        super().__init__(learning_rate, lazy=True)  # a row with no gradient would not move anyway
        self.initial_accumulator = self._setting("initial_accumulator", initial_accumulator)
        self.epsilon = self._setting("epsilon", epsilon)

    def _step(self, gradient: Output, rate: Output, update: _Update) -> Output:
        start = self.initial_accumulator
        sums = update.changed("accumulator", start, lambda old: old + gradient * gradient)
        return rate * _over(gradient, sqrt(sums) + self.epsilon)


class Adam(_Optimizer):
    """Kingma and Ba's Adam: each step subtracts `learning_rate * m / (sqrt(v) + epsilon)`.

    `m` and `v` are moving averages of the gradient and its square, corrected for starting at zero.
    Their decay rates `beta1` and `beta2` are at least 0 and below 1. `learning_rate` is a number or
    a tensor, and cannot be negative. If the loss reads a variable only by rows, as `take` on axis 0
    does, the other rows still move; with `lazy=True`, only the rows that were read and their
    averages change.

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
        learning_rate: Operand = 0.001,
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

    def _step(self, gradient: Output, rate: Output, update: _Update) -> Output:
        count = astype(update.counted(), gradient.dtype)

        def mean(name: str, beta: float, sample: Output) -> Output:
            moment = update.changed(name, 0, lambda old: beta * old + (1 - beta) * sample)
            return moment * (-1 / expm1(count * math.log(beta))) if beta else moment

        first, second = mean("m", self.beta1, gradient), mean("v", self.beta2, gradient * gradient)
        return rate * _over(first, sqrt(second) + self.epsilon)
