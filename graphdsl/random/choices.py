"""Random choices among classes that have logits."""

import itertools
from typing import Self

import numpy as np

from graphdsl.array import reductions
from graphdsl.array.assertions import Assert
from graphdsl.array.casts import astype
from graphdsl.array.exponential import log
from graphdsl.array.floats import isfinite
from graphdsl.array.reshapes import Sizes
from graphdsl.array.search import argmax
from graphdsl.ir.nodes import Operand, Output
from graphdsl.ir.opdef.constraints import ValueFault, expect, require
from graphdsl.ir.opdef.fields import SideInput
from graphdsl.ir.opdef.samples import Gen
from graphdsl.ir.scope import Scope, scope_for
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.dtypes import FLOAT, Array
from graphdsl.ir.types.shapes import Shape, TensorType
from graphdsl.ir.types.sizes.dims import Size, broadcast_size, equal
from graphdsl.random.keys import Draw, key_of, new_stream

_NO_DISTRIBUTION = "each row of logits needs a finite element, and can have no NaN or +inf"


class RandomCategorical(Draw):
    """Random int32 positions along the last axis of `logits`, decided by `key` and `stream`.

    Their probabilities are `softmax(logits)`. The result has `shape` broadcast with the other axes.
    """

    logits: SideInput

    def infer(self) -> TensorType:
        *batch, classes = expect(self.logits, FLOAT, min_rank=1).shape
        require(classes >= 1, "there is no class to choose", (self.logits, -1))
        reason = f"the shape {Shape(self.shape)} must broadcast with the rows' {Shape(batch)}"
        sizes: list[Size] = []
        for asked, rows in itertools.zip_longest(self.shape[::-1], batch[::-1], fillvalue=1):
            require(equal(asked, rows) | equal(asked, 1) | equal(rows, 1), reason)
            sizes.append(broadcast_size(asked, rows))
        return TensorType(dtypes.int32, sizes[::-1])

    def expand(self, scope: Scope) -> Output:
        """The largest logit once each has Gumbel noise added.

        In float32 the noise would be too coarse for rare classes, and the backends' logarithms
        would now and then round to different winners.
        """
        peak = reductions.max(self.logits, axis=-1, keepdims=True)
        Assert.create(scope, isfinite(peak), _NO_DISTRIBUTION)
        bits = self.bits(shape=[*self.y.shape, self.logits.shape[-1]])
        unit = (astype(bits >> 12, dtypes.float64) + 0.5) * 2.0**-52  # neither 0 nor 1
        shifted = astype(self.logits, dtypes.float64) - astype(peak, dtypes.float64)
        return argmax(shifted - log(-log(unit)), axis=-1)

    def reference(self, key: Array, logits: Array) -> Array:
        shape = [*np.broadcast_shapes(tuple(map(int, self.shape)), logits.shape[:-1])]
        bits = self.numpy_bits(key, shape=[*shape, logits.shape[-1]])
        wide = logits.astype(np.float64)
        if not np.isfinite(peak := wide.max(-1, keepdims=True)).all():
            raise ValueFault(_NO_DISTRIBUTION)
        noise = -np.log(-np.log(((bits >> 12) + 0.5) / 2**52))
        return np.asarray(np.argmax(wide - peak + noise, -1), np.int32)

    @classmethod
    def sample(cls, g: Gen) -> Self:
        batch = g.shape(max_rank=2)
        logits = g.tensor(FLOAT, [*batch, g.size(1)], within=(-4, 4))
        return cls(g.tensor(dtypes.uint64, ()), g.broadcastable(batch), "0", logits)


def categorical(logits: Operand, shape: Sizes = ()) -> Output:
    """Random int32 classes, with the probabilities `softmax(logits)` along the last axis.

    The result has `shape` broadcast with the other axes of the float `logits`. So logits of
    `[batch, classes]` give one draw for each row, or five with `shape=(5, batch)`. A class whose
    logit is -inf is never drawn. A row with a NaN, +inf or only -inf fails the run.
    `Session(seed=)` makes the sequence repeatable. It does not work in eager mode.

    >>> with gd.Graph() as graph:
    ...     drawn = gd.random.categorical([0.0, -np.inf, np.log(3)], (10_000,))
    >>> (np.bincount(gd.Session(graph, "numpy", seed=0).run(drawn)) / 2500).round()
    array([1., 0., 3.])
    """
    scope = scope_for([logits])
    return RandomCategorical.create(scope, key_of(scope), shape, new_stream(scope), logits).y
