"""The ops that load one shard of a table, and retrieve it."""

from collections.abc import Sequence
from typing import ClassVar

from graphdsl.embedding.bases import ConfigAttr, EmbeddingOp, check_floats, frozen_table
from graphdsl.embedding.config import Config
from graphdsl.embedding.engine import Engine, ready
from graphdsl.embedding.layout import shard_ids
from graphdsl.embedding.optimizers import FTRL, SGD, Adagrad, Adam, Optimizer
from graphdsl.embedding.tables import sliced
from graphdsl.host.context import RunContext
from graphdsl.ir.names import suggestion
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.opdef.constraints import Fault, ValueFault, require, same_type
from graphdsl.ir.opdef.fields import Input, default, result
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.dtypes import Array
from graphdsl.ir.types.shapes import TensorType
from graphdsl.passes.freezable import Freezable, Freezing


class _Transfer(EmbeddingOp, family=True):
    OPTIMIZER: ClassVar[type[Optimizer]]

    num_shards: int
    shard_id: int
    table_id: int = -1
    table_name: str = ""
    config: ConfigAttr = default(b"")

    def check(self) -> None:
        require(
            (self.table_id >= 0) != bool(self.table_name),
            "it needs a table_id or a table_name, and not both",
        )
        require(
            0 <= self.shard_id < self.num_shards,
            f"{self.num_shards} shards have no shard {self.shard_id}",
        )

    def shard(self, config: Config) -> tuple[int, range]:
        """The index of the op's table in `config`, and the ids of its shard."""
        names = config.names
        index = names.index(self.table_name) if self.table_name in names else self.table_id
        if not 0 <= index < len(names):
            hint = suggestion(self.table_name, names) or f"the tables are {names[:20]}"
            raise Fault(f"there is no table {self.table_name or self.table_id!r}; {hint}")
        table = config.tables[index]
        if type(table.optimizer) is not self.OPTIMIZER:
            verb = self.OP_NAME.partition("TPU")[0]
            right = f"{verb}TPUEmbedding{table.optimizer.OP_NAME}Parameters"
            raise Fault(f"the table {table.name!r} has another optimiser, and needs {right}")
        ids = shard_ids(
            table.vocabulary_size, config.sharding_strategy, self.num_shards, self.shard_id
        )
        require(bool(ids), f"shard {self.shard_id} of the table {table.name!r} is empty")
        return index, ids

    def declared(self) -> TensorType:
        """The type of one slot of the shard, whose shape is known only if the op has a config."""
        if (config := self.optional_configuration) is None:
            return TensorType(dtypes.float32, [None, None])
        index, ids = self.shard(config)
        return TensorType(dtypes.float32, [len(ids), config.tables[index].dimension])

    def found(self, run: RunContext) -> tuple[Engine, int, range]:
        engine = ready(run, self.optional_configuration)
        try:
            index, ids = self.shard(engine.config)
        except Fault as fault:
            raise ValueFault(fault.reason) from None
        return engine, index, ids


class _Load(_Transfer, family=True):
    def infer(self) -> list[TensorType]:
        first, wanted = self.op.inputs[0], self.declared()
        check_floats(self.op.inputs)
        for x in self.op.inputs:
            require(len(x.shape) == 2, f"{x.op.name} must have 2 axes, but it is {x.type}")
            like = wanted if wanted.is_static else first.type
            same_type(x.type, like, f"{x.op.name} must be {like}, not {x.type}")
        return []

    def kernel(self, run: RunContext, at: Operation, *slots: Array) -> Sequence[Array]:
        engine, index, ids = self.found(run)
        held = engine.tables[index]
        if slots[0].shape != (wanted := (len(ids), held.table.dimension)):
            shard = f"shard {self.shard_id} of the table {held.table.name!r}"
            raise ValueFault(f"{shard} is {list(wanted)}, not {list(slots[0].shape)}")
        if not run.is_dry:
            with engine.holding(run):
                engine.load(index, sliced(slots), run, self.num_shards, self.shard_id)
        return ()


class _Retrieve(_Transfer, Freezable, family=True):
    EFFECTS, SIZED_BY_DATA = "reads", True

    parameters: Output = result()

    def infer(self) -> list[TensorType]:
        return [self.declared()] * len(self.schema.outputs)

    def kernel(self, run: RunContext, at: Operation) -> Sequence[Array]:
        engine, index, _ = self.found(run)
        with engine.holding(run):
            return engine.retrieve(index, run, self.num_shards, self.shard_id)

    def frozen(self, freezing: Freezing) -> Sequence[Output | None]:
        engine, index, ids = self.found(freezing.run)
        table = frozen_table(freezing, engine, index)
        shard = table if self.num_shards == 1 else table[ids.start : ids.stop : ids.step]
        return [shard, *[None] * (len(self.schema.outputs) - 1)]


# An op's inputs come before its attributes, so they are in a base that is listed last.
class _Parameters(Op, family=True):
    parameters: Input


class _Accumulators(_Parameters, family=True):
    accumulators: Input


class _Moments(_Parameters, family=True):
    momenta: Input
    velocities: Input


class _Linears(_Accumulators, family=True):
    linears: Input


class LoadTPUEmbeddingStochasticGradientDescentParameters(_Load, _Parameters):
    """Sets one shard of a table that SGD trains."""

    OPTIMIZER = SGD


class LoadTPUEmbeddingAdagradParameters(_Load, _Accumulators):
    """Sets one shard of a table that Adagrad trains, with its slot."""

    OPTIMIZER = Adagrad


class LoadTPUEmbeddingADAMParameters(_Load, _Moments):
    """Sets one shard of a table that Adam trains, with its slots."""

    OPTIMIZER = Adam


class LoadTPUEmbeddingFTRLParameters(_Load, _Linears):
    """Sets one shard of a table that FTRL trains, with its slots."""

    OPTIMIZER = FTRL


class RetrieveTPUEmbeddingStochasticGradientDescentParameters(_Retrieve):
    """One shard of a table that SGD trains."""

    OPTIMIZER = SGD


class RetrieveTPUEmbeddingAdagradParameters(_Retrieve):
    """One shard of a table that Adagrad trains, with its slot."""

    OPTIMIZER = Adagrad

    accumulators: Output = result()


class RetrieveTPUEmbeddingADAMParameters(_Retrieve):
    """One shard of a table that Adam trains, with its slots."""

    OPTIMIZER = Adam

    momenta: Output = result()
    velocities: Output = result()


class RetrieveTPUEmbeddingFTRLParameters(_Retrieve):
    """One shard of a table that FTRL trains, with its slots."""

    OPTIMIZER = FTRL

    accumulators: Output = result()
    linears: Output = result()


LOADS = {each.OPTIMIZER: each for each in _Load.__subclasses__()}
RETRIEVES = {each.OPTIMIZER: each for each in _Retrieve.__subclasses__()}
