"""The tables' own programs, for `compile_for`."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

from graphdsl.embedding.bases import EmbeddingOp
from graphdsl.embedding.layer_ops import EmbeddingLookup, EmbeddingUpdate, StartEmbedding
from graphdsl.embedding.layout import Layout
from graphdsl.embedding.programs import Piece, TableGraph, axis_names
from graphdsl.embedding.step_ops import RecvTPUEmbeddingActivations, SendTPUEmbeddingGradients
from graphdsl.embedding.tables import bucket, ids_at_once
from graphdsl.ir.mesh import Mesh
from graphdsl.ir.nodes import Operation, Output

_LOOKUPS = (RecvTPUEmbeddingActivations, EmbeddingLookup)
_UPDATES = (SendTPUEmbeddingGradients, EmbeddingUpdate)


def is_table_op(operation: Operation) -> bool:
    return operation.is_a(*_LOOKUPS, *_UPDATES, StartEmbedding)


def _layout(operation: Operation, mesh: Mesh | None) -> Layout:
    op = operation.signature.op
    assert isinstance(op, EmbeddingOp)
    return Layout.of(op.configuration, 1, mesh.size if mesh else 1)


def resident_bytes(operation: Operation, mesh: Mesh | None) -> int:
    return _layout(operation, mesh).device_bytes(mesh.size if mesh else 1)


def _by_feature(operation: Operation) -> Iterable[tuple[int, Output]]:
    """The activations that an op gives, or the gradients that it takes."""
    match operation.signature.op.wrap(operation):
        case RecvTPUEmbeddingActivations(outputs=xs) | SendTPUEmbeddingGradients(inputs=xs):
            return enumerate(xs)
        case EmbeddingLookup(activations=xs) | EmbeddingUpdate(gradients=xs):
            return zip(operation.attrs["features"], xs, strict=True)
    return ()


def _sizes(shapes: Sequence[tuple[int, ...]], ids: int) -> dict[str, int]:
    names = (name for n, shape in enumerate(shapes) for name in axis_names(len(shape), n))
    return dict(zip(names, itertools.chain(*shapes), strict=True), ids=ids)


def pieces(
    operation: Operation, mesh: Mesh | None, sizes: Mapping[str, int]
) -> Iterator[tuple[Piece, dict[str, int]]]:
    """Yields each table program that `operation` runs, with the sizes to compile it at.

    A feature has `sizes["ids"]` ids, or else one for each sample.
    """
    layout = _layout(operation, mesh)
    by_table: dict[int, list[tuple[int, ...]]] = {}
    for feature, x in _by_feature(operation):
        shape = tuple(n or 0 for n in x.shape.evaluate(sizes)[:-1])
        by_table.setdefault(layout.config.inputs[feature].table_id, []).append(shape)
    for index, shapes in by_table.items():
        table = layout.config.tables[index]
        graph = TableGraph(table, layout.rows(table), mesh)
        counts = [sizes.get("ids", math.prod(shape)) for shape in shapes]
        if operation.is_a(*_UPDATES):
            ids = min(bucket(sum(counts)), ids_at_once(table))
            yield graph.update(list(map(len, shapes))), _sizes(shapes, ids)
        else:
            for shape, count in zip(shapes, counts, strict=True):
                yield graph.lookup(len(shape)), _sizes([shape], bucket(count))
