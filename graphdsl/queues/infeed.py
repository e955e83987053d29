"""The infeed ops, which pass tensors from the host to a program."""

from collections.abc import Sequence
from typing import Any

from graphdsl.host.context import RunContext
from graphdsl.host.op import HostOp, unboxed
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.opdef.constraints import handles
from graphdsl.ir.opdef.fields import DTypeAttr, IntsAttr, SideInput, SideInputs, default, result
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.dtypes import Array
from graphdsl.ir.types.shapes import TensorType
from graphdsl.queues.layouts import Prelinearized, Shapes, check_inputs, each_layout, item_types
from graphdsl.queues.queue import named_device, own_device, queue_of


class _LaysOut(Op, family=True):
    """The base of ops on one tensor with `shape` and `layout`, or several with their plurals."""

    @property
    def declared(self) -> tuple[Shapes, Sequence[int]]:
        given = self.op.attrs
        return (
            (given["shapes"], given["layouts"])
            if "shapes" in given
            else ([given["shape"]], given["layout"])
        )

    def check(self) -> None:
        shapes, layouts = self.declared
        check_inputs(self.op.inputs, shapes)
        each_layout(layouts, shapes)

    def laid_out(self, given: Any) -> Prelinearized:
        return Prelinearized.of(given if isinstance(given, tuple) else [given], self.declared[1])


class _One(_LaysOut, family=True):
    input: SideInput
    shape: IntsAttr = default(())
    layout: IntsAttr = default(())


class _Several(_LaysOut, family=True):
    inputs: SideInputs
    shapes: Sequence[IntsAttr]
    layouts: IntsAttr = default(())


class _Prelinearizes(_LaysOut, family=True):
    output: Output = result()

    def infer(self) -> TensorType:
        return TensorType(dtypes.variant, ())

    def reference(self, given: Any) -> Array:
        return self.laid_out(given).boxed()


class Prelinearize(_Prelinearizes, _One):
    """Lays a tensor out for an infeed ahead of time. `layout` has its axes from minor to major."""


class PrelinearizeTuple(_Prelinearizes, _Several):
    """Lays tensors out for an infeed ahead of time. `layouts` joins their layouts end to end."""


class Enqueues(HostOp, family=True):
    """The base of the ops that put an item in an infeed."""

    EFFECTS, ROLE = "writes", "puts"

    device_ordinal: int = -1

    def infer(self) -> list[TensorType]:
        return []

    def enqueue(self, run: RunContext, at: Operation, item: Prelinearized) -> Sequence[Array]:
        queue = queue_of(run, "infeed", named_device(self.device_ordinal, at))
        queue.put(item.arrays(), item.types, at, run)
        return ()


class InfeedEnqueue(Enqueues, _One):
    """Puts a tensor in a device's infeed, waiting while the queue is full."""

    def kernel(self, run: RunContext, at: Operation, given: Array) -> Sequence[Array]:
        return self.enqueue(run, at, self.laid_out(given))


class InfeedEnqueueTuple(Enqueues, _Several):
    """Puts tensors in a device's infeed as one item, waiting while the queue is full."""

    def kernel(self, run: RunContext, at: Operation, given: Sequence[Array]) -> Sequence[Array]:
        return self.enqueue(run, at, self.laid_out(given))


class _Buffer(Op, family=True):
    input: SideInput


class InfeedEnqueuePrelinearizedBuffer(Enqueues, _Buffer):
    """Puts what `Prelinearize` or `PrelinearizeTuple` made in a device's infeed."""

    def check(self) -> None:
        handles(dtypes.variant, self.input)

    def kernel(self, run: RunContext, at: Operation, given: Array) -> Sequence[Array]:
        return self.enqueue(run, at, unboxed(given, Prelinearized, "a prelinearized buffer"))


class Dequeues(HostOp, family=True):
    """The base of ops that dequeue one tensor of `dtype` and `shape`, or a tuple of tensors."""

    EFFECTS, ROLE = "writes", "takes"

    def infer(self) -> Sequence[TensorType]:
        given = self.op.attrs
        if "shapes" in given:
            return item_types(given["dtypes"], given["shapes"])
        return item_types([given["dtype"]], [given["shape"]])


class _FromInfeed(Dequeues, family=True):
    def kernel(self, run: RunContext, at: Operation) -> Sequence[Array]:
        return queue_of(run, "infeed", own_device(run, at)).take(at.signature.results, run)


class InfeedDequeue(_FromInfeed):
    """Takes the next tensor from its device's infeed, waiting while the queue is empty."""

    dtype: DTypeAttr
    shape: IntsAttr
    output: Output = result()


class InfeedDequeueTuple(_FromInfeed):
    """Takes the next tuple of tensors from its device's infeed, waiting while that is empty."""

    dtypes: Sequence[DTypeAttr]
    shapes: Sequence[IntsAttr]
    outputs: tuple[Output, ...] = result()
