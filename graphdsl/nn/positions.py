"""Rotary position embeddings."""

import math
from typing import Any, Self

import numpy as np

from graphdsl.array.builders import build
from graphdsl.array.casts import astype
from graphdsl.array.joins import stack, unstack
from graphdsl.array.logic import where
from graphdsl.array.promotion import widened
from graphdsl.array.ranges import arange
from graphdsl.array.reshapes import reshape
from graphdsl.array.trigonometry import cos, sin
from graphdsl.ir.nodes import Operand, Output
from graphdsl.ir.opdef.batches import Batch
from graphdsl.ir.opdef.constraints import broadcasts_to, expect, require
from graphdsl.ir.opdef.fields import Input, SideInput, result
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.opdef.samples import Gen
from graphdsl.ir.scope import Scope
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.dtypes import FLOAT, INTEGER, Array, DType
from graphdsl.ir.types.shapes import TensorType
from graphdsl.ir.types.sizes.dims import equal

_TICK = 2 * math.pi / 2**64
"""The unit of angles, in radians. An int64 that counts these wraps around after a whole turn."""


class RotaryEmbedding(Op):
    """Turns pair `i` of the last axis of `x` by the angle `position * base ** (-2 * i / depth)`.

    The pair is elements `i` and `i + depth / 2`, or `2 * i` and `2 * i + 1` if `interleaved`. The
    integer `positions` broadcast to the other axes of `x`.
    """

    x: Input
    positions: SideInput
    base: float = 10000.0
    interleaved: bool = False
    y: Output = result()

    def infer(self) -> TensorType:
        *others, depth = expect(self.x, FLOAT, min_rank=1).shape
        expect(self.positions, INTEGER)
        broadcasts_to(self.positions, others)
        require(equal(depth % 2, 0), f"the depth must be even, but it is {depth}", (self.x, -1))
        require(1 <= self.base < math.inf, f"base must be finite and at least 1, not {self.base}")
        return self.x.type

    def angles(self, dtype: DType) -> Output:
        """Each pair's angle, from -pi to pi.

        A float32 product would be off by a twentieth of a radian at position 1,000,000. One of
        integers drops the whole turns exactly, and needs no float64 on the device.
        """
        count = self.x.shape[-1] // 2
        pairs: Any = (
            np.arange(count) if isinstance(count, int) else astype(arange(count), dtypes.float64)
        )
        ticks = (self.base ** (-pairs / count) / _TICK).astype(np.int64)
        return astype(astype(self.positions, dtypes.int64)[..., None] * ticks, dtype) * _TICK

    def expand(self, scope: Scope) -> Output:
        x = widened(self.x)
        *others, depth = x.shape
        axis, pairs = (-1, [depth // 2, 2]) if self.interleaved else (-2, [2, depth // 2])
        first, second = unstack(reshape(x, [*others, *pairs]), axis=axis)
        angles = self.angles(x.dtype)
        cosine, sine = cos(angles), sin(angles)
        # A pair that does not turn stays as it is, even if one of the two is not finite.
        turned = [
            first * cosine - where(sine == 0, 0, second) * sine,
            second * cosine + where(sine == 0, 0, first) * sine,
        ]
        return astype(reshape(stack(turned, axis=axis), list(x.shape)), self.x.dtype)

    def reference(self, x: Array, positions: Array) -> Array:
        depth, y = x.shape[-1], x.astype(np.float64)
        if depth % 2:
            raise ValueError("the depth is odd")
        np.broadcast_to(positions, x.shape[:-1])
        angles = positions[..., None] * self.base ** (-np.arange(0, depth, 2) / depth)
        first, second = (y[..., ::2], y[..., 1::2]) if self.interleaved else np.split(y, 2, -1)
        cosine, sine = np.cos(angles), np.sin(angles)
        first[...], second[...] = (
            first * cosine - np.where(sine == 0, 0, second) * sine,
            second * cosine + np.where(sine == 0, 0, first) * sine,
        )
        return y.astype(x.dtype)

    def vjp(self, scope: Scope, dy: Output) -> Any:
        back = -astype(self.positions, dtypes.int64)
        return build(RotaryEmbedding, dy, back, self.base, self.interleaved), None

    def vmap(self, batch: Batch) -> Any:
        return batch.again(positions=batch.aligned(self.positions, len(self.x.shape) - 1))

    @classmethod
    def sample(cls, g: Gen) -> Self:
        others = g.shape(max_rank=3)
        x = g.tensor(FLOAT, [*others, *g.alike([2 * g.size()])])
        positions = g.tensor(INTEGER, g.broadcastable(others, grow=False), within=(0, 100))
        return cls(x, positions, g.choice([10000.0, 2.0]), g.flag())


def rotary_embedding(
    x: Operand, positions: Operand, *, base: float = 10000.0, interleaved: bool = False
) -> Output:
    """Rotates queries or keys, so that their products depend on how far apart their positions are.

    `x` has floats, and a last axis of even size `depth`. Its pair `i` turns by the angle
    `position * base ** (-2 * i / depth)`. The pair is elements `i` and `i + depth / 2`, as in
    transformers' Llama, or `2 * i` and `2 * i + 1` if `interleaved`, as in GPT-J. The integer
    `positions` broadcast to `x.shape[:-1]`: for `[batch, heads, length, depth]` they are `[length]`
    or `[batch, 1, length]`. The angles stay accurate at long positions, whatever the dtype.

    >>> with gd.Eager():
    ...     gd.nn.rotary_embedding([[1.0, 0.0], [1.0, 0.0]], [0, 1]).as_tensor().round(3)
    array([[1.   , 0.   ], [0.54 , 0.841]], dtype=float32)
    """
    return build(RotaryEmbedding, x, positions, base, interleaved)
