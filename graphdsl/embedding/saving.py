"""A session's tables in its checkpoints: each slot whole, in the order of its ids."""

from collections.abc import Iterable, Mapping

from graphdsl.embedding.bases import EmbeddingOp
from graphdsl.embedding.direct import StartEmbedding
from graphdsl.embedding.engine import Engine, reserved
from graphdsl.embedding.tables import sliced
from graphdsl.ir import dtypes
from graphdsl.ir.dtypes import Array
from graphdsl.ir.evaluation import runner
from graphdsl.ir.graph import Graph
from graphdsl.ir.regions import nested
from graphdsl.ir.resources import HostRun
from graphdsl.ir.shapes import TensorType

PREFIX = "embedding:"  # no variable's name has a colon


class Tables:
    """Those of a Layer are started first, as variables are."""

    def __init__(self, graph: Graph, run: HostRun) -> None:
        self._ops = [
            op for op in nested(graph.operations) if isinstance(op.signature.op, EmbeddingOp)
        ]
        if start := next((op for op in self._ops if op.type == StartEmbedding.OP_NAME), None):
            runner(start, start.signature)([], run)
        engine, self._run = reserved(run), run
        self._engine = engine if engine and not engine.missing else None

    def would_lose(self, stored: Iterable[str]) -> bool:
        """Whether the graph uses tables and a file has some, but there is no place for them yet."""
        return bool(self._ops) and not self._engine and any(n.startswith(PREFIX) for n in stored)

    def _names(self, engine: Engine, index: int) -> list[str]:
        table = engine.config.tables[index]
        return [f"{PREFIX}{table.name}/{slot}" for slot in table.slots]

    def types(self) -> list[dict[str, TensorType]]:
        """For each table, its slots."""
        engine = self._engine
        return [
            dict.fromkeys(
                self._names(engine, i), TensorType(dtypes.float32, [t.vocabulary_size, t.dimension])
            )
            for i, t in enumerate(engine.config.tables if engine else ())
            if engine
        ]

    def values(self) -> dict[str, Array]:
        found: dict[str, Array] = {}
        for index, types in enumerate(self.types()):
            if self._engine and self._engine.is_loaded(index):
                held = self._engine.tables[index]
                size = held.table.vocabulary_size
                found |= zip(types, held.retrieve(range(size), size, self._run), strict=True)
        return found

    def load(self, arrays: Mapping[str, Array]) -> None:
        for index, types in enumerate(self.types()):
            if self._engine and types.keys() <= arrays.keys():
                held, slots = self._engine.tables[index], [arrays[name] for name in types]
                size = held.table.vocabulary_size
                held.load(range(size), size, sliced(slots), self._run)
                self._engine.loaded[index][1] = {0}
