"""Placeholders, constants, random numbers, checks, and the ops that hand a tensor on."""

from collections.abc import Sequence

import graphdsl as gd
from graphdsl.formats.graphdef.converters.common import blanks, integer, plain, size
from graphdsl.formats.graphdef.lists import TensorList
from graphdsl.formats.graphdef.node import Node
from graphdsl.formats.graphdef.table import converter
from graphdsl.ir.nodes import Output

plain("ZerosLike", lambda x: blanks(x.shape, x) if x.dtype == gd.string else gd.zeros_like(x))
plain("OnesLike", gd.ones_like)


@converter("Placeholder", "PlaceholderV2")
def placeholder(node: Node) -> Output:
    return gd.placeholder(node.attr("dtype"), node.attr("shape", None))


@converter("PlaceholderWithDefault")
def placeholder_with_default(node: Node, default: Output) -> Output:
    """It has the type of its default. To feed another shape, make it one of the `inputs`."""
    node.attr("shape", None)
    return default


@converter("Const", "HostConst")
def const(node: Node) -> Output:
    return gd.ops.Const.create(gd.current_scope(), node.attr("value")).output


@converter("Identity", "Snapshot", "DeepCopy", "GuaranteeConst")
def identity(node: Node, x: Output | TensorList) -> Output | TensorList:
    return x


@converter("StopGradient", "PreventGradient")
def stop_gradient(node: Node, x: Output | TensorList) -> Output | TensorList:
    node.attr("message", "")
    return gd.stop_gradient(x) if isinstance(x, Output) else x


@converter("NoOp")
def no_op(node: Node) -> Sequence[Output]:
    return []


@converter("Assert")
def assert_(node: Node, condition: Output) -> Output:
    message = node.attr("message") or gd.ops.Assert.message
    return gd.ops.Assert.create(gd.current_scope(), condition, message).y


@converter("CheckNumerics", "CheckNumericsV2")
def check_numerics(node: Node, x: Output) -> Output:
    return gd.check_numerics(x, node.attr("message", ""))


@converter("Fill")
def fill(node: Node, shape: Output, value: Output) -> Output:
    return gd.broadcast_to(value, node.sizes(shape))


@converter("Range")
def range_(node: Node, start: Output, stop: Output, step: Output) -> Output:
    if gd.isdtype(start.dtype, "integral"):
        (first,), (end,), (stride,) = map(node.known_sizes, (start, stop, step))
        if first is None or end is None or not isinstance(stride, int):
            return gd.arange(start, stop, step)
        return gd.arange(first, end, stride, dtype=start.dtype)
    length = size(node, gd.astype(gd.ceil((stop - start) / step), gd.int64))
    return start + gd.arange(length, dtype=start.dtype) * step


@converter("LinSpace")
def linspace(node: Node, start: Output, stop: Output, count: Output) -> Output:
    return gd.linspace(start, stop, size(node, count))


@converter("RandomUniform", "RandomStandardNormal", "RandomUniformInt")
def random(node: Node, shape: Output, *bounds: Output) -> Output:
    """The numbers follow the session's seed, and are not those of TensorFlow's generator."""
    node.attr("seed", 0), node.attr("seed2", 0)
    if bounds:
        low, high = (integer(node, each) for each in bounds)
        return gd.random.integers(node.sizes(shape), low, high, dtype=bounds[0].dtype)
    draw = gd.random.uniform if node.type == "RandomUniform" else gd.random.normal
    return draw(node.sizes(shape), dtype=node.attr("dtype"))
