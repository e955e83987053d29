"""Iterators, through which elements enter a graph."""

import itertools
import threading
from collections import deque
from collections.abc import Sequence
from typing import Any

from graphdsl.data.handles import Handle
from graphdsl.data.recipes import Cursor, Element, check_components, dataset_in
from graphdsl.errors import FailedPreconditionError, InvalidArgumentError, OutOfRangeError
from graphdsl.host.context import RunContext, alone
from graphdsl.host.op import HostOp, Opaque, unboxed
from graphdsl.ir.locations import here
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.opdef.constraints import check_dtype, handles, not_negative, require
from graphdsl.ir.opdef.fields import DTypeAttr, ShapeAttr, SideInput, result
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.dtypes import DATA, Array, DType
from graphdsl.ir.types.shapes import TensorType


class _Iterator(Opaque):
    """The run-time value of an iterator's handle: its cursor, and elements that were put back."""

    DTYPE = dtypes.resource

    def __init__(self, made_by: Operation) -> None:
        self.made_by = made_by
        self.cursor: Cursor | None = None
        self.waiting = deque[tuple[int, Element]]()
        """Numbered elements that have left the cursor, such as those that were put back."""
        self.numbers = itertools.count()
        self.free, self.users = threading.Condition(), set[object]()

    def __repr__(self) -> str:
        return f"<iterator {self.made_by.name!r}>"


def _declared(kinds: Sequence[DType], shapes: Sequence[Any]) -> list[TensorType]:
    require(
        0 < len(kinds) == len(shapes), "it needs a dtype and a shape for each of 1 or more tensors"
    )
    for dtype, shape in zip(kinds, shapes, strict=True):
        check_dtype(dtype, DATA)
        not_negative(shape or ())
    return list(map(TensorType, kinds, shapes))


class AnonymousIterator(Handle):
    """The handle of an iterator that is new in each run."""

    output_types: Sequence[DTypeAttr]
    output_shapes: Sequence[ShapeAttr]

    def check(self) -> None:
        _declared(self.op.attrs["output_types"], self.output_shapes)

    def kernel(self, run: RunContext, at: Operation) -> Sequence[Array]:
        return [_Iterator(at).boxed()]


class IteratorV2(AnonymousIterator):
    """The handle of an iterator that the session keeps. Ops with one `shared_name` share it."""

    shared_name: str = ""
    container: str = ""

    def kernel(self, run: RunContext, at: Operation) -> Sequence[Array]:
        key = (_Iterator, self.container, self.shared_name or at)
        return [run.resources.get(key, lambda: _Iterator(at)).boxed()]


class MakeIterator(HostOp):
    """Sets an iterator at the start of a dataset."""

    EFFECTS = "writes"

    dataset: SideInput
    iterator: SideInput

    def infer(self) -> Sequence[TensorType]:
        handles(dtypes.variant, self.dataset)
        handles(dtypes.resource, self.iterator)
        return []

    def kernel(
        self, run: RunContext, at: Operation, dataset: Array, handle: Array
    ) -> Sequence[Array]:
        if run.is_dry:
            reason = "a dry run cannot start an iterator, which would lose its place"
            raise InvalidArgumentError(here(reason, at.name, "run the initializer first"))
        recipe, iterator = dataset_in(dataset), unboxed(handle, _Iterator, "an iterator")
        declared = iterator.made_by.attrs
        subject = f"the iterator {iterator.made_by.name!r} is given elements of"
        check_components(
            recipe.components, declared["output_types"], declared["output_shapes"], subject
        )
        with alone(iterator.free, iterator.users, run):
            if iterator.cursor:
                iterator.cursor.close()
            iterator.cursor, iterator.waiting = recipe.start(), deque()
        return ()


class IteratorGetNext(HostOp):
    """Takes an iterator's next element. Raises OutOfRangeError at the end of the data."""

    EFFECTS, COMMITS, SIZED_BY_DATA = "writes", False, True

    iterator: SideInput
    output_types: Sequence[DTypeAttr]
    output_shapes: Sequence[ShapeAttr]
    components: tuple[Output, ...] = result()

    def infer(self) -> Sequence[TensorType]:
        handles(dtypes.resource, self.iterator)
        return _declared(self.op.attrs["output_types"], self.output_shapes)

    def kernel(self, run: RunContext, at: Operation, handle: Array) -> Sequence[Array]:
        iterator = unboxed(handle, _Iterator, "an iterator")
        with alone(iterator.free, iterator.users, run):
            if iterator.cursor is None:
                reason = "the iterator has not been started: run its initializer first"
                raise FailedPreconditionError([at.location.diagnostic(at.name, reason)])
            if not (waiting := iterator.waiting):
                if (element := iterator.cursor.next(run)) is None:
                    raise OutOfRangeError([at.location.diagnostic(at.name, "End of sequence")])
                waiting.append((next(iterator.numbers), element))
            with iterator.free:
                self._check(element := waiting[0][1])
                return run.undo_log.take(
                    waiting, iterator.free, sum(array.nbytes for array in element)
                )

    def _check(self, element: Element) -> None:
        types = self.op.signature.results
        if len(element) != len(types) or not all(map(_fits, element, types)):
            found = [(dtypes.as_dtype(x.dtype), x.shape) for x in element]
            check_components(
                found,
                [t.dtype for t in types],
                self.output_shapes,
                "the next element, which is still there, is",
            )


def _fits(array: Array, type_: TensorType) -> bool:
    shape = type_.shape
    same_shape = shape.rank is None or (
        array.ndim == shape.rank
        and all(a == b for a, b in zip(array.shape, shape, strict=True) if isinstance(b, int))
    )
    return same_shape and array.dtype == type_.dtype.dtype
