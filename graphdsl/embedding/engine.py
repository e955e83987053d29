"""A session's embedding tables, and how far their set-up has come."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from graphdsl.embedding.batches import Batch
from graphdsl.embedding.config import Config, Table
from graphdsl.embedding.layout import Layout, shard_ids
from graphdsl.embedding.machine import Machine
from graphdsl.embedding.optimizers import Dynamic
from graphdsl.embedding.tables import HeldTable, sliced
from graphdsl.errors import FailedPreconditionError
from graphdsl.host.context import RunContext
from graphdsl.host.resources import Resources
from graphdsl.ir.opdef.constraints import ValueFault
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.dtypes import Array
from graphdsl.ir.types.shapes import TensorType
from graphdsl.queues.queue import Queue
from graphdsl.runtime.executor import executor_of

RESERVE, HOST, CONNECT, FINALIZE = (
    "ConfigureTPUEmbeddingMemory",
    "ConfigureTPUEmbeddingHost",
    "ConnectTPUEmbeddingHosts",
    "FinalizeTPUEmbedding",
)
RECEIVE = "RecvTPUEmbeddingActivations, of a batch enqueued for training,"


def out_of_order(missing: str) -> ValueFault:
    return ValueFault(f"{missing} must run first", FailedPreconditionError)


class Engine:
    """A session's embedding state: the tables, the set-up steps done, and the queued batches."""

    def __init__(self, layout: Layout, resources: Resources) -> None:
        self.layout, self.config = layout, layout.config
        self.tables = [HeldTable(table, layout, resources[Machine]) for table in self.config.tables]
        self.done = {RESERVE}
        self.loaded: list[dict[int, set[int]]] = [{} for _ in self.tables]
        """For each table, a map from a number of shards to the shards that have been loaded."""
        self.forward, self.backward = (
            Queue("the queue of embedding batches", resources.settings.queue_capacity)
            for _ in range(2)
        )
        self.received: Batch | None = None

    @property
    def missing(self) -> str | None:
        """The name of the next set-up op that must run, or None if the set-up is complete."""
        return next((step for step in (HOST, CONNECT, FINALIZE) if step not in self.done), None)

    def is_loaded(self, index: int) -> bool:
        return any(len(found) == shards for shards, found in self.loaded[index].items())

    def table(self, index: int) -> HeldTable:
        if not self.is_loaded(index):
            table = self.config.tables[index]
            load = f"LoadTPUEmbedding{table.optimizer.OP_NAME}Parameters"
            raise out_of_order(f"{load}, for every shard of the table {table.name!r},")
        return self.tables[index]

    def holding(self, run: RunContext) -> AbstractContextManager[None]:
        """Keeps other runs from changing the tables. `load` and `retrieve` are called inside it."""
        return run.holding("embedding tables")

    def _shard(self, index: int, shards: int, shard: int) -> tuple[range, int]:
        """The ids of one shard of a table, and the number of ids in the largest shard."""
        size = self.config.tables[index].vocabulary_size
        return shard_ids(size, self.config.sharding_strategy, shards, shard), -(-size // shards)

    def load(
        self,
        index: int,
        values: Callable[[slice], Sequence[Array]],
        run: RunContext,
        shards: int = 1,
        shard: int = 0,
    ) -> None:
        self.tables[index].load(*self._shard(index, shards, shard), values, run.without_timeout())
        everyones = run.resources[Machine].exchange(b"%d" % shard)
        self.loaded[index].setdefault(shards, set()).update(map(int, everyones))

    def retrieve(self, index: int, run: RunContext, shards: int = 1, shard: int = 0) -> list[Array]:
        return self.table(index).retrieve(*self._shard(index, shards, shard), run)

    def activations(self, batch: Batch, run: RunContext) -> list[Any]:
        return [self.table(each.table).lookup(each, run) for each in batch.lookups]

    def update(
        self, batch: Batch, gradients: Sequence[Any], rates: Sequence[Any], run: RunContext
    ) -> None:
        """Applies the optimisers to a batch's rows. Once begun, no timeout or Ctrl-C stops it."""
        by_table: dict[HeldTable, list[Any]] = {}
        for each, gradient in zip(batch.lookups, gradients, strict=True):
            wanted = (*each.shape, self.config.tables[each.table].dimension)
            if gradient.shape != wanted:
                raise ValueFault(f"a gradient is {list(gradient.shape)}, not {list(wanted)}")
            by_table.setdefault(self.table(each.table), []).append((each, gradient))
        for held in by_table:
            held.table.optimizer.check_rates(rates)
        run.check(self)
        if run.is_dry:
            return
        with self.holding(run):
            if not batch.is_for_training:  # another thread has sent its gradients
                raise out_of_order(RECEIVE)
            batch.is_for_training = False
            if run.ledger:
                run.ledger.seal()
            for held, pairs in by_table.items():
                rate = held.table.optimizer.learning_rate
                given = rates[rate.tag] if isinstance(rate, Dynamic) else np.array(rate, np.float32)
                held.update(pairs, given, run.without_timeout())


def stored_names(table: Table) -> list[str]:
    """The names of a table's slots in a checkpoint. No variable's name has a colon."""
    return [f"embedding:{table.name}/{slot}" for slot in table.slots]


def slot_type(table: Table) -> TensorType:
    return TensorType(dtypes.float32, [table.vocabulary_size, table.dimension])


def _load_late_tables(engine: Engine, run: RunContext) -> None:
    """Loads the tables that a checkpoint held, which was restored before they were set up."""
    late = executor_of(run).variables.late
    for index, table in enumerate(engine.config.tables):
        if not engine.loaded[index] and (names := stored_names(table))[0] in late.names:
            with engine.holding(run):
                if engine.loaded[index]:  # another run has been quicker
                    continue
                if absent := [name for name in names if name not in late.names]:
                    raise late.refusal(names[0], f"the file holds no tensor called {absent[0]!r}")
                engine.load(index, sliced([late.read(n, slot_type(table)) for n in names]), run)
                for name in names:
                    late.drop(name)


def reserved(run: RunContext) -> Engine | None:
    """The session's engine, or None if no memory has been reserved for tables."""
    found: Engine | None = run.resources.kept.get(Engine)
    return found


def ready(run: RunContext, config: Config | None = None) -> Engine:
    """The session's engine. Raises ValueFault unless it is set up, and for `config` if given."""
    if (engine := reserved(run)) is None:
        raise out_of_order(f"{RESERVE} and the steps after it, or ConfigureTPUEmbedding,")
    if engine.missing:
        raise out_of_order(engine.missing)
    if config is not None and config is not engine.config and config != engine.config:
        raise ValueFault("its config is not the one that the session's tables were set up with")
    _load_late_tables(engine, run)
    return engine
