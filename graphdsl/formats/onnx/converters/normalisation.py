"""Normalisation and dropout."""

import math
from collections.abc import Sequence
from typing import Any

from graphdsl import _namespace as gd
from graphdsl.formats.importer.common import along, checked, in_32_bits, shaped, widened
from graphdsl.formats.importer.node import Node
from graphdsl.formats.onnx.converters.conventions import axis_in, converter, dtype_named, rank_of
from graphdsl.ir.nodes import Output


def _per_channel(vector: Output, x: Output) -> Output:
    if x.rank == 1:  # it has one channel
        return shaped(vector, [1])
    return along(shaped(vector, [x.shape[1]]), 1, len(x.shape))


@converter("BatchNormalization")
def batch_normalization(
    node: Node, x: Output, scale: Output, offset: Output, mean: Output, variance: Output
) -> Sequence[Output]:
    others = tuple(axis for axis in range(rank_of(node, x)) if axis != 1)
    momentum, epsilon = node.attr("momentum"), node.attr("epsilon")
    is_training = node.attr("training_mode") if node.opset >= 14 else any(node.used_outputs[1:])
    node.choice("spatial", 1)
    given = [x, scale, offset, mean, variance]
    dtype = gd.result_type(*given)
    wide = gd.astype(x, gd.result_type(dtype, gd.float32) if is_training else dtype)
    statistics, running = [mean, variance], []
    if is_training:
        shape = [1] if x.rank == 1 else [x.shape[1]]
        statistics = [gd.reshape(each(wide, axis=others), shape) for each in (gd.mean, gd.var)]
        for old, new, _ in zip((mean, variance), statistics, node.used_outputs[1:], strict=False):
            blend = gd.astype(shaped(old, shape), wide.dtype) * momentum + new * (1 - momentum)
            running.append(gd.astype(blend, old.dtype))
    vectors = [
        _per_channel(gd.astype(each, wide.dtype), x) for each in (*statistics, scale, offset)
    ]
    return [gd.astype(gd.nn.batch_norm(wide, *vectors, epsilon=epsilon), x.dtype), *running]


@converter("InstanceNormalization")
def instance_normalization(node: Node, x: Output, scale: Output, offset: Output) -> Output:
    spatial = tuple(range(2, rank_of(node, x)))
    scale, offset = _per_channel(scale, x), _per_channel(offset, x)
    return gd.nn.layer_norm(x, scale, offset, axis=spatial, epsilon=node.attr("epsilon"))


# ONNX's own functions for the next three take a variance as a difference of squares, which loses
# all its digits where the mean is large.
@converter("LayerNormalization")
def layer_normalization(node: Node, x: Output, *parameters: Output | None) -> Sequence[Output]:
    stashed, epsilon = dtype_named(node, node.attr("stash_type")), node.attr("epsilon")
    if (first := node.attr("axis")) != -1:
        first = axis_in(node, first, rank_of(node, x)) - rank_of(node, x)
    axes = tuple(range(first, 0))
    y = gd.nn.layer_norm(x, *parameters, axis=axes, epsilon=epsilon)
    if not any(node.used_outputs[1:]):
        return [y]
    mean, variance = (each(widened(x), axis=axes, keepdims=True) for each in (gd.mean, gd.var))
    others = [mean, 1 / gd.sqrt(variance + epsilon)][: len(node.used_outputs) - 1]
    return [y, *(gd.astype(each, stashed) for each in others)]


@converter("GroupNormalization")
def group_normalization(node: Node, x: Output, scale: Output, offset: Output) -> Output:
    node.attr("stash_type", None)  # `layer_norm` works in 32 bits or more
    rank_of(node, x)
    (batch, channels, *spatial), groups = x.shape, node.attr("num_groups")
    if groups < 1:
        node.refuse(f"num_groups={groups} is not supported")
    shape = [groups, channels // groups]
    grouped = gd.reshape(shaped(x, [None, math.prod(shape), *spatial]), [batch, *shape, *spatial])
    own = shape if node.opset >= 21 else [groups, 1]  # before that, a group has one scale
    scale, offset = (gd.reshape(each, [*own, *[1] * len(spatial)]) for each in (scale, offset))
    axes = tuple(range(2, len(grouped.shape)))
    y = gd.nn.layer_norm(grouped, scale, offset, axis=axes, epsilon=node.attr("epsilon"))
    return gd.reshape(y, x.shape)


@converter("MeanVarianceNormalization")
def mean_variance_normalization(node: Node, x: Output) -> Output:
    over: dict[str, Any] = {"axis": tuple(node.attr("axes")) or None, "keepdims": True}
    epsilon = node.attr("epsilon", 1e-9)
    return in_32_bits(lambda x: (x - gd.mean(x, **over)) / (gd.std(x, **over) + epsilon), x)


@converter("LRN")
def local_response_normalization(node: Node, x: Output) -> Output:
    size, alpha, beta, bias = map(node.attr, ("size", "alpha", "beta", "bias"))
    rank_of(node, x)

    def normalised(x: Output) -> Output:
        batch, channels, *spatial = x.shape
        squares = gd.reshape(x * x, [batch, channels, math.prod(spatial)])
        padded = gd.pad(squares, [(0, 0), ((size - 1) // 2, size // 2), (0, 0)])
        means = gd.reshape(gd.nn.avg_pool(padded, size, 1), x.shape)
        return x / gd.pow(bias + alpha * means, beta)

    return in_32_bits(normalised, x)


@converter("LpNormalization")
def lp_normalization(node: Node, x: Output) -> Output:
    axis, p = node.attr("axis"), node.choice("p", 2, 1)

    def normalised(x: Output) -> Output:
        total = gd.sum(x * x if p == 2 else gd.abs(x), axis=axis, keepdims=True)
        is_zero = total == 0
        total = gd.where(is_zero, 1, total)
        return gd.where(is_zero, 0, x / (gd.sqrt(total) if p == 2 else total))

    return in_32_bits(normalised, x)


@converter("Dropout")
def dropout(
    node: Node, x: Output, ratio: Output | None = None, is_training: Output | None = None
) -> Sequence[Output]:
    # Before opset 12 the op never drops. The session's seed takes the place of the node's.
    node.attr("seed" if node.opset >= 12 else "ratio", None)
    if is_training is None or (node.is_constant(is_training) and not node.constant(is_training)):
        return [x, gd.ones_like(x, dtype=gd.bool) if any(node.used_outputs[1:]) else x]
    rank_of(node, x)
    rate = gd.where(is_training, gd.constant(0.5) if ratio is None else widened(ratio), 0)
    rate = checked(rate, (rate >= 0) & (rate < 1), "the ratio must be at least 0 and below 1")
    kept = gd.random.uniform(x.shape) >= rate
    y = in_32_bits(lambda x: gd.where(kept, x * gd.astype(1 / (1 - rate), x.dtype), 0), x)
    return [y, kept]
