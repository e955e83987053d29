"""HostOp, the base of ops that use a session's resources, and the base of their opaque values."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, Literal, TypeAlias, TypeVar

import numpy as np

from graphdsl.host.context import RunContext
from graphdsl.host.resources import Resource
from graphdsl.ir.nodes import Operation
from graphdsl.ir.opdef.constraints import ValueFault
from graphdsl.ir.opdef.op import Effects, Op
from graphdsl.ir.types.dtypes import Array, DType

T = TypeVar("T")
Role: TypeAlias = Literal["takes", "puts", "changes", "shows"]


class HostOp(Op, family=True):
    """An op whose meaning is a `kernel`, in place of a reference. Its traits guide the planner."""

    EFFECTS: ClassVar[Effects] = "reads"
    NEEDS_STATE = True
    ROLE: ClassVar[Role] = "changes"
    """What its effect is, if that is "writes": it takes an item or puts one, for either of which
    it may wait; it changes something for good; or it shows a value, which uses nothing up."""
    RUNS_PROGRAMS: ClassVar[bool] = False
    """Whether its kernel uses the devices, and may give their arrays. No program can call it."""
    TAKES_DEVICE_ARRAYS: ClassVar[bool] = False
    """Whether operands that are on a device reach its kernel without a copy to the host."""
    RESOURCE: ClassVar[type[Resource] | None] = None
    """The resource that joins in its runs, and in the checkpoints of a graph that has it."""

    @property
    def differs_by_process(self) -> bool:
        """Whether it uses state of its own process, which a program of several cannot do."""
        return True

    def reference(self, *args: Any) -> Any:
        raise ValueFault("it runs only in a session")

    def kernel(
        self, run: RunContext, at: Operation, /, *args: Any, **kwargs: Any
    ) -> Sequence[Array]:
        """Computes the outputs of the operation `at`, from an array for each input."""
        raise NotImplementedError


class RefusedRead(ValueFault):
    """A read that left its item where it was. The run gives back the others that it holds."""


def host_op(operation: Operation) -> HostOp | None:
    """The op with its traits, if a session's kernel runs it."""
    op = operation.signature.op
    return op if isinstance(op, HostOp) and operation.spec.needs_state else None


def role_of(operation: Operation) -> Role | None:
    """The `ROLE` of a host op that writes."""
    op = host_op(operation) if operation.spec.effects == "writes" else None
    return None if op is None else op.ROLE


def may_wait(operation: Operation) -> bool:
    return role_of(operation) in ("takes", "puts")


def resources_of(operations: Iterable[Operation]) -> list[type[Resource]]:
    found = (op.RESOURCE for op in map(host_op, operations) if op is not None)
    return list(dict.fromkeys(filter(None, found)))


def runs_programs(operation: Operation) -> bool:
    return (op := host_op(operation)) is not None and op.RUNS_PROGRAMS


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
