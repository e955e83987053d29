"""Recipe, the value of a dataset in a run; Cursor, one pass over it; and the base of their ops."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import attrs

from graphdsl.host.context import RunContext
from graphdsl.host.op import HostOp, Opaque, unboxed
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.opdef.constraints import ValueFault, expect, handles, scalars
from graphdsl.ir.opdef.fields import DTypeAttr, ShapeAttr, SideInput, result
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.dtypes import INTEGER, Array, DType
from graphdsl.ir.types.shapes import Shape, TensorType

_LONGEST_CHAIN = 64  # a cursor calls the one before it, so Python's stack limits this
_BETWEEN_CHECKS = 4096  # elements

Element: TypeAlias = Sequence[Array]
Component: TypeAlias = tuple[DType, tuple[int | None, ...] | None]
"""A dtype and a shape, in which None is a size or a rank that varies."""


def component(dtype: DType, shape: Any) -> Component:
    unranked = shape is None or (isinstance(shape, Shape) and shape.rank is None)
    return dtype, None if unranked else tuple(n if isinstance(n, int) else None for n in shape)


def check_components(
    found: Sequence[Component], kinds: Sequence[DType], shapes: Sequence[Any], subject: str
) -> None:
    """Raises ValueFault unless `found` fits the declared dtypes and shapes. Empty lists fit all."""
    fits = not kinds or tuple(kinds) == tuple(dtype for dtype, _ in found)
    fits &= not shapes or (
        len(shapes) == len(found)
        and all(Shape(a).is_compatible_with(b) for a, (_, b) in zip(shapes, found, strict=True))
    )
    if not fits:
        declared = f"{list(kinds)} with shapes {list(map(Shape, shapes))}"
        raise ValueFault(
            f"{subject} {[TensorType(*each) for each in found]}, but it declares {declared}"
        )


class Cursor:
    """One pass over a dataset. Unlike a generator, it can resume after an error or a timeout."""

    def next(self, run: RunContext) -> Element | None:
        """The next element, or None at the end and ever after."""
        raise NotImplementedError

    def extend(self, elements: list[Element], count: int, run: RunContext) -> None:
        """Adds elements to the list until it has `count`, or the pass ends."""
        while len(elements) < count and (element := self.next(run)) is not None:
            elements.append(element)

    def fill(self, elements: list[Element], count: float, run: RunContext) -> None:
        """Does what `extend` does, in chunks between which the run can be cancelled."""
        while len(elements) < count:
            run.check_now()
            goal = int(min(count, len(elements) + _BETWEEN_CHECKS))
            self.extend(elements, goal, run)
            if len(elements) < goal:
                return

    def close(self) -> None:
        """Stops any thread that is reading ahead."""


class Over(Cursor):
    """A cursor that reads from another cursor, `source`."""

    def __init__(self, source: Cursor) -> None:
        self.source = source

    def close(self) -> None:
        self.source.close()


@attrs.frozen(eq=False)
class Recipe(Opaque):
    """The run-time value of a dataset: its elements' types, and a function that starts a pass."""

    DTYPE = dtypes.variant

    components: Sequence[Component]
    count: float | None
    """The number of elements, which may be infinite, or None if it is unknown."""
    start: Callable[[], Cursor]
    depth: int = 0

    def __repr__(self) -> str:
        return f"<dataset of {[TensorType(*each) for each in self.components]}>"


class DatasetOp(HostOp, family=True):
    """The base of the ops that return a dataset.

    `output_types` and `output_shapes` are optional, since they follow from the inputs. If given,
    they are checked.
    """

    output_types: Sequence[DTypeAttr] = ()
    output_shapes: Sequence[ShapeAttr] = ()
    metadata: str = ""
    handle: Output = result()

    def infer(self) -> TensorType:
        return TensorType(dtypes.variant, ())

    def recipe(self, run: RunContext, at: Operation, /, *args: Any, **kwargs: Any) -> Recipe:
        """Builds the dataset from the inputs' values. An input dataset arrives as a Recipe."""
        raise NotImplementedError

    def kernel(self, run: RunContext, at: Operation, *given: Any) -> Sequence[Array]:
        depth = 0
        if isinstance(self, Reads):
            source = dataset_in(given[0])
            given, depth = (source, *given[1:]), source.depth + 1
        made = self.recipe(run, at, *given)
        check_components(
            made.components, self.op.attrs["output_types"], self.output_shapes, "its elements are"
        )
        if depth > _LONGEST_CHAIN:
            raise ValueFault(f"a pipeline has at most {_LONGEST_CHAIN} steps after its source")
        return [attrs.evolve(made, depth=depth).boxed()]


def dataset_in(box: Array) -> Recipe:
    return unboxed(box, Recipe, "a dataset")


def check_integers(*operands: Output) -> None:
    scalars(*operands)
    for x in operands:
        expect(x, INTEGER)


class Reads(Op, family=True):
    """An op whose first input is a dataset."""

    input_dataset: SideInput

    def check(self) -> None:
        handles(dtypes.variant, self.input_dataset)
