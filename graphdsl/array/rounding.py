"""Rounding to whole numbers. Integers stay as they are."""

from typing import Any

import numpy as np

from graphdsl.array.builders import unary
from graphdsl.array.families import Unary
from graphdsl.array.logic import where
from graphdsl.ir.nodes import Output
from graphdsl.ir.scope import Scope
from graphdsl.ir.types.dtypes import INTEGER, NUMERIC, Array


class _Rounding(Unary, family=True):
    def slopes(self) -> Any:
        return None


class Floor(_Rounding):
    """Rounds each element down, keeping the dtype. Integers are unchanged."""

    NUMPY = np.floor


class Ceil(_Rounding):
    """Rounds each element up, keeping the dtype. Integers are unchanged."""

    NUMPY = np.ceil


class Round(_Rounding):
    """Rounds each element to the nearest whole number, keeping the dtype.

    A half goes to the even neighbour, so 2.5 gives 2. Integers are unchanged, and each part of a
    complex number is rounded.
    """

    ACCEPTS = NUMERIC

    def reference(self, x: Array) -> Array:
        return x if self.x.dtype in INTEGER else np.asarray(np.rint(x))


class Trunc(_Rounding):
    """Rounds each element towards zero, keeping the dtype. Integers are unchanged."""

    NUMPY = np.trunc

    def expand(self, scope: Scope) -> Output:
        return where(self.x < 0, ceil(self.x), floor(self.x))


floor = unary(Floor, "floor")
ceil = unary(Ceil, "ceil")
round = unary(Round, "round")
trunc = unary(Trunc, "trunc")
