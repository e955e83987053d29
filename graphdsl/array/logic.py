"""Comparisons, logic on bools and bits, and `where`."""

import operator
from typing import Any, Self

import numpy as np

from graphdsl.array.builders import BinaryFunction, binary, build, common, documented, unary
from graphdsl.array.casts import astype
from graphdsl.array.families import Binary, Comparison, Unary
from graphdsl.ir.nodes import Operand, Output
from graphdsl.ir.opdef.constraints import broadcast, expect, same_dtype
from graphdsl.ir.opdef.fields import Input, SideInput, result
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.opdef.samples import Gen
from graphdsl.ir.scope import Scope, scope_for
from graphdsl.ir.types import conversion, dtypes
from graphdsl.ir.types.dtypes import BITS, BOOL, DATA, INTEGER, Array
from graphdsl.ir.types.shapes import TensorType
from graphdsl.ir.types.sizes import dims
from graphdsl.ir.types.sizes.dims import Dim


class Equal(Comparison):
    """`x1 == x2` as a bool tensor, with broadcasting. It takes strings too. NaN equals nothing."""

    IS_COMMUTATIVE = True
    SIZES = dims.equal
    ACCEPTS = DATA
    NUMPY = np.equal


class NotEqual(Comparison):
    """`x1 != x2` as a bool tensor, with broadcasting.

    It takes strings too. NaN differs from everything, even itself.
    """

    IS_COMMUTATIVE = True
    SIZES = dims.unequal
    ACCEPTS = DATA
    NUMPY = np.not_equal


class Less(Comparison):
    """`x1 < x2` as a bool tensor, with broadcasting. It is false where either is NaN."""

    SIZES = operator.lt
    NUMPY = np.less


class LessEqual(Comparison):
    """`x1 <= x2` as a bool tensor, with broadcasting. It is false where either is NaN."""

    SIZES = operator.le
    NUMPY = np.less_equal


class Greater(Comparison):
    """`x1 > x2` as a bool tensor, with broadcasting. It is false where either is NaN."""

    SIZES = operator.gt
    NUMPY = np.greater


class GreaterEqual(Comparison):
    """`x1 >= x2` as a bool tensor, with broadcasting. It is false where either is NaN."""

    SIZES = operator.ge
    NUMPY = np.greater_equal


class BitwiseAnd(Binary):
    """`x1 & x2`: the bits set in both, for integers or bools, with broadcasting."""

    IS_COMMUTATIVE = True
    ACCEPTS = BITS
    NUMPY = np.bitwise_and


class BitwiseOr(Binary):
    """The bits set in `x1`, `x2` or both, for integers or bools, with broadcasting."""

    IS_COMMUTATIVE = True
    ACCEPTS = BITS
    NUMPY = np.bitwise_or


class BitwiseXor(Binary):
    """`x1 ^ x2`: the bits set in exactly one, for integers or bools, with broadcasting."""

    IS_COMMUTATIVE = True
    ACCEPTS = BITS
    NUMPY = np.bitwise_xor


class BitwiseInvert(Unary):
    """`~x`: flips every bit of each integer, or negates each bool."""

    ACCEPTS = BITS
    NUMPY = np.invert


class BitwiseLeftShift(Binary):
    """`x1 << x2` for integers, with broadcasting.

    A count that is negative, or at least the width of the dtype, gives 0.
    """

    ACCEPTS = INTEGER
    NUMPY = np.left_shift


class BitwiseRightShift(Binary):
    """`x1 >> x2` for integers, with broadcasting. A negative `x1` keeps its sign.

    A count that is negative, or at least the width of the dtype, gives 0, or -1 for a negative
    `x1`.
    """

    ACCEPTS = INTEGER
    NUMPY = np.right_shift


class LogicalAnd(Binary):
    """True where both `x1` and `x2` are true, with broadcasting. Both must be bool."""

    IS_COMMUTATIVE = True
    ACCEPTS = BOOL
    NUMPY = np.logical_and

    def expand(self, scope: Scope) -> Output:
        return self.x1 & self.x2


class LogicalOr(Binary):
    """True where `x1`, `x2` or both are true, with broadcasting. Both must be bool."""

    IS_COMMUTATIVE = True
    ACCEPTS = BOOL
    NUMPY = np.logical_or

    def expand(self, scope: Scope) -> Output:
        return self.x1 | self.x2


