"""A check of the user's own, made during a run."""

from typing import Self

import numpy as np

from graphdsl.ir.dtypes import BOOL, Array
from graphdsl.ir.fields import Input, result
from graphdsl.ir.nodes import Output
from graphdsl.ir.op import Op
from graphdsl.ir.rules import ValueFault, expect
from graphdsl.ir.sampling import Gen
from graphdsl.ir.shapes import TensorType


class Assert(Op):
    """Gives `condition`, and fails the run with `message` unless all of it is true.

    It runs only if something needs it, so make it a control input of what it guards.
    """

    condition: Input
    message: str = "an assertion failed"
    y: Output = result()

    def infer(self) -> TensorType:
        return expect(self.condition, BOOL)

    def reference(self, condition: Array) -> Array:
        if not np.all(condition):
            raise ValueFault(self.message)
        return condition

    @classmethod
    def sample(cls, g: Gen) -> Self:
        return cls(g.holding(np.ones([g.value_of(size) for size in g.shape()], bool)))
