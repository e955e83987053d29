"""The tables' own programs, for `compile_for`."""

import math
from collections.abc import Iterator, Mapping, Sequence

from graphdsl.embedding.bases import EmbeddingOp
from graphdsl.embedding.direct import EmbeddingLookup, EmbeddingUpdate, StartEmbedding
from graphdsl.embedding.layout import Layout
from graphdsl.embedding.programs import Piece, TableGraph
from graphdsl.embedding.stepping import RecvTPUEmbeddingActivations, SendTPUEmbeddingGradients
from graphdsl.embedding.tables import bucket, ids_at_once
from graphdsl.ir.mesh import Mesh
from graphdsl.ir.nodes import Operation, Output

_LOOKUPS = (RecvTPUEmbeddingActivations, EmbeddingLookup)
_UPDATES = (SendTPUEmbeddingGradients, EmbeddingUpdate)


def is_table_op(operation: Operation) -> bool:
    return isinstance(operation.signature.op, (*_LOOKUPS, *_UPDATES, StartEmbedding))


def _layout(operation: Operation, mesh: Mesh | None) -> Layout:
    op = operation.signature.op
    assert isinstance(op, EmbeddingOp)
    return Layout.of(op.configuration, 1, mesh.size if mesh else 1)


def resident_bytes(operation: Operation, mesh: Mesh | None) -> int:
    return _layout(operation, mesh).device_bytes(mesh.size if mesh else 1)


def pieces(
    operation: Operation, mesh: Mesh | None, sizes: Mapping[str, int]
) -> Iterator[tuple[Piece, dict[str, int]]]:
    """Each with its sizes. A feature has `sizes["ids"]` ids, or else one for each sample."""
    op, layout = operation.signature.op, _layout(operation, mesh)
    config, wrapped = layout.config, op.wrap(operation)
    tensors: Sequence[Output] = ()
    for field in ("outputs", "activations", "inputs", "gradients"):
        tensors = getattr(wrapped, field, tensors)
    shapes: dict[int, list[tuple[int, ...]]] = {}
    for feature, x in zip(getattr(op, "features", range(len(tensors))), tensors, strict=True):
        shape = tuple(n or 0 for n in x.shape.evaluate(sizes)[:-1])
        shapes.setdefault(config.inputs[feature][1], []).append(shape)
    for index, own in shapes.items():
        graph = TableGraph(config.tables[index], layout.rows(config.tables[index]), mesh)
        counts = [sizes.get("ids", math.prod(shape)) for shape in own]
        if isinstance(op, _UPDATES):
            axes = {
                f"axis{i}_{n}": size for n, shape in enumerate(own) for i, size in enumerate(shape)
            }
            yield (
                graph.update(list(map(len, own))),
                axes | {"ids": min(bucket(sum(counts)), ids_at_once(graph.table))},
            )
        for shape, count in zip(own, counts, strict=True) if isinstance(op, _LOOKUPS) else ():
            axes = {f"axis{i}": size for i, size in enumerate(shape)}
            yield graph.lookup(len(shape)), axes | {"ids": bucket(count)}
