"""A session's tables in its checkpoints: each slot whole, in the order of its ids."""

from collections.abc import Mapping

from graphdsl.embedding.engine import Engine, ready, reserved, slot_type, stored_names
from graphdsl.embedding.tables import sliced
from graphdsl.host.context import RunContext
from graphdsl.host.kernels import runner
from graphdsl.host.resources import CheckpointFile, Resource, Restoring
from graphdsl.ir.locations import here
from graphdsl.ir.opdef.constraints import ValueFault
from graphdsl.ir.traversal import nested
from graphdsl.ir.types.dtypes import Array
from graphdsl.ir.types.shapes import TensorType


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
                    found |= zip(stored_names(table), slots, strict=False)
        return found

    def restoring(self, file: CheckpointFile, partial: bool, run: RunContext) -> Restoring:
        """A table is restored whole, and may be absent if never loaded."""
        if not (engine := _started(run)):
            return Restoring()
        wanted: dict[str, TensorType] = {}
        missing: list[str] = []
        for index, table in enumerate(engine.config.tables):
            names, is_loaded = stored_names(table), engine.is_loaded(index)
            if any(name in file.names for name in names) or (is_loaded and not partial):
                wanted |= dict.fromkeys(names, slot_type(table))
            elif is_loaded:
                missing += names

        def apply(arrays: Mapping[str, Array]) -> None:
            with engine.holding(run):
                for index, table in enumerate(engine.config.tables):
                    if arrays.keys() >= set(names := stored_names(table)):
                        engine.load(index, sliced([arrays[name] for name in names]), run)

        return Restoring(wanted, apply, missing=missing)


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
    return ready(run) if engine and not engine.missing else None
