"""Scaled dot-product attention."""

from typing import Any, Literal, Self

import numpy as np

from graphdsl.array import reductions
from graphdsl.array.arithmetic import sqrt
from graphdsl.array.builders import build, common_or_none
from graphdsl.array.casts import astype
from graphdsl.array.floats import isfinite
from graphdsl.array.logic import where
from graphdsl.array.promotion import widened
from graphdsl.array.ranges import arange
from graphdsl.array.reshapes import broadcast_to, reshape
from graphdsl.array.sources import constant, stop_gradient
from graphdsl.ir.locations import misuse
from graphdsl.ir.nodes import Operand, Output
from graphdsl.ir.opdef.batches import Batch
from graphdsl.ir.opdef.constraints import (
    Fault,
    broadcast,
    broadcast_axes,
    broadcasts_to,
    expect,
    require,
    same_dtype,
    same_size,
)
from graphdsl.ir.opdef.fields import Input, KeywordInput, OptionalSideInput, default, result
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.opdef.samples import Gen
from graphdsl.ir.scope import Scope
from graphdsl.ir.types.conversion import own_dtype
from graphdsl.ir.types.dtypes import BOOL, FLOAT, Array
from graphdsl.ir.types.shapes import TensorType
from graphdsl.ir.types.sizes.dims import Size, broadcast_size, equal, max_size
from graphdsl.nn.activations import log_probabilities, softmax, softmax_vjp
from graphdsl.nn.masks import masked_matmul, masked_product


