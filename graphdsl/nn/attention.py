"""Scaled dot-product attention."""

from typing import Self

import numpy as np

from graphdsl.array.arithmetic import sqrt
from graphdsl.array.calling import build, common
from graphdsl.array.casting import astype
from graphdsl.array.creation import full
from graphdsl.array.grids import tril
from graphdsl.array.logic import where
from graphdsl.array.promotion import widened
from graphdsl.array.sources import constant
from graphdsl.ir.dtypes import BOOL, FLOAT, Array
from graphdsl.ir.fields import Input, OptionalSideInput, default, result
from graphdsl.ir.nodes import Operand, Output
from graphdsl.ir.op import Op
from graphdsl.ir.rules import broadcast, broadcasts_to, expect, same_dtype, same_size
from graphdsl.ir.sampling import Gen
from graphdsl.ir.scope import Scope
from graphdsl.ir.shapes import TensorType
from graphdsl.ir.sizes.dims import max_size
from graphdsl.nn.activations import softmax


class Attention(Op):
    """`softmax(query @ key.mT * scale) @ value`, on `[..., length, depth]`. Leading axes broadcast.

    `scale` defaults to one over the square root of the depth. `mask` is true where a query may see
    a key, and `causal` hides the keys that come after it. A query that sees none gives zeros.
    """

    query: Input
    key: Input
    value: Input
    mask: OptionalSideInput = default(None)
    scale: float | None = None
    causal: bool = False
    y: Output = result()

    def infer(self) -> TensorType:
        query, key, value = operands = self.query, self.key, self.value
        dtype = same_dtype(FLOAT, *operands)
        for x in operands:
            expect(x, min_rank=2)
        same_size((query, -1), (key, -1), "the depths of query and key")
        keys = same_size((key, -2), (value, -2), "the lengths of key and value")
        batch = broadcast(*operands, skip_last=2)
        if self.mask is not None:
            expect(self.mask, BOOL)
            broadcasts_to(self.mask, [*batch, query.shape[-2], keys])
        return TensorType(dtype, [*batch, query.shape[-2], value.shape[-1]])

    def expand(self, scope: Scope) -> Output:
        query, key, value = map(widened, (self.query, self.key, self.value))
        if self.scale is None:
            scores = query @ key.mT / sqrt(constant(max_size(query.shape[-1], 1), query.dtype))
        else:
            scores = query @ key.mT * self.scale
        mask = self.mask
        if self.causal:
            earlier = tril(full(scores.shape[-2:], True))
            mask = earlier if mask is None else mask & earlier
        if mask is None:
            return astype(softmax(scores) @ value, self.query.dtype)
        weights = softmax(where(mask, scores, -np.inf))
        return astype(where(mask, weights, 0) @ value, self.query.dtype)

    def reference(self, query: Array, key: Array, value: Array, mask: Array | None) -> Array:
        q, k, v = (x.mT.mT.astype(np.float64) for x in (query, key, value))  # .mT refuses a vector
        scale = max(q.shape[-1], 1) ** -0.5 if self.scale is None else self.scale
        scores = q @ k.mT * scale
        shape = np.broadcast_shapes(scores.shape, (*v.shape[:-2], 1, 1))
        seen = np.broadcast_to(True if mask is None else mask, shape)
        seen = np.tril(seen) if self.causal else seen
        scores = np.where(seen, scores, -np.inf)
        weights = np.exp(scores - np.logaddexp.reduce(scores, -1, keepdims=True))
        return np.asarray(np.where(seen, weights, 0) @ v).astype(query.dtype)

    @classmethod
    def sample(cls, g: Gen) -> Self:
        query, keys = g.tensor(FLOAT, min_rank=2, within=(-2, 2)), g.size()
        *batch, queries, depth = query.shape
        key, value = (
            g.tensor(
                query.dtype,
                [*g.broadcastable(batch, grow=False), *g.alike([keys, last])],
                within=(-2, 2),
            )
            for last in (depth, g.size())
        )
        shape = g.broadcastable([*batch, queries, keys], grow=False)
        mask = g.tensor(BOOL, shape) if g.flag() else None
        return cls(query, key, value, mask, g.choice([None, 0.5]), g.flag())


def attention(
    query: Operand,
    key: Operand,
    value: Operand,
    mask: Operand | None = None,
    *,
    scale: float | None = None,
    causal: bool = False,
) -> Output:
    """Scaled dot-product attention on `[..., length, depth]`, as `ops.Attention` describes."""
    query, key, value = common(Attention, query, key, value)
    return build(Attention, query, key, value, mask, scale, causal)
