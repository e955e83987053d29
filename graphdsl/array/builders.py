"""How the functions that users call turn into ops."""

from collections.abc import Callable
from typing import Any, ParamSpec, Protocol, TypeVar

from graphdsl.array.casts import astype
from graphdsl.array.promotion import promoted
from graphdsl.ir.nodes import Operand, Output
from graphdsl.ir.opdef.op import Op, unchecked
from graphdsl.ir.opdef.signature import spec_of
from graphdsl.ir.operands import lift
from graphdsl.ir.scope import Scope, scope_for
from graphdsl.ir.types import dtypes

P = ParamSpec("P")
F = TypeVar("F", bound=Callable[..., Any])

_LARGEST_FLOAT16 = 65504


def build_all(
    op_class: Callable[P, Op], /, *args: P.args, **kwargs: P.kwargs
) -> tuple[Output, ...]:
    """Adds an op to the scope that `scope_for` picks for its operands, and returns all outputs."""
    given = [*args, *kwargs.values()]
    operands = (x for each in given for x in (each if isinstance(each, list | tuple) else [each]))
    return scope_for(operands).add(unchecked(op_class, args, kwargs)).outputs


def build(op_class: Callable[P, Op], /, *args: P.args, **kwargs: P.kwargs) -> Output:
    """`build_all` for an op with one output."""
    return build_all(op_class, *args, **kwargs)[0]


def common(op_class: type[Op], *operands: Operand) -> list[Output]:
    """The operands of a function as tensors promoted to one dtype. Errors name `op_class`."""
    return promoted(scope_for(operands), op_class.OP_NAME, *operands)


def common_or_none(op_class: type[Op], *operands: Operand | None) -> list[Any]:
    """`common` for optional operands: each None stays None."""
    present = iter(common(op_class, *(x for x in operands if x is not None)))
    return [None if x is None else next(present) for x in operands]


class UnaryFunction(Protocol):
    def __call__(self, x: Operand, /) -> Output: ...


class BinaryFunction(Protocol):
    def __call__(self, x1: Operand, x2: Operand, /) -> Output: ...


def unary(op_class: type[Op], name: str) -> UnaryFunction:
    """Makes the public function for an op with one input and no attributes."""
    spec = spec_of(op_class, {})

    def function(x: Operand, /) -> Output:
        scope = scope_for((x,))
        tensor = x if type(x) is Output else lift(scope, x, None, op_class.OP_NAME)
        return scope.apply(spec, (tensor,)).outputs[0]

    return documented(function, op_class, name)


def binary(op_class: type[Op], name: str) -> BinaryFunction:
    """Makes the public function, with promotion, for an op with two inputs and no attributes."""
    spec = spec_of(op_class, {})

    def function(x1: Operand, x2: Operand, /) -> Output:
        scope = scope_for((x1, x2))
        if type(x1) is Output and type(x2) is float:
            x2 = lift(scope, x2, x1.type.dtype, op_class.OP_NAME)
        if type(x1) is not Output or type(x2) is not Output or x1.type.dtype is not x2.type.dtype:
            if _overflows_float16(x1, x2) or _overflows_float16(x2, x1):
                return _in_float32(scope, function, x1, x2)
            x1, x2 = promoted(scope, op_class.OP_NAME, x1, x2)
        return scope.apply(spec, (x1, x2)).outputs[0]

    return documented(function, op_class, name)


def _overflows_float16(number: Operand, tensor: Operand) -> bool:
    """Whether `tensor` is float16 and `number` is an integer too large for that dtype.

    The count in `sum(x) / x.size` can be such an integer, and must not become an infinity.
    """
    is_large = isinstance(number, int) and abs(number) > _LARGEST_FLOAT16
    return is_large and isinstance(tensor, Output | Op) and tensor.dtype is dtypes.float16


def _in_float32(scope: Scope, function: BinaryFunction, *operands: Operand) -> Output:
    with scope.unnamed:
        y = function(*(astype(x, dtypes.float32) for x in operands))
    return astype(y, dtypes.float16 if y.dtype is dtypes.float32 else y.dtype)


def documented(function: F, op_class: type[Op], name: str) -> F:
    """Gives `function` its public name, and the module and docstring of `op_class`."""
    function.__name__ = function.__qualname__ = name
    function.__module__, function.__doc__ = op_class.__module__, op_class.__doc__
    return function
