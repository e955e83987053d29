"""The ops that give a batch's activations, and take their gradients."""

from collections.abc import Sequence
from typing import Any

from graphdsl.embedding.bases import ConfigAttr, EmbeddingOp, check_rates
from graphdsl.embedding.config import Config
from graphdsl.embedding.engine import RECEIVE, out_of_order, ready
from graphdsl.host.context import RunContext
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.opdef.constraints import require, same_type
from graphdsl.ir.opdef.fields import SideInputs, result
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.shapes import TensorType


def _types(config: Config) -> list[TensorType]:
    return [
        TensorType(dtypes.float32, [*shape, config.tables[i].dimension])
        for _, i, shape in config.inputs
    ]


class RecvTPUEmbeddingActivations(EmbeddingOp):
    """The activations of the next enqueued batch. The op waits until there is one."""

    ROLE = "takes"

    num_outputs: int
    config: ConfigAttr
    outputs: tuple[Output, ...] = result()

    def infer(self) -> list[TensorType]:
        types = _types(self.configuration)
        require(
            len(types) == self.num_outputs,
            f"config gives {len(types)} outputs, not {self.num_outputs}",
        )
        return types

    def kernel(self, run: RunContext, at: Operation) -> Sequence[Any]:
        engine = ready(run, self.configuration)
        for index in range(len(engine.tables)):
            engine.table(index)  # raises for an unloaded table, before the run waits
        batch: Any = engine.forward.take((), run)[0]
        run.notes[engine] = batch
        activations = engine.activations(batch, run)
        if not run.is_dry:
            before, engine.received = engine.received, batch
            if run.ledger:
                run.ledger.on_undo(engine, lambda: setattr(engine, "received", before))
        return activations


class SendTPUEmbeddingGradients(EmbeddingOp):
    """Updates the rows of the batch that was last received, by the gradients of its activations."""

    TAKES_DEVICE_ARRAYS = True

    inputs: SideInputs
    learning_rates: SideInputs
    config: ConfigAttr

    def infer(self) -> list[TensorType]:
        types = _types(self.configuration)
        require(
            len(self.inputs) == len(types),
            f"it needs {len(types)} gradients, not {len(self.inputs)}",
        )
        for x, type_ in zip(self.inputs, types, strict=True):
            same_type(
                x.type, type_, f"{x.op.name} must be {type_}, as its activations are, not {x.type}"
            )
        check_rates(self.learning_rates, self.configuration)
        return []

    def kernel(
        self, run: RunContext, at: Operation, gradients: Sequence[Any], rates: Sequence[Any]
    ) -> Sequence[Any]:
        engine = ready(run, self.configuration)
        # This run's own batch comes first, as another thread may have received a later one.
        batch: Any = run.notes.pop(engine, engine.received)
        if batch is None or not batch.is_for_training:
            if not engine.backward and engine.config.mode != "backward_pass_only":
                raise out_of_order(RECEIVE)
            batch = engine.backward.take((), run)[0]
        engine.update(batch, gradients, rates, run)
        return ()
