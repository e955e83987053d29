"""Placeholders, constants, random numbers, checks, and the ops that hand a tensor on."""

from collections.abc import Sequence

from graphdsl import _namespace as gd
from graphdsl.array.assertions import Assert
from graphdsl.formats.graphdef.converters.conventions import plain
from graphdsl.formats.graphdef.lists import TensorList
from graphdsl.formats.importer.common import blanks, checked, integer, size, widened
from graphdsl.formats.importer.node import Node
from graphdsl.formats.importer.table import converter
from graphdsl.ir.nodes import Output
from graphdsl.ir.opdef.builtin import Const

plain("ZerosLike", lambda x: blanks(x.shape, x) if x.dtype == gd.string else gd.zeros_like(x))
plain("OnesLike", gd.ones_like)


@converter("Placeholder", "PlaceholderV2")
def placeholder(node: Node) -> Output:
    return gd.placeholder(node.attr("dtype"), node.attr("shape", None))


@converter("PlaceholderWithDefault")
def placeholder_with_default(node: Node, default: Output) -> Output:
    """The result has the type of its default. To feed another shape, list it in `inputs`."""
    node.attr("shape", None)
    return default


@converter("Const", "HostConst")
def const(node: Node) -> Output:
    return Const.create(gd.current_scope(), node.attr("value")).output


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
    message = node.attr("message") or Assert.message
    return Assert.create(gd.current_scope(), condition, message).y


@converter("CheckNumerics", "CheckNumericsV2")
def check_numerics(node: Node, x: Output) -> Output:
    return gd.check_numerics(x, node.attr("message", ""))


@converter("Fill")
def fill(node: Node, shape: Output, value: Output) -> Output:
    return gd.broadcast_to(value, node.sizes(shape))


@converter("Range")
def range_(node: Node, start: Output, stop: Output, step: Output) -> Output:
    is_valid = ((step > 0) & (start <= stop)) | ((step < 0) & (start >= stop))
    reason = "the step of a range must lead from its start to its limit"
    if gd.isdtype(start.dtype, "integral"):
        (first,), (end,), (stride,) = map(node.known_sizes, (start, stop, step))
        if first is None or end is None or not isinstance(stride, int):
            return gd.arange(start, stop, checked(step, is_valid, reason))
        return checked(gd.arange(first, end, stride, dtype=start.dtype), is_valid, reason)
    steps = gd.ceil((stop - start) / step)  # rounded as in TensorFlow, since it decides the shape
    is_valid &= gd.isfinite(steps)
    length = size(node, gd.astype(gd.where(is_valid, steps, 0), gd.int64))
    origin = widened(start)
    values = origin + gd.arange(length, dtype=origin.dtype) * widened(step)
    return checked(gd.astype(values, start.dtype), is_valid, reason)


@converter("LinSpace")
def linspace(node: Node, start: Output, stop: Output, count: Output) -> Output:
    length = size(node, count)
    return checked(gd.linspace(start, stop, length), length > 0, "num must be positive")


@converter("RandomUniform", "RandomStandardNormal", "RandomUniformInt")
def random(node: Node, shape: Output, *bounds: Output) -> Output:
    """The numbers follow the session's seed, and are not those of TensorFlow's generator."""
    node.attr("seed", 0), node.attr("seed2", 0)
    if bounds:
        low, high = (integer(node, each) for each in bounds)
        return gd.random.integers(node.sizes(shape), low, high, dtype=bounds[0].dtype)
    draw = gd.random.uniform if node.type == "RandomUniform" else gd.random.normal
    return draw(node.sizes(shape), dtype=node.attr("dtype"))
