"""The ops that hand a batch of ids to the tables."""

from collections.abc import Sequence
from typing import Any, get_args

import numpy as np

from graphdsl.embedding.bases import EmbeddingOp
from graphdsl.embedding.batches import Batch, Combiner, Lookup, Source
from graphdsl.embedding.config import Config, Mode
from graphdsl.embedding.engine import ready
from graphdsl.host.context import RunContext
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.opdef.constraints import ValueFault, expect, handles, require
from graphdsl.ir.opdef.fields import SideInput, SideInputs
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.dtypes import FLOAT, INTEGER, Array
from graphdsl.ir.types.shapes import TensorType
from graphdsl.queues.queue import named_device


class _Enqueue(EmbeddingOp, family=True):
    ROLE = "puts"

    mode_override: SideInput
    device_ordinal: int = -1

    def infer(self) -> list[TensorType]:
        handles(dtypes.string, self.mode_override)
        lists: list[Sequence[Output]] = [getattr(self, f.name) for f in self.schema.inputs[:-1]]
        require(
            len(set(map(len, lists))) == 1 and bool(lists[0]),
            "its lists must have one length, of 1 or more",
        )
        for tensors, family in zip(lists, (INTEGER, INTEGER, FLOAT), strict=False):
            for x in tensors:
                if 0 not in x.shape:  # an empty list has no dtype to speak of
                    expect(x, family)
        return []

    def lookups(self, config: Config, /, *lists: Any, **others: Any) -> list[Lookup]:
        raise NotImplementedError

    def kernel(self, run: RunContext, at: Operation, *given: Any) -> Sequence[Array]:
        engine, mode = ready(run), given[-1][()].decode(errors="replace")
        mode = {"unspecified": engine.config.mode, "train": "training"}.get(mode, mode)
        if mode not in get_args(Mode):
            raise ValueFault(f"the mode is 'unspecified' or one of {get_args(Mode)}, not {mode!r}")
        if (ordinal := named_device(self.device_ordinal, at)) != run.resources.settings.device:
            raise ValueFault(
                f"the device ordinal is {ordinal}, but a session has one program for all its "
                f"devices, so the whole batch goes to {run.resources.settings.device}"
            )
        batch: Any = Batch(self.lookups(engine.config, *given[:-1]), mode != "inference")
        queue = engine.backward if mode == "backward_pass_only" else engine.forward
        queue.put([batch], (), at, run)
        return ()


def _sources(config: Config) -> list[Source]:
    return [Source(name, i, config.tables[i], shape) for name, i, shape in config.inputs]


def _one_for_each(given: Sequence[object], count: int, what: str, kind: str) -> None:
    if len(given) != count:
        raise ValueFault(f"it needs {what} for each of the {count} {kind}s, not {len(given)}")


def _combiners(given: Sequence[Combiner], config: Config) -> Sequence[Combiner]:
    plain: Combiner = "sum"
    _one_for_each(given or config.tables, len(config.tables), "a combiner", "table")
    return given or [plain] * len(config.tables)


def _by_table(
    config: Config, lists: Sequence[tuple[Array, Array, Array]], combiners: Sequence[Combiner]
) -> list[Lookup]:
    """Splits ids given by table into lookups. A table's samples are its features', end to end."""
    _one_for_each(lists, len(config.tables), "a tensor in each list", "table")
    found: dict[int, Lookup] = {}
    sources = _sources(config)
    for index, (indices, ids, weights) in enumerate(lists):
        own = {i: source for i, source in enumerate(sources) if source.index == index}
        names = " or ".join(source.name for source in own.values())
        whole = Source(names, index, config.tables[index], (sum(s.count for s in own.values()),))
        samples = (
            whole.from_coordinates(indices.reshape(-1, 1)) if indices.size else whole.unlisted(ids)
        )
        each = whole.checked(ids, samples, weights if weights.size else None, combiners[index])
        start = 0
        for i, source in own.items():
            kept = (samples >= start) & (samples < start + source.count)
            found[i] = Lookup(
                index, source.shape, each.ids[kept], samples[kept] - start, each.scales[kept]
            )
            start += source.count
    return [found[i] for i in range(len(sources))]


# An op's lists come before the rest, so they are in a base that is listed last.
class _Integers(Op, family=True):
    batch: SideInputs


class _Samples(Op, family=True):
    sample_indices: SideInputs


class _SamplesOrSplits(Op, family=True):
    sample_indices_or_row_splits: SideInputs


class _Weighted(Op, family=True):
    embedding_indices: SideInputs
    aggregation_weights: SideInputs


class EnqueueTPUEmbeddingIntegerBatch(_Enqueue, _Integers):
    """Enqueues, for each table, one id for each row of its activations."""

    def lookups(self, config: Config, batch: Sequence[Array]) -> list[Lookup]:
        lists = [(np.empty(0), ids, np.empty(0)) for ids in batch]
        if any(not ids.size for ids in batch):
            raise ValueFault("there must be one id for each sample, but a tensor is empty")
        return _by_table(config, lists, _combiners((), config))


class EnqueueTPUEmbeddingSparseBatch(_Enqueue, _Weighted, _Samples):
    """Enqueues, for each table, ids with the row of its activations that each is combined into."""

    combiners: Sequence[Combiner] = ()

    def check(self) -> None:
        count = len(self.embedding_indices)
        require(len(self.combiners) in (0, count), f"it needs no combiners, or {count}")

    def lookups(self, config: Config, *lists: Sequence[Array]) -> list[Lookup]:
        return _by_table(config, list(zip(*lists, strict=True)), _combiners(self.combiners, config))


class EnqueueTPUEmbeddingArbitraryTensorBatch(_Enqueue, _Weighted, _SamplesOrSplits):
    """Enqueues each feature's ids, with sparse coordinates, with row splits, or one per sample."""

    combiners: Sequence[Combiner] = ()

    def check(self) -> None:
        for x in self.sample_indices_or_row_splits:
            require(
                len(x.shape) in (1, 2), f"{x.op.name} must have 1 or 2 axes, but it is {x.type}"
            )

    def lookups(self, config: Config, *lists: Sequence[Array]) -> list[Lookup]:
        _one_for_each(lists[0], len(config.inputs), "a tensor in each list", "feature")
        found, combiners = [], _combiners(self.combiners, config)
        for source, places, ids, weights in zip(_sources(config), *lists, strict=True):
            if not places.size:
                samples = source.unlisted(ids)
            elif places.ndim == 1:
                samples = source.from_splits(places, ids)
            else:
                samples = source.from_coordinates(places)
            given = weights if weights.size else None
            found.append(source.checked(ids, samples, given, combiners[source.index]))
        return found
