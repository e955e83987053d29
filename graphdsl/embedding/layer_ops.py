"""The ops behind Layer. A lookup passes its batch to the update as a tensor, with no queue."""

import functools
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from graphdsl.embedding import setup
from graphdsl.embedding.bases import (
    ConfigAttr,
    EmbeddingOp,
    check_floats,
    check_rates,
    frozen_table,
)
from graphdsl.embedding.batches import Batch, Combiner, Source
from graphdsl.embedding.config import Table
from graphdsl.embedding.engine import ready, reserved
from graphdsl.embedding.frozen_lookups import looked_up
from graphdsl.host.context import RunContext
from graphdsl.host.op import unboxed
from graphdsl.ir.names import legalised
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.opdef.constraints import Fault, ValueFault, expect, handles, require
from graphdsl.ir.opdef.fields import SideInputs, result
from graphdsl.ir.scope import name_scope
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.dtypes import FLOAT, INTEGER, Array
from graphdsl.ir.types.shapes import TensorType
from graphdsl.passes.freezable import Freezable, Freezing
from graphdsl.random.keys import digest
from graphdsl.runtime.executor import executor_of


class StartEmbedding(EmbeddingOp, Freezable):
    """Sets the tables up and gives them random values, unless that has been done."""

    EFFECTS = "reads"

    config: ConfigAttr

    def infer(self) -> list[TensorType]:
        _ = self.configuration
        return []

    def kernel(self, run: RunContext, at: Operation) -> Sequence[Array]:
        config = self.configuration
        with run.holding(StartEmbedding):
            if (engine := reserved(run)) is None or engine.missing or engine.config != config:
                setup.configure(config, run)
            engine = ready(run)
            for index, table in enumerate(config.tables):
                if not engine.is_loaded(index):
                    random = np.random.default_rng(
                        [digest(f"{executor_of(run).variables.seed} embedding"), index]
                    )
                    with engine.holding(run):
                        engine.load(index, functools.partial(_drawn, table, random), run)
        return ()

    def frozen(self, freezing: Freezing) -> Sequence[Output]:
        self.kernel(freezing.run, self.op)  # so that the ops after it have tables to freeze
        return ()


def _drawn(table: Table, random: np.random.Generator, part: slice) -> list[Array]:
    shape = (len(range(table.vocabulary_size)[part]), table.dimension)
    first = random.standard_normal(shape, np.float32) / np.float32(table.dimension**0.5)
    return [first, *(np.broadcast_to(fill, shape) for fill in table.optimizer.SLOTS.values())]


class EmbeddingLookup(EmbeddingOp, Freezable):
    """The activations of some features, and their batch for `EmbeddingUpdate`.

    A feature's form is "ids" for a row for each id, "last" to combine its last axis, or "splits".
    """

    EFFECTS = "reads"

    ids: SideInputs
    row_splits: SideInputs
    weights: SideInputs
    config: ConfigAttr
    features: Sequence[int]
    forms: Sequence[Literal["ids", "last", "splits"]]
    combiners: Sequence[Combiner]
    batch: Output = result()
    activations: tuple[Output, ...] = result()

    def infer(self) -> list[TensorType]:
        config, types = self.configuration, [TensorType(dtypes.variant, ())]
        lists = (self.features, self.forms, self.ids, self.row_splits, self.weights, self.combiners)
        require(len(set(map(len, lists))) == 1, "its lists must have one length")
        for feature, form, ids, splits, weights, _ in zip(*lists, strict=True):
            require(0 <= feature < len(config.inputs), f"config has no feature {feature}")
            shape = expect(ids, INTEGER, min_rank=form != "ids").shape
            expect(weights, FLOAT)
            if form == "splits":
                require(
                    len(expect(splits, INTEGER).shape) == 1, f"{splits.op.name} must have 1 axis"
                )
                require(splits.shape[0] >= 1, "row splits start with 0")
            own = (
                shape if form == "ids" else shape[:-1] if form == "last" else [splits.shape[0] - 1]
            )
            table = config.tables[config.inputs[feature].table_id]
            types.append(TensorType(dtypes.float32, [*own, table.dimension]))
        return types

    def kernel(self, run: RunContext, at: Operation, *lists: Sequence[Array]) -> Sequence[Any]:
        engine, found = ready(run, self.configuration), []
        each = zip(self.sources(), self.forms, self.combiners, *lists, strict=True)
        for source, form, combiner, ids, splits, weights in each:
            if weights.ndim and weights.shape != ids.shape:
                raise ValueFault(
                    f"the ids are {list(ids.shape)}, but their weights {list(weights.shape)}"
                )
            if form == "splits":
                samples = source.from_splits(splits, ids)
            else:
                samples = np.repeat(np.arange(source.count), 1 if form == "ids" else ids.shape[-1])
            found.append(
                source.checked(ids, samples, np.broadcast_to(weights, ids.shape), combiner)
            )
        batch = Batch(found)
        return [batch.boxed(), *engine.activations(batch, run)]

    def frozen(self, freezing: Freezing, *lists: Sequence[Output]) -> Sequence[Output | None]:
        engine, activations = ready(freezing.run, self.configuration), []
        each = zip(self.features, self.forms, self.combiners, *lists, strict=True)
        for feature, form, combiner, ids, splits, weights in each:
            name, index, _ = engine.config.inputs[feature]
            table = frozen_table(freezing, engine, index)
            with name_scope(legalised(name)):  # so that an error names the feature
                activations.append(looked_up(table, form, combiner, ids, splits, weights))
        return [None, *activations]

    def sources(self) -> list[Source]:
        config = self.configuration
        named = (config.inputs[feature] for feature in self.features)
        return [
            Source(name, table, config.tables[table], tuple(map(int, y.shape[:-1])))
            for (name, table, _), y in zip(named, self.activations, strict=True)
        ]


class EmbeddingUpdate(EmbeddingOp):
    """Updates the rows of some batches, by gradients for their activations at `places`."""

    TAKES_DEVICE_ARRAYS = True

    batches: SideInputs
    gradients: SideInputs
    learning_rates: SideInputs
    config: ConfigAttr
    features: Sequence[int]
    places: Sequence[int]

    def infer(self) -> list[TensorType]:
        handles(dtypes.variant, *self.batches)
        check_floats(self.gradients)
        check_rates(self.learning_rates, self.configuration)
        known = range(len(self.configuration.inputs))
        counts = {len(each) for each in (self.gradients, self.features, self.places)}
        require(len(counts) == 1, "it needs a feature and a place for each gradient")
        require(all(feature in known for feature in self.features), "config has no such feature")
        return []

    def obstacle_to(self, purpose: str) -> Fault | None:
        reason = "it trains embedding tables, which a frozen graph cannot do"
        hint = "freeze outputs that do not wait for the step"
        return Fault(reason, hint=hint) if purpose == "freeze" else None

    def kernel(
        self,
        run: RunContext,
        at: Operation,
        boxes: Sequence[Array],
        gradients: Sequence[Any],
        rates: Sequence[Any],
    ) -> Sequence[Any]:
        lookups = [each for box in boxes for each in unboxed(box, Batch, "a batch").lookups]
        if not all(0 <= place < len(lookups) for place in self.places):
            raise ValueFault(f"the batches have only {len(lookups)} activations")
        batch = Batch([lookups[place] for place in self.places])
        ready(run, self.configuration).update(batch, gradients, rates, run)
        return ()
