"""The outfeed ops, which pass tensors from a program to the host."""

from collections.abc import Sequence

import numpy as np

from graphdsl.host.context import RunContext
from graphdsl.host.op import HostOp
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.opdef.constraints import expect, require, scalars
from graphdsl.ir.opdef.fields import DTypeAttr, IntsAttr, SideInput, SideInputs, result
from graphdsl.ir.types.dtypes import INTEGER, NUMERIC_OR_BOOL, Array
from graphdsl.ir.types.shapes import TensorType
from graphdsl.queues.infeed import Dequeues
from graphdsl.queues.queue import named_device, own_device, queue_of


class _ToOutfeed(HostOp, family=True):
    EFFECTS, ROLE = "writes", "puts"

    def infer(self) -> list[TensorType]:
        require(bool(self.op.inputs), "an item has at least one tensor")
        for x in self.op.inputs:
            expect(x, NUMERIC_OR_BOOL)
        return []

    def kernel(
        self, run: RunContext, at: Operation, given: Array | tuple[Array, ...]
    ) -> Sequence[Array]:
        # Copies, since an operand may be a feed, which its owner is free to change.
        arrays = list(map(np.array, given)) if isinstance(given, tuple) else [np.array(given)]
        if (queue := run.notes.get(at)) is None:  # a loop comes here for each item
            queue = run.notes[at] = queue_of(run, "outfeed", own_device(run, at))
        queue.put(arrays, self.op.signature.operands, at, run)
        return ()


class OutfeedEnqueue(_ToOutfeed):
    """Puts a tensor in its device's outfeed, waiting while the queue is full."""

    input: SideInput


class OutfeedEnqueueTuple(_ToOutfeed):
    """Puts tensors in its device's outfeed as one item, waiting while the queue is full."""

    inputs: SideInputs


class FromOutfeed(Dequeues, family=True):
    """The base of the ops that take an item from an outfeed."""

    def check(self) -> None:
        for ordinal in self.op.inputs:
            expect(ordinal, INTEGER)
            scalars(ordinal)

    def kernel(self, run: RunContext, at: Operation, *given: Array) -> Sequence[Array]:
        ordinal = int(given[0]) if given else at.attrs["device_ordinal"]
        return queue_of(run, "outfeed", named_device(ordinal, at)).take(
            self.op.signature.results, run
        )


class OutfeedDequeue(FromOutfeed):
    """Takes the next tensor from a device's outfeed, waiting while the queue is empty."""

    dtype: DTypeAttr
    shape: IntsAttr
    device_ordinal: int = -1
    output: Output = result()


class OutfeedDequeueV2(FromOutfeed):
    """`OutfeedDequeue` with the device's ordinal as a tensor."""

    device_ordinal: SideInput
    dtype: DTypeAttr
    shape: IntsAttr
    output: Output = result()


class OutfeedDequeueTuple(FromOutfeed):
    """Takes the next tuple of tensors from a device's outfeed, waiting while that is empty."""

    dtypes: Sequence[DTypeAttr]
    shapes: Sequence[IntsAttr]
    device_ordinal: int = -1
    outputs: tuple[Output, ...] = result()


class OutfeedDequeueTupleV2(FromOutfeed):
    """`OutfeedDequeueTuple` with the device's ordinal as a tensor."""

    device_ordinal: SideInput
    dtypes: Sequence[DTypeAttr]
    shapes: Sequence[IntsAttr]
    outputs: tuple[Output, ...] = result()