class Attention(Op):
    """`softmax(query @ key.mT * scale) @ value`, on `[..., length, depth]`. Leading axes broadcast.

    `scale` defaults to one over the square root of the depth. `mask` is true where a query may see
    a key, and `causal` hides the keys that come after a query. A query that sees no key gives
    zeros, and a hidden key or value has no effect, even if it is NaN. `corner` says how `causal`
    aligns the queries with the keys: at the first of each, at the last, or at both, which needs
    equal lengths. `bias` is added to the scaled scores. If `grouped`, axis -3 has the heads, and
    each head of `key` and `value` serves a run of consecutive heads of `query`.
    """

    query: Input
    key: Input
    value: Input
    mask: OptionalSideInput = default(None)
    scale: float | None = None
    causal: bool = False
    corner: Literal["top_left", "bottom_right", "both"] = "top_left"
    bias: KeywordInput = default(None)
    grouped: bool = False
    y: Output = result()

    def infer(self) -> TensorType:
        query, key, value = operands = self.query, self.key, self.value
        dtype = same_dtype(FLOAT, *operands, self.bias)
        for x in operands:
            expect(x, min_rank=3 if self.grouped else 2)
        same_size((query, -1), (key, -1), "the depths of query and key")
        keys = same_size((key, -2), (value, -2), "the lengths of key and value")
        if self.causal and self.corner == "both":
            reason = f"causal=True needs as many queries as keys, not {query.shape[-2]} and {keys}"
            hint = 'pass causal="bottom_right" if the queries are the last ones, or "top_left"'
            require(equal(query.shape[-2], keys), reason, (query, -2), (key, -2), hint=hint)
        batch = self.grouped_batch() if self.grouped else self.plain_batch()
        if self.mask is not None:
            expect(self.mask, BOOL)
        for each in (self.mask, self.bias):
            if each is not None:
                broadcasts_to(each, [*batch, query.shape[-2], keys])
        return TensorType(dtype, [*batch, query.shape[-2], value.shape[-1]])

    def plain_batch(self) -> tuple[Size, ...]:
        """The leading axes of the result."""
        try:
            return broadcast(self.query, self.key, self.value, skip_last=2)
        except Fault as fault:
            if all(axis == -3 for _, axis in fault.sizes):
                fault.hint = "if several heads of the query share each key, pass grouped=True"
            raise

    def grouped_batch(self) -> tuple[Size, ...]:
        heads, shared = self.query.shape[-3], broadcast_axes((self.key, -3), (self.value, -3))
        axes = (self.query, -3), (self.key, -3)
        require(shared >= 1, "key and value must have at least one head", axes[1])
        reason = f"the query's {heads} heads must be a multiple of the key's and value's {shared}"
        require(equal(heads % shared, 0), reason, *axes)
        return *broadcast(self.query, self.key, self.value, skip_last=3), heads

    def by_groups(self) -> Output:
        """Plain attention, with an axis for the heads of a group, along which the keys broadcast.

        A matrix product copies nothing for such an axis.
        """
        heads = self.query.shape[-3]
        shared = broadcast_size(self.key.shape[-3], self.value.shape[-3])

        def split(x: Output | None) -> Any:
            if x is None or len(x.shape) < 3:
                return x
            *batch, own, rows, columns = x.shape
            if own == 1:
                return x[..., None, :, :]
            whole = broadcast_to(x, [*batch, heads, rows, columns])
            return reshape(whole, [*batch, shared, heads // max_size(shared, 1), rows, columns])

        key, value = (x[..., None, :, :] for x in (self.key, self.value))
        query, mask, bias = map(split, (self.query, self.mask, self.bias))
        y = build(Attention, query, key, value, mask, self.scale, self.causal, self.corner, bias)
        return reshape(y, list(self.y.shape))

    def seen(self) -> Output | None:
        """The bool mask of the keys that each query sees, or None if each sees them all."""
        if not self.causal:
            return self.mask
        queries, keys = self.query.shape[-2], self.key.shape[-2]
        latest = arange(queries) + (keys - queries if self.corner == "bottom_right" else 0)
        earlier = arange(keys) <= latest[:, None]
        return earlier if self.mask is None else self.mask & earlier

    def scaled(self, x: Output) -> Output:
        if self.scale is None:
            return x * (1 / sqrt(constant(max_size(self.query.shape[-1], 1), x.dtype)))
        return x * self.scale

    def biased(self, scores: Output) -> Output:
        return scores if self.bias is None else scores + widened(self.bias)

    def scores(self) -> Output:
        return self.biased(self.scaled(widened(self.query) @ widened(self.key).mT))

    def expand(self, scope: Scope) -> Output:
        if self.grouped:
            return self.by_groups()
        seen, value = self.seen(), widened(self.value)
        if seen is None:
            return astype(softmax(self.scores()) @ value, self.query.dtype)
        weights = softmax(where(seen, self.scores(), -np.inf))
        return astype(masked_matmul(weights, value, seen), self.query.dtype)

    def vjp(self, scope: Scope, dy: Output) -> Any:
        if self.grouped or (seen := self.seen()) is None:
            return NotImplemented
        seen = broadcast_to(seen, [*dy.shape[:-1], self.key.shape[-2]])
        scores = self.biased(self.scaled(_pairwise(self.query, self.key)))
        # A query whose result is not used must not pass on a NaN that it saw.
        is_idle = reductions.all(dy == 0, axis=-1, keepdims=True)
        has_finite_value = reductions.all(isfinite(self.value), axis=-1)[..., None, :]
        used = seen & (~is_idle | (isfinite(scores) & has_finite_value))
        weights = where(used, softmax(where(used, scores, -np.inf)), 0)
        by_logit = softmax_vjp(weights, _pairwise(dy, self.value), -1)
        by_score = self.scaled(by_logit)
        return (
            masked_matmul(by_score, self.key, used),
            masked_matmul(by_score.mT, self.query, used.mT),
            masked_matmul(weights.mT, dy, used.mT),
            None,
            None if self.bias is None else where(used, by_logit, 0),
        )

    def vmap(self, batch: Batch) -> Any:
        rank = len(self.y.shape)
        given = {
            k: batch.aligned(x, rank) for k, x in self.op.named_inputs.items() if x is not None
        }
        # The mask and the bias cannot widen the result, so the query must have the examples' axis.
        shape = [batch.size, *[1] * (rank - len(self.query.shape)), *self.query.shape]
        return batch.again(**given | {"query": broadcast_to(given["query"], shape)})

    def reference(
        self, query: Array, key: Array, value: Array, mask: Array | None, bias: Array | None
    ) -> Array:
        q, k, v = (x.mT.mT.astype(np.float64) for x in (query, key, value))  # .mT refuses a vector
        if self.grouped:
            (shared,) = np.broadcast_shapes(k.shape[-3], v.shape[-3])
            if not shared or q.shape[-3] % shared:
                raise ValueError("the heads do not fall into groups")
            k, v = (np.repeat(x, q.shape[-3] // x.shape[-3], -3) for x in (k, v))
        scale = max(q.shape[-1], 1) ** -0.5 if self.scale is None else self.scale
        scores = q @ k.mT * scale
        shape = np.broadcast_shapes(scores.shape, (*v.shape[:-2], 1, 1))
        if bias is not None:
            # A large bias, as for padding, swallows the scores at the width that a device uses.
            wide = np.float64 if bias.itemsize == 8 else np.float32
            scores = (scores.astype(wide) + np.broadcast_to(bias.astype(wide), shape)).astype(float)
        seen = np.broadcast_to(True if mask is None else mask, shape)
        if self.causal:
            extra = k.shape[-2] - q.shape[-2]
            if extra and self.corner == "both":
                raise ValueError("the lengths differ")
            seen = np.tril(seen, extra if self.corner == "bottom_right" else 0)
        scores = np.where(seen, scores, -np.inf)
        weights = np.exp(log_probabilities(scores, -1))
        if k.shape[-2] != v.shape[-2]:
            raise ValueError("the lengths of key and value differ")
        return masked_product(weights, v, seen).astype(query.dtype)

    @classmethod
    def sample(cls, g: Gen) -> Self:
        shared = [g.size(1, 3)] if (grouped := g.flag()) else []
        *outer, queries, depth = g.shape(min_rank=2, max_rank=4 - grouped)
        batch = [*outer, *g.alike([heads * g.size(1, 3) for heads in shared])]
        query, keys = g.tensor(FLOAT, [*batch, queries, depth], within=(-2, 2)), g.size()
        key, value = (
            g.tensor(
                query.dtype,
                [*g.broadcastable(outer, grow=False), *g.alike([*shared, keys, last])],
                within=(-2, 2),
            )
            for last in (depth, g.size())
        )
        shape = g.broadcastable([*batch, queries, keys], grow=False)
        mask = g.tensor(BOOL, shape) if g.flag() else None
        corner: Any = g.choice(["top_left", "bottom_right", "both"])
        corner = "top_left" if corner == "both" and g.value_of(queries - keys) else corner
        scale, causal = g.choice([None, 0.5]), g.flag()
        shape = g.broadcastable([*batch, queries, keys], grow=False)
        bias = g.tensor(query.dtype, shape, within=(-2, 2)) if g.flag() else None
        return cls(query, key, value, mask, scale, causal, corner, bias, grouped)


def _pairwise(x: Output, y: Output) -> Output:
    """`x @ y.mT`, with NaN in each product of a row that is not finite.

    Such rows are zeroed before the matmul, so that they cannot reach the other rows' gradients.
    """
    left, right = (reductions.all(isfinite(z), axis=-1, keepdims=True) for z in (x, y))
    # The NaN is computed from the data, since `first_non_finite` would blame a NaN constant.
    marks = [reductions.sum(stop_gradient(z) * 0, axis=-1, keepdims=True) for z in (x, y)]
    product = where(left, x, 0) @ where(right, y, 0).mT
    return where(left & right.mT, product, marks[0] + marks[1].mT)


def attention(
    query: Operand,
    key: Operand,
    value: Operand,
    mask: Operand | None = None,
    *,
    bias: Operand | None = None,
    scale: float | None = None,
    causal: bool | Literal["top_left", "bottom_right"] = False,
    grouped: bool = False,
) -> Output:
    """Scaled dot-product attention: `softmax(query @ key.mT * scale) @ value`, on floats.

    Shapes `[..., m, depth]`, `[..., n, depth]` and `[..., n, out]` give `[..., m, out]`. Leading
    axes, such as batch and heads, broadcast. `scale` defaults to `1 / sqrt(depth)`. The bool `mask`
    broadcasts to `[..., m, n]`, and is true where a query may see a key. `causal=True` lets query
    `i` see keys 0 to `i`, and needs `m == n`; "top_left" does the same for any lengths;
    "bottom_right" lets it see keys 0 to `i + n - m`, as when decoding with a cache. A query that
    sees no key gives zeros, and a hidden key or value has no effect, even if it is NaN. The float
    `bias` broadcasts to `[..., m, n]` too, and is added to the scaled scores.

    With `grouped=True`, axis -3 has the heads, and `key` and `value` may have fewer than `query`:
    with 6 and 2, query heads 0 to 2 use the first. `mask` and `bias` go by the query's heads.

    >>> with gd.Eager():
    ...     same = gd.zeros((2, 4))  # equal scores, so each query averages the values it sees
    ...     gd.nn.attention(same, same, [[2.0], [6.0]], causal=True).as_tensor()
    array([[2.], [4.]], dtype=float32)
    """
    if (
        bias is not None
        and (bias.dtype if isinstance(bias, Output | Op) else own_dtype(bias)) in BOOL
    ):
        raise misuse(
            "a bias is added to the scores, so it is no bool", "Attention", "pass it as mask"
        )
    query, key, value, bias = common_or_none(Attention, query, key, value, bias)
    if isinstance(causal, str):
        return build(Attention, query, key, value, mask, scale, True, causal, bias, grouped)
    corner: Any = "both" if causal else "top_left"
    return build(Attention, query, key, value, mask, scale, causal, corner, bias, grouped)
