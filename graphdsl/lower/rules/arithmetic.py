"""Rules for arithmetic and casts, written so that floats round as IEEE says, step by step.

XLA rewrites float arithmetic as if it were exact. It multiplies by a reciprocal, folds constants
across a tensor, and cancels `log(exp(x))`. No option turns only that off, and an exported module
could not count on one, so the text itself hides the patterns behind barriers:

- Every float that XLA could know while compiling is sealed where it is made.
- Every divisor is sealed.
- Any other operand is sealed only if its `origins` hold an op that XLA merges with its reader,
  since on an accelerator a barrier also stops fusion.
"""

import numpy as np

from graphdsl.array import arithmetic, exponential
from graphdsl.array.casts import Cast
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.dtypes import FLOAT, HALF, INTEGER
from graphdsl.ir.types.shapes import TensorType
from graphdsl.lower import syntax
from graphdsl.lower.bounds import may_be_one
from graphdsl.lower.effects import Effects
from graphdsl.lower.registry import lowers
from graphdsl.lower.values import COMPUTED, Value

_EXP, _SQRT, _PRODUCT, _QUOTIENT = (
    frozenset([name]) for name in ("exponential", "sqrt", "multiply", "divide")
)
_POWERS = _EXP | _SQRT | {"power"}
ANY_ORIGIN = _POWERS | _PRODUCT | _QUOTIENT


def _may_be(x: Value, origins: frozenset[str]) -> bool:
    return x.origins is None or not origins.isdisjoint(x.origins)


def _apart_from(b: Effects, x: Value, origins: frozenset[str]) -> Value:
    """`x`, behind a barrier if one of the ops in `origins` may have produced it."""
    return b.sealed(x) if _may_be(x, origins) else x


def _step(b: Effects, name: str, origins: frozenset[str], out: TensorType, *xs: Value) -> Value:
    """Writes an elementwise op on broadcast operands, and records the result's `origins`."""
    names = ", ".join([(x if x.type is out else b.broadcast(x, out.shape)).name for x in xs])
    result = b.emit(f"{name} {names} : {syntax.tensor(out)}", out)
    result.origins, result.varies = origins, xs[0].varies or xs[-1].varies
    return result


def as_product(x: Value) -> Value:
    """Marks a result that XLA may write as a plain multiplication, if there are few terms."""
    return Value(x.name, x.type, origins=ANY_ORIGIN)


@lowers(arithmetic.Add)
def _add(b: Effects, op: Op, out: TensorType, x: Value, y: Value) -> Value:
    total = _step(b, "add", COMPUTED, out, x, y)
    return _with_sign_of_zero(b, total, x, y) if _may_drop_zero(b, out, x, y) else total


@lowers(arithmetic.Subtract)
def _subtract(b: Effects, op: Op, out: TensorType, x: Value, y: Value) -> Value:
    total = _step(b, "subtract", COMPUTED, out, x, y)
    is_at_risk = _may_drop_zero(b, out, x, y)
    return _with_sign_of_zero(b, total, x, b.map("negate", y)) if is_at_risk else total


def _may_drop_zero(b: Effects, out: TensorType, *terms: Value) -> bool:
    """Whether a sum may lose a `+ 0.0`, and so get the wrong sign of zero.

    On one element, XLA's CPU compiler drops that addition, even from behind a barrier.
    """
    if out.dtype not in FLOAT or b.target.fast_math or not all(map(may_be_one, out.shape)):
        return False
    is_plain = any(x.literal is not None and x.literal.all() for x in terms)
    return not is_plain and not all(x.varies for x in terms)


def _with_sign_of_zero(b: Effects, total: Value, x: Value, y: Value) -> Value:
    """`total` with the sign of a zero corrected: a sum is -0.0 only if both terms are."""
    bits = dtypes.as_dtype(f"int{total.dtype.bits}")
    spread = b.reshape if total.type.is_static else b.broadcast
    shared = b.map("and", *(b.bitcast(spread(each, total.shape), bits) for each in (x, y)))
    is_plus_zero = b.map("and", b.compare("EQ", total, 0), b.compare("GE", shared, 0))
    result = b.select(is_plus_zero, b.map("abs", total), total)
    result.origins, result.varies = COMPUTED, total.varies
    return result


@lowers(arithmetic.Multiply)
def _multiply(b: Effects, op: Op, out: TensorType, x: Value, y: Value) -> Value:
    if out.dtype.kind == "int":
        # XLA assumes that a square is never negative, which is wrong once it has wrapped around.
        unsigned = dtypes.as_dtype(f"u{out.dtype}")
        factors = (b.broadcast(b.bitcast(each, unsigned), out.shape) for each in (x, y))
        return b.bitcast(b.map("multiply", *factors), out.dtype)
    if _may_be(x, _POWERS):
        y = _apart_from(b, y, _POWERS)
    return _step(b, "multiply", _PRODUCT, out, x, y)


@lowers(arithmetic.Divide)
def divide(b: Effects, op: Op, out: TensorType, x: Value, y: Value) -> Value:
    divisor = b.sealed(b.broadcast(y, out.shape))
    return _step(b, "divide", _QUOTIENT, out, _apart_from(b, x, _QUOTIENT), divisor)


@lowers(arithmetic.Sqrt)
def _sqrt(b: Effects, op: Op, out: TensorType, x: Value) -> Value:
    return _step(b, "sqrt", _SQRT, out, _apart_from(b, x, _PRODUCT))


