"""Checks made during a run: a user's assertions, and range checks on settings that can be fed."""

import math
from typing import Any, Self

import numpy as np

from graphdsl.array.builders import build
from graphdsl.array.casts import astype
from graphdsl.array.families import FloatUnary
from graphdsl.array.promotion import widened
from graphdsl.ir.locations import validation_error
from graphdsl.ir.nodes import Operand, Output
from graphdsl.ir.opdef.builtin import Const
from graphdsl.ir.opdef.constraints import ValueFault, expect
from graphdsl.ir.opdef.fields import Input, result
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.opdef.samples import Gen
from graphdsl.ir.scope import Scope
from graphdsl.ir.types.dtypes import BOOL, FLOAT, Array, DType
from graphdsl.ir.types.shapes import TensorType


class Assert(Op):
    """Returns the bool `condition`, and fails the run with `message` if any element is false.

    The op runs only if something needs it, so make it a control input of the op that it guards.
    """

    BROADCASTS = True

    condition: Input
    message: str = "an assertion failed"
    y: Output = result()

    def infer(self) -> TensorType:
        return expect(self.condition, BOOL)

    def checks_values(self) -> bool:
        return True

    def reference(self, condition: Array) -> Array:
        if not np.all(condition):
            raise ValueFault(self.message)
        return condition

    @classmethod
    def sample(cls, g: Gen) -> Self:
        return cls(g.holding(np.ones([g.value_of(size) for size in g.shape()], bool)))


class CheckSetting(FloatUnary):
    """Returns the float `x`, and fails the run unless `low <= x < high` for every element.

    `setting` is the name that the error gives to `x`. NaN and the infinities are never accepted.
    """

    setting: str
    low: float = -math.inf
    high: float = math.inf

    @property
    def reason(self) -> str:
        return _wanted(self.setting, self.low, self.high)

    def expand(self, scope: Scope) -> Output:
        x = widened(self.x)
        Assert.create(scope, (abs(x) < math.inf) & (x >= self.low) & (x < self.high), self.reason)
        return self.x

    def reference(self, x: Array) -> Array:
        if not np.all(_is_within(x, self.low, self.high)):
            raise ValueFault(self.reason)
        return x

    def slopes(self) -> Any:
        return 1

    @classmethod
    def sample(cls, g: Gen) -> Self:
        return cls(g.tensor(FLOAT, within=(-4, 4)), "rate", -5.0, g.choice([5.0, math.inf]))


def _is_within(x: Array, low: float, high: float) -> Array:
    wide = x.astype(np.result_type(x.dtype, np.float32))
    return np.asarray(np.isfinite(wide) & (wide >= low) & (wide < high))


def _wanted(name: str, low: float, high: float) -> str:
    if high < math.inf:
        return f"{name} must be from {low:g} up to but without {high:g}"
    return f"{name} must be finite" + ("" if low == -math.inf else f" and at least {low:g}")


def setting(
    value: Operand,
    dtype: DType,
    owner: str,
    name: str,
    low: float = -math.inf,
    high: float = math.inf,
) -> Output:
    """`value` as a tensor of `dtype`, required to be finite with `low <= value < high`.

    A plain value is checked now, and a tensor in each run. The error names `owner` and `name`.
    """
    tensor = astype(value, dtype)
    known = tensor.op.attrs["value"] if tensor.op.is_a(Const) else None
    if isinstance(value, Output | Op) or known is None:
        return build(CheckSetting, tensor, f"{owner}'s {name}", low, high)
    if (wrong := known[~_is_within(known, low, high)]).size:
        raise validation_error(f"{_wanted(name, low, high)}, not {wrong[0]:g}", owner)
    return tensor
