"""How an exported module, which cannot raise, shows that a check has failed."""

import math
from collections.abc import Sequence
from typing import Any

from graphdsl.errors import InvalidArgumentError
from graphdsl.ir.locations import here
from graphdsl.ir.types import dtypes
from graphdsl.lower.effects import Effects, State
from graphdsl.lower.values import Value


def spoiled(b: Effects, values: Sequence[Value]) -> list[Value]:
    """The values as they leave the module: NaN or an integer's far end, if a check has failed."""
    if not b.may_have_failed:
        return list(values)
    b.lets_bools_out |= any(x.dtype is dtypes.bool_ for x in values)
    has_failed = b.map("not", b.all_is_well())
    return [
        x if x.dtype is dtypes.bool_ else b.select(has_failed, _implausible(x.dtype), x)
        for x in values
    ]


def _implausible(dtype: dtypes.DType) -> Any:
    if dtype in dtypes.COMPLEX:
        return complex(math.nan, math.nan)
    lowest, highest = dtypes.limits(dtype)
    return math.nan if dtype in dtypes.FLOAT else lowest or highest


def results(b: Effects, values: Sequence[Value]) -> list[Value]:
    """What `main` gives. It refuses a module in which a failure could go unseen."""
    given = spoiled(b, values)
    if b.target.gives_status:
        status = b.read(State.STATUS)
        return [*given, b.convert(b.reshape(b.slice(status, [range(1)]), ()), dtypes.int32)]
    unseen = [check for check in b.checks if not check.is_asserted]
    if unseen and (b.lets_bools_out or not (given or b.target.has_token)):
        kind = "a bool has no value that" if b.lets_bools_out else "no result"
        reason = f"a check can fail, and {kind} would show it: {unseen[0].description}"
        hint = 'pass status=True (--status); or for an index, use mode="clip", which is no check'
        raise InvalidArgumentError(here(reason, hint=hint))
    return given