@lowers(exponential.Exp)
def _exp(b: Effects, op: Op, out: TensorType, x: Value) -> Value:
    y = _step(b, "exponential", _EXP, out, x)
    if not b.target.fast_math:  # XLA's CPU kernel gives garbage if LLVM can tell that `x` is NaN
        y = b.select(b.compare("NE", x, x), x, y)
        y.origins = _EXP
    return y


@lowers(exponential.Log)
def _log(b: Effects, op: Op, out: TensorType, x: Value) -> Value:
    return _step(b, "log", COMPUTED, out, _apart_from(b, x, _POWERS))


@lowers(arithmetic.Maximum, arithmetic.Minimum)
def _extreme(b: Effects, op: Op, out: TensorType, *xs: Value) -> Value:
    name = "maximum" if isinstance(op, arithmetic.Maximum) else "minimum"
    wide = [b.broadcast(x, out.shape) for x in xs]
    result = b.map(name, *wide)
    for x, whole in zip(xs, wide, strict=True) if b.may_drop_nan(name, result) else ():
        if x.literal is None or np.isnan(x.literal).any():
            result = b.select(b.compare("NE", whole, whole), whole, result)
    return result


@lowers(arithmetic.Pow)
def _pow(b: Effects, op: Op, out: TensorType, x: Value, y: Value) -> Value:
    if out.dtype not in FLOAT:
        return _integer_power(b, out, x, y)
    x = _apart_from(b, x, ANY_ORIGIN)
    if y.literal is not None and y.literal.size == 1 and y.literal.item() in (2, 3):
        # Without a barrier, such an exponent becomes multiplications, which are far faster.
        return _step(b, "power", ANY_ORIGIN, out, x, b.constant(y.literal, out))
    power = _step(b, "power", ANY_ORIGIN, out, x, y)
    power.varies = False  # x ** 0 is 1
    if b.target.standalone:  # IREE gives NaN for 0 ** 0
        power = b.select(b.compare("EQ", b.broadcast(y, out.shape), 0), 1, power)
        power.origins = ANY_ORIGIN
    return power


def _integer_power(b: Effects, out: TensorType, x: Value, y: Value) -> Value:
    known = y.literal is not None and y.literal.min() >= 0
    if out.dtype.kind == "int" and not known:
        used = y if out.is_static else b.broadcast(y, out.shape)  # the result may be empty
        b.fail_where(b.compare("LT", used, 0), used, arithmetic.NEGATIVE_POWER)
    # XLA's integer power reads only the exponent's low bits, so square and multiply here.
    bits = int(y.literal.max()).bit_length() if known and y.literal is not None else out.dtype.bits
    unsigned = dtypes.as_dtype(f"uint{out.dtype.bits}")
    base, power = (b.bitcast(b.broadcast(each, out.shape), unsigned) for each in (x, y))
    result = one = b.like(1, base)
    for bit in range(bits):
        unset = b.compare("EQ", b.map("and", power, 1 << bit), 0)
        result = b.map("multiply", result, b.select(unset, one, base))
        base = b.map("multiply", base, base)
    return b.bitcast(result, out.dtype)


@lowers(Cast)
def cast(b: Effects, op: Op, out: TensorType, x: Value) -> Value:
    if x.dtype in FLOAT and out.dtype in INTEGER:
        return _saturated(b, b.widen(x), out.dtype)
    is_float = x.dtype in dtypes.INEXACT
    if x.dtype is dtypes.float64 and out.dtype in HALF:
        x = _odd_float32(b, x)
    elif not is_float and x.dtype.bits >= 32 and out.dtype is dtypes.bfloat16:
        x = b.convert(_odd_integer(b, x), dtypes.float32)
    result = b.convert(x, out.dtype)
    # An integer may be a constant, and XLA would turn a product with a mask into a selection.
    return result if is_float else b.sealed(result)


def _saturated(b: Effects, x: Value, dtype: dtypes.DType) -> Value:
    """Casts floats to integers, clamped and with NaN as 0, which StableHLO leaves undefined."""
    low, high = dtypes.limits(dtype)
    result = b.select(b.compare("LE", x, float(low)), low, b.convert(x, dtype))
    result = b.select(b.compare("GE", x, float(high)), high, result)
    return b.select(b.compare("NE", x, x), 0, result)


def _odd_float32(b: Effects, x: Value) -> Value:
    """A float64 as float32, rounded to odd: towards zero, with the last bit set if any was lost.

    XLA casts to 16 bits by way of float32. Rounding to nearest twice can go wrong, and this cannot.
    """
    nearest = b.sealed(b.convert(x, dtypes.float32))
    back, bits = b.convert(nearest, x.dtype), b.bitcast(nearest, dtypes.uint32)
    went_up = b.compare("GT", b.map("abs", back), b.map("abs", x))
    cut = b.map("subtract", bits, b.convert(went_up, bits.dtype))
    odd = b.map("or", cut, b.convert(b.compare("NE", back, x), bits.dtype))
    return b.bitcast(odd, dtypes.float32)


def _odd_integer(b: Effects, x: Value) -> Value:
    """An integer rounded to odd, at 16 to 24 significant bits, which float32 holds exactly."""
    size, low_bits = b.map("abs", b.convert(x, dtypes.float32)), b.like(0, x)
    for dropped in range(8, x.dtype.bits - 23, 8):
        low_bits = b.select(b.compare("GE", size, 2.0 ** (16 + dropped)), 2**dropped - 1, low_bits)
    carried = b.map("add", b.map("and", x, low_bits), low_bits)
    return b.map("and", b.map("or", x, carried), b.map("not", low_bits))
