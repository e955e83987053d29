"""Ops on class labels."""

from typing import Any, Self

import numpy as np

from graphdsl.array import reductions
from graphdsl.array.builders import build, common
from graphdsl.array.casts import astype
from graphdsl.array.creation import FullLike
from graphdsl.array.gradient_ops import MultiplyNoNan, chain
from graphdsl.array.indexing import can_index, in_range, sample_indices, take_along_axis
from graphdsl.array.promotion import widened
from graphdsl.array.ranges import arange
from graphdsl.ir.nodes import Operand, Output
from graphdsl.ir.opdef.batches import Batch
from graphdsl.ir.opdef.constraints import Fault, check_dtype, expect, not_negative, same_size
from graphdsl.ir.opdef.fields import DTypeAttr, Input, SideInput, SizeAttr, default, result
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.opdef.samples import Gen
from graphdsl.ir.scope import Scope
from graphdsl.ir.types import conversion, dtypes
from graphdsl.ir.types.dtypes import FLOAT, INTEGER, NUMBER, NUMBER_OR_BOOL, Array, DTypeLike
from graphdsl.ir.types.shapes import SizeLike, TensorType
from graphdsl.nn.activations import balanced, log_probabilities, log_softmax, softmax


class OneHot(Op):
    """Adds a last axis of size `depth`, with 1 at each index and 0 elsewhere.

    As in TensorFlow, an index that is negative or too large gives all zeros.
    """

    indices: SideInput
    depth: SizeAttr
    dtype: DTypeAttr = default(dtypes.float32)
    y: Output = result()

    def infer(self) -> TensorType:
        not_negative([self.depth])
        check_dtype(self.dtype, NUMBER_OR_BOOL)
        return TensorType(self.dtype, [*expect(self.indices, INTEGER).shape, self.depth])

    def expand(self, scope: Scope) -> Output:
        wide = self.indices.dtype if self.indices.dtype.bits >= 32 else dtypes.int32
        return astype(self.indices[..., None] == arange(self.depth, dtype=wide), self.dtype)

    def reference(self, indices: Array) -> Array:
        classes = np.arange(len(np.empty(int(self.depth), bool)))  # refuses a negative depth
        return np.asarray(indices[..., None] == classes).astype(self.dtype.dtype)

    @classmethod
    def sample(cls, g: Gen) -> Self:
        return cls(g.tensor(INTEGER, max_rank=3), g.size(), g.dtype(NUMBER_OR_BOOL))


class CrossEntropy(Op):
    """The softmax cross-entropy of each example, whose classes are on the last axis of `logits`.

    `labels` has an integer class for each example, or float probabilities shaped like `logits`.
    """

    logits: Input
    labels: SideInput
    y: Output = result()

    def infer(self) -> TensorType:
        logits = expect(self.logits, FLOAT, min_rank=1).shape
        labels = expect(self.labels, NUMBER).shape
        sparse = self.labels.dtype in INTEGER
        if len(labels) != len(logits) - sparse:
            wanted = "one axis fewer than" if sparse else "as many axes as"
            raise Fault(f"{self.labels.dtype} labels must have {wanted} {self.logits.type}")
        shape = [
            same_size((self.logits, i), (self.labels, i), f"the sizes of axis {i}")
            for i in range(len(labels))
        ]
        if sparse:
            can_index(logits[-1], labels, (self.logits, -1))
        return TensorType(self.logits.dtype, shape[: len(logits) - 1])

    def expand(self, scope: Scope) -> Output:
        logs = log_softmax(widened(self.logits))
        if self.labels.dtype in INTEGER:
            picked = take_along_axis(logs, self.labels[..., None], mode="strict")[..., 0]
        else:
            weights = astype(self.labels, logs.dtype)
            picked = reductions.sum(build(MultiplyNoNan, weights, logs), axis=-1)
        return astype(-picked, self.logits.dtype)

    def reference(self, logits: Array, labels: Array) -> Array:
        sparse = self.labels.dtype in INTEGER
        if labels.shape != logits.shape[: logits.ndim - sparse]:
            raise ValueError("the labels do not match the logits")
        logs = log_probabilities(logits[:].astype(np.float64), -1)
        if sparse:
            classes = in_range(labels, logs.shape[-1], "strict")[..., None]
            return -np.take_along_axis(logs, classes, -1)[..., 0].astype(logits.dtype)
        weights = labels.astype(np.float64)
        return np.asarray(-np.where(weights == 0, 0, weights * logs).sum(-1)).astype(logits.dtype)

    def vjp(self, scope: Scope, dy: Output) -> Any:
        if self.labels.dtype not in INTEGER:
            return NotImplemented
        scale = build(FullLike, self.y, dy)  # depends on y, so the labels are checked too
        chosen = one_hot(self.labels, self.logits.shape[-1], dtype=dtypes.bool_)
        return chain(scale[..., None], balanced(softmax(self.logits), chosen, -1)), None

    def vmap(self, batch: Batch) -> Any:
        return batch.again()

    @classmethod
    def sample(cls, g: Gen) -> Self:
        logits = g.tensor(FLOAT, min_rank=1, min_size=1)
        if g.flag():
            return cls(logits, g.tensor(logits.dtype, g.alike(logits.shape), within=(0, 1)))
        return cls(
            logits, sample_indices(g, logits.shape[-1], g.alike(logits.shape[:-1]), "strict")
        )


def one_hot(indices: Operand, depth: SizeLike, *, dtype: DTypeLike = dtypes.float32) -> Output:
    """Adds a last axis of size `depth` to integer `indices`, with 1 at each index and 0 elsewhere.

    An index that is negative or not below `depth` gives all zeros, and no error.

    >>> with gd.Eager():
    ...     gd.nn.one_hot([2, 0, -1], 3).as_tensor()
    array([[0., 0., 1.], [1., 0., 0.], [0., 0., 0.]], dtype=float32)
    """
    return build(OneHot, indices, depth, dtype)


def cross_entropy(logits: Operand, labels: Operand) -> Output:
    """The softmax cross-entropy loss of each example, in nats. It takes no mean.

    `logits` has unnormalised float scores with the classes on its last axis, and the result lacks
    that axis. `labels` is an integer class for each example, or float probabilities in the shape of
    `logits`. A class that is negative or too large raises InvalidArgumentError in the run.

    >>> with gd.Eager():
    ...     gd.nn.cross_entropy([[0.0, 0.0], [0.0, 5.0]], [0, 0]).as_tensor().round(3)
    array([0.693, 5.007], dtype=float32)
    """
    if (
        not isinstance(labels, Output | Op)
        and conversion.own_dtype(labels) in FLOAT
        and np.asarray(labels).size
    ):
        logits, labels = common(CrossEntropy, logits, labels)
    return build(CrossEntropy, logits, labels)
