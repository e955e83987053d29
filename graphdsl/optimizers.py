"""Optimisers, which add the ops of a training step to a graph."""

import functools
import math
import numbers
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

import numpy as np

from graphdsl.array.arithmetic import sqrt
from graphdsl.array.casting import astype
from graphdsl.array.exponential import expm1
from graphdsl.array.indexing import Rows, take
from graphdsl.array.logic import where
from graphdsl.array.promotion import widened
from graphdsl.array.rows import distinct, joined
from graphdsl.array.shaping import ensure_shape
from graphdsl.control.variables import NoOp, Variable, VariableOp, declare
from graphdsl.ir import dtypes
from graphdsl.ir.dtypes import DType
from graphdsl.ir.nodes import Operand, Operation, Output, SupportsOutput
from graphdsl.ir.scope import Scope, current_scope, scope_for
from graphdsl.ir.sites import misuse, refusal
from graphdsl.passes.gradients.differentiate import ancestors, differentiate, float_tensor
from graphdsl.passes.gradients.parts import Parts, is_float

__all__ = ["SGD", "Adagrad", "Adam"]

_LARGEST = 3e38  # in float32
_Read: TypeAlias = Callable[[Variable], Output]
_Changes: TypeAlias = Iterable[tuple[Variable, Output]]


class _Optimizer:
    """An optimiser's own state is in variables too, which are not trainable."""

    _is_linear = False  # so that a row which comes twice can be applied twice

    def __init__(self, learning_rate: Operand) -> None:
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
        """One step down the gradient of the sum of `loss`, each time that it is run.

        `variables` defaults to the trainable float ones that `loss` is computed from.
        """
        if variables is None:
            made = ancestors(float_tensor(loss, scope_for([loss]), "the loss"))
            handles = (
                op.outputs[0]
                for op in made
                if op.type == VariableOp.OP_NAME and op.attrs["trainable"]
            )
            variables = [Variable(handle) for handle in handles if is_float(handle)]
        with scope_for([loss]).unnamed:
            found = differentiate(
                loss,
                self._checked(variables),
                lambda parts: all(isinstance(p, Rows) for p in parts),
            )
        return self._apply(
            [(parts, v) for parts, v in zip(found, variables, strict=True) if parts], loss
        )

    def apply_gradients(self, pairs: Iterable[tuple[Output, Variable]]) -> Operation:
        """The step for `(gradient, variable)` pairs, which lets you clip or scale them first."""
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
            raise refusal(reason, type(self).__name__)
        return float(value)

    def _checked(self, variables: Sequence[Variable]) -> Sequence[Variable]:
        name = type(self).__name__
        if not isinstance(variables, list | tuple) or not all(
            isinstance(v, Variable) for v in variables
        ):
            raise misuse("variables are given as a list of what gd.variable makes", name)
        if not variables:
            raise refusal("there is no trainable variable to change", name)
        if len({v.op for v in variables}) < len(variables):
            raise refusal("a variable is listed twice", name)
        return variables

    def _apply(self, pairs: Sequence[tuple[Parts, Variable]], operand: object) -> Operation:
        if not pairs:
            raise refusal("the loss has no gradient for any of the variables", type(self).__name__)
        outer = scope_for([operand])
        with outer.unnamed.with_sub_scope(type(self).__name__):
            # Every change is worked out before the first write, so a failure leaves all as it was.
            planned = [each for parts, v in pairs for each in self._planned(parts, v)]
            writes = [*(write() for write in planned), *self._counts()]
        step = NoOp.create(outer.with_control_dependencies([*outer.control_dependencies, *writes]))
        return step.op

    def _planned(self, parts: Parts, v: Variable) -> list[Callable[[], Output]]:
        rows = [part for part in parts if isinstance(part, Rows)]
        rate = self.learning_rate
        rate = astype(rate, _wide(v.dtype)) if isinstance(rate, Output) else rate
        if not rows:
            (gradient,) = (part for part in parts if isinstance(part, Output))
            changes = self._changes(
                v, widened(gradient.as_output()), rate, lambda slot: slot.read()
            )
            return [
                functools.partial(x.assign_add, astype(change, x.dtype)) for x, change in changes
            ]
        indices, values = joined(rows, v.shape[0])
        counts = None
        if not self._is_linear:
            indices, values, counts = distinct(indices, widened(values))
        changes = self._changes(
            v, widened(values), rate, lambda slot: take(slot, indices, axis=0, mode="strict")
        )
        return [
            functools.partial(
                x.scatter_add,
                indices,
                astype(change if counts is None else where(counts, change, 0), x.dtype),
                mode="strict",
            )
            for x, change in changes
        ]

    def _slot(self, owner: Variable | None, name: str, fill: float) -> Variable:
        """State that lives in the outermost graph, so that a step can be inside a loop."""
        root = current_scope().env.root
        if root not in self._homes:
            self._homes[root] = root.scope.with_sub_scope(f"{type(self).__name__}.state")
        if (key := (owner.op if owner is not None else root, name)) not in self._slots:
            if owner is None:
                path, initial = name, np.array(fill, np.int64)
            else:
                path = f"{owner.op.name}/{name}"
                initial = np.broadcast_to(
                    np.array(fill, _wide(owner.dtype).dtype), tuple(map(int, owner.shape))
                )
            self._slots[key] = declare(
                self._homes[root], path, initial, False, None if owner is None else owner.sharding
            )
        return self._slots[key]

    def _counts(self) -> list[Output]:
        """The writes that count a step."""
        return []

    def _changes(self, v: Variable, gradient: Output, rate: Operand, read: _Read) -> _Changes:
        """What to add to the variable and to its slots. `read` gives the rows in question."""
        raise NotImplementedError


