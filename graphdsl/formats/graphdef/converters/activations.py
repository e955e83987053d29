"""Activations, normalisations, losses and simulated quantisation."""

import math
from collections.abc import Sequence

import graphdsl as gd
from graphdsl.formats.graphdef.converters.common import (
    along,
    count,
    has_channels_first,
    plain,
    quotient,
    ranked,
    widened,
)
from graphdsl.formats.graphdef.node import Node
from graphdsl.formats.graphdef.table import converter
from graphdsl.ir.nodes import Output

_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772


def _elu(x: Output, alpha: float = 1.0) -> Output:
    return gd.where(x > 0, x, alpha * gd.expm1(gd.where(x > 0, 0, x)))


plain("Relu", gd.nn.relu)
plain("Relu6", lambda x: gd.clip(x, 0, 6))
plain("Sigmoid", gd.nn.sigmoid)
plain("Softmax", gd.nn.softmax)
plain("LogSoftmax", gd.nn.log_softmax)
plain("Softplus", lambda x: gd.logaddexp(x, 0))
plain("Softsign", lambda x: x / (gd.abs(x) + 1))
plain("Elu", _elu)
plain("Selu", lambda x: _SELU_SCALE * _elu(x, _SELU_ALPHA))


@converter("LeakyRelu")
def leaky_relu(node: Node, x: Output) -> Output:
    return gd.where(x > 0, x, x * node.attr("alpha", 0.2))


def _by_channel(node: Node, vector: Output, x: Output) -> Output:
    return along(vector, 1, len(x.shape)) if has_channels_first(node) else vector


@converter("BiasAdd", "BiasAddV1")
def bias_add(node: Node, x: Output, bias: Output) -> Output:
    return gd.add(x, _by_channel(node, bias, x))


@converter(
    *("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"),
    outputs=["y", "batch_mean", "batch_variance"],
)
def batch_norm(
    node: Node, x: Output, scale: Output, offset: Output, mean: Output, variance: Output
) -> Sequence[Output]:
    """Its further outputs are scratch space for a gradient, and are left out."""
    wide = widened(ranked(x, len(node.attr("data_format", "NHWC"))))
    factor, used = node.attr("exponential_avg_factor", 1.0), [mean, variance]
    if node.attr("is_training", True):
        rank = len(wide.shape)
        axes = (0, *range(2, rank)) if has_channels_first(node) else tuple(range(rank - 1))
        used = [gd.mean(wide, axis=axes), gd.var(wide, axis=axes)]
        many = gd.constant(math.prod(wide.shape[axis] for axis in axes), wide.dtype)
        new = [used[0], used[1] * (many / gd.maximum(many - 1, 1))]
        mean, variance = (
            now if factor == 1 else (1 - factor) * old + factor * now
            for old, now in zip((mean, variance), new, strict=True)
        )
    vectors = (_by_channel(node, each, wide) for each in (*used, scale, offset))
    y = gd.nn.batch_norm(wide, *vectors, epsilon=node.attr("epsilon", 1e-4))
    return gd.astype(y, x.dtype), mean, variance


@converter("LRN")
def local_response_norm(node: Node, x: Output) -> Output:
    wide, radius = widened(ranked(x, 4)), node.attr("depth_radius", 5)
    squares = gd.pad(wide * wide, [(0, 0), (0, 0), (0, 0), (radius, radius)])
    near = (squares[..., i : i + wide.shape[3]] for i in range(1, count(node, 2 * radius + 1)))
    total = sum(near, squares[..., : wide.shape[3]])
    divisor = (node.attr("bias", 1.0) + node.attr("alpha", 1.0) * total) ** node.attr("beta", 0.5)
    return gd.astype(wide / divisor, x.dtype)


@converter("SoftmaxCrossEntropyWithLogits", outputs=["loss", "backprop"])
def cross_entropy(node: Node, logits: Output, labels: Output) -> Sequence[Output]:
    logits, labels = gd.broadcast_arrays(logits, labels)
    return -gd.sum(labels * gd.nn.log_softmax(logits), axis=-1), gd.nn.softmax(logits) - labels


@converter("SparseSoftmaxCrossEntropyWithLogits", outputs=["loss", "backprop"])
def sparse_cross_entropy(node: Node, logits: Output, labels: Output) -> Sequence[Output]:
    wanted = gd.nn.one_hot(labels, ranked(logits, 2).shape[1], dtype=logits.dtype)
    return gd.nn.cross_entropy(logits, labels), gd.nn.softmax(logits) - wanted


@converter(
    "FakeQuantWithMinMaxArgs", "FakeQuantWithMinMaxVars", "FakeQuantWithMinMaxVarsPerChannel"
)
def fake_quant(node: Node, x: Output, *ends: Output) -> Output:
    """The range moves a little, so that zero is one of the levels."""
    low, high = ends or (gd.constant(node.attr("min", -6.0)), gd.constant(node.attr("max", 6.0)))
    first, last = int(node.attr("narrow_range", False)), 2 ** min(node.attr("num_bits", 8), 16) - 1
    step, per_unit = quotient(high - low, last - first), quotient(last - first, high - low)
    zero = gd.floor(gd.clip(first - quotient(low, step), first, last) + 0.5)
    # These bounds change no value. They keep XLA from fusing a product with a sum, unrounded.
    start, end = gd.minimum((first - zero) * step, 0), gd.maximum((last - zero) * step, 0)
    above_start = gd.maximum((gd.clip(x, start, end) - start) * per_unit, 0)
    levels = gd.floor(above_start - (zero - first) + 0.5)
    return gd.where((low == 0) & (high == 0), 0, levels * step)
