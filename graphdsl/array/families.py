"""Base classes for elementwise ops. A subclass adds a NumPy reference and its derivatives."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

from graphdsl.array.casts import astype
from graphdsl.array.promotion import wide_call, widened
from graphdsl.ir.known_values import elementwise
from graphdsl.ir.nodes import Output
from graphdsl.ir.opdef.constraints import broadcast, expect, same_dtype
from graphdsl.ir.opdef.fields import Input, result
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.opdef.samples import Gen
from graphdsl.ir.scope import Scope
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.dtypes import COMPLEX, FLOAT, INEXACT, NUMBER, DType, Family
from graphdsl.ir.types.shapes import TensorType
from graphdsl.ir.types.sizes.dims import Size, product


class Elementwise(Op, family=True):
    IS_ELEMENTWISE = BROADCASTS = True
    ACCEPTS: ClassVar[Family] = NUMBER
    GIVES: ClassVar[DType | None] = None  # None for the operands' dtype
    NUMPY: ClassVar[Callable[..., Any]]
    SIZES: ClassVar[Callable[..., Any] | None] = None  # the same on integers and Dims

    def on_sizes(self, *args: Any) -> Any:
        function = type(self).SIZES
        if function is None or self.op.inputs[0].dtype is dtypes.bool_:
            return NotImplemented
        return elementwise(function, len(args))(*args)

    def reference(self, *args: Any, **kwargs: Any) -> Any:
        return type(self).NUMPY(*args)

    def flops(self) -> Size:
        return product(*self.op.outputs[0].shape)

    def on_parts(self) -> Output:
        """The result for complex operands, from ops on their real and imaginary parts."""
        from graphdsl.array.complex_formulas import on_parts  # that module imports this one

        return on_parts(type(self), *self.op.inputs)

    def slopes(self) -> Any:
        """The partial derivative by each input: a tensor, a real number, or None for zero.

        An op that has no complex derivative, such as `abs`, defines `vjp` for complex operands.
        """
        return NotImplemented

    def vjp(self, scope: Scope, dy: Output) -> Any:
        from graphdsl.array.complex_numbers import conjugated  # these modules import this one
        from graphdsl.array.gradient_ops import chain

        if (slopes := self.slopes()) is NotImplemented:
            return NotImplemented

        def times(slope: Output | float | None) -> Output | None:
            if isinstance(slope, Output):
                return chain(dy, conjugated(slope))
            return None if slope is None else dy if slope == 1 else dy * slope

        return list(map(times, slopes if isinstance(slopes, tuple) else [slopes]))


class Unary(Elementwise, family=True):
    x: Input
    y: Output = result()

    def infer(self) -> TensorType:
        return TensorType(self.GIVES or self.x.dtype, expect(self.x, self.ACCEPTS).shape)

    @classmethod
    def sample(cls, g: Gen) -> Self:
        return cls(g.tensor(cls.ACCEPTS, wide=True))


class FloatUnary(Unary, family=True):
    ACCEPTS = FLOAT


class InexactUnary(Unary, family=True):
    ACCEPTS = INEXACT


class Binary(Elementwise, family=True):
    x1: Input
    x2: Input
    y: Output = result()

    def infer(self) -> TensorType:
        dtype = same_dtype(self.ACCEPTS, self.x1, self.x2)
        return TensorType(self.GIVES or dtype, broadcast(self.x1, self.x2))

    @classmethod
    def sample(cls, g: Gen) -> Self:
        x = g.tensor(cls.ACCEPTS, wide=True)
        other = g.tensor(x.dtype, g.broadcastable(x.shape), wide=True)
        return cls(other, x) if g.flag() else cls(x, other)


class Comparison(Binary, family=True):
    ACCEPTS = dtypes.NUMBER_OR_BOOL
    GIVES = dtypes.bool_


class FloatBinary(Binary, family=True):
    ACCEPTS = FLOAT


class Formula(Elementwise, family=True):
    """A composite op on floats. `formula` computes it from other ops, in at least 32 bits."""

    def formula(self, *args: Any, **kwargs: Any) -> Output:
        raise NotImplementedError

    def expand(self, scope: Scope) -> Output:
        if self.op.inputs[0].dtype in COMPLEX:
            return self.on_parts()
        return astype(self.formula(*map(widened, self.op.inputs)), self.op.inputs[0].dtype)

    def reference(self, *args: Any, **kwargs: Any) -> Any:
        return wide_call(type(self).NUMPY, *args)
