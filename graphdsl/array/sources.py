"""Placeholders, constants, and the ops that hand a tensor on unchanged."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, Self, TypeVar

from graphdsl.array.builders import unary
from graphdsl.ir import untyped
from graphdsl.ir.locations import misuse
from graphdsl.ir.nodes import Operand, Output
from graphdsl.ir.opdef.builtin import Const, Placeholder, SizeValue
from graphdsl.ir.opdef.fields import Input, SideInputs, result
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.opdef.samples import Gen
from graphdsl.ir.scope import Scope, entered_scope, scope_for
from graphdsl.ir.types import conversion, dtypes
from graphdsl.ir.types.dtypes import DATA, Array, DTypeLike
from graphdsl.ir.types.shapes import ShapeLike, TensorType
from graphdsl.ir.types.sizes.dims import Dim

P = ParamSpec("P")
T = TypeVar("T")


class Identity(Op):
    """Gives its input, under a new name."""

    x: Input
    y: Output = result()

    def infer(self) -> TensorType:
        return self.x.type

    def reference(self, x: Array) -> Array:
        return x

    @classmethod
    def sample(cls, g: Gen) -> Self:
        return cls(g.tensor(DATA))


class IdentityN(Op):
    """Gives its inputs, as the outputs of one op."""

    xs: SideInputs
    ys: tuple[Output, ...] = result()

    def expand(self, scope: Scope) -> Sequence[Output]:
        return self.xs

    def infer(self) -> list[TensorType]:
        return [x.type for x in self.xs]

    def reference(self, xs: Sequence[Array]) -> Sequence[Array]:
        return xs

    @classmethod
    def sample(cls, g: Gen) -> Self:
        return cls([g.tensor(DATA), g.tensor(DATA)])


class StopGradient(Identity):
    """Gives its input, marked as a constant for differentiation."""

    def vjp(self, scope: Scope, dy: Output) -> Any:
        return None


def placeholder(dtype: DTypeLike, shape: ShapeLike = None, name: str | None = None) -> Output:
    """A tensor that is fed when the graph runs.

    Each size is an integer, a name, a Dim, or None. A shape of None has an unknown rank.
    """
    return Placeholder.create(scope_for((), name), dtype, shape).output


def constant(value: Any, dtype: DTypeLike | None = None, name: str | None = None) -> Output:
    """A copy of `value` as a tensor.

    Without `dtype`, an array keeps its own, Python floats are float32, and Python ints are int32
    if they fit. With it, floats may be rounded, but no other value may change.
    """
    scope = scope_for((), name)
    if isinstance(value, Dim):
        return SizeValue.create(scope, value, dtypes.int32 if dtype is None else dtype).output
    if isinstance(value, Output | Op):
        raise misuse(
            f"{value!r} is already a tensor", Const.OP_NAME, "use gd.identity or gd.astype"
        )
    array, exact = constant_array(value, dtype, name or Const.OP_NAME), None
    if dtype is None and conversion.is_untyped(value):
        exact = untyped.exact_literal(value, dtypes.as_dtype(array.dtype))
    return scope.add(Const(array), exact).outputs[0]


def constant_array(value: Any, dtype: DTypeLike | None, op_name: str) -> Array:
    try:
        wanted = None if dtype is None else dtypes.as_dtype(dtype)
        return conversion.to_array(value, wanted, exact_across_kinds=True)
    except (TypeError, conversion.ConversionError) as error:
        raise misuse(
            f"{conversion.summary(value)} cannot be a constant: {error}", op_name
        ) from None


def identity(x: Operand, name: str | None = None) -> Output:
    """`x` under a new name, by which it can be fetched or fed."""
    return Identity.create(scope_for([x], name), x).y


stop_gradient = unary(StopGradient, "stop_gradient")


def in_steps(function: Callable[P, T]) -> Callable[P, T]:
    """For a function that may add several ops, or none: the scope's name goes to its result."""

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> Any:
        scope = entered_scope()
        if scope is None or scope.is_plain:
            return function(*args, **kwargs)
        with scope.unnamed:
            made: Any = function(*args, **kwargs)
        return identity(made) if isinstance(made, Output) else tuple(map(identity, made))

    return wrapper
