"""Uses of an op with one axis so long that a 16-bit sum or count over it goes wrong."""

import math

import numpy as np
from hypothesis import assume, strategies as st

import graphdsl as gd
from graphdsl.ir.types.dtypes import FLOAT
from graphdsl.testing.draws import Drawer

MOST_ELEMENTS = 2**21
MOST_OUTPUTS = 100  # unstacking a long axis adds nothing up, and XLA takes minutes to compile it


class Long(Drawer):
    """Draws `dtype` wherever it may, one long size, and floats that add up without cancelling."""

    def __init__(self, draw, dtype, lengths, special):
        super().__init__(draw)
        self.wanted, self.length, self.special = dtype, self.choice(lengths), special
        self.sizes_before_it = self.integer(0, 2)

    def dtype(self, family):
        if self.wanted in family:
            return self.wanted
        return gd.int32 if gd.int32 in family else super().dtype(family)

    def size(self, low=0, high=None):
        self.sizes_before_it -= high is None
        if high is None and self.sizes_before_it == -1:
            return self.size_of(self.length)
        return super().size(max(low, 1), max(low, 2)) if high is None else super().size(low, high)

    def array(self, dtype, shape, within=None, wide=False):
        assume(math.prod(shape) <= MOST_ELEMENTS)
        if dtype not in FLOAT:
            return super().array(dtype, shape, within, wide)
        low, high = (0.5, 1) if within is None or within[0] <= 0 < within[1] else within
        rng = np.random.default_rng([self.integer(0, 99), len(self.values)])
        values = rng.uniform(low, high, shape) if self.flag() else np.full(shape, (low + high) / 2)
        if self.special and within is None and values.size:
            values = np.array(values)
            values.flat[rng.integers(values.size)] = self.choice([np.nan, np.inf, -np.inf, 0])
        return np.asarray(values).astype(dtype.dtype)


@st.composite
def long_cases(draw, op_class, dtype, lengths, special=False):
    g = Long(draw, dtype, lengths, special)
    operation = g.graph.scope.add(op_class.sample(g))
    assume(not operation.signature.fault and len(operation.outputs) <= MOST_OUTPUTS)
    for y in operation.outputs:
        sizes = y.shape.evaluate(g.dims) if y.rank else ()
        assume(math.prod(size or 1 for size in sizes) <= MOST_ELEMENTS)
    return g.case(g.evaluate(operation))
