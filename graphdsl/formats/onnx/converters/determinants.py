"""Det, by Gaussian elimination with the largest pivot in each column."""

from graphdsl import _namespace as gd
from graphdsl.formats.importer import common
from graphdsl.formats.importer.node import Node
from graphdsl.formats.onnx.converters.conventions import axis_in, converter, rank_of
from graphdsl.ir.nodes import Output


@converter("Det")
def determinant(node: Node, x: Output) -> Output:
    axis_in(node, -2, rank_of(node, x))
    x = common.shaped(x, [*x.shape[:-1], x.shape[-2]])
    return common.in_32_bits(_eliminated, x)


def _eliminated(x: Output) -> Output:
    if x.shape[-1] == 0:
        return gd.ones(x.shape[:-2], dtype=x.dtype)
    places = gd.arange(x.shape[-1])

    def clear_column(rows: Output, k: Output) -> tuple[Output, Output]:
        strengths = gd.where(places < k, -1, abs(gd.take(rows, k, axis=-1)))
        best = gd.argmax(strengths, axis=-1, keepdims=True)
        order = gd.where(places == k, best, gd.where(places == best, k, places))
        rows = gd.take_along_axis(rows, order[..., None], axis=-2)
        column = gd.take(rows, k, axis=-1)
        pivot = gd.take(column, k[None], axis=-1)
        factors = gd.where(places > k, column / gd.where(pivot == 0, 1, pivot), 0)
        rows = rows - factors[..., None] * gd.take(rows, k[None], axis=-2)
        return rows, gd.where(best == k, pivot, -pivot)[..., 0]  # a swap turns the sign

    return gd.prod(gd.scan(clear_column, x, places)[1], axis=0)