def _wide(dtype: DType) -> DType:
    return dtypes.float32 if dtype in dtypes.HALF else dtype


class SGD(_Optimizer):
    """Gradient descent. With `momentum`, it follows `velocity = momentum * velocity + gradient`."""

    def __init__(self, learning_rate: Operand = 0.01, momentum: float = 0.0) -> None:
        super().__init__(learning_rate)
        self.momentum = self._setting("momentum", momentum, below=1)
        self._is_linear = not momentum

    def _changes(self, v: Variable, gradient: Output, rate: Operand, read: _Read) -> _Changes:
        if not self.momentum:
            return [(v, -gradient * rate)]
        velocity = self._slot(v, "velocity", 0)
        old = read(velocity)
        change = gradient - (1 - self.momentum) * old
        return [(velocity, change), (v, -(old + change) * rate)]


class Adagrad(_Optimizer):
    """Divides each element's step by the root of the sum of its squared gradients so far."""

    def __init__(
        self, learning_rate: Operand = 0.01, initial_accumulator: float = 0.1, epsilon: float = 1e-7
    ) -> None:
        super().__init__(learning_rate)
        self.initial_accumulator = self._setting("initial_accumulator", initial_accumulator)
        self.epsilon = self._setting("epsilon", epsilon)

    def _changes(self, v: Variable, gradient: Output, rate: Operand, read: _Read) -> _Changes:
        sums = self._slot(v, "accumulator", self.initial_accumulator)
        square = gradient * gradient
        return [(sums, square), (v, -gradient * rate / (sqrt(read(sums) + square) + self.epsilon))]


class Adam(_Optimizer):
    """Adam, as Kingma and Ba give it. For a gradient in rows, only those rows' moments move."""

    def __init__(
        self,
        learning_rate: Operand = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
    ) -> None:
        super().__init__(learning_rate)
        self.beta1 = self._setting("beta1", beta1, below=1)
        self.beta2 = self._setting("beta2", beta2, below=1)
        self.epsilon = self._setting("epsilon", epsilon)

    def _changes(self, v: Variable, gradient: Output, rate: Operand, read: _Read) -> _Changes:
        step = astype(self._slot(None, "steps", 0) + 1, gradient.dtype)
        changes, means = [], []
        for name, beta, sample in (
            ("m", self.beta1, gradient),
            ("v", self.beta2, gradient * gradient),
        ):
            slot = self._slot(v, name, 0)
            old = read(slot)
            changes.append((slot, (sample - old) * (1 - beta)))
            means.append((old + changes[-1][1]) / (-expm1(step * math.log(beta)) if beta else 1))
        return [*changes, (v, -means[0] * rate / (sqrt(means[1]) + self.epsilon))]

    def _counts(self) -> list[Output]:
        return [self._slot(None, "steps", 0).assign_add(1)]
