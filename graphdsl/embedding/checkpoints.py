"""A session's tables in its checkpoints: each slot whole, in the order of its ids."""

from collections.abc import Mapping

from graphdsl.embedding.config import Table
from graphdsl.embedding.engine import Engine, reserved
from graphdsl.embedding.tables import sliced
from graphdsl.errors import FailedPreconditionError
from graphdsl.host.context import RunContext
from graphdsl.host.kernels import runner
from graphdsl.host.resources import Resource
from graphdsl.ir.locations import here
from graphdsl.ir.opdef.constraints import ValueFault
from graphdsl.ir.traversal import nested
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.dtypes import Array
from graphdsl.ir.types.shapes import TensorType

_PREFIX = "embedding:"  # no variable's name has a colon


def _names(table: Table) -> list[str]:
    return [f"{_PREFIX}{table.name}/{slot}" for slot in table.slots]


class StoredTables(Resource):
    """The resource that includes the tables in `Session.save` and `Session.restore`."""

    def save(self, run: RunContext) -> dict[str, Array]:
        found: dict[str, Array] = {}
        if engine := _started(run):
            with engine.holding(run):
                for index, table in enumerate(engine.config.tables):
                    try:
                        slots = engine.retrieve(index, run) if engine.loaded[index] else []
                    except ValueFault as fault:  # only some shards have been loaded
                        raise fault.kind(here(str(fault))) from None
                    found |= zip(_names(table), slots, strict=False)
        return found

    def expected(self, stored: set[str], partial: bool, run: RunContext) -> dict[str, TensorType]:
        """The tensors to restore. A table is restored whole, and may be absent if never loaded."""
        if engine := _started(run):
            return {
                name: TensorType(dtypes.float32, [table.vocabulary_size, table.dimension])
                for index, table in enumerate(engine.config.tables)
                if stored.intersection(_names(table)) or (engine.is_loaded(index) and not partial)
                for name in _names(table)
            }
        if not partial and any(name.startswith(_PREFIX) for name in stored):
            reason = (
                "the checkpoint holds embedding tables, so ConfigureTPUEmbedding must run first"
            )
            raise FailedPreconditionError(here(reason))
        return {}

    def restore(self, arrays: Mapping[str, Array], run: RunContext) -> None:
        if (engine := reserved(run)) and not engine.missing:
            with engine.holding(run):
                for index, table in enumerate(engine.config.tables):
                    if (names := _names(table))[0] in arrays:
                        engine.load(index, sliced([arrays[name] for name in names]), run)


def _started(run: RunContext) -> Engine | None:
    """The engine, if the tables have been set up. A Layer's tables are set up now."""
    from graphdsl.embedding.layer_ops import StartEmbedding  # whose base names this module

    engine = reserved(run)
    for op in nested(run.resources.graph.operations):
        if op.is_a(StartEmbedding) and (
            not engine or engine.config == StartEmbedding.wrap(op).configuration
        ):
            runner(op, op.signature)([], run)
            break
    engine = reserved(run)
    return engine if engine and not engine.missing else None
