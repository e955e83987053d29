"""Iterators, through which elements enter a graph."""

from collections.abc import Sequence
from typing import Any

from graphdsl.data.checkpoints import Cursor, Cursors, GivesCursor, StartsCursor
from graphdsl.data.elements import Element, are_compatible, check_components, has_shape, listed
from graphdsl.data.handles import Handle
from graphdsl.data.recipes import dataset_in
from graphdsl.errors import FailedPreconditionError, InvalidArgumentError, OutOfRangeError
from graphdsl.host.context import RunContext
from graphdsl.host.op import HostOp, RefusedRead, unboxed
from graphdsl.ir.locations import here
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.opdef.constraints import check_dtype, handles, not_negative, require
from graphdsl.ir.opdef.fields import DTypeAttr, ShapeAttr, SideInput, result
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.dtypes import DATA, Array, DType
from graphdsl.ir.types.shapes import TensorType
from graphdsl.runtime.executor import executor_of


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
        return [Cursor(at).boxed()]


class IteratorV2(AnonymousIterator, GivesCursor):
    """The handle of an iterator that the session keeps. Ops with one `shared_name` share it."""

    RESOURCE = Cursors

    shared_name: str = ""
    container: str = ""

    def kernel(self, run: RunContext, at: Operation) -> Sequence[Array]:
        return [run.resources[Cursors].of(at, run).boxed()]


class MakeIterator(HostOp, StartsCursor):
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
        recipe, iterator = dataset_in(dataset), unboxed(handle, Cursor, "an iterator")
        declared = iterator.made_by.attrs
        subject = f"the iterator {iterator.made_by.name!r} is given elements of"
        check_components(
            recipe.components, declared["output_types"], declared["output_shapes"], subject
        )
        iterator.start(recipe, run.notes.get(Cursors, executor_of(run).variables.draws), run)
        return ()


class IteratorGetNext(HostOp):
    """Takes an iterator's next element. Raises OutOfRangeError at the end of the data."""

    EFFECTS, ROLE, SIZED_BY_DATA = "writes", "takes", True

    iterator: SideInput
    output_types: Sequence[DTypeAttr]
    output_shapes: Sequence[ShapeAttr]
    components: tuple[Output, ...] = result()

    def infer(self) -> Sequence[TensorType]:
        handles(dtypes.resource, self.iterator)
        return _declared(self.op.attrs["output_types"], self.output_shapes)

    def kernel(self, run: RunContext, at: Operation, handle: Array) -> Sequence[Array]:
        iterator = unboxed(handle, Cursor, "an iterator")
        if (position := iterator.position) is None:
            reason = "the iterator has not been started: run its initializer first"
            raise FailedPreconditionError([at.location.diagnostic(at.name, reason)])
        if (element := position.take(run)) is None:
            raise OutOfRangeError([at.location.diagnostic(at.name, "End of sequence")])
        types = self.op.signature.results
        if len(element) != len(types) or not all(map(_fits, element, types)):
            self._refuse(element, iterator.made_by, run)
        return element

    def _refuse(self, element: Element, iterator: Operation, run: RunContext) -> None:
        """Raises for an element of other types. It stays only if another op could take it."""
        found = [(dtypes.as_dtype(x.dtype), x.shape) for x in element]
        subject = "the next element, which is still there, is"
        if not are_compatible(
            found, iterator.attrs["output_types"], iterator.attrs["output_shapes"]
        ):
            assert run.ledger
            run.ledger.drop_last()
            raise RefusedRead(
                f"the next element is {listed(found)}, and not {list(self.op.signature.results)}, "
                "so it is dropped; a last batch is short if an element has failed"
            )
        kinds = [type_.dtype for type_ in self.op.signature.results]
        check_components(found, kinds, self.output_shapes, subject, RefusedRead)


def _fits(array: Array, type_: TensorType) -> bool:
    shape = type_.shape
    return array.dtype == type_.dtype.dtype and (shape.rank is None or has_shape(array, shape))
