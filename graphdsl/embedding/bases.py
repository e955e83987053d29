"""What the embedding ops share."""

from collections.abc import Sequence
from typing import Any, ClassVar

from graphdsl.embedding import wire
from graphdsl.embedding.checkpoints import StoredTables
from graphdsl.embedding.config import Config
from graphdsl.embedding.engine import Engine
from graphdsl.host.op import HostOp
from graphdsl.ir.nodes import Output
from graphdsl.ir.opdef.constraints import Fault, require, scalars
from graphdsl.ir.opdef.fields import Field
from graphdsl.ir.opdef.op import Effects
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.dtypes import Array
from graphdsl.passes.freezable import Freezable, Freezing


class ConfigAttr(Field[bytes | Config | str, bytes]):
    """A serialized TPUEmbeddingConfiguration, or a Config."""

    @staticmethod
    def convert(value: Any) -> bytes:
        if not isinstance(value, bytes | Config) and not (isinstance(value, str) and not value):
            raise TypeError(f"expected a serialized configuration or a Config, not {value!r:.60}")
        return bytes(value or b"")


class EmbeddingOp(HostOp, family=True):
    """The base of the host ops that use a session's embedding tables."""

    EFFECTS: ClassVar[Effects] = "writes"
    RUNS_PROGRAMS, RESOURCE = True, StoredTables

    def obstacle_to(self, purpose: str) -> Fault | None:
        if purpose != "freeze" or isinstance(self, Freezable):
            return None
        reason = (
            "it needs a session's embedding tables or their queue of batches, and a frozen graph "
            "has only constants"
        )
        hint = "freeze what Layer.lookup or Layer.read gives, with no step or set-up before it"
        return Fault(reason, hint=hint)

    @property
    def configuration(self) -> Config:
        return wire.read(self.op.attrs["config"])

    @property
    def optional_configuration(self) -> Config | None:
        return self.configuration if self.op.attrs["config"] else None


def frozen_table(freezing: Freezing, engine: Engine, index: int) -> Output:
    """A whole table as a constant, in the order of its ids and without its optimiser's slots."""

    def read() -> Array:
        with engine.holding(freezing.run):
            return engine.retrieve(index, freezing.run)[0]

    return freezing.constant(f"embedding.{engine.config.names[index]}", read)


def check_rates(rates: Sequence[Output], config: Config) -> None:
    reason = (
        f"it needs a learning rate for each of {len(config.tags)} dynamic tags, not {len(rates)}"
    )
    require(len(rates) == len(config.tags), reason)
    scalars(*rates)
    check_floats(rates)


def check_floats(tensors: Sequence[Output]) -> None:
    for x in tensors:
        require(x.dtype is dtypes.float32, f"{x.op.name} must be float32, not {x.dtype}")
