"""Placeholders, constants, and the ops that hand a tensor on unchanged."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, Self, TypeVar

from graphdsl.array.array_api import dtype_of
from graphdsl.array.builders import unary
from graphdsl.array.casts import Cast
from graphdsl.ir import untyped
from graphdsl.ir.locations import builtins_of, misuse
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
    """Returns `x` unchanged, as the output of a new op with its own name."""

    BROADCASTS = True
    IS_IDENTITY = True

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
    """Returns each of `xs` unchanged, as the outputs of one op."""

    IS_IDENTITY = True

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
    """Returns `x` unchanged, but as a constant to `gradients`: no gradient flows through it."""

    def vjp(self, scope: Scope, dy: Output) -> Any:
        return None


def placeholder(dtype: DTypeLike, shape: ShapeLike = None, name: str | None = None) -> Output:
    """An input of the graph: a tensor whose value is fed to each run that needs it.

    Each size in `shape` is an integer, a name such as "batch", a Dim, or None for any size. Sizes
    with the same name must be equal in a run. `shape=()` is a scalar, and the default of None
    leaves even the rank unknown.

    >>> with gd.Graph() as graph:
    ...     x = gd.placeholder(gd.float32, ("n",), name="x")
    ...     doubled = x * 2
    >>> gd.Session(graph, "numpy").run(doubled, {x: [1, 2, 3]})
    array([2., 4., 6.], dtype=float32)
    """
    return Placeholder.create(scope_for((), name), dtype, shape).output


def constant(value: Any, dtype: DTypeLike | None = None, name: str | None = None) -> Output:
    """A tensor that holds a copy of `value`: a scalar, a string, nested lists, an array or a Dim.

    Without `dtype`, an array keeps its own, Python floats are float32, and Python ints are int32 if
    they fit and otherwise int64. With `dtype`, floats may be rounded, but any other change of value
    raises MisuseError, as does passing a tensor.

    >>> with gd.Graph():
    ...     gd.constant([[1, 2, 3]]).type, gd.constant(0.5).type, gd.constant(1, gd.uint8).type
    (int32[1, 3], float32[], uint8[])
    """
    scope = scope_for((), name)
    if isinstance(value, Dim):
        wanted = dtypes.int32 if dtype is None else dtype_of(dtype, SizeValue.OP_NAME)
        if wanted not in dtypes.COMPLEX:
            return SizeValue.create(scope, value, wanted).output
        size = SizeValue.create(scope.unnamed, value, dtypes.real_of(wanted)).output
        return Cast.create(scope, size, wanted).y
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
        reason = f"{conversion.summary(value)} cannot be a constant: {error}"
        raise misuse(reason, op_name, also=builtins_of(error)) from None


def identity(x: Operand, name: str | None = None) -> Output:
    """Returns `x` unchanged, as the output of a new op called `name`.

    Use it to name a tensor for fetching or feeding, or to attach the scope's control dependencies.
    """
    return Identity.create(scope_for([x], name), x).y


stop_gradient = unary(StopGradient, "stop_gradient")


def in_steps(function: Callable[P, T]) -> Callable[P, T]:
    """Decorates a function that adds any number of ops, so its result takes the scope's name.

    If the scope has a name or control dependencies, each result passes through an Identity op.
    """

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> Any:
        scope = entered_scope()
        if scope is None or scope.is_plain:
            return function(*args, **kwargs)
        with scope.unnamed:
            made: Any = function(*args, **kwargs)
        return identity(made) if isinstance(made, Output) else tuple(map(identity, made))

    return wrapper
