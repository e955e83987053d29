"""Rules for the elementwise primitives other than arithmetic."""

from collections.abc import Callable

from graphdsl.array import arithmetic, exponential, logic, rounding, trigonometry
from graphdsl.array.assertions import Assert
from graphdsl.array.casts import Bitcast
from graphdsl.array.floats import CheckNumerics
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.dtypes import FLOAT
from graphdsl.ir.types.shapes import TensorType
from graphdsl.lower import syntax
from graphdsl.lower.effects import Effects
from graphdsl.lower.registry import RULES, Rule, lowers
from graphdsl.lower.values import Value


def _unary(name: str) -> Rule:
    return lambda b, op, out, x: b.emit(f"{name} {x.name} : {syntax.tensor(out)}", out)


def _binary(name: str) -> Callable[..., Value]:
    def rule(b: Effects, op: Op, out: TensorType, x: Value, y: Value) -> Value:
        if x.type is not out:
            x = b.broadcast(x, out.shape)
        if y.type is not out:
            y = b.broadcast(y, out.shape)
        return b.emit(f"{name} {x.name}, {y.name} : {syntax.tensor(out)}", out)

    return rule


def _rounding(name: str) -> Rule:
    return lambda b, op, out, x: b.map(name, x) if x.dtype in FLOAT else x


def _comparison(direction: str) -> Rule:
    return lambda b, op, out, *xs: b.compare(direction, *(b.broadcast(x, out.shape) for x in xs))


RULES.update(
    {
        arithmetic.Negative: _unary("negate"),
        rounding.Floor: _rounding("floor"),
        rounding.Ceil: _rounding("ceil"),
        rounding.Round: _rounding("round_nearest_even"),
        exponential.Expm1: _unary("exponential_minus_one"),
        exponential.Log1p: _unary("log_plus_one"),
        trigonometry.Sin: _unary("sine"),
        trigonometry.Cos: _unary("cosine"),
        trigonometry.Tan: _unary("tan"),
        trigonometry.Tanh: _unary("tanh"),
        logic.Equal: _comparison("EQ"),
        logic.NotEqual: _comparison("NE"),
        logic.Less: _comparison("LT"),
        logic.LessEqual: _comparison("LE"),
        logic.Greater: _comparison("GT"),
        logic.GreaterEqual: _comparison("GE"),
        logic.BitwiseAnd: _binary("and"),
        logic.BitwiseOr: _binary("or"),
        logic.BitwiseXor: _binary("xor"),
        logic.BitwiseInvert: _unary("not"),
        logic.BitwiseLeftShift: _binary("shift_left"),
    }
)


@lowers(logic.BitwiseRightShift)
def _right_shift(b: Effects, op: Op, out: TensorType, *xs: Value) -> Value:
    kind = "logical" if out.dtype.kind == "uint" else "arithmetic"
    return b.map(f"shift_right_{kind}", *(b.broadcast(x, out.shape) for x in xs))


@lowers(logic.Where)
def _where(b: Effects, op: Op, out: TensorType, *xs: Value) -> Value:
    return b.select(*(b.broadcast(x, out.shape) for x in xs))


@lowers(arithmetic.Abs)
def _abs(b: Effects, op: Op, out: TensorType, x: Value) -> Value:
    if x.dtype.kind == "int":
        # XLA assumes that an abs is never negative, but that of the lowest integer is.
        return b.map("maximum", x, b.map("negate", x))
    return b.map("abs", x) if x.dtype in FLOAT else x


@lowers(arithmetic.TruncateDivide, arithmetic.TruncateRemainder)
def _truncating(b: Effects, op: Op, out: TensorType, x: Value, y: Value) -> Value:
    name = "divide" if isinstance(op, arithmetic.TruncateDivide) else "remainder"
    x, y = b.broadcast(x, out.shape), b.broadcast(y, out.shape)
    if out.dtype in FLOAT:
        return b.map(name, x, y)
    # StableHLO leaves open what dividing by zero gives, and dividing the lowest integer by -1.
    by_zero = unsafe = b.compare("EQ", y, 0)
    if out.dtype.kind == "int":
        lowest = b.compare("EQ", x, dtypes.limits(out.dtype)[0])
        unsafe = b.map("or", by_zero, b.map("and", lowest, b.compare("EQ", y, -1)))
    return b.select(by_zero, 0, b.map(name, x, b.select(unsafe, 1, y)))


@lowers(Bitcast)
def _bitcast(b: Effects, op: Op, out: TensorType, x: Value) -> Value:
    same = out.dtype.bits == x.dtype.bits
    return b.sealed(b.bitcast(x, out.dtype) if same else b.regroup_bits(x, out))


@lowers(trigonometry.Atan2)
def _atan2(b: Effects, op: Op, out: TensorType, *xs: Value) -> Value:
    y, x = (b.broadcast(each, out.shape) for each in xs)
    # Some releases of XLA give NaN for atan2(0, 0) when they can work it out while compiling.
    is_plus_zero = b.compare("EQ", b.bitcast(x, dtypes.as_dtype(f"int{x.dtype.bits}")), 0)
    return b.select(b.map("and", b.compare("EQ", y, 0), is_plus_zero), y, b.map("atan2", y, x))


@lowers(CheckNumerics)
def _check_numerics(b: Effects, op: CheckNumerics, out: TensorType, x: Value) -> Value:
    bad = b.map("not", b.is_finite(x))
    b.fail_where(bad, None, op.reason)
    return x


@lowers(Assert)
def _assert(b: Effects, op: Assert, out: TensorType, condition: Value) -> Value:
    b.fail_where(b.map("not", condition), None, op.message)
    return condition
