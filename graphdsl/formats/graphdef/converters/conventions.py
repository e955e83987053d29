"""What TensorFlow's ops of several subjects have in common."""

from collections.abc import Callable

from graphdsl import _namespace as gd
from graphdsl.formats.importer.common import is_float, limits, ranked
from graphdsl.formats.importer.node import Node
from graphdsl.formats.importer.table import converter
from graphdsl.ir.nodes import Operand, Output


def plain(op_types: str, function: Callable[..., Output]) -> None:
    """Registers ops that have no attributes."""
    converter(*op_types.split())(lambda node, *inputs: function(*inputs))


def as_contender(x: Output, smallest: bool = False) -> Output:
    """TensorFlow's searches start from the worst finite number, which a NaN never beats."""
    if not is_float(x):
        return x
    low, high = limits(x)
    return gd.where(x < high, x, high) if smallest else gd.where(x > low, x, low)


def quotient(top: Operand, bottom: Operand) -> Output:
    """A quotient in float32, in which TensorFlow works out its scales."""
    return gd.divide(*(gd.astype(gd.asarray(each), gd.float32) for each in (top, bottom)))


def has_channels_first(node: Node) -> bool:
    layouts = ("NHWC", "NDHWC", "NCHW", "NCDHW")
    return bool(node.choice("data_format", *layouts).startswith("NC"))


def with_channels_last(
    node: Node, x: Output, rank: int, build: Callable[[Output], Output]
) -> Output:
    x = ranked(x, rank)
    return (
        gd.moveaxis(build(gd.moveaxis(x, 1, -1)), -1, 1) if has_channels_first(node) else build(x)
    )
