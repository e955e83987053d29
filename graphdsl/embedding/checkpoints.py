"""A session's tables in its checkpoints: each slot whole, in the order of its ids."""

from collections.abc import Collection, Mapping

from graphdsl.embedding.bases import EmbeddingOp
from graphdsl.embedding.config import Table
from graphdsl.embedding.engine import Engine, reserved
from graphdsl.embedding.layer_ops import StartEmbedding
from graphdsl.embedding.tables import sliced
from graphdsl.errors import FailedPreconditionError
from graphdsl.host.resources import HostRun
from graphdsl.ir.graph import Graph
from graphdsl.ir.locations import here
from graphdsl.ir.opdef.constraints import ValueFault
from graphdsl.ir.reference import runner
from graphdsl.ir.traversal import nested
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.dtypes import Array
from graphdsl.ir.types.shapes import TensorType

_PREFIX = "embedding:"  # no variable's name has a colon


def _names(table: Table) -> list[str]:
    return [f"{_PREFIX}{table.name}/{slot}" for slot in table.slots]


def started(graph: Graph, run: HostRun, stored: Collection[str] = ()) -> Engine | None:
    """The tables, if there are any. A Layer's are started now. `stored` must not go unread."""
    ops = [op for op in nested(graph.operations) if op.is_a(EmbeddingOp)]
    for op in ops:
        engine, start = reserved(run), op.signature.op
        if isinstance(start, StartEmbedding) and (
            not engine or engine.config == start.configuration
        ):
            runner(op, op.signature)([], run)
            break
    if (engine := reserved(run)) and not engine.missing:
        return engine
    if ops and any(name.startswith(_PREFIX) for name in stored):
        reason = "the checkpoint holds embedding tables, so ConfigureTPUEmbedding must run first"
        raise FailedPreconditionError(here(reason))
    return None


def wanted(engine: Engine, stored: set[str], partial: bool) -> dict[str, TensorType]:
    """A table is restored whole. One that has never been loaded may be absent."""
    return {
        name: TensorType(dtypes.float32, [table.vocabulary_size, table.dimension])
        for index, table in enumerate(engine.config.tables)
        if stored.intersection(_names(table)) or (engine.is_loaded(index) and not partial)
        for name in _names(table)
    }


def values(engine: Engine, run: HostRun) -> dict[str, Array]:
    found: dict[str, Array] = {}
    with engine.holding(run):
        for index, table in enumerate(engine.config.tables):
            try:
                slots = engine.retrieve(index, run) if engine.loaded[index] else []
            except ValueFault as fault:  # it has been loaded in part
                raise fault.kind(here(str(fault))) from None
            found |= zip(_names(table), slots, strict=False)
    return found


def load(engine: Engine, arrays: Mapping[str, Array], run: HostRun) -> None:
    with engine.holding(run):
        for index, table in enumerate(engine.config.tables):
            if (names := _names(table))[0] in arrays:
                engine.load(index, sliced([arrays[name] for name in names]), run)
