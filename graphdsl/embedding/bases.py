"""What the embedding ops share."""

from collections.abc import Sequence
from typing import Any, ClassVar

from graphdsl.embedding import wire
from graphdsl.embedding.checkpoints import StoredTables
from graphdsl.embedding.config import Config
from graphdsl.host.op import HostOp
from graphdsl.ir.nodes import Output
from graphdsl.ir.opdef.constraints import Fault, require, scalars
from graphdsl.ir.opdef.fields import Field
from graphdsl.ir.opdef.op import Effects
from graphdsl.ir.types import dtypes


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
        reason = "it uses embedding tables, which a frozen graph cannot hold"
        hint = "fetch a table with Layer.read, and take its rows from a constant"
        return Fault(reason, hint=hint) if purpose == "freeze" else None

    @property
    def configuration(self) -> Config:
        return wire.read(self.op.attrs["config"])

    @property
    def optional_configuration(self) -> Config | None:
        return self.configuration if self.op.attrs["config"] else None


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
