"""Random values. They follow the session's seed, and not the seed in the node."""

from graphdsl import _namespace as gd
from graphdsl.formats.importer import common
from graphdsl.formats.importer.node import Node
from graphdsl.formats.onnx.converters.conventions import converter, dtype_named, rank_of
from graphdsl.ir.nodes import Output


@converter("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
def random(node: Node, like: Output | None = None) -> Output:
    node.attr("seed", None)
    if like is None:
        shape, dtype = node.attr("shape"), dtype_named(node, node.attr("dtype"))
    else:
        rank_of(node, like)
        shape, number = like.shape, node.attr("dtype", None)
        dtype = like.dtype if number is None else dtype_named(node, number)
    if "Normal" in node.type:
        return gd.random.normal(shape, node.attr("mean"), node.attr("scale"), dtype=dtype)
    return gd.random.uniform(shape, node.attr("low"), node.attr("high"), dtype=dtype)


@converter("Multinomial")
def multinomial(node: Node, logits: Output) -> Output:
    """With Gumbel noise added, each class is the largest as often as its probability says."""
    node.attr("seed", None)
    if (dtype := dtype_named(node, node.attr("dtype"))) not in (gd.int32, gd.int64):
        node.refuse(f"it cannot give {dtype}")
    logits = common.widened(common.ranked(logits, 2))
    shape = [logits.shape[0], node.attr("sample_size"), logits.shape[1]]
    above_zero = gd.finfo(logits.dtype).smallest_normal
    noise = -gd.log(-gd.log(gd.random.uniform(shape, above_zero, dtype=logits.dtype)))
    return gd.astype(gd.argmax(logits[:, None] + noise, axis=-1), dtype)


@converter("Bernoulli")
def bernoulli(node: Node, chance: Output) -> Output:
    """ONNX's own function for this op gives 1 with the opposite chance."""
    node.attr("seed", None)
    rank_of(node, chance)
    number, wide = node.attr("dtype", None), common.widened(chance)
    drawn = gd.random.uniform(chance.shape, dtype=wide.dtype) < wide
    return gd.astype(drawn, chance.dtype if number is None else dtype_named(node, number))
