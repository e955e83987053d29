"""What ONNX's ops of several subjects have in common."""

import functools
from collections.abc import Callable

from graphdsl import _namespace as gd
from graphdsl.formats.importer import common, table
from graphdsl.formats.importer.node import GIVE_SHAPES, Node
from graphdsl.formats.onnx import tensors
from graphdsl.ir.nodes import Output
from graphdsl.ir.types.dtypes import DType

converter = functools.partial(table.converter, format="onnx")


def plain(op_types: str, function: Callable[..., Output]) -> None:
    """Registers ops that have no attributes."""
    converter(*op_types.split())(lambda node, *inputs: function(*inputs))


def scalar(x: Output) -> Output:
    """Exporters often write a scalar as a vector of one element."""
    return x if x.rank == 0 else gd.reshape(x, [])


def dtype_named(node: Node, number: int) -> DType:
    """The dtype that a number in an attribute stands for."""
    try:
        return tensors.dtype_of(number)
    except ValueError as error:
        node.refuse(str(error))


def rank_of(node: Node, x: Output) -> int:
    if x.rank is None:
        node.refuse(f"the rank of its input {x.name} is not known", GIVE_SHAPES)
    return x.rank


def axis_in(node: Node, axis: int, rank: int) -> int:
    """An axis, counted from the front."""
    if not -rank <= axis < rank:
        node.refuse(f"it has no axis {axis} at rank {rank}")
    return axis % rank


def listed(node: Node, name: str, x: Output | None) -> list[int] | None:
    """Integers that are an attribute in older opsets, and the constant input `x` in newer ones."""
    found: list[int] | None = node.attr(name, None)
    return found if x is None else common.integers(node, x)
