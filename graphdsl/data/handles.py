"""The base of the ops that return a resource handle, and the dummy resource."""

from collections.abc import Sequence

from graphdsl.host.context import RunContext
from graphdsl.host.op import HostOp, Opaque
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.opdef.fields import result
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.dtypes import Array
from graphdsl.ir.types.shapes import TensorType


class Dummy(Opaque):
    DTYPE = dtypes.resource

    def __repr__(self) -> str:
        return "<dummy_resource>"


class Handle(HostOp, family=True):
    handle: Output = result()

    def infer(self) -> TensorType | Sequence[TensorType]:
        return TensorType(dtypes.resource, ())


class DummyHandle(Handle, family=True):
    def kernel(self, run: RunContext, at: Operation) -> Sequence[Array]:
        return [Dummy().boxed()]
