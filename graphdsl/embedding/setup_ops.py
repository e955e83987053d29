"""The ops that set the tables up."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from graphdsl.embedding import setup
from graphdsl.embedding.bases import ConfigAttr, EmbeddingOp
from graphdsl.embedding.engine import reserved
from graphdsl.host.context import RunContext
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.opdef.constraints import handles, require
from graphdsl.ir.opdef.fields import SideInput, SideInputs, default, result
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.dtypes import Array
from graphdsl.ir.types.shapes import TensorType


class _Step(EmbeddingOp, family=True):
    """The base of the set-up ops, which take and return scalar strings."""

    def infer(self) -> list[TensorType]:
        handles(dtypes.string, *self.op.inputs)
        require(bool(self.op.inputs) or not self.schema.inputs, "it needs a string from each host")
        if "config" in self.op.attrs:
            _ = self.configuration
        return [TensorType(dtypes.string, ())] * len(self.schema.outputs)

    def kernel(self, run: RunContext, at: Operation, *given: Any) -> Sequence[Array]:
        strings = [[x[()] for x in each] if isinstance(each, tuple) else each[()] for each in given]
        return [np.array(string, object) for string in self.step(run, *strings)]

    def step(self, run: RunContext, /, *strings: Any, **others: Any) -> Sequence[bytes]:
        raise NotImplementedError


class ExecuteTPUEmbeddingPartitioner(_Step):
    """Step 1: plans each table's shards, and the bytes that they need."""

    config: ConfigAttr
    common_config: Output = result()

    def step(self, run: RunContext) -> Sequence[bytes]:
        return [setup.partition(self.configuration, run)]


class ConfigureTPUEmbeddingMemory(_Step):
    """Step 2: reserves this host's shards on its devices, if they fit the session's budget."""

    common_config: SideInput
    memory_config: Output = result()

    def step(self, run: RunContext, common: bytes) -> Sequence[bytes]:
        return [setup.reserve(common, run)]


class CollateTPUEmbeddingMemory(_Step):
    """Step 3: merges every host's memory_config, given in order."""

    memory_configs: SideInputs
    merged_memory_config: Output = result()

    def step(self, run: RunContext, memories: Sequence[bytes]) -> Sequence[bytes]:
        return [setup.collate(memories, run)]


class ConfigureTPUEmbeddingHost(_Step):
    """Step 4: checks the merged memory_config against this host's tables."""

    common_config: SideInput
    memory_config: SideInput
    config: ConfigAttr
    network_config: Output = result()

    def step(self, run: RunContext, common: bytes, merged: bytes) -> Sequence[bytes]:
        return [setup.configure_host(common, merged, self.configuration, run)]


class ConnectTPUEmbeddingHosts(_Step):
    """Step 5: takes every host's network_config, in order."""

    network_configs: SideInputs

    def step(self, run: RunContext, networks: Sequence[bytes]) -> Sequence[bytes]:
        setup.connect(networks, run)
        return ()


class FinalizeTPUEmbedding(_Step):
    """Step 6, which may also come before 4 and 5: takes the merged memory_config."""

    common_config: SideInput
    memory_config: SideInput

    def step(self, run: RunContext, common: bytes, merged: bytes) -> Sequence[bytes]:
        setup.finalize(common, merged, run)
        return [common, merged][: len(self.schema.outputs)]


class FinalizeTPUEmbeddingV2(FinalizeTPUEmbedding):
    """`FinalizeTPUEmbedding`, which also gives the plan and the memory that it has checked."""

    embedding_partitions: Output = result()
    hbm_buffers_config: Output = result()


class ConfigureTPUEmbedding(_Step):
    """Runs all six steps of the set-up. With several processes, each must run this op."""

    config: ConfigAttr

    def step(self, run: RunContext) -> Sequence[bytes]:
        setup.configure(self.configuration, run)
        return ()


class IsTPUEmbeddingInitialized(EmbeddingOp):
    """Whether the tables are set up and, if `config` is given, set up with that configuration."""

    EFFECTS = "reads"

    config: ConfigAttr = default(b"")
    is_tpu_embedding_initialized: Output = result()

    def infer(self) -> TensorType:
        _ = self.optional_configuration
        return TensorType(dtypes.bool_, ())

    def kernel(self, run: RunContext, at: Operation) -> Sequence[Array]:
        engine, wanted = reserved(run), self.optional_configuration
        return [np.array(bool(engine and not engine.missing and wanted in (None, engine.config)))]
