"""The base of ops that use a session's queues and iterators, and of their opaque values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar, TypeVar

import numpy as np

from graphdsl.host.resources import HostRun
from graphdsl.ir.nodes import Operation
from graphdsl.ir.opdef.constraints import ValueFault
from graphdsl.ir.opdef.op import Effects, Op
from graphdsl.ir.types.dtypes import Array, DType

T = TypeVar("T")


class HostOp(Op, family=True):
    """An op whose meaning is a `kernel`, which is given the run and the operation first."""

    EFFECTS: ClassVar[Effects] = "reads"
    NEEDS_STATE = True
    COMMITS: ClassVar[bool] = True
    """Whether its write keeps a run that stops early from putting back the items that it took."""
    RUNS_PROGRAMS: ClassVar[bool] = False
    """Whether its kernel uses the devices, and may give their arrays. No program can call it."""
    TAKES_DEVICE_ARRAYS: ClassVar[bool] = False
    """Whether operands that are on a device reach its kernel without a copy to the host."""

    def reference(self, *args: Any) -> Any:
        raise ValueFault("it runs only in a session")

    def kernel(self, run: HostRun, at: Operation, /, *args: Any, **kwargs: Any) -> Sequence[Array]:
        raise NotImplementedError


def runs_programs(operation: Operation) -> bool:
    return isinstance(op := operation.signature.op, HostOp) and op.RUNS_PROGRAMS


def outlives_run(operation: Operation) -> bool:
    """Whether its regions are called later, perhaps on another thread, as a dataset's are."""
    return operation.is_a(HostOp)


class Opaque:
    """The value of a `resource` or `variant` scalar. It can be fetched, and fed back."""

    DTYPE: ClassVar[DType]

    def boxed(self) -> Array:
        box = np.empty((), object)
        box[()] = self
        return box


def unboxed(box: Array, kind: type[T], wanted: str) -> T:
    if box.ndim or not isinstance(value := box[()], kind):
        raise ValueFault(f"it needs {wanted}, but was given {box!s:.60}")
    return value
