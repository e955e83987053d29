"""What all optimisers share: from a loss or its gradients to the operation for one step."""

import functools
import numbers
from collections.abc import Callable, Iterable, Sequence

from graphdsl.array.assertions import setting
from graphdsl.array.casts import astype
from graphdsl.array.indexing import Rows
from graphdsl.array.sizes import ensure_shape
from graphdsl.array.sparse_rows import joined, summed
from graphdsl.autodiff.cotangents import Cotangents, is_differentiable, total
from graphdsl.autodiff.gradients import ancestors, differentiate, float_tensor
from graphdsl.ir.locations import misuse, validation_error
from graphdsl.ir.nodes import Operand, Operation, Output, SupportsOutput
from graphdsl.ir.scope import Scope, current_scope, scope_for
from graphdsl.ir.types.dtypes import HALF, Array, at_least_32_bits, real_of
from graphdsl.optimizers.clipping import clipped
from graphdsl.optimizers.schedules import Schedule
from graphdsl.optimizers.settings import LARGEST, number
from graphdsl.optimizers.trainables import trainable_among
from graphdsl.optimizers.updates import Gradient, Update
from graphdsl.variables import NoOp, Variable, declare


class Optimizer:
    """Base of the optimisers. Their state is kept in slots: variables that are not trainable."""

    _is_linear = False  # if true, repeated rows can be applied one by one, without summing

    def __init__(self, learning_rate: Operand | Schedule, lazy: bool) -> None:
        if not isinstance(lazy, bool):
            raise misuse(f"lazy is a bool, not {lazy!r}", type(self).__name__)
        self._keeps_rows = lazy
        self.learning_rate: Operand | Schedule = learning_rate
        if isinstance(learning_rate, numbers.Real):
            self.learning_rate = self._setting("learning_rate", learning_rate)
        elif not isinstance(learning_rate, Output) and not callable(learning_rate):
            reason = f"the learning rate is a number, a tensor or a schedule, not {learning_rate!r}"
            raise misuse(reason, type(self).__name__)
        self._homes: dict[object, Scope] = {}
        self._slots: dict[tuple[object, str], Variable] = {}

    def minimize(
        self,
        loss: SupportsOutput,
        variables: Sequence[Variable] | None = None,
        *,
        max_norm: Operand | None = None,
    ) -> Operation:
        """Returns an operation that takes one step down the gradient of `loss` when it is run.

        A `loss` that is not a scalar is summed. `variables` is a list of float variables, and
        defaults to the trainable ones that `loss` is computed from. A variable with no gradient is
        left alone; if none has one, it raises ValidationError. With `max_norm`, the gradients are
        first clipped as by `clip_by_global_norm`, and sparse ones stay sparse.
        """
        if variables is None:
            made = ancestors(float_tensor(loss, scope_for([loss]), "the loss"))
            variables = trainable_among(made)
        with scope_for([loss]).unnamed:
            found = differentiate(
                loss,
                self._checked(variables),
                lambda terms: (
                    not terms or (self._keeps_rows and all(isinstance(p, Rows) for p in terms))
                ),
            )
        return self._apply(
            [(terms, v) for terms, v in zip(found, variables, strict=True) if terms], loss, max_norm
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

    def _setting(self, name: str, value: object, below: float = LARGEST) -> float:
        return number(value, type(self).__name__, name, below)

    def _checked(self, variables: Sequence[Variable]) -> Sequence[Variable]:
        name = type(self).__name__
        if not isinstance(variables, list | tuple) or not all(
            isinstance(v, Variable) for v in variables
        ):
            raise misuse("variables are given as a list of what gd.variable makes", name)
        if (whole := next((v for v in variables if not is_differentiable(v)), None)) is not None:
            raise validation_error(
                f"{whole.op.name!r} is {whole.type}, and only floats can be trained",
                name,
                also=(TypeError,),
            )
        if not variables:
            raise validation_error("there is no trainable variable to change", name)
        if len({v.op for v in variables}) < len(variables):
            raise validation_error("a variable is listed twice", name)
        return variables

    def _apply(
        self,
        pairs: Sequence[tuple[Cotangents, Variable]],
        operand: object,
        max_norm: Operand | None = None,
    ) -> Operation:
        if not pairs:
            raise validation_error(
                "the loss has no gradient for any of the variables", type(self).__name__
            )
        outer = scope_for([operand])
        with outer.unnamed.with_sub_scope(type(self).__name__):
            gradients = [_gathered(terms, v) for terms, v in pairs]
            if max_norm is not None:
                gradients = clipped(gradients, max_norm, type(self).__name__)
            # Every change is worked out before the first write, so a failure leaves all as it was.
            planned = [
                each
                for gradient, (_, v) in zip(gradients, pairs, strict=True)
                for each in self._planned(gradient, v)
            ]
            writes = [write() for write in planned]
        step = NoOp.create(outer.with_control_dependencies([*outer.control_dependencies, *writes]))
        return step.op

    def _planned(self, gradient: Gradient, v: Variable) -> list[Callable[[], Output]]:
        """Builds the new values for `v` and its slots, and returns functions that write them."""
        values, indices = gradient
        if indices is not None and self._is_linear and v.dtype not in HALF:
            update = Update(self._slot, v, indices)
            rows = -values * self._rate(update)
            return [functools.partial(v.scatter_add, indices, rows, mode="strict"), *update.writes]
        if indices is not None:
            indices, values = summed(indices, values)
        update = Update(self._slot, v, indices)
        update.subtract(self._step(values, self._rate(update), update))
        return update.writes

    def _rate(self, update: Update) -> Output:
        name, rate = type(self).__name__, self.learning_rate
        if callable(rate):
            rate = rate(update.steps_taken)
            if not isinstance(rate, numbers.Real | Output):
                raise misuse(f"a schedule gives a number or a tensor, not {rate!r:.40}", name)
        real = real_of(at_least_32_bits(update.variable.dtype))
        return setting(rate, real, name, "learning rate", 0)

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

    def _step(self, gradient: Output, rate: Output, update: Update) -> Output:
        """What to subtract from the variable."""
        raise NotImplementedError


def _gathered(terms: Cotangents, v: Variable) -> Gradient:
    if rows := [term for term in terms if isinstance(term, Rows)]:
        indices, values = joined(rows, v.shape[0])
        return Gradient(values, indices)
    return Gradient(astype(total(terms, v), at_least_32_bits(v.dtype)))
