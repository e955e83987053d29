"""What can pass through a queue, and the order of its bytes."""

from collections.abc import Sequence

import attrs
import numpy as np

from graphdsl.host.op import Opaque
from graphdsl.ir.nodes import Output
from graphdsl.ir.opdef.constraints import Fault, check_dtype, expect, not_negative, require
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.dtypes import NUMERIC_OR_BOOL, Array, DType
from graphdsl.ir.types.shapes import Shape, TensorType
from graphdsl.ir.types.sizes.dims import equal

Shapes = Sequence[tuple[int, ...]]


def item_types(kinds: Sequence[DType], shapes: Shapes) -> tuple[TensorType, ...]:
    require(bool(kinds), "an item has at least one tensor")
    require(len(kinds) == len(shapes), f"there are {len(shapes)} shapes for {len(kinds)} tensors")
    for dtype, shape in zip(kinds, shapes, strict=True):
        check_dtype(dtype, NUMERIC_OR_BOOL)
        not_negative(shape)
    return tuple(map(TensorType, kinds, shapes))


def check_inputs(inputs: Sequence[Output], shapes: Shapes) -> None:
    item_types([expect(x, NUMERIC_OR_BOOL).dtype for x in inputs], shapes)
    for x, shape in zip(inputs, shapes, strict=True):
        reason = f"{x.op.name} must have the declared shape {Shape(shape)}, but it is {x.type}"
        require(
            len(x.shape) == len(shape),
            reason,
            hint="" if shape else "give its shape: the default is a scalar",
        )
        for axis, size in enumerate(shape):
            require(equal(x.shape[axis], size), reason, (x, axis))


def each_layout(layouts: Sequence[int], shapes: Shapes) -> list[tuple[int, ...]]:
    """Splits `layouts` into each tensor's axes, minor to major. All -1, or none, is row-major."""
    needed = sum(map(len, shapes))
    if layouts and len(layouts) != needed:
        problem = "not enough" if len(layouts) < needed else "too many"
        raise Fault(f"there are {problem} layout entries: {len(layouts)}, for {needed} axes")
    found, entries = [], iter(layouts)
    for position, shape in enumerate(shapes):
        own = tuple(next(entries, -1) for _ in shape)
        if set(own) <= {-1}:
            own = tuple(reversed(range(len(shape))))
        if sorted(own) != list(range(len(shape))):
            which = f"the layout of tensor {position}, {list(own)},"
            raise Fault(
                f"{which} must be all -1, or have each axis from 0 to {len(shape) - 1} once"
            )
        found.append(own)
    return found


@attrs.frozen(eq=False)
class Prelinearized(Opaque):
    """Tensors that are laid out and ready for an infeed."""

    DTYPE = dtypes.variant

    buffers: tuple[bytes, ...]
    """Each tensor's elements, with the first axis of its layout varying fastest."""
    layouts: tuple[tuple[int, ...], ...]
    types: tuple[TensorType, ...]

    @staticmethod
    def of(arrays: Sequence[Array], layouts: Sequence[int]) -> "Prelinearized":
        orders = tuple(each_layout(layouts, [x.shape for x in arrays]))
        buffers = (
            x.transpose(order[::-1]).tobytes() for x, order in zip(arrays, orders, strict=True)
        )
        return Prelinearized(
            tuple(buffers), orders, tuple(TensorType(x.dtype, x.shape) for x in arrays)
        )

    def arrays(self) -> list[Array]:
        """The tensors in their own shapes, as views of the buffers."""
        found = []
        for buffer, layout, type_ in zip(self.buffers, self.layouts, self.types, strict=True):
            stored = np.frombuffer(buffer, type_.dtype.dtype)
            stored = stored.reshape([int(type_.shape[axis]) for axis in layout[::-1]])
            found.append(
                stored.transpose([layout[::-1].index(axis) for axis in range(len(layout))])
            )
        return found

    def __repr__(self) -> str:
        return f"<Prelinearized {list(self.types)}, with layouts {list(map(list, self.layouts))}>"
