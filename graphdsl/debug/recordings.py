"""Records the tensors of a dry run, in the order in which they are computed."""

from collections.abc import Iterable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from graphdsl.debug import lowering
from graphdsl.debug.probes import AddProbes
from graphdsl.debug.taps import Tap
from graphdsl.host.context import RunContext
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.opdef.builtin import Const, ImplicitInput
from graphdsl.ir.opdef.signature import Spec, spec_of
from graphdsl.ir.scope import Scope
from graphdsl.ir.types.dtypes import Array
from graphdsl.ir.types.shapes import TensorType
from graphdsl.lower.registry import lowers
from graphdsl.runtime.session import Session, rehearsal
from graphdsl.runtime.transfers import on_host


class Record(NamedTuple):
    tensor: Output
    value: Array


_records: ContextVar[list[Record]] = ContextVar("records")


class _Recorder(Tap, family=True):  # a family stays out of the registry, and so out of files
    """A probe that hands a whole tensor to the host."""

    def infer(self) -> TensorType:
        return self.input.type

    def expand(self, scope: Scope) -> Output:
        return self.input

    def reference(self, input: Array) -> Array:
        return input

    def publish(self, run: RunContext, at: Operation, value: Array) -> None:
        _records.get().append(Record(at.inputs[0], np.array(value)))


lowers(_Recorder, even_if_empty=True)(lowering.probe)


def _every_tensor(x: Output) -> Iterable[Spec]:
    return [] if x.op.is_a(Const, ImplicitInput) else [spec_of(_Recorder, {})]


def recorded(
    session: Session, fetches: Sequence[Any], feeds: Mapping[Any, Any], timeout: float | None
) -> list[Record]:
    """Each tensor but the constants. One in a region comes once for each call."""
    token = _records.set(records := list[Record]())
    try:
        with rehearsal(session, fetches, feeds, (AddProbes(_every_tensor),), timeout) as dry:
            dry.run()
    finally:
        _records.reset(token)
    return records


def fetched(
    session: Session, fetches: Sequence[Any], feeds: Mapping[Any, Any], timeout: float | None
) -> list[Record]:
    """The results alone, from the very programs that the session runs."""
    with rehearsal(session, fetches, feeds, (), timeout) as dry:
        return list(map(Record, dry.plan.results, map(on_host, dry.run())))
