"""Rounding to whole numbers. Integers stay as they are."""

from typing import Any

import numpy as np

from graphdsl.array.calling import unary
from graphdsl.array.families import Unary
from graphdsl.array.logic import where
from graphdsl.ir.dtypes import INTEGER, Array
from graphdsl.ir.nodes import Output
from graphdsl.ir.scope import Scope


class Floor(Unary):
    """Rounds each element down."""

    NUMPY = np.floor

    def slopes(self) -> Any:
        return None


class Ceil(Unary):
    """Rounds each element up."""

    NUMPY = np.ceil

    def slopes(self) -> Any:
        return None


class Round(Unary):
    """Rounds each element to the nearest integer, and a half to the even one."""

    def reference(self, x: Array) -> Array:
        return x if self.x.dtype in INTEGER else np.asarray(np.rint(x))

    def slopes(self) -> Any:
        return None


class Trunc(Unary):
    """Rounds each element towards zero."""

    NUMPY = np.trunc

    def expand(self, scope: Scope) -> Output:
        return where(self.x < 0, ceil(self.x), floor(self.x))

    def slopes(self) -> Any:
        return None


floor = unary(Floor, "floor")
ceil = unary(Ceil, "ceil")
round = unary(Round, "round")
trunc = unary(Trunc, "trunc")
