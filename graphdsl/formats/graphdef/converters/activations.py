"""Activations, normalisations, losses and simulated quantisation."""

import math
from collections.abc import Sequence

from graphdsl import _namespace as gd
from graphdsl.formats.graphdef.converters.conventions import has_channels_first, plain, quotient
from graphdsl.formats.importer.common import along, count, in_32_bits, ranked, shaped, widened
from graphdsl.formats.importer.node import Node
from graphdsl.formats.importer.table import converter
from graphdsl.ir.nodes import Output
from graphdsl.ir.types.sizes.dims import Size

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
plain("Selu", lambda x: in_32_bits(lambda x: _SELU_SCALE * _elu(x, _SELU_ALPHA), x))


@converter("LeakyRelu")
def leaky_relu(node: Node, x: Output) -> Output:
    return in_32_bits(lambda x: gd.where(x > 0, x, x * node.attr("alpha", 0.2)), x)


def _by_channel(node: Node, vector: Output, x: Output) -> Output:
    return along(vector, 1, len(x.shape)) if has_channels_first(node) else vector


def _with_channels(x: Output, vector: Output, axis: int = -1) -> Output:
    """`x`, which must have a channel for each element of the vector."""
    if x.rank is None:
        return x
    shape: list[Size | None] = [None] * x.rank
    shape[axis] = vector.shape[0]
    return shaped(x, shape)


@converter("BiasAdd", "BiasAddV1")
def bias_add(node: Node, x: Output, bias: Output) -> Output:
    bias = ranked(bias, 1)
    x = _with_channels(x, bias, 1 if has_channels_first(node) else -1)
    return gd.add(x, _by_channel(node, bias, x))


@converter(
    *("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"),
    outputs=["y", "batch_mean", "batch_variance"],
)
def batch_norm(
    node: Node, x: Output, scale: Output, offset: Output, mean: Output, variance: Output
) -> Sequence[Output]:
    """Converts a fused batch norm, without the outputs that are scratch space for a gradient."""
    wide = widened(ranked(x, len(node.attr("data_format", "NHWC"))))
    scale = ranked(scale, 1)
    wide = _with_channels(wide, scale, 1 if has_channels_first(node) else -1)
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
    elif (is_empty := math.prod(wide.shape) < 1) is not False:
        # TensorFlow gives an empty input no statistics, even when it is handed some.
        mean, variance = (gd.where(is_empty, math.nan, each) for each in used)
    vectors = (_by_channel(node, shaped(v, scale.shape), wide) for v in (*used, scale, offset))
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
    loss = in_32_bits(lambda x, p: -gd.sum(p * gd.nn.log_softmax(x), axis=-1), logits, labels)
    return loss, gd.nn.softmax(logits) - labels


@converter("SparseSoftmaxCrossEntropyWithLogits", outputs=["loss", "backprop"])
def sparse_cross_entropy(node: Node, logits: Output, labels: Output) -> Sequence[Output]:
    logits = ranked(logits, 2)
    labels = shaped(labels, logits.shape[:1])
    wanted = gd.nn.one_hot(labels, logits.shape[1], dtype=logits.dtype)
    return gd.nn.cross_entropy(logits, labels), gd.nn.softmax(logits) - wanted


def _fixed_ends(node: Node) -> Sequence[Output]:
    low, high = node.attr("min", -6.0), node.attr("max", 6.0)
    if not low < high:
        node.refuse(f"its min, {low:g}, must be below its max, {high:g}")
    return gd.constant(low), gd.constant(high)


@converter(
    "FakeQuantWithMinMaxArgs", "FakeQuantWithMinMaxVars", "FakeQuantWithMinMaxVarsPerChannel"
)
def fake_quant(node: Node, x: Output, *ends: Output) -> Output:
    """The range moves a little, so that zero is one of the levels."""
    low, high = ends or _fixed_ends(node)
    if node.type.endswith("PerChannel"):
        low = ranked(low, 1)
        x, high = _with_channels(x, low), shaped(high, low.shape)
    bits = node.choice("num_bits", 8, *range(2, 17))
    first, last = int(node.attr("narrow_range", False)), 2**bits - 1
    step, per_unit = quotient(high - low, last - first), quotient(last - first, high - low)
    zero = gd.floor(gd.clip(first - quotient(low, step), first, last) + 0.5)
    # These bounds change no value. They keep XLA from fusing a product with a sum, unrounded.
    start, end = gd.minimum((first - zero) * step, 0), gd.maximum((last - zero) * step, 0)
    offset = gd.clip(x, start, end) - start
    # Only one of TensorFlow's three kernels divides, which can round a tie the other way.
    divides = node.type == "FakeQuantWithMinMaxVars"
    above_start = gd.maximum(offset / step if divides else offset * per_unit, 0)
    levels = gd.floor(above_start - (zero - first) + 0.5)
    return gd.where((low == 0) & (high == 0), 0, levels * step)