class LogicalXor(Binary):
    """True where exactly one of `x1` and `x2` is true, with broadcasting. Both must be bool."""

    IS_COMMUTATIVE = True
    ACCEPTS = BOOL
    NUMPY = np.logical_xor

    def expand(self, scope: Scope) -> Output:
        return self.x1 ^ self.x2


class LogicalNot(Unary):
    """True where `x` is false. `x` must be bool."""

    ACCEPTS = BOOL
    NUMPY = np.logical_not

    def expand(self, scope: Scope) -> Output:
        return ~self.x


class Where(Op):
    """Takes `x1` where the bool `condition` is true, and `x2` elsewhere. All three broadcast."""

    BROADCASTS = True
    MOVED_INPUTS = ("x1", "x2")

    condition: SideInput
    x1: Input
    x2: Input
    y: Output = result()

    def infer(self) -> TensorType:
        expect(self.condition, BOOL)
        dtype = same_dtype(DATA, self.x1, self.x2)
        return TensorType(dtype, broadcast(self.condition, self.x1, self.x2))

    def reference(self, condition: Array, x1: Array, x2: Array) -> Array:
        return np.where(condition, x1, x2)

    def vjp(self, scope: Scope, dy: Output) -> Any:
        return None, where(self.condition, dy, 0), where(self.condition, 0, dy)

    @classmethod
    def sample(cls, g: Gen) -> Self:
        x = g.tensor(DATA)
        condition = g.tensor(BOOL, g.broadcastable(x.shape))
        return cls(condition, x, g.tensor(x.dtype, g.broadcastable(x.shape, grow=False)))


def where(condition: Operand, x1: Operand, x2: Operand, /) -> Output:
    """Takes the elements of `x1` where the bool `condition` is true, and those of `x2` elsewhere.

    All three broadcast together, and `x1` and `x2` are promoted to one dtype. Both are always
    computed; to run only one, use `cond`. An element that is not chosen gets a gradient of zero.

    >>> with gd.Eager():
    ...     x = gd.constant([3, -1, 4])
    ...     gd.where(x > 0, x, 0).as_tensor()
    array([3, 0, 4], dtype=int32)
    """
    with scope_for([condition, x1, x2]):
        return build(Where, condition, *common(Where, x1, x2))


def _comparison(op_class: type[Comparison], name: str) -> BinaryFunction:
    compare = binary(op_class, name)

    def function(x1: Operand, x2: Operand, /) -> Output:
        return compare(_widened_for(x1, x2), _widened_for(x2, x1))

    return documented(function, op_class, name)


def _widened_for(value: Operand, other: Operand) -> Operand:
    """`value` in a dtype wide enough for a comparison such as `uint8_tensor < 256`.

    Arithmetic refuses such operands, but a comparison gives bools, so the wider dtype never shows.
    """
    if isinstance(other, Dim) and isinstance(value, Output) and value.dtype in INTEGER:
        return astype(value, dtypes.int32) if value.dtype.bits < 32 else value
    if type(value) is int and isinstance(other, Output) and other.dtype in INTEGER:
        low, high = dtypes.limits(other.dtype)
        if not low <= value <= high and -(2**63) <= value < 2**63:
            return conversion.to_array(value)
    return value


equal = _comparison(Equal, "equal")
not_equal = _comparison(NotEqual, "not_equal")
less = _comparison(Less, "less")
less_equal = _comparison(LessEqual, "less_equal")
greater = _comparison(Greater, "greater")
greater_equal = _comparison(GreaterEqual, "greater_equal")
bitwise_and = binary(BitwiseAnd, "bitwise_and")
bitwise_or = binary(BitwiseOr, "bitwise_or")
bitwise_xor = binary(BitwiseXor, "bitwise_xor")
bitwise_invert = unary(BitwiseInvert, "bitwise_invert")
bitwise_left_shift = binary(BitwiseLeftShift, "bitwise_left_shift")
bitwise_right_shift = binary(BitwiseRightShift, "bitwise_right_shift")
logical_and = binary(LogicalAnd, "logical_and")
logical_or = binary(LogicalOr, "logical_or")
logical_xor = binary(LogicalXor, "logical_xor")
logical_not = unary(LogicalNot, "logical_not")
