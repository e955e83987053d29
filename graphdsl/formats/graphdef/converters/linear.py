"""Matrix products and diagonals."""

import math
from collections.abc import Iterator, Sequence

from graphdsl import _namespace as gd
from graphdsl.formats.graphdef.converters.conventions import plain
from graphdsl.formats.importer.common import alike, checked, integers, ranked, shaped
from graphdsl.formats.importer.node import Node
from graphdsl.formats.importer.table import converter
from graphdsl.ir.nodes import Output
from graphdsl.ir.types.sizes.dims import Size


def _cross(a: Output, b: Output) -> Output:
    def turned(x: Output, shift: int) -> Output:
        return gd.roll(gd.ensure_shape(x, [*x.shape[:-1], 3]), shift, axis=-1)

    b = alike(b, a)
    return turned(a, -1) * turned(b, 1) - turned(a, 1) * turned(b, -1)


plain("Cross", _cross)


@converter("MatMul")
def matmul(node: Node, a: Output, b: Output) -> Output:
    a, b = ranked(a, 2), ranked(b, 2)
    turn_a, turn_b = node.attr("transpose_a", False), node.attr("transpose_b", False)
    return gd.matmul(a.mT if turn_a else a, b.mT if turn_b else b)


@converter("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")
def batch_matmul(node: Node, a: Output, b: Output) -> Output:
    a, b = (gd.astype(x, node.attr("Tout", a.dtype)) for x in (a, b))
    if node.type == "BatchMatMul" and a.rank is not None:  # only the later versions broadcast
        b = shaped(b, [*a.shape[:-2], None, None])
    turn_a, turn_b = node.attr("adj_x", False), node.attr("adj_y", False)
    return gd.matmul(a.mT if turn_a else a, b.mT if turn_b else b)


def _with_equal_labels(terms: Sequence[str], operands: Sequence[Output]) -> Iterator[Output]:
    """TensorFlow broadcasts only the axes under `...`, so each label has one size."""
    sizes: dict[str, Size] = {}
    for term, x in zip(terms, operands, strict=True):
        labels = term.replace("...", "." * (len(x.shape) - len(term) + 3))
        pairs = zip(labels, x.shape, strict=True)
        yield shaped(x, [n if label == "." else sizes.setdefault(label, n) for label, n in pairs])


@converter("Einsum")
def einsum(node: Node, *operands: Output) -> Output:
    equation = node.attr("equation")
    result = equation.partition("->")[2].replace(".", "")
    if len(set(result)) < len(result):
        node.refuse(f"a label that repeats in the result is not supported: {equation!r}")
    terms = equation.partition("->")[0].replace(" ", "").split(",")
    if all(x.rank is not None for x in operands):
        operands = tuple(_with_equal_labels(terms, operands))
    return gd.einsum(equation, *operands)


def _offset(node: Node, k: Output | None) -> int:
    """Which diagonal is meant. The alignment matters only for several."""
    node.attr("align", None)
    offsets = {0} if k is None else set(integers(node, k))
    if len(offsets) != 1:
        node.refuse("a band of several diagonals is not supported")
    return offsets.pop()


def _with_diagonal(rest: Output, diagonal: Output, rows: Size, columns: Size, k: int) -> Output:
    length = gd.min_size(rows + min(k, 0), columns - max(k, 0))
    diagonal = gd.ensure_shape(diagonal, [*diagonal.shape[:-1], length])
    before = max(k, 0)
    widths = [*[(0, 0)] * (len(diagonal.shape) - 1), (before, columns - length - before)]
    on_it = gd.eye(rows, columns, k=k, dtype=gd.bool)
    return gd.where(on_it, gd.pad(diagonal, widths)[..., None, :], rest)


@converter("MatrixDiag", "MatrixDiagV2", "MatrixDiagV3")
def matrix_diag(node: Node, diagonal: Output, *options: Output) -> Output:
    k = _offset(node, options[0] if options else None)
    least = diagonal.shape[-1] - min(k, 0), diagonal.shape[-1] + max(k, 0)
    given = [integers(node, each)[0] for each in options[1:3]] or [-1, -1]
    rows, columns = (n if wanted < 0 else wanted for n, wanted in zip(least, given, strict=True))
    if max(given) < 0:
        rows = columns = diagonal.shape[-1] + abs(k)
    rest = options[3] if options else gd.zeros((), dtype=diagonal.dtype)
    return _with_diagonal(rest, diagonal, rows, columns, k)


@converter("MatrixSetDiag", "MatrixSetDiagV2", "MatrixSetDiagV3")
def matrix_set_diag(node: Node, x: Output, diagonal: Output, k: Output | None = None) -> Output:
    return _with_diagonal(x, diagonal, x.shape[-2], x.shape[-1], _offset(node, k))


@converter("MatrixDiagPart", "MatrixDiagPartV2", "MatrixDiagPartV3")
def matrix_diag_part(node: Node, x: Output, *options: Output) -> Output:
    k = _offset(node, options[0] if options else None)
    if k:
        x = checked(x, abs(k) < x.shape[-1 if k > 0 else -2], f"the matrix has no diagonal {k}")
    steps = gd.arange(gd.min_size(x.shape[-2] + min(k, 0), x.shape[-1] - max(k, 0)))
    return x[..., steps - min(k, 0), steps + max(k, 0)]


@converter("Diag")
def diag(node: Node, x: Output) -> Output:
    length = math.prod(x.shape)
    square = gd.where(gd.eye(length, dtype=gd.bool), gd.reshape(x, [length]), 0)
    return gd.reshape(square, [*x.shape, *x.shape])


@converter("DiagPart")
def diag_part(node: Node, x: Output) -> Output:
    half = x.shape[: len(x.shape) // 2]
    length = math.prod(half)
    square = gd.reshape(gd.ensure_shape(x, [*half, *half]), [length, length])
    return gd.reshape(matrix_diag_part(node, square), half)


@converter("MatrixBandPart")
def matrix_band_part(node: Node, x: Output, below: Output, above: Output) -> Output:
    fits = (below <= x.shape[-2]) & (above <= x.shape[-1])
    x = checked(x, fits, "the band is wider than the matrix")
    offsets = gd.arange(x.shape[-1]) - gd.arange(x.shape[-2])[:, None]
    kept = ((below < 0) | (-offsets <= below)) & ((above < 0) | (offsets <= above))
    return gd.where(kept, x, gd.zeros((), dtype=x.dtype))
